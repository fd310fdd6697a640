package schedule

import (
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
)

// Cancel has one message dropped, in place of its next call. That holds until Uncancel, wherever the message
// is. The key of its line, and where it was last seen parked, only let that happen sooner.
func (r *Route) Cancel(id stored.Identity, key string, parked stored.Ref, now Instant) {
	if r.purges.cancelled == nil {
		r.purges.cancelled = map[stored.Identity]bool{}
	}
	r.purges.cancelled[id] = true
	if rec := r.parked.records[parked.Record()]; rec != nil && rec.scheduled != nil {
		r.waits.recall(rec.scheduled, now)
	}
	l := r.lines.only
	if l == nil {
		l = r.lines.Get(table.ShortKey(key))
	}
	if l != nil {
		l.visit(taskWake|taskRecall, r.waits.lastNumber, sweepStep, now)
	}
}

// Uncancel forgets a Cancel.
func (r *Route) Uncancel(id stored.Identity) { delete(r.purges.cancelled, id) }

// Empty reports whether every message that was published up to a time has been settled.
func (r *Route) Empty(upTo Instant) bool { return r.backlog == 0 && r.state.Budgets.ReadPast(upTo) }

// Identity tells the message from every other of its route.
func (it *Item) Identity() stored.Identity {
	return stored.Identity{Sequence: it.Sequence, Published: it.Published.UnixNano()}
}
