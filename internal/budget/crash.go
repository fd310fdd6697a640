package budget

import (
	"math"
	"time"

	"github.com/shaper/shaper/algorithms"
)

// crash is a stretch of time, from a snapshot until a restart, in which quick rules may have been spent
// without a trace in the journal.
type crash struct {
	era
	from Instant
}

const (
	// logEvery is how often the spend log of a quick limit without a key is stored while it is in use, so that
	// a rule which looks further back can follow a crash.
	logEvery = Instant(time.Second)
	// longestUnlogged adds the time for which a worker that cannot reach NATS goes on sending.
	longestUnlogged = 4 * time.Second
)

// storeLogIfDue puts the budget of a quick limit without a key in the next batch, if it has spent since the last time.
func (l *Limiter) storeLogIfDue(b *Budget, now Instant) {
	if l.Key == "" && b.rule.hidesCalls() && b.spendLog.last >= l.loggedAt && now >= l.loggedAt+logEvery {
		l.loggedAt = now
		l.set.touch(b)
	}
}

// hidesCalls reports whether r lets calls out that are not in the journal.
func (r *Rule) hidesCalls() bool { return r.covered > 0 && r.fileRefill <= shortRefill }

// assumeCrash makes b at least as spent as its rules can have left it, unwritten, at the given time.
func (b *Budget) assumeCrash(at Instant) {
	assume := func(r *Rule, state *algorithms.State) {
		if !r.hidesCalls() {
			return
		}
		if r.IsWindow() && !r.Config().FromFirstMessage {
			// Adding keeps an overdraft, which counts if the window is then made larger.
			r.Charge(state, at, r.maxCost)
		} else if worst := r.afterCrash(at); r.FreshAt(&worst) >= r.FreshAt(state) {
			*state = worst
		}
	}
	assume(b.rule, &b.state)
	if f := b.former(); f != nil {
		assume(f.rule, &f.state)
	}
}

// hiddenByCrash returns what a key is taken to have spent just before a crash, for a replay into the rule to.
// That is its last period and, for a limit without a key, all the time since its log was stored. The pace is held to
// that of to, so that a guess about a fast limit does not use up a whole quota.
func (l *Limiter) hiddenByCrash(key string, to *Rule) (slots []slot) {
	if l.crash == nil {
		return nil
	}
	r, until := l.ruleIn(l.crash.rules, key), l.crash.until
	span := r.period()
	if l.Key == "" {
		span = max(span, longestUnlogged)
	}
	switch {
	case !r.hidesCalls():
		return nil
	case r.IsWindow() && span == r.period():
		return []slot{{until, r.maxCost}}
	}
	const parts = 16
	span = min(span, time.Duration(max(until-l.crash.from, 0)))
	total := math.Ceil(span.Seconds() * min(r.perSecond(), to.perSecond()))
	for i := range parts {
		if cost := math.Ceil(total*float64(i+1)/parts) - math.Ceil(total*float64(i)/parts); cost > 0 {
			slots = append(slots, slot{until - Instant(span/parts)*Instant(parts-1-i), int64(cost)})
		}
	}
	return append(slots, slot{until, r.covered})
}

// recovered reports whether what the crash may have hidden can no longer count against any key.
func (l *Limiter) recovered(now Instant) bool {
	// The first term leaves time for SetRule to bring quick rules that were never stored.
	wait := max(2*shortRefill, l.crash.base.period())
	if now < l.crash.until+Instant(wait) {
		return false
	}
	fresh := func(key string) bool {
		b := l.newBudget(key)
		return b.rule.FreshAt(&b.state) <= now
	}
	for _, overrides := range []map[string]setting{l.overrides, l.crash.overrides} {
		for key := range overrides {
			if !fresh(key) {
				return false
			}
		}
	}
	return fresh(noOverride)
}

// noOverride stands for every key without a rule of its own. It is longer than any real key.
var noOverride = string(make([]byte, 128))
