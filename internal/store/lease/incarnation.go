package lease

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

// incarnation is a member's life from one first heartbeat until it is fenced. One goroutine owns it.
type incarnation struct {
	m         *Member
	id        string
	bucket    *bucket
	heartbeat *heartbeat
	born      uint64 // the first heartbeat's revision: any later one shows that its worker is alive

	view      view
	updates   <-chan jetstream.KeyValueEntry
	stopWatch func()
	heard     time.Time // when the watch last sent something
	breaks    uint64    // the connection's count when the watch began

	offers     map[string]offer     // free names that are planned for other workers
	passedOver map[string]time.Time // workers that did not take a name that was planned for them, and until when
}

// joinTimeout bounds one attempt to join, which may have to create the bucket.
const joinTimeout = 5 * time.Second

// run serves one incarnation after another, until ctx ends.
func (m *Member) run(ctx context.Context) {
	defer func() { _ = m.rollCall.Unsubscribe() }()
	for {
		m.current.serve(ctx)
		if ctx.Err() != nil {
			return
		}
		m.current = nil
		m.setLeases(nil)
		m.setRole(Lost, m.Held()...)
		if !m.rejoin(ctx) {
			return
		}
	}
}

// rejoin tries until there is a new incarnation, and reports false if ctx ends first.
func (m *Member) rejoin(ctx context.Context) bool {
	for {
		m.space.AwaitDeletion(ctx, "KV_"+bucketName(m.space))
		err := m.incarnate(ctx)
		m.setProblem(&m.renewProblem, err)
		if err == nil {
			return true
		}
		if !timer.Sleep(ctx, m.timing.beat) {
			return false
		}
	}
}

// incarnate writes a first heartbeat and sets m.current. The write is never repeated for one ID, so
// a fenced heartbeat cannot come back when its tombstone has expired.
func (m *Member) incarnate(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	b, err := openBucket(ctx, m.space, m.timing.keep)
	if err != nil {
		return err
	}
	if err := m.ensureGate(ctx, b); err != nil {
		m.space.MakeRoom(ctx, err)
		return fmt.Errorf("open the leases: %w", err)
	}
	id := workerPrefix + rand.Text()
	in := &incarnation{
		m: m, id: id, bucket: b, heartbeat: &heartbeat{m: m, bucket: b, key: id, verifiedBreaks: m.breaks.Load()},
		view: view{}, stopWatch: func() {}, passedOver: map[string]time.Time{},
	}
	if err := in.begin(ctx); err != nil {
		in.stopWatch()
		m.space.MakeRoom(ctx, err)
		return err
	}
	m.current = in
	return nil
}

func (in *incarnation) begin(ctx context.Context) error {
	if err := in.watch(ctx); err != nil {
		return err
	}
	if err := in.newerFormat(); err != nil {
		return err
	}
	if err := in.heartbeat.write(ctx); err != nil {
		return fmt.Errorf("write a heartbeat: %w", err)
	}
	in.born = in.heartbeat.revision
	return nil
}

func (in *incarnation) newerFormat() error {
	for _, e := range in.view {
		if errors.Is(e.err, store.ErrNewerFormat) {
			return fmt.Errorf("bucket %s: %w", bucketName(in.m.space), e.err)
		}
	}
	return nil
}

// watch starts the watch afresh, and reads the whole bucket. If the bucket has gone back, what is read
// replaces the view, whose revisions may be too high.
func (in *incarnation) watch(ctx context.Context) error {
	in.stopWatch()
	in.updates, in.stopWatch = nil, func() {}
	breaks := in.m.breaks.Load()
	updates, stop, err := watch(ctx, in.bucket.kv)
	if err != nil {
		return err
	}
	var loaded []jetstream.KeyValueEntry
	if err := load(ctx, updates, func(update jetstream.KeyValueEntry) { loaded = append(loaded, update) }); err != nil {
		stop()
		return err
	}
	if in.heartbeat.wentBack.Swap(false) {
		clear(in.view)
	}
	for _, update := range loaded {
		in.observe(update)
	}
	in.updates, in.stopWatch, in.heard, in.breaks = updates, stop, time.Now(), breaks
	return nil
}

