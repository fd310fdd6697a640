package schedule

import (
	"math/bits"
	"strings"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/table"
)

// line is the messages of one key, in the order in which they start: those in front, then those
// that are only parked, then those at the back.
type line struct {
	key   string
	route *Route

	front  list
	parked []run
	back   list // empty, unless parked messages lie between it and front

	// lastBack is the last to have returned. Many return in order, and each then belongs after it.
	lastBack *Item

	parkedCount int64
	// parkedSince is no later than when the first parked message was born.
	parkedSince Instant
	// foundSequence is that of the first parked message that a restart found.
	foundSequence uint64

	aside     int32 // messages that have stepped out of the line until their next attempt
	calls     int32 // calls in flight
	unsettled int32 // messages that have departed, and are neither settled nor back
	passed    bool  // a call of its has been accepted
	loading   bool
	connects  bool // it is waiting for Route.Connected

	// A line is in one of: the ready queue, the queue of sleepers, a gate, or nowhere until an event
	// wakes it.
	queue *queue[*line]
	at    position
	// turn is when the line was last served, or first came. Of equal priority, the earliest goes.
	turn     int64
	priority int32
	hold     hold
	// waitsAt is the gate whose queue the line is in, and blocker the budget that holds it back.
	waitsAt *gate
	blocker *budget.Budget
	// opened is a budget's gate that let the line through, and lets no other until it has left.
	opened *gate
	// wasFirst is set if the route's gate let it through.
	wasFirst bool

	inLoads, inExpiries, inSize position
	size                        uint8 // bits.Len of the number in memory

	tally  tally
	health *health
}

// gate is where lines wait for the same thing, best first. Only the first is woken, and it passes
// that on, so that a thousand waiting lines cost no more than one.
type gate struct {
	waiting queue[*line]
	at      position // in the scheduler's alarms

	// shared is set where the lines may be of different routes.
	shared bool

	// claimant is the best line that a budget is holding back, and claimUntil is for how long. No
	// other may go ahead of it, or cheap messages could keep a costly one waiting for ever.
	claimant   *line
	claimUntil Instant
}

// Busy reports whether a line waits at the gate, or an alarm is set for it.
func (g *gate) Busy() bool { return g.waiting.len() > 0 || g.at != 0 }

// Key returns the line's key.
func (l *line) Key() string { return l.key }

func (l *line) rank() rank {
	turn := l.turn
	// Probes come first from lines whose last call went well, and last from those that are failing. Of
	// the rest, the newest is least likely to have come in with whatever is failing.
	if l.route.health.outage && l.health.failing() {
		turn += 1 << 62
	} else if l.route.health.outage && !l.passed {
		turn = 1<<61 - turn
	}
	return rank{-int64(l.priority), turn}
}

// waiting counts the line's messages that are not in flight.
func (l *line) waiting() int64 {
	return int64(l.front.len) + l.parkedCount + int64(l.back.len) + int64(l.aside)
}

// split reports whether messages that are not in memory lie behind the front.
func (l *line) split() bool { return l.parkedCount > 0 }

// since returns when the line's first message was born, as far as is known.
func (l *line) since() Instant {
	switch {
	case l.front.first != nil:
		return l.front.first.born
	case l.split():
		return l.parkedSince
	}
	return Never
}

// push adds a message at the end.
func (l *line) push(it *Item) {
	if l.split() {
		l.back.insert(it, nil)
	} else {
		l.front.insert(it, nil)
	}
	l.resized()
}

// putBack returns a message to the front, among the others that have returned, oldest first.
func (l *line) putBack(it *Item) {
	before := l.front.first
	if last := l.lastBack; last != nil && last.returned && last.older(it) {
		before = l.front.after(last)
	}
	for before != nil && before.returned && before.older(it) {
		before = l.front.after(before)
	}
	it.returned, l.lastBack = true, it
	l.front.insert(it, before)
	l.resized()
}

func (l *line) take(it *Item) {
	l.front.remove(it)
	l.resized()
}

// resized files the line under the number of messages that it has in memory.
func (l *line) resized() {
	if l.lastBack != nil && !l.lastBack.returned {
		l.lastBack = nil
	}
	size := uint8(bits.Len32(uint32(l.front.len + l.back.len)))
	if size == l.size {
		return
	}
	if l.size > 0 {
		l.route.bySize[l.size].remove(l)
	}
	if l.size = size; size > 0 {
		l.route.bySize[size].add(l)
	}
}

// line returns the line of a key.
func (r *Route) line(key string) *line {
	if r.only != nil {
		return r.only
	}
	key = table.ShortKey(key)
	if l := r.lines.Get(key); l != nil {
		return l
	}
	return r.newLine(key)
}

// newLine takes a key that has been through shortKey.
func (r *Route) newLine(key string) *line {
	l := &line{key: strings.Clone(key), route: r, turn: r.s.nextTurn()}
	r.lines.Add(l)
	if !r.classifier.Keyed() {
		r.only = l
	}
	return l
}

// retire forgets a line that has nothing in it, unless it is needed to remember how the receiver
// has been treating it.
func (r *Route) retire(l *line, now Instant) {
	if l == r.only || l.aside > 0 || l.unsettled > 0 || l.connects {
		return
	}
	if until := l.health.freshAt(); until > now {
		r.s.sleep(l, until)
		return
	}
	if l.health != nil {
		r.state.Values.Set(checkpoint.PausePrefix+l.key, "")
	}
	r.lines.Remove(l.key)
}
