package parking

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// scan is one pass over a route's records.
type scan struct {
	store   *Store
	routeID string
	tagger  Tagger
	fence   fence
	visit   func(stored.Record) error

	// deleted has the records that this store has deleted lately, in order.
	deleted []uint64
	// shrunk has the latest index of each record that has been written again.
	shrunk map[uint64]*store.Stored
	// lastShrunk is the last such index that was there at the start. Any after it are late.
	lastShrunk uint64
	// obsolete has the records that are late, or that Shrink has replaced.
	obsolete []place
	// toRetag has the records whose tags are of another signature. They are read together.
	toRetag []stored.Record
	// partIDs has the IDs of the packs that have parts.
	partIDs []string
	// bodies counts the parts that indexes list, which lie from firstBody to lastBody.
	bodies, firstBody, lastBody uint64
	last                        uint64

	tags []stored.Tag
	msgs []message.Message
}

// Scan takes a route over, so only its holder may call it. It visits every record that was stored at the
// call, in any order. A record's tags are valid only during visit. Scan deletes late records, and the
// parts that a crash left without a record.
func (s *Store) Scan(ctx context.Context, routeID string, tagger Tagger, visit func(stored.Record)) error {
	parts, err := s.stream.Census(ctx, s.subject(routeID, "*.*"))
	if err != nil {
		return err
	}
	s.mu.Lock()
	maps.DeleteFunc(s.places, func(_ uint64, p place) bool { return p.routeID == routeID })
	s.mu.Unlock()
	c, err := s.scan(ctx, routeID, tagger, func(rec stored.Record) error { visit(rec); return nil })
	if err != nil {
		return err
	}
	last := max(c.last, parts.Last)
	s.sawSequence(last)
	if _, err := s.deletePlaces(ctx, c.obsolete); err != nil {
		return err
	}
	if err := s.fences.raise(ctx, routeID, c.fence, parts.Now, last); err != nil {
		return err
	}
	if parts.Subjects[s.bodySubject(routeID)] > c.bodies {
		if err := c.removeOrphanBodies(ctx, parts.Now); err != nil {
			return err
		}
	}
	// Once the subjects that are in use are taken out, the census has only the parts that no record lists.
	delete(parts.Subjects, s.bodySubject(routeID))
	for _, id := range c.partIDs {
		delete(parts.Subjects, s.partSubject(routeID, id))
	}
	return s.stream.Sweep(ctx, parts)
}

// Browse is like Scan, but changes nothing, so any client may call it. Read then finds the messages of
// the records that it has visited. An error from visit ends it.
func (s *Store) Browse(ctx context.Context, routeID string, tagger Tagger, visit func(stored.Record) error) error {
	_, err := s.scan(ctx, routeID, tagger, visit)
	return err
}

func (s *Store) scan(ctx context.Context, routeID string, tagger Tagger, visit func(stored.Record) error) (*scan, error) {
	f, err := s.fences.load(ctx, routeID)
	if err != nil {
		return nil, err
	}
	c := &scan{store: s, routeID: routeID, tagger: tagger, fence: f, visit: visit, shrunk: map[uint64]*store.Stored{}, firstBody: math.MaxUint64}
	c.deleted = s.latestDeletions()
	if err := s.each(ctx, s.subject(routeID, shrunk), 0, c.keepLatestShrunk); err != nil {
		return nil, err
	}
	err = s.each(ctx, s.subject(routeID, "*"), 0, func(m *store.Stored) error {
		c.last = max(c.last, m.Sequence)
		switch {
		case m.Subject == s.subject(routeID, shrunk) && m.Sequence <= c.lastShrunk:
			return nil
		case m.Subject == s.subject(routeID, shrunk) || c.isStale(m) || c.shrunk[m.Sequence] != nil:
			return c.discard(m)
		}
		return c.visitRecord(ctx, m.Sequence, m)
	})
	for record, m := range c.shrunk {
		if err == nil {
			err = c.visitRecord(ctx, record, m)
		}
	}
	if err != nil {
		return nil, err
	}
	return c, c.retag(ctx)
}

// each visits in order the messages under filter that come after a sequence.
func (s *Store) each(ctx context.Context, filter string, after uint64, visit func(*store.Stored) error) error {
	return s.stream.Scan(ctx, filter, after+1, 0, func(batch []*store.Stored) error {
		batch, err := s.stream.Confirm(ctx, batch)
		for i := 0; i < len(batch) && err == nil; i++ {
			err = visit(batch[i])
		}
		return err
	})
}

// keepLatestShrunk keeps the latest version of a record. Its writer may go on to delete the earlier ones, even
// after it has lost the route, so only the latest is safe to keep.
func (c *scan) keepLatestShrunk(m *store.Stored) error {
	c.lastShrunk = m.Sequence
	x, _, err := decodeIndex(m.Data, nil)
	switch earlier := c.shrunk[x.Sequence]; {
	case err != nil:
		return fmt.Errorf("parked record %d: %w", m.Sequence, err)
	case c.isStale(m):
		return c.discard(m)
	case earlier != nil:
		err = c.discard(earlier)
	}
	c.shrunk[x.Sequence] = m
	return err
}

// isStale reports whether a record is late, or is a deleted one that NATS has brought back.
func (c *scan) isStale(m *store.Stored) bool {
	_, deleted := slices.BinarySearch(c.deleted, m.Sequence)
	return deleted || c.fence.isLate(m)
}

