package schedule

import (
	"slices"
	"time"

	"github.com/shaper/shaper/message"
)

const (
	// outageMessages different messages that fail in a row are an outage: of their line, or of the
	// route if they span outageLines.
	outageMessages = 5
	outageLines    = 3
	longestProbe   = 30 * time.Second
)

// health is how the receiver has been treating a line, or a whole route. Each part of it is one more
// limit.
type health struct {
	outage      bool
	probing     bool
	probes      int
	probeAt     Instant
	failures    []uint64 // different messages that have failed in a row
	failedLines []string // and, for a route, their lines
	lastFailure Instant
	// sound is the serial of calls when the receiver was last known to take this line's, or any.
	sound  int64
	detail string

	pausedUntil Instant
	strikes     int      // throttles since the last success
	struck      int64    // the serial of calls at the last strike; earlier ones are old news
	blind       bool     // the last strike came with no hint
	struckLines []string // for a route: different lines throttled since the last success
	shortest    Instant  // the soonest that one of those may go on
	suspect     suspect

	pace  pace
	quota quota

	jammed   bool
	jamUntil Instant
}

// hold returns what holds the line or route back, with the given number of calls in flight.
func (h *health) hold(now Instant, calls int) (Instant, hold) {
	switch {
	case h.pausedUntil > now:
		return h.pausedUntil, holdThrottled
	case h.outage && h.probing:
		return Never, holdOutage
	case h.outage && h.probeAt > now:
		return h.probeAt, holdOutage
	case h.pace.next > now:
		return h.pace.next, holdLearned
	case h.blind && h.pace.rate == 0 && calls > 0:
		return Never, holdThrottled
	case h.quota.known:
		return h.quota.hold(now, calls)
	}
	return 0, holdNone
}

func (h *health) failing() bool { return h != nil && h.lastFailure != 0 }

// freshAt returns when an empty line's health is no longer worth remembering.
func (h *health) freshAt() Instant {
	if h == nil {
		return 0
	}
	at := max(h.pausedUntil, h.quota.resetAt)
	if h.pace.rate > 0 {
		at = max(at, h.pace.next+Instant(10*time.Minute))
	}
	if h.lastFailure != 0 {
		at = max(at, h.lastFailure+Instant(time.Minute))
	}
	return at
}

// healthOf returns the narrowest health that covers a line.
func (r *Route) healthOf(l *line) *health {
	if l == r.only {
		return &r.health
	}
	if l.health == nil {
		l.health = &health{}
	}
	return l.health
}

// probe says which outages a call, or an attempt to connect, is the probe of.
type probe uint8

const (
	probesRoute probe = 1 << iota
	probesLine
)

func (r *Route) startProbe(l *line) (p probe) {
	if r.health.outage {
		r.health.probing, p = true, probesRoute
	}
	if l.health != nil && l.health.outage {
		l.health.probing, p = true, p|probesLine
	}
	return p
}

func (r *Route) endProbe(l *line, p probe) {
	if p&probesRoute != 0 {
		r.health.probing = false
	}
	if p&probesLine != 0 {
		l.health.probing = false
	}
}

// pickProbe moves to the front a message that has failed least, since the others may be poison.
func (r *Route) pickProbe(l *line) *Item {
	best := l.front.first
	if r.classifier.shape.Ordered {
		return best
	}
	for it, n := best, 0; it != nil && best.failures > 0 && n < stepLines; it, n = l.front.after(it), n+1 {
		if it.failures < best.failures && it.Fate == nil && r.judge(it, it.arrived) == nil {
			best = it
		}
	}
	l.front.remove(best)
	l.front.insert(best, l.front.first)
	return best
}

// countFailure reports whether this failure makes an outage.
func (r *Route) countFailure(l *line, it *Item, detail string, now Instant) bool {
	h := r.healthOf(l)
	if h.failures = addDistinct(h.failures, it.identity(), outageMessages); r.spreads(l, it, detail, now) {
		return true
	}
	if len(h.failures) == outageMessages {
		r.startOutage(h, detail, now)
	}
	return h.outage
}

