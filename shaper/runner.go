package shaper

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/handover"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/stats"
)

// runner is one run of a route on this worker: from its source, through the scheduler, to its sink. Its
// life cycle is [runner.run]. Its methods that end in Locked need the engine's mutex.
type runner struct {
	// These are set before the route is attached to the engine, and do not change.
	worker     *Worker
	managed    *managedRoute
	engine     *engine
	stores     *stores
	env        Env
	log        *zap.Logger
	leases     []string
	classifier *schedule.Classifier
	origin     message.Origin
	volatile   bool // the source stores nothing, as a core source does
	reader     Reader
	callers    *callerQueue // nil unless the source is a CallerSource
	route      *schedule.Route
	writers    []*stateWriter // the route's own, and then those of its shared limits

	// A stop ends these three in turn. running covers starting, reading, connecting and reading parked
	// messages back; calls covers the calls in flight; writes covers storing what became of messages.
	running, calls, writes   context.Context
	stopRunning, abortWrites context.CancelFunc
	abortCalls               context.CancelFunc

	stopAsked chan struct{} // closed once stopReason is set
	failed    chan error    // gets the fault that the route must be started again for
	// leaseLost says that the route may be another worker's already, so nothing more is saved.
	leaseLost atomic.Bool
	// successorWaits says that another run could start if this one let go of the route.
	successorWaits atomic.Bool
	// handedOver says that the calls in flight belong to the next run.
	handedOver atomic.Bool
	// inheritance is nil unless earlier runs left calls in flight.
	inheritance atomic.Pointer[handover.Inheritance]
	// latestSink is sink, for checking messages off the engine's mutex.
	latestSink atomic.Pointer[openSink]

	// These belong to the goroutine in run.
	core             *coreBacklog
	loops, openSinks sync.WaitGroup

	// The worker's mutex guards these.
	latestPlan   *plan
	started      bool
	stopReason   stopReason
	rateLapsesAt time.Time // when the first temporary rate ends
	rateTimer    *time.Timer

	// The engine's mutex guards the rest.
	plan     *plan
	policy   schedule.Policy
	sink     *openSink
	inFlight []*Call
	reporter *handover.Reporter
	tasks    int // started by startTaskLocked, and not finished
	totals   *stats.Totals

	window  window
	lookups lookups
	orders  orderQueue
	parker  parker
	settler settler
	monitor monitor

	attached, stopping, sourceEnded, markInDoubt bool
	// dirty is set while the runner is in the engine's dirty list, and active until its next maintenance.
	dirty, active bool
	everySecondAt schedule.Instant
}

// settings is what a runner is told to keep to. It can change while the route runs.
type settings struct {
	plan   *plan
	policy schedule.Policy
	orders control.Orders // the route's own
}

// newRunner needs the worker's mutex. The runner takes over the route's core backlog, if it has one.
func newRunner(w *Worker, m *managedRoute, p *plan) *runner {
	env := w.env(w.backend, p, w.plans)
	r := &runner{
		worker: w, managed: m, engine: w.engine, stores: w.backend.stores, env: env, log: env.Log, leases: p.leases,
		classifier: p.classifier, origin: message.OriginOf(env.Namespace, p.ID), volatile: p.Source.MemoryLimit() > 0,
		stopAsked: make(chan struct{}), failed: make(chan error, 1),
		core: cmp.Or(m.core, &coreBacklog{}), latestPlan: p, plan: p, totals: &m.totals,
	}
	r.core.plan, r.reader, r.env.Confirm = p, r.core.reader, r.confirmStored
	if p.callers != nil {
		r.callers, r.reader = newCallerQueue(r, w.listeners.lobbies[p.ID]), &noMessages{}
	}
	r.orders.runner, r.parker.runner, r.settler.runner, r.monitor.runner = r, r, r, r
	r.monitor.trend = &m.trend
	r.running, r.stopRunning = context.WithCancel(context.Background())
	r.calls, r.abortCalls = context.WithCancel(w.outOfTime)
	r.writes, r.abortWrites = context.WithCancel(context.Background())
	return r
}

