package shaper

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/stats"
)

// runner is one route while this worker runs it: from its source, through the scheduler, to its sink.
type runner struct {
	// These are set before the route is attached, and do not change.
	engine     *engine
	stores     *stores
	env        Env
	log        *zap.Logger
	classifier *schedule.Classifier
	origin     message.Origin
	volatile   bool // its source stores nothing
	reader     Reader
	route      *schedule.Route
	accounts   []*account // its own, then those of its shared limits
	checker    atomic.Pointer[outlet]
	// connects ends when the route stops, calls when it can wait for them no longer, and writes when
	// it can wait for NATS no longer.
	connects, calls, writes       context.Context
	endConnects, endCalls, endAll context.CancelFunc
	// leased also ends when the lease is lost, since what is parked after that would be sent twice.
	leased   context.Context
	endLease context.CancelFunc
	// failed gets the fault that the route must be started again for.
	failed chan error

	// The rest belongs to the engine's mutex.
	plan   *plan
	policy schedule.Policy
	outlet *outlet
	window window
	purges []control.Purge
	resets []control.Reset // those that have been carried out, and are still on record
	// carriedOut is given the edit that takes an order off the record.
	carriedOut func(remove func(*control.Orders))

	attached, stopping, abandoning bool
	pending                        int // tasks in the background
	letters, results               stage
	letterProblem                  error
	markDue                        bool // a message that overflowed has been settled since the mark was taken
	acks                           []uint64
	lot                            lot

	// dirty is set while the runner is in the engine's dirty, and active until its next housekeeping.
	dirty, active bool
	tidyAt        schedule.Instant
	gauge         gauge
	totals        *stats.Totals
	sent          uint64
	settled       uint64
	lost          int64
	lastLogged    *schedule.Disposition
	logged        map[string]time.Time
}

// settings is what a runner is told to keep to. It can change while the route runs.
type settings struct {
	plan   *plan
	policy schedule.Policy
	purges []control.Purge
	resets []control.Reset
}

func newRunner(e *engine, s *stores, env Env, p *plan, totals *stats.Totals) *runner {
	r := &runner{
		engine: e, stores: s, env: env, log: env.Log, plan: p, classifier: p.classifier, totals: totals,
		origin: message.OriginOf(env.Namespace, p.ID), volatile: p.Source.MemoryLimit() > 0,
		failed: make(chan error, 1), logged: map[string]time.Time{},
	}
	r.writes, r.endAll = context.WithCancel(context.Background())
	r.leased, r.endLease = context.WithCancel(r.writes)
	r.calls, r.endCalls = context.WithCancel(r.writes)
	r.connects, r.endConnects = context.WithCancel(r.calls)
	return r
}

// attach starts pacing.
func (r *runner) attach(s settings, first []Message) error {
	o, err := r.openSink(s.plan)
	if err != nil {
		return err
	}
	r.checker.Store(o)
	items := r.appendItems(nil, first, new(spares[schedule.Item]))
	r.engine.do(func(now schedule.Instant) {
		if err = r.apply(s, o, now); err != nil {
			return
		}
		r.engine.add(r)
		for _, it := range items {
			r.route.Admit(it, now)
		}
		r.totals.Received += uint64(len(items))
		r.engine.sched.Attach(r.route, now)
		r.markDirty()
		r.attached, r.window.measuredAt = true, now
	})
	if err != nil {
		_ = o.Close()
	}
	return err
}

func (r *runner) openSink(p *plan) (*outlet, error) {
	o, err := openOutlet(r.calls, p.Sink, r.env, r.engine.answered)
	if err == nil {
		o.runner, o.plan = r, p
	}
	return o, err
}

// update has new settings take effect for waiting messages at once.
func (r *runner) update(s settings) (err error) {
	o := r.checker.Load()
	// A function never equals itself, so sinks are compared only when the plan is new.
	if s.plan != o.plan && !reflect.DeepEqual(o.plan.Sink, s.plan.Sink) {
		if o, err = r.openSink(s.plan); err != nil {
			return err
		}
		r.checker.Store(o)
	}
	r.engine.do(func(now schedule.Instant) { err = r.apply(s, o, now) })
	return err
}

