package algorithms

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"math"
	"sync"
	"time"
)

var (
	// ErrCostTooHigh is returned for a cost above the limit's burst, capacity or count.
	ErrCostTooHigh = errors.New("the cost is more than the limit ever allows at once")
	// ErrWaitTooLong is returned by TryWait and TryWaitN in place of a wait past their timeout.
	ErrWaitTooLong = errors.New("the limit would take longer than the timeout")
)

// Limiter keeps the goroutines of one process to one limit. Waiting goroutines are served in the order
// in which they came, and spend only when they are let go.
//
// It reads the wall clock once, and from then on the monotonic one, so setting the clock neither
// stalls it nor hands out a burst. It starts no goroutine and needs no closing.
type Limiter struct {
	epoch time.Time

	mu        sync.Mutex
	algorithm Algorithm
	state     State
	waiters   list.List // of *waiter; only the first runs a timer
}

type waiter struct {
	cost     int64
	deadline Instant
	place    *list.Element
	wake     chan struct{}
	refused  error
}

// NewLimiter returns a limiter with a whole budget. Its errors are those of [New].
func NewLimiter(c Config) (*Limiter, error) {
	a, err := New(c)
	if err != nil {
		return nil, err
	}
	return &Limiter{epoch: time.Now(), algorithm: a}, nil
}

// Allow is AllowN(1).
func (l *Limiter) Allow() bool { return l.AllowN(1) }

// AllowN spends cost if that is allowed right now and nobody is waiting, and reports whether it did.
func (l *Limiter) AllowN(cost int64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.waiters.Len() == 0 && l.take(cost) == 0
}

// Wait is WaitN(ctx, 1).
func (l *Limiter) Wait(ctx context.Context) error { return l.WaitN(ctx, 1) }

// WaitN blocks until cost is allowed, and spends it. If it returns an error, which is that of ctx
// or [ErrCostTooHigh], it has spent nothing.
func (l *Limiter) WaitN(ctx context.Context, cost int64) error {
	return l.TryWaitN(ctx, cost, math.MaxInt64)
}

// TryWait is TryWaitN(ctx, 1, timeout).
func (l *Limiter) TryWait(ctx context.Context, timeout time.Duration) error {
	return l.TryWaitN(ctx, 1, timeout)
}

// TryWaitN is like WaitN, but returns [ErrWaitTooLong] at once if the wait, behind the goroutines that
// are already waiting, would be longer than timeout, or as soon as SetRate makes it so.
func (l *Limiter) TryWaitN(ctx context.Context, cost int64, timeout time.Duration) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w, err := l.join(cost, timeout)
	if w == nil {
		return err
	}
	for {
		due, done, err := l.poll(ctx, w)
		if done {
			return err
		}
		select {
		case <-due:
		case <-w.wake:
		case <-ctx.Done():
		}
	}
}

// SetRate changes the rate, also for goroutines that are waiting. What was spent counts against the new
// rate. An error, which is that of [New], leaves the old one in force.
func (l *Limiter) SetRate(r Rate) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := l.algorithm.Config()
	c.Rate = r
	a, err := New(c)
	if err != nil {
		return err
	}
	l.state, l.algorithm = Carry(l.algorithm, a, &l.state, l.now()), a

	f := l.forecast()
	for e := l.waiters.Front(); e != nil; e = e.Next() {
		w := e.Value.(*waiter)
		if w.refused == nil {
			w.refused = f.serve(w.cost, w.deadline)
		}
		w.signal()
	}
	return nil
}

func (l *Limiter) now() Instant { return Instant(l.epoch.UnixNano()) + Instant(time.Since(l.epoch)) }

// take spends cost and returns zero, or returns how long is left until it could.
func (l *Limiter) take(cost int64) time.Duration {
	now := l.now()
	next := l.algorithm.Next(&l.state, now, cost)
	if next == now {
		l.algorithm.Charge(&l.state, now, cost)
	}
	return time.Duration(next - now)
}

// join returns a place in the queue, or nil if cost has been spent or refused.
func (l *Limiter) join(cost int64, timeout time.Duration) (*waiter, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if cost > l.algorithm.MaxCost() {
		return nil, ErrCostTooHigh
	}
	if l.waiters.Len() == 0 && l.take(cost) == 0 {
		return nil, nil
	}
	w := &waiter{cost: cost, deadline: Never, wake: make(chan struct{}, 1)}
	if timeout < maxRefill {
		w.deadline = l.now().add(timeout)
		f := l.forecast()
		for e := l.waiters.Front(); e != nil; e = e.Next() {
			if ahead := e.Value.(*waiter); ahead.refused == nil {
				_ = f.serve(ahead.cost, Never) // a waiter that was accepted keeps its place
			}
		}
		if err := f.serve(w.cost, w.deadline); err != nil {
			return nil, err
		}
	}
	w.place = l.waiters.PushBack(w)
	return w, nil
}

// poll ends the wait of w, if its turn has come or its wait has failed. Otherwise, if w is first in
// the queue, due says when to poll again.
func (l *Limiter) poll(ctx context.Context, w *waiter) (due <-chan time.Time, done bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err = cmp.Or(ctx.Err(), w.refused); err == nil {
		if l.waiters.Front() != w.place {
			return nil, false, nil
		}
		if left := l.take(w.cost); left > 0 {
			return time.After(left), false, nil
		}
	}
	l.waiters.Remove(w.place)
	if first := l.waiters.Front(); first != nil {
		first.Value.(*waiter).signal()
	}
	return nil, true, err
}

func (w *waiter) signal() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// forecast plays the queue forward on a copy of the budget.
type forecast struct {
	algorithm Algorithm
	state     State
	at        Instant
}

func (l *Limiter) forecast() forecast { return forecast{l.algorithm, l.state.Clone(), l.now()} }

// serve lets cost go at its earliest, or says why it would not go by the deadline.
func (f *forecast) serve(cost int64, deadline Instant) error {
	if cost > f.algorithm.MaxCost() {
		return ErrCostTooHigh
	}
	next := f.algorithm.Next(&f.state, f.at, cost)
	if next > deadline {
		return ErrWaitTooLong
	}
	f.algorithm.Charge(&f.state, next, cost)
	f.at = next
	return nil
}
