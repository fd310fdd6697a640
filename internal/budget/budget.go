package budget

import (
	"strings"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/table"
)

// Limiter is the budgets of one Limit.
type Limiter struct {
	*rules
	set   *Set
	index int // in the set

	// dormant is set once the limit has left the file. What was spent is kept until it is fresh, in
	// case the limit comes back.
	dormant bool
	// earlier holds replaced rules, oldest first, while messages published under them may be unread.
	earlier []era
	// crashed is set after a crash, while keys without a budget must start as spent.
	crashed *era

	budgets table.Table[*Budget]
	hand    int     // where tidy goes on
	only    *Budget // spares a limit without a key the lookup
}

// era is rules that were in force until a time.
type era struct {
	*rules
	until Instant
}

// Budget is what one key has spent of a limit.
type Budget struct {
	key   string
	rule  *Rule // the one that state is in terms of
	state algorithms.State

	// credit may be spent until lapse without another write: the stored record counts it as spent.
	credit int64
	lapse  Instant

	meter *meter
	// Waiters is for the caller, to keep whoever waits for this budget. A Budget is not forgotten
	// while its Waiters are busy.
	Waiters interface{ Busy() bool }

	change int32 // in the set's next batch
	saving bool  // it is in a batch that is being written
	stored bool
}

// Key returns the key that the budget belongs to.
func (b *Budget) Key() string { return b.key }

// adopt puts rules in force.
func (l *Limiter) adopt(rs *rules) {
	l.rules, rs.base.limiter = rs, l
	for _, r := range rs.overrides {
		r.limiter = l
	}
}

// Len returns the number of keys that the limiter remembers.
func (l *Limiter) Len() int { return l.budgets.Len() }

// Announced reports whether the journal says that the limit is in use. Nothing may be charged before,
// or a crash would go unnoticed.
func (l *Limiter) Announced() bool { return l.set.announced }

// Budget returns a key's budget, in terms of the rules in force.
func (l *Limiter) Budget(key string) *Budget {
	b := l.only
	if b == nil {
		if b = l.budgets.Get(key); b == nil {
			b = l.add(key)
		}
	}
	l.follow(b)
	return b
}

func (l *Limiter) add(key string) *Budget {
	b := &Budget{key: strings.Clone(key), rule: l.Rule(key)}
	if l.crashed != nil {
		b.rule = l.crashed.Rule(key)
		b.state = b.rule.afterCrash(l.crashed.until)
	}
	l.budgets.Add(b)
	if l.Key == "" {
		l.only = b
	}
	return b
}

// follow carries what b has spent over to the rules in force.
func (l *Limiter) follow(b *Budget) {
	if b.rule.retired {
		l.carry(b)
	}
}

func (l *Limiter) carry(b *Budget) {
	to := l.Rule(b.key)
	if to.Config() != b.rule.Config() {
		b.state = algorithms.Carry(b.rule.Algorithm, to.Algorithm, &b.state, l.since)
		// A quick bucket that has been made smaller is at worst empty. Paying off all that the larger
		// one let out would stall the route for many times either's period.
		if to.Config().Kind == algorithms.TokenBucket && to.covered > 0 {
			if empty := to.afterCrash(l.since); to.FreshAt(&empty) < to.FreshAt(&b.state) {
				b.state = empty
			}
		}
		b.credit = min(b.credit, to.block)
	}
	b.rule = to
}

// Rule returns the rule that the budget follows.
func (b *Budget) Rule() *Rule { return b.rule }

// Next returns the earliest time, from now on, at which cost may be spent.
func (b *Budget) Next(now Instant, cost int64) Instant { return b.rule.Next(&b.state, now, cost) }

// Prepay has cost written ahead with the next batch, unless a write for b is already under way.
func (b *Budget) Prepay(cost int64) { b.rule.limiter.set.ask(b.rule.limiter, b, cost) }

// Prepaid reports whether a crash just after charging cost would leave the charge known.
func (b *Budget) Prepaid(now Instant, cost int64) bool {
	return cost <= b.rule.covered || cost <= b.credit && now < b.lapse
}

// Charge spends cost, which Next and Prepaid have allowed.
func (b *Budget) Charge(now Instant, cost int64) {
	b.rule.Charge(&b.state, now, cost)
	if cost <= b.rule.covered {
		return
	}
	b.credit -= cost
	// Topping up early keeps a steady flow from waiting on the write. It is only worth it where a
	// block pays for several calls.
	if block := b.rule.block; block >= 2*cost && (b.credit < block/2 || b.lapse-now < creditLife/4) {
		b.Prepay(cost)
	}
}

// tidy looks at up to n budgets, and forgets those that equal fresh ones.
func (l *Limiter) tidy(now, metered Instant, n int) {
	for n = min(n, l.budgets.Len()); n > 0; n-- {
		if l.hand >= l.budgets.Len() {
			l.hand = 0
		}
		b := l.budgets.All()[l.hand]
		l.follow(b)
		if b.credit > 0 && now >= b.lapse && !b.saving {
			b.credit = 0
			l.set.touch(l, b)
		}
		if b.change != 0 || b.saving || b.Waiters != nil && b.Waiters.Busy() || !b.fresh(now, metered) {
			l.hand++
			continue
		}
		l.forget(b)
	}
	for len(l.earlier) > 0 && l.earlier[0].until <= metered {
		l.earlier = l.earlier[1:]
	}
	if l.crashed != nil && l.recovered(now) {
		l.crashed = nil
	}
}

func (b *Budget) fresh(now, metered Instant) bool {
	return b.credit == 0 && b.rule.FreshAt(&b.state) <= now && b.meter.fresh(metered)
}

func (l *Limiter) forget(b *Budget) {
	l.budgets.Remove(b.key)
	l.only = nil
	if b.stored {
		l.set.storedBudgets--
	}
}

// recovered reports whether what a crash may have spent is fresh again, for every key.
func (l *Limiter) recovered(now Instant) bool {
	fresh := func(from, to *Rule) bool {
		s := from.afterCrash(l.crashed.until)
		s = algorithms.Carry(from.Algorithm, to.Algorithm, &s, l.crashed.until)
		return to.FreshAt(&s) <= now
	}
	for _, overrides := range []map[string]*Rule{l.overrides, l.crashed.overrides} {
		for key := range overrides {
			if !fresh(l.crashed.Rule(key), l.Rule(key)) {
				return false
			}
		}
	}
	return fresh(l.crashed.base, l.base)
}
