// Package parking keeps waiting messages in NATS, packed into records, so that a backlog costs disk
// and not memory. Its caller knows which line each message is in, and which messages are finished.
//
// A record is named by a sequence of the stream. Its messages are encoded together as a pack, which is
// stored in one or more NATS messages, its parts. Its head is the NATS message that lists the parts. The
// head is also the record's index, with a tag for each message. A replay has no index, and the head of a
// small replay is the pack itself (record.go).
//
// A route's holder calls [Store.Scan] once, then Write, Read and Delete. The package guarantees that:
//
//   - Taking a route over reads each record's index, and not its bodies (scan.go).
//   - A record that is mostly finished can be written again, smaller, under the same name (shrink.go).
//   - A write leaves no record that its caller does not know of, unless its context ends (write.go).
//   - A former holder's record that lands late is never given to a later holder (fence.go).
//   - Parking stops while a tenth of the storage is still free (quota.go).
//   - A sequence names one record, also after NATS has gone back to an older copy (rewind.go).
//   - A dead letter is replayed once, also if the replay is killed or runs twice (replay.go).
package parking

import (
	"context"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/shaper/shaper/internal/store"
)

// The kinds of record, each the last token of its subject: parked by the route's holder, written for the
// holder to pick up, and written again by Shrink.
const (
	held   = "held"
	replay = "replay"
	shrunk = "shrunk"
)

// mostRead bounds, roughly, the bytes of the reads that are in flight.
const mostRead = 16 << 20

// Store holds the parked messages of a namespace.
type Store struct {
	stream store.Stream
	fences fences
	quota  quota

	// skipping is held while lost sequences are being spent.
	skipping sync.Mutex

	// reading bounds the records that all routes together have asked for, so that NATS never has so much
	// to send that it cuts the worker off as a slow consumer.
	reading *semaphore.Weighted
	// moving keeps a record in its place while it is read. Read takes the read lock, and Shrink the write lock.
	moving sync.RWMutex

	mu sync.Mutex
	// newest is a sequence that every later write comes after.
	newest uint64
	// places has the records with parts that this store has written or scanned.
	places map[uint64]place
	// replays has the replay records that were read and are not yet deleted.
	replays map[uint64]bool
	// deleted has the latest deletions, which repair repeats after a reconnection. reconnects is the
	// connection's count of reconnections at the last repair.
	deleted    []uint64
	reconnects uint64
	// repairFailed says that the deletions are still to be repeated.
	repairFailed bool
}

// Look returns the store without creating anything.
func Look(space store.Space) *Store {
	stream := space.ParkedStream()
	return &Store{
		stream: stream, quota: quota{gauge: store.Gauge{Stream: stream, Percent: parkUpTo}},
		fences:  fences{stream: space.StateStream(), terms: map[string]int64{}},
		reading: semaphore.NewWeighted(mostRead / recordBytes), places: map[uint64]place{}, replays: map[uint64]bool{},
	}
}

// Open returns the store for a worker, and creates its stream if it is missing.
func Open(ctx context.Context, space store.Space) (*Store, error) {
	s := Look(space)
	stream, err := s.stream.Ensure(ctx)
	if err != nil {
		return nil, err
	}
	s.newest = stream.CachedInfo().State.LastSeq
	s.stream.Replicas = stream.CachedInfo().Config.Replicas
	s.quota.gauge.Stream, s.quota.gauge.AskCluster = s.stream, true
	return s, nil
}

func (s *Store) subject(routeID, kind string) string {
	return s.stream.Subject("parked", routeID, kind)
}

// partSubject is one token longer than a record's, so that no filter for records matches it.
func (s *Store) partSubject(routeID, msgID string) string { return s.subject(routeID, "part."+msgID) }

// bodySubject has the parts of the records that have an index. It too is one token longer than a record's.
func (s *Store) bodySubject(routeID string) string { return s.subject(routeID, "bodies.all") }

// place is where a record is stored.
type place struct {
	routeID string
	// head is the sequence of the message that lists parts. It is the record's own until that is shrunk.
	head  uint64
	parts []uint64
	// stored has a bit for each message in the parts, if the record has an index.
	stored uint64
	// earlier is the place that the record was shrunk from, if that has not been deleted.
	earlier *place
}

// sawSequence remembers that the stream has reached a sequence.
func (s *Store) sawSequence(sequence uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newest = max(s.newest, sequence)
}

func (s *Store) setPlace(record uint64, p place) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newest = max(s.newest, p.head)
	if len(p.parts) > 0 {
		s.places[record] = p
	}
}

// placeOf returns where a record is. A record that is not in places is assumed to have no parts.
func (s *Store) placeOf(record uint64) place {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p, known := s.places[record]; known {
		return p
	}
	return place{head: record}
}

// Delete removes records. A record that is already gone is no error.
func (s *Store) Delete(ctx context.Context, records []uint64) error {
	if err := s.leaveReceipts(ctx, records); err != nil {
		return err
	}
	places := make([]place, len(records))
	for i, record := range records {
		places[i] = s.placeOf(record)
	}
	deleted, err := s.deletePlaces(ctx, places)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, record := range records {
		delete(s.places, record)
		delete(s.replays, record)
	}
	s.deleted = append(s.deleted, deleted...)
	s.deleted = s.deleted[max(len(s.deleted)-keptDeletions, 0):]
	return nil
}

// deletePlaces removes heads before parts, so that a crash leaves no record without its messages. It
// returns the sequences of both.
func (s *Store) deletePlaces(ctx context.Context, places []place) ([]uint64, error) {
	var heads, parts []uint64
	for i := range places {
		for p := &places[i]; p != nil; p = p.earlier {
			heads, parts = append(heads, p.head), append(parts, p.parts...)
		}
	}
	if err := s.stream.Delete(ctx, heads); err != nil {
		return nil, err
	}
	return append(heads, parts...), s.stream.Delete(ctx, parts)
}

// Replays returns the number of replay records for each route ID that has any. A worker calls it every
// second, so it is also where the store notices that NATS has gone back.
func (s *Store) Replays(ctx context.Context) (map[string]uint64, error) {
	newest := s.newestSequence()
	census, err := s.stream.Census(ctx, s.subject("*", replay))
	if err == nil {
		err = s.repair(ctx, newest, census.Last)
	}
	return s.byRoute(census), err
}

// Routes returns the number of records for each route ID that has any.
func (s *Store) Routes(ctx context.Context) (map[string]uint64, error) {
	census, err := s.stream.Census(ctx, s.subject("*", "*"))
	return s.byRoute(census), err
}

func (s *Store) byRoute(census store.Census) map[string]uint64 {
	counts := map[string]uint64{}
	for subject, records := range census.Subjects {
		routeID, _, _ := strings.Cut(strings.TrimPrefix(subject, s.stream.Subject("parked", "")), ".")
		counts[routeID] += records
	}
	return counts
}

// Remove deletes all that is parked for a route, and its fence.
func (s *Store) Remove(ctx context.Context, routeID string) error {
	if err := s.stream.Remove(ctx, s.subject(routeID, ">")); err != nil {
		return err
	}
	return s.fences.stream.Remove(ctx, s.fences.subject(routeID))
}
