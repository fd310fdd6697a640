package budget

import (
	"sort"
	"time"

	"github.com/shaper/shaper/algorithms"
)

// Status is one key's budget as an operator sees it.
type Status struct {
	Rule *Rule
	// Remaining is how many calls of cost 1 could leave together now. For a leaky bucket it is 0 or 1.
	Remaining int64
	// FreshAt is when the whole budget is back, if nothing more is spent. It is never before now.
	FreshAt Instant
}

// peek returns a key's budget without making the limiter remember the key.
func (l *Limiter) peek(key string) *Budget {
	b := l.budgets.Get(key)
	if b == nil {
		return l.newBudget(key)
	}
	l.follow(b)
	return b
}

// Status describes a key's budget.
func (l *Limiter) Status(key string, now Instant) Status {
	b := l.peek(key)
	status := Status{Rule: b.rule, Remaining: b.remaining(now), FreshAt: max(b.rule.FreshAt(&b.state), now)}
	if !b.rule.IsWindow() {
		status.FreshAt = max(b.rule.fullAt(&b.state), now)
	}
	return status
}

func (b *Budget) remaining(now Instant) int64 {
	// A clock window lets nothing out within its margin, but that takes nothing from its count.
	now = b.rule.Next(&algorithms.State{}, now, 1)
	most := b.rule.maxCost
	if b.rule.is(algorithms.LeakyBucket) {
		most = 1
	}
	return int64(sort.Search(int(most), func(n int) bool { return b.Next(now, int64(n)+1) > now }))
}

// TimeFor returns the least time until a key could have spent total, in calls of cost 1. It leaves
// out warm-up, and takes months at their average length.
func (l *Limiter) TimeFor(key string, total int64, now Instant) time.Duration {
	b := l.peek(key)
	r, state, remaining := b.rule, b.state.Clone(), b.remaining(now)
	if total <= remaining {
		return 0
	}
	if !r.IsWindow() {
		r.Charge(&state, b.Next(now, 1), total-1)
		return time.Duration(r.Next(&state, now, 1) - now)
	}
	r.Charge(&state, now, remaining)
	// What does not fit now is a part of one window, and then whole windows.
	left := total - remaining
	windows := (left - 1) / r.maxCost
	first := time.Duration(r.Next(&state, now, left-windows*r.maxCost) - now)
	return first + time.Duration(min(windows, int64(algorithms.Never-now)/2/int64(r.Refill())))*r.Refill()
}
