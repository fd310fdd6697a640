package deadletter

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

// Count is what is stored for one route.
type Count struct {
	// Total is exact.
	Total uint64
	// ByReason counts the letters that have been read. Its sum is Total minus Uncounted.
	ByReason map[message.Reason]uint64
	// Uncounted is the number of letters whose reason is not known.
	Uncounted uint64
}

// Tally counts the stored letters by route and reason. NATS counts only by route, so a Tally reads
// each letter once and keeps a few bytes for it. An Update costs one request if nothing has changed,
// reads only the new letters if some have come or the oldest have gone, and otherwise starts again.
// Reading needs the permissions of "shaper dlq list".
type Tally struct {
	store *Store

	mu sync.Mutex
	// created tells one stream from its successor, and read is the last sequence that has been read.
	created time.Time
	read    uint64
	routes  map[string]*routeTally
}

type routeTally struct {
	// sequences and reasons describe the route's letters in order. A reason is an index into
	// message.Reasons, or -1.
	sequences []uint64
	reasons   []int8
	byReason  map[int8]uint64
}

// NewTally returns a Tally that has read nothing yet. It is safe for concurrent use.
func (s *Store) NewTally() *Tally { return &Tally{store: s} }

// Update returns the count of each route name that has letters. It reads letters for at most the given
// time. Those that it has not reached are Uncounted, and the next Update goes on with them.
func (t *Tally) Update(ctx context.Context, readFor time.Duration) (map[string]Count, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	census, err := t.store.letters.Census(ctx, t.store.subject("*"))
	if err != nil {
		return nil, err
	}
	if t.routes == nil || !census.Created.Equal(t.created) || census.Last < t.read {
		t.restartLocked(census)
	}
	reading, cancel := context.WithTimeout(ctx, readFor)
	defer cancel()
	for range 2 {
		t.readLocked(reading, census)
		if t.agreesLocked(census) {
			break
		}
		t.restartLocked(census)
	}
	counts := map[string]Count{}
	for subject, total := range census.Subjects {
		count := Count{Total: total, ByReason: map[message.Reason]uint64{}, Uncounted: total}
		if route := t.routes[subject]; route != nil {
			for reason, n := range route.byReason {
				if reason >= 0 && n > 0 {
					count.ByReason[message.Reasons[reason]] = n
					count.Uncounted -= n
				}
			}
		}
		counts[strings.TrimPrefix(subject, t.store.subject(""))] = count
	}
	return counts, nil
}

func (t *Tally) restartLocked(census store.Census) {
	t.created, t.read, t.routes = census.Created, 0, map[string]*routeTally{}
}

// readLocked forgets the letters before the census's first, and reads on toward its last. After an
// error the rest simply stay uncounted.
func (t *Tally) readLocked(ctx context.Context, census store.Census) {
	for _, route := range t.routes {
		gone, _ := slices.BinarySearch(route.sequences, census.First)
		for _, reason := range route.reasons[:gone] {
			route.byReason[reason]--
		}
		route.sequences, route.reasons = route.sequences[gone:], route.reasons[gone:]
	}
	if t.read >= census.Last || len(census.Subjects) == 0 {
		return
	}
	err := t.store.letters.Scan(ctx, t.store.subject("*"), max(t.read+1, census.First), census.Last, func(batch []*store.Stored) error {
		for _, m := range batch {
			route := t.routes[m.Subject]
			if route == nil {
				route = &routeTally{byReason: map[int8]uint64{}}
				t.routes[m.Subject] = route
			}
			reason := int8(slices.Index(message.Reasons, message.Reason(m.Header.Get(reasonHeader))))
			route.sequences, route.reasons = append(route.sequences, m.Sequence), append(route.reasons, reason)
			route.byReason[reason]++
			t.read = m.Sequence
		}
		return nil
	})
	if err == nil {
		t.read = census.Last
	}
}

// agreesLocked reports false if a letter that has been read is known to have been deleted.
func (t *Tally) agreesLocked(census store.Census) bool {
	for subject, route := range t.routes {
		if uint64(len(route.sequences)) > census.Subjects[subject] {
			return false
		}
	}
	return true
}
