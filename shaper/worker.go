package shaper

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/logqueue"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/internal/trend"
	"github.com/shaper/shaper/stats"
)

var errNotConnected = errors.New("the worker is not connected to NATS")

// Worker runs routes. Workers that share a NATS account and namespace share the routes out: each
// runs on one of them at a time, and moves when that one stops or dies.
type Worker struct {
	nc            *nats.Conn
	name          string
	log           *zap.Logger // never blocks, so it may be used under a lock
	watchdog      watchdog
	configRefused atomic.Bool
	// confirmedReconnects is the connection's count of reconnections at the last confirmSubscriptions.
	confirmedReconnects atomic.Uint64
	// inquiries counts the questions that are being answered.
	inquiries atomic.Int32
	// stuck ends when the watchdog gives the worker up.
	stuck     context.Context
	markStuck context.CancelFunc
	// Once the worker stops, outOfTime ends after the shutdown timeout, and lastWrites a little later.
	outOfTime, lastWrites context.Context
	// changed asks for a reconcile.
	changed chan struct{}
	// reloading is held through setting up and through each Reload.
	reloading sync.Mutex

	// mu guards the rest. Methods that end in Locked need it.
	// It may be held while the engine's mutex is taken, and never the other way round.
	mu        sync.Mutex
	config    Config
	plans     []*plan
	orders    map[string]control.Orders
	problem   error // why setting up has not finished
	backend   *backend
	engine    *engine
	routes    map[string]*managedRoute // by route ID
	shared    map[string]*sharedLimit
	listeners *listeners
	stopping  bool
	// liveRunners also counts the runners that have let go of their routes, and still have calls in flight.
	liveRunners int
	// lostAtStop counts the core messages that could not be stored since the worker began to stop.
	lostAtStop int
}

// Run runs routes with the default Config until ctx ends. See Worker.Run.
func Run(ctx context.Context, nc *nats.Conn, routes ...Route) error {
	w, err := NewWorker(nc, Config{Routes: routes})
	if err != nil {
		return err
	}
	return w.Run(ctx)
}

// NewWorker checks cfg. The connection may still be on its way up. It should reconnect for ever, and
// with no buffer: nats.MaxReconnects(-1) and nats.ReconnectBufSize(-1).
func NewWorker(nc *nats.Conn, cfg Config) (*Worker, error) {
	cfg = cfg.withDefaults()
	plans, err := newPlans(cfg.Routes)
	if err = cmp.Or(err, checkName("the namespace", cfg.Namespace)); err != nil {
		return nil, err
	}
	host, _ := os.Hostname()
	log, _ := logqueue.New(cfg.Log)
	stuck, markStuck := context.WithCancel(context.Background())
	return &Worker{
		stuck: stuck, markStuck: markStuck,
		// Containers may share both a host name and a process ID.
		nc: nc, name: fmt.Sprintf("%s-%d-%s", host, os.Getpid(), strings.ToLower(rand.Text()[:4])),
		log: log, config: cfg, plans: plans, problem: errors.New("the worker is starting"),
		changed: make(chan struct{}, 1), routes: map[string]*managedRoute{}, shared: map[string]*sharedLimit{},
		listeners: newListeners(),
	}, nil
}

func (c Config) withDefaults() Config {
	c.Namespace = cmp.Or(c.Namespace, store.DefaultNamespace)
	c.ShutdownTimeout = cmp.Or(c.ShutdownTimeout, 25*time.Second)
	c.Log = cmp.Or(c.Log, zap.NewNop())
	return c
}

// Run works until ctx ends, and then stops cleanly: calls in flight finish, within ShutdownTimeout,
// the rest is handed back, and core messages are parked. It returns an error if any of those could not
// be stored. Call it once.
//
// Run waits for NATS however long that takes. It ends early only with a *SetupError, or when its engine
// is stuck: the worker has then given up its routes, and the process should exit.
func (w *Worker) Run(ctx context.Context) error {
	// The helpers outlive ctx, since stopping needs them.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	defer func() { _ = w.log.Sync() }()
	b, err := w.start(ctx, life)
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	var helpers sync.WaitGroup
	helpers.Go(func() { w.engine.run(life) })
	if b.control != nil {
		helpers.Go(func() { w.poll(life, b) })
		helpers.Go(func() { b.history.Run(life) })
	}
	reports, err := w.nc.Subscribe(w.config.Namespace+".status", func(m *nats.Msg) { w.answerStatus(m) })
	if err == nil {
		defer func() { _ = reports.Unsubscribe() }()
	}
	w.log.Info("the worker has started", zap.String("worker", w.name))
	// A stuck worker's goroutines never end, so only the watchdog's verdict is waited for then.
	ended := make(chan error, 2)
	go func() {
		err := w.supervise(ctx)
		w.listeners.wait()
		end()
		helpers.Wait()
		ended <- err
	}()
	go func() {
		if w.watchdog.watch(life, w) {
			w.markStuck()
			ended <- errStuck
		}
	}()
	err = <-ended

	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	if err := b.leases.Close(closing); err != nil {
		w.log.Warn("the leases were not released, so other workers will wait for them to lapse", zap.Error(err))
	}
	return err
}

