// Package overview merges what all of a namespace's workers report with what NATS holds for them, and
// picks out what needs attention. The status command and the dashboard both show its result.
//
// It only reads, and it never waits long. What could not be found out is marked as unknown and named in
// [Overview.Problems]; it is never given as zero. Start at [Gather], or at [Gatherer] to keep asking.
package overview

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/stats"
)

// requestTimeout bounds each wait for NATS or for the workers.
const requestTimeout = 2 * time.Second

// The states of a route that no worker reports on.
const (
	StateStopped stats.State = "stopped" // no worker runs it
	StateUnknown stats.State = "unknown" // its worker does not answer, or cannot be asked
)

// Overview is all workers and routes at one moment. It holds no message body and no secret, and none
// of its lists is nil.
type Overview struct {
	Time    time.Time `json:"time"`
	Workers []Worker  `json:"workers"`
	Routes  []Route   `json:"routes"`
	// Problems says what could not be found out.
	Problems []string `json:"problems"`
	// Attention lists what an operator should look at, most urgent first.
	Attention []Concern `json:"attention"`
	// DeadLetters counts those that are stored, by the name that their route had then. It is nil if NATS
	// could not say.
	DeadLetters map[string]uint64 `json:"dead_letters"`
}

// Worker is a worker that answered, or should have.
type Worker struct {
	Name string `json:"name"`
	// Answered is false for a worker that has a heartbeat in NATS, and gave no report.
	Answered bool `json:"answered"`
	// Routes counts the routes that the worker holds.
	Routes int `json:"routes"`
	// Problem is why the worker is not ready, or that it does not answer.
	Problem string `json:"problem,omitempty"`
	// ConfigRefused is set while the worker runs an earlier file, because it refused the latest.
	ConfigRefused bool `json:"config_refused,omitempty"`
}

// Route is a route as its worker sees it, with the Totals and Callers of all workers added up.
type Route struct {
	stats.Route

	// Running is set once a worker has started the route and reports on it. Otherwise only the Backlog is known,
	// as what waits in the source's stream, as far as NATS knows it.
	Running bool `json:"running"`
	// BacklogKnown is false if neither a worker nor NATS gave the Backlog.
	BacklogKnown bool `json:"backlog_known"`
	// ParkedRecords counts, if the route is not Running, the records of parked messages that Backlog leaves out.
	ParkedRecords uint64 `json:"parked_records,omitempty"`
	// Orders says what operators have ordered for the route and for its shared limits.
	Orders []string `json:"orders"`
	// DeadLetters counts those that are stored under the route's name, or under its ID if that was its
	// name before. It is nil if NATS could not say.
	DeadLetters *uint64 `json:"dead_letters"`
}

// facts is what an Overview is made of.
type facts struct {
	// reports has the caller's own first.
	reports []stats.Worker
	leases  lease.Snapshot
	// leasesUnknown is set if there may be workers that neither reports nor leases names.
	leasesUnknown bool
	orders        map[string]control.Orders
	deadLetters   map[string]uint64 // nil if unknown
}

// Gather asks every worker and NATS, and returns as soon as the workers with a heartbeat have
// answered. Whatever fails is among the Problems. own is the calling worker's report or, for any
// other caller, one from Expect.
func Gather(ctx context.Context, space store.Space, own stats.Worker) Overview {
	return gather(ctx, space, own, lease.Read)
}

func gather(ctx context.Context, space store.Space, own stats.Worker, readLeases func(context.Context, store.Space) (lease.Snapshot, error)) Overview {
	f := facts{deadLetters: map[string]uint64{}}
	var leasesErr, workersErr, ordersErr, lettersErr error
	reading, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var group sync.WaitGroup
	f.leases, leasesErr = readLeases(reading, space)
	jetStream := !store.IsNoJetStream(leasesErr)
	if jetStream {
		group.Go(func() { f.orders, ordersErr = control.Read(reading, space) })
		group.Go(func() { f.deadLetters, lettersErr = deadletter.Look(space).Counts(reading) })
	}
	f.reports, workersErr = ask(ctx, space, nil, own, func(w stats.Worker) string { return w.Worker }, f.leases.Workers)
	group.Wait()
	f.leasesUnknown = jetStream && leasesErr != nil
	if lettersErr != nil {
		f.deadLetters = nil
	}

	o := f.merge(time.Now())
	o.note(workersErr)
	if jetStream {
		// One fault usually fails them all.
		o.note(cmp.Or(leasesErr, ordersErr, lettersErr))
	}
	if leasesErr == nil {
		o.note(o.countStored(ctx, space))
	}
	o.Attention = o.concerns()
	return o
}

// Alone returns what one worker knows with no connection to NATS.
func Alone(own stats.Worker) Overview {
	o := facts{reports: []stats.Worker{own}, leasesUnknown: true}.merge(time.Now())
	o.note(errors.New("there is no connection to NATS, so only this worker is shown"))
	o.Attention = o.concerns()
	return o
}

// Expect returns a report from no worker, which makes Gather list these routes even if none runs them.
func Expect(routes []shaper.Route) stats.Worker {
	var report stats.Worker
	for _, route := range routes {
		r := stats.Route{Name: route.Name, ID: cmp.Or(route.ID, route.Name), State: stats.StateStandby}
		for i, limit := range route.Limits {
			r.Limits = append(r.Limits, stats.Limit{
				Name: cmp.Or(limit.Name, strconv.Itoa(i+1)), Algorithm: string(limit.Kind),
				Rate: limit.Rate.String(), PerSecond: limit.Rate.PerSecond(), Key: limit.Key, Shared: limit.Shared, Cost: limit.Cost,
			})
			if limit.Lookup.Rate != "" {
				r.Limits[i].Rate, r.Limits[i].PerSecond = limit.Lookup.Rate, 0
			}
		}
		report.Routes = append(report.Routes, r)
	}
	return report
}

func (o *Overview) note(err error) {
	if err != nil {
		o.Problems = append(o.Problems, err.Error())
	}
}

// countStored gives the routes that no worker reports on their backlog in NATS.
func (o *Overview) countStored(ctx context.Context, space store.Space) error {
	if !slices.ContainsFunc(o.Routes, func(r Route) bool { return !r.Running }) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stored, err := ReadStored(ctx, space)
	for i := range o.Routes {
		r := &o.Routes[i]
		if s := stored[r.ID]; s != nil && !r.Running {
			r.Backlog, r.BacklogKnown, r.ParkedRecords = int64(s.Backlog()), len(s.Consumers) > 0, s.ParkedRecords
			if s.ParkedRecords > 0 {
				r.HeldBy = strings.TrimPrefix(r.HeldBy+"; besides its backlog, it has "+s.Parked(), "; ")
			}
		}
	}
	return err
}
