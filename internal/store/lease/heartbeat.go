package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

var (
	errFenced       = errors.New("this worker's heartbeat was removed")
	errDisconnected = errors.New("not connected to NATS")
)

// grant is a worker's right to use its names. It is never changed once stored.
type grant struct {
	until  time.Time
	breaks uint64 // it ends when the connection breaks again

	// Every renewal from steadySince to renewed was written, on time. Both are zero after a failure.
	steadySince, renewed time.Time
}

// covers reports whether g is in force. The monotonic clock stops while a machine is suspended, so
// the wall clock may end a grant too. It can never lengthen one.
func (m *Member) covers(g *grant, now time.Time) bool {
	return g != nil && g.breaks == m.breaks.Load() && now.Before(g.until) && now.UnixNano() < g.until.UnixNano()
}

// steady reports whether the worker has been able to write from g.steadySince until now. If so,
// others have had the same chance.
func (m *Member) steady(g *grant, now time.Time) bool {
	return m.covers(g, now) && now.Sub(g.renewed) < m.timing.quiet
}

// followConnection ends the grant when the connection breaks, until statuses is closed.
func (m *Member) followConnection(statuses <-chan nats.Status) {
	for status := range statuses {
		if status != nats.CONNECTED {
			m.breaks.Add(1)
			m.changed.fire()
		}
		m.renew.fire()
	}
}

// heartbeat is one incarnation's key.
type heartbeat struct {
	m        *Member
	bucket   *bucket
	key      string
	revision uint64

	// verifiedBreaks is the connection's count of breaks when the held leases were last read. unverified
	// asks for them to be read although the count is the same.
	verifiedBreaks uint64
	unverified     bool
	// wentBack tells the incarnation that the bucket is an older copy of the one in its view.
	wentBack atomic.Bool
}

// run renews until ctx ends or the worker is fenced.
func (h *heartbeat) run(ctx context.Context) {
	m := h.m
	expiry := time.AfterFunc(m.timing.term, m.changed.fire)
	defer expiry.Stop()
	defer m.changed.fire()
	defer m.grant.Store(nil)
	for next := time.Now().Add(m.timing.beat); ; {
		if left := time.Until(m.grant.Load().until); left > 0 {
			expiry.Reset(left)
		}
		select {
		case <-ctx.Done():
			return
		case <-m.renew:
		case <-time.After(time.Until(next)):
		}
		began := time.Now()
		err := h.renew(ctx)
		if ctx.Err() != nil {
			return
		}
		next = began.Add(m.timing.beat)
		if err != nil {
			go m.space.MakeRoom(ctx, err) // It may take longer than a renewal can wait.
			next, err = began.Add(m.timing.retry), fmt.Errorf("renew leases: %w", err)
		}
		// A failure is not reported while the grant outlasts it, as when the leader changes.
		fenced := errors.Is(err, errFenced)
		if err == nil || fenced || store.IsFull(err) || !m.covers(m.grant.Load(), time.Now()) {
			m.setProblem(&m.renewProblem, err)
		}
		if fenced {
			return
		}
	}
}

// renew extends the grant by a write, or else by a read if the store is full.
func (h *heartbeat) renew(ctx context.Context) error {
	m := h.m
	if !m.space.Conn().IsConnected() {
		return errDisconnected
	}
	breaks := m.breaks.Load()
	if h.unverified || breaks != h.verifiedBreaks {
		if err := h.verifyLeases(ctx); err != nil {
			return err
		}
		h.verifiedBreaks, h.unverified = breaks, false
	}
	writeCtx, cancel := context.WithTimeout(ctx, m.timing.request)
	defer cancel()
	refusal := h.write(writeCtx)
	if refusal == nil {
		return nil
	}
	old := m.grant.Load()
	m.grant.Store(&grant{until: old.until, breaks: old.breaks})
	if writeCtx.Err() != nil {
		return refusal // There is no time for a read. If the write has landed, the next one conflicts.
	}

	next := &grant{until: time.Now().Add(m.timing.readTerm), breaks: breaks}
	revision, err := h.read(ctx)
	switch {
	case errors.Is(err, errFenced):
		return err
	case err != nil:
		return refusal
	case revision > h.revision: // A write that timed out has landed.
		h.revision = revision
		m.renew.fire()
		if store.IsConflict(refusal) {
			return context.DeadlineExceeded // the real trouble: nobody else has written
		}
	case revision < h.revision && store.IsConflict(refusal):
		// NATS has gone back. The heartbeat is not fenced there, so the leases that name it still hold.
		m.log.Warn("NATS has gone back to an older copy of its data")
		h.revision, h.unverified = revision, true
		h.wentBack.Store(true)
		m.grant.Store(&grant{})
		m.changed.fire()
		m.renew.fire()
	}
	if store.IsFull(refusal) && (next.until.After(old.until) || !m.covers(old, time.Now())) && h.leaderHasQuorum(ctx) {
		m.extend(next)
	}
	return refusal
}

// verifyLeases marks as Lost each held name whose lease does not name this heartbeat in the bucket.
func (h *heartbeat) verifyLeases(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, h.m.timing.request)
	defer cancel()
	// A bucket that has lost the heartbeat has lost the leases too, and that is the error to report.
	if _, err := h.read(ctx); err != nil {
		return err
	}
	names := h.m.Held()
	errs := make([]error, len(names))
	var group sync.WaitGroup
	for i, name := range names {
		group.Go(func() {
			data, _, err := h.bucket.get(ctx, name)
			errs[i] = err
			if r, _ := decode(data); err == nil && r.Holder != h.key {
				h.m.setRole(Lost, name)
			}
		})
	}
	group.Wait()
	return cmp.Or(errs...)
}

func (h *heartbeat) leaderHasQuorum(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, h.m.timing.request)
	defer cancel()
	stream, err := h.m.space.JS.Stream(ctx, "KV_"+bucketName(h.m.space))
	return err == nil && store.HasQuorum(stream.CachedInfo())
}

func (h *heartbeat) write(ctx context.Context) error {
	m := h.m
	next := &grant{until: time.Now().Add(m.timing.term), breaks: h.verifiedBreaks}
	revision, err := h.bucket.swap(ctx, h.key, m.heartbeat(), h.revision)
	if err != nil {
		return err
	}
	h.revision = revision
	next.renewed = time.Now()
	if old := m.grant.Load(); m.steady(old, next.renewed) {
		next.steadySince = old.steadySince
	} else {
		next.steadySince = next.renewed
		defer m.wake.fire()
	}
	m.extend(next)
	return nil
}

// read returns the heartbeat's revision at the stream's leader, or errFenced. Any goroutine may call it.
func (h *heartbeat) read(ctx context.Context) (uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, h.m.timing.request)
	defer cancel()
	data, revision, err := h.bucket.get(ctx, h.key)
	if err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return 0, err
	}
	if r, err := decode(data); err != nil || r.Gone {
		return 0, errFenced
	}
	return revision, nil
}

func (m *Member) extend(next *grant) {
	// Looking after the swap catches every caller that found the old grant lapsed.
	if old := m.grant.Swap(next); !m.covers(old, time.Now()) {
		m.changed.fire()
	}
}
