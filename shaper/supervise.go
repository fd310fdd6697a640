package shaper

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/trend"
	"github.com/shaper/shaper/stats"
)

// managedRoute is what a worker keeps for a route from one run to the next. The worker's mutex guards it.
type managedRoute struct {
	totals stats.Totals // guarded by the engine's mutex instead
	runner *runner      // nil while the route does not run here
	// trend is the last hour of the route's runs on this worker. The engine's mutex guards it.
	trend trend.Recorder

	// core is set while a core source is subscribed to and the route does not run: before a takeover, and
	// through a restart. coreBusy says that a goroutine is opening or parking one.
	core     *coreBacklog
	coreBusy bool

	problem error // why the last run failed
	retryAt time.Time
}

// ready returns nil if the route is consumed here or leased to another worker. m may be nil.
func (m *managedRoute) ready(l lease.Lease, worker string) error {
	switch {
	case l.Holder != "" && l.Holder != worker && l.Alive:
		return nil
	case m != nil && m.runner != nil && m.runner.started:
		if problem := m.runner.reader.State().Problem; problem != "" {
			return errors.New(problem)
		}
		return nil
	case m != nil && m.problem != nil:
		return m.problem
	}
	return errors.New("no worker runs it yet")
}

// supervise starts and stops routes to match the plans and the leases, until ctx ends and all have
// stopped.
func (w *Worker) supervise(ctx context.Context) error {
	var abortCalls, abortWrites context.CancelFunc
	w.outOfTime, abortCalls = context.WithCancel(context.Background())
	defer abortCalls()
	w.lastWrites, abortWrites = context.WithCancel(context.Background())
	defer abortWrites()
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	var fatal error
	for stop := ctx.Done(); ; {
		w.mu.Lock()
		if w.nc.IsClosed() && fatal == nil && !w.stopping {
			fatal = &SetupError{errors.Join(errors.New("the connection to NATS is closed"), w.nc.LastError())}
			abortWrites()
		}
		if (ctx.Err() != nil || fatal != nil) && !w.stopping {
			w.stopping, stop = true, nil
			w.backend.leases.Leave()
			w.listeners.stopLocked(w.config.ShutdownTimeout)
			defer time.AfterFunc(w.config.ShutdownTimeout, abortCalls).Stop()
			defer time.AfterFunc(w.config.ShutdownTimeout+closeTimeout, abortWrites).Stop()
		}
		busy := w.reconcileLocked()
		done, lost := w.stopping && !busy, w.lostAtStop
		w.mu.Unlock()
		if done && lost > 0 {
			return errors.Join(fatal, fmt.Errorf("%d core messages could not be stored, and are lost", lost))
		} else if done {
			return fatal
		}
		select {
		case <-stop:
		case <-w.changed:
		case <-w.backend.leases.Changed():
			w.engine.poke()
		case <-tick.C:
		}
	}
}

// reconcileLocked does whatever the present state calls for, and reports whether anything is running.
func (w *Worker) reconcileLocked() (busy bool) {
	plans := map[string]*plan{}
	for _, p := range w.plans {
		plans[p.ID] = p
		if w.routes[p.ID] == nil {
			w.routes[p.ID] = &managedRoute{totals: stats.Totals{DeadLetteredBy: map[string]uint64{}}}
		}
	}
	inUse := map[string]bool{}
	for id, m := range w.routes {
		p := plans[id]
		if m.runner != nil {
			w.steerLocked(m.runner, p)
		} else {
			w.tendCoreLocked(m, p)
			if w.mayStartLocked(m, p) {
				w.launchLocked(m, p)
			}
		}
		switch {
		case m.runner != nil:
			for _, name := range m.runner.leases {
				inUse[name] = true
			}
		case m.core != nil || m.coreBusy:
			busy = true
		case p == nil:
			delete(w.routes, id)
		}
	}
	for name := range w.shared {
		inUse[name], busy = true, true
	}
	leases := w.backend.leases
	leases.Release(slices.DeleteFunc(leases.Held(), func(name string) bool {
		return inUse[name] || leases.Lease(name).Role == lease.Run
	})...)
	return busy || w.liveRunners > 0
}

// roleOf returns the most pressing role among the leases that a route needs, and whether another worker
// is ready to take any of them.
func roleOf(all leases, names []string) (role lease.Role, successor bool) {
	role = lease.Run
	for _, name := range names {
		l := all.Lease(name)
		successor = successor || l.Successor
		if l.Role == lease.Lost || role == lease.Run {
			role = l.Role
		}
	}
	return role, successor
}

