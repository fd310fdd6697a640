// Package timer wakes a select loop on time. Go's own timers fire in steps of about a millisecond
// when the process is idle, which is too coarse to space calls evenly.
//
// A [Timer] may wake its owner early, but never fails to wake it. [Sleep] is for waits that need no
// precision.
package timer

import (
	"context"
	"time"
)

// Sleep waits on Go's own timer, and reports whether all of d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Timer sends on C when the time given to Reset has passed. It may also send when nothing is due,
// so the receiver must look at the clock; it never fails to send. One goroutine owns a Timer.
type Timer struct {
	// C receives the wake-ups. Several that nobody has received yet arrive as one.
	C <-chan struct{}

	wake    chan struct{}
	coarse  *time.Timer
	precise *alarm // nil where the system has no precise timer
	// armed says that precise was set last, and may yet fire.
	armed bool
}

// New returns a stopped timer that is as precise as the system allows. It must be closed.
func New() *Timer {
	t := NewCoarse()
	t.precise = newAlarm(t.fire)
	return t
}

// NewCoarse returns a stopped timer that uses only Go's timers, and so works under testing/synctest.
func NewCoarse() *Timer {
	wake := make(chan struct{}, 1)
	t := &Timer{C: wake, wake: wake}
	t.coarse = time.AfterFunc(time.Hour, t.fire)
	t.coarse.Stop()
	return t
}

// Reset replaces any earlier deadline with one that is d from now.
func (t *Timer) Reset(d time.Duration) {
	if d <= 0 {
		t.Stop()
		t.fire()
		return
	}
	t.coarse.Stop()
	t.armed = t.precise != nil && t.precise.set(d) == nil
	if !t.armed {
		t.coarse.Reset(d)
	}
}

// Stop cancels the deadline.
func (t *Timer) Stop() {
	t.coarse.Stop()
	if t.armed {
		t.armed = false
		_ = t.precise.set(0) // if this fails, a spare wake-up is all that follows
	}
}

// Close stops the timer and frees what it holds.
func (t *Timer) Close() {
	t.Stop()
	if t.precise != nil {
		t.precise.close()
		t.precise = nil
	}
}

func (t *Timer) fire() {
	select {
	case t.wake <- struct{}{}:
	default:
	}
}