func (w *Worker) start(ctx, life context.Context) (*backend, error) {
	w.reloading.Lock()
	defer w.reloading.Unlock()
	b, err := w.setUp(ctx)
	if err != nil {
		return nil, err
	}
	// A pause must be known before anything is sent.
	for b.control != nil && ctx.Err() == nil {
		if err = b.control.Watch(life, w.setOrders); err == nil {
			go w.warnOfRemoved(life, b, w.plans)
			break
		}
		if _, final := errors.AsType[*SetupError](w.asSetupError(err)); final {
			return nil, errors.Join(w.asSetupError(err), b.leases.Close(ctx))
		}
		timer.Sleep(ctx, 250*time.Millisecond)
	}
	listening, err := w.openListeners(b, w.plans)
	if err != nil {
		return nil, errors.Join(err, b.leases.Close(ctx))
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.backend, w.problem, w.engine = b, nil, newEngine(b.clock, timer.New(), func() bool {
		return b.leases.Valid() && w.watchdog.stalledSeconds.Load() <= stuckAfter
	})
	if b.control != nil {
		b.history = history.NewWriter(b.space, history.Limits(w.config.History), &w.engine.mu, w.log)
		w.engine.history = b.history.Recorder()
	}
	w.listenLocked(listening)
	b.leases.Want(units(w.plans))
	return b, nil
}

// setOrders returns once the orders are in force, since the commands wait for that.
func (w *Worker) setOrders(all map[string]control.Orders) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.orders = all
	for _, m := range w.routes {
		if m.runner != nil {
			w.updateLocked(m.runner, m.runner.latestPlan)
		}
	}
}

// Reload replaces the routes, the limits of dead letters and history, and the shutdown timeout. Routes
// that have not changed do not notice. After an error, the last good Config stays in force; only a *SetupError
// is sure to come again.
func (w *Worker) Reload(ctx context.Context, cfg Config) error {
	cfg = cfg.withDefaults()
	plans, err := newPlans(cfg.Routes)
	if err != nil {
		return &SetupError{err}
	}
	if !w.reloading.TryLock() {
		return errors.New("the worker is still starting, or reloading")
	}
	defer w.reloading.Unlock()
	b, old := w.backend, w.config
	if b == nil {
		return errors.New("the worker is not running")
	}
	for i, p := range plans {
		if at := slices.IndexFunc(w.plans, func(q *plan) bool { return reflect.DeepEqual(p.Route, q.Route) }); at >= 0 {
			plans[i] = w.plans[at]
		}
	}
	if err := w.prepare(ctx, b, plans, w.plans); err != nil {
		return err
	}
	if b.control != nil {
		if cfg.DeadLetterMaxAge != old.DeadLetterMaxAge || cfg.DeadLetterMaxBytes != old.DeadLetterMaxBytes {
			if _, err := b.openDeadLetters(ctx, cfg); err != nil {
				return w.asSetupError(err)
			}
		}
		b.history.SetLimits(history.Limits(cfg.History))
		if slices.ContainsFunc(w.plans, func(q *plan) bool { return !hasRoute(plans, q.ID) }) {
			w.warnOfRemoved(ctx, b, plans)
		}
	}
	listening, err := w.openListeners(b, plans)
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopping {
		listening.discard()
		return errors.New("the worker is stopping")
	}
	w.config.DeadLetterMaxAge, w.config.DeadLetterMaxBytes = cfg.DeadLetterMaxAge, cfg.DeadLetterMaxBytes
	w.config.ShutdownTimeout, w.plans = cfg.ShutdownTimeout, plans
	w.listenLocked(listening)
	b.leases.Want(units(plans))
	// The routes that run here have their new settings by the time that Reload returns.
	for _, p := range plans {
		if m := w.routes[p.ID]; m != nil && m.runner != nil {
			w.steerLocked(m.runner, p)
		}
	}
	signal(w.changed)
	return nil
}

// SetConfigRefused has Status say whether the program has a newer configuration that it could not use.
func (w *Worker) SetConfigRefused(refused bool) { w.configRefused.Store(refused) }

// units groups the routes that share a limit, since they must run on one worker.
func units(plans []*plan) []lease.Unit {
	var all []lease.Unit
	for _, p := range plans {
		unit := lease.Unit{Names: slices.Clone(p.leases), Weight: 1}
		all = slices.DeleteFunc(all, func(other lease.Unit) bool {
			shares := slices.ContainsFunc(p.leases[1:], func(name string) bool { return slices.Contains(other.Names, name) })
			if shares {
				unit.Names, unit.Weight = append(unit.Names, other.Names...), unit.Weight+other.Weight
			}
			return shares
		})
		slices.Sort(unit.Names)
		unit.Names = slices.Compact(unit.Names)
		all = append(all, unit)
	}
	return all
}

