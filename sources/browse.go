package sources

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/shaper"
)

var errEnough = errors.New("no later message is wanted")

// Browse visits the messages that the route has not acked, and changes nothing. stored is the route's last
// Mark. If only is not zero, Browse looks at that one sequence. It takes the source's subjects in turn, each
// oldest first, and goes on to the next subject when visit returns false.
func (s JetStream) Browse(ctx context.Context, env shaper.Env, stored []byte, only uint64, visit func(*shaper.Message) bool) error {
	b, err := bind(s, env)
	if err != nil {
		return err
	}
	past, err := decodeMark(stored)
	if err != nil {
		return fmt.Errorf("the record of the route's progress cannot be read: %w", err)
	}
	stream, err := b.lookUpStream(ctx)
	if stream == nil {
		return err
	}
	subjects, floor := b.wantedSubjects(), uint64(0)
	switch info, err := b.consumerInfo(ctx, stream.Config.Name); {
	case err == nil && info.NumAckPending == 0:
		subjects, floor = consumer.Subjects(info.Config), info.Delivered.Stream
	case err == nil:
		subjects, floor = consumer.Subjects(info.Config), info.AckFloor.Stream
	case !errors.Is(err, jetstream.ErrConsumerNotFound):
		return err
	case s.Deliver == DeliverNew && !past.sameName(stream):
		return nil
	}
	if !past.sameName(stream) {
		past = mark{}
	}
	within := span{max(floor+1, only), stream.State.LastSeq}
	if only != 0 {
		within.last = min(within.last, only)
	}
	visitBatch := func(batch []*store.Stored) error {
		for _, m := range batch {
			finished := past.covers(m.Sequence, m.Time.UnixNano()) && !past.isOpen(m.Sequence)
			if !finished && m.Sequence <= within.last &&
				!visit(&shaper.Message{Subject: m.Subject, Header: m.Header, Body: m.Data, Published: m.Time, Sequence: m.Sequence}) {
				return errEnough
			}
		}
		return nil
	}
	for _, filter := range subjects {
		var err error
		for _, part := range past.unfinished(stream) {
			if err == nil {
				err = b.space.Browse(ctx, stream, filter, max(part.first, within.first), min(part.last, within.last), visitBatch)
			}
		}
		if err != nil && !errors.Is(err, errEnough) {
			return err
		}
	}
	return nil
}

// lookUpStream returns the route's stream, or nil if there is none yet.
func (b *binding) lookUpStream(ctx context.Context) (*jetstream.StreamInfo, error) {
	name := b.source.Stream
	if name == "" {
		names, err := b.streamsWithSubjects(ctx)
		if len(names) == 0 {
			return nil, err
		}
		name = names[0]
	}
	stream, err := b.space.JS.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("stream %s: %w", name, err)
	}
	return stream.CachedInfo(), nil
}

// unfinished returns a few spans that hold every message of a stream which the mark does not call finished.
func (m mark) unfinished(stream *jetstream.StreamInfo) (spans []span) {
	// Reading through a short gap takes less time than a new request.
	const shortGap = 256
	if !m.sameStream(stream) {
		return []span{{1, stream.State.LastSeq}}
	}
	for _, next := range append(slices.Clip(m.open), span{m.high + 1, max(stream.State.LastSeq, m.high)}) {
		if n := len(spans); n > 0 && next.first-spans[n-1].last < shortGap {
			spans[n-1].last = next.last
		} else {
			spans = append(spans, next)
		}
	}
	return spans
}
