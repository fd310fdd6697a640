package budget

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/shaper/shaper/algorithms"
)

// former is a budget's state under a rule that has been replaced. It is charged along with the budget
// until a time, so that the rule is exact if it returns, as it does when a temporary rate ends.
type former struct {
	rule  *Rule
	state algorithms.State
	// since is when the rule was replaced, and until is when it is no longer awaited.
	since, until Instant
}

func (b *Budget) former() *former {
	if b.spendLog.more == nil {
		return nil
	}
	return b.spendLog.more.former
}

// carry restates what b has spent in terms of the rule in force, which took over at the given time.
func (l *Limiter) carry(b *Budget, at Instant) {
	from, to := b.rule, l.Rule(b.key)
	b.version = l.version
	if from.Config() == to.Config() {
		b.rule = to
		return
	}
	var state algorithms.State
	if to.IsWindow() {
		state = b.asWindow(to, at)
	} else {
		state = b.asBucket(to, at)
	}

	// Of the two rules that may return, the one that would remember for longer is kept.
	kept := b.former()
	if kept != nil && kept.rule.Config() == to.Config() {
		kept = nil
	}
	freshAt := from.FreshAt(&b.state)
	sameWindow := to.seesAllOf(from) && from.seesAllOf(to)
	if freshAt > at && !sameWindow && (kept == nil || freshAt > kept.rule.FreshAt(&kept.state)) {
		kept = &former{from, b.state, at, max(freshAt, at+Instant(from.Refill()))}
	}
	if kept != nil || b.spendLog.more != nil {
		more := b.spendLog.extend()
		more.former, more.refundsFrom = kept, max(at, b.spendLog.last+1)
	}
	b.rule, b.state, b.credit = to, state, min(b.credit, to.block)
}

// seesAllOf reports whether r is a window whose state holds every call that the window other counts.
func (r *Rule) seesAllOf(other *Rule) bool {
	a, b := r.Config(), other.Config()
	if a.Kind == algorithms.SlidingWindow && b.Kind == algorithms.SlidingWindow {
		return r.Refill() >= other.Refill()
	}
	return a.Kind == algorithms.FixedWindow && b.Kind == algorithms.FixedWindow && r.Refill() == other.Refill() &&
		a.Timezone == b.Timezone && a.FromFirstMessage == b.FromFirstMessage
}

// asWindow returns b's spending as a state of the window to. It uses the spend log only if no state
// holds the calls exactly.
func (b *Budget) asWindow(to *Rule, at Instant) algorithms.State {
	if f := b.former(); f != nil && f.rule.seesAllOf(to) {
		return algorithms.Carry(f.rule.Algorithm, to.Algorithm, &f.state, at)
	}
	if b.rule.seesAllOf(to) {
		return algorithms.Carry(b.rule.Algorithm, to.Algorithm, &b.state, at)
	}
	var state algorithms.State
	slots := b.spending(to)
	for _, s := range slots {
		if !to.Config().FromFirstMessage {
			to.Charge(&state, s.at, s.cost)
		} else if s.at > at-Instant(to.Refill()) {
			// There is no telling when such a window would have opened, so it ends as late as it could.
			to.Charge(&state, slots[len(slots)-1].at, s.cost)
		}
	}
	return state
}

// asBucket returns b's spending as a state of the bucket to. Of two estimates, it takes the one that allows less:
// what is still owed under the old rule, and the state that to would have if it had always been the rule.
func (b *Budget) asBucket(to *Rule, at Instant) algorithms.State {
	state := b.owing(b.rule, &b.state, to, at)
	consider := func(other algorithms.State) {
		if to.fullAt(&other) > to.fullAt(&state) {
			state = other
		}
	}
	f := b.former()
	if f != nil && f.rule.Config() == to.Config() {
		consider(f.state)
		return state
	}
	if f != nil && b.spendLog.last <= f.since {
		// No call has left under the rule in between, so passing through it must forgive nothing.
		consider(b.owing(f.rule, &f.state, to, at))
	}
	var along algorithms.State
	for _, s := range b.spending(to) {
		if to.is(algorithms.LeakyBucket) {
			s.cost = 1 // a slot's total says nothing of the cost of its last call
		}
		to.absorb(&along, s.at, s.cost)
	}
	consider(along)
	return state
}

// owing converts spent, a state of the rule from, to a state of the bucket to.
func (b *Budget) owing(from *Rule, spent *algorithms.State, to *Rule, at Instant) (state algorithms.State) {
	if from.is(algorithms.FixedWindow) {
		// A fixed window has only a total. The spend log says when that was spent.
		for _, s := range b.spending(to) {
			if s.at > at-Instant(from.Refill()) {
				to.Charge(&state, s.at, s.cost)
			}
		}
	} else {
		state = algorithms.Carry(from.Algorithm, to.Algorithm, spent, at)
	}
	// Paying off all that a faster rule let out could take many times either's period. Nothing is owed
	// past the time from which the old rule would itself allow whatever the new one lets out.
	forgiven := max(from.FreshAt(spent), at)
	if from.perSecond() < to.perSecond() {
		// This binds only if the old rule was overdrawn by calls that a third rule allowed.
		forgiven += Instant(from.Refill())
	} else if !from.IsWindow() {
		forgiven = from.Next(spent, at, 1)
	}
	if empty := to.emptyUntil(forgiven, at); to.fullAt(&empty) < to.fullAt(&state) {
		return empty
	}
	return state
}

// emptyUntil returns the state of a bucket that starts to refill at until. It is made of calls that
// are no later than now, so that a faster rule which comes later can pay them off sooner.
func (r *Rule) emptyUntil(until, now Instant) algorithms.State {
	calls := math.Ceil(time.Duration(until-now).Seconds() * r.perSecond())
	at := until - Instant(calls/r.perSecond()*float64(time.Second))
	state := algorithms.Spent(r.Algorithm, at)
	r.Charge(&state, at, int64(min(calls, maxTotal)))
	return state
}

// spending returns b's spend log, with what a crash may have hidden, for a replay into the rule to.
func (b *Budget) spending(to *Rule) []slot {
	slots := append(b.spendLog.all(), b.rule.limiter.hiddenByCrash(b.key, to)...)
	slices.SortStableFunc(slots, func(a, b slot) int { return cmp.Compare(a.at, b.at) })
	return slots
}

// absorb charges a state of r with a cost that another rule allowed. That leaves a bucket at worst
// empty: calls that were within the limit of their time are no debt.
func (r *Rule) absorb(state *algorithms.State, at Instant, cost int64) {
	if r.Next(state, at, cost) <= at || r.IsWindow() {
		r.Charge(state, at, cost)
	} else if empty := algorithms.Spent(r.Algorithm, at); r.fullAt(&empty) > r.fullAt(state) {
		*state = empty
	}
}

// fullAt returns when a bucket could next let out its largest cost. Unlike FreshAt, it does not wait
// for a warm bucket to cool.
func (r *Rule) fullAt(state *algorithms.State) Instant { return r.Next(state, 0, r.maxCost) }