// observe reports whether an update is more than a known worker's routine renewal.
func (in *incarnation) observe(update jetstream.KeyValueEntry) bool {
	key := update.Key()
	in.heard = time.Now()
	old, known := in.view[key]
	changed := in.view.observe(key, update.Value(), update.Revision())
	if !isHeartbeat(key) || key == in.id {
		return changed
	}
	if !known {
		in.m.renew.fire() // so that a newcomer soon learns that this worker is alive
	}
	return changed || !in.healthy(old, in.heard)
}

// healthy reports whether a heartbeat shows a worker that can be relied on to act.
func (in *incarnation) healthy(e entry, now time.Time) bool {
	return in.alive(e) && now.Sub(e.seen) < in.m.timing.quiet
}

func (in *incarnation) alive(e entry) bool { return e.err == nil && !e.Gone && e.revision > in.born }

// serve renews, takes and hands over until ctx ends or the worker is fenced.
func (in *incarnation) serve(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var group sync.WaitGroup
	group.Go(func() {
		defer cancel()
		in.heartbeat.run(ctx)
	})
	for ctx.Err() == nil {
		in.wait(ctx, in.step(ctx))
	}
	group.Wait()
	in.stopWatch()
}

// wait returns when there is something to look at, and at the latest at the given time.
func (in *incarnation) wait(ctx context.Context, until time.Time) {
	due := time.NewTimer(time.Until(until))
	defer due.Stop()
	for news := false; !news || len(in.updates) > 0; {
		select {
		case <-ctx.Done():
			return
		case <-due.C:
			news = true
		case <-in.m.wake:
			news = true
		case update, ok := <-in.updates:
			if !ok {
				in.updates = nil
			}
			news = update == nil || in.observe(update) || news
		}
	}
}

// step brings the bucket and the member's roles one round nearer to the plan. It returns when the
// next round is due.
func (in *incarnation) step(ctx context.Context) time.Time {
	m := in.m
	var problem error
	// A watch that does not even show this worker's own renewals is dead.
	if now := time.Now(); m.steady(m.grant.Load(), now) &&
		(in.updates == nil || in.heartbeat.wentBack.Load() || in.breaks != m.breaks.Load() || now.Sub(in.heard) > m.timing.quiet) {
		watchCtx, cancel := context.WithTimeout(ctx, 2*m.timing.request)
		problem = in.watch(watchCtx)
		cancel()
	}

	r := in.decide(time.Now())
	m.setRole(Lost, r.lost...)
	m.setLeases(r.leases)
	m.setRole(HandOver, r.handOver...)

	// The writes outlive ctx, so that Close knows what they did.
	if err := in.apply(context.WithoutCancel(ctx), r.writes); err != nil {
		m.setRole(HandOver, r.unwanted...)
		in.offers = nil                  // The others may have been unable to write too.
		timer.Sleep(ctx, m.timing.retry) // Failed writes must not be repeated in a tight loop.
		if !store.IsConflict(err) {
			problem = fmt.Errorf("write a lease: %w", err)
		}
	}
	if ctx.Err() == nil {
		m.setProblem(&m.leaseProblem, cmp.Or(r.problem, problem))
	}
	if len(r.writes) > 0 {
		return time.Now()
	}
	return r.next
}

// retire gives up the released names, and then the heartbeat.
func (in *incarnation) retire(ctx context.Context) error {
	if !in.m.space.Conn().IsConnected() {
		return fmt.Errorf("release leases: %w", errDisconnected)
	}
	roles := in.m.roles()
	var writes []write
	for name, e := range in.view {
		if e.Holder == in.id && roles[name] == None {
			writes = append(writes, release(name, e.Next))
		}
	}
	released := in.apply(ctx, writes)
	ctx, cancel := context.WithTimeout(ctx, in.m.timing.request)
	defer cancel()
	_, removed := in.bucket.put(ctx, in.id, tombstone)
	if err := cmp.Or(released, removed); err != nil {
		return fmt.Errorf("release leases: %w", err)
	}
	return nil
}
