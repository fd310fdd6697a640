package shaper

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/timer"
)

// site is what a worker has set up in NATS. Without JetStream, only stores and leases are set.
type site struct {
	space   store.Space
	stores  *stores
	leases  leases
	parking *parking.Store
	control *control.Store
	clock   clock
}

// leases is a *lease.Member, or alone.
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

// alone stands in for leases on a server with no JetStream, where there can be only one worker.
type alone struct{ name string }

func (alone) Want([]lease.Unit)           {}
func (alone) Changed() <-chan struct{}    { return nil }
func (alone) Held() []string              { return nil }
func (alone) Release(...string)           {}
func (alone) Valid() bool                 { return true }
func (alone) Problem() error              { return nil }
func (alone) Leave()                      {}
func (alone) Close(context.Context) error { return nil }
func (a alone) Lease(string) lease.Lease {
	return lease.Lease{Role: lease.Run, Holder: a.name, Alive: true}
}

// requestTimeout bounds one step of setting up.
const requestTimeout = 10 * time.Second

// setUp keeps trying until NATS is there, or has said no for good.
func (w *Worker) setUp(ctx context.Context) (*site, error) {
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
		s, err := w.trySetUp(ctx)
		if _, final := errors.AsType[*SetupError](err); err == nil || final || ctx.Err() != nil {
			return s, err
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

func (w *Worker) trySetUp(ctx context.Context) (*site, error) {
	s := &site{stores: &stores{loadJournal: memoryJournals(), publish: publishTo(w.nc)}, leases: alone{w.name}, clock: newClock(0)}
	short, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	js, err := w.jetStream(short)
	if js != nil {
		s.space = store.NewSpace(js, w.config.Namespace, w.config.Replicas)
		err = s.open(short, w.config)
	}
	if err != nil {
		return nil, w.final(err)
	}
	if err := w.prepare(ctx, s, w.plans, nil); err != nil {
		return nil, err
	}
	if js == nil {
		w.log.Warn("the server has no JetStream: run only one worker; budgets do not outlast it, and dead letters are dropped")
		return s, nil
	}
	short, cancel = context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if s.leases, err = lease.Join(short, s.space, w.name, w.log); err != nil {
		return nil, w.final(err)
	}
	return s, nil
}

// jetStream returns nil if the server has none.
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

func (s *site) open(ctx context.Context, cfg Config) (err error) {
	if err := s.space.CheckSubjectsAtStart(ctx); err != nil {
		return &SetupError{err}
	}
	journals, err := journal.Open(ctx, s.space)
	if err != nil {
		return err
	}
	s.stores.loadJournal = func(ctx context.Context, owner string, visit func(journal.Entry)) (journalWriter, error) {
		return journals.Load(ctx, owner, visit)
	}
	if s.parking, err = parking.Open(ctx, s.space); err != nil {
		return err
	}
	s.stores.parking = s.parking
	if s.stores.deadLetters, err = s.openDeadLetters(ctx, cfg); err != nil {
		return err
	}
	if s.control, err = control.Open(ctx, s.space); err != nil {
		return err
	}
	ahead, err := s.serverAhead(ctx, time.Now)
	s.clock = newClock(ahead)
	return err
}

func (s *site) openDeadLetters(ctx context.Context, cfg Config) (*deadletter.Store, error) {
	return deadletter.Open(ctx, s.space, deadletter.Limits{MaxAge: cfg.DeadLetterMaxAge, MaxBytes: cfg.DeadLetterMaxBytes})
}

// serverAhead compares the server's clock with another. It is 0 within the error of measuring.
func (s *site) serverAhead(ctx context.Context, now func() time.Time) (time.Duration, error) {
	before := now()
	server, err := s.control.Now(ctx)
	if err != nil {
		return 0, err
	}
	return max(server.Sub(now()), 0) + min(server.Sub(before), 0), nil
}

// final makes a SetupError of a refusal that will not pass.
func (w *Worker) final(err error) error {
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

func (w *Worker) env(s *site, p *plan, plans []*plan) Env {
	env := Env{
		Conn: w.nc, JS: s.space.JS, Log: w.log.With(zap.String("route", p.Name)),
		Namespace: w.config.Namespace, Replicas: s.space.Replicas, RouteID: p.ID,
	}
	for _, q := range plans {
		env.RouteIDs = append(env.RouteIDs, q.ID)
	}
	return env
}

// prepare finds what would keep plans from running. It skips those that are in force as they are.
func (w *Worker) prepare(ctx context.Context, s *site, plans, inForce []*plan) error {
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
			if err := prepareRoute(ctx, p, w.env(s, p, plans)); err != nil {
				errs[i] = fmt.Errorf("route %q: %w", p.Name, err)
			}
		})
	}
	group.Wait()
	return errors.Join(errs...)
}

func prepareRoute(ctx context.Context, p *plan, env Env) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	sender, err := p.Sink.Open(ctx, env, func(...*Call) {})
	if err != nil {
		return &SetupError{err}
	}
	batches := sender.Traits().BatchSize > 1
	if err := sender.Close(); err != nil {
		return err
	}
	if batches && slices.ContainsFunc(p.Limits, func(l Limit) bool { return l.overflow() != Wait }) {
		return &SetupError{errors.New("its sink takes batches, so its limits can only wait")}
	}
	return p.Source.Prepare(ctx, env)
}

// warnOfRemoved tells of backlogs that no route in the file will drain.
func (w *Worker) warnOfRemoved(ctx context.Context, s *site, plans []*plan) {
	consumers, _ := consumer.List(ctx, s.space) // only a warning is lost
	parked, _ := s.parking.Routes(ctx)
	backlogs := map[string]uint64{}
	for id := range parked {
		backlogs[id] = 0
	}
	for _, c := range consumers {
		backlogs[c.RouteID] += c.Backlog
	}
	for id, backlog := range backlogs {
		if !slices.ContainsFunc(plans, func(p *plan) bool { return p.ID == id }) {
			w.log.Warn("a route that is not in the file still has its backlog kept; restore it with this id, or run: shaper route delete "+id,
				zap.String("id", id), zap.Uint64("in_source", backlog), zap.Bool("parked", parked[id] > 0))
		}
	}
}

// poll looks for replays, and for a clock that has stepped: each second, and when a command announces
// a change. Meanwhile it keeps the reserve that makes room in a full store.
func (w *Worker) poll(ctx context.Context, s *site) {
	var reserve sync.WaitGroup
	defer reserve.Wait()
	reserve.Go(func() { s.space.KeepReserve(ctx) })
	announced := make(chan struct{}, 1)
	if sub, err := w.nc.Subscribe(s.space.Subject("control"), func(*nats.Msg) { signal(announced) }); err == nil {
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
		replays, _ := s.parking.Replays(short) // the next poll asks again
		for id := range replays {
			if r := w.runnerOf(id); r != nil {
				r.findReplays()
			}
		}
		if ahead, err := s.serverAhead(short, s.clock.time); err == nil {
			s.stores.behind.Store(int64(schedule.Instant(max(-ahead, 0))))
			if ahead.Abs() > time.Second && !warned {
				w.log.Warn("the NATS server's clock has stepped; limits keep the time from before, until the worker is restarted", zap.Duration("by", ahead))
			}
			warned = ahead.Abs() > time.Second
		}
		cancel()
	}
}
