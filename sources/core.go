package sources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
)

const (
	// mergeBuffer is how far the connection may run ahead of a source with several subjects.
	mergeBuffer = 1 << 17
	// minQueueBytes is the least that may queue between two Reads, however small MaxBytes is. Dropping
	// is better left to the worker, which knows the lines and drops from the longest.
	minQueueBytes = 32 << 20
)

// Core subscribes to subjects. Its messages wait in memory and are never answered.
//
// A subject that starts with a wildcard leaves out NATS's and shaper's own traffic.
type Core struct {
	Subjects []string
	// MaxBytes bounds the memory that waiting messages take, as [message.Footprint] estimates it.
	MaxBytes int64
}

// Prepare checks that the subjects may be subscribed to.
func (s Core) Prepare(ctx context.Context, env shaper.Env) error {
	// In a group of its own, so as to take nothing from a worker that runs the route.
	subs, err := s.subscribe(ctx, env.Conn, func(pattern string) (*nats.Subscription, error) {
		return env.Conn.QueueSubscribe(pattern, consumer.Name(env.Namespace, env.RouteID)+"~check", func(*nats.Msg) {})
	})
	unsubscribe(subs...)
	return err
}

// Open joins the route's queue group. The server gives each message to one subscription of a group,
// so neither overlapping subjects nor two workers in a handover double it.
func (s Core) Open(ctx context.Context, env shaper.Env, _ []byte) (shaper.Reader, error) {
	r := &coreReader{queue: queue{epoch: time.Now(), ready: newSignal()}, conn: env.Conn, limit: s.MemoryLimit()}
	patterns := subject.Reduce(s.Subjects)
	if slices.ContainsFunc(patterns, startsWithWildcard) {
		r.reserved = store.ReservedPrefixes(env.Conn, env.Namespace)
		r.named = slices.DeleteFunc(slices.Clone(s.Subjects), startsWithWildcard)
	}
	group := consumer.Name(env.Namespace, env.RouteID)
	subscribe := func(pattern string) (*nats.Subscription, error) {
		sub, err := env.Conn.QueueSubscribe(pattern, group, r.receive)
		if err != nil {
			return nil, err
		}
		r.receiving.Add(1)
		sub.SetClosedHandler(func(string) { r.receiveLast() })
		return sub, sub.SetPendingLimits(-1, -1)
	}
	if len(patterns) > 1 {
		// Each handler has its own goroutine, so only a channel keeps the order across subjects.
		r.merged = make(chan *nats.Msg, mergeBuffer)
		subscribe = func(pattern string) (*nats.Subscription, error) {
			return env.Conn.ChanQueueSubscribe(pattern, group, r.merged)
		}
	}
	var err error
	r.subs, err = s.subscribe(ctx, env.Conn, subscribe)
	if err != nil {
		return nil, err
	}
	r.dropped = make([]int, len(r.subs))
	if r.merged != nil {
		r.receiving.Add(1)
		go func() {
			for m := <-r.merged; m != nil; m = <-r.merged {
				r.receive(m)
			}
			r.following = 0 // It has counted the nil.
			r.receiveLast()
		}()
	}
	return r, nil
}

// MemoryLimit is MaxBytes.
func (s Core) MemoryLimit() int64 { return cmp.Or(s.MaxBytes, DefaultMaxBytes) }

