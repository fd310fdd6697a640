package schedule

import (
	"slices"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/message"
)

// gateOf returns the gate at which lines wait for a budget, or nil if none has had to.
func gateOf(b *budget.Budget) *gate {
	g, _ := b.Waiters.(*gate)
	return g
}

// checkLimits has a line wait for the budget in r.spends that answers latest, if any is not ready.
func (r *Route) checkLimits(l *line, now Instant) hold {
	latest, until, claims := -1, now, false
	for i, s := range r.spends {
		b := s.Budget
		next, own := b.Next(now, s.Cost), true
		if g := gateOf(b); next <= now && g != nil && g.claimUntil > now && g.claimant.blocker == b && g.claimant.rank().before(l.rank()) {
			// Nothing wakes another route's lines if the claimant goes away, so they look again.
			next, own = min(g.claimUntil, now+Instant(time.Second)), false
		}
		if next > until {
			latest, until, claims = i, next, own
		}
	}
	if latest < 0 {
		return holdNone
	}
	b, limit := r.spends[latest].Budget, r.limits[latest]
	l.blocker = b
	if until <= now+prepayWithin && r.writesAhead() && (r.demands[latest].perLine || r.gate.waiting.len() <= r.linesAhead(now)) {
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
	if claims && (g.claimUntil <= now || g.claimant.blocker != b || !g.claimant.rank().before(l.rank())) {
		g.claimant, g.claimUntil = l, until
	}
	if limit.Key == "" {
		return r.block(l, until, holdLimit)
	}
	r.s.wait(l, g, until)
	r.shedIfCrowded(l, until-now)
	return holdLimit
}

// checkSaved has a line wait until a crash could not hide what r.spends is about to charge.
func (r *Route) checkSaved(l *line, now Instant) hold {
	var own, common bool
	for i, s := range r.spends {
		limit := r.limits[i]
		if !limit.Announced() {
			return r.block(l, Never, holdSaving)
		}
		if s.Budget.Prepaid(now, s.Cost) {
			continue
		}
		// A crash wastes credit, so only keys that are about to use it are given any.
		if r.saving.waiting.len() > r.linesAhead(now) {
			return r.block(l, Never, holdSaving)
		}
		s.Budget.Prepay(s.Cost)
		own, common = true, common || limit.Key == ""
	}
	if common {
		return r.block(l, Never, holdSaving)
	}
	if own {
		r.s.wait(l, &r.saving, Never)
		return holdSaving
	}
	return holdNone
}

// writesAhead reports whether r.spends needs credit.
func (r *Route) writesAhead() bool {
	return slices.ContainsFunc(r.spends, func(s budget.Spend) bool { return s.Budget.WritesAhead(s.Cost) })
}

// charge spends r.spends.
func (r *Route) charge(now Instant) {
	r.state.Budgets.Charge(r.spends, now)
	if r.writesAhead() {
		r.prepayNext(now)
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
func (r *Route) meter(it *Item, now Instant) *Disposition {
	r.spends = r.spends[:0]
	for i, l := range r.limits {
		if l.Overflows && r.ruleKnown(i, it, now) {
			n := r.demands[i].of(it)
			r.spends = append(r.spends, budget.Spend{Budget: l.Budget(n.key), Cost: n.cost})
		}
	}
	rule := r.state.Budgets.Meter(r.spends)
	if rule == nil {
		return nil
	}
	// The messages of a flood share one Disposition.
	detail, drop := rule.Overflow()
	if f := r.overflow; f == nil || f.Detail != detail || f.Drop != drop {
		r.overflow = &Disposition{Reason: message.ReasonOverflow, Detail: detail, Drop: drop}
	}
	return r.overflow
}
