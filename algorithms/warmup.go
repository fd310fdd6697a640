package algorithms

import "time"

// bucket is an algorithm that can warm up.
type bucket interface {
	Algorithm
	time(cost int64) exact
	slot(due exact, at Instant) exact
	tolerance() time.Duration
}

// warmup slows a bucket while it is cold, along the curve of Guava's RateLimiter.
//
// Warmth runs from 0 to length. A call adds the time that it takes at the full rate, and idle time
// is taken away. Below half, a call takes longer than its interval, three times as long at 0, and
// the next call waits for it.
type warmup struct {
	bucket
	length int64
}

func withWarmup(b bucket) Algorithm {
	if length := b.Config().Warmup; length > 0 {
		return &warmup{b, int64(length)}
	}
	return b
}

// ramp returns when the calls so far are over, and the warmth then.
func (s *State) ramp() (busyUntil Instant, warmth int64) {
	if live := s.more.live(); len(live) > 0 {
		return live[0].at, live[0].n - s.more.base
	}
	return 0, 0
}

func (s *State) setRamp(busyUntil Instant, warmth int64) {
	if s.more == nil {
		s.more = &slotLog{}
	}
	*s.more = slotLog{entries: append(s.more.entries[:0], entry{busyUntil, warmth})}
}

// delay returns the time that will yet be lost to warming up, from the given warmth. A call is
// slowed by the difference that it makes to this, so that rounding does not add up.
func (w *warmup) delay(warmth int64) int64 {
	cold := max(w.length-2*warmth, 0)
	ns, _ := mulDiv(cold, cold, 2*w.length)
	return ns
}

// step returns how long a call takes from the given warmth, and the warmth after it.
func (w *warmup) step(warmth, cost int64) (took time.Duration, after int64) {
	work := w.time(cost).ns
	after = min(warmth+max(work, 1), w.length)
	return time.Duration(work + w.delay(warmth) - w.delay(after)), after
}

func (w *warmup) cold(warmth int64) bool { return 2*warmth < w.length }

func (w *warmup) Next(s *State, now Instant, cost int64) Instant {
	next := w.bucket.Next(s, now, cost)
	if busyUntil, warmth := s.ramp(); cost > 0 && w.cold(warmth) {
		return max(next, busyUntil)
	}
	return next
}

func (w *warmup) Charge(s *State, at Instant, cost int64) {
	if cost <= 0 {
		return
	}
	start := at
	busyUntil, warmth := s.ramp()
	if !s.unused() {
		start = Instant(w.slot(exact{ns: int64(busyUntil)}, at).ns)
		warmth = max(warmth-int64(start-busyUntil), 0)
	}
	took, after := w.step(warmth, cost)
	busyUntil = start.add(took)
	s.setRamp(busyUntil, after)
	w.bucket.Charge(s, at, cost)

	// The call that ends the warm-up hands the schedule over to the bucket, which must not have
	// saved up for a burst meanwhile: it is left with enough for one more such call.
	if w.cold(warmth) && !w.cold(after) {
		saved := w.time(max(w.Config().Burst-cost, 0)).ns
		if paid := busyUntil.add(time.Duration(saved)); paid > s.until {
			s.owe(at, exact{ns: int64(paid)})
		}
	}
}

func (w *warmup) FreshAt(s *State) Instant {
	if s.unused() {
		return 0
	}
	busyUntil, warmth := s.ramp()
	return max(w.bucket.FreshAt(s), busyUntil.add(max(time.Duration(warmth), w.tolerance()+1)))
}

// resume sets the ramp of s as if one call, made at the instant at, had brought it to warmth.
func (w *warmup) resume(s *State, at Instant, warmth int64) {
	took, _ := w.step(max(warmth-w.time(1).ns, 0), 1)
	s.setRamp(at.add(took), warmth)
}

// warmthFrom returns the warmth that matches that of s under from. A limit that had no warm-up
// gives no evidence of warmth.
func (w *warmup) warmthFrom(from Algorithm, s *State) int64 {
	old, ok := from.(*warmup)
	if !ok {
		return 0
	}
	_, warmth := s.ramp()
	warmth, _ = mulDiv(min(warmth, old.length), w.length, old.length)
	return warmth
}
