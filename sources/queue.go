package sources

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/shaper"
)

const (
	// keepCapacity is the most messages that an empty buffer keeps room for. A burst's is given back.
	keepCapacity = 16384
	// readAtOnce keeps what Read returns within the processor's cache.
	readAtOnce = 256
)

// queue carries messages from a subscription to Read, with one wake-up for as many as have
// gathered. Its mutex also guards the Reader that it is part of.
type queue struct {
	epoch time.Time // that arrivals count from

	mu      sync.Mutex
	waiting []arrival
	size    int64 // of waiting, in bytes
	end     error // what Read returns once nothing waits
	started bool
	// Read takes all that is waiting, and has returned the first handed of them.
	taken  []arrival
	handed int

	ready signal
}

// arrival is half the size of a Message, which counts when thousands wait. It does not point to its
// nats.Msg, which would keep alive all that came after it.
type arrival struct {
	subject   string
	header    nats.Header
	body      []byte
	published time.Duration
	sequence  uint64
}

// push needs mu.
func (q *queue) push(m *nats.Msg, published time.Duration, sequence uint64, size int) {
	q.waiting = append(q.waiting, arrival{m.Subject, m.Header, m.Data, published, sequence})
	q.size += int64(size)
	if len(q.waiting) == 1 {
		q.ready.raise()
	}
}

// unread needs mu.
func (q *queue) unread() int64 { return int64(len(q.waiting) + len(q.taken) - q.handed) }

// finish needs mu. The first error stands.
func (q *queue) finish(err error) {
	if q.end == nil {
		q.end = err
	}
	q.ready.raise()
}

// Read implements shaper.Reader.
func (q *queue) Read(ctx context.Context, buf []shaper.Message) ([]shaper.Message, error) {
	for {
		next, first, end := q.next()
		for _, a := range next {
			buf = append(buf, shaper.Message{
				Subject: a.subject, Header: a.header, Body: a.body, Published: q.epoch.Add(a.published), Sequence: a.sequence,
			})
		}
		if clear(next); len(next) > 0 || first {
			return buf, nil
		}
		if end != nil {
			return buf, end
		}
		select {
		case <-q.ready:
		case <-ctx.Done():
			return buf, ctx.Err()
		}
	}
}

// next returns the arrivals for one Read: all that there are, for the first.
func (q *queue) next() (next []arrival, first bool, end error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.handed == len(q.taken) {
		if cap(q.taken) > keepCapacity {
			q.taken = nil
		}
		q.taken, q.waiting, q.handed, q.size = q.waiting, q.taken[:0], 0, 0
	}
	if next, first = q.taken[q.handed:], !q.started; !first {
		next = next[:min(len(next), readAtOnce)]
	}
	q.handed, q.started = q.handed+len(next), true
	return next, first, q.end
}

// signal wakes one goroutine, now or when it next waits.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
