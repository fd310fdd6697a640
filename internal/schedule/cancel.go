package schedule

import (
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
)

// Cancel has one message dropped, in place of its next call. That holds until Uncancel, wherever the message
// is. The key of its line, and where it was last seen parked, only let that happen sooner.
func (p *Purges) Cancel(id stored.Identity, key string, parked stored.Ref, now Instant) {
	r := p.route
	if p.cancelled == nil {
		p.cancelled = map[stored.Identity]bool{}
	}
	p.cancelled[id], p.unchecked = true, len(r.waits.inMemory)
	if rec := r.parked.records[parked.Record()]; rec != nil && rec.scheduled != nil {
		r.waits.rejudge(rec.scheduled, now)
	}
	l := r.lines.only
	if l == nil {
		l = r.lines.Get(table.ShortKey(key))
	}
	if l != nil {
		l.visit(taskWake|taskRejudge, r.waits.lastNumber, sweepStep, now)
	}
}

// DropCancelled looks through a bounded number of the messages that wait in memory for a time, and drops
// the cancelled ones, whose time may be months away. It reports whether it has more to look through.
func (p *Purges) DropCancelled(now Instant) (more bool) {
	r := p.route
	// From the last, so that a removal, which moves the last wait, hides none.
	for range walkStep {
		p.unchecked = min(p.unchecked, len(r.waits.inMemory))
		if p.unchecked == 0 {
			return false
		}
		p.unchecked--
		if t := r.waits.inMemory[p.unchecked]; p.cancelled[t.item.Identity()] {
			r.waits.rejudge(t, now)
		}
	}
	return true
}

// Uncancel forgets a Cancel.
func (p *Purges) Uncancel(id stored.Identity) { delete(p.cancelled, id) }

// Empty reports whether every message that was published up to a time has been settled.
func (r *Route) Empty(upTo Instant) bool { return r.backlog == 0 && r.state.Budgets.ReadPast(upTo) }

// Identity tells the message from every other of its route.
func (it *Item) Identity() stored.Identity {
	return stored.Identity{Sequence: it.Sequence, Published: it.Published.UnixNano()}
}
