package parking

import (
	"bytes"
	"context"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// Scan takes a route over, so only its holder may call it. It visits every record in order, up to
// the last that was stored at the call. msgs are valid only during visit. It deletes late records,
// and the parts that a crash left without a record.
func (s *Store) Scan(ctx context.Context, routeID string, visit func(record uint64, msgs []message.Message)) error {
	previous, err := s.loadFence(ctx, routeID)
	if err != nil {
		return err
	}
	unlisted, err := s.stream.Census(ctx, s.partSubject(routeID, "*"))
	if err != nil {
		return err
	}
	last := unlisted.Last
	var late []uint64
	err = s.scan(ctx, s.subject(routeID, "*"), 0, func(m *store.Stored, msgs []message.Message) {
		if len(unlisted.Subjects) > 0 {
			delete(unlisted.Subjects, s.partSubject(routeID, strings.TrimRight(m.Header.Get(jetstream.MsgIDHeader), repeatMark)))
		}
		last = max(last, m.Sequence)
		if previous.isLate(m) {
			late = append(late, m.Sequence)
		} else {
			visit(m.Sequence, msgs)
		}
	})
	if err != nil {
		return err
	}
	s.note(last, nil)
	if err := s.Delete(ctx, late); err != nil {
		return err
	}
	if err := s.raiseFence(ctx, routeID, previous, unlisted.Now, last); err != nil {
		return err
	}
	return s.stream.Sweep(ctx, unlisted)
}

// ScanReplays visits in order the route's replay records that come after the given record.
func (s *Store) ScanReplays(ctx context.Context, routeID string, after uint64, visit func(record uint64, msgs []message.Message)) error {
	return s.scan(ctx, s.subject(routeID, replay), after, func(m *store.Stored, msgs []message.Message) {
		visit(m.Sequence, msgs)
	})
}

func (s *Store) scan(ctx context.Context, filter string, after uint64, visit func(*store.Stored, []message.Message)) error {
	var msgs []message.Message
	return s.stream.Scan(ctx, filter, after+1, 0, func(batch []*store.Stored) error {
		batch, err := s.stream.Confirm(ctx, batch)
		if err != nil {
			return err
		}
		for _, m := range batch {
			msgs, err = s.open(ctx, m, msgs)
			if err != nil {
				return err
			}
			if strings.HasSuffix(m.Subject, "."+replay) {
				s.mu.Lock()
				s.replays[m.Sequence] = true
				s.mu.Unlock()
			}
			if len(msgs) > 0 {
				visit(m, msgs)
			}
		}
		return nil
	})
}

// Read returns the messages of refs, in that order and in memory of their own. A message whose record
// is gone is returned as the zero Message.
func (s *Store) Read(ctx context.Context, routeID string, refs []stored.Ref) ([]message.Message, error) {
	var records []uint64
	wanted := map[uint64][]int{}
	for i, ref := range refs {
		record := ref.Record()
		if record == 0 {
			continue
		}
		if wanted[record] == nil {
			records = append(records, record)
		}
		wanted[record] = append(wanted[record], i)
	}
	found := make([]message.Message, len(refs))
	var msgs []message.Message
	err := s.stream.Get(ctx, records, func(_ int, m *store.Stored) (err error) {
		if m.Subject != s.subject(routeID, held) && m.Subject != s.subject(routeID, replay) {
			return nil // The stream has been created again, and this is another route's record.
		}
		msgs, err = s.open(ctx, m, msgs)
		for _, i := range wanted[m.Sequence] {
			if index := refs[i].Index(); index < len(msgs) {
				found[i] = msgs[index]
				found[i].Body = bytes.Clone(found[i].Body)
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return found, nil
}

// open returns a record's messages: none, if its parts are gone.
func (s *Store) open(ctx context.Context, m *store.Stored, buffer []message.Message) ([]message.Message, error) {
	msgs, parts, err := unpack(m.Data, buffer)
	if err == nil && len(parts) > 0 {
		s.note(m.Sequence, parts)
		var data []byte
		data, err = s.stream.GetParts(ctx, parts)
		if data != nil {
			msgs, _, err = unpack(data, buffer)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("parked record %d: %w", m.Sequence, err)
	}
	return msgs, nil
}
