package send

import (
	"context"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
)

// maxUnackedBytes bounds the items that are in memory, however wide the worker's window is.
const maxUnackedBytes = 64 << 20

// source is a shaper.Source that gives the worker the items that have no line in the output. It reads
// the input only as far ahead as the worker's window allows.
type source struct {
	out *output
	// finished is closed when the input has ended and all that was read from it is settled.
	finished chan struct{}

	mu sync.Mutex
	// changed is signalled at every change to the fields below.
	changed sync.Cond
	// unacked has the messages that were read from the input, by item number. ready lists those that the
	// worker has yet to take.
	unacked      map[uint64]shaper.Message
	unackedBytes int
	ready        []uint64
	window       int
	// total is the number of items, or -1 while that is unknown. earlier is how many of them earlier runs have
	// settled.
	total, earlier int64
	// queued counts the items that this run has taken from the input, and settled those that it has settled.
	queued, settled int64
	ended, closed   bool
	// inputErr is why the input ended early.
	inputErr error
}

func newSource(out *output, total int64) *source {
	s := &source{out: out, total: total, earlier: out.counts().Earlier, finished: make(chan struct{}), unacked: map[uint64]shaper.Message{}, window: 1}
	s.changed.L = &s.mu
	return s
}

// change runs do with the lock held, and wakes whatever waits.
func (s *source) change(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasDone := s.doneLocked()
	do()
	if !wasDone && s.doneLocked() {
		close(s.finished)
	}
	s.changed.Broadcast()
}

// fill reads the input until it ends or the source is closed. Each message is a copy of model.
func (s *source) fill(in *input, model shaper.Message) {
	for {
		it, err := in.next()
		if err == nil {
			err = in.manifest.flush() // The entry must be stored before a call uses its idempotency key.
		}
		if err != nil {
			s.change(func() {
				s.ended, s.inputErr = true, ignoreEOF(err)
				if s.inputErr == nil {
					s.total = in.manifest.position
				}
			})
			return
		}
		model.Sequence, model.Body, model.Published = uint64(it.number), it.body, it.published
		if !s.out.has(it.number) && !s.put(model) {
			return
		}
	}
}

// put waits for room and adds a message. It returns false if the source is closed.
func (s *source) put(m shaper.Message) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.fullLocked() && !s.closed {
		s.changed.Wait()
	}
	s.unacked[m.Sequence], s.ready = m, append(s.ready, m.Sequence)
	s.unackedBytes += len(m.Body)
	s.queued++
	s.changed.Broadcast()
	return !s.closed
}

func (s *source) fullLocked() bool {
	return len(s.unacked) >= s.window || s.unackedBytes >= maxUnackedBytes
}

// done reports whether the input has ended and all that was read is settled, and why it ended early.
func (s *source) done() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.doneLocked(), s.inputErr
}

func (s *source) doneLocked() bool { return s.ended && s.settled >= s.queued }

func (s *source) totalItems() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.total
}

func (s *source) close() { s.change(func() { s.closed = true }) }

// Prepare implements shaper.Source.
func (*source) Prepare(context.Context, shaper.Env) error { return nil }

// MemoryLimit is 0, since the input has every item that is not settled.
func (*source) MemoryLimit() int64 { return 0 }

// Open implements shaper.Source. The worker calls it again after it has been suspended for a while.
func (s *source) Open(context.Context, shaper.Env, []byte) (shaper.Reader, error) {
	s.change(func() { s.ready = slices.Sorted(maps.Keys(s.unacked)) })
	return &reader{source: s}, nil
}

// reader is the shaper.Reader of a source. The source's mutex guards its fields.
type reader struct {
	*source
	hasRead, stopped bool
}

func (r *reader) Read(ctx context.Context, buf []shaper.Message) ([]shaper.Message, error) {
	defer context.AfterFunc(ctx, func() { r.change(func() {}) })()
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.hasRead && len(r.ready) == 0 && !r.stopped && ctx.Err() == nil {
		r.changed.Wait()
	}
	r.hasRead = true
	if r.stopped {
		return buf, io.EOF
	}
	for _, number := range r.ready {
		buf = append(buf, r.unacked[number])
	}
	r.ready = r.ready[:0]
	return buf, ctx.Err()
}

// Results writes the outcomes. The worker calls it before it acks their messages.
func (r *reader) Results(results []message.Result) {
	r.out.write(results)
	counts := r.out.counts()
	r.change(func() { r.settled = counts.Settled() - counts.Earlier })
}

func (r *reader) Ack(sequences []uint64) {
	r.change(func() {
		for _, number := range sequences {
			r.unackedBytes -= len(r.unacked[number].Body)
			delete(r.unacked, number)
		}
	})
}

func (r *reader) State() shaper.SourceState {
	r.mu.Lock()
	defer r.mu.Unlock()
	unread := max(r.total-r.earlier-r.queued, 0)
	return shaper.SourceState{Pending: unread + int64(len(r.ready)), Full: r.fullLocked() && !r.ended}
}

func (r *reader) SetWindow(messages int)    { r.change(func() { r.window = messages }) }
func (r *reader) Stop()                     { r.change(func() { r.stopped = true }) }
func (*reader) Mark() []byte                { return nil }
func (*reader) Close(context.Context) error { return nil }
