package schedule

import (
	"cmp"
	"fmt"

	"github.com/shaper/shaper/message"
)

// SetLag says how far the clock that stamps publish times is behind the scheduler's.
func (r *Route) SetLag(lag Instant) { r.lag = lag }

// arrive stamps an item that has just come into memory.
func (r *Route) arrive(it *Item, now Instant) {
	it.route, it.arrived = r, now
	it.born = min(r.bornAt(&it.Message), now)
}

// bornAt errs on the late side, so that a clock that has stepped does not age a message.
func (r *Route) bornAt(m *message.Message) Instant {
	return Instant(m.Published.UnixNano()) + max(r.lag, r.state.Budgets.ClockShift())
}

// Admit takes a classified message from the source.
func (r *Route) Admit(it *Item, now Instant) {
	isNew := r.state.Budgets.Observe(it.Sequence, Instant(it.Published.UnixNano()))
	r.arrive(it, now)
	r.Stir()
	r.backlog++
	r.bytes += it.footprint()
	if !isNew || !r.attached {
		r.recall(it)
	}
	if it.Fate == nil {
		it.Fate = r.judge(it, now)
	}
	if it.Fate == nil && isNew && r.overflows {
		if it.Fate = r.meter(it); it.Fate != nil && !it.Fate.Drop {
			// It will not be metered again, so the verdict has to outlast a crash.
			r.note(it)
		}
	}
	if it.Fate != nil && (it.Fate.Drop || !r.isJammed(it.Key)) {
		r.end(it)
		return
	}
	r.enter(r.line(it.Key), it)
	if r.policy.MemoryLimit > 0 {
		r.trim()
	}
}

// enter puts a message from the source in its line.
func (r *Route) enter(l *line, it *Item) {
	if it.line = l; !r.attached && l.split() &&
		cmp.Or(cmp.Compare(r.bornAt(&it.Message), l.parkedSince), cmp.Compare(it.Sequence, l.foundSequence)) < 0 {
		// It was in flight when those behind it were parked.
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

// judge returns the fate of a message that can no longer leave, or never could.
func (r *Route) judge(it *Item, now Instant) *Fate {
	if r.purges.cover(it) {
		return purged
	}
	if wait := r.policy.MaxWait; wait > 0 && now >= it.born+Instant(wait) {
		return &Fate{Reason: message.ReasonExpired, Detail: "it waited longer than " + wait.String(), Drop: r.policy.DropExpired}
	}
	for i, l := range r.limits {
		if n := r.demands[i].of(it); n.cost > 1 {
			if rule := l.Rule(n.key); n.cost > rule.MaxCost() {
				return &Fate{Reason: message.ReasonCostTooHigh, Detail: fmt.Sprintf("it costs %d, and %s allows at most %d", n.cost, rule, rule.MaxCost())}
			}
		}
	}
	return nil
}

// footprint is what a message counts toward MemoryLimit. The least keeps tiny messages from using
// many times that in overhead.
func (it *Item) footprint() int64 { return max(int64(it.size), 128) }

var outOfMemory = &Fate{Reason: message.ReasonOverflow, Detail: "the source's max_bytes was reached", Drop: true}

// trim drops the longest line's newest until the route is within its MemoryLimit.
func (r *Route) trim() {
	for r.bytes > r.policy.MemoryLimit {
		l := r.longest()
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
			return // only replays are left, and they are stored
		}
		items.remove(it)
		l.resized()
		it.Fate = outOfMemory
		r.end(it)
	}
}

// longest returns the line with most in memory or, among very many, one with over half of that.
func (r *Route) longest() *line {
	for size := len(r.bySize) - 1; size > 0; size-- {
		var best *line
		for _, l := range r.bySize[size][max(len(r.bySize[size])-32, 0):] {
			if best == nil || l.front.len+l.back.len >= best.front.len+best.back.len {
				best = l
			}
		}
		if best != nil {
			return best
		}
	}
	return nil
}
