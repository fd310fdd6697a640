// Package parking keeps waiting messages in NATS, packed into records, so that a backlog costs disk
// and not memory. Its caller keeps the index, and knows which messages of a record are finished.
//
// A route's holder calls [Store.Scan] once, then Write, Read and Delete. The package guarantees that:
//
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

	"github.com/shaper/shaper/internal/store"
)

// The last token of a record's subject.
const (
	held   = "held"
	replay = "replay"
)

// Store holds the parked messages of a namespace.
type Store struct {
	stream store.Stream
	fences store.Stream
	quota  quota

	// skipping is held while lost sequences are being spent.
	skipping sync.Mutex

	mu sync.Mutex
	// newest is a sequence that every later write comes after.
	newest uint64
	// parts has the parts of each large record that was written or read, for Delete.
	parts map[uint64][]uint64
	// replays has the replay records that were read and are not yet deleted.
	replays map[uint64]bool
	// terms has the term of the last fence that this store raised for each route ID.
	terms map[string]int64
	// deleted has the latest deletions, which are repeated when the connection's count of reconnections
	// is no longer reconnects.
	deleted    []uint64
	reconnects uint64
}

// Look returns the store without creating anything.
func Look(space store.Space) *Store {
	stream := space.ParkedStream()
	return &Store{
		stream: stream, fences: space.StateStream(), quota: quota{gauge: store.Gauge{Stream: stream, Percent: parkUpTo}},
		parts: map[uint64][]uint64{}, replays: map[uint64]bool{}, terms: map[string]int64{},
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

// note remembers that a record exists, and which parts it has.
func (s *Store) note(record uint64, parts []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newest = max(s.newest, record)
	if len(parts) > 0 {
		s.parts[record] = parts
	}
}

// Delete removes records. A record that is already gone is no error.
func (s *Store) Delete(ctx context.Context, records []uint64) error {
	if err := s.leaveReceipts(ctx, records); err != nil {
		return err
	}
	if err := s.stream.Delete(ctx, records); err != nil {
		return err
	}
	var parts []uint64
	s.mu.Lock()
	for _, record := range records {
		parts = append(parts, s.parts[record]...)
		delete(s.parts, record)
		delete(s.replays, record)
	}
	s.deleted = append(s.deleted, records...)
	s.deleted = s.deleted[max(len(s.deleted)-keptDeletions, 0):]
	s.mu.Unlock()
	return s.stream.Delete(ctx, parts)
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
	return s.fences.Remove(ctx, s.fenceSubject(routeID))
}
