package parking

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/store"
)

const (
	// parkUpTo is the percentage of the storage at which parking stops.
	parkUpTo = 90
	// Other clients use the room too. So a measurement is trusted only for trustFor, and only for one
	// part in trustShare of the room that it found, up to mostTrusted.
	trustFor    = time.Second
	trustShare  = 8
	mostTrusted = 32 << 20
)

var errNoRoom = store.FullError(fmt.Sprintf("JetStream storage is %d%% full, and the rest is kept for leases and budgets", parkUpTo))

// quota keeps parking from filling the storage. A full store refuses leases and journals too, and
// then nothing could drain.
type quota struct {
	gauge store.Gauge

	mu       sync.Mutex
	measured time.Time
	credit   int64 // the bytes that may be written before the next measurement
}

// take refuses a write of size bytes that would pass parkUpTo.
func (q *quota) take(ctx context.Context, size int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	need := int64(size)
	if need > q.credit || time.Since(q.measured) > trustFor {
		room := q.gauge.Free(ctx, need, trustShare*mostTrusted)
		q.measured, q.credit = time.Now(), 0
		if need > room {
			return fmt.Errorf("stream %s: %w", q.gauge.Stream.Config.Name, errNoRoom)
		}
		q.credit = need + (room-need)/trustShare
	}
	q.credit -= need
	return nil
}
