package schedule

import (
	"fmt"
	"slices"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/internal/timing"
	"github.com/shaper/shaper/message"
)

// This file is for routes whose Policy has Callers. There each item stands for a request that waits
// for its answer. It is never parked or retried, it can leave, and it is refused as soon as its turn
// is known to come too late.

// Class is what a Classifier has worked out for a message. It can be sent to another worker, and
// given to an item there that has no headers or body.
type Class struct {
	Key      string
	Priority int32
	// Keys and Costs have an element for each of the classifier's demands.
	Keys  []string
	Costs []int64
	// Zone is empty unless the message names the zone of the route's hours.
	Zone string
}

// Class returns the class of an item that has been classified.
func (it *Item) Class() Class {
	c := Class{Key: table.ShortKey(it.Key), Priority: it.priority}
	for _, n := range it.needs {
		c.Keys, c.Costs = append(c.Keys, n.key), append(c.Costs, n.cost)
	}
	if it.timing != nil && it.timing.zone != nil {
		c.Zone = it.timing.zone.String()
	}
	return c
}

// Apply is Classify for an item whose class is known. It reports false if the class cannot have come
// from a Classifier like c.
func (c *Classifier) Apply(it *Item, class Class) bool {
	if len(class.Keys) != len(c.demands) || len(class.Costs) != len(c.demands) {
		return false
	}
	if c.timing.timezone != nil {
		zone, err := timing.Zone(class.Zone)
		if err != nil {
			return false
		}
		it.timing = &itemTiming{zone: zone}
	}
	it.Key, it.priority, it.needs = class.Key, class.Priority, make([]need, len(c.demands))
	for i := range it.needs {
		it.needs[i] = need{class.Keys[i], max(class.Costs[i], 0)}
	}
	return true
}

// Shape returns what NewClassifier was given.
func (c *Classifier) Shape() Shape { return c.shape }

// AdmitCaller is Admit for a caller. One whose call is in flight already goes ahead of those that wait.
func (r *Route) AdmitCaller(it *Item, now Instant) {
	r.Admit(it, now)
	if l := it.line; it.Inherited != 0 && l != nil && !it.departed {
		l.take(it)
		l.putFirst(it)
		r.s.wake(l)
	}
}

// Withdraw ends a caller that waits in its line, at no charge. It does nothing to any other.
func (it *Item) Withdraw(d *Disposition) {
	l := it.line
	if l == nil || it.departed {
		return
	}
	if l.front.first == it {
		l.route.s.wake(l)
	}
	l.take(it)
	it.Disposition = d
	it.end()
}

// ActualCosts returns the sums by which the call's answer may correct its charges.
func (c *Call) ActualCosts() (texts []string) {
	for _, e := range c.estimates {
		texts = append(texts, e.actual.String())
	}
	return texts
}

// concludeCaller takes the answer to a caller's one call. Whatever the receiver says reaches the caller,
// so only a call with no answer at all is not delivered.
func (x *answerer) concludeCaller(l *line, call receiver.Call, it *Item, a *message.Answer, now Instant) {
	x.keepPause(l, x.route.receiver.Answered(&l.receiver, call, a, &receiver.History{}, false, now))
	it.Attempts++
	if a.Status == 0 && a.Outcome != message.Delivered {
		it.Disposition = &Disposition{Reason: message.ReasonNoAnswer, Detail: a.Detail, Drop: true}
	}
	it.end()
}

// judgeCaller returns the Disposition of a caller whose call cannot start within MaxWait, or else nil.
func (r *Route) judgeCaller(it *Item, now Instant) *Disposition {
	at, why := r.earliestStart(it, it.line == nil, now)
	if at <= it.born+Instant(r.policy.MaxWait) {
		return nil
	}
	detail := fmt.Sprintf("it cannot start within %s, because of %s", r.policy.MaxWait, why)
	return &Disposition{Reason: message.ReasonExpired, Detail: detail, Drop: true}
}

// RetryAfter returns how long a caller like one that was refused would wait at least, if it came now.
func (r *Route) RetryAfter(it *Item, now Instant) time.Duration {
	at, _ := r.earliestStart(it, true, now)
	return time.Duration(at - now)
}

// cause is what puts off a caller's turn, where no limit does.
type cause string

func (c cause) String() string { return string(c) }

// earliestStart returns a time before which a caller's call cannot start, and what sets that time. If
// last is set, the caller stands behind all that are in its line, and they are taken to stay.
func (r *Route) earliestStart(it *Item, last bool, now Instant) (at Instant, why fmt.Stringer) {
	hold, ahead := r.receiver.CheckRoute(now), 0
	if l := r.lines.Get(table.ShortKey(it.Key)); l != nil {
		if own := r.receiver.Check(&l.receiver, now); own.Until != Never && (own.Until > hold.Until || hold.Until == Never) {
			hold = own
		}
		if last {
			ahead = l.inMemory()
		}
	}
	at, why = now, cause("a pause that the API asked for")
	if hold.Until != Never && (hold.Reason == receiver.Throttled || hold.Reason == receiver.Quota) {
		at = max(at, hold.Until)
	}
	if opens := r.hours.opensAt(it, at); opens > at && opens != Never {
		at, why = opens, cause("the route's hours")
	}
	for i, limit := range r.limits {
		d := &r.demands[i]
		n, others := d.of(it), int64(0)
		// A refund can bring a turn forward, and an entry that is still to come can change the rule.
		if d.actual != nil && (ahead > 0 || r.callsUnder(limit) > 0) || !r.entries.ruleKnown(i, it, now) {
			continue
		}
		if !d.cost.Varies() && (d.key == nil || d.perLine) {
			others = int64(ahead) * n.cost
		}
		b := limit.Budget(n.key)
		if next := nextAfter(b, others, n.cost, now); next > at && next < algorithms.Never {
			at, why = next, b.Rule()
		}
	}
	return at, why
}

// callsUnder counts the calls in flight of every route that spends from a limit.
func (r *Route) callsUnder(limit *budget.Limiter) (calls int) {
	for spender := range r.spenders() {
		if slices.Contains(spender.limits, limit) {
			calls += spender.receiver.Calls()
		}
	}
	return calls
}

// nextAfter returns a time before which a budget cannot pay cost, if it must pay others first.
func nextAfter(b *budget.Budget, others, cost int64, now Instant) Instant {
	rule := b.Rule()
	c, most, total := rule.Config(), rule.MaxCost(), others+cost
	paying := func(n int64) Instant { return Instant(min(float64(n)/c.Rate.PerSecond(), 1e9) * float64(time.Second)) }
	switch {
	case others == 0 || cost > most:
		return b.Next(now, cost)
	case c.Kind == algorithms.LeakyBucket:
		return b.Next(now, cost) + paying(others)
	case total <= most:
		return b.Next(now, total)
	case c.Kind == algorithms.TokenBucket:
		return b.Next(now, most) + paying(total-most)
	}
	whole := (total - 1) / most * most // what fills whole windows
	next := b.Next(now, total-whole)
	if c.Kind == algorithms.FixedWindow && next <= now {
		// The present window has room for the rest.
		return b.NextWindow(now) + paying(whole-most)
	}
	return next + paying(whole)
}
