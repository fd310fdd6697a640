package schedule

import (
	"fmt"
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
	KeysHeld  // single lines are paused, throttled or down, and nothing holds back the others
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
	Oldest  time.Duration
	Busiest []LineReport
	// Budgets is the number of keys that each limit remembers.
	Budgets []int
	// Drain is the least time in which the limits could let the busiest lines out.
	Drain time.Duration
}

// LineReport is one of the busiest lines.
type LineReport struct {
	Key     string
	Waiting int64
	HeldBy  string
}

// Report describes the route. It takes a bounded time.
func (r *Route) Report(now Instant) Report {
	if r.lines.Len() <= surveyLines {
		r.survey.next = 0
		r.survey.advance(r)
	}
	scheduled := r.waits.scheduled.messages
	rep := Report{Backlog: r.backlog - scheduled, Scheduled: scheduled, Parked: r.parked.count, InFlight: r.receiver.Calls()}
	if r.lines.only == nil || rep.Backlog > 0 {
		rep.Lines, rep.LinesIn = r.lines.Len(), r.lines.inState
		rep.LinesIn[LineSound] += rep.Lines
	}
	if oldest := r.survey.complete.oldest; oldest != 0 && oldest < now && rep.Backlog > 0 {
		rep.Oldest = time.Duration(now - oldest)
	}
	for _, l := range r.limits {
		rep.Budgets = append(rep.Budgets, l.Len())
	}
	for _, l := range r.survey.complete.busiest {
		if l.waiting() > 0 {
			rep.addLine(l, now)
		}
	}
	if held := r.lines.inState[LinePaused] + r.lines.inState[LineThrottled] + r.lines.inState[LineDown]; held > 0 && rep.Cause < KeysHeld {
		rep.Cause, rep.HeldBy = KeysHeld, fmt.Sprintf("keys that are paused, throttled or down: %d", held)
	}
	if held := r.lines.inState[LineNoEntry]; held > 0 && rep.Cause < KeysHeld {
		rep.Cause, rep.HeldBy = KeysHeld, fmt.Sprintf("keys whose lookup entry is missing or unusable: %d", held)
	}
	if r.gate.waiting.len() > 0 && r.holdUntil != Never {
		rep.Drain = max(rep.Drain, time.Duration(r.holdUntil-now))
	}
	if cause, why := r.explain(now); cause > Flowing && cause >= rep.Cause || cause > rep.Cause {
		rep.Cause, rep.HeldBy = cause, why
	}
	return rep
}

// addLine adds one of the busiest lines, whose hold is the route's if nothing worse is found.
func (rep *Report) addLine(l *line, now Instant) {
	keyed := l != l.route.lines.only
	cause, why := l.explain(now)
	if keyed {
		rep.Busiest = append(rep.Busiest, LineReport{l.key, l.waiting(), why})
	}
	if keyed && !l.awaitsTurn() && why != "" {
		why = fmt.Sprintf("key %q: %s", l.key, why)
		if cause >= Throttling && cause != Blocked {
			cause = KeysHeld
		}
	}
	if cause > rep.Cause {
		rep.Cause, rep.HeldBy = cause, why
	}
	rep.Drain = max(rep.Drain, l.drainTime())
}

// drainTime estimates how long the line's own budgets need for its messages.
func (l *line) drainTime() (longest time.Duration) {
	r := l.route
	for i, limit := range r.limits {
		d := r.demands[i]
		if !d.perLine {
			continue
		}
		rule, cost := limit.Rule(l.key), float64(max(d.cost.Constant(), 1))
		if d.perCall {
			cost /= float64(r.policy.BatchSize)
		}
		// A window that has room lets its count out at once.
		if total := float64(l.waiting()) * cost; l.blocker != nil && l.blocker.Rule() == rule || total > float64(rule.MaxCost()) {
			longest = max(longest, time.Duration(min(total/rule.Config().Rate.PerSecond(), 1e9)*float64(time.Second)))
		}
	}
	return longest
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
