// Package schedule decides when each message leaves, and which never do. It has no clock, no I/O and
// no goroutine: time is an argument, and what is to be done comes back in a Work. So the worker, the
// simulator and the tests run the very same decisions.
//
// The rule is: of the lines whose first message every limit allows, the one with the highest
// priority goes, and of those the one that was served longest ago.
package schedule

import (
	"math"
	"math/rand/v2"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/checkpoint"
)

// Instant is a time in Unix nanoseconds.
type Instant = algorithms.Instant

// Never is later than any other Instant.
const Never = Instant(math.MaxInt64)

// Scheduler paces any number of routes. It is not safe for concurrent use.
type Scheduler struct {
	ready    queue[*line] // by rank
	sleepers queue[*line] // by time
	alarms   queue[*gate] // by time
	expiries queue[*line] // by the time at which the first message expires
	retries  queue[*retry]

	// spenders has the attached routes that spend from each state.
	spenders map[*checkpoint.State][]*Route

	turn   int64
	jitter *rand.Rand
	work   Work
}

// Work is what the scheduler has decided since Step last returned it.
type Work struct {
	// Calls have been charged, and must start now. Each is answered through its Route.
	Calls []Call
	// Connects need a connection. Each is answered by Route.Connected.
	Connects []Connect
	// Ended have been delivered, or have a Fate. Each is answered by Route.Settled or Route.Jammed.
	Ended []*Item
	// Stirred are the routes that anything has happened to. They may have a Load, or a state that is
	// Urgent.
	Stirred []*Route
}

// Call is one message, or a batch from one line.
type Call struct {
	First   *Item
	Started Instant

	serial int64
	probe  probe
}

// Connect is a line that waits for a connection, on behalf of its first message.
type Connect struct {
	First *Item

	line  *line
	probe probe
}

// Next returns the item that follows it in its Call, or nil.
func (it *Item) Next() *Item { return it.next }

// Route returns the route of an item in a Work.
func (it *Item) Route() *Route { return it.route }

// New returns a scheduler whose jitter follows from seed.
func New(seed uint64) *Scheduler {
	return &Scheduler{spenders: map[*checkpoint.State][]*Route{}, jitter: rand.New(rand.NewPCG(seed, 0))}
}

// stepLines bounds a Step, so that what it charges does start at about that time.
const stepLines = 512

// Step does what is due, and appends to work what the caller must do. It returns when it should next
// be called, unless something else happens first.
func (s *Scheduler) Step(now Instant, work *Work) Instant {
	for range stepLines {
		s.wakeDue(now)
		if s.ready.len() == 0 {
			break
		}
		l := s.ready.pop()
		l.queue = nil
		l.route.Stir()
		l.route.consider(l, now)
	}
	s.Collect(work)
	if s.ready.len() > 0 {
		return now
	}
	return min(s.sleepers.next(), s.alarms.next(), s.expiries.next(), s.retries.next())
}

// Collect appends to work what has been decided, and decides nothing more.
func (s *Scheduler) Collect(work *Work) {
	work.Calls, s.work.Calls = move(work.Calls, s.work.Calls)
	work.Connects, s.work.Connects = move(work.Connects, s.work.Connects)
	for _, r := range s.work.Stirred {
		r.stirred = false
	}
	work.Stirred, s.work.Stirred = move(work.Stirred, s.work.Stirred)
	work.Ended, s.work.Ended = move(work.Ended, s.work.Ended)
}

func move[T any](to, from []T) (longer, empty []T) {
	if len(to) == 0 {
		return from, to
	}
	to = append(to, from...)
	clear(from)
	return to, from[:0]
}

// Reset empties w for the next Step.
func (w *Work) Reset() {
	clear(w.Calls)
	clear(w.Connects)
	clear(w.Ended)
	clear(w.Stirred)
	w.Calls, w.Connects, w.Ended, w.Stirred = w.Calls[:0], w.Connects[:0], w.Ended[:0], w.Stirred[:0]
}

// Stir puts the route in the next Work's Stirred.
func (r *Route) Stir() {
	if !r.stirred {
		r.stirred = true
		r.s.work.Stirred = append(r.s.work.Stirred, r)
	}
}

// wakeDue wakes a bounded number of those whose time has come, earliest first.
func (s *Scheduler) wakeDue(now Instant) {
	for n := 0; n < stepLines && s.retries.due(now); n++ {
		s.retries.pop().rejoin()
	}
	for n := 0; n < stepLines && s.alarms.due(now); n++ {
		s.open(s.alarms.pop())
	}
	for n := 0; n < stepLines && s.sleepers.due(now); n++ {
		s.wake(s.sleepers.first().value)
	}
	for n := 0; n < stepLines && s.expiries.due(now); n++ {
		s.wake(s.expiries.pop())
	}
}

func (s *Scheduler) nextTurn() int64 {
	s.turn++
	return s.turn
}

// place moves a line to a queue, or out of any if q is nil.
func place(l *line, q *queue[*line], r rank) {
	if l.queue != nil && l.queue != q {
		l.queue.remove(&l.at)
	}
	l.waitsAt = nil
	if l.queue = q; q != nil {
		q.put(l, &l.at, r)
	}
}

// wake has a line considered again, whatever it was waiting for. That is always safe.
func (s *Scheduler) wake(l *line) {
	if !l.route.attached {
		return
	}
	if l.waitsAt == &l.route.gate {
		l.wasFirst = true
	} else if l.waitsAt != nil && l.waitsAt != &l.route.saving {
		l.opened = l.waitsAt
	}
	place(l, &s.ready, l.rank())
}

func (s *Scheduler) sleep(l *line, until Instant) {
	if until != Never {
		place(l, &s.sleepers, rank{int64(until), l.turn})
	}
}

// wait puts a line at a gate, which is opened at the given time or by an event.
func (s *Scheduler) wait(l *line, g *gate, until Instant) {
	place(l, &g.waiting, l.rank())
	l.waitsAt = g
	if until != Never && (g.at == 0 || int64(until) < s.alarms.entries[g.at-1].rank.major) {
		s.alarms.put(g, &g.at, rank{major: int64(until)})
	}
}

// open lets the first line at a gate through.
func (s *Scheduler) open(g *gate) {
	if g.waiting.len() > 0 {
		s.wake(g.waiting.first().value)
	}
}

// passOn opens again the budget's gate that let l through.
func (s *Scheduler) passOn(l *line) {
	if g := l.opened; g != nil {
		l.opened = nil
		s.open(g)
	}
}

func (s *Scheduler) openAll(g *gate) {
	for g.waiting.len() > 0 {
		s.wake(g.waiting.first().value)
	}
}
