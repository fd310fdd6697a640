package overview

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/trend"
	"github.com/shaper/shaper/stats"
)

// keepLeases is how late a Gatherer may be to list a new worker that has no routes.
const keepLeases = 10 * time.Second

// Gatherer gathers for callers that keep asking, such as dashboards. Reading the leases costs NATS a
// consumer, so a Gatherer keeps the leases while the workers' answers agree with them. All else is fresh.
// The zero Gatherer is ready, for any number of goroutines.
type Gatherer struct {
	kept atomic.Pointer[keptLeases]
}

type keptLeases struct {
	lease.Snapshot
	read time.Time
}

// Gather is like the function of that name.
func (g *Gatherer) Gather(ctx context.Context, space store.Space, own stats.Worker) Overview {
	if kept := g.kept.Load(); kept != nil && time.Since(kept.read) < keepLeases {
		o := gather(ctx, space, own, func(context.Context, store.Space) (lease.Snapshot, error) { return kept.Snapshot, nil })
		if o.settled() {
			return o
		}
	}
	fresh := &keptLeases{read: time.Now()}
	o := gather(ctx, space, own, func(ctx context.Context, space store.Space) (_ lease.Snapshot, err error) {
		fresh.Snapshot, err = lease.Read(ctx, space)
		return fresh.Snapshot, err
	})
	if !o.settled() || fresh.Holders == nil {
		fresh = nil
	}
	g.kept.Store(fresh)
	return o
}

// Trend returns the last hour of a route, from all the workers that have run it, oldest first. own is the
// calling worker's part. A stretch that no live worker remembers has no points.
func (g *Gatherer) Trend(ctx context.Context, space store.Space, routeID string, own stats.Trend) []stats.Point {
	var leases lease.Snapshot
	if kept := g.kept.Load(); kept != nil && time.Since(kept.read) < keepLeases {
		leases = kept.Snapshot
	} else {
		reading, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		leases, _ = lease.Read(reading, space) // Gather reports what fails here and below.
	}
	parts, _ := ask(ctx, space, nats.Header{trend.RequestHeader: {routeID}}, own, func(t stats.Trend) string { return t.Worker }, leases.Workers)
	var points []stats.Point
	for _, part := range parts {
		points = append(points, part.Points...)
	}
	slices.SortFunc(points, func(a, b stats.Point) int { return cmp.Compare(a.UnixMilli, b.UnixMilli) })
	return points
}

// settled reports whether every worker answered, and every route is running on one.
func (o *Overview) settled() bool {
	return len(o.Problems) == 0 &&
		!slices.ContainsFunc(o.Workers, func(w Worker) bool { return !w.Answered }) &&
		!slices.ContainsFunc(o.Routes, func(r Route) bool { return !r.Running })
}
