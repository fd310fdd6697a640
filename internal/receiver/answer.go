package receiver

import (
	"time"

	"github.com/shaper/shaper/message"
)

// Call is a call in flight, or a connection that is being made for one.
type Call struct {
	Started Instant

	serial int64
	pick   Pick
	// troubled is set if the line was troubled when the call started.
	troubled bool
	// These say whether the call is a test, a probe or a trial, and of what.
	testsLine, probesLine, probesRoute, probesCaution, trial bool
	// These say which windows the call found nearly full.
	fillsLine, fillsRoute bool
}

// Probes reports whether the call was testing whether its line is in an outage.
func (c Call) Probes() bool { return c.testsLine || c.probesLine }

// Start takes a call of l that Check has just allowed.
func (r *Route) Start(l *Line, now Instant) Call {
	r.throttle.pace.charge(now)
	if l.trouble != nil {
		l.trouble.throttle.pace.charge(now)
	}
	c := r.Connect(l, now)
	if c.probesRoute && r.policy.Keyed {
		// The call has a connection, so if it hangs, that may be the fault of its own line.
		r.outage.overtakeAt = now + Instant(trialGap)
	}
	return c
}

// Connect is Start for a call that has to wait for a connection. Pass it to Connected. The call
// itself then needs Check and Start again.
func (r *Route) Connect(l *Line, now Instant) Call {
	r.serial++
	c := Call{Started: now, serial: r.serial, pick: r.Pick(l), troubled: l.Troubled(), probesRoute: r.outage.startProbe()}
	if t := l.trouble; t != nil {
		c.probesLine = t.outage.startProbe()
		c.testsLine = !c.probesLine && t.failures.startTest()
	}
	if r.caution.active {
		r.caution.start(&c)
	}
	r.slots.take(l, &c)
	return c
}

// Connected ends a Connect. The answer is nil, or what kept it from connecting.
func (r *Route) Connected(l *Line, c Call, a *message.Answer, now Instant) {
	if a == nil || a.Outcome == message.Unsent {
		a = &message.Answer{Outcome: message.Unsent}
	} else {
		a = &message.Answer{Outcome: message.Outage, WholeRoute: a.WholeRoute, Detail: a.Detail}
	}
	r.Answered(l, c, a, &History{}, false, now)
}

// History is what has happened to one message. The zero History is that of an untried message.
type History struct {
	// Attempts counts the calls that have used an attempt.
	Attempts int32
	// Troubles counts the calls that did not succeed, whether or not they used an attempt.
	Troubles int32

	// refundable counts the attempts that were used since a call of the line last succeeded. They are
	// given back if the last failure, at failedAt, turns out to be part of an outage.
	refundable int32
	failedAt   Instant
	// troubleSerial is the route's serial when the message last had trouble.
	troubleSerial int64

	refusals int32
	// singledOut is set once the message has been refused both before and after another call passed.
	singledOut bool
}

// Restored returns the History of a message that had used attempts before a restart.
func Restored(attempts int) History {
	h := History{Attempts: int32(attempts), Troubles: int32(attempts)}
	if attempts > 0 {
		h.failedAt = 1 // It has failed before, at a time that no outage covers.
	}
	return h
}

// Verdict is what follows from an answer.
type Verdict struct {
	// Exhausted says that the message has used its last attempt.
	Exhausted bool
	// RetryAt is the earliest time for the message's next call. Zero means at once.
	RetryAt Instant
	// PausedUntil is the end of a pause that is long enough to be kept across a restart, or zero. The
	// pause is the line's, unless RoutePaused is set.
	PausedUntil Instant
	RoutePaused bool
}

// Answered takes the answer to a call of l, and brings the History of its message up to date. m may
// be nil if the outcome settles the message. alone says that no other message of the line could be
// tried in its place.
func (r *Route) Answered(l *Line, c Call, a *message.Answer, m *History, alone bool, now Instant) (v Verdict) {
	r.slots.free(l, c)
	r.endProbes(l, c)
	if a.Outcome == message.Unsent || a.Outcome == message.Unusable {
		r.caution.unsent(c)
		return v
	}
	l.heardAt = now
	if c.probesRoute && (a.Outcome != message.Outage || !a.WholeRoute) {
		// The host can be reached again, so any fault that is left is the line's own.
		r.outage.end(now)
	}
	r.updateQuota(l, c, a, &v, now)
	switch a.Outcome {
	case message.Throttled:
		r.throttled(l, c, a, m, alone, &v, now)
	case message.Failed:
		r.failed(l, c, a, m, &v, now)
	case message.Outage:
		r.unreachable(l, c, a, m, now)
	default:
		// A receiver that rejects one message is up, and has room.
		r.succeeded(l, c, now)
		return v
	}
	m.Troubles++
	m.troubleSerial = r.serial
	return v
}

// FailedInPart is Answered for a batch of which some members failed and others were delivered. That is
// a success for the receiver, and uses an attempt of the members that failed.
func (r *Route) FailedInPart(l *Line, c Call, a *message.Answer, m *History, now Instant) Verdict {
	v := r.Answered(l, c, &message.Answer{Outcome: message.Delivered, Quota: a.Quota}, nil, false, now)
	m.Troubles++
	m.failedAt, m.troubleSerial, m.refundable = now, r.serial, 0
	r.useAttempt(m, a.Wait, &v, now)
	return v
}

// endProbes lets the next probe or test start, if c was one.
func (r *Route) endProbes(l *Line, c Call) {
	if c.probesRoute {
		r.outage.probing = false
	}
	if c.probesCaution {
		r.caution.probing = false
	}
	if c.probesLine {
		l.trouble.outage.probing = false
	}
	if c.testsLine {
		l.trouble.failures.testing = false
	}
}

func (r *Route) succeeded(l *Line, c Call, now Instant) {
	r.lastOKCall = max(r.lastOKCall, c.serial)
	l.lastOKCall = max(l.lastOKCall, c.serial)
	l.troubles = 0
	r.slots.succeeded(l, c, now)
	r.outage.succeeded(c, now)
	r.caution.succeeded(c, now)
	r.throttle.succeeded(&r.accepted, c, now)
	if t := l.trouble; t != nil {
		t.outage.succeeded(c, now)
		t.failures.succeeded(c)
		t.throttle.succeeded(&l.accepted, c, now)
	}
	r.accepted.add(now)
	l.accepted.add(now)
}

// countTrouble counts an answer that is not a success against l. newMessage says that its message had not
// been in trouble before, so that the answer is evidence about the receiver.
func (r *Route) countTrouble(l *Line, c Call, a *message.Answer, newMessage bool, now Instant) *trouble {
	t := l.ensureTrouble()
	if r.policy.Keyed && !r.policy.SeparateReceivers {
		r.updateCaution(c, a, r.countsTowardCaution(l, newMessage), newMessage, now)
	}
	l.troubles++
	return t
}

// useAttempt counts a call against its message, whose next call waits for at least wait.
func (r *Route) useAttempt(m *History, wait time.Duration, v *Verdict, now Instant) {
	m.Attempts++
	v.Exhausted = int(m.Attempts) >= r.policy.Attempts
	v.RetryAt = now + max(r.backoff(int(m.Attempts), r.policy.MaxBackoff), Instant(wait))
}
