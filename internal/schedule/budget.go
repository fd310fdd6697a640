package schedule

import (
	"strings"

	"github.com/shaper/shaper/algorithms"
)

// limit is the budgets of one Limit.
type limit struct {
	*rules
	ledger *Ledger
	index  int // in the ledger

	// dormant is set once the limit has left the file. What was spent is kept until it is fresh, in
	// case the limit comes back.
	dormant bool
	// earlier holds replaced rules, oldest first, while messages published under them may be unread.
	earlier []era
	// crashed is set after a crash, while keys without a budget must start as spent.
	crashed *era

	budgets table[*budget]
	hand    int     // where tidy goes on
	only    *budget // spares a limit without a key the lookup
}

// era is rules that were in force until a time.
type era struct {
	*rules
	until Instant
}

// budget is what one key has spent of a limit.
type budget struct {
	key   string
	rule  *rule // the one that state is in terms of
	state algorithms.State

	// credit may be spent until lapse without another write: the stored record counts it as spent.
	credit int64
	lapse  Instant

	meter *meter
	gate  *gate

	change position // in the ledger's next batch
	saving bool     // it is in a batch that is being written
	stored bool
}

func (b *budget) name() string { return b.key }

// budget returns a key's budget, in terms of the rules in force.
func (l *limit) budget(key string) *budget {
	b := l.only
	if b == nil {
		if b = l.budgets.get(key); b == nil {
			b = l.add(key)
		}
	}
	l.follow(b)
	return b
}

func (l *limit) add(key string) *budget {
	b := &budget{key: strings.Clone(key), rule: l.of(key)}
	if l.crashed != nil {
		b.rule = l.crashed.of(key)
		b.state = b.rule.afterCrash(l.crashed.until)
	}
	l.budgets.add(b)
	if l.Key == "" {
		l.only = b
	}
	return b
}

// follow carries what b has spent over to the rules in force.
func (l *limit) follow(b *budget) {
	if b.rule.retired {
		l.carry(b)
	}
}

func (l *limit) carry(b *budget) {
	to := l.of(b.key)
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

// paid reports whether a crash just after charging cost would leave the charge known.
func (b *budget) paid(now Instant, cost int64) bool {
	return cost <= b.rule.covered || cost <= b.credit && now < b.lapse
}

func (l *limit) charge(b *budget, now Instant, cost int64) {
	b.rule.Charge(&b.state, now, cost)
	if cost <= b.rule.covered {
		return
	}
	b.credit -= cost
	// Topping up early keeps a steady flow from waiting on the write. It is only worth it where a
	// block pays for several calls.
	if block := b.rule.block; block >= 2*cost && (b.credit < block/2 || b.lapse-now < creditLife/4) {
		l.ledger.ask(l, b, cost)
	}
}

// tidy looks at up to n budgets, and forgets those that equal fresh ones.
func (l *limit) tidy(now, metered Instant, n int) {
	for n = min(n, len(l.budgets.all)); n > 0; n-- {
		if l.hand >= len(l.budgets.all) {
			l.hand = 0
		}
		b := l.budgets.all[l.hand]
		l.follow(b)
		if b.credit > 0 && now >= b.lapse && !b.saving {
			b.credit = 0
			l.ledger.touch(l, b)
		}
		if b.change != 0 || b.saving || b.gate.busy() || !b.fresh(now, metered) {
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

func (b *budget) fresh(now, metered Instant) bool {
	return b.credit == 0 && b.rule.FreshAt(&b.state) <= now && b.meter.fresh(metered)
}

func (l *limit) forget(b *budget) {
	l.budgets.remove(b.key)
	l.only = nil
	if b.stored {
		l.ledger.storedBudgets--
	}
}

// recovered reports whether what a crash may have spent is fresh again, for every key.
func (l *limit) recovered(now Instant) bool {
	fresh := func(from, to *rule) bool {
		s := from.afterCrash(l.crashed.until)
		s = algorithms.Carry(from.Algorithm, to.Algorithm, &s, l.crashed.until)
		return to.FreshAt(&s) <= now
	}
	for _, overrides := range []map[string]*rule{l.overrides, l.crashed.overrides} {
		for key := range overrides {
			if !fresh(l.crashed.of(key), l.of(key)) {
				return false
			}
		}
	}
	return fresh(l.crashed.base, l.base)
}
