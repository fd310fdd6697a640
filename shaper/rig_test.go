package shaper

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/stats"
)

const ms = time.Millisecond

// rig runs the real Worker, but for its setting up, in a world on virtual time.
type rig struct {
	*world
	t      *testing.T
	began  time.Time
	in     *stream
	worker *Worker
	leases *testLeases
	stop   func()
	// stopFails says that the worker is expected to stop with an error.
	stopFails bool

	callsMu sync.Mutex
	calls   []seen
}

// seen is a call as the sink saw it.
type seen struct {
	at       time.Duration
	subject  string
	sequence uint64
	id       string
	attempts int
}

// testLeases gives the worker every lease. They are valid while it lives and is not cut off.
type testLeases struct {
	soleWorker
	life    *life
	cutOff  atomic.Bool
	changed chan struct{}
	role    atomic.Pointer[lease.Lease]
}

func (l *testLeases) Valid() bool              { return l.life.alive() && !l.cutOff.Load() }
func (l *testLeases) Changed() <-chan struct{} { return l.changed }
func (l *testLeases) Lease(name string) lease.Lease {
	return *cmp.Or(l.role.Load(), new(l.soleWorker.Lease(name)))
}

func inRig(t *testing.T, test func(t *testing.T, r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{streams: map[string]*stream{}, journals: map[string]*memoryJournal{}, records: map[uint64]record{}, callLogs: memoryCallLogs()}
		r := &rig{world: w, t: t, began: time.Now(), in: w.stream("in"), stop: func() {}}
		defer func() { r.stop() }()
		test(t, r)
	})
}

func limitOf(kind algorithms.Kind, rate, key string) Limit {
	r, err := algorithms.ParseRate(rate)
	if err != nil {
		panic(err)
	}
	return Limit{Config: algorithms.Config{Kind: kind, Rate: r}, Key: key}
}

func leaky(rate, key string) Limit { return limitOf(algorithms.LeakyBucket, rate, key) }

// sink records each call, and then lets answer decide it.
func (r *rig) sink(answer func(ctx context.Context, m *Message) error) Sink {
	return SinkFunc(func(ctx context.Context, m *Message) error {
		r.callsMu.Lock()
		r.calls = append(r.calls, seen{time.Since(r.began), m.Subject, m.Sequence, m.ID(), m.Attempts})
		r.callsMu.Unlock()
		if answer == nil {
			return nil
		}
		return answer(ctx, m)
	})
}

func (r *rig) route(limits ...Limit) Route {
	return Route{Name: "api", Source: r.in, Sink: r.sink(nil), Limits: limits}
}

// start runs a worker, which crashes at its nth write if crashAt is above zero.
func (r *rig) start(crashAt int, routes ...Route) {
	r.t.Helper()
	w, err := NewWorker(&nats.Conn{}, Config{Routes: routes})
	if err != nil {
		r.t.Fatal(err)
	}
	r.mu.Lock()
	r.life = &life{world: r.world, writesLeft: crashAt, crashed: make(chan struct{})}
	r.mu.Unlock()
	r.worker, r.leases = w, &testLeases{soleWorker: soleWorker{w.name}, life: r.life, changed: make(chan struct{}, 1)}
	w.backend = &backend{stores: r.life.stores(), leases: r.leases}
	w.engine = newEngine(newClock(0), timer.NewCoarse(), r.leases.Valid)
	leases := r.leases
	running, stop := context.WithCancel(context.Background())
	ticking, stopTicking := context.WithCancel(context.Background())
	var group sync.WaitGroup
	group.Go(func() { w.engine.run(ticking) })
	group.Go(func() {
		defer stopTicking()
		if err := w.supervise(running); (err != nil) != r.stopFails && leases.life.alive() {
			r.t.Errorf("the worker stopped with %v", err)
		}
	})
	r.stop = func() {
		stop()
		group.Wait()
	}
}

func (r *rig) reload(routes ...Route) {
	r.t.Helper()
	if err := r.worker.Reload(r.t.Context(), Config{Routes: routes}); err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) setRole(l lease.Lease) {
	r.leases.role.Store(&l)
	signal(r.leases.changed)
}

func (r *rig) status() stats.Route { return r.worker.Status().Routes[0] }

// seen returns the calls for a subject, or all for "".
func (r *rig) seen(subject string) []seen {
	synctest.Wait()
	r.callsMu.Lock()
	defer r.callsMu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.calls), func(c seen) bool { return subject != "" && c.subject != subject })
}

// inOrder reports whether the first calls for each message came in the order of the source.
func inOrder(calls []seen) bool {
	var highest uint64
	known := map[uint64]bool{}
	for _, c := range calls {
		if !known[c.sequence] && c.sequence < highest {
			return false
		}
		known[c.sequence], highest = true, max(highest, c.sequence)
	}
	return true
}

func peak(calls []seen, stretch time.Duration) (most int) {
	first := 0
	for i, c := range calls {
		for c.at-calls[first].at >= stretch {
			first++
		}
		most = max(most, i-first+1)
	}
	return most
}

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantBetween[T cmp.Ordered](t *testing.T, what string, got, least, most T) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s: got %v, want %v to %v", what, got, least, most)
	}
}
