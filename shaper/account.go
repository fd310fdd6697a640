package shaper

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/timer"
)

// account keeps the ledger of a route, or of a shared limit, written to its journal.
type account struct {
	owner   string
	engine  *engine
	ledger  *checkpoint.State
	journal journalWriter
	writes  context.Context
	abort   context.CancelFunc

	saving  bool
	retryAt schedule.Instant
	problem error
	fenced  bool // another worker has written: this one must stop
}

// openAccount restores a ledger, and puts limits in force.
func openAccount(ctx context.Context, e *engine, s *stores, owner string, limits []budget.Limit) (*account, error) {
	a := &account{owner: owner, engine: e, ledger: checkpoint.New()}
	var err error
	if a.journal, err = s.loadJournal(ctx, owner, a.ledger.Restore); err == nil {
		err = a.ledger.Resume(limits, e.clock.now())
	}
	if err != nil {
		return nil, fmt.Errorf("reading the budgets of %s: %w", owner, err)
	}
	a.writes, a.abort = context.WithCancel(context.Background())
	return a, nil
}

// save starts the next write, unless one is under way.
func (a *account) save(now schedule.Instant) {
	if a.saving || a.fenced || now < a.retryAt || !a.ledger.Dirty() {
		return
	}
	a.saving = true
	batch := a.ledger.Batch(now)
	go func() {
		err := a.write(batch)
		a.engine.do(func(now schedule.Instant) {
			a.saving, a.problem, a.fenced = false, err, errors.Is(err, journal.ErrFenced)
			a.engine.sched.Saved(a.ledger, batch, err == nil, now)
			if err != nil && !errors.Is(err, journal.ErrReset) {
				a.retryAt = now + schedule.Instant(500*time.Millisecond)
			}
			if a.ledger.Urgent() {
				a.save(now)
			}
		})
	}()
}

func (a *account) write(batch *checkpoint.Batch) error {
	if batch.Cut {
		a.journal.Cut()
	}
	if err := a.journal.Append(a.writes, batch.Entries); err != nil || !batch.Trim {
		return err
	}
	return a.journal.Trim(a.writes)
}

// close writes the exact state, so that the next holder wastes nothing. If that fails, or exact is
// false, the next holder starts as after a crash.
func (a *account) close(ctx context.Context, exact bool) (err error) {
	defer a.abort()
	if exact {
		a.engine.do(func(schedule.Instant) { a.ledger.Close() })
		done := a.engine.await(ctx, func(now schedule.Instant) bool {
			err = a.problem
			a.save(now)
			return a.fenced || !a.saving && !a.ledger.Dirty()
		})
		if !done {
			err = errors.Join(err, ctx.Err())
		}
	}
	a.engine.do(func(schedule.Instant) { a.fenced = true })
	a.abort()
	a.engine.await(context.Background(), func(schedule.Instant) bool { return !a.saving })
	return err
}

// await asks, under the mutex, until the answer is yes. It reports false if ctx ends first. Only
// stopping waits like this, so it can afford to poll.
func (e *engine) await(ctx context.Context, ready func(now schedule.Instant) bool) (ok bool) {
	for pause := 200 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if e.do(func(now schedule.Instant) { ok = ready(now) }); ok || !timer.Sleep(ctx, pause) {
			return ok
		}
	}
}
