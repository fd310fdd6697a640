package algorithms

import "time"

func newFixedWindow(l limit, c Config) (Algorithm, error) {
	if c.FromFirstMessage {
		return &messageWindow{fixedWindow{l, c.Margin}, c.Rate.Months}, nil
	}
	l.refill = c.Rate.length()
	windows, err := newCalendar(c.Rate, c.Timezone)
	if err != nil {
		return nil, err
	}
	return &clockWindow{fixedWindow{l, c.Margin}, windows}, nil
}

// fixedWindow counts the calls of one window. Calls dated earlier, by a clock that stepped back,
// count in the window that is open.
type fixedWindow struct {
	limit
	margin time.Duration
}

func (w *fixedWindow) Next(s *State, now Instant, cost int64) Instant {
	if t, ok := w.trivial(now, cost); ok {
		return t
	}
	if s.n+cost > w.maxCost {
		return max(now, s.until)
	}
	return now
}

func (w *fixedWindow) FreshAt(s *State) Instant { return s.until }

// count adds cost to the window or slot that is open.
func (s *State) count(at Instant, cost int64) {
	s.last, s.n = max(s.last, at), min(s.n+min(cost, maxCount), maxCount)
}

// clockWindow is a fixed window whose edges are on the clock.
type clockWindow struct {
	fixedWindow
	calendar
}

func (w *clockWindow) Next(s *State, now Instant, cost int64) Instant {
	t := w.fixedWindow.Next(s, now, cost)
	for w.margin > 0 && cost > 0 && t < Never {
		edge := w.edgeAfter(t.add(-w.margin))
		if t.add(w.margin) < edge {
			break
		}
		t = edge.add(w.margin)
	}
	return t
}

func (w *clockWindow) Charge(s *State, at Instant, cost int64) {
	if cost <= 0 {
		return
	}
	if at >= s.until {
		s.until, s.n = w.edgeAfter(at), 0
	}
	s.count(at, cost)
}

func (w *clockWindow) refund(s *State, chargedAt Instant, cost int64, _ Instant) {
	if w.edgeAfter(chargedAt) == s.until {
		s.n = max(s.n-cost, 0)
	}
}

func (w *clockWindow) spending(s *State) []entry {
	if s.unused() {
		return nil
	}
	return []entry{{s.last, s.n}}
}

// messageWindow is a fixed window that starts with its first call.
type messageWindow struct {
	fixedWindow
	months int
}

func (w *messageWindow) Charge(s *State, at Instant, cost int64) {
	if cost <= 0 {
		return
	}
	if at >= s.until {
		s.until, s.n = at.add(w.refill), 0
		if w.months > 0 {
			s.until = addMonths(at, w.months).add(w.margin)
		}
	}
	s.count(at, cost)
}

// spending starts with the call that opened the window, so that a new count keeps its end.
func (w *messageWindow) spending(s *State) []entry {
	if s.unused() {
		return nil
	}
	return []entry{{max(min(w.opened(s), s.last), 0), 1}, {s.last, s.n - 1}}
}

// opened returns the instant at which the window of s started.
func (w *messageWindow) opened(s *State) Instant {
	if w.months > 0 {
		return addMonths(s.until.add(-w.margin), -w.months)
	}
	return s.until.add(-w.refill)
}

func (w *messageWindow) refund(s *State, chargedAt Instant, cost int64, _ Instant) {
	if chargedAt >= w.opened(s) {
		s.n = max(s.n-cost, 0)
	}
}