// steerLocked stops a runner that should not go on as it is, and otherwise brings it up to date. p is
// nil if the route has been removed.
func (w *Worker) steerLocked(r *runner, p *plan) {
	role, successor := roleOf(w.backend.leases, r.leases)
	wantedHere := p != nil && !w.stopping
	r.successorWaits.Store(successor || wantedHere)
	switch {
	case role == lease.Lost:
		r.leaseLost.Store(true)
		r.abortCalls()
		w.stopRunnerLocked(r, stopToMove)
	case wantedHere && !p.replaces(r.latestPlan, r.classifier):
		w.stopRunnerLocked(r, stopToRestart)
	case role != lease.Run && successor:
		w.stopRunnerLocked(r, stopToMove)
	case role == lease.Run && w.stopping && w.backend.control != nil:
		// The leases have yet to say whether another worker takes over.
	case !wantedHere:
		w.stopRunnerLocked(r, stopForGood)
	case role != lease.Run:
		w.stopRunnerLocked(r, stopToMove)
	case p != r.latestPlan || !r.rateLapsesAt.IsZero() && !w.engine.clock.time().Before(r.rateLapsesAt):
		w.updateLocked(r, p)
	}
}

func (w *Worker) mayStartLocked(m *managedRoute, p *plan) bool {
	if p == nil || w.stopping || m.coreBusy || time.Now().Before(m.retryAt) {
		return false
	}
	if role, _ := roleOf(w.backend.leases, p.leases); role != lease.Run {
		return false
	}
	return !slices.ContainsFunc(p.Limits, func(l Limit) bool {
		return l.Shared && !w.shared[control.SharedOwner(l.Name)].accepts(l)
	})
}

// launchLocked starts a route whose leases the worker holds.
func (w *Worker) launchLocked(m *managedRoute, p *plan) {
	r := newRunner(w, m, p)
	m.runner, m.core = r, nil
	limits := p.limits(w.orders, w.engine.clock.time())
	shared := w.joinSharedLocked(limits)
	w.liveRunners++
	go func() {
		r.run(limits, shared, func(fault error) {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.releasedLocked(r, fault)
			w.leaveSharedLocked(shared, r.leaseLost.Load())
			signal(w.changed)
		})
		w.mu.Lock()
		defer w.mu.Unlock()
		w.liveRunners--
		signal(w.changed)
	}()
}

// releasedLocked notes that a run has let go of its route. After a fault, the next run waits a moment.
func (w *Worker) releasedLocked(r *runner, fault error) {
	m := r.managed
	m.runner = nil
	if r.core.reader != nil || len(r.core.messages) > 0 {
		m.core = r.core
	}
	if fault == nil || errors.Is(fault, context.Canceled) {
		return
	}
	if m.problem == nil || m.problem.Error() != fault.Error() {
		r.log.Error("the route cannot run, and will be tried again", zap.Error(fault))
	}
	pause := 250 * time.Millisecond
	if m.problem != nil {
		pause = time.Second
	}
	m.problem, m.retryAt = fault, time.Now().Add(pause)
	time.AfterFunc(pause, func() { signal(w.changed) })
}

// updateLocked gives a runner its present settings. One that is still starting gets them when it attaches.
func (w *Worker) updateLocked(r *runner, p *plan) {
	r.latestPlan = p
	if !r.started || r.stopReason != 0 {
		return
	}
	if err := r.update(w.settingsLocked(r)); err != nil {
		r.fail(err)
	}
}

// settingsLocked combines a runner's plan with the operators' orders. It arranges a reconcile for when
// the first temporary rate among them lapses.
func (w *Worker) settingsLocked(r *runner) settings {
	now, p := w.engine.clock.time(), r.latestPlan
	r.rateLapsesAt = time.Time{}
	for _, owner := range p.leases {
		for _, rate := range w.orders[owner].Rates {
			if rate.Until.After(now) && (r.rateLapsesAt.IsZero() || rate.Until.Before(r.rateLapsesAt)) {
				r.rateLapsesAt = rate.Until
			}
		}
	}
	if r.rateTimer != nil {
		r.rateTimer.Stop()
	}
	if !r.rateLapsesAt.IsZero() {
		r.rateTimer = time.AfterFunc(r.rateLapsesAt.Sub(now), func() { signal(w.changed) })
	}
	return settings{plan: p, policy: p.policy(w.orders, now), orders: w.orders[p.leases[0]]}
}

// runnerOf returns nil if the route does not run here.
func (w *Worker) runnerOf(id string) *runner {
	w.mu.Lock()
	defer w.mu.Unlock()
	if m := w.routes[id]; m != nil {
		return m.runner
	}
	return nil
}
