package shaper

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/handover"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/timer"
)

// backend is what a worker has set up in NATS. Without JetStream, only stores and leases are set.
type backend struct {
	space   store.Space
	stores  *stores
	leases  leases
	parking *parking.Store
	control *control.Store
	history *history.Writer
	clock   clock
}

// leases is a *lease.Member, or soleWorker.
type leases interface {
	Want(units []lease.Unit)
	Changed() <-chan struct{}
	Lease(name string) lease.Lease
	Held() []string
	Release(names ...string)
	Valid() bool
	Problem() error
	Leave()
	Close(ctx context.Context) error
}

// soleWorker stands in for leases on a server with no JetStream, where there can be only one worker.
type soleWorker struct{ name string }

func (soleWorker) Want([]lease.Unit)           {}
func (soleWorker) Changed() <-chan struct{}    { return nil }
func (soleWorker) Held() []string              { return nil }
func (soleWorker) Release(...string)           {}
func (soleWorker) Valid() bool                 { return true }
func (soleWorker) Problem() error              { return nil }
func (soleWorker) Leave()                      {}
func (soleWorker) Close(context.Context) error { return nil }
func (a soleWorker) Lease(string) lease.Lease {
	return lease.Lease{Role: lease.Run, Holder: a.name, Alive: true}
}

// requestTimeout bounds one step of setting up.
const requestTimeout = 10 * time.Second

// setUp keeps trying until NATS is there, or has said no for good.
func (w *Worker) setUp(ctx context.Context) (*backend, error) {
	for told := false; ; {
		if w.nc.IsClosed() {
			return nil, &SetupError{errors.Join(nats.ErrConnectionClosed, w.nc.LastError())}
		}
		if !w.nc.IsConnected() {
			if !timer.Sleep(ctx, 20*time.Millisecond) {
				return nil, ctx.Err()
			}
			continue
		}
		b, err := w.trySetUp(ctx)
		if _, final := errors.AsType[*SetupError](err); err == nil || final || ctx.Err() != nil {
			return b, err
		}
		w.mu.Lock()
		w.problem = err
		w.mu.Unlock()
		if !told {
			w.log.Warn("NATS is not ready; still trying", zap.Error(err))
			told = true
		}
		timer.Sleep(ctx, 250*time.Millisecond)
	}
}

func (w *Worker) trySetUp(ctx context.Context) (*backend, error) {
	b := &backend{stores: &stores{loadJournal: memoryJournals(), callLog: memoryCallLogs(), publish: publishTo(w.nc)}, leases: soleWorker{w.name}, clock: newClock(0)}
	short, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	js, err := w.jetStream(short)
	if js != nil {
		b.space = store.NewSpace(js, w.config.Namespace, w.config.Replicas)
		err = b.open(short, w.config)
	}
	if err != nil {
		return nil, w.asSetupError(err)
	}
	if err := w.prepare(ctx, b, w.plans, nil); err != nil {
		return nil, err
	}
	if js == nil {
		w.log.Warn("the server has no JetStream: run only one worker; budgets do not outlast it, and dead letters are dropped")
		return b, nil
	}
	short, cancel = context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	b.leases, err = lease.Join(short, b.space, w.name, w.log)
	if err != nil {
		return nil, w.asSetupError(err)
	}
	return b, nil
}

