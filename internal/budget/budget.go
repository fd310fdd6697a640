package budget

import (
	"time"

	"github.com/shaper/shaper/algorithms"
)

// Budget is what one key has spent of a limit. There may be millions, so it is kept to 128 bytes.
type Budget struct {
	// Waiters is where the scheduler keeps the lines that wait for this budget. While it is busy, the budget is
	// not forgotten.
	Waiters interface{ Busy() bool }

	key      string
	rule     *Rule // the rule that state is in terms of
	state    algorithms.State
	spendLog spendLog
	meter    *meter

	// credit is what may be spent without another write, because the journal already counts it as spent. It is
	// valid until the time lapse.
	credit int64
	lapse  Instant

	change  int32  // the index in Set.pending.budgets, plus one; zero if the budget is not there
	version uint16 // the Limiter.version that rule belongs to, or awaitsRule
	saving  bool   // the budget is in a batch that is being written
	stored  bool
}

// awaitsRule is the version of a restored budget whose key had a rule from SetRule. The budget keeps that rule
// until it is used, or SetRule is called again.
const awaitsRule = 0

// Spend is what a call or a message takes from one budget.
type Spend struct {
	Budget *Budget
	Cost   int64
}

// Key returns the key that the budget belongs to.
func (b *Budget) Key() string { return b.key }

// Rule returns the rule that the budget follows.
func (b *Budget) Rule() *Rule { return b.rule }

// Next returns the earliest time, from now on, at which cost may be spent.
func (b *Budget) Next(now Instant, cost int64) Instant { return b.rule.Next(&b.state, now, cost) }

// NextWindow returns when calls can start in the fixed window after the one that a call would count in now.
func (b *Budget) NextWindow(now Instant) Instant {
	used := b.state
	b.rule.Charge(&used, now, 1)
	return b.rule.Next(&used, now, b.rule.maxCost)
}

// WritesAhead reports whether cost must be in the journal before it is spent. That is so unless every
// rule that the spending may count against is quick.
func (b *Budget) WritesAhead(cost int64) bool {
	return cost > b.rule.covered || cost > 0 && b.awaitedRefill() > shortRefill
}

// awaitedRefill returns how long spending must be remembered for the sake of rules that may return.
func (b *Budget) awaitedRefill() time.Duration {
	refill := max(b.rule.fileRefill, b.rule.limiter.awaited.Refill)
	if f := b.former(); f != nil {
		refill = max(refill, f.rule.Refill())
	}
	return refill
}

// Prepaid reports whether a crash just after charging cost would leave the charge known.
func (b *Budget) Prepaid(now Instant, cost int64) bool {
	return !b.WritesAhead(cost) || cost <= b.credit && now < b.lapse
}

// Prepay has cost written ahead with the next batch, unless a write for b is already under way.
func (b *Budget) Prepay(cost int64) { b.rule.limiter.set.ask(b, cost) }

// Charge spends cost, which Next and Prepaid have allowed.
func (b *Budget) Charge(now Instant, cost int64) {
	b.record(now, cost)
	if !b.WritesAhead(cost) {
		return
	}
	b.credit -= cost
	// Topping up early keeps a steady flow from waiting on the write. It is only worth it where a
	// block pays for several calls.
	if block := b.block(); block >= 2*cost && (b.credit <= block/2 || b.lapse-now < creditLife/4) {
		b.Prepay(cost)
	}
}

// block returns how much is written ahead at once.
func (b *Budget) block() int64 {
	if more := b.spendLog.more; b.rule.covered > 0 && more != nil {
		return more.block
	}
	return b.rule.block
}

// record counts cost wherever spending is remembered.
func (b *Budget) record(at Instant, cost int64) {
	if b.rule.limiter.ActualCost != "" && b.startsAfresh(at) {
		b.spendLog.extend().refundsFrom = at
	}
	b.rule.Charge(&b.state, at, cost)
	b.spendLog.add(at, cost, b.rule)
	if f := b.former(); f != nil {
		f.rule.absorb(&f.state, at, cost)
	}
}

// startsAfresh reports whether a charge opens a new window, or finds a bucket that has stood full. A
// bucket that refunds have filled a moment ago has not stood full.
func (b *Budget) startsAfresh(at Instant) bool {
	freshAt := b.rule.FreshAt(&b.state)
	if freshAt <= at && !b.rule.IsWindow() {
		freshAt += Instant(50 * time.Millisecond)
	}
	return freshAt <= at
}

// Adjust corrects a charge that was made to a key at chargedAt, for a limit with an ActualCost.
//
// A positive difference is owed from now on, whether or not there is room for it, and is stored with
// the next batch. A negative difference is given back only while the charge is still counted: not to
// a later window, not to a bucket that has been full since, and not under another rule.
func (l *Limiter) Adjust(key string, chargedAt Instant, difference int64, now Instant) {
	if difference == 0 || l.removed || l.set.closing {
		return
	}
	b := l.Budget(key)
	if difference > 0 {
		b.record(now, difference)
		l.set.touch(b)
		return
	}
	if more := b.spendLog.more; more != nil && more.refundsFrom <= chargedAt {
		algorithms.Refund(b.rule.Algorithm, &b.state, chargedAt, -difference, now)
		b.spendLog.refund(chargedAt, -difference)
	}
}

// expire gives up credit that has lapsed, and a former rule that is no longer awaited.
func (b *Budget) expire(now Instant) {
	if b.credit > 0 && now >= b.lapse && !b.saving {
		b.credit = 0
		b.rule.limiter.set.touch(b)
	}
	if f := b.former(); f != nil && now >= f.until {
		b.spendLog.more.former = nil
	}
}

// forgettable reports whether a new budget would serve as well as b. metered is the publish time up to which every
// message has been metered.
func (b *Budget) forgettable(now, metered Instant) bool {
	l := b.rule.limiter
	if b.credit > 0 || b.rule.FreshAt(&b.state) > now || !b.meter.fresh(metered) {
		return false
	}
	if f := b.former(); f != nil && f.rule.FreshAt(&f.state) > now {
		return false
	}
	if b.spendLog.last == 0 {
		return true
	}
	if l.Key == "" && !l.removed {
		return false // a single spend log is cheap to keep for ever
	}
	// Another algorithm may count a whole period back, which a bucket or a fixed window does not. Keeping
	// every key for that long would take much memory, so a key that has used under 1% of the rate goes sooner.
	seconds := min(100*float64(b.spendLog.since(0))/b.rule.perSecond(), b.rule.period().Seconds())
	keep := max(b.awaitedRefill(), time.Duration(seconds*float64(time.Second)))
	return now >= b.spendLog.last+Instant(keep)
}
