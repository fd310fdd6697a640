package receiver

import (
	"math"
	"math/bits"
	"time"

	"github.com/shaper/shaper/message"
)

const (
	// suspectLines lines that get into trouble with no success between make the route cautious.
	suspectLines = 3
	// A false alarm doubles the lines that the next one needs, up to four times, so that a thousand
	// broken tenants do not stop the route three at a time. The count lapses after falseAlarmMemory.
	mostFalseAlarms  = 4
	falseAlarmMemory = 10 * time.Second

	// firstTrialDelay gives the waiting lines time to be ranked before the first trial picks one.
	firstTrialDelay = 2 * time.Millisecond
	trialGap        = 500 * time.Millisecond
	// After patientTrials trials in a row have been told to wait, each further one doubles trialGap.
	patientTrials = 10
)

// caution keeps an API that may be down as a whole, or limiting the whole account, from being called
// through each of its many keys. Troubled lines take turns to send one probe at a time. Apart from
// that, a line with no trouble of its own is given a trial every half second. One success ends it.
type caution struct {
	// These count, since the last success, the lines that have got into trouble and the different
	// messages that have failed. The first of that trouble came at since, when the route's serial
	// was sinceCall.
	lines, failures int
	since           Instant
	sinceCall       int64

	active bool
	// confirmed is set once a trial or a probe has not succeeded.
	confirmed bool
	// throttled says that the last trouble was a refusal, and detail what the receiver answered.
	throttled bool
	detail    string
	// newestLine is the number of the newest line when the caution began.
	newestLine uint32

	probing bool
	probes  int
	probeAt Instant

	trialAt       Instant
	refusedTrials int

	falseAlarms  uint8
	falseAlarmAt Instant
	// outage is the last stretch in which the API was taken to be down as a whole.
	outage span
}

func (c *caution) hold(l *Line, now Instant) Hold {
	switch {
	case !l.Troubled() && c.trialAt > now:
		return Hold{Caution, Trials, c.trialAt}
	case l.Troubled() && c.probing:
		return Hold{Caution, Probes, Never}
	case l.Troubled() && c.probeAt > now:
		return Hold{Caution, Probes, c.probeAt}
	}
	return Hold{}
}

// start makes call a probe or a trial. A trial that hangs does not delay the next.
func (c *caution) start(call *Call) {
	if call.troubled {
		c.probing, call.probesCaution = true, true
		return
	}
	call.trial = true
	c.trialAt = call.Started + Instant(doubled(trialGap, c.refusedTrials-patientTrials+1, longestProbeGap))
}

// unsent gives back the turn of a trial that the receiver never saw.
func (c *caution) unsent(call Call) {
	if call.trial {
		c.trialAt = min(c.trialAt, call.Started)
	}
}

// suspect reports whether enough messages have failed for an outage of the whole API to be possible.
func (c *caution) suspect() bool { return c.active && c.failures >= suspectMessages }

// cautionEvidence decides whether a line's trouble counts toward a caution.
type cautionEvidence struct {
	// firstCall is the route's serial when the line's trouble began, or zero if it began with a message
	// that had been in trouble before.
	firstCall int64
	// countedCall is the route's serial when the line last counted toward a caution.
	countedCall int64
}

// countsTowardCaution reports whether the trouble that l has just had may be the whole API's. A line
// counts once in each run of trouble on the route. It stops counting when a call that started after its
// trouble began has succeeded on another line, which shows that the fault is the line's own.
func (r *Route) countsTowardCaution(l *Line, newMessage bool) bool {
	e, c := &l.trouble.evidence, &r.caution
	if !l.Troubled() {
		*e = cautionEvidence{}
		if newMessage {
			e.firstCall = r.serial
		}
	}
	ownFault := e.firstCall == 0 || r.lastOKCall > e.firstCall
	counted := c.lines > 0 && e.countedCall >= c.sinceCall
	if ownFault || counted {
		return false
	}
	e.countedCall = r.serial
	return true
}

// updateCaution takes an answer that is not a success, and starts or prolongs a caution. newLine says
// that the line counts toward one, and newMessage that this is the message's first trouble.
func (r *Route) updateCaution(call Call, a *message.Answer, newLine, newMessage bool, now Instant) {
	c := &r.caution
	if c.lines == 0 && c.failures == 0 {
		c.since, c.sinceCall = now, r.serial
	}
	if newLine {
		c.lines++
	}
	c.throttled, c.detail = a.Outcome == message.Throttled, a.Detail
	if newMessage && !c.throttled {
		c.failures++
	}
	if now > c.falseAlarmAt+Instant(falseAlarmMemory) {
		c.falseAlarms = 0
	}
	switch {
	case !c.active && c.lines >= suspectLines<<c.falseAlarms:
		c.active, c.confirmed, c.newestLine = true, false, r.lines
		c.probes, c.refusedTrials = 0, 0
		c.trialAt = now + Instant(firstTrialDelay)
		c.probeAt = now + r.backoff(1, longestProbeGap)/8
	case !c.active:
	case call.probesCaution:
		c.confirmed = true
		c.probes++
		c.probeAt = now + r.backoff(c.probes, longestProbeGap)
	case call.trial && c.throttled:
		c.confirmed = true
		c.refusedTrials++
	case call.trial:
		c.confirmed, c.refusedTrials = true, 0
	}
	if c.confirmed && c.suspect() {
		c.outage = span{c.since, Never}
	}
}

func (c *caution) succeeded(call Call, now Instant) {
	if c.active && c.confirmed {
		c.falseAlarms = 0
	} else if c.active && call.serial > c.sinceCall {
		c.falseAlarms, c.falseAlarmAt = min(c.falseAlarms+1, mostFalseAlarms), now
	}
	c.end(now)
}

func (c *caution) end(now Instant) {
	c.lines, c.failures, c.active = 0, 0, false
	c.outage.to = min(c.outage.to, now)
}

// Cautious reports whether the route sends only probes and trials.
func (r *Route) Cautious() bool { return r.caution.active }

// TrialRank ranks a line for a trial or a probe. The line with the least major, and then the least
// minor, is the likeliest to succeed.
func (r *Route) TrialRank(l *Line) (major, minor int64) {
	// A line that has never succeeded needs far fewer failures to look broken for good.
	const neverSound = 16
	age := int32(r.caution.newestLine - l.number)
	switch {
	case l.lastOKCall > 0:
		return int64(l.troubles), math.MinInt32 - l.lastOKCall
	case age < 0:
		// The line appeared after the caution began. The newest line is the least likely to share the fault.
		return int64(l.troubles) * neverSound, int64(age)
	}
	// Broken lines often arrive together. Reversing the bits starts with the newest line, and then
	// samples the others far apart.
	return int64(l.troubles) * neverSound, int64(bits.Reverse32(uint32(age)))
}
