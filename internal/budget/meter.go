package budget

import (
	"strings"

	"github.com/shaper/shaper/algorithms"
)

// meter judges one key's publish times.
//
// The written rate alone decides, so that traffic which keeps to it never overflows. But messages
// leave a little slower than that, by the margin, and under a lasting flood the difference would
// pile up. So while the key is overflowing, the rate with the margin decides.
type meter struct {
	rule          *Rule
	exact, strict algorithms.State
	// floodUntil is the time up to which the key counts as overflowing.
	floodUntil Instant
	// steps is how often the publish times' clock had stepped back when the meter was made. After another step,
	// the meter starts again.
	steps int64
}

// newMeters returns the algorithms that judge publish times for c: without the margin and, if that
// makes a difference, with it.
func newMeters(c algorithms.Config) (exact, strict algorithms.Algorithm, err error) {
	withMargin := algorithms.Meter(c)
	if c.Kind == algorithms.SlidingWindow {
		// Rounding to the safe side would refuse a little of what keeps exactly to the rate.
		withMargin.Slots = int(min(c.Rate.Count, 1_000_000))
	}
	without := withMargin
	without.Margin = 0
	if exact, err = algorithms.New(without); err == nil && withMargin != without {
		strict, err = algorithms.New(withMargin)
	}
	return exact, strict, err
}

// Meter judges the message that was last observed, by the limits that overflow. If the message is
// too much for one of them, Meter returns that limit's rule. Otherwise it counts the message in each,
// and returns nil.
func (s *Set) Meter(spends []Spend) (overflowed *Rule) {
	at := s.watermark.published
	for _, spend := range spends {
		b := spend.Budget
		if b.rule.exact == nil {
			continue // only other keys have a capacity
		}
		m := b.rule.limiter.meterOf(b, at)
		s.touch(b)
		// Where limits disagree, the message is kept.
		if !m.admits(at, spend.Cost) && (overflowed == nil || overflowed.limiter.Drops) {
			overflowed = b.rule
		}
	}
	for _, spend := range spends {
		if overflowed == nil && spend.Budget.rule.exact != nil {
			spend.Budget.meter.charge(at, spend.Cost)
		}
	}
	return overflowed
}

// Overflow says why a message overflowed r, and whether it is to be dropped.
func (r *Rule) Overflow() (detail string, drop bool) {
	if r.overflow == "" {
		r.overflow = "published faster than " + r.String()
	}
	return r.overflow, r.limiter.Drops
}

// meterOf returns the meter of b, in terms of the rule that judges a message published at the given time. That is
// the most generous rule since then, so that lowering a rate makes no backlog overflow.
func (l *Limiter) meterOf(b *Budget, at Instant) *meter {
	r := b.rule
	consider := func(old *Rule, until Instant) {
		if at < until && old.exact != nil && old.moreGenerous(r) {
			r = old
		}
	}
	for _, e := range l.earlier {
		consider(l.ruleIn(e.rules, b.key), e.until)
	}
	if old := l.lowered.byKey[b.key]; old != nil {
		consider(old.rule, old.until)
	}
	if steps := l.set.watermark.steps; b.meter == nil || b.meter.steps != steps {
		b.meter = &meter{rule: r, steps: steps}
	}
	b.meter.follow(r, at)
	return b.meter
}

func (m *meter) follow(to *Rule, at Instant) {
	from := m.rule
	m.rule = to
	if from == to || from.Config() == to.Config() {
		return
	}
	if from.moreGenerous(to) && !to.isQuota() {
		// What kept to the old rate is not held against what keeps to the new.
		*m = meter{rule: to, steps: m.steps}
		return
	}
	m.exact = algorithms.Carry(from.exact, to.exact, &m.exact, at)
	m.strict = algorithms.State{}
	if to.strict != nil {
		m.strict = algorithms.Carry(to.exact, to.strict, &m.exact, at)
	}
}

func (m *meter) fresh(at Instant) bool {
	return m == nil || m.steps != m.rule.limiter.set.watermark.steps || m.floodUntil <= at && m.rule.exact.FreshAt(&m.exact) <= at &&
		(m.rule.strict == nil || m.rule.strict.FreshAt(&m.strict) <= at)
}

func (m *meter) admits(at Instant, cost int64) bool {
	r := m.rule
	fits := r.exact.Next(&m.exact, at, cost) <= at
	if r.strict == nil {
		return fits
	}
	if !fits {
		// The flood lasts until well after the written rate next has room.
		m.floodUntil = r.exact.Next(&m.exact, at, cost) + Instant(r.Config().Rate.Period)
	}
	if at >= m.floodUntil {
		return true
	}
	if r.strict.Next(&m.strict, at, cost) <= at {
		return true
	}
	// The exact state counts what the written rate would have let in, or it would never again see
	// that the flood goes on.
	if fits {
		r.exact.Charge(&m.exact, at, cost)
	}
	return false
}

// charge runs up no debt: each state counts only what it would itself have let in.
func (m *meter) charge(at Instant, cost int64) {
	if a := m.rule.exact; a.Next(&m.exact, at, cost) <= at {
		a.Charge(&m.exact, at, cost)
	}
	if a := m.rule.strict; a != nil && a.Next(&m.strict, at, cost) <= at {
		a.Charge(&m.strict, at, cost)
	}
}

// isQuota reports whether r counts calls over a long time, as against pacing them.
func (r *Rule) isQuota() bool { return r.IsWindow() && r.covered == 0 }

// moreGenerous reports whether r admits traffic that other would not.
func (r *Rule) moreGenerous(other *Rule) bool {
	mine, theirs := r.perSecond(), other.perSecond()
	return mine > theirs || mine == theirs && r.maxCost > other.maxCost
}

// lowered holds the rules that SetRule has replaced with less generous ones.
type lowered struct {
	byKey map[string]*keyEra
	queue []*keyEra // oldest first
}

// keyEra is a rule that one key had until a time.
type keyEra struct {
	key   string
	rule  *Rule
	until Instant
}

// noteLowered keeps the rule that a key had until now, if its backlog is better judged by that.
func (l *Limiter) noteLowered(key string, old *Rule, now Instant) {
	if old.exact == nil || !old.moreGenerous(l.Rule(key)) {
		return
	}
	if e := l.lowered.byKey[key]; e != nil && e.rule.moreGenerous(old) {
		old = e.rule
	}
	if l.lowered.byKey == nil {
		l.lowered.byKey = map[string]*keyEra{}
	}
	e := &keyEra{strings.Clone(key), old, now}
	l.lowered.byKey[e.key], l.lowered.queue = e, append(l.lowered.queue, e)
}

// forgetEras drops the replaced rules under which every message has been metered.
func (l *Limiter) forgetEras(metered Instant) {
	for len(l.earlier) > 0 && l.earlier[0].until <= metered {
		l.earlier = l.earlier[1:]
	}
	low := &l.lowered
	for n := 0; n < tidyStep && len(low.queue) > 0 && low.queue[0].until <= metered; n++ {
		if e := low.queue[0]; low.byKey[e.key] == e {
			delete(low.byKey, e.key)
		}
		low.queue = low.queue[1:]
	}
}