// attach opens the sink and starts pacing, with the messages that the last run left unsettled.
func (r *runner) attach(s settings, unsettled []*Message) error {
	sink, err := r.openSink(s.plan)
	if err != nil {
		return err
	}
	items := make([]*schedule.Item, len(unsettled))
	for i, m := range unsettled {
		items[i] = r.fillItem(new(schedule.Item), m)
	}
	r.engine.do(func(now schedule.Instant) {
		if err = r.applyLocked(s, sink, now); err != nil {
			sink.releaseLocked()
			return
		}
		r.engine.addLocked(r)
		r.writers[0].beforeWrite, r.writers[0].afterReset = r.saveMarkLocked, r.doubtMarkLocked
		r.admitLocked(items, now)
		r.engine.sched.Attach(r.route, now)
		r.attached, r.window.measuredAt = true, now
	})
	return err
}

func (r *runner) openSink(p *plan) (*openSink, error) {
	sink, err := newOpenSink(r.calls, p, r.env, r.engine.answered)
	if err != nil {
		return nil, err
	}
	r.callers.wrapSink(sink)
	r.openSinks.Add(1)
	sink.closed = r.openSinks.Done
	r.latestSink.Store(sink)
	return sink, nil
}

// update has new settings take effect for waiting messages at once.
func (r *runner) update(s settings) (err error) {
	sink := r.latestSink.Load()
	// A sink that holds a function never equals itself, so sinks are compared only when the plan is new.
	if s.plan != sink.plan && !reflect.DeepEqual(sink.plan.Sink, s.plan.Sink) {
		if sink, err = r.openSink(s.plan); err != nil {
			return err
		}
	}
	r.engine.do(func(now schedule.Instant) { err = r.applyLocked(s, sink, now) })
	return err
}

func (r *runner) applyLocked(s settings, sink *openSink, now schedule.Instant) error {
	samePlan := r.plan == s.plan
	r.plan = s.plan
	r.orders.setLocked(s.orders, now)
	policy, old := withTraits(s.policy, sink.Traits()), r.sink
	if sink == old && (samePlan || s.plan.Lookup.Bucket == "") && reflect.DeepEqual(policy, r.policy) {
		return nil
	}
	r.sink = sink
	r.setLookupLocked()
	if old != nil && old != sink {
		old.releaseLocked()
		if sinkDiffers(old.plan.Sink, sink.plan.Sink) {
			r.route.SinkChanged(now)
		}
	}
	shared, writers := map[string]*checkpoint.State{}, r.writers[1:]
	for _, l := range policy.Limits {
		if !l.Shared {
			continue
		}
		shared[l.Name], writers = writers[0].state, writers[1:]
		if err := shared[l.Name].Budgets.SetLimits([]budget.Limit{l}, now); err != nil {
			return err
		}
	}
	r.policy = policy
	r.window.setBounds(policy, r.classifier.Keyed() || s.plan.NotBefore != "" || r.route.Collapses())
	r.resizeWindowLocked(now)
	r.markDirtyLocked()
	return r.route.SetPolicy(policy, sink, shared, now)
}

// startTaskLocked runs task off the engine's mutex, and then finish under it. A stop waits for all tasks.
func (r *runner) startTaskLocked(task func(), finish func(now schedule.Instant)) {
	r.tasks++
	go func() {
		task()
		r.engine.do(func(now schedule.Instant) {
			r.tasks--
			finish(now)
			r.markDirtyLocked()
		})
	}()
}

// markDirtyLocked has the runner's settler flushed at the end of the engine's present step.
func (r *runner) markDirtyLocked() {
	if !r.dirty {
		r.dirty = true
		r.engine.dirty = append(r.engine.dirty, r)
	}
}

// saveLocked starts to write the route's state, or that of one of its shared limits.
func (r *runner) saveLocked(state *checkpoint.State, now schedule.Instant) {
	w := r.writers[slices.IndexFunc(r.writers, func(w *stateWriter) bool { return w.state == state })]
	if w.fenced && !r.stopping {
		r.route.Stop()
		r.fail(fmt.Errorf("%s: %w", w.owner, w.problem))
	}
	w.saveLocked(now)
}
