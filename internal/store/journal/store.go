// Package journal keeps, for each route and shared limit, an append-only log of key/value entries.
// The last value of a key wins. A log has one writer, which compacts it by appending all live
// entries again and trimming what came before.
//
// Start at [Store.Load], which reads a log and returns the [Journal] that appends to it. Every append
// is a compare-and-set on the log's last sequence, so:
//
//   - A former holder cannot write after its successor has ([ErrFenced]).
//   - An entry is stored whole or not at all, and in order, also when an answer is lost.
//   - A writer learns when NATS has lost entries that it had confirmed ([ErrReset]).
package journal

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/shaper/shaper/internal/store"
)

// Store holds the journals of a namespace. An owner is "route.ID" or "shared.NAME".
type Store struct {
	stream store.Stream
}

// Look returns the store without creating anything.
func Look(space store.Space) *Store {
	return &Store{stream: space.StateStream()}
}

// Open returns the store, and creates its stream if it is missing.
func Open(ctx context.Context, space store.Space) (*Store, error) {
	s := Look(space)
	if _, err := s.stream.Ensure(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Store) subject(owner string) string { return s.stream.Subject("state", owner) }

// Load visits every entry of an owner in order, and returns the journal that goes on from there.
// visit may keep an entry's Key, but not its Value.
func (s *Store) Load(ctx context.Context, owner string, visit func(Entry)) (*Journal, error) {
	j := &Journal{stream: s.stream, subject: s.subject(owner), writer: rand.Uint64()}
	var groups assembler
	err := s.stream.Scan(ctx, j.subject, 0, 0, func(batch []*store.Stored) error {
		for _, m := range batch {
			if err := groups.add(m.Data, visit); err != nil {
				return fmt.Errorf("record %d: %w", m.Sequence, err)
			}
			j.advance(m.Sequence, m.Data)
			j.loadedSequence, j.loadedTime = m.Sequence, m.Time
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("reading the journal of %s: %w", owner, err)
	}
	return j, nil
}

// Owners returns every owner that has a journal, with its number of stored records.
func (s *Store) Owners(ctx context.Context) (map[string]int64, error) {
	census, err := s.stream.Census(ctx, s.subject(">"))
	owners := map[string]int64{}
	for subject, records := range census.Subjects {
		owner := strings.TrimPrefix(subject, s.subject(""))
		if strings.HasPrefix(owner, "route.") || strings.HasPrefix(owner, "shared.") {
			owners[owner] = int64(records)
		}
	}
	return owners, err
}

// Remove deletes an owner's journal.
func (s *Store) Remove(ctx context.Context, owner string) error {
	return s.stream.Remove(ctx, s.subject(owner))
}
