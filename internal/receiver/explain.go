package receiver

import (
	"fmt"
	"time"
)

// State is how a receiver is treating a line, or a route as a whole.
type State uint8

// The states, from the least alarming.
const (
	Sound State = iota
	// Throttling is a pause, a learned rate or an announced quota that holds calls back.
	Throttling
	Down
)

// State returns the state that the line's own answers have put it in.
func (l *Line) State(now Instant) State {
	switch t := l.trouble; {
	case t == nil:
		return Sound
	case t.outage.active:
		return Down
	case t.throttle.hold(now, int(l.calls)).Reason != None:
		return Throttling
	}
	return Sound
}

// Failures returns how many of the line's calls have not succeeded since the last that did, and why the
// last one failed. It returns zero unless one of them failed, as against being throttled.
func (l *Line) Failures() (calls int, detail string) {
	if t := l.trouble; t != nil && t.failures.messages > 0 {
		return int(l.troubles), t.lastFailure
	}
	return 0, ""
}

// PausedUntil returns the end of the line's own last pause, or of the quota that it used up.
func (l *Line) PausedUntil() Instant {
	if l.trouble == nil {
		return 0
	}
	return l.trouble.throttle.pauseEnd()
}

// Silence returns how long the line has had calls in flight and no answer.
func (l *Line) Silence(now Instant) time.Duration {
	if l.calls == 0 {
		return 0
	}
	return time.Duration(now - l.heardAt)
}

// Overdue is how long a call may go unanswered before an operator is told that it hangs.
func (r *Route) Overdue() time.Duration { return max(2*time.Second, 4*r.Latency()) }

// State returns what is true of all of the route's lines, and says it in words.
func (r *Route) State(now Instant) (State, string) {
	c := &r.caution
	switch h := r.throttle.hold(now, r.slots.calls); {
	case r.outage.active:
		return Down, r.outage.explain()
	case h.Reason != None:
		return Throttling, r.throttle.explain(h, now)
	case c.active && c.confirmed && c.throttled:
		return Throttling, c.explain()
	case c.active && c.confirmed:
		return Down, c.explain()
	}
	return Sound, ""
}

// Explain says in words what holds back l. It is empty if nothing does.
func (r *Route) Explain(l *Line, now Instant) string {
	h := r.Check(l, now)
	t, o := &r.throttle, &r.outage
	if h.Scope == OneLine && l.trouble != nil {
		t, o = &l.trouble.throttle, &l.trouble.outage
	}
	switch h.Reason {
	case Slots:
		return r.slots.explain(l, h.Scope, now)
	case Throttled, Learned, Quota:
		return t.explain(h, now)
	case Testing:
		return "several messages have failed in a row, so the newest is being tried"
	case Outage:
		return o.explain()
	case Caution:
		return r.caution.explain()
	}
	return ""
}

func (s *slots) explain(l *Line, scope Scope, now Instant) string {
	calls := s.calls
	switch scope {
	case OneLine:
		calls = int(l.calls)
	case TroubledLines:
		return fmt.Sprintf("keys whose last call failed have %d calls in flight, which is their share", s.troubledCalls)
	default:
	}
	if silence := l.Silence(now); silence > max(time.Second, 2*time.Duration(s.latency)) {
		return fmt.Sprintf("%d calls are in flight, and none has been answered for %s", calls, Brief(silence))
	}
	if s.latency == 0 {
		return fmt.Sprintf("all %d calls are in flight, and none has succeeded yet", calls)
	}
	return fmt.Sprintf("all %d calls are in flight, at %s each", calls, Brief(time.Duration(s.latency)))
}

func (t *throttle) explain(h Hold, now Instant) string {
	switch {
	case h.Reason == Learned:
		return fmt.Sprintf("the API has been accepting only about %.3g calls a second", t.pace.rate(now))
	case h.Reason == Quota:
		return "the quota that the API announced is used up"
	case t.noHint:
		return "the API refused a call as too many, and gave no hint: " + t.detail
	}
	return "the API asked for " + Brief(time.Duration(h.Until-now)) + " more"
}

func (o *outage) explain() string {
	return fmt.Sprintf("the sink is failing (%s), so one call at a time probes it", o.detail)
}

func (c *caution) explain() string {
	what := "is failing"
	if c.throttled {
		what = "is refusing calls as too many"
	}
	return fmt.Sprintf("the sink %s for every key that was tried (%s), so few calls are made until one succeeds", what, c.detail)
}

// Brief rounds a duration to what matters to a reader.
func Brief(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%.3g ms", d.Seconds()*1000)
	case d < 100*time.Second:
		return fmt.Sprintf("%.0f s", d.Seconds())
	case d < 100*time.Minute:
		return fmt.Sprintf("%.0f min", d.Minutes())
	}
	return fmt.Sprintf("%.1f h", d.Hours())
}
