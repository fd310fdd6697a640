package parking

import (
	"bytes"
	"context"
	"fmt"
	"math/bits"
	"slices"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// Read returns the messages of refs, in that order and in memory of their own. A message whose record
// is gone is returned as the zero Message.
func (s *Store) Read(ctx context.Context, routeID string, refs []stored.Ref) ([]message.Message, error) {
	// Shrink must not move a record while it is being read.
	s.moving.RLock()
	defer s.moving.RUnlock()
	var places []place
	var wanted [][]int // for each place, indexes into refs
	placeAt := map[uint64]int{}
	for i, ref := range refs {
		if ref == 0 {
			continue
		}
		at, known := placeAt[ref.Record()]
		if !known {
			at = len(places)
			placeAt[ref.Record()] = at
			places, wanted = append(places, s.placeOf(ref.Record())), append(wanted, nil)
		}
		wanted[at] = append(wanted[at], i)
	}
	found := make([]message.Message, len(refs))
	err := s.fetch(ctx, routeID, places, func(at int, msgs []message.Message) {
		for _, i := range wanted[at] {
			if n := places[at].positionOf(refs[i]); n < len(msgs) {
				found[i] = msgs[n]
				found[i].Body = bytes.Clone(found[i].Body)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return found, nil
}

// positionOf returns where a message is in the pack, or stored.PerRecord if it is not there.
func (p *place) positionOf(ref stored.Ref) int {
	bit := uint64(1) << ref.Index()
	switch {
	case p.stored == 0:
		return ref.Index()
	case p.stored&bit == 0:
		return stored.PerRecord
	}
	return bits.OnesCount64(p.stored & (bit - 1))
}

// fetch visits the messages of each place that still has them, in any order. msgs are valid only during
// visit. It takes one request for a record of the usual size.
func (s *Store) fetch(ctx context.Context, routeID string, places []place, visit func(at int, msgs []message.Message)) error {
	sequences := make([]uint64, len(places))
	for i, p := range places {
		sequences[i] = p.head
		if len(p.parts) == 1 {
			sequences[i] = p.parts[0]
		}
	}
	inFlight := int64(min(len(places), store.GetWindow))
	if err := s.reading.Acquire(ctx, inFlight); err != nil {
		return err
	}
	defer s.reading.Release(inFlight)
	own := []string{s.bodySubject(routeID), s.subject(routeID, held), s.subject(routeID, replay), s.subject(routeID, shrunk)}
	var msgs []message.Message
	return s.stream.Get(ctx, sequences, func(at int, m *store.Stored) (err error) {
		if !slices.Contains(own, m.Subject) {
			return nil // The stream has been created again, and this is another route's record.
		}
		msgs, _, err = s.messagesOf(ctx, m, msgs)
		visit(at, msgs)
		return err
	})
}

// messagesOf returns the messages of a pack or an index, and its parts. It returns no messages if a part is gone.
func (s *Store) messagesOf(ctx context.Context, m *store.Stored, buffer []message.Message) (msgs []message.Message, parts []uint64, err error) {
	if isIndex(m.Data) {
		_, parts, err = decodeIndex(m.Data, nil)
	} else {
		msgs, parts, err = unpack(m.Data, buffer)
	}
	if err == nil && len(parts) > 0 {
		var data []byte
		data, err = s.stream.GetParts(ctx, parts)
		if data != nil {
			msgs, _, err = unpack(data, buffer)
		}
	}
	if err != nil {
		return nil, nil, fmt.Errorf("parked record %d: %w", m.Sequence, err)
	}
	return msgs, parts, nil
}
