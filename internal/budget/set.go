package budget

import (
	"fmt"
	"slices"

	"github.com/shaper/shaper/algorithms"
)

// Instant is a time in Unix nanoseconds.
type Instant = algorithms.Instant

// Set is the budgets of one route's own limits, or of one shared limit. It is not safe for concurrent
// use.
//
// Its owner replays a journal into Restore, and calls Resume. From then on it appends each Batch to
// that journal, and calls Tidy now and then. To make a call, it finds each limit's [Budget], waits
// for Next, calls Prepay until the cost is Prepaid, and then calls Charge.
type Set struct {
	// limiters has those in force, in the order given to SetLimits, and then the removed ones.
	limiters []*Limiter
	active   int

	watermark watermark

	// announced is set once the journal says that the limits in force are in use.
	announced bool
	closing   bool

	pending       changes
	snapshot      snapshot
	writeTime     Instant // how long the last batch took
	storedBudgets int
	restoring     restoring
}

// NewSet returns a set with no limits.
func NewSet() *Set { return &Set{} }

// Limiter returns the budgets of the limit that had the given index in SetLimits or Resume.
func (s *Set) Limiter(index int) *Limiter { return s.limiters[index] }

// SetLimits puts limits in force. Each keeps the budgets that it had, or takes over those of the limit
// that it replaces. If only overrides have changed, the work, writing included, does not grow with the
// number of budgets.
func (s *Set) SetLimits(limits []Limit, now Instant) error {
	changed := make([][]string, len(limits))
	onlyKeys := len(limits) == s.active
	for i := 0; onlyKeys && i < len(limits); i++ {
		changed[i], onlyKeys = ChangedKeys(s.limiters[i].Limit, limits[i])
	}
	if !onlyKeys {
		if err := s.replaceLimits(limits, now); err != nil {
			return err
		}
		s.announced = false
		// Budgets that needed no writing under the old limits may need it under the new.
		s.Snapshot()
		return nil
	}
	for i, keys := range changed {
		if len(keys) == 0 {
			continue
		}
		l := s.limiters[i]
		rs, err := l.newRules(limits[i], now)
		if err != nil {
			return fmt.Errorf("limit %d: %w", i+1, err)
		}
		l.adopt(rs)
		s.announced, s.pending.header = false, true
		for _, key := range keys {
			if b := l.budgets.Get(key); b != nil {
				l.follow(b)
				s.touch(b)
			}
		}
	}
	return nil
}

func (s *Set) replaceLimits(limits []Limit, now Instant) error {
	next := match(limits, s.limiters)
	fresh := make([]*rules, len(limits))
	for i, limit := range limits {
		if next[i] == nil {
			next[i] = &Limiter{set: s}
		}
		var err error
		if fresh[i], err = next[i].newRules(limit, now); err != nil {
			return fmt.Errorf("limit %d: %w", i+1, err)
		}
	}
	for i, l := range next {
		if l.rules != nil {
			if keys, only := ChangedKeys(l.Limit, limits[i]); only && len(keys) == 0 {
				continue
			}
		}
		l.adopt(fresh[i])
	}
	for _, l := range s.limiters {
		if slices.Contains(next, l) {
			continue
		}
		if !l.removed {
			l.await(l.base, now)
		}
		l.removed = true
		if l.Len() > 0 || l.crash != nil || l.awaited.Until > now {
			next = append(next, l)
		}
	}
	s.limiters, s.active = next, len(limits)
	for i, l := range next {
		l.index, l.removed = i, i >= s.active
	}
	return nil
}

// Charge spends the costs of one call, which may include budgets of other sets. It also counts the call against
// each limit that has lately left this set and may return, if that limit's key and cost can be worked out from
// spends.
func (s *Set) Charge(spends []Spend, now Instant) {
	for _, spend := range spends {
		spend.Budget.Charge(now, spend.Cost)
	}
	for _, l := range s.limiters[s.active:] {
		if key, cost, known := l.shareOf(spends); known && now < l.awaited.Until {
			b := l.Budget(key)
			b.rule.absorb(&b.state, now, cost)
			b.spendLog.add(now, cost, b.rule)
			if b.WritesAhead(1) {
				s.touch(b)
			}
		}
	}
}

// shareOf works out a call's key and cost under l from those under limits with the same templates.
func (l *Limiter) shareOf(spends []Spend) (key string, cost int64, known bool) {
	hasKey, hasCost := l.Key == "", l.Cost == ""
	cost = 1
	for _, spend := range spends {
		other := spend.Budget.rule.limiter
		if other.Key == l.Key {
			key, hasKey = spend.Budget.key, true
		}
		if other.Cost == l.Cost {
			cost, hasCost = spend.Cost, true
		}
	}
	return key, cost, hasKey && hasCost
}

// tidyStep bounds the work of one Tidy, so that it does not disturb pacing.
const tidyStep = 1024

// Tidy forgets a bounded number of budgets that no longer matter, whether or not the journal can be
// written. It reports whether there are so many that it should be called again soon.
func (s *Set) Tidy(now Instant) (more bool) {
	s.watermark.capSkew(now)
	for _, l := range s.limiters {
		l.tidy(now, s.watermark.metered())
		more = more || l.Len() > tidyStep
	}
	return more
}