func (c *scan) discard(m *store.Stored) error {
	f := store.ReadFields(m.Data, indexVersion)
	c.obsolete = append(c.obsolete, place{head: m.Sequence, parts: readParts(&f)})
	return f.Err()
}

// visitRecord visits the record that m is the head of.
func (c *scan) visitRecord(ctx context.Context, record uint64, m *store.Stored) error {
	if !isIndex(m.Data) {
		return c.visitPack(ctx, m)
	}
	x, parts, err := decodeIndex(m.Data, c.tags)
	if err != nil {
		return fmt.Errorf("parked record %d: %w", m.Sequence, err)
	}
	x.Sequence, c.tags = record, x.Tags
	c.store.setPlace(record, place{routeID: c.routeID, head: m.Sequence, parts: parts, stored: x.Stored})
	c.bodies += uint64(len(parts))
	c.firstBody, c.lastBody = min(c.firstBody, slices.Min(parts)), max(c.lastBody, slices.Max(parts))
	if x.signature == c.tagger.Signature() {
		return c.visit(x.Record)
	}
	x.Tags = slices.Clone(x.Tags)
	c.toRetag = append(c.toRetag, x.Record)
	if len(c.toRetag) < 256 {
		return nil
	}
	return c.retag(ctx)
}

// retag reads and visits the records in toRetag. One whose messages are gone keeps its old tags, so
// that its loss is noticed and counted when it is read back.
func (c *scan) retag(ctx context.Context) error {
	records, places := c.toRetag, make([]place, len(c.toRetag))
	c.toRetag = nil
	for i, rec := range records {
		places[i] = c.store.placeOf(rec.Sequence)
	}
	err := c.store.fetch(ctx, c.routeID, places, func(at int, msgs []message.Message) {
		for i := range min(len(msgs), len(records[at].Tags)) {
			records[at].Tags[i] = c.tagger.Tag(&msgs[i])
		}
	})
	for i := 0; i < len(records) && err == nil; i++ {
		err = c.visit(records[i])
	}
	return err
}

// visitPack visits a record that has no index.
func (c *scan) visitPack(ctx context.Context, m *store.Stored) (err error) {
	c.msgs, err = c.store.openPack(ctx, c.routeID, m, c.msgs)
	if len(c.store.placeOf(m.Sequence).parts) > 0 {
		c.partIDs = append(c.partIDs, strings.TrimRight(m.Header.Get(jetstream.MsgIDHeader), repeatMark))
	}
	if err != nil || len(c.msgs) == 0 {
		return err
	}
	return c.visit(RecordOf(m.Sequence, c.msgs, c.tagger))
}

// RecordOf returns the index of a record that holds msgs.
func RecordOf(record uint64, msgs []message.Message, tagger Tagger) stored.Record {
	rec := indexOf(pointers(msgs), tagger).Record
	rec.Sequence = record
	return rec
}

func pointers(msgs []message.Message) []*message.Message {
	all := make([]*message.Message, len(msgs))
	for i := range msgs {
		all[i] = &msgs[i]
	}
	return all
}

// openPack returns the messages of a record that has no index, and remembers what deleting it will need.
func (s *Store) openPack(ctx context.Context, routeID string, m *store.Stored, buffer []message.Message) ([]message.Message, error) {
	msgs, parts, err := s.messagesOf(ctx, m, buffer)
	s.setPlace(m.Sequence, place{routeID: routeID, head: m.Sequence, parts: parts})
	if strings.HasSuffix(m.Subject, "."+replay) {
		s.mu.Lock()
		s.replays[m.Sequence] = true
		s.mu.Unlock()
	}
	return msgs, err
}

// removeOrphanBodies deletes the bodies that no index lists, if they lie before or after all the listed
// bodies. An orphan in between is left to a later Scan, when the bodies before it have gone. A recent body
// is kept, since its index may still be on its way.
func (c *scan) removeOrphanBodies(ctx context.Context, now time.Time) error {
	stream, subject := c.store.stream, c.store.bodySubject(c.routeID)
	if c.bodies > 0 {
		if _, err := stream.Purge(ctx, subject, c.firstBody-1); err != nil {
			return err
		}
	}
	var orphans []uint64
	err := c.store.each(ctx, subject, c.lastBody, func(m *store.Stored) error {
		if now.Sub(m.Time) > time.Minute {
			orphans = append(orphans, m.Sequence)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return stream.Delete(ctx, orphans)
}

// ScanReplays visits in order the route's replay records that come after the given record. msgs are valid
// only during visit.
func (s *Store) ScanReplays(ctx context.Context, routeID string, after uint64, visit func(record uint64, msgs []message.Message)) error {
	return s.scanReplays(ctx, routeID, after, func(m *store.Stored, msgs []message.Message) { visit(m.Sequence, msgs) })
}

func (s *Store) scanReplays(ctx context.Context, routeID string, after uint64, visit func(*store.Stored, []message.Message)) error {
	var msgs []message.Message
	return s.each(ctx, s.subject(routeID, replay), after, func(m *store.Stored) (err error) {
		msgs, err = s.openPack(ctx, routeID, m, msgs)
		if len(msgs) > 0 {
			visit(m, msgs)
		}
		return err
	})
}
