package shaper

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/stats"
)

// slot is what a worker keeps for a route from one run of it to the next.
type slot struct {
	totals stats.Totals // belongs to the engine's mutex
	run    *run         // nil while the route does not run here

	// A core source is subscribed to before a handover, and through a restart, so that nothing is
	// missed. left is the messages that the last run had read from it.
	listening *listener
	left      []Message

	problem error // why the last run failed
	retryAt time.Time
}

func (s *slot) ready(l lease.Lease, worker string) error {
	switch {
	case l.Holder != "" && l.Holder != worker && l.Alive:
		return nil
	case s != nil && s.run != nil && s.run.reading != nil:
		if problem := s.run.reading.State().Problem; problem != "" {
			return errors.New(problem)
		}
		return nil
	case s != nil && s.problem != nil:
		return s.problem
	}
	return errors.New("no worker runs it yet")
}

// supervise starts and stops routes to match the plans and the leases, until ctx ends and all have
// stopped.
func (w *Worker) supervise(ctx context.Context) error {
	// Calls in flight get as long as they need, except from a worker that is stopping.
	patience, losePatience := context.WithCancel(context.WithoutCancel(ctx))
	defer losePatience()
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	var fatal error
	for stop := ctx.Done(); ; {
		w.mu.Lock()
		if w.nc.IsClosed() && fatal == nil && !w.stopping {
			fatal = &SetupError{errors.Join(errors.New("the connection to NATS is closed"), w.nc.LastError())}
		}
		if (ctx.Err() != nil || fatal != nil) && !w.stopping {
			w.stopping, stop = true, nil
			w.site.leases.Leave()
			defer time.AfterFunc(w.config.ShutdownTimeout, losePatience).Stop()
		}
		busy := w.reconcile(patience)
		done := w.stopping && !busy
		w.mu.Unlock()
		if done {
			return fatal
		}
		select {
		case <-stop:
		case <-w.changed:
		case <-w.site.leases.Changed():
			w.engine.poke()
		case <-tick.C:
		}
	}
}

// reconcile does whatever the present state calls for, and reports whether anything is running.
func (w *Worker) reconcile(patience context.Context) (busy bool) {
	plans := map[string]*plan{}
	for _, p := range w.plans {
		if plans[p.ID] = p; w.slots[p.ID] == nil {
			w.slots[p.ID] = &slot{totals: stats.Totals{DeadLetteredBy: map[string]uint64{}}}
		}
	}
	inUse := map[string]bool{}
	for id, s := range w.slots {
		p := plans[id]
		if s.run != nil {
			w.steer(s.run, p)
		} else if w.listen(s, p); w.mayStart(s, p) {
			w.launch(patience, s, p)
		}
		if s.run != nil {
			busy = true
			for _, name := range s.run.plan.leases {
				inUse[name] = true
			}
		} else if p == nil && s.listening == nil {
			delete(w.slots, id)
		}
		busy = busy || s.listening != nil
	}
	for name := range w.shared {
		inUse[name], busy = true, true
	}
	w.site.leases.Release(slices.DeleteFunc(w.site.leases.Held(), func(name string) bool {
		return inUse[name] || w.site.leases.Lease(name).Role == lease.Run
	})...)
	return busy
}

// role returns the most pressing role among the leases that a route needs.
func (w *Worker) role(p *plan) (role lease.Role, successor bool) {
	role = lease.Run
	for _, name := range p.leases {
		l := w.site.leases.Lease(name)
		if successor = successor || l.Successor; l.Role == lease.Lost || role == lease.Run {
			role = l.Role
		}
	}
	return role, successor
}

// steer stops a run that should not go on as it is, and otherwise brings it up to date.
func (w *Worker) steer(run *run, p *plan) {
	role, successor := w.role(run.plan)
	switch {
	case role == lease.Lost:
		run.stop(lost)
		run.runner.endLease()
	case p != nil && !w.stopping && !p.replaces(run.plan, run.runner.classifier):
		run.stop(restarts)
	case role != lease.Run && successor:
		run.stop(moves)
	case role == lease.Run && w.stopping && w.site.control != nil:
		// The leases have yet to say whether anybody takes over.
	case p == nil || w.stopping:
		run.stop(ends)
	case role != lease.Run:
		run.stop(moves)
	case p != run.plan || !run.lapse.IsZero() && !w.engine.clock.time().Before(run.lapse):
		w.update(run, p)
	}
}

func (w *Worker) mayStart(s *slot, p *plan) bool {
	if p == nil || w.stopping || time.Now().Before(s.retryAt) || s.listening.pending(p) {
		return false
	}
	if role, _ := w.role(p); role != lease.Run {
		return false
	}
	return !slices.ContainsFunc(p.Limits, func(l Limit) bool {
		return l.Shared && !w.shared[control.SharedOwner(l.Name)].takes(l)
	})
}

func (w *Worker) updateAll() {
	for _, s := range w.slots {
		if s.run != nil {
			w.update(s.run, s.run.plan)
		}
	}
}

// update gives a run its present settings. One that is still starting picks them up when it attaches.
func (w *Worker) update(run *run, p *plan) {
	if run.plan = p; run.reading == nil || run.stopped {
		return
	}
	if err := run.runner.update(w.settings(run)); err != nil {
		run.runner.fail(err)
	}
}

func (w *Worker) settings(run *run) settings {
	now, p := w.engine.clock.time(), run.plan
	run.lapse = time.Time{}
	for _, owner := range p.leases {
		for _, r := range w.orders[owner].Rates {
			if r.Until.After(now) && (run.lapse.IsZero() || r.Until.Before(run.lapse)) {
				run.lapse = r.Until
			}
		}
	}
	if run.lapses != nil {
		run.lapses.Stop()
	}
	if !run.lapse.IsZero() {
		run.lapses = time.AfterFunc(run.lapse.Sub(now), func() { signal(w.changed) })
	}
	return settings{plan: p, policy: p.policy(w.orders, now), purges: w.orders[p.leases[0]].Purges, resets: w.orders[p.leases[0]].Resets}
}

func (w *Worker) runnerOf(id string) *runner {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s := w.slots[id]; s != nil && s.run != nil {
		return s.run.runner
	}
	return nil
}

// removeOrder takes an order off the record once it has been carried out.
func (w *Worker) removeOrder(owner string, remove func(*control.Orders)) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	if err := w.site.control.Change(ctx, owner, remove); err != nil {
		w.log.Debug("an order that is done stays on record", zap.Error(err))
	}
}
