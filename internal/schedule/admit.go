package schedule

import (
	"cmp"
	"fmt"

	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/message"
)

// Admit takes a classified message from the source.
func (r *Route) Admit(it *Item, now Instant) {
	isNew := r.state.Budgets.Observe(it.Sequence, Instant(it.Published.UnixNano()))
	r.arrive(it, now)
	r.markDirty()
	r.admitted++
	r.backlog++
	r.bytes += it.footprint()
	if !isNew || !r.attached {
		r.notes.recall(it)
	}
	if it.Disposition == nil {
		it.Disposition = r.judge(it, now)
	}
	if it.Disposition == nil && isNew && r.overflows {
		it.Disposition = r.charger.meter(it, now)
		if it.deadLetter() {
			// The message will not be metered again, so its overflow has to outlast a crash.
			r.notes.write(it)
		}
	}
	// A message that will never be sent ends here, unless its line's dead letters cannot be stored just now. It
	// then waits in the line, behind the dead letter that failed.
	if it.Disposition != nil && (it.Disposition.Drop || !r.keyBlocked(it.Key)) {
		it.end()
		return
	}
	// A message that has ended, or whose call is in flight already, has no time to wait for.
	mayWait := it.Disposition == nil && it.Inherited == 0
	if it.due() == 0 || !mayWait {
		if caughtUp := r.waits.catchUp(it.born, now); caughtUp || !mayWait || !it.collapses() {
			r.lines.of(it.Key).enter(it, now)
		} else {
			// An older message of its collapse key may be among those that are still being read back.
			r.waits.delay(it, it.born, now)
		}
	} else if limit := r.policy.MemoryLimit; limit > 0 && r.bytes > limit && r.lines.longest() == nil {
		it.Disposition = outOfMemory
		it.end()
	} else {
		// A message that is due already waits too, so that it follows those that were due before it.
		r.waits.delay(it, it.due(), now)
	}
	if r.policy.MemoryLimit > 0 {
		r.trim()
	}
}

// keyBlocked reports whether the key's line has a dead letter that could not be stored.
func (r *Route) keyBlocked(key string) bool {
	return len(r.deadLetterBlocked) > 0 && r.deadLetterBlocked[r.lines.Get(table.ShortKey(key))] != 0
}

// SetLag says how far the clock that stamps publish times is behind the scheduler's.
func (r *Route) SetLag(lag Instant) { r.lag = lag }

// publishLag is what to add to a publish time for the scheduler's clock. It errs on the long side, so
// that a clock that has stepped does not age a message.
func (r *Route) publishLag() Instant { return max(r.lag, r.state.Budgets.ClockShift()) }

func (r *Route) bornAt(m *message.Message) Instant {
	return Instant(m.Published.UnixNano()) + r.publishLag()
}

// arrive stamps an item that has just come into memory.
func (r *Route) arrive(it *Item, now Instant) {
	it.route, it.arrived = r, now
	it.born = max(min(r.bornAt(&it.Message), now), it.due())
}

// enter puts a message in the line for the first time.
func (l *line) enter(it *Item, now Instant) {
	r := l.route
	it.line = l
	if it.collapses() && r.collapser.enter(l, it, now) {
		return
	}
	if !r.attached && l.hasParked() && it.due() == 0 &&
		cmp.Or(cmp.Compare(r.bornAt(&it.Message), l.parked.since), cmp.Compare(it.Sequence, l.parked.firstSequence)) < 0 {
		// Before the restart, the message was in flight when those behind it were parked.
		l.putBack(it)
	} else {
		l.push(it)
	}
	if l.front.first == it {
		l.priority = it.priority
		r.s.wake(l)
	} else if l.hold == holdBatch && int(l.front.len) >= r.policy.BatchSize {
		r.s.wake(l)
	}
}

// judge returns the Disposition of a message that can no longer leave, or never could. Otherwise it
// returns nil.
func (r *Route) judge(it *Item, now Instant) *Disposition {
	if it.Inherited != 0 {
		return nil // It has left already.
	}
	if r.purges.cover(it) {
		return purged
	}
	if g := it.group(); g != nil && g.supersedes(it) {
		return superseded
	}
	if wait := r.policy.MaxWait; wait > 0 && now >= it.born+Instant(wait) {
		return &Disposition{Reason: message.ReasonExpired, Detail: "it waited longer than " + wait.String(), Drop: r.policy.DropExpired}
	}
	for i, l := range r.limits {
		if n := r.demands[i].of(it); n.cost > 1 && r.entries.ruleKnown(i, it, now) {
			if rule := l.Rule(n.key); n.cost > rule.MaxCost() {
				detail := fmt.Sprintf("it costs %d, and %s allows at most %d", n.cost, rule, rule.MaxCost())
				return &Disposition{Reason: message.ReasonCostTooHigh, Detail: detail}
			}
		}
	}
	if r.policy.Callers {
		return r.judgeCaller(it, now)
	}
	return nil
}

// sendable reports whether a waiting message could be put in a call now.
func (r *Route) sendable(it *Item, now Instant) bool {
	return it.Disposition == nil && it.Inherited == 0 && it.notBefore() <= now && r.judge(it, now) == nil && r.hours.opensAt(it, now) <= now
}

// footprint is what a message counts toward MemoryLimit.
func (it *Item) footprint() int64 { return message.Footprint(int(it.size), len(it.Header)) }

var outOfMemory = &Disposition{Reason: message.ReasonOverflow, Detail: "the source's max_bytes was reached", Drop: true}

// trim drops the longest line's newest messages until the route is within its MemoryLimit.
func (r *Route) trim() {
	for r.bytes > r.policy.MemoryLimit {
		l := r.lines.longest()
		if l == nil {
			return
		}
		items := &l.back
		if items.len == 0 {
			items = &l.front
		}
		it := items.last()
		for it.Ref != 0 && it != items.first {
			it = it.prev
		}
		if it.Ref != 0 {
			return // Only replays are left, and they are stored.
		}
		items.remove(it)
		l.resized()
		it.Disposition = outOfMemory
		it.end()
	}
}
