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

// draft is a record, or a part of one, on its way into the stream.
type draft struct {
	store.Ack

	msg *nats.Msg
	// count is the number of the record's messages.
	count int
	parts []uint64
}

func (d *draft) id() string { return d.msg.Header.Get(jetstream.MsgIDHeader) }

// Write parks messages, and returns a Ref for each. If a message was not stored, its Ref is 0 and there
// is an error, for which store.IsFull is true if room was lacking. Write waits out any fault until ctx
// ends, so that before then it leaves no record that the caller does not know of. Records are stored in
// order, except that a fault may delay or refuse a single one.
func (s *Store) Write(ctx context.Context, routeID string, tagger Tagger, msgs []*message.Message) ([]stored.Ref, error) {
	refs, began := make([]stored.Ref, len(msgs)), time.Now()
	if err := s.quota.take(ctx, sizeOf(msgs)); err != nil {
		return refs, err
	}
	var packs [][]byte
	var indexes []index
	for rest := msgs; len(rest) > 0; {
		data, count := pack(rest, s.stream.Room())
		packs, indexes, rest = append(packs, data), append(indexes, indexOf(rest[:count], tagger)), rest[count:]
	}
	drafts, err := s.writeIndexed(ctx, routeID, held, packs, indexes)
	if term := s.fences.term(routeID); term != 0 && time.Since(began) > slowWrite && s.fences.isSuperseded(ctx, routeID, term) {
		// With no Refs the messages are not acked, so they are safe whether or not their records are late.
		return refs, cmp.Or(ctx.Err(), errFenced)
	}
	for i, d := range drafts {
		if d.Err == nil {
			s.setPlace(d.Sequence, place{routeID: routeID, head: d.Sequence, parts: d.parts, stored: indexes[i].Stored})
		}
	}
	return refs, cmp.Or(s.fillRefs(ctx, refs, drafts), err)
}

// writeIndexed stores packs, and then an index for each. It returns the indexes' drafts, up to the first
// pack that could not be stored.
func (s *Store) writeIndexed(ctx context.Context, routeID, kind string, packs [][]byte, indexes []index) ([]*draft, error) {
	var bodies []*draft
	partsOf := make([][]*draft, len(packs))
	for i, data := range packs {
		for part := range slices.Chunk(data, s.stream.Room()) {
			d := &draft{msg: store.NewMsg(s.bodySubject(routeID), part)}
			bodies, partsOf[i] = append(bodies, d), append(partsOf[i], d)
		}
	}
	s.publishOnNewSequences(ctx, s.bodySubject(routeID), bodies)

	var drafts []*draft
	var unused []uint64
	var err error
	subject, term := s.subject(routeID, kind), s.fences.term(routeID)
	for i, parts := range partsOf {
		d := &draft{count: len(indexes[i].Tags)}
		for _, part := range parts {
			err = cmp.Or(err, part.Err)
			if part.Err == nil {
				d.parts = append(d.parts, part.Sequence)
			}
		}
		if err != nil {
			unused = append(unused, d.parts...)
			continue
		}
		d.msg = store.NewMsg(subject, indexes[i].encode(d.parts, s.stream.Room()))
		if term != 0 {
			d.msg.Header.Set(termHeader, strconv.FormatInt(term, 10))
		}
		drafts = append(drafts, d)
	}
	_ = s.stream.Delete(ctx, unused) // If this fails, a later Scan removes them.
	s.publishOnNewSequences(ctx, subject, drafts)
	return drafts, err
}

// WriteReplay is like Write, for messages that the route's worker is to pick up: dead letters, or
// the core messages of the worker before it. Their writer need not know the route, so they have no index.
func (s *Store) WriteReplay(ctx context.Context, routeID string, msgs []*message.Message) ([]stored.Ref, error) {
	refs, began := make([]stored.Ref, len(msgs)), time.Now()
	if err := s.quota.take(ctx, sizeOf(msgs)); err != nil {
		return refs, err
	}
	subject := s.subject(routeID, replay)
	drafts, err := s.draftReplays(ctx, routeID, subject, msgs)
	s.publishOnNewSequences(ctx, subject, drafts)
	for _, d := range drafts {
		if d.Err == nil && d.parts != nil && time.Since(began) > store.OrphanAge/2 {
			// The parts may have been taken for orphans.
			d.Err, d.parts = errTooSlow, append([]uint64{d.Sequence}, d.parts...)
		} else if d.Err == nil {
			s.setPlace(d.Sequence, place{routeID: routeID, head: d.Sequence, parts: d.parts})
		}
	}
	return refs, cmp.Or(err, s.fillRefs(ctx, refs, drafts))
}

// draftReplays packs messages into records, and stores the parts of large ones. After an error it
// returns the records before it.
func (s *Store) draftReplays(ctx context.Context, routeID, subject string, msgs []*message.Message) ([]*draft, error) {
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
			d.msg.Data = listParts(packVersion, d.parts)
		}
		drafts, msgs = append(drafts, d), msgs[count:]
	}
	return drafts, nil
}

func sizeOf(msgs []*message.Message) (size int) {
	for _, m := range msgs {
		size += m.Size() + messageOverhead
	}
	return size
}

// fillRefs sets the Refs of the messages whose records were stored, and deletes the parts of those that
// were refused. It returns the first error.
func (s *Store) fillRefs(ctx context.Context, refs []stored.Ref, drafts []*draft) (err error) {
	for _, d := range drafts {
		err = cmp.Or(err, d.Err)
		if d.Err == nil {
			for i := range d.count {
				refs[i] = stored.NewRef(d.Sequence, i)
			}
		} else if !d.Unsure {
			_ = s.stream.Delete(ctx, d.parts) // If this fails, a later Scan removes them.
		}
		refs = refs[d.count:]
	}
	return err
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
			// The stream would drop the same ID as a duplicate. The old ID stays as a prefix, since the parts'
			// subject has it.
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
	for unsure := slices.Clone(drafts); len(unsure) > 0; {
		msgs := make([]*nats.Msg, len(unsure))
		for i, d := range unsure {
			msgs[i] = d.msg
		}
		for i, ack := range s.stream.Publish(ctx, msgs) {
			unsure[i].Ack = ack
		}
		unsure = slices.DeleteFunc(unsure, func(d *draft) bool { return !d.Unsure })
		if len(unsure) == 0 {
			return
		}
		// Sending again is not enough to learn the outcome: a stream forgets IDs after its duplicate
		// window, and a full stream may refuse a message before it looks at the ID.
		err := nats.ErrTimeout
		for store.IsTransient(err) {
			err = store.Retry(ctx, func() error { return s.find(ctx, subject, after, unsure) })
		}
		if err != nil {
			return
		}
		unsure = slices.DeleteFunc(unsure, func(d *draft) bool { return !store.IsTransient(d.Err) })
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
