package overview

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/stats"
)

// keepLeases is how late a Gatherer may be to list a new worker that has no routes.
const keepLeases = 10 * time.Second

// Gatherer gathers for callers that keep asking, such as dashboards. Reading the leases costs NATS a
// consumer, so it keeps them for as long as the workers' answers bear them out. All else is fresh.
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

// settled reports whether every worker answered, and every route is running on one.
func (o *Overview) settled() bool {
	return len(o.Problems) == 0 &&
		!slices.ContainsFunc(o.Workers, func(w Worker) bool { return !w.Answered }) &&
		!slices.ContainsFunc(o.Routes, func(r Route) bool { return !r.Running })
}
