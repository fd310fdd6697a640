package deadletter

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

// Count is what is stored for one route.
type Count struct {
	// Total is exact.
	Total uint64
	// ByCause counts the letters that have been read. Its sum is Total minus Uncounted.
	ByCause map[Cause]uint64
	// Uncounted is the number of letters that have not been read yet.
	Uncounted uint64
}

// Cause is what some letters have in common.
type Cause struct {
	Reason message.Reason
	// Text is a part of their Detail that quotes neither a message nor a receiver's answer, such as
	// "HTTP 400 Bad Request". It is empty for the letters of a route that already has mostCauses causes.
	Text string
}

const mostCauses = 200

// causeText skips the count of attempts or the cost that a detail may start with. It then matches an
// HTTP status without the answer's body, or else the words before any quoted value.
var causeText = regexp.MustCompile(`^(?:attempt \d+: |it costs \d+, and )?(HTTP \d+[^:]{0,60}|[^"]{0,160})`)

func causeOf(m *store.Stored) Cause {
	text := causeText.FindStringSubmatch(natsmsg.Unescape(m.Header.Get(detailHeader)))[1]
	return Cause{message.Reason(m.Header.Get(reasonHeader)), strings.TrimRight(text, ": ")}
}

// Tally counts the stored letters by route and cause. NATS counts only by route, so a Tally reads
// each letter once and keeps 16 bytes for it. An Update costs one request if nothing has changed,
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
	// sequences and counters describe the route's letters in order. A counter is the one in byCause
	// that counts the letter.
	sequences []uint64
	counters  []*uint64
	byCause   map[Cause]*uint64
}

func (r *routeTally) add(m *store.Stored) {
	cause := causeOf(m)
	if r.byCause[cause] == nil && len(r.byCause) >= mostCauses {
		cause.Text = ""
	}
	if r.byCause[cause] == nil {
		r.byCause[cause] = new(uint64)
	}
	counter := r.byCause[cause]
	*counter++
	r.sequences, r.counters = append(r.sequences, m.Sequence), append(r.counters, counter)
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
		count := Count{Total: total, ByCause: map[Cause]uint64{}, Uncounted: total}
		if route := t.routes[subject]; route != nil {
			for cause, n := range route.byCause {
				count.ByCause[cause] = *n
				count.Uncounted -= *n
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
		for _, counter := range route.counters[:gone] {
			*counter--
		}
		route.sequences, route.counters = route.sequences[gone:], route.counters[gone:]
		maps.DeleteFunc(route.byCause, func(_ Cause, n *uint64) bool { return *n == 0 })
	}
	if t.read >= census.Last || len(census.Subjects) == 0 || ctx.Err() != nil {
		return
	}
	err := t.store.letters.Scan(ctx, t.store.subject("*"), max(t.read+1, census.First), census.Last, func(batch []*store.Stored) error {
		for _, m := range batch {
			route := t.routes[m.Subject]
			if route == nil {
				route = &routeTally{byCause: map[Cause]*uint64{}}
				t.routes[m.Subject] = route
			}
			route.add(m)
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
