package simulate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/capture"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
)

// maxBytes bounds the messages that are held, to be put in order.
const maxBytes = 1 << 30

// recording collects real messages, each for the routes that take its subject.
type recording struct {
	routes []shaper.Route

	mu                      sync.Mutex
	routesOf                map[string][]int // by subject
	messages                []*shaper.Message
	counts                  []int // by route
	count, bytes, unmatched int
	firstUnmatched          string // the first subject that no route took
}

func newRecording(routes []shaper.Route) *recording {
	return &recording{routes: routes, routesOf: map[string][]int{}, counts: make([]int, len(routes))}
}

func (r *recording) add(m *shaper.Message) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	routes, known := r.routesOf[m.Subject]
	if !known {
		for i, route := range r.routes {
			if subject.Overlap(m.Subject, subjectsOf(route)...) {
				routes = append(routes, i)
			}
		}
	}
	if len(routes) == 0 {
		r.unmatched++
		r.firstUnmatched = cmp.Or(r.firstUnmatched, m.Subject)
		return nil
	}
	r.count, r.bytes = r.count+len(routes), r.bytes+m.Size()
	if r.count > maxMessages || r.bytes > maxBytes {
		return ErrTooMuch
	}
	for _, i := range routes {
		r.counts[i]++
	}
	r.routesOf[m.Subject], r.messages = routes, append(r.messages, m)
	return nil
}

// traffic puts the messages in order of publication. A capture has them in the order that they left.
func (r *recording) traffic() (*Traffic, error) {
	switch {
	case r.count == 0 && r.unmatched == 0:
		return nil, errors.New("there are no messages to simulate")
	case r.count == 0:
		return nil, fmt.Errorf("no route takes the subject of any of its messages, such as %q", term.Short(r.firstUnmatched, 80))
	}
	slices.SortFunc(r.messages, func(a, b *shaper.Message) int {
		return cmp.Or(a.Published.Compare(b.Published), cmp.Compare(a.Sequence, b.Sequence))
	})
	messages := func(yield func(int, *shaper.Message) bool) {
		for _, m := range r.messages {
			for _, i := range r.routesOf[m.Subject] {
				if !yield(i, m) {
					return
				}
			}
		}
	}
	return &Traffic{routes: r.routes, start: r.messages[0].Published, messages: messages, counts: r.counts, unmatched: r.unmatched}, nil
}

// ReadCapture returns the traffic in JSON Lines, as the file sink writes them.
func ReadCapture(ctx context.Context, from io.Reader, routes []shaper.Route) (*Traffic, error) {
	r, records := newRecording(routes), capture.NewReader(from)
	for number := uint64(1); ; number++ {
		record, err := records.Read()
		if errors.Is(err, io.EOF) {
			return r.traffic()
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return nil, err
		}
		record.Message.Sequence = number
		if err := r.add(&record.Message); err != nil {
			return nil, err
		}
	}
}

// readers is how many requests for a stream's messages are under way at once.
const readers = 32

// ReadStream returns the traffic that a stream holds, from a time on. It gets messages by sequence:
// a consumer would be quicker, but can remove what it reads from an interest or work-queue stream.
func ReadStream(ctx context.Context, stream jetstream.Stream, since time.Time, routes []shaper.Route) (*Traffic, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	state := stream.CachedInfo().State
	// next returns the first message from a sequence on, or nil.
	next := func(sequence uint64) (*jetstream.RawStreamMsg, error) {
		msg, err := stream.GetMsg(ctx, max(sequence, 1), jetstream.WithGetMsgSubject(">"))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil, nil //nolint:nilnil // The end is no fault.
		}
		return msg, err
	}
	first := state.FirstSeq + uint64(sort.Search(int(state.LastSeq+1-state.FirstSeq), func(i int) bool {
		msg, err := next(state.FirstSeq + uint64(i))
		if err != nil {
			fail(err)
		}
		return msg == nil || !msg.Time.Before(since)
	}))
	span := state.LastSeq + 1 - first
	if min(span, state.Msgs) > maxMessages {
		return nil, ErrTooMuch
	}
	r := newRecording(routes)
	read := func(from, to uint64) error {
		for from <= to {
			msg, err := next(from)
			if msg == nil || msg.Sequence > to {
				return err
			}
			from = msg.Sequence + 1
			m := &shaper.Message{Subject: msg.Subject, Header: msg.Header, Body: msg.Data, Published: msg.Time, Sequence: msg.Sequence}
			if err := r.add(m); err != nil {
				return err
			}
		}
		return nil
	}
	var group sync.WaitGroup
	for share := span/readers + 1; first <= state.LastSeq; first += share {
		from, to := first, min(first+share-1, state.LastSeq)
		group.Go(func() {
			if err := read(from, to); err != nil {
				fail(err)
			}
		})
	}
	group.Wait()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return r.traffic()
}
