package algorithms

import "time"

// paid returns the one number that both buckets keep: the exact instant at which all that was charged is paid for.
func (s *State) paid() exact { return exact{int64(s.until), s.n} }

// owe records a charge at the instant at, after which the bucket is paid for at paid.
func (s *State) owe(at Instant, paid exact) {
	if paid.ns >= int64(Never) {
		paid = exact{ns: int64(Never)}
	}
	s.last, s.until, s.n = max(s.last, at), Instant(paid.ns), paid.part
}

// debt returns what was owed just after the last call: whole calls, and the time that a further,
// partly paid one still needed.
func (p *pace) debt(s *State) (calls int64, rest time.Duration) {
	owed := p.difference(s.paid(), exact{ns: int64(s.last)})
	if owed.ns < 0 {
		return 0, 0
	}
	calls, remainder := mulDiv(owed.ns, p.count, p.period)
	remainder += owed.part
	return calls + remainder/p.period, time.Duration(ceilDiv(remainder%p.period, p.count))
}

func (p *pace) refund(s *State, _ Instant, cost int64, now Instant) {
	paid := p.difference(s.paid(), p.time(cost))
	if floor := min(now, s.until); paid.ns < int64(floor) {
		paid = exact{ns: int64(floor)}
	}
	s.owe(s.last, paid)
}

const (
	// catchUp is how far a leaky bucket's schedule may lag behind its calls. Timers fire late, and
	// without it every late call would lower the rate.
	catchUp = 2 * time.Millisecond
	// longestStall tells a stalled sender from an idle one.
	longestStall = 50 * time.Millisecond
)

// tolerance returns how late a call may be and still get credit for it.
func (p *pace) tolerance() time.Duration {
	if p.interval.ns < int64(catchUp) {
		return longestStall
	}
	return catchUp
}

// slot returns the place in the schedule of a call made at the instant at, when it was due at due.
func (p *pace) slot(due exact, at Instant) exact {
	switch late := time.Duration(int64(at) - due.ns); {
	case late <= catchUp:
		return due
	case late <= p.tolerance():
		return exact{ns: int64(at) - int64(catchUp)}
	default:
		return exact{ns: int64(at)}
	}
}

// leakyBucket spaces calls evenly. A call leaves when the one before it is paid for.
type leakyBucket struct {
	limit
	pace
}

func newLeakyBucket(l limit, c Config) *leakyBucket {
	p := newPace(c)
	l.refill, l.maxCost = time.Duration(p.interval.ceil()), c.Capacity
	if c.Capacity == 0 {
		l.maxCost = p.largest()
	}
	return &leakyBucket{l, p}
}

func (b *leakyBucket) Next(s *State, now Instant, cost int64) Instant {
	if t, ok := b.trivial(now, cost); ok {
		return t
	}
	return max(now, Instant(s.paid().ceil()))
}

func (b *leakyBucket) Charge(s *State, at Instant, cost int64) {
	if cost <= 0 {
		return
	}
	slot := exact{ns: int64(at)}
	if !s.unused() {
		slot = b.slot(s.paid(), at)
	}
	s.owe(at, b.sum(slot, b.time(cost)))
}

func (b *leakyBucket) FreshAt(s *State) Instant {
	if s.unused() {
		return 0
	}
	return s.until.add(b.tolerance() + 1)
}

func (b *leakyBucket) spending(s *State) []entry {
	if s.unused() {
		return nil
	}
	calls, rest := b.debt(s)
	if rest > 0 || calls == 0 {
		calls++
	}
	return []entry{{s.last, calls}}
}

// tokenBucket lets a call leave if the debt, with it, is no more than a burst.
type tokenBucket struct {
	limit
	pace
	burst exact
}

func newTokenBucket(l limit, c Config) *tokenBucket {
	p := newPace(c)
	burst := p.time(c.Burst)
	l.refill, l.maxCost = time.Duration(burst.ceil()), c.Burst
	return &tokenBucket{l, p, burst}
}

func (b *tokenBucket) Next(s *State, now Instant, cost int64) Instant {
	if t, ok := b.trivial(now, cost); ok {
		return t
	}
	return max(now, Instant(b.difference(b.sum(s.paid(), b.time(cost)), b.burst).ceil()))
}

func (b *tokenBucket) Charge(s *State, at Instant, cost int64) {
	if cost <= 0 {
		return
	}
	from := s.paid()
	if s.until < at {
		from = exact{ns: int64(at)}
	}
	s.owe(at, b.sum(from, b.time(cost)))
}

func (b *tokenBucket) FreshAt(s *State) Instant { return Instant(s.paid().ceil()) }

// spending puts the partly paid call as far back as it takes to pay that part.
func (b *tokenBucket) spending(s *State) []entry {
	if s.unused() {
		return nil
	}
	calls, rest := b.debt(s)
	if rest == 0 {
		return []entry{{s.last, calls}}
	}
	paidFor := max(Instant(b.interval.ns)-Instant(rest), 0)
	return []entry{{max(s.last-paidFor, 0), 1}, {s.last, calls}}
}