// jetStream returns nil if the server has no JetStream.
func (w *Worker) jetStream(ctx context.Context) (jetstream.JetStream, error) {
	js, err := store.JetStream(w.nc, w.config.Domain)
	if err != nil {
		return nil, &SetupError{err}
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_, err = js.AccountInfo(ctx)
	switch none := store.IsNoJetStream(err); {
	case none && w.config.Domain == "":
		return nil, nil
	case none:
		// The link to it may only be down.
		return nil, fmt.Errorf("the JetStream domain %q does not answer", w.config.Domain)
	case err != nil:
		return nil, fmt.Errorf("asking for JetStream: %w", err)
	}
	return js, nil
}

func (b *backend) open(ctx context.Context, cfg Config) (err error) {
	if err := b.space.CheckSubjectsAtStart(ctx); err != nil {
		return &SetupError{err}
	}
	journals, err := journal.Open(ctx, b.space)
	if err != nil {
		return err
	}
	b.stores.loadJournal = func(ctx context.Context, owner string, visit func(journal.Entry)) (journalWriter, error) {
		return journals.Load(ctx, owner, visit)
	}
	b.stores.callLog = func(routeID string) handover.Log { return journals.CallLog(routeID) }
	b.parking, err = parking.Open(ctx, b.space)
	if err != nil {
		return err
	}
	b.stores.parking = b.parking
	b.stores.deadLetters, err = b.openDeadLetters(ctx, cfg)
	if err != nil {
		return err
	}
	b.control, err = control.Open(ctx, b.space)
	if err != nil {
		return err
	}
	ahead, err := b.serverAhead(ctx, time.Now)
	b.clock = newClock(ahead)
	return err
}

func (b *backend) openDeadLetters(ctx context.Context, cfg Config) (*deadletter.Store, error) {
	return deadletter.Open(ctx, b.space, deadletter.Limits{MaxAge: cfg.DeadLetterMaxAge, MaxBytes: cfg.DeadLetterMaxBytes})
}

// serverAhead returns how far the server's clock is ahead of now. A difference within the error of the
// measurement counts as 0.
func (b *backend) serverAhead(ctx context.Context, now func() time.Time) (time.Duration, error) {
	before := now()
	server, err := b.control.Now(ctx)
	if err != nil {
		return 0, err
	}
	return max(server.Sub(now()), 0) + min(server.Sub(before), 0), nil
}

// asSetupError wraps a refusal that trying again cannot mend, and returns any other error as it is.
func (w *Worker) asSetupError(err error) error {
	_, refused := errors.AsType[*jetstream.APIError](err)
	// A server that has just restarted may not know of a stream yet.
	const noPeers, noStream = 10005, jetstream.JSErrCodeStreamNotFound
	switch denial := store.LastDenial(w.nc); {
	case denial != nil:
		// A request that is denied is never answered.
		return &SetupError{fmt.Errorf("%w (docs/guarantees.md lists all that it needs)", denial)}
	case errors.Is(err, store.ErrNewerFormat), refused && !store.IsTransient(err) && !store.IsFull(err) && !store.HasCode(err, noPeers, noStream):
		return &SetupError{err}
	}
	return err
}

func (w *Worker) env(b *backend, p *plan, plans []*plan) Env {
	env := Env{
		Conn: w.nc, JS: b.space.JS, Log: w.log.With(zap.String("route", p.Name)),
		Namespace: w.config.Namespace, Replicas: b.space.Replicas, RouteID: p.ID,
	}
	for _, q := range plans {
		env.RouteIDs = append(env.RouteIDs, q.ID)
	}
	return env
}

// prepare finds what would keep plans from running. It skips the plans and the sources that are already in force, so a
// lowered rate does not wait for NATS to answer.
func (w *Worker) prepare(ctx context.Context, b *backend, plans, inForce []*plan) error {
	errs := make([]error, len(plans))
	turns := make(chan struct{}, 16)
	var group sync.WaitGroup
	for i, p := range plans {
		if slices.Contains(inForce, p) {
			continue
		}
		turns <- struct{}{}
		group.Go(func() {
			defer func() { <-turns }()
			ctx, cancel := context.WithTimeout(ctx, requestTimeout)
			defer cancel()
			env := w.env(b, p, plans)
			err := checkSink(ctx, p, env)
			if err == nil && !slices.ContainsFunc(inForce, func(q *plan) bool { return q.ID == p.ID && reflect.DeepEqual(q.Source, p.Source) }) {
				err = p.Source.Prepare(ctx, env)
			}
			if err != nil {
				errs[i] = fmt.Errorf("route %q: %w", p.Name, err)
			}
		})
	}
	group.Wait()
	return errors.Join(errs...)
}

func checkSink(ctx context.Context, p *plan, env Env) error {
	sender, err := p.Sink.Open(ctx, env, func(...*Call) {})
	if err != nil {
		return &SetupError{err}
	}
	batches, lookupErr := sender.Traits().BatchSize > 1, p.checkSinkLookup(sender, env)
	if err := sender.Close(); err != nil {
		return err
	}
	if lookupErr != nil {
		return &SetupError{lookupErr}
	}
	if batches && slices.ContainsFunc(p.Limits, func(l Limit) bool { return l.overflow() != Wait }) {
		return &SetupError{errors.New("its sink takes batches, so its limits can only wait")}
	}
	return nil
}

// warnOfRemoved tells of backlogs that no route in the file will drain.
func (w *Worker) warnOfRemoved(ctx context.Context, b *backend, plans []*plan) {
	consumers, _ := consumer.List(ctx, b.space) // only a warning is lost
	parked, _ := b.parking.Routes(ctx)
	backlogs := map[string]uint64{}
	for id := range parked {
		backlogs[id] = 0
	}
	for _, c := range consumers {
		backlogs[c.RouteID] += c.Backlog
	}
	for id, backlog := range backlogs {
		if !hasRoute(plans, id) {
			w.log.Warn("a route that is not in the file still has its backlog kept; restore it with this id, or run: shaper route delete "+id,
				zap.String("id", id), zap.Uint64("in_source", backlog), zap.Bool("parked", parked[id] > 0))
		}
	}
}

// poll looks for replays, and for a clock that has stepped: each second, and when a command announces
// a change. Meanwhile it keeps the reserve that makes room in a full store.
func (w *Worker) poll(ctx context.Context, b *backend) {
	var reserve sync.WaitGroup
	defer reserve.Wait()
	reserve.Go(func() { b.space.KeepReserve(ctx) })
	announced := make(chan struct{}, 1)
	if sub, err := w.nc.Subscribe(b.space.Subject("control"), func(*nats.Msg) { signal(announced) }); err == nil {
		defer func() { _ = sub.Unsubscribe() }()
	}
	for warned := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-announced:
		case <-time.After(time.Second):
		}
		short, cancel := context.WithTimeout(ctx, 2*time.Second)
		replays, _ := b.parking.Replays(short) // the next poll asks again
		for id := range replays {
			if r := w.runnerOf(id); r != nil {
				r.parker.findReplays()
			}
		}
		if ahead, err := b.serverAhead(short, b.clock.time); err == nil {
			b.stores.behind.Store(int64(schedule.Instant(max(-ahead, 0))))
			if ahead.Abs() > time.Second && !warned {
				w.log.Warn("the NATS server's clock has stepped; limits keep the time from before, until the worker is restarted", zap.Duration("by", ahead))
			}
			warned = ahead.Abs() > time.Second
		}
		cancel()
	}
}

func hasRoute(plans []*plan, id string) bool {
	return slices.ContainsFunc(plans, func(p *plan) bool { return p.ID == id })
}
