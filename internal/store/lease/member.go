package lease

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

// Member is one worker's part in the leases. Its methods are safe for concurrent use, and only Close
// waits for NATS.
type Member struct {
	space  store.Space
	name   string
	log    *zap.Logger
	timing timing

	grant   atomic.Pointer[grant]
	breaks  atomic.Uint64 // how often the connection has broken
	anyLost atomic.Bool   // some name in held is Lost
	// sharedSubjects says that another JetStream domain stores this namespace's messages too.
	sharedSubjects atomic.Bool

	changed signal // for the caller
	renew   signal // for the heartbeat: now
	wake    signal // for the incarnation: look again

	stop context.CancelFunc
	done chan struct{} // closed when the goroutines have ended

	// These belong to Join, then to run, then to Close.
	current  *incarnation
	rollCall *nats.Subscription

	mu            sync.Mutex
	units         []Unit // replaced, never changed
	leaving       bool
	held          map[string]Role  // Run, HandOver or Lost
	leases        map[string]Lease // what the bucket says
	renewProblem  error
	leaseProblem  error
	domainProblem error
}

// signal wakes one goroutine, and never blocks.
type signal chan struct{}

func (s signal) fire() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Join enters a worker, which wants nothing yet, under a readable name. ctx bounds only the call.
func Join(ctx context.Context, space store.Space, worker string, log *zap.Logger) (*Member, error) {
	return join(ctx, space, worker, log, newTiming(defaultBeat))
}

func join(ctx context.Context, space store.Space, worker string, log *zap.Logger, t timing) (*Member, error) {
	m := &Member{
		space: space, name: worker, log: log, timing: t, held: map[string]Role{},
		changed: make(signal, 1), renew: make(signal, 1), wake: make(signal, 1), done: make(chan struct{}),
	}
	statuses := space.Conn().StatusChanged()
	if err := m.incarnate(ctx); err != nil {
		space.Conn().RemoveStatusListener(statuses)
		_ = m.rollCall.Unsubscribe()
		return nil, err
	}
	ctx, m.stop = context.WithCancel(context.Background())
	go func() {
		defer close(m.done)
		var group sync.WaitGroup
		group.Go(func() { m.followConnection(statuses) })
		group.Go(func() { m.watchSubjects(ctx) })
		m.run(ctx)
		space.Conn().RemoveStatusListener(statuses)
		group.Wait()
	}()
	return m, nil
}

// watchSubjects makes the member invalid for as long as another JetStream domain stores this
// namespace's messages, as happens when a leaf link comes up between two that use the same namespace.
// Each domain has its own leases, so they no longer give a route's stored state one writer.
func (m *Member) watchSubjects(ctx context.Context) {
	for timer.Sleep(ctx, 2*m.timing.beat) {
		err := m.space.CheckSubjects(ctx, m.timing.term)
		m.sharedSubjects.Store(err != nil)
		m.setProblem(&m.domainProblem, err)
	}
}

// Want replaces the units that the worker can run. They share no name. A name is a KV key such as
// "route.ID", outside "worker.>". Held names that are no longer wanted go to HandOver.
//
// The names of a unit arrive one by one: use them only when all are Run.
func (m *Member) Want(units []Unit) {
	own := make([]Unit, 0, len(units))
	for _, u := range units {
		own = append(own, Unit{Names: slices.Sorted(slices.Values(u.Names)), Weight: u.Weight})
	}
	m.mu.Lock()
	m.units = own
	m.mu.Unlock()
	m.renew.fire()
	m.wake.fire()
}

// Leave takes no more names, and sends all that are held to HandOver. The worker stays Valid.
func (m *Member) Leave() {
	m.mu.Lock()
	m.leaving = true
	m.mu.Unlock()
	m.renew.fire()
	m.wake.fire()
}

// Changed fires when Lease, Valid or Problem may have changed.
func (m *Member) Changed() <-chan struct{} { return m.changed }

