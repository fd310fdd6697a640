package receiver

import (
	"math"
	"time"
)

// A refusal with no hint is let pass for each successesPerRefusal calls that succeed, which is 2%. Up
// to savedRefusals of those can be saved up, so that stray ones which come together change nothing.
const (
	successesPerRefusal = 50
	savedRefusals       = 6
)

// tally counts the calls that a receiver has lately accepted.
type tally struct {
	since, last Instant
	count       int32
	// credit is the successes that no refusal has been set against. It may fall to one refusal's worth
	// below zero, so that a line's first refusal is let pass.
	credit int32
}

func (t *tally) add(now Instant) {
	const recent = Instant(2 * time.Second)
	switch {
	case t.count == 0 || now-t.last > max(recent, t.last-t.since):
		// A quiet spell says nothing about what the receiver would have taken.
		t.since, t.count = now, 0
	case now-t.since > recent && t.count >= 16:
		t.since, t.count = now-(now-t.since)/2, t.count/2
	}
	t.count++
	t.last = now
	t.credit = min(t.credit+1, (savedRefusals-1)*successesPerRefusal)
}

// toleratesRefusal counts a refusal, and reports whether refusals are still within 2% of the calls.
func (t *tally) toleratesRefusal() bool {
	if t.credit < 0 {
		return false
	}
	t.credit -= successesPerRefusal
	return true
}

// restart returns the calls accepted each second up to now, which is zero if there were none, and
// starts counting afresh.
func (t *tally) restart(now Instant) (perSecond float64) {
	if t.count > 0 && now > t.since {
		perSecond = float64(t.count) / time.Duration(now-t.since).Seconds()
	}
	t.count = 0
	return perSecond
}

// climbTime is how long a learned rate lasts with no further refusal.
const climbTime = 18 * time.Second

// pace is a rate that was learned from refusals. It starts at what the receiver had been accepting,
// and climbs: slowly at first, since the receiver's limit is probably close, and then ever faster,
// since the limit has evidently gone. The zero pace holds nothing back.
type pace struct {
	// start is the rate, in calls a second, at climbTime before endsAt.
	start  float64
	endsAt Instant
	// slope is the share by which the rate first grows each second.
	slope float64
	next  Instant
}

func (p *pace) lower(accepted float64, now Instant) {
	if accepted == 0 {
		return
	}
	// An estimate from unpaced calls is rough, and on the low side.
	slope := 0.05
	if now < p.endsAt {
		slope = 0.012
	}
	*p = pace{start: accepted, endsAt: now + Instant(climbTime), slope: slope, next: now}
	p.charge(now)
}

// rate returns the calls that are allowed each second. By endsAt it has grown 100,000-fold.
func (p *pace) rate(now Instant) float64 {
	seconds := (climbTime - time.Duration(p.endsAt-now)).Seconds()
	return p.start * math.Exp(p.slope*seconds+math.Pow(seconds/12, 6))
}

func (p *pace) charge(now Instant) {
	if now >= p.endsAt {
		return
	}
	// Like a leaky bucket, it makes up for a late wake-up by a little.
	const catchUp = Instant(2 * time.Millisecond)
	p.next = min(max(p.next, now-catchUp)+Instant(float64(time.Second)/p.rate(now)), p.endsAt)
}
