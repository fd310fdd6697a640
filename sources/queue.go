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

	ready signal
	// Only Read uses these. It has returned the first handed of those taken.
	taken  []arrival
	handed int
}

// arrival is a fifth of the size of a Message, which counts when thousands wait.
type arrival struct {
	msg       *nats.Msg
	published time.Duration
	sequence  uint64
}

// push needs mu.
func (q *queue) push(a arrival, size int) {
	q.waiting = append(q.waiting, a)
	q.size += int64(size)
	if len(q.waiting) == 1 {
		q.ready.raise()
	}
}

// finish needs mu. The first error stands.
func (q *queue) finish(err error) {
	if q.end == nil {
		q.end = err
	}
	q.ready.raise()
}

// Read implements shaper.Reader.
func (q *queue) Read(ctx context.Context, buf []shaper.Message) ([]shaper.Message, error) {
	for q.handed == len(q.taken) {
		if cap(q.taken) > keepCapacity {
			q.taken = nil
		}
		q.mu.Lock()
		end, first := q.end, !q.started
		q.taken, q.waiting, q.handed, q.size, q.started = q.waiting, q.taken[:0], 0, 0, true
		q.mu.Unlock()
		switch {
		case first:
			return q.hand(buf, len(q.taken)), nil
		case len(q.taken) > 0:
		case end != nil:
			return buf, end
		default:
			select {
			case <-q.ready:
			case <-ctx.Done():
				return buf, ctx.Err()
			}
		}
	}
	return q.hand(buf, min(len(q.taken)-q.handed, readAtOnce)), nil
}

// hand appends the next n of those taken.
func (q *queue) hand(buf []shaper.Message, n int) []shaper.Message {
	next := q.taken[q.handed : q.handed+n]
	for _, a := range next {
		buf = append(buf, shaper.Message{
			Subject: a.msg.Subject, Header: a.msg.Header, Body: a.msg.Data, Published: q.epoch.Add(a.published), Sequence: a.sequence,
		})
	}
	clear(next)
	q.handed += n
	return buf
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
