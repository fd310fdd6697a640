package schedule

import (
	"fmt"
	"slices"
	"time"
)

// Cause is the kind of thing that holds a route back.
type Cause uint8

// The causes, from the least alarming. The last four are true of the route as a whole.
const (
	Idle Cause = iota
	Flowing
	Scheduled // messages wait only for their time, or for the route's hours
	KeysHeld  // single lines are in trouble, and nothing holds back the others
	Pacing
	Saturated
	Retrying
	Throttling
	Down
	Paused
	Blocked
)

// Report is a route as an operator sees it.
type Report struct {
	Cause  Cause
	HeldBy string

	// Backlog leaves out the Scheduled messages, which are not yet due.
	Backlog, Scheduled, Parked int64
	InFlight, Lines            int
	// LinesIn counts the lines in each state.
	LinesIn [lineStates]int
	// Held counts the messages that wait in lines with lasting trouble of their own, or for their hours.
	Held int64
	// Oldest is the longest wait. OldestUnheld leaves out the time for which a line was held.
	Oldest, OldestUnheld time.Duration
	// Listed has a few of the lines that are in trouble, of which there are Troubled, and then a few of the
	// longest other lines.
	Listed   []LineReport
	Troubled int
	// Budgets is the number of keys that each limit remembers.
	Budgets []int
	// Overdue is how long a call may go unanswered before it counts as hung.
	Overdue time.Duration

	// Drain is how long the Backlog and the unread messages will take, if DrainKnown is set.
	Drain      time.Duration
	DrainKnown bool
}

// LineReport is a line as an operator sees it.
type LineReport struct {
	Key     string
	Waiting int64
	HeldBy  string
	// Trouble is one word for what is wrong with the line itself, or empty.
	Trouble string
}

// Report describes the route. It takes a bounded time, so what it says of a route with very many lines is
// as old as the last whole survey.
func (r *Route) Report(now Instant) Report {
	if r.lines.Len() <= surveyLines {
		r.survey.next = 0
		r.survey.step(r, now)
	}
	found, scheduled := &r.survey.complete, r.waits.scheduled.messages
	rep := Report{
		Backlog: r.backlog - scheduled, Scheduled: scheduled, Parked: r.parked.count, InFlight: r.receiver.Calls(),
		Troubled: found.troubledCount, Overdue: r.overdue(),
	}
	if r.lines.only == nil || rep.Backlog > 0 {
		rep.Lines, rep.LinesIn = r.lines.Len(), r.lines.inState
		rep.LinesIn[LineSound] += rep.Lines
	}
	if rep.Backlog > 0 && found.at != 0 {
		rep.Oldest, rep.OldestUnheld = time.Duration(max(now-found.oldest, 0)), time.Duration(max(now-found.oldestUnheld, 0))
		rep.Held = min(found.held, rep.Backlog)
	}
	if r.hours.openedAt > now {
		rep.Held = rep.Backlog + r.forecaster.flow.Unread
	}
	for _, l := range r.limits {
		rep.Budgets = append(rep.Budgets, l.Len())
	}
	for _, l := range slices.Concat(found.troubled, found.busiest) {
		rep.addLine(l, len(found.busiest) > 0, now)
	}
	if rep.Troubled > 0 && rep.Backlog > 0 && rep.Cause < KeysHeld {
		rep.Cause, rep.HeldBy = KeysHeld, fmt.Sprintf("keys in trouble: %d", rep.Troubled)
	}
	if cause, why := (explainer{r, now}).wholeRoute(); cause > Flowing && cause >= rep.Cause || cause > rep.Cause {
		rep.Cause, rep.HeldBy = cause, why
	}
	if end := r.forecaster.drainedAt(rep.Cause, now); end != Never {
		rep.Drain, rep.DrainKnown = time.Duration(max(end-now, 0)), true
	}
	return rep
}

// addLine lists a line. What holds the line is taken to hold the route, if nothing worse is found, but one
// line's trouble is not the route's while others flow.
func (rep *Report) addLine(l *line, othersFlow bool, now Instant) {
	keyed, trouble := l != l.route.lines.only, l.trouble(now)
	if l.waiting() == 0 && trouble == "" {
		return
	}
	cause, why := explainer{l.route, now}.troubledLine(l, trouble)
	if keyed {
		rep.Listed = append(rep.Listed, LineReport{l.wholeKey(), l.waiting(), why, trouble})
	}
	if keyed && why != "" && (trouble != "" || !l.awaitsTurn()) {
		why = fmt.Sprintf("key %q: %s", l.key, why)
		if (cause >= Throttling || trouble != "" && othersFlow) && cause > KeysHeld && cause != Blocked {
			cause = KeysHeld
		}
	}
	if cause > rep.Cause {
		rep.Cause, rep.HeldBy = cause, why
	}
}

// wholeKey returns the line's key as its messages have it. A very long key, or one whose messages are all
// parked, stays shortened.
func (l *line) wholeKey() string {
	if it := l.front.first; it != nil && len(it.Key) <= 512 {
		return it.Key
	}
	return l.key
}