func (r *runner) apply(s settings, o *outlet, now schedule.Instant) error {
	r.plan, r.purges = s.plan, s.purges
	r.purge(now)
	r.reset(s.resets, now)
	policy, old := withTraits(s.policy, o.Traits()), r.outlet
	if o == old && reflect.DeepEqual(policy, r.policy) {
		return nil
	}
	if r.outlet = o; old != nil && old != o {
		old.replaced = true
		old.busy++
		old.release()
		if sinkDiffers(old.plan.Sink, o.plan.Sink) {
			r.route.SinkChanged(now)
		}
	}
	shared, next := map[string]*checkpoint.State{}, 1
	for _, l := range policy.Limits {
		if l.Shared {
			shared[l.Name] = r.accounts[next].ledger
			if err := shared[l.Name].Budgets.SetLimits([]budget.Limit{l}, now); err != nil {
				return err
			}
			next++
		}
	}
	r.policy = policy
	r.window.bound(policy, r.classifier.Keyed())
	r.resizeWindow(now)
	r.markDirty()
	return r.route.SetPolicy(policy, o, shared, now)
}

func (r *runner) purge(now schedule.Instant) {
	r.purges = slices.DeleteFunc(slices.Clone(r.purges), func(p control.Purge) bool {
		done := r.route.Purge(keyOf(p.Key), p.Before, now) && r.attached
		if done {
			r.carriedOut(func(o *control.Orders) { o.RemovePurge(p) })
		}
		return done
	})
}

// reset carries out each of the orders once.
func (r *runner) reset(orders []control.Reset, now schedule.Instant) {
	for _, order := range orders {
		if !slices.ContainsFunc(r.resets, order.Equal) {
			r.route.Reset(keyOf(order.Key), now)
			r.carriedOut(func(o *control.Orders) { o.RemoveReset(order) })
		}
	}
	r.resets = orders
}

func keyOf(key *[]byte) *string {
	if key == nil {
		return nil
	}
	return new(string(*key))
}

// fail asks for the route to be started again.
func (r *runner) fail(err error) {
	select {
	case r.failed <- err:
	default:
	}
}

// background runs task off the mutex, and then, if there is one, finish under it.
func (r *runner) background(task func(), finish func(now schedule.Instant)) {
	r.pending++
	go func() {
		task()
		r.engine.do(func(now schedule.Instant) {
			if r.pending--; finish != nil {
				finish(now)
			}
			r.markDirty()
		})
	}()
}

// markDirty has the runner flushed at the end of the engine's present step.
func (r *runner) markDirty() {
	if !r.dirty {
		r.dirty = true
		r.engine.dirty = append(r.engine.dirty, r)
	}
}

// flush starts the writes that settle the messages which have ended.
func (r *runner) flush() {
	r.dirty, r.active = false, true
	r.ack()
	r.storeLetters()
	r.publishResults()
	r.engine.liven()
}

func (r *runner) ack() {
	if len(r.acks) > 0 {
		r.reader.Ack(r.acks)
		r.acks = r.acks[:0]
	}
}

// save writes one of the route's accounts. A message is metered only once, so if one that overflowed
// lost its ack in a crash, it would be delivered. The source's mark therefore goes with the meters.
func (r *runner) save(state *checkpoint.State, now schedule.Instant) {
	a := r.accounts[slices.IndexFunc(r.accounts, func(a *account) bool { return a.ledger == state })]
	if a.fenced && !r.stopping {
		r.route.Stop()
		r.fail(fmt.Errorf("%s: %w", a.owner, a.problem))
	}
	if a == r.accounts[0] && r.markDue && !a.saving {
		r.ack()
		a.ledger.SetMark(r.reader.Mark())
		r.markDue = false
	}
	a.save(now)
}

// sinkDiffers reports whether a reload is known to have changed a sink. A sink that holds a function
// does not even equal itself, so all that can be compared then is its type.
func sinkDiffers(old, next Sink) bool {
	canCompare := reflect.DeepEqual(old, old)
	return reflect.TypeOf(old) != reflect.TypeOf(next) || canCompare && !reflect.DeepEqual(old, next)
}
