package overview

import (
	"cmp"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/stats"
)

func (f facts) merge(now time.Time) Overview {
	o := Overview{Time: now, Workers: f.workers(), Routes: []Route{}, Problems: []string{}, DeadLetters: f.deadLetters}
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
	for i := range o.Routes {
		o.Routes[i].DeadLetters = o.deadLettersOf(&o.Routes[i])
	}
	for i := range o.Workers {
		o.Workers[i].Routes = held[o.Workers[i].Name]
	}
	return o
}

// deadLettersOf returns nil if the number is unknown. A route that is renamed keeps its old name as its ID.
func (o *Overview) deadLettersOf(r *Route) *uint64 {
	if o.DeadLetters == nil {
		return nil
	}
	count := o.DeadLetters[r.Name]
	if r.ID != r.Name && !slices.ContainsFunc(o.Routes, func(other Route) bool { return other.Name == r.ID }) {
		count += o.DeadLetters[r.ID]
	}
	return &count
}

func (f facts) workers() []Worker {
	workers := []Worker{}
	for _, report := range f.reports {
		if report.Worker != "" {
			workers = append(workers, Worker{Name: report.Worker, Answered: true, Problem: report.Problem, ConfigRefused: report.ConfigRefused})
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
	// In a handover two workers report on the route. The one that is closest to running it is believed.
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

	r := Route{Route: best}
	r.Running = r.State != stats.StateStandby && r.State != stats.StateStarting
	r.BacklogKnown = r.Running
	r.Limits = append([]stats.Limit{}, r.Limits...)
	r.BusiestKeys = append([]stats.Key{}, r.BusiestKeys...)
	r.Totals = stats.Totals{DeadLetteredBy: map[string]uint64{}}
	for _, view := range views {
		add(&r.Totals, view.Totals)
	}
	r.Callers = sumCallers(views)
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
	case f.leasesUnknown:
		r.State, r.HeldBy = StateUnknown, "no worker that could be asked runs it, and NATS did not say which does"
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

// sumCallers adds up the callers of every worker's listener. It is nil for a route with no listener.
func sumCallers(views []stats.Route) (sum *stats.Callers) {
	for _, view := range views {
		if view.Callers == nil {
			continue
		}
		if sum == nil {
			sum = &stats.Callers{Listen: view.Callers.Listen, RefusedBy: map[string]uint64{}}
		}
		sum.Waiting += view.Callers.Waiting
		sum.Refused += view.Callers.Refused
		for reason, n := range view.Callers.RefusedBy {
			sum.RefusedBy[reason] += n
		}
	}
	return sum
}

func addHistogram(sum *stats.Histogram, h stats.Histogram) {
	for i, n := range h.Counts {
		sum.Counts[i] += n
	}
	sum.SumSeconds += h.SumSeconds
}
