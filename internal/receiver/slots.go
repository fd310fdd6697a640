package receiver

import "time"

const (
	mostCalls = 4096
	// hungAfter is how long a call may go unanswered before it stops counting against other lines.
	hungAfter = 250 * time.Millisecond
)

// slots counts and caps a route's calls in flight.
type slots struct {
	policy *Policy // the route's

	calls, troubledCalls int
	// recent and recentTroubled count those that started within hungAfter, on a route with keys.
	recent, recentTroubled recentCalls
	// window caps the calls while the user has set no concurrency.
	window window
	// latency is about how long a call that succeeds has been taking.
	latency Instant
}

// Latency is about how long a call that succeeds has been taking. It is zero until one has.
func (r *Route) Latency() time.Duration { return time.Duration(r.slots.latency) }

// Concurrency is the number of calls that the route may have in flight just now.
func (r *Route) Concurrency() int { return r.slots.allowed() }

func (s *slots) allowed() int {
	if s.policy.Concurrency > 0 {
		return s.policy.Concurrency
	}
	return min(s.window.size, s.policy.MaxConcurrency)
}

// lineHold returns the cap that the line's own calls in flight have reached, if any.
func (s *slots) lineHold(l *Line, now Instant) Hold {
	p, calls := s.policy, int(l.calls)
	if calls == 0 {
		return Hold{}
	}
	// Only the line's own answers wake it, so a hold that depends on other lines' calls needs an end.
	recheck := Hold{Reason: Slots, Until: now + Instant(hungAfter)}
	switch {
	case p.ConcurrencyPerKey > 0 && calls >= p.ConcurrencyPerKey:
		return Hold{Reason: Slots, Until: Never}
	case !p.Keyed:
		return Hold{}
	case p.ConcurrencyPerKey == 0 && p.Concurrency == 0 && calls >= l.windowSize():
		return Hold{Reason: Slots, Until: Never}
	case p.ConcurrencyPerKey == 0 && s.calls+calls >= p.MaxConcurrency:
		// A line's calls after its first take no more slots than they leave free.
		return recheck
	case p.Concurrency == 0 && !s.answering(l, now) && s.calls >= min(s.allowed(), p.MaxConcurrency/2):
		return recheck
	}
	return Hold{}
}

// answering reports whether a line's calls are succeeding, in about the time that the route's take.
func (s *slots) answering(l *Line, now Instant) bool {
	since := l.heardAt
	if l.Troubled() {
		// One bad message among good ones must not stop the line until its calls that hang have ended.
		since = l.accepted.last
	}
	return now-since <= max(Instant(hungAfter), 2*s.latency)
}

// routeHold returns the cap that the route's calls in flight have reached, if any applies to l.
func (s *slots) routeHold(l *Line, now Instant) Hold {
	p, allowed := s.policy, s.allowed()
	adapts := p.Keyed && p.Concurrency == 0
	switch {
	case s.calls >= p.MaxConcurrency || !adapts && s.calls >= allowed:
		return Hold{Slots, AllLines, Never}
	case p.Keyed && l.Troubled() && s.troubledCalls >= max(p.MaxConcurrency/2, 1):
		return Hold{Slots, TroubledLines, Never}
	case !adapts:
		return Hold{}
	case s.recent.count(now) >= allowed:
		return Hold{Slots, AllLines, s.recent.nextLapse()}
	case l.Troubled() && s.recentTroubled.count(now) >= max(allowed/2, 1):
		return Hold{Slots, TroubledLines, s.recentTroubled.nextLapse()}
	case l.calls > 0 && s.load(now) >= allowed:
		return Hold{Slots, BusyLines, Never}
	}
	return Hold{}
}

// load is the number of calls in flight that count against a line's further calls. Where answers are
// quick, a call that has gone unanswered for hungAfter says nothing about how busy the receiver is.
func (s *slots) load(now Instant) int {
	if s.policy.Keyed && s.latency > 0 && 2*s.latency <= Instant(hungAfter) {
		return s.recent.count(now)
	}
	return s.calls
}

func (s *slots) take(l *Line, c *Call) {
	p := s.policy
	if l.calls == 0 {
		l.heardAt = c.Started
	}
	l.calls++
	s.calls++
	if p.Keyed {
		s.recent.add(c.Started, 1)
	}
	if c.troubled {
		s.troubledCalls++
		s.recentTroubled.add(c.Started, 1)
	}
	if p.Concurrency > 0 {
		return
	}
	c.fillsRoute = p.Limited && s.window.start(s.load(c.Started), firstRouteWindow, c.Started)
	if p.Keyed && l.window == nil && l.calls >= firstLineWindow-1 {
		l.window = &window{size: firstLineWindow}
	}
	c.fillsLine = l.window != nil && l.window.start(int(l.calls), firstLineWindow, c.Started)
}

func (s *slots) free(l *Line, c Call) {
	l.calls--
	s.calls--
	if s.policy.Keyed {
		s.recent.add(c.Started, -1)
	}
	if c.troubled {
		s.troubledCalls--
		s.recentTroubled.add(c.Started, -1)
	}
}

func (s *slots) succeeded(l *Line, c Call, now Instant) {
	took := max(now-c.Started, 1)
	if s.latency == 0 {
		s.latency = took
	}
	s.latency += (took - s.latency) / 16
	s.window.succeeded(c, c.fillsRoute, firstRouteWindow, s.policy.MaxConcurrency, now)
	if l.window != nil {
		l.window.succeeded(c, c.fillsLine, firstLineWindow, s.policy.MaxConcurrency, now)
	}
}

// failed counts a failure that took long, as a timeout does, against the windows. The timeouts of
// a line that was troubled already are its own, and are not held against a route with keys.
func (s *slots) failed(l *Line, c Call, now Instant) {
	if now-c.Started <= max(Instant(hungAfter), 2*s.latency) {
		return
	}
	if !s.policy.Keyed || l.lastOKCall > 0 && !l.Troubled() {
		s.window.timedOut(c, firstRouteWindow, now)
	}
	if l.window != nil {
		l.window.timedOut(c, firstLineWindow, now)
	}
}

func (l *Line) windowSize() int {
	if l.window == nil {
		return firstLineWindow
	}
	return l.window.size
}

// recentCalls counts the calls in flight that started within hungAfter, in steps of a tenth of that.
type recentCalls struct {
	// steps has a count for each of the last steps, of which newest is the latest.
	steps  [10]int
	newest int64
	total  int
}

const recentStep = int64(hungAfter) / 10

// add counts n calls that started at the given time. Those that are no longer recent are ignored.
func (c *recentCalls) add(started Instant, n int) {
	c.count(started)
	if step := int64(started) / recentStep; step > c.newest-int64(len(c.steps)) {
		c.steps[step%int64(len(c.steps))] += n
		c.total += n
	}
}

func (c *recentCalls) count(now Instant) int {
	step := int64(now) / recentStep
	c.newest = max(c.newest, step-int64(len(c.steps)))
	for c.newest < step {
		c.newest++
		oldest := &c.steps[c.newest%int64(len(c.steps))]
		c.total -= *oldest
		*oldest = 0
	}
	return c.total
}

// nextLapse returns when the count can next fall with no answer.
func (c *recentCalls) nextLapse() Instant { return Instant((c.newest + 1) * recentStep) }
