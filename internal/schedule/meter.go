package schedule

import (
	"fmt"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/message"
)

// meter judges one key's publish times.
//
// The written rate alone decides, so that traffic which keeps to it never overflows. But messages
// leave a little slower than that, by the margin, and under a lasting flood the difference would
// pile up. So while the key is overflowing, the rate with the margin decides.
type meter struct {
	rule          *rule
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

// advance moves the watermark to it, and reports whether it is new.
func (w *watermark) advance(it *Item) bool {
	published := Instant(it.Published.UnixNano())
	if it.Sequence <= w.sequence && published <= w.published {
		return false
	}
	if back := w.published - published; back > Instant(time.Second) {
		// The true gap is unknown. Taking it to be long can only let more in.
		w.shift += back + Instant(time.Second)
	}
	w.sequence, w.published = it.Sequence, published
	return true
}

// meterOf returns the meter of b, in terms of the rule that judges a message published at the given
// time: the most generous since then, so that lowering a rate condemns no backlog.
func (l *limit) meterOf(b *budget, at Instant) *meter {
	r := b.rule
	for _, e := range l.earlier {
		if old := e.of(b.key); at < e.until && old.exact != nil && old.moreGenerous(r) {
			r = old
		}
	}
	if b.meter == nil {
		b.meter = &meter{rule: r}
	}
	b.meter.follow(r, at)
	return b.meter
}

func (m *meter) follow(to *rule, at Instant) {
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

// meter returns the fate of a new message that overflows a limit. Otherwise it charges the message
// to every meter, and returns nil.
func (r *Route) meter(it *Item) *Fate {
	at := r.ledger.watermark.at()
	var fate *Fate
	r.meters = r.meters[:0]
	for i, l := range r.limits {
		if !l.Overflows {
			continue
		}
		n := r.demands[i].of(it)
		b := l.budget(n.key)
		if b.rule.exact == nil {
			continue // only other keys have a capacity
		}
		m := l.meterOf(b, at)
		r.ledger.touch(l, b)
		r.meters = append(r.meters, metering{m, n.cost})
		// Where limits disagree, the message is kept.
		if !m.admits(at, n.cost) && (fate == nil || fate.Drop) {
			fate = b.rule.overflowed(l.Drops)
		}
	}
	if fate == nil {
		for _, m := range r.meters {
			m.charge(at, m.cost)
		}
	}
	return fate
}

type metering struct {
	*meter
	cost int64
}

// overflowed returns the fate of what overflows r. A flood shares one.
func (r *rule) overflowed(drop bool) *Fate {
	if r.overflow == nil {
		r.overflow = &Fate{Reason: message.ReasonOverflow, Detail: fmt.Sprintf("published faster than %s", r), Drop: drop}
	}
	return r.overflow
}

func (r *rule) String() string {
	return fmt.Sprintf("the limit of %s (%s)", r.Config().Rate, r.Config().Kind)
}
