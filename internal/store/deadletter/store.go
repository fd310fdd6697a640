// Package deadletter keeps the messages that could not be delivered, and finds, replays and purges
// them. Workers start at [Open] and [Store.Put], and commands at [Look] and [Store.Select].
//
// The package guarantees that:
//
//   - A message of any size can be stored. What does not fit beside a letter's headers is its "rest",
//     which goes to a second stream.
//   - No limit deletes a letter but max_age. A full stream refuses new letters.
//   - A letter is deleted by a replay only once its route has it, and it is replayed once.
//   - A purge or replay never touches a letter that arrived after its Select.
package deadletter

import (
	"cmp"
	"context"
	"crypto/rand"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
)

// version is that of both streams, and of a rest. A letter with a Shaper-Keep-Id header is of format 2,
// but needs no new version, because an earlier release can read it.
const version = 1

// Store holds the dead letters of a namespace.
type Store struct {
	letters store.Stream
	// rests has, in parts, what did not fit in the largest letters. It is made on demand.
	rests store.Stream
}

// Look returns the store without creating or changing anything. Put needs a store from Open.
func Look(space store.Space) *Store {
	s := &Store{
		letters: space.Stream("dead", "shaper: dead letters", version),
		rests:   space.Stream("dead_rest", "shaper: what did not fit in the largest dead letters", version),
	}
	s.letters.Large, s.rests.Unique = true, true
	return s
}

// Open returns the store. It creates its stream if it is missing, and applies the limits.
func Open(ctx context.Context, space store.Space, limits Limits) (*Store, error) {
	s := Look(space)
	limits.MaxBytes = cmp.Or(limits.MaxBytes, defaultMaxBytes)
	var err error
	s.letters, err = fit(ctx, s.letters, limits)
	if err != nil {
		return nil, err
	}
	s.rests.Config.MaxBytes = max(s.letters.Config.MaxBytes/8, 2*space.Conn().MaxPayload())
	if limits.MaxAge > 0 {
		// A rest is stored before its letter, and must not expire first.
		s.rests.Config.MaxAge = limits.MaxAge + min(limits.MaxAge, time.Minute)
	}
	rests, err := s.rests.Census(ctx, "")
	if err == nil && rests.Last > 0 {
		_, err = s.fitRests(ctx)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Store) fitRests(ctx context.Context) (store.Stream, error) {
	return fit(ctx, s.rests, Limits{MaxAge: s.rests.Config.MaxAge, MaxBytes: s.rests.Config.MaxBytes})
}

func (s *Store) subject(route string) string { return s.letters.Subject("dead", route) }

func (s *Store) restSubject(route, token string) string {
	return s.rests.Subject("dead_rest", route, token)
}

// Put stores letters in order. It returns nil if all are stored. Otherwise it returns one error for
// each letter, which is nil for a letter that is stored; store.IsFull holds for one that found no
// room. A letter that is put again within the stream's duplicate window is stored once.
func (s *Store) Put(ctx context.Context, letters []Letter) []error {
	var errs []error
	fail := func(i int, err error) {
		if errs == nil {
			errs = make([]error, len(letters))
		}
		errs[i] = err
	}
	msgs, indexes := make([]*nats.Msg, 0, len(letters)), make([]int, 0, len(letters))
	rests := map[int][]uint64{}
	room := s.letters.MaxSize()
	for i, letter := range letters {
		msg, rest := letter.encode(room)
		if rest != nil {
			parts, err := s.putRest(ctx, letter.Route, rest)
			if err != nil {
				fail(i, err)
				continue
			}
			rests[i] = parts
			msg.Header.Set(restHeader, formatParts(parts))
		}
		msg.Subject = s.subject(letter.Route)
		msgs, indexes = append(msgs, msg), append(indexes, i)
	}
	for n, ack := range s.letters.Publish(ctx, msgs) {
		if ack.Err == nil {
			continue
		}
		fail(indexes[n], ack.Err)
		if !ack.Unsure {
			_ = s.rests.Delete(ctx, rests[indexes[n]]) // If this fails, the next full purge or replay removes them.
		}
	}
	return errs
}

func (s *Store) putRest(ctx context.Context, route string, rest []byte) ([]uint64, error) {
	rests, err := s.fitRests(ctx)
	if err != nil {
		return nil, err
	}
	return rests.PutParts(ctx, s.restSubject(route, rand.Text()), rest)
}

// Counts returns the number of letters for each route name that has any, in one request.
func (s *Store) Counts(ctx context.Context) (map[string]uint64, error) {
	census, err := s.letters.Census(ctx, s.subject("*"))
	counts := map[string]uint64{}
	for subject, count := range census.Subjects {
		counts[strings.TrimPrefix(subject, s.subject(""))] = count
	}
	return counts, err
}
