package parking

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
)

// A worker's write may land after the route has passed to another worker. The messages of such a late
// record were never acked, so the successor has had them from the source, and they must not be sent
// again. Each holder therefore stores a fence when it has scanned the route, and marks its records
// with the fence's term. A record beyond the fence with an earlier term is late.

// termHeader holds the term of the holder that wrote a record. Replay records have none, and nor
// have those of a release that stored no fences.
const termHeader = "Shaper-Term"

// fenceFormat is the version of a stored fence.
const fenceFormat = 1

// slowWrite is shorter than the gap between the end of one holder's lease and the start of the next
// holder's. So a write that takes less has landed before any successor's scan.
const slowWrite = time.Second

var errFenced = errors.New("another worker has taken the route")

// fence is what a route's latest holder found when it took the route.
type fence struct {
	Format int `json:"format"`
	// Term rises with each holder. It is the server's time in Unix nanoseconds, if that has risen.
	Term int64 `json:"term"`
	// Last is the last sequence of the stream that the holder's scan covered.
	Last uint64 `json:"last"`
}

// isLate reports whether a former holder's record landed after the fence's holder had scanned. The
// time is checked too, because a deposed leader may have given that holder too low a Last.
func (f fence) isLate(m *store.Stored) bool {
	term, err := strconv.ParseInt(m.Header.Get(termHeader), 10, 64)
	return err == nil && term < f.Term && m.Sequence > f.Last && m.Time.UnixNano() > f.Term
}

// fences stores the fence of each route, and remembers the terms of those that this worker raised.
type fences struct {
	stream store.Stream

	mu sync.Mutex
	// terms has the term of the last fence that was raised here for each route ID.
	terms map[string]int64
}

func (x *fences) subject(routeID string) string {
	return x.stream.Subject("state", "parked", routeID)
}

// load returns the zero fence for a route that has none.
func (x *fences) load(ctx context.Context, routeID string) (f fence, err error) {
	m, err := x.stream.Last(ctx, x.subject(routeID))
	if m == nil || err != nil {
		return f, err
	}
	if json.Unmarshal(m.Data, &f) != nil {
		return fence{}, nil // With no fence, the worst that can happen is a repeat.
	}
	if f.Format > fenceFormat {
		return f, fmt.Errorf("%s: %w", m.Subject, store.ErrNewerFormat)
	}
	return f, nil
}

// raise stores the fence that follows previous, for a scan that began at the given time on the
// server's clock and covered the stream up to last.
func (x *fences) raise(ctx context.Context, routeID string, previous fence, began time.Time, last uint64) error {
	next := fence{Format: fenceFormat, Term: max(began.UnixNano(), previous.Term+1), Last: last}
	data, _ := json.Marshal(next) // Numbers always encode.
	ack := x.stream.Publish(ctx, []*nats.Msg{store.NewMsg(x.subject(routeID), data)})[0]
	// A full store must not keep the route from draining it, and nothing can be parked there anyway.
	if ack.Err != nil && !store.IsFull(ack.Err) {
		return ack.Err
	}
	x.mu.Lock()
	x.terms[routeID] = next.Term
	x.mu.Unlock()
	if ack.Err != nil || previous.Term == 0 {
		return nil
	}
	_, err := x.stream.Purge(ctx, x.subject(routeID), ack.Sequence-1)
	return err
}

// term returns this worker's term for a route, or 0 if it has not scanned the route.
func (x *fences) term(routeID string) int64 {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.terms[routeID]
}

// isSuperseded reports whether a later holder has raised a fence, and so may discard as late what was
// just written under term. It waits out any fault until ctx ends, and then reports true.
func (x *fences) isSuperseded(ctx context.Context, routeID string, term int64) bool {
	for {
		f, err := x.load(ctx, routeID)
		if !store.IsTransient(err) {
			return ctx.Err() != nil || f.Term > term
		}
	}
}
