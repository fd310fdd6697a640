package overview

import (
	"cmp"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/stats"
)

func (f facts) merge(now time.Time) Overview {
	o := Overview{Time: now, Workers: f.workers(), Routes: []Route{}, Problems: []string{}}
	var ids []string
	views := map[string][]stats.Route{}
	for _, report := range f.reports {
		for _, view := range report.Routes {
			if views[view.ID] == nil {
				ids = append(ids, view.ID)
			}
			views[view.ID] = append(views[view.ID], view)
		}
	}
	held := map[string]int{}
	for _, id := range ids {
		route := f.route(views[id], now)
		o.Routes = append(o.Routes, route)
		held[route.Worker]++
	}
	for i := range o.Workers {
		o.Workers[i].Routes = held[o.Workers[i].Name]
	}
	return o
}

func (f facts) workers() []Worker {
	workers := []Worker{}
	for _, report := range f.reports {
		if report.Worker != "" {
			workers = append(workers, Worker{Name: report.Worker, Answered: true, Problem: report.Problem})
		}
	}
	for _, w := range f.leases.Workers {
		if answered(f.reports, w.Name) {
			continue
		}
		problem := "it does not answer"
		if w.Stale {
			problem = "it does not answer, and its heartbeat has stopped"
		}
		workers = append(workers, Worker{Name: w.Name, Problem: problem})
	}
	slices.SortFunc(workers, func(a, b Worker) int { return cmp.Compare(a.Name, b.Name) })
	return workers
}

// route merges the workers' views of one route.
func (f facts) route(views []stats.Route, now time.Time) Route {
	holder := f.leases.Holders[control.RouteOwner(views[0].ID)]
	// In a handover two workers report on it.
	closeness := func(view stats.Route) int {
		switch {
		case view.State == stats.StateStandby:
			return 0
		case view.State == stats.StateStarting:
			return 1
		case view.Worker != holder.Name:
			return 2
		}
		return 3
	}
	best := slices.MaxFunc(views, func(a, b stats.Route) int { return cmp.Compare(closeness(a), closeness(b)) })

	r := Route{Route: best, DeadLetters: f.deadLetters[best.Name]}
	r.Running = r.State != stats.StateStandby && r.State != stats.StateStarting
	r.BacklogKnown = r.Running
	r.Limits = append([]stats.Limit{}, r.Limits...)
	r.BusiestKeys = append([]stats.Key{}, r.BusiestKeys...)
	r.Totals = stats.Totals{DeadLetteredBy: map[string]uint64{}}
	for _, view := range views {
		add(&r.Totals, view.Totals)
	}
	r.Orders = Describe(f.orders[control.RouteOwner(r.ID)], now)
	for _, limit := range r.Limits {
		if limit.Shared {
			r.Orders = append(r.Orders, Describe(f.orders[control.SharedOwner(limit.Name)], now)...)
		}
	}
	if r.State != stats.StateStandby {
		return r
	}
	if f.leases.Holders != nil {
		r.Worker = holder.Name
	}
	switch {
	case r.Worker != "" && answered(f.reports, r.Worker):
		r.State, r.HeldBy = stats.StateStarting, "its worker has just taken it over"
	case r.Worker != "" && !holder.Stale:
		r.State, r.HeldBy = StateUnknown, "its worker does not answer"
	default:
		r.State, r.HeldBy, r.Worker = StateStopped, "no worker runs it", ""
	}
	return r
}

func add(sum *stats.Totals, t stats.Totals) {
	sum.Received += t.Received
	sum.Delivered += t.Delivered
	sum.Dropped += t.Dropped
	sum.DeadLettered += t.DeadLettered
	for reason, n := range t.DeadLetteredBy {
		sum.DeadLetteredBy[reason] += n
	}
	sum.Lost += t.Lost
	sum.Calls += t.Calls
	sum.Failed += t.Failed
	sum.Throttled += t.Throttled
	addHistogram(&sum.Wait, t.Wait)
	addHistogram(&sum.CallTime, t.CallTime)
}

func addHistogram(sum *stats.Histogram, h stats.Histogram) {
	for i, n := range h.Counts {
		sum.Counts[i] += n
	}
	sum.SumSeconds += h.SumSeconds
}
