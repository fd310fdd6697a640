package sources

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/shaper"
)

const (
	// keepCapacity is the most messages that an empty buffer keeps room for, so that the memory
	// of a burst is freed.
	keepCapacity = 16384
	// readAtOnce keeps what Read returns within the processor's cache.
	readAtOnce = 256
)

// queue carries messages from a subscription to Read. Read is woken once for all the messages that
// came while it was away. The mutex also guards the Reader that embeds the queue.
type queue struct {
	epoch time.Time // a queuedMessage's published counts from here

	mu      sync.Mutex
	waiting []queuedMessage
	size    int64 // of waiting, in bytes
	end     error // what Read returns once nothing waits
	started bool  // Read has been called
	// Read moves all of waiting to taken, and returns it in parts. taken[:handed] has been returned.
	taken  []queuedMessage
	handed int

	ready signal
}

// queuedMessage is half the size of a Message, which counts when thousands wait. It does not point to its
// nats.Msg, which is linked to later messages and would keep them all in memory.
type queuedMessage struct {
	subject   string
	header    nats.Header
	body      []byte
	published time.Duration
	sequence  uint64
}

func (q *queue) pushLocked(m *nats.Msg, published time.Duration, sequence uint64, size int) {
	q.waiting = append(q.waiting, queuedMessage{m.Subject, m.Header, m.Data, published, sequence})
	q.size += int64(size)
	if len(q.waiting) == 1 {
		q.ready.raise()
	}
}

func (q *queue) unreadLocked() int64 { return int64(len(q.waiting) + len(q.taken) - q.handed) }

// endLocked makes Read return err once the queue is empty. The first error stands.
func (q *queue) endLocked(err error) {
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
		clear(next)
		if len(next) > 0 || first {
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

// next returns the messages for one Read. The first Read gets all that are queued.
func (q *queue) next() (next []queuedMessage, first bool, end error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.handed == len(q.taken) {
		if cap(q.taken) > keepCapacity {
			q.taken = nil
		}
		q.taken, q.waiting, q.handed, q.size = q.waiting, q.taken[:0], 0, 0
	}
	next, first = q.taken[q.handed:], !q.started
	if !first {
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
