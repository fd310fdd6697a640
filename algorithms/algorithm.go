// Package algorithms is the arithmetic of rate limits: leaky bucket, token bucket, fixed window and
// sliding window.
//
// To pace calls in your own program, use a [Limiter]. To keep a budget for each of many keys, stack
// limits, or store budgets, use an [Algorithm] and hold a [State] for each key. An Algorithm takes
// time as an argument, and works in integers.
package algorithms

import "time"

// Instant is a time in Unix nanoseconds, from 1970 up to [Never].
type Instant int64

// Never is later than any real time. It is in the year 2189, so that decades can still be added to
// it without overflow.
const Never Instant = 1<<62 + 1<<61

// add returns the instant d later, or Never if that is sooner.
func (t Instant) add(d time.Duration) Instant { return min(t+Instant(d), Never) }

// Algorithm is one limit. It is immutable and safe for concurrent use; a State is not. A State
// belongs to the Algorithm that charged it: use [Carry] to move it to another.
//
// A cost of zero may always leave and spends nothing. A clock that steps back gains nothing.
type Algorithm interface {
	// Next returns the earliest instant, from now on, at which cost may leave, or Never if cost
	// is above MaxCost. It only reads, so limits stack. A later instant is allowed too, except
	// within a clock window's margin.
	Next(s *State, now Instant, cost int64) Instant
	// Charge spends cost, whether or not Next allows it. An overdraft is debt, which a bucket
	// pays off at its rate, and a window holds for as long as any other call.
	Charge(s *State, at Instant, cost int64)
	// FreshAt returns the instant from which s acts as the zero State, and can be forgotten.
	FreshAt(s *State) Instant
	// MaxCost returns the largest cost that can ever leave.
	MaxCost() int64
	// Refill returns the time from [Spent] to a whole budget. For a leaky bucket that is one
	// interval; for a calendar window, its usual length.
	Refill() time.Duration
	// Config returns what was given to New.
	Config() Config

	// spending lists the calls that s remembers, oldest first. Where it has only a total, each
	// call is placed as late as it can have been.
	spending(s *State) []entry
	// refund does the work of Refund, for a positive cost and a state that is not fresh.
	refund(s *State, chargedAt Instant, cost int64, now Instant)
}

// New returns the limit that c describes. Its error joins a *[FieldError] for each fault.
func New(c Config) (Algorithm, error) {
	r := c.resolved()
	if err := r.check(); err != nil {
		return nil, err
	}
	l := limit{config: c, maxCost: r.Rate.Count, refill: r.Rate.length() + r.Margin}
	switch c.Kind {
	case LeakyBucket:
		return withWarmup(newLeakyBucket(l, r)), nil
	case TokenBucket:
		return withWarmup(newTokenBucket(l, r)), nil
	case FixedWindow:
		return newFixedWindow(l, r)
	default:
		return newSlidingWindow(l, r), nil
	}
}

// limit holds what every algorithm reports about itself.
type limit struct {
	config  Config
	maxCost int64
	refill  time.Duration
}

func (l *limit) Config() Config        { return l.config }
func (l *limit) MaxCost() int64        { return l.maxCost }
func (l *limit) Refill() time.Duration { return l.refill }

// trivial answers Next for a cost of zero or above MaxCost, where the state does not matter.
func (l *limit) trivial(now Instant, cost int64) (Instant, bool) {
	if cost > l.maxCost {
		return Never, true
	}
	return now, cost <= 0
}

// Spent returns the worst state that an unknown past could have left at now: whatever was sent
// within the limit until then, going on from it keeps the limit. It is cold if a warms up.
//
// A leaky bucket's last call is taken to have cost 1. If it may have cost more, Charge the rest.
func Spent(a Algorithm, now Instant) State {
	var s State
	if w, ok := a.(*warmup); ok {
		s = Spent(w.bucket, now)
		w.resume(&s, now, 0)
	} else if a.Config().Kind == LeakyBucket {
		a.Charge(&s, now, 1)
	} else {
		a.Charge(&s, now, a.MaxCost())
	}
	return s
}

// Refund gives back cost, which is part of what was charged at chargedAt. A window takes it back only
// while it still counts that charge, and a bucket only up to being full.
func Refund(a Algorithm, s *State, chargedAt Instant, cost int64, now Instant) {
	if cost > 0 && a.FreshAt(s) > now {
		a.refund(s, chargedAt, min(cost, maxCount), now)
	}
}

// Carry returns what s has spent under from, as a state of to. The calls that s remembers are
// charged to the new limit at the times they were made, so a raise acts at once and a cut hands out
// nothing. A bucket stays as warm as it was. s is left unchanged.
func Carry(from, to Algorithm, s *State, now Instant) State {
	if from.Config() == to.Config() {
		return s.Clone()
	}
	calls := from.spending(s)
	if len(calls) == 0 {
		return State{}
	}
	var carried State
	if w, ok := to.(*warmup); ok {
		carried = replay(w.bucket, calls)
		w.resume(&carried, carried.last, w.warmthFrom(from, s))
	} else {
		carried = replay(to, calls)
	}
	if to.FreshAt(&carried) <= now {
		return State{}
	}
	return carried
}

func replay(a Algorithm, calls []entry) State {
	var s State
	for _, call := range calls {
		a.Charge(&s, call.at, call.n)
	}
	return s
}
