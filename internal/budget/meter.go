package budget

import (
	"time"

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
	hotUntil      Instant
}

// watermark is the last message that a route has metered. Redeliveries up to it are not metered
// again.
type watermark struct {
	sequence  uint64
	published Instant
	// shift is added to publish times, to undo the steps back that the server's clock has taken.
	shift Instant
}

// at is the time up to which meters have seen every message.
func (w watermark) at() Instant { return w.published + w.shift }

// ClockShift is the sum of the steps back that publish times have taken.
func (s *Set) ClockShift() Instant { return s.watermark.shift }

// ReadPast reports whether every message that was published up to a time has been seen.
func (s *Set) ReadPast(at Instant) bool { return s.watermark.published > at || s.quiet > at }

// Observe takes each message that the source gives, and reports whether it is new. Only a new message
// may be passed to Meter.
func (s *Set) Observe(sequence uint64, published Instant) bool {
	w := &s.watermark
	if sequence <= w.sequence && published <= w.published {
		return false
	}
	if back := w.published - published; back > Instant(time.Second) {
		// The true gap is unknown. Taking it to be long can only let more in.
		w.shift += back + Instant(time.Second)
	}
	w.sequence, w.published = sequence, published
	return true
}

// meterOf returns the meter of b, in terms of the rule that judges a message published at the given
// time: the most generous since then, so that lowering a rate condemns no backlog.
func (l *Limiter) meterOf(b *Budget, at Instant) *meter {
	r := b.rule
	for _, e := range l.earlier {
		if old := e.Rule(b.key); at < e.until && old.exact != nil && old.moreGenerous(r) {
			r = old
		}
	}
	if b.meter == nil {
		b.meter = &meter{rule: r}
	}
	b.meter.follow(r, at)
	return b.meter
}

func (m *meter) follow(to *Rule, at Instant) {
	from := m.rule
	if m.rule = to; from == to || from.Config() == to.Config() {
		return
	}
	if from.moreGenerous(to) && !to.isQuota() {
		// What kept to the old rate is not held against what keeps to the new.
		*m = meter{rule: to}
		return
	}
	m.exact = algorithms.Carry(from.exact, to.exact, &m.exact, at)
	if m.strict = (algorithms.State{}); to.strict != nil {
		m.strict = algorithms.Carry(to.exact, to.strict, &m.exact, at)
	}
}

func (m *meter) fresh(at Instant) bool {
	return m == nil || m.hotUntil <= at && m.rule.exact.FreshAt(&m.exact) <= at &&
		(m.rule.strict == nil || m.rule.strict.FreshAt(&m.strict) <= at)
}

func (m *meter) admits(at Instant, cost int64) bool {
	r := m.rule
	fits := r.exact.Next(&m.exact, at, cost) <= at
	if r.strict == nil {
		return fits
	}
	if !fits {
		// It stays hot until well after the written rate next has room.
		m.hotUntil = r.exact.Next(&m.exact, at, cost) + Instant(r.Config().Rate.Period)
	}
	if at >= m.hotUntil {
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

// Spend is what a call or a message takes from one budget.
type Spend struct {
	Budget *Budget
	Cost   int64
}

// Meter judges the message that was last observed, by the limits that overflow. If the message is
// too much for one of them, Meter returns that limit's rule. Otherwise it counts the message in each,
// and returns nil.
func (s *Set) Meter(spends []Spend) (overflowed *Rule) {
	at := s.watermark.at()
	for _, spend := range spends {
		b := spend.Budget
		if b.rule.exact == nil {
			continue // only other keys have a capacity
		}
		m := b.rule.limiter.meterOf(b, at)
		s.touch(b.rule.limiter, b)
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