// subscribe makes a subscription for each subject, and waits until the server has accepted them.
func (s Core) subscribe(ctx context.Context, nc *nats.Conn, one func(string) (*nats.Subscription, error)) ([]*nats.Subscription, error) {
	if len(s.Subjects) == 0 {
		return nil, setupf("a core source needs `subjects`")
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var subs []*nats.Subscription
	for _, pattern := range subject.Reduce(s.Subjects) {
		before := nc.LastError()
		sub, err := one(pattern)
		if err == nil {
			subs = append(subs, sub)
			err = nc.FlushWithContext(ctx)
		}
		if err != nil {
			err = fmt.Errorf("subscribing to %s: %w", pattern, err)
		} else if nc.LastError() != before { //nolint:errorlint // An earlier refusal may have been mended.
			err = denial(nc, pattern)
			if errors.Is(nc.LastError(), nats.ErrMaxSubscriptionsExceeded) {
				err = setupf("NATS allows this connection no more subscriptions: raise max_subscriptions for the server, account or user")
			}
		}
		if err != nil {
			unsubscribe(subs...)
			return nil, err
		}
	}
	return subs, nil
}

func unsubscribe(subs ...*nats.Subscription) {
	for _, sub := range subs {
		_ = sub.Unsubscribe() // It fails only if the subscription has already ended.
	}
}

// coreReader is an open Core source.
type coreReader struct {
	queue

	conn      *nats.Conn
	limit     int64
	reserved  []string // prefixes that a leading wildcard does not match
	named     []string // subjects that match even so
	subs      []*nats.Subscription
	merged    chan *nats.Msg // nil for one subject; a nil message ends it
	receiving sync.WaitGroup // until receiveLast has run
	stop      sync.Once
	stopping  sync.WaitGroup

	// Only receive uses these.
	group     []*nats.Msg
	following int // how many more messages the client library is known to hold

	sequence uint64
	lost     int64
	dropped  []int // by the client library, for each of subs
}

// receive collects the messages that the client library already holds into a group, so that they
// share one reading of the clock and one turn at the mutex.
func (r *coreReader) receive(m *nats.Msg) {
	if r.following > 0 {
		r.following--
	}
	if len(r.group) == 0 {
		r.following = max(r.following, r.behind(m))
	}
	r.group = append(r.group, m)
	if r.following == 0 || len(r.group) == readAtOnce {
		r.enqueue(r.group)
		clear(r.group)
		r.group = r.group[:0]
	}
}

// receiveLast follows the last call of receive. If the subscription was closed in the middle of a
// group, it keeps the group, and counts the messages that the client library threw away.
func (r *coreReader) receiveLast() {
	defer r.receiving.Done()
	r.enqueue(r.group)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lost += int64(r.following)
}

// behind returns how many messages are sure to follow m without a wait.
func (r *coreReader) behind(m *nats.Msg) int {
	if r.merged != nil {
		return len(r.merged)
	}
	withThis, _, _ := m.Sub.Pending()
	return max(withThis-1, 0)
}

func (r *coreReader) enqueue(msgs []*nats.Msg) {
	now := time.Since(r.epoch) // on the monotonic clock, which never steps
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range msgs {
		if r.reserved != nil && r.isReserved(m) {
			continue
		}
		size := message.Footprint(m.Size(), len(m.Header))
		if total := r.size + size; total > r.limit && len(r.waiting) > 0 && (!r.started || total > minQueueBytes) {
			r.lost++
			continue
		}
		r.sequence++
		r.pushLocked(m, now, r.sequence, int(size))
	}
}

func (r *coreReader) isReserved(m *nats.Msg) bool {
	// A stream's delivery to an inbox shows the subject that the message was stored under.
	if strings.HasPrefix(m.Reply, ackPrefix) {
		return true
	}
	return slices.ContainsFunc(r.reserved, func(prefix string) bool { return strings.HasPrefix(m.Subject, prefix) }) &&
		!subject.Overlap(m.Subject, r.named...)
}

func (*coreReader) Ack([]uint64)  {}
func (*coreReader) SetWindow(int) {}
func (*coreReader) Mark() []byte  { return nil }

func (r *coreReader) State() shaper.SourceState {
	state := shaper.SourceState{Problem: connectionProblem(r.conn)}
	r.mu.Lock()
	defer r.mu.Unlock()
	state.Pending, state.Lost = r.unreadLocked(), r.lost
	for i, sub := range r.subs {
		if n, err := sub.Dropped(); err == nil {
			r.dropped[i] = n
		}
		state.Lost += int64(r.dropped[i])
	}
	return state
}

func (r *coreReader) Stop() { r.stop.Do(func() { r.stopping.Go(r.drain) }) }

// drain ends the subscriptions, and takes in what the server had sent until then.
func (r *coreReader) drain() {
	r.State() // This saves the counts of drops, which a closed subscription no longer reports.
	for _, sub := range r.subs {
		_ = sub.Drain() // It fails only if the subscription has already ended.
	}
	for _, sub := range r.subs {
		for sub.IsValid() {
			if queued, _, _ := sub.Pending(); queued <= 0 && !r.conn.IsConnected() {
				break // No more is on its way, and the server cannot confirm that.
			}
			time.Sleep(time.Millisecond)
		}
	}
	unsubscribe(r.subs...)
	if r.merged != nil {
		r.merged <- nil
	}
	r.receiving.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.endLocked(io.EOF)
}

func (r *coreReader) Close(ctx context.Context) error {
	r.Stop()
	// A drain that is cut short ends as soon as its subscriptions do.
	defer context.AfterFunc(ctx, func() { unsubscribe(r.subs...) })()
	r.stopping.Wait()
	return ctx.Err()
}

func connectionProblem(nc *nats.Conn) string {
	if nc.IsConnected() {
		return ""
	}
	return "not connected to NATS"
}
