// Package schedule decides when each message leaves, and which never do. It has no clock, no I/O and
// no goroutine: time is an argument, and all that is to be done comes back in a [Work]. So the worker,
// the simulator and the tests run the very same decisions. Comments call any of these the engine.
//
// A route's messages wait in lines, one for each key. Of the lines whose first message may leave, the
// one with the highest priority goes, and of those the one that was served longest ago. Package budget
// says whether the limits allow a call, and package receiver whether the sink's answers do.
//
// A line is in one place at a time: the ready queue, asleep until a time, at a gate with other lines
// that wait for the same thing, or nowhere until an event wakes it. Waking a line is always safe,
// because the line is then considered from the start.
//
// Start at [Route.Admit], where a message comes in, and then read turn.go, which decides when it
// leaves, and answer.go, which takes the result.
package schedule

import (
	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/receiver"
)

// Instant is a time in Unix nanoseconds.
type Instant = algorithms.Instant

// Never is later than any other Instant.
const Never = receiver.Never

// Scheduler paces any number of routes. It is not safe for concurrent use.
type Scheduler struct {
	ready     queue[*line]     // by rank
	sleepers  queue[*line]     // by the time at which each wakes
	alarms    queue[*gate]     // by the time at which each opens
	expiries  queue[*line]     // by the time at which the line's first message expires
	waitLists queue[*waitList] // by the time at which each has something to do

	// dirty has the routes that something has happened to since the last Work, and sweeping those that
	// are partway through a visit to all of their lines.
	dirty, sweeping []*Route
	// spenders has the routes that spend from each journal's budgets.
	spenders map[*checkpoint.State][]*Route
	// parkingRoutes counts the attached routes that have a line with parked messages.
	parkingRoutes int

	turn int64
	work Work
}

// New returns a scheduler with no routes.
func New() *Scheduler {
	return &Scheduler{spenders: map[*checkpoint.State][]*Route{}}
}

// stepLines bounds a Step, so that the calls which it charges do start at about that time.
const stepLines = 512

// Step does what is due, and appends to work what the engine must do. It returns when it should next
// be called, unless something else happens first.
func (s *Scheduler) Step(now Instant, work *Work) Instant {
	s.advanceSweeps(now)
	for range stepLines {
		s.wakeDue(now)
		if s.ready.len() == 0 {
			break
		}
		l := s.ready.pop()
		l.queue = nil
		l.consider(now)
	}
	s.Collect(now, work)
	if s.ready.len() > 0 || len(s.sweeping) > 0 {
		return now
	}
	return min(s.sleepers.next(), s.alarms.next(), s.expiries.next(), s.waitLists.next())
}

// Collect is like Step, but starts no further call. It is for an engine that may not send just now.
func (s *Scheduler) Collect(now Instant, work *Work) {
	for _, r := range s.dirty {
		r.dirty = false
		if r.attached {
			r.requestStorage(now)
		}
	}
	clear(s.dirty)
	s.dirty = s.dirty[:0]
	work.take(&s.work)
}

// wakeDue wakes a bounded number of the lines whose time has come, earliest first.
func (s *Scheduler) wakeDue(now Instant) {
	if s.waitLists.due(now) {
		s.waitLists.pop().advance(now)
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

// wake has a line considered again, whatever it was waiting for.
func (s *Scheduler) wake(l *line) {
	r := l.route
	if !r.attached {
		return
	}
	switch g := l.waitsAt; {
	case g == nil || g == &r.saving:
	case g == &r.gate:
		l.leftRouteGate = true
	case g.scope != receiver.OneLine:
		l.leftScopeGate = g.scope
	default:
		l.leftBudgetGate = g
	}
	l.moveTo(&s.ready, l.rank())
}

// sleep has a line considered again at the given time. A line that sleeps until Never waits for an event.
func (s *Scheduler) sleep(l *line, until Instant) {
	if until != Never {
		l.moveTo(&s.sleepers, rank{int64(until), l.turn})
	}
}
