package algorithms

import (
	"cmp"
	"slices"
	"time"
)

const defaultSlots = 1000

// slidingWindow remembers the calls of the last period, in slots. Calls that share a slot all count
// as made at the last of them, which can only delay others. The newest slot is in the State itself.
type slidingWindow struct {
	limit
	slots int
	// width is how long a slot takes calls.
	width time.Duration
}

func newSlidingWindow(l limit, c Config) *slidingWindow {
	w := &slidingWindow{limit: l, slots: cmp.Or(c.Slots, defaultSlots), width: 1}
	if c.Rate.Count > int64(w.slots) {
		// A period can straddle one slot more than it holds.
		w.width = time.Duration(ceilDiv(int64(l.refill), max(int64(w.slots)-1, 1)))
	}
	return w
}

func (w *slidingWindow) Next(s *State, now Instant, cost int64) Instant {
	if t, ok := w.trivial(now, cost); ok {
		return t
	}
	older := s.more.sum()
	switch excess := older + s.n + cost - w.maxCost; {
	case excess <= 0:
		return now
	case excess <= older:
		return max(now, s.more.reaches(excess).add(w.refill))
	default:
		return max(now, s.last.add(w.refill))
	}
}

func (w *slidingWindow) Charge(s *State, at Instant, cost int64) {
	if cost <= 0 {
		return
	}
	expired := at.add(-w.refill)
	s.more.trim(expired)
	switch {
	case s.n == 0 || s.last <= expired:
		s.until, s.n = at.add(w.width), 0
	case at >= s.until && len(s.more.live())+1 < w.slots:
		if s.more == nil {
			s.more = &slotLog{}
		}
		s.more.push(entry{s.last, s.n})
		s.until, s.n = at.add(w.width), 0
	}
	s.count(at, cost)
}

func (w *slidingWindow) FreshAt(s *State) Instant {
	if s.unused() {
		return 0
	}
	return s.last.add(w.refill)
}

func (w *slidingWindow) spending(s *State) []entry {
	if s.unused() {
		return nil
	}
	return append(slices.Collect(s.more.all), entry{s.last, s.n})
}

func (w *slidingWindow) refund(s *State, chargedAt Instant, cost int64, now Instant) {
	if chargedAt.add(w.refill) > now && !s.more.refund(chargedAt, cost) {
		s.n = max(s.n-cost, 0)
	}
}
