package schedule

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
)

// Cause is the kind of thing that holds a route back.
type Cause uint8

// The causes, from the least alarming.
const (
	Idle Cause = iota
	Flowing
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

	Backlog, Parked int64
	InFlight, Lines int
	Oldest          time.Duration
	Busiest         []LineReport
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

// survey finds the oldest message and the busiest lines, a few lines at a time, so that a report
// does not disturb pacing however many there are.
type survey struct {
	hand         int
	found, going findings
}

type findings struct {
	oldest  Instant
	busiest []*line
}

const busiestLines = 5

// surveyLines bounds the work of one step of a survey.
const surveyLines = 2048

// Tidy does a bounded amount of housekeeping, and reports whether it should be called again soon.
func (r *Route) Tidy(now Instant) (more bool) {
	r.lately /= 2
	if r.health.pausedUntil <= now && r.health.quota.resetAt <= now {
		r.state.Values.Set(checkpoint.RoutePauseKey, "")
	}
	return !r.surveyStep()
}

func (r *Route) surveyStep() (complete bool) {
	s := &r.survey
	if s.hand == 0 {
		s.going = findings{oldest: Never}
	}
	for end := min(s.hand+surveyLines, r.lines.Len()); s.hand < end; s.hand++ {
		s.going.add(r.lines.All()[s.hand])
	}
	if s.hand < r.lines.Len() {
		if s.found.busiest == nil {
			s.found = findings{s.going.oldest, slices.Clone(s.going.busiest)}
		}
		return false
	}
	s.hand, s.found = 0, s.going
	return true
}

func (f *findings) add(l *line) {
	f.oldest = min(f.oldest, l.since())
	n := len(f.busiest)
	if l.waiting() == 0 || n == busiestLines && l.waiting() <= f.busiest[n-1].waiting() {
		return
	}
	f.busiest = append(f.busiest, l)
	slices.SortStableFunc(f.busiest, func(a, b *line) int { return cmp.Compare(b.waiting(), a.waiting()) })
	f.busiest = f.busiest[:min(n+1, busiestLines)]
}

// HasUnparked reports whether a message that is not parked waits or is in flight.
func (r *Route) HasUnparked() bool { return r.bytes > 0 }

// Retrying reports whether a message has stepped aside until its next attempt.
func (r *Route) Retrying() bool { return len(r.aside) > 0 }

// Busy reports whether a call, or an attempt to connect, has not been answered.
func (r *Route) Busy() bool { return r.calls+r.connects > 0 }

// Report describes the route. callTime is how long its calls have been taking.
func (r *Route) Report(now Instant, callTime time.Duration) Report {
	if r.lines.Len() <= surveyLines {
		r.survey.hand = 0
		r.surveyStep()
	}
	rep := Report{Backlog: r.backlog, Parked: r.lot.count, InFlight: r.calls, Lines: r.lines.Len()}
	oldest := r.survey.found.oldest
	if len(r.aside) <= surveyLines {
		for t := range r.aside {
			oldest = min(oldest, t.born)
		}
	}
	if oldest != 0 && oldest < now && r.backlog > 0 {
		rep.Oldest = time.Duration(now - oldest)
	}
	for _, l := range r.limits {
		rep.Budgets = append(rep.Budgets, l.Len())
	}
	for _, l := range r.survey.found.busiest {
		if l.waiting() == 0 {
			continue
		}
		cause, why := r.explainLine(l, now, callTime)
		if cause > rep.Cause {
			if rep.Cause, rep.HeldBy = cause, why; l != r.only && l.waitsAt != &r.gate && why != "" {
				rep.HeldBy = fmt.Sprintf("key %q: %s", l.key, why)
			}
		}
		if l != r.only {
			rep.Busiest = append(rep.Busiest, LineReport{l.key, l.waiting(), why})
		}
		rep.Drain = max(rep.Drain, r.drain(l))
	}
	if r.gate.waiting.len() > 0 && r.holdUntil != Never {
		rep.Drain = max(rep.Drain, time.Duration(r.holdUntil-now))
	}
	if r.only != nil && r.backlog == 0 {
		rep.Lines = 0
	}
	if cause, why := r.explainRoute(now, callTime); cause > Flowing && cause >= rep.Cause || cause > rep.Cause {
		rep.Cause, rep.HeldBy = cause, why
	}
	return rep
}

// drain estimates how long a line's own budgets need for it.
func (r *Route) drain(l *line) (longest time.Duration) {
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

func (r *Route) explainRoute(now Instant, callTime time.Duration) (Cause, string) {
	switch {
	case r.policy.Paused:
		return Paused, "an operator paused it"
	case r.jammed > 0:
		return Blocked, "a dead letter could not be stored"
	case r.health.outage && r.backlog > 0:
		return r.explain(holdOutage, &r.health, nil, r.health.probeAt-now, callTime, r.calls)
	case r.health.pausedUntil > now:
		return r.explain(holdThrottled, &r.health, nil, r.health.pausedUntil-now, callTime, r.calls)
	case r.gate.waiting.len() > 0:
		return r.explain(r.hold, &r.health, r.blocker, r.holdUntil-now, callTime, r.calls)
	case r.backlog > 0:
		return Flowing, ""
	}
	return Idle, ""
}

func (r *Route) explainLine(l *line, now Instant, callTime time.Duration) (Cause, string) {
	switch {
	case l.waitsAt == &r.gate || l.queue == &r.s.ready:
		return r.explainRoute(now, callTime)
	case l.since() == Never && l.aside > 0:
		return Retrying, "failed messages wait for their next attempt"
	}
	return r.explain(l.hold, l.health, l.blocker, r.wakesAt(l)-now, callTime, int(l.calls))
}

func (r *Route) explain(why hold, h *health, b *budget.Budget, wait Instant, callTime time.Duration, calls int) (Cause, string) {
	left := brief(time.Duration(max(wait, 0)))
	switch why {
	case holdLimit:
		if wait < Instant(time.Second) {
			return Pacing, b.Rule().String()
		}
		return Pacing, fmt.Sprintf("%s has no room for %s", b.Rule(), left)
	case holdSlots:
		return Saturated, fmt.Sprintf("all %d calls are in flight, at %s each", calls, brief(callTime))
	case holdOrder:
		return Saturated, "it is ordered, so one call is in flight, at " + brief(callTime) + " each"
	case holdRetry:
		return Retrying, "it is ordered, and its first message is tried again in " + left
	case holdBatch:
		return Flowing, "a batch is filling"
	case holdPaused:
		return Paused, "an operator paused it"
	case holdThrottled:
		if h.blind {
			return Throttling, "the API refused a call as too many, and gave no hint: " + h.detail
		}
		return Throttling, "the API asked for " + left + " more"
	case holdLearned:
		return Throttling, fmt.Sprintf("the API has been accepting only about %.3g calls a second", h.pace.rate)
	case holdQuota:
		return Throttling, "the quota that the API announced is used up"
	case holdOutage:
		return Down, fmt.Sprintf("the sink is failing (%s), so one call at a time probes it", h.detail)
	case holdJammed:
		return Blocked, "a dead letter could not be stored"
	case holdSaving:
		return Flowing, "budgets are being written to NATS"
	case holdLoading:
		return Flowing, "parked messages are being read back"
	case holdConnecting:
		return Saturated, "a connection is being made"
	}
	return Flowing, ""
}

// brief rounds a duration to what matters to a reader.
func brief(d time.Duration) string {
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
