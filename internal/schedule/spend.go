package schedule

import (
	"slices"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/message"
)

// charger spends from a route's budgets. It has a line wait until the budgets can pay for its call, and meters
// new messages against the limits that overflow.
type charger struct {
	route *Route
	// spends is the cost of the call that is being built, or of the message that is being metered.
	spends []budget.Spend
	// overflow is the last Disposition that a limit gave.
	overflow *Disposition
}

// price starts a call's spends with the cost of its first message.
func (c *charger) price(first *Item) {
	r := c.route
	c.spends = c.spends[:0]
	for i, limit := range r.limits {
		n := r.demands[i].of(first)
		c.spends = append(c.spends, budget.Spend{Budget: limit.Budget(n.key), Cost: n.cost})
	}
}

// add puts the cost of a further message of a batch in the call's spends.
func (c *charger) add(it *Item) {
	for i := range c.spends {
		if d := &c.route.demands[i]; !d.perCall {
			c.spends[i].Cost += d.of(it).cost
		}
	}
}

// gateOf returns the gate at which lines wait for a budget, or nil if none has had to.
func gateOf(b *budget.Budget) *gate {
	g, _ := b.Waiters.(*gate)
	return g
}

// checkLimits has a line wait for the budget in c.spends that answers latest, if any is not ready.
func (c *charger) checkLimits(l *line, now Instant) hold {
	r := c.route
	latest, until, claims := -1, now, false
	for i, s := range c.spends {
		b := s.Budget
		next, own := b.Next(now, s.Cost), true
		if g := gateOf(b); next <= now && g != nil && g.claimUntil > now && g.claimant.awaitedBudget == b && g.claimant.rank().before(l.rank()) {
			// Nothing wakes another route's lines if the claimant goes away, so they look again.
			next, own = min(g.claimUntil, now+Instant(time.Second)), false
		} else if next <= now && g != nil && g.kept.holdsBack(l, now) {
			next, own = now+keptRecheck, false
		}
		if next > until {
			latest, until, claims = i, next, own
		}
	}
	if latest < 0 {
		return holdNone
	}
	b, limit := c.spends[latest].Budget, r.limits[latest]
	l.awaitedBudget = b
	until = max(until, now+Instant(b.Rule().LeastWait(c.spends[latest].Cost)))
	if until <= now+prepayWithin && c.writesAhead() && (r.demands[latest].perLine || r.gate.waiting.len() <= r.lookahead.linesAhead(now)) {
		l.prepay(now)
	}
	if r.demands[latest].perLine {
		r.rest(l, until, now)
		return holdLimit
	}
	g := gateOf(b)
	if g == nil {
		g = &gate{shared: limit.Shared}
		b.Waiters = g
	}
	if claims && (g.claimUntil <= now || g.claimant.awaitedBudget != b || !g.claimant.rank().before(l.rank())) {
		g.claimant, g.claimUntil = l, until
	}
	if limit.Key == "" {
		return r.waitAtGate(l, until, holdLimit)
	}
	r.s.wait(l, g, until)
	r.parked.shedIfCrowded(l, until-now)
	return holdLimit
}

// checkSaved has a line wait until a crash could not hide what c.spends is about to charge.
func (c *charger) checkSaved(l *line, now Instant) hold {
	r := c.route
	var own, common bool
	for i, s := range c.spends {
		limit := r.limits[i]
		if !limit.Announced() {
			return r.waitAtGate(l, Never, holdSaving)
		}
		if s.Budget.Prepaid(now, s.Cost) {
			continue
		}
		// A crash wastes credit, so only keys that are about to use it are given any.
		if r.saving.waiting.len() > r.lookahead.linesAhead(now) {
			return r.waitAtGate(l, Never, holdSaving)
		}
		s.Budget.Prepay(s.Cost)
		own, common = true, common || limit.Key == ""
	}
	if common {
		return r.waitAtGate(l, Never, holdSaving)
	}
	if own {
		r.s.wait(l, &r.saving, Never)
		return holdSaving
	}
	return holdNone
}

// writesAhead reports whether c.spends needs credit.
func (c *charger) writesAhead() bool {
	return slices.ContainsFunc(c.spends, func(s budget.Spend) bool { return s.Budget.WritesAhead(s.Cost) })
}

// charge spends c.spends.
func (c *charger) charge(now Instant) {
	c.route.state.Budgets.Charge(c.spends, now)
	if c.writesAhead() {
		c.route.lookahead.prepayNext(now)
	}
}

// Saved takes the result of storing a batch, and wakes the lines that waited for it.
func (s *Scheduler) Saved(state *checkpoint.State, batch *checkpoint.Batch, ok bool, now Instant) {
	state.Saved(batch, ok, now)
	for _, r := range s.spenders[state] {
		s.openAll(&r.saving)
		s.open(&r.gate)
		r.markDirty()
	}
}

// meter returns the Disposition of a new message that overflows a limit. Otherwise it counts the message in
// every limit that overflows, and returns nil.
func (c *charger) meter(it *Item, now Instant) *Disposition {
	r := c.route
	c.spends = c.spends[:0]
	for i, l := range r.limits {
		if l.Overflows && r.entries.ruleKnown(i, it, now) {
			n := r.demands[i].of(it)
			c.spends = append(c.spends, budget.Spend{Budget: l.Budget(n.key), Cost: n.cost})
		}
	}
	rule := r.state.Budgets.Meter(c.spends)
	if rule == nil {
		return nil
	}
	// The messages of a flood share one Disposition.
	detail, drop := rule.Overflow()
	if f := c.overflow; f == nil || f.Detail != detail || f.Drop != drop {
		c.overflow = &Disposition{Reason: message.ReasonOverflow, Detail: detail, Drop: drop}
	}
	return c.overflow
}
