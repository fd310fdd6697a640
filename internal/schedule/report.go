package schedule

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/receiver"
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
	if r.openedAt > now {
		rep.Held = rep.Backlog + r.survey.flow.Unread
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
	if cause, why := r.explain(now); cause > Flowing && cause >= rep.Cause || cause > rep.Cause {
		rep.Cause, rep.HeldBy = cause, why
	}
	if end := r.drainedAt(rep.Cause, now); end != Never {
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
	cause, why := l.explainWithTrouble(trouble, now)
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

// explainWithTrouble is explain, but also gives the failure or the silence behind a line's trouble.
func (l *line) explainWithTrouble(trouble string, now Instant) (Cause, string) {
	cause, why := Idle, ""
	if l.waiting() > 0 {
		cause, why = l.explain(now)
	}
	failures, failure := l.receiver.Failures()
	switch {
	case trouble == troubleHanging:
		return Saturated, "no call has been answered for " + receiver.Brief(l.receiver.Silence(now))
	case failures == 0 || strings.Contains(why, failure):
		return cause, why
	case why == "":
		return cause, "the last call failed: " + failure
	}
	return cause, why + "; the last call failed: " + failure
}

var receiverCauses = [...]Cause{receiver.Sound: Saturated, receiver.Throttling: Throttling, receiver.Down: Down}

// explain says what holds back the route as a whole.
func (r *Route) explain(now Instant) (Cause, string) {
	switch state, why := r.receiver.State(now); {
	case r.policy.Paused:
		return Paused, "an operator paused it"
	case len(r.blocked) > 0:
		return Blocked, "a dead letter could not be stored"
	case state != receiver.Sound && (r.backlog > r.waits.scheduled.messages || r.receiver.PausedUntil() > now):
		return receiverCauses[state], why
	case r.gate.waiting.len() > 0:
		return r.gate.waiting.first().value.explainHold(r.hold, r.blocker, r.holdUntil, now)
	case r.backlog > r.waits.scheduled.messages:
		return Flowing, ""
	case r.backlog > 0:
		return Scheduled, "the next message is due in " + receiver.Brief(time.Duration(max(r.waits.due.next()-now, 0)))
	}
	return Idle, ""
}

// awaitsTurn reports whether only what holds back the whole route holds back the line.
func (l *line) awaitsTurn() bool {
	return l.waitsAt == &l.route.gate || l.queue == &l.route.s.ready
}

// explain says what holds back the line.
func (l *line) explain(now Instant) (Cause, string) {
	switch {
	case l.awaitsTurn():
		return l.route.explain(now)
	case l.since() == Never && l.waits.first.group != nil && l.waits.first.group.first != 0:
		return Scheduled, "messages wait for their collapse keys to be quiet"
	case l.since() == Never && l.state == LineSound:
		return Retrying, "failed messages wait for their next attempt"
	case l.since() == Never && l.state != LinePaused && l.state != LineBlocked:
		return l.explainHold(holdReceiver, nil, Never, now)
	}
	return l.explainHold(l.hold, l.blocker, l.wakesAt(), now)
}

func (l *line) explainHold(why hold, b *budget.Budget, until, now Instant) (Cause, string) {
	left := time.Duration(max(until-now, 0))
	switch why {
	case holdLimit:
		if left < time.Second {
			return Pacing, b.Rule().String()
		}
		return Pacing, fmt.Sprintf("%s has no room for %s", b.Rule(), receiver.Brief(left))
	case holdReceiver:
		if text := l.route.receiver.Explain(&l.receiver, now); text != "" {
			return receiverCauses[l.receiver.State(now)], text
		}
	case holdOrder:
		return Saturated, "it is ordered, so one call is in flight, at " + receiver.Brief(l.route.receiver.Latency()) + " each"
	case holdHours:
		return Scheduled, "its hours open in " + receiver.Brief(left)
	case holdRetry:
		if first := l.front.first; first != nil && first.retryAt() <= now {
			return Scheduled, "it is ordered, and its first message waits for its collapse key to be quiet"
		}
		return Retrying, "it is ordered, and its first message is tried again in " + receiver.Brief(left)
	case holdBatch:
		return Flowing, "a batch is filling"
	case holdPaused:
		return Paused, "an operator paused it"
	case holdDeadLetter:
		return Blocked, "a dead letter could not be stored"
	case holdSaving:
		return Flowing, "budgets are being written to NATS"
	case holdLoading:
		return Flowing, "parked messages are being read back"
	case holdEntry:
		return KeysHeld, l.explainEntry()
	case holdConnecting:
		return Saturated, "a connection is being made"
	}
	return Flowing, ""
}
