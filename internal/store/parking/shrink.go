package parking

import (
	"cmp"
	"context"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// Shrink writes records again with only the messages that their Stored bits name, to free the space of
// the others. The Refs of those messages stay valid. A record that it fails to shrink stays as it was, and
// replays are skipped. Only a holder whose lease is valid may call it, and never during a Delete of the
// same records.
func (s *Store) Shrink(ctx context.Context, routeID string, tagger Tagger, records []stored.Record) error {
	began := time.Now()
	var old []place
	var kept []stored.Record
	for _, rec := range records {
		if !s.isReplay(rec.Sequence) {
			old, kept = append(old, s.placeOf(rec.Sequence)), append(kept, rec)
		}
	}
	var packs [][]byte
	var indexes []index
	var from []place
	size := 0
	err := s.fetch(ctx, routeID, old, func(at int, msgs []message.Message) {
		x := index{kept[at], tagger.Signature()}
		data := []byte{packVersion, 0}
		for bit := range stored.PerRecord {
			if x.Stored&(1<<bit) == 0 {
				continue
			}
			i := old[at].positionOf(stored.NewRef(x.Sequence, bit))
			if i >= len(msgs) {
				return // The message is lost, which is counted when it is read back.
			}
			data, x.Tags = store.AppendMessage(data, &msgs[i]), append(x.Tags, tagger.Tag(&msgs[i]))
		}
		packs, indexes, from, size = append(packs, data), append(indexes, x), append(from, old[at]), size+len(data)
	})
	if err == nil {
		err = s.quota.take(ctx, size)
	}
	if err != nil {
		return err
	}

	drafts, err := s.writeIndexed(ctx, routeID, shrunk, packs, indexes)
	moved := map[uint64]place{}
	var replaced []place
	s.moving.Lock()
	for i, d := range drafts {
		err = cmp.Or(err, d.Err)
		if d.Err == nil {
			p := place{routeID: routeID, head: d.Sequence, parts: d.parts, stored: indexes[i].Stored}
			moved[indexes[i].Sequence], replaced = p, append(replaced, from[i])
			p.earlier = &from[i]
			s.setPlace(indexes[i].Sequence, p)
		}
	}
	s.moving.Unlock()
	// After a slow write the route may have a new holder, who discards the new records and needs the old.
	if time.Since(began) > slowWrite {
		return err
	}
	if _, deleteErr := s.deletePlaces(ctx, replaced); deleteErr != nil {
		return deleteErr
	}
	for record, p := range moved {
		s.setPlace(record, p)
	}
	return err
}

func (s *Store) isReplay(record uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.replays[record]
}