// failing marks a line as failing, and returns its health.
func (r *Route) failing(l *line, now Instant) *health {
	h := r.healthOf(l)
	if h != &r.health && !h.failing() {
		h.sound = r.s.turn
	}
	h.lastFailure = now
	return h
}

// spreads counts a line's failure toward an outage of the route, and reports whether there is one. A
// line that was failing while another succeeded has a fault of its own.
func (r *Route) spreads(l *line, it *Item, detail string, now Instant) bool {
	whole := &r.health
	if l == r.only || whole.outage || l.health.sound < whole.sound {
		return whole.outage
	}
	whole.failures = addDistinct(whole.failures, it.identity(), outageMessages)
	whole.failedLines = addDistinct(whole.failedLines, l.key, outageLines)
	if len(whole.failures) == outageMessages && len(whole.failedLines) == outageLines {
		r.startOutage(whole, detail, now)
	}
	return whole.outage
}

// identity tells a message from the few others that it is compared with.
func (it *Item) identity() uint64 { return it.Sequence<<40 ^ uint64(it.Published.UnixNano()) }

func addDistinct[T comparable](s []T, v T, most int) []T {
	if len(s) == most || slices.Contains(s, v) {
		return s
	}
	return append(s, v)
}

func (r *Route) startOutage(h *health, detail string, now Instant) {
	if h.detail = detail; !h.outage {
		h.outage, h.probes = true, 0
		r.spaceProbe(h, now)
		if h == &r.health {
			r.s.openAll(&r.gate) // to be ranked as probes
		}
	}
}

func (r *Route) spaceProbe(h *health, now Instant) {
	h.probes++
	h.probeAt = now + r.backoff(h.probes, min(r.policy.MaxBackoff, longestProbe))
}

func (r *Route) probeFailed(l *line, p probe, detail string, now Instant) {
	if p&probesRoute != 0 {
		r.health.detail = detail
		r.spaceProbe(&r.health, now)
	}
	if p&probesLine != 0 {
		l.health.detail = detail
		r.spaceProbe(l.health, now)
	}
}

// down takes a call that found no connection.
func (r *Route) down(l *line, it *Item, p probe, a *message.Answer, now Instant) {
	h := &r.health
	if !a.WholeRoute {
		h = r.failing(l, now)
	}
	r.probeFailed(l, p, a.Detail, now)
	if !a.WholeRoute {
		r.spreads(l, it, a.Detail, now)
	}
	r.startOutage(h, a.Detail, now)
}

// accepted takes an answer which shows that the receiver is up and has room.
func (r *Route) accepted(l *line, c Call, now Instant) {
	wasDown := r.health.outage
	if r.health.accepted(c, now); wasDown {
		r.s.openAll(&r.gate) // to be ranked by their turns again
	}
	r.health.sound, l.passed = c.serial, true
	if l.health != nil {
		l.health.accepted(c, now)
	}
}

func (h *health) accepted(c Call, now Instant) {
	if h.lastFailure != 0 || h.outage || len(h.failures) > 0 {
		h.endOutage()
	}
	if c.serial > h.struck {
		h.strikes, h.blind, h.struckLines = 0, false, nil
		h.suspect.othersPass = true
		h.pace.climb(now)
	}
}

func (h *health) endOutage() {
	h.outage, h.failures, h.failedLines, h.lastFailure = false, nil, nil, 0
}

// SinkChanged ends every outage, and the backoff of failed messages in memory, since the new sink may
// be sound.
func (r *Route) SinkChanged() {
	r.health.endOutage()
	for t := range r.aside {
		if t.item != nil {
			t.item.retryAt = 0
			t.hasten()
		}
	}
	for _, l := range r.lines.All() {
		if l.front.first != nil {
			l.front.first.retryAt = 0
		}
		if l.health != nil {
			l.health.endOutage()
		}
	}
	r.wakeAll()
}
