package schedule

import (
	"math/bits"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/receiver"
)

// line is the messages of one key, in the order in which they start: those in front, then those that
// are only parked, then those at the back.
type line struct {
	key      string
	route    *Route
	receiver receiver.Line

	front  list
	parked parkedRanges
	back   list // empty, unless parked messages lie between it and front
	// lastReturned is the last item that was put back. Many return in order, each after the last.
	lastReturned *Item

	// waits has the messages that have left the line for a time, as until their next attempt.
	waits ring
	// openedAt is when the hours of its own zone opened or will, if the line has had to wait for that.
	openedAt Instant
	// heldAt is when a survey last found the line held by trouble of its own.
	heldAt Instant
	// unsettled counts the messages that have departed, and are neither settled nor back.
	unsettled int32

	// queue is the ready queue, the sleepers or a gate's queue. It is nil while the line waits for an
	// event. waitsAt is set too if the queue is a gate's.
	queue   *queue[*line]
	waitsAt *gate
	at      position
	// Of lines with equal priority, the one with the earliest turn goes. A line takes a new turn when it
	// first appears, and with each call.
	priority int32
	turn     int64

	// hold is why the line did not send when it was last considered. awaitedBudget is the budget
	// that had no room, if that was why.
	awaitedBudget *budget.Budget
	hold          hold
	state         LineState

	// These are the gates that the line was woken from, and has yet to open again.
	leftRouteGate  bool
	leftScopeGate  receiver.Scope
	leftBudgetGate *gate

	inLoads, inExpiries, inSize position
	// sizeClass is bits.Len of the number of its messages in memory.
	sizeClass  uint8
	loading    bool // its next parked messages are being read back
	connecting bool // it waits for a Connect
}

// Key returns the line's key.
func (l *line) Key() string { return l.key }

func (l *line) rank() rank { return rank{-int64(l.priority), l.turn} }

// moveTo puts the line in a queue, or in none if q is nil.
func (l *line) moveTo(q *queue[*line], place rank) {
	if l.queue != nil && l.queue != q {
		l.queue.remove(&l.at)
	}
	l.queue, l.waitsAt = q, nil
	if q != nil {
		q.put(l, &l.at, place)
	}
}

// inMemory counts the line's messages that wait in memory, apart from its waits.
func (l *line) inMemory() int { return int(l.front.len + l.back.len) }

// waiting counts the line's messages that are not in flight.
func (l *line) waiting() int64 { return int64(l.inMemory()) + l.parked.count + l.waits.messages }

// hasParked reports whether some of the line's messages are parked and not in memory. They lie between its front
// and its back.
func (l *line) hasParked() bool { return l.parked.count > 0 }

// since returns when the line's first message was born, as far as is known, or Never if it has none.
func (l *line) since() Instant {
	switch {
	case l.front.first != nil:
		return l.front.first.born
	case l.hasParked():
		return l.parked.since
	}
	return Never
}

// push adds a message at the end.
func (l *line) push(it *Item) {
	if l.hasParked() {
		l.back.insert(it, nil)
	} else {
		l.front.insert(it, nil)
	}
	l.resized()
}

// putBack returns a message to the front, among the others that have returned, oldest first.
func (l *line) putBack(it *Item) {
	before := l.front.first
	if last := l.lastReturned; last != nil && last.returned && byAge(last, it) < 0 {
		before = l.front.after(last)
	}
	for before != nil && (before.outOfTurn || before.returned && byAge(before, it) < 0) {
		before = l.front.after(before)
	}
	it.returned, l.lastReturned = true, it
	l.front.insert(it, before)
	l.resized()
}

// putFirst puts a message ahead of all others, out of its turn.
func (l *line) putFirst(it *Item) {
	l.front.insert(it, l.front.first)
	it.outOfTurn = true
	l.resized()
}

// take removes a message from the front.
func (l *line) take(it *Item) {
	l.front.remove(it)
	l.resized()
}

// resized files the line under the number of messages that it has in memory.
func (l *line) resized() {
	if l.lastReturned != nil && !l.lastReturned.returned {
		l.lastReturned = nil
	}
	class := uint8(bits.Len32(uint32(l.inMemory())))
	if class == l.sizeClass {
		return
	}
	if l.sizeClass > 0 {
		l.route.lines.bySize[l.sizeClass].remove(l)
	}
	l.sizeClass = class
	if class > 0 {
		l.route.lines.bySize[class].add(l)
	}
}

// wakesAt returns when a line that waits for something of its own will be considered again. It is
// zero for a line that only waits for its turn.
func (l *line) wakesAt() Instant {
	r := l.route
	switch g := l.waitsAt; {
	case l.queue == &r.s.sleepers:
		return l.queue.timeOf(l.at)
	case g != nil && g != &r.gate && g.at != 0:
		return r.s.alarms.timeOf(g.at)
	case g == nil && (l.hold == holdPaused || l.hold == holdEntry || l.hold == holdReceiver && l.receiver.Troubled()):
		return Never
	}
	return 0
}
