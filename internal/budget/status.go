package budget

import (
	"math"
	"sort"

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

// Finish is when the last of some calls could leave.
type Finish struct {
	// At is algorithms.Never if that is decades away.
	At Instant
	// Together is how many of the calls could leave no sooner than about At: those of the last window.
	Together int64
}

// Finish forecasts calls that start no sooner than from, and have the given mean cost. It spends nothing,
// and takes months at their average length.
func (l *Limiter) Finish(key string, calls int64, cost float64, from Instant) Finish {
	b := l.peek(key)
	r, total := b.rule, float64(calls)*cost
	switch {
	case total < 1:
		return Finish{from, calls}
	case total/r.perSecond() > 1e9 || total > maxTotal:
		return Finish{algorithms.Never, 1}
	case cost < 1:
		calls, cost = int64(total), 1
	}
	each := min(int64(math.Round(cost)), r.maxCost)
	if !r.IsWindow() {
		state := b.state.Clone()
		r.Charge(&state, b.Next(from, each), int64(total)-each)
		return Finish{r.Next(&state, from, each), 1}
	}

	// The calls are a part of one window, and then whole windows.
	perWindow := max(int64(float64(r.maxCost)/cost), 1)
	whole := (calls - 1) / perWindow
	part := calls - whole*perWindow
	at := b.Next(from, min(int64(float64(part)*cost), r.maxCost))
	if whole == 0 {
		return Finish{at, part}
	}
	end := at + Instant(r.Refill())
	if r.is(algorithms.FixedWindow) {
		state := b.state // A fixed window's state shares no memory.
		r.Charge(&state, at, 1)
		end = r.FreshAt(&state)
	}
	return Finish{end + Instant(whole-1)*Instant(r.Refill()), part}
}
