package shaper

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/journal"
)

const (
	// saveRetry is the wait after a write to a journal has failed.
	saveRetry = schedule.Instant(500 * time.Millisecond)
	// verifyEvery is how often a journal with nothing to write is checked to be still there.
	verifyEvery = schedule.Instant(3 * time.Second)
)

// stateWriter keeps the state of a route, or of a shared limit, written to its journal. One write is
// under way at a time.
type stateWriter struct {
	owner   string
	engine  *engine
	journal journalWriter
	writes  context.Context
	abort   context.CancelFunc

	// The engine's mutex guards the rest.
	state             *checkpoint.State
	busy              bool
	retryAt, verifyAt schedule.Instant
	problem           error
	// beforeWrite, if set, may add to the state just before it is written.
	beforeWrite func()
	// afterReset, if set, is called when NATS turns out to have lost writes, before the state is written again.
	afterReset func()
	// checkedAt is the start of the last request that NATS has answered. Any such request finds lost writes.
	checkedAt schedule.Instant
	// fenced is set once nothing more may be written: another worker has the journal, or it is closed.
	fenced bool
}

// openStateWriter reads an owner's state from its journal, and puts limits in force.
func openStateWriter(ctx context.Context, e *engine, s *stores, owner string, limits []budget.Limit) (*stateWriter, error) {
	w := &stateWriter{owner: owner, engine: e, state: checkpoint.New(), verifyAt: e.clock.now() + verifyEvery}
	var err error
	w.journal, err = s.loadJournal(ctx, owner, w.state.Restore)
	if err == nil {
		err = w.state.Resume(limits, e.clock.now())
	}
	if err != nil {
		return nil, fmt.Errorf("reading the budgets of %s: %w", owner, err)
	}
	w.writes, w.abort = context.WithCancel(context.Background())
	return w, nil
}

// saveLocked starts to write what has changed, unless a write is under way.
func (w *stateWriter) saveLocked(now schedule.Instant) {
	if w.busy || w.fenced || now < w.retryAt || !w.state.Dirty() {
		return
	}
	if w.beforeWrite != nil {
		w.beforeWrite()
	}
	batch := w.state.Batch(now)
	w.startLocked(func() error { return w.write(batch) }, func(err error, now schedule.Instant) {
		w.savedLocked(batch, err, now)
	})
}

// verifyLocked now and then asks whether NATS still has the journal, so that a state which NATS has lost
// is written again before a crash can lose it for good.
func (w *stateWriter) verifyLocked(now schedule.Instant) {
	if w.busy || w.fenced || now < w.verifyAt || w.state.Dirty() {
		return
	}
	w.startLocked(func() error { return w.journal.Append(w.writes, nil) }, func(err error, now schedule.Instant) {
		if errors.Is(err, journal.ErrReset) || errors.Is(err, journal.ErrFenced) {
			w.savedLocked(w.state.Batch(now), err, now)
		}
	})
}

// checkedSinceLocked reports whether NATS has answered a request that began at since or later. If not, it has one made.
func (w *stateWriter) checkedSinceLocked(since, now schedule.Instant) bool {
	if w.checkedAt >= since {
		return true
	}
	w.verifyAt = now
	w.verifyLocked(now)
	w.saveLocked(now)
	return false
}

// startLocked runs request off the engine's mutex, and then finish under it.
func (w *stateWriter) startLocked(request func() error, finish func(error, schedule.Instant)) {
	w.busy = true
	began := w.engine.clock.now()
	go func() {
		err := request()
		w.engine.do(func(now schedule.Instant) {
			w.busy, w.verifyAt = false, now+verifyEvery
			if !store.IsTransient(err) {
				w.checkedAt = began
			}
			finish(err, now)
			if w.state.Urgent() {
				w.saveLocked(now)
			}
		})
	}()
}

func (w *stateWriter) savedLocked(batch *checkpoint.Batch, err error, now schedule.Instant) {
	w.problem, w.fenced = err, w.fenced || errors.Is(err, journal.ErrFenced)
	if errors.Is(err, journal.ErrReset) && w.afterReset != nil {
		w.afterReset()
	}
	w.engine.sched.Saved(w.state, batch, err == nil, now)
	if err != nil && !errors.Is(err, journal.ErrReset) {
		w.retryAt = now + saveRetry
	}
}

func (w *stateWriter) write(batch *checkpoint.Batch) error {
	if batch.Cut {
		w.journal.Cut()
	}
	if err := w.journal.Append(w.writes, batch.Entries); err != nil || !batch.Trim {
		return err
	}
	return w.journal.Trim(w.writes)
}

// close ends the writing. With exact, it first writes the exact state, so that the next holder wastes
// nothing. Without exact, or if that write fails, the next holder starts as after a crash.
func (w *stateWriter) close(exact bool) (err error) {
	if exact {
		ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
		defer cancel()
		w.engine.do(func(schedule.Instant) { w.state.Close() })
		done := w.engine.await(ctx, func(now schedule.Instant) bool {
			err = w.problem
			w.saveLocked(now)
			return w.fenced || !w.busy && !w.state.Dirty()
		})
		if !done {
			err = errors.Join(err, ctx.Err())
		}
	}
	w.engine.do(func(schedule.Instant) { w.fenced = true })
	w.abort()
	w.engine.await(context.Background(), func(schedule.Instant) bool { return !w.busy })
	return err
}
