package shaper

import (
	"context"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/schedule"
)

// How often routes are maintained. A crash repeats what was settled since the last time.
const (
	maintainBusyEvery = 25 * time.Millisecond
	maintainIdleEvery = time.Second
)

// maintainRoutes runs each route's maintenance until ctx ends.
func (e *engine) maintainRoutes(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.maintainSoon:
			time.Sleep(maintainBusyEvery)
		case <-time.After(maintainIdleEvery):
		}
		e.mu.Lock()
		e.maintenanceDue = false
		runners := slices.Clone(e.runners)
		e.mu.Unlock()
		// The mutex is taken for one route at a time, so that many routes delay no call.
		for _, r := range runners {
			if r != nil {
				r.maintain()
			}
		}
	}
}

// scheduleMaintenanceLocked has the routes maintained within maintainBusyEvery.
func (e *engine) scheduleMaintenanceLocked() {
	if !e.maintenanceDue {
		e.maintenanceDue = true
		signal(e.maintainSoon)
	}
}

// maintain has the route's state saved and its finished records deleted, and resizes its window.
func (r *runner) maintain() {
	e := r.engine
	e.mu.Lock()
	due := r.attached && (r.active || e.clock.now() >= r.everySecondAt)
	e.mu.Unlock()
	if !due {
		return
	}
	e.do(func(now schedule.Instant) {
		if !r.attached {
			return
		}
		r.active = false
		r.resizeWindowLocked(now)
		r.saveMarkLocked()
		if now >= r.everySecondAt {
			r.everySecondAt = now + schedule.Instant(maintainIdleEvery*9/10)
			r.everySecondLocked(now)
		}
		if more := r.route.Purges().DropCancelled(now); r.route.Maintain(now) || more {
			r.markDirtyLocked()
		}
	})
}

// everySecondLocked does the part of maintenance that is too costly to do more often.
func (r *runner) everySecondLocked(now schedule.Instant) {
	source, lag, state := r.reader.State(), r.stores.lag(), r.writers[0].state
	r.route.SetLag(lag)
	if source.Pending == 0 && !source.Full && source.Problem == "" && r.engine.allowed() {
		state.Budgets.CaughtUp(now - lag)
	}
	if !r.stopping {
		r.setMarkLocked()
	}
	for _, w := range r.writers {
		if !r.stopping && r.engine.allowed() {
			w.verifyLocked(now)
		}
	}
	r.orders.purgeLocked(now)
	r.orders.retireCancelsLocked(now)
	r.monitor.sampleLocked(source, now)
}
