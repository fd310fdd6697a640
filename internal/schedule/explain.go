package schedule

import (
	"fmt"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/receiver"
)

// explainer says in words what holds back a route or its lines, at one moment.
type explainer struct {
	route *Route
	now   Instant
}

var receiverCauses = [...]Cause{receiver.Sound: Saturated, receiver.Throttling: Throttling, receiver.Down: Down}

// wholeRoute says what holds back the route as a whole.
func (x explainer) wholeRoute() (Cause, string) {
	r := x.route
	switch state, why := r.receiver.State(x.now); {
	case r.policy.Paused:
		return Paused, "an operator paused it"
	case len(r.deadLetterBlocked) > 0:
		return Blocked, "a dead letter could not be stored"
	case state != receiver.Sound && (r.backlog > r.waits.scheduled.messages || r.receiver.PausedUntil() > x.now):
		return receiverCauses[state], why
	case r.gate.waiting.len() > 0:
		return x.hold(r.gate.waiting.first().value, r.hold, r.awaitedBudget, r.holdUntil)
	case r.backlog > r.waits.scheduled.messages:
		return Flowing, ""
	case r.backlog > 0:
		return Scheduled, "the next message is due in " + receiver.Brief(time.Duration(max(r.waits.due.next()-x.now, 0)))
	}
	return Idle, ""
}

// awaitsTurn reports whether only what holds back the whole route holds back the line.
func (l *line) awaitsTurn() bool {
	return l.waitsAt == &l.route.gate || l.queue == &l.route.s.ready
}

// line says what holds back the line.
func (x explainer) line(l *line) (Cause, string) {
	switch {
	case l.awaitsTurn():
		return x.wholeRoute()
	case l.since() == Never && l.waits.first.group != nil && l.waits.first.group.first != 0:
		return Scheduled, "messages wait for their collapse keys to be quiet"
	case l.since() == Never && l.state == LineSound:
		return Retrying, "failed messages wait for their next attempt"
	case l.since() == Never && l.state != LinePaused && l.state != LineBlocked:
		return x.hold(l, holdReceiver, nil, Never)
	}
	return x.hold(l, l.hold, l.awaitedBudget, l.wakesAt())
}

func (x explainer) hold(l *line, why hold, b *budget.Budget, until Instant) (Cause, string) {
	left := time.Duration(max(until-x.now, 0))
	switch why {
	case holdLimit:
		if left < time.Second {
			return Pacing, b.Rule().String()
		}
		return Pacing, fmt.Sprintf("%s has no room for %s", b.Rule(), receiver.Brief(left))
	case holdReceiver:
		if text := x.route.receiver.Explain(&l.receiver, x.now); text != "" {
			return receiverCauses[l.receiver.State(x.now)], text
		}
	case holdOrder:
		return Saturated, "it is ordered, so one call is in flight, at " + receiver.Brief(x.route.receiver.Latency()) + " each"
	case holdHours:
		return Scheduled, "its hours open in " + receiver.Brief(left)
	case holdRetry:
		if first := l.front.first; first != nil && first.retryAt() <= x.now {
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
		return KeysHeld, x.route.entries.explain(l)
	case holdConnecting:
		return Saturated, "a connection is being made"
	}
	return Flowing, ""
}

// troubledLine is like line, but also gives the failure or the silence behind a line's trouble.
func (x explainer) troubledLine(l *line, trouble string) (Cause, string) {
	cause, why := Idle, ""
	if l.waiting() > 0 {
		cause, why = x.line(l)
	}
	failures, failure := l.receiver.Failures()
	switch {
	case trouble == troubleHanging:
		return Saturated, "no call has been answered for " + receiver.Brief(l.receiver.Silence(x.now))
	case failures == 0 || strings.Contains(why, failure):
		return cause, why
	case why == "":
		return cause, "the last call failed: " + failure
	}
	return cause, why + "; the last call failed: " + failure
}