// Lease returns the state of a name.
func (m *Member) Lease(name string) Lease {
	m.mu.Lock()
	defer m.mu.Unlock()
	lease := m.leases[name]
	switch role := m.held[name]; role {
	case None:
		lease.Successor = false
	case Lost:
		lease.Role, lease.Successor = Lost, false
	default:
		lease = Lease{Role: role, Holder: m.name, Alive: true, Successor: role == HandOver && lease.Successor}
	}
	return lease
}

// Held returns, in order, the names in Run, HandOver or Lost.
func (m *Member) Held() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Sorted(maps.Keys(m.held))
}

// Release says that the caller has stopped using the names. A name that is still wanted may come back.
func (m *Member) Release(names ...string) {
	m.setRole(None, names...)
	m.wake.fire()
}

// Valid reports whether names in Run and HandOver may be used now. It is false while any is Lost.
func (m *Member) Valid() bool {
	// In this order: a new incarnation's grant is stored after the old one's names are marked Lost.
	return m.covers(m.grant.Load(), time.Now()) && !m.anyLost.Load() && !m.sharedSubjects.Load()
}

// Problem returns what keeps leases from being renewed or taken. The worker may be Valid even so.
func (m *Member) Problem() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return cmp.Or(m.domainProblem, m.renewProblem, m.leaseProblem)
}

// Close finishes the releases and removes the heartbeat. Names that were not released, and all of
// them if it fails, are taken over as a dead worker's are. Call it once.
func (m *Member) Close(ctx context.Context) error {
	m.stop()
	select {
	case <-m.done:
	case <-ctx.Done():
		return ctx.Err()
	}
	if m.current == nil {
		return nil
	}
	return m.current.retire(ctx)
}

// heartbeat returns what the worker tells the others.
func (m *Member) heartbeat() record {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.leaving {
		return record{Name: m.name, Leaving: true}
	}
	return record{Name: m.name, Units: m.units}
}

func (m *Member) roles() map[string]Role {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.held)
}

var roleMessages = map[Role]string{
	Run: "took leases", HandOver: "handing leases over", Lost: "lost leases", None: "released leases",
}

// setRole moves names on. A role only advances, from None by Run to Lost, or returns to None; so a
// decision that a Release has overtaken does nothing.
func (m *Member) setRole(role Role, names ...string) {
	var moved []string
	m.mu.Lock()
	for _, name := range names {
		switch was := m.held[name]; {
		case role == None && was != None:
			delete(m.held, name)
		case role > was && (role == Run || was != None):
			m.held[name] = role
		default:
			continue
		}
		moved = append(moved, name)
	}
	if len(moved) > 0 {
		m.anyLost.Store(slices.Contains(slices.Collect(maps.Values(m.held)), Lost))
	}
	m.mu.Unlock()
	if len(moved) == 0 {
		return
	}
	m.changed.fire()
	slices.Sort(moved)
	level := zap.InfoLevel
	if role == Lost {
		level = zap.WarnLevel
	}
	m.log.Log(level, roleMessages[role], zap.Strings("names", moved))
}

func (m *Member) setLeases(leases map[string]Lease) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !maps.Equal(m.leases, leases) {
		m.leases = leases
		m.changed.fire()
	}
}

// setProblem stores err in one of the member's problems, and logs it if it has changed.
func (m *Member) setProblem(problem *error, err error) {
	m.mu.Lock()
	was := cmp.Or(m.domainProblem, m.renewProblem, m.leaseProblem)
	*problem = err
	now := cmp.Or(m.domainProblem, m.renewProblem, m.leaseProblem)
	m.mu.Unlock()
	switch {
	case now != nil && (was == nil || was.Error() != now.Error()):
		m.log.Warn("leases are held up", zap.Error(now))
	case now == nil && was != nil:
		m.log.Info("leases work again")
	default:
		return
	}
	m.changed.fire()
}
