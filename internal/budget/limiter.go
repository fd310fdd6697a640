package budget

import (
	"strings"
	"time"

	"github.com/shaper/shaper/internal/table"
)

// Limiter is the budgets of one [Limit], one for each key. It stays the same Limiter when the limit
// changes. Every key that it is given must have been through [table.ShortKey].
type Limiter struct {
	*rules
	set   *Set
	index int // in set.limiters
	// version counts changes of rules, from 1. A budget follows a change when it is next used, so a
	// change takes the same time however many budgets there are.
	version uint16

	keyRules     table.Table[keyRule]
	ruleCache    cache[ruleID, Rule]
	keyRuleCache cache[KeyRule, KeyRule]

	// removed is set once the limit has left the file.
	removed bool
	// awaited is the slowest rule that was replaced or removed lately, and so may come back.
	awaited awaited
	// crash is set for a while after a crash. Keys that have no budget then start as spent.
	crash *crash
	// loggedAt is when storeLogIfDue last had the budget stored.
	loggedAt Instant
	// earlier holds replaced rules, oldest first, and lowered the replaced rules of single keys, while
	// messages that were published under them may be unread.
	earlier []era
	lowered lowered

	budgets table.Table[*Budget]
	only    *Budget // saves a limit without a key the lookup
	tidyAt  int     // the index in budgets at which tidy goes on
	added   int     // budgets, since the last tidy
}

// awaited describes a rule that has been replaced or removed, and may come back. Until the given time, spending
// must be remembered for as long as that rule's Refill.
type awaited struct {
	Refill time.Duration `json:"refill"`
	Until  Instant       `json:"until"`
}

// await has spending remembered for a rule that has just left.
func (l *Limiter) await(r *Rule, now Instant) {
	l.awaited = awaited{max(l.awaited.Refill, r.Refill()), max(l.awaited.Until, now+Instant(r.Refill()))}
}

// adopt puts rules in force.
func (l *Limiter) adopt(rs *rules) {
	if old := l.rules; old != nil {
		if old.Overflows && rs.Overflows {
			l.earlier = append(l.earlier, era{old, rs.since})
		}
		if old.Config != rs.Config {
			l.await(old.base, rs.since)
		}
	}
	l.rules, l.version = rs, max(l.version+1, 1)
}

// Len returns the number of keys that have a budget.
func (l *Limiter) Len() int { return l.budgets.Len() }

// Announced reports whether the journal says that the limit is in use. Nothing may be charged before
// it does, or a crash would go unnoticed.
func (l *Limiter) Announced() bool { return l.set.announced }

// WriteTime returns how long the last write of the limit's journal took.
func (l *Limiter) WriteTime() time.Duration { return time.Duration(l.set.writeTime) }

// Budget returns a key's budget, in terms of the rule in force. A later Tidy may forget the budget,
// unless its Waiters are busy.
func (l *Limiter) Budget(key string) *Budget {
	b := l.only
	if b == nil {
		if b = l.budgets.Get(key); b == nil {
			b = l.newBudget(strings.Clone(key))
			l.add(b)
		}
	}
	if b.version != l.version {
		l.carry(b, l.since)
	}
	return b
}

// newBudget returns the budget of a key of which nothing is known.
func (l *Limiter) newBudget(key string) *Budget {
	if l.crash == nil {
		return &Budget{key: key, rule: l.Rule(key), version: l.version}
	}
	b := &Budget{key: key, rule: l.ruleIn(l.crash.rules, key)}
	if l.crash.base.Config() == b.rule.Config() && l.crash.base.hidesCalls() {
		// The key's own rule may be newer than the crash, so it is no evidence that calls were written ahead.
		b.rule = l.crash.base
	}
	b.assumeCrash(l.crash.until)
	l.carry(b, l.since)
	return b
}

func (l *Limiter) add(b *Budget) {
	l.budgets.Add(b)
	l.added++
	if l.Key == "" {
		l.only = b
	}
}

// follow brings a budget that is not in use up to date, unless it still waits for SetRule.
func (l *Limiter) follow(b *Budget) {
	if b.version != l.version && b.version != awaitsRule {
		l.carry(b, l.since)
	}
}

// tidy looks at some budgets, and forgets those that no longer matter. It looks at more than have been
// added, so that it keeps up with any number of keys that are used once.
func (l *Limiter) tidy(now, metered Instant) {
	if l.awaited.Until <= now {
		l.awaited = awaited{}
	}
	if l.crash != nil && l.recovered(now) {
		l.crash = nil
	}
	l.forgetEras(metered)
	n := min(tidyStep+2*l.added, l.budgets.Len())
	l.added = 0
	for range n {
		if l.tidyAt >= l.budgets.Len() {
			l.tidyAt = 0
		}
		b := l.budgets.All()[l.tidyAt]
		l.follow(b)
		b.expire(now)
		l.storeLogIfDue(b, now)
		if b.saving || l.set.isAsked(b) || b.Waiters != nil && b.Waiters.Busy() || !b.forgettable(now, metered) {
			l.tidyAt++
			continue
		}
		l.budgets.Remove(b.key)
		l.only = nil
		l.set.forget(b)
	}
}