// Ready returns nil while the worker is connected, and each route is consumed by it or leased to
// another. Otherwise it says why not.
func (w *Worker) Ready() error {
	if err := w.Healthy(); err != nil {
		return err
	}
	if err := w.confirmSubscriptions(); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.readyLocked()
}

// confirmSubscriptions makes one round trip after each reconnection. The client counts as connected
// once it has sent its subscriptions, but core messages reach it only when the server has read them.
func (w *Worker) confirmSubscriptions() error {
	if !w.nc.IsConnected() {
		return errNotConnected
	}
	reconnects := w.nc.Stats().Reconnects
	if w.confirmedReconnects.Load() == reconnects {
		return nil
	}
	if err := w.nc.FlushTimeout(time.Second); err != nil {
		return fmt.Errorf("NATS has not confirmed the worker's subscriptions: %w", err)
	}
	w.confirmedReconnects.Store(reconnects)
	return nil
}

// CutOff reports whether the worker cannot start, or renew its leases, because JetStream does not
// answer. If that lasts while the connection is up, another server of the cluster may do better: see
// [nats.Conn.ForceReconnect].
func (w *Worker) CutOff() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	problem := w.problem
	if w.backend != nil {
		if w.backend.leases.Valid() {
			return false
		}
		problem = w.backend.leases.Problem()
	}
	// A leader that has lost its cluster cannot finish one renewal, and refuses each later one as a conflict.
	return store.IsTransient(problem) || store.IsConflict(problem) ||
		errors.Is(problem, context.DeadlineExceeded) || errors.Is(problem, jetstream.ErrNoStreamResponse)
}

func (w *Worker) readyLocked() error {
	switch {
	case !w.nc.IsConnected():
		return errNotConnected
	case w.backend == nil:
		return w.problem
	case w.stopping:
		return errors.New("the worker is stopping")
	case !w.backend.leases.Valid():
		return cmp.Or(w.backend.leases.Problem(), errors.New("the worker has not renewed its leases"))
	}
	for _, p := range w.plans {
		if err := w.routes[p.ID].ready(w.backend.leases.Lease(p.leases[0]), w.name); err != nil {
			return fmt.Errorf("route %q: %w", p.Name, err)
		}
	}
	return nil
}

// Status reports on every route. It takes a bounded time, however many messages and keys there are.
func (w *Worker) Status() stats.Worker {
	if err := w.Healthy(); err != nil {
		return stats.Worker{Worker: w.name, Problem: err.Error(), Routes: []stats.Route{}}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	status := stats.Worker{Worker: w.name, ConfigRefused: w.configRefused.Load(), Routes: make([]stats.Route, len(w.plans))}
	if err := w.readyLocked(); err != nil {
		status.Problem = err.Error()
	}
	for i, p := range w.plans {
		s := &status.Routes[i]
		*s = stats.Route{Name: p.Name, ID: p.ID, State: stats.StateStandby, Callers: w.listeners.lobbies[p.ID].report()}
		m := w.routes[p.ID]
		if m == nil {
			continue
		}
		s.Worker = w.backend.leases.Lease(p.leases[0]).Holder
		if s.Worker == w.name {
			s.State, s.HeldBy = stats.StateStarting, "it is being taken over"
			if m.problem != nil {
				s.State, s.HeldBy = stats.StateBlocked, m.problem.Error()
			}
		}
		w.engine.do(func(now schedule.Instant) {
			if m.runner != nil && m.runner.attached {
				s.Worker = w.name
				m.runner.monitor.reportLocked(s, now)
			}
			s.Totals = m.totals.Clone()
		})
	}
	return status
}

// Trend returns the last hour of a route's figures, for the stretches in which this worker ran the route.
func (w *Worker) Trend(routeID string) stats.Trend {
	t := stats.Trend{Worker: w.name}
	if w.Healthy() != nil {
		return t
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if m := w.routes[routeID]; m != nil {
		w.engine.do(func(now schedule.Instant) { t.Points = m.trend.Points(time.Unix(0, int64(now))) })
	}
	return t
}

func (w *Worker) answerStatus(m *nats.Msg) {
	if routeID := m.Header.Get(inquiry.Header); routeID != "" {
		w.answerInquiry(routeID, m)
		return
	}
	if routeID := m.Header.Get(trend.RequestHeader); routeID != "" {
		reply, _ := json.Marshal(w.Trend(routeID)) // nothing in it can fail to marshal
		_ = m.Respond(reply)                       // the dashboard shows a gap if a worker does not answer
		return
	}
	status := w.Status()
	reply, _ := json.Marshal(status) // nothing in it can fail to marshal
	if len(reply) > int(w.nc.MaxPayload()) {
		for i := range status.Routes {
			status.Routes[i].BusiestKeys = nil
		}
		reply, _ = json.Marshal(status)
	}
	_ = m.Respond(reply) // the command says so if a worker does not answer
}
