package receiver

import (
	"time"

	"github.com/shaper/shaper/message"
)

const (
	// suspectMessages different messages that fail in a row may be an outage.
	suspectMessages = 5
	longestProbeGap = 30 * time.Second
)

// outage lets one call at a time probe a receiver that is down, at growing intervals.
type outage struct {
	active  bool
	probing bool
	probes  int
	probeAt Instant
	// overtakeAt is when the next probe may start although the last has not been answered.
	overtakeAt Instant
	detail     string
	// firstCall is the route's serial when the outage began.
	firstCall int64
	// span runs from the first failure of the last outage to its end.
	span span
}

// span is a stretch of time. The zero span is empty.
type span struct{ from, to Instant }

func (s span) covers(t Instant) bool { return s.from <= t && t < s.to }

func (o *outage) hold(now Instant) Hold {
	switch {
	case o.active && o.probing && o.overtakeAt > now:
		return Hold{Reason: Outage, Until: o.overtakeAt}
	case o.active && o.probeAt > now:
		return Hold{Reason: Outage, Until: o.probeAt}
	}
	return Hold{}
}

// startProbe reports whether the call that starts now is a probe.
func (o *outage) startProbe() bool {
	if o.active {
		o.probing, o.overtakeAt = true, Never
	}
	return o.active
}

// succeeded ends the outage, unless the call is from before it.
func (o *outage) succeeded(c Call, now Instant) {
	if c.serial > o.firstCall {
		o.end(now)
	}
}

func (o *outage) end(now Instant) {
	if o.active {
		o.active, o.span.to = false, now
	}
}

// extendOutage sets the time of the next probe. If no outage is active, it starts one whose first failure
// came at since. The failures of calls that were in flight when the outage began change nothing.
func (r *Route) extendOutage(o *outage, probe bool, detail string, since, now Instant) {
	if o.active && !probe {
		return
	}
	if !o.active {
		o.active, o.probes, o.span, o.firstCall = true, 0, span{since, Never}, r.serial
	}
	o.probes++
	o.probeAt, o.detail = now+r.backoff(o.probes, longestProbeGap), detail
}

// failureRun is a line's failures since its last success.
type failureRun struct {
	// messages counts the different messages that have failed, of which the first did so at since.
	messages int
	since    Instant
	// repeated is set once a message has failed twice with no success between.
	repeated bool
	// testing is set while a call is finding out whether the failures are an outage.
	testing bool
	// lastNewFailure is the route's serial when a message last failed for the first time.
	lastNewFailure int64
	// passedTests counts the tests that have passed since a message last succeeded in its turn. Each
	// doubles the failures that the next test waits for.
	passedTests uint8
}

// suspect reports whether enough messages have failed for an outage to be possible.
func (f *failureRun) suspect() bool { return f.messages >= suspectMessages<<f.passedTests }

// startTest reports whether the call that starts now is a test.
func (f *failureRun) startTest() bool {
	f.testing = f.suspect()
	return f.testing
}

func (f *failureRun) succeeded(c Call) {
	passedTests := uint8(0)
	if c.pick == NewestUntried {
		passedTests = min(f.passedTests+1, 20)
	}
	*f = failureRun{testing: f.testing, lastNewFailure: f.lastNewFailure, passedTests: passedTests}
}

// failed takes a call that may succeed if it is tried again.
func (r *Route) failed(l *Line, c Call, a *message.Answer, m *History, v *Verdict, now Instant) {
	newMessage := m.failedAt == 0
	r.slots.failed(l, c, now)
	t := r.countTrouble(l, c, a, newMessage, now)
	t.lastFailure = a.Detail
	run := &t.failures
	if run.messages == 0 {
		run.since = now
	}
	if newMessage {
		run.messages++
		run.lastNewFailure = r.serial
	} else if l.lastOKCall <= m.troubleSerial {
		run.repeated = true
	}
	// An ordered line has no other message to test with.
	if t.outage.active || run.suspect() && (c.testsLine || r.policy.Ordered) {
		r.extendOutage(&t.outage, c.probesLine, a.Detail, run.since, now)
	}
	r.chargeFailure(l, m, v, now)
}

// chargeFailure has a failure use one of its message's attempts, unless an outage is or may be to blame.
func (r *Route) chargeFailure(l *Line, m *History, v *Verdict, now Instant) {
	run := &l.trouble.failures
	if r.inOutage(l, m.failedAt) {
		m.Attempts -= m.refundable
		m.refundable = 0
	} else if l.lastOKCall > m.troubleSerial {
		m.refundable = 0
	}
	m.failedAt = now
	othersFailToo := m.refundable > 0 && run.lastNewFailure > m.troubleSerial
	switch {
	case r.inOutage(l, now):
		// The outage's probes set the time of the next call.
	case int(m.Attempts)+1 >= r.policy.Attempts && (othersFailToo || run.suspect() || r.caution.suspect()):
		// This may yet prove to be an outage. The last attempt is not used, since a dead letter is final.
		v.RetryAt = now + r.backoff(1, r.policy.MaxBackoff)
	default:
		m.refundable++
		r.useAttempt(m, 0, v, now)
	}
}

// inOutage reports whether a failure of l at the given time belongs to the last known outage of the
// line or of the route.
func (r *Route) inOutage(l *Line, at Instant) bool {
	return l.trouble.outage.span.covers(at) || r.outage.span.covers(at) || r.caution.outage.covers(at)
}

// unreachable takes a call that found no connection, or that a rule calls an outage.
func (r *Route) unreachable(l *Line, c Call, a *message.Answer, m *History, now Instant) {
	if a.WholeRoute {
		r.extendOutage(&r.outage, c.probesRoute, a.Detail, now, now)
		return
	}
	t := r.countTrouble(l, c, a, m.Troubles == 0, now)
	r.extendOutage(&t.outage, c.probesLine, a.Detail, now, now)
}
