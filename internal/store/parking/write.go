package parking

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

var errTooSlow = errors.New("parking a large message took too long")

// repeatMark is added to the ID of a record that is written a second time.
const repeatMark = "+"

// draft is a record on its way into the stream.
type draft struct {
	store.Ack

	msg   *nats.Msg
	count int
	parts []uint64
}

func (d *draft) id() string { return d.msg.Header.Get(jetstream.MsgIDHeader) }

// Write parks messages, and returns a Ref for each: 0 where it was not stored, with an error. It
// waits out any fault until ctx ends, so that before then it leaves no record that the caller does
// not know of. Records are stored in order, except that a fault may delay or refuse one alone.
// For lack of room, store.IsFull holds.
func (s *Store) Write(ctx context.Context, routeID string, msgs []*message.Message) ([]stored.Ref, error) {
	return s.write(ctx, routeID, held, msgs)
}

// WriteReplay is like Write, for messages that the route's worker is to pick up: dead letters, or
// the core messages of the worker before it.
func (s *Store) WriteReplay(ctx context.Context, routeID string, msgs []*message.Message) ([]stored.Ref, error) {
	return s.write(ctx, routeID, replay, msgs)
}

func (s *Store) write(ctx context.Context, routeID, kind string, msgs []*message.Message) ([]stored.Ref, error) {
	refs, began := make([]stored.Ref, len(msgs)), time.Now()
	size := 0
	for _, m := range msgs {
		size += m.Size() + messageOverhead
	}
	if err := s.quota.take(ctx, size); err != nil {
		return refs, err
	}
	subject := s.subject(routeID, kind)
	drafts, err := s.draft(ctx, routeID, subject, msgs)
	var term int64
	if kind == held {
		term = s.term(routeID)
	}
	for _, d := range drafts {
		if term != 0 {
			d.msg.Header.Set(termHeader, strconv.FormatInt(term, 10))
		}
	}
	s.publishOnNewSequences(ctx, subject, drafts)
	if term != 0 && time.Since(began) > slowWrite && s.isSuperseded(ctx, routeID, term) {
		// With no Refs the messages are not acked, so they are safe whether or not their records are late.
		return refs, cmp.Or(ctx.Err(), errFenced)
	}

	next := refs
	for _, d := range drafts {
		if d.Err == nil && d.parts != nil && time.Since(began) > store.OrphanAge/2 {
			// The parts may have been taken for orphans.
			d.Err, d.parts = errTooSlow, append([]uint64{d.Sequence}, d.parts...)
		}
		err = cmp.Or(err, d.Err)
		if d.Err == nil {
			s.note(d.Sequence, d.parts)
			for i := range d.count {
				next[i] = stored.NewRef(d.Sequence, i)
			}
		} else if !d.Unsure {
			_ = s.stream.Delete(ctx, d.parts) // If this fails, a later Scan removes them.
		}
		next = next[d.count:]
	}
	return refs, err
}

// draft packs messages into records, and stores the parts of large ones. After an error it returns
// the records before it.
func (s *Store) draft(ctx context.Context, routeID, subject string, msgs []*message.Message) ([]*draft, error) {
	var drafts []*draft
	for room := s.stream.Room(); len(msgs) > 0; {
		data, count := pack(msgs, room)
		d := &draft{msg: store.NewMsg(subject, data), count: count}
		if len(data) > room {
			var err error
			d.parts, err = s.stream.PutParts(ctx, s.partSubject(routeID, d.id()), data)
			if err != nil {
				return drafts, err
			}
			d.msg.Data = listParts(d.parts)
		}
		drafts, msgs = append(drafts, d), msgs[count:]
	}
	return drafts, nil
}

// publishOnNewSequences is publish, but a record that lands on a sequence that was in use before, as
// happens after NATS has gone back, is deleted and written again.
func (s *Store) publishOnNewSequences(ctx context.Context, subject string, drafts []*draft) {
	for len(drafts) > 0 {
		newest := s.newestSequence()
		s.publish(ctx, subject, newest, drafts)
		drafts = slices.DeleteFunc(slices.Clone(drafts), func(d *draft) bool { return d.Err != nil || d.Sequence > newest })
		if len(drafts) == 0 {
			return
		}
		var reused []uint64
		for _, d := range drafts {
			reused = append(reused, d.Sequence)
		}
		// The records stay where they are if no sequence could be skipped, or the stream is a new one.
		if s.skipLostSequences(ctx) != nil || s.newestSequence() < newest {
			return
		}
		err := s.stream.Delete(ctx, reused)
		for _, d := range drafts {
			d.Ack = store.Ack{Err: err, Unsure: true}
			// The stream would take the same ID for a duplicate. The start stays, since it names the parts.
			d.msg.Header.Set(jetstream.MsgIDHeader, d.id()+repeatMark)
		}
		if err != nil {
			return
		}
	}
}

// publish sends records until each is stored or refused, or ctx ends. after is a sequence that was
// given out before any of them.
func (s *Store) publish(ctx context.Context, subject string, after uint64, drafts []*draft) {
	for open := slices.Clone(drafts); len(open) > 0; {
		msgs := make([]*nats.Msg, len(open))
		for i, d := range open {
			msgs[i] = d.msg
		}
		for i, ack := range s.stream.Publish(ctx, msgs) {
			open[i].Ack = ack
		}
		open = slices.DeleteFunc(open, func(d *draft) bool { return !d.Unsure })
		if len(open) == 0 {
			return
		}
		// Sending again is not enough to learn the outcome: a stream forgets IDs after its duplicate
		// window, and a full stream may refuse a message before it looks at the ID.
		err := nats.ErrTimeout
		for store.IsTransient(err) {
			err = store.Retry(ctx, func() error { return s.find(ctx, subject, after, open) })
		}
		if err != nil {
			return
		}
		open = slices.DeleteFunc(open, func(d *draft) bool { return !store.IsTransient(d.Err) })
	}
}

// find looks in the stream for records whose write was never answered.
func (s *Store) find(ctx context.Context, subject string, after uint64, drafts []*draft) error {
	byID := map[string]*draft{}
	for _, d := range drafts {
		byID[d.id()] = d
	}
	return s.stream.Scan(ctx, subject, after+1, 0, func(batch []*store.Stored) error {
		for _, m := range batch {
			if d := byID[m.Header.Get(jetstream.MsgIDHeader)]; d != nil {
				d.Ack = store.Ack{Sequence: m.Sequence}
			}
		}
		return nil
	})
}
