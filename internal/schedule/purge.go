package schedule

import (
	"time"

	"github.com/shaper/shaper/internal/table"
)

// purges says up to when waiting messages are to be dropped, for the route and for single lines.
type purges struct {
	route Instant
	lines map[string]Instant
}

var purged = &Fate{Detail: "purged", Drop: true}

func (p *purges) before(key string) Instant {
	if len(p.lines) == 0 {
		return p.route
	}
	return max(p.route, p.lines[table.ShortKey(key)])
}

func (p *purges) cover(it *Item) bool {
	before := p.before(it.Key)
	return before != 0 && Instant(it.Published.UnixNano()) <= before
}

// mayBePurged reports whether a line's first message may be covered by a purge.
func (r *Route) mayBePurged(l *line) bool {
	before := max(r.purges.route, r.purges.lines[l.key])
	return before != 0 && l.since() <= before+max(r.lag, r.state.Budgets.ClockShift())
}

// Purge drops the messages of a route, or of one line, that were published up to a time, wherever
// they wait. It can be repeated, and reports whether there is nothing left to drop.
func (r *Route) Purge(key *string, upTo time.Time, now Instant) (done bool) {
	before, lines := Instant(upTo.UnixNano()), r.lines.All()
	isNew := before > r.purges.route
	if key == nil {
		r.purges.route = max(r.purges.route, before)
	} else {
		if isNew = before > r.purges.before(*key); isNew {
			if r.purges.lines == nil {
				r.purges.lines = map[string]Instant{}
			}
			r.purges.lines[table.ShortKey(*key)] = before
		}
		lines = nil
		if l := r.lines.Get(table.ShortKey(*key)); l != nil {
			lines = []*line{l}
		}
	}
	if isNew {
		for t := range r.aside {
			if key == nil || t.line.key == table.ShortKey(*key) {
				t.hasten()
			}
		}
	}
	done = !isNew && !r.s.retries.due(now) && r.state.Budgets.ReadPast(before)
	for _, l := range lines {
		if r.mayBePurged(l) {
			if done = false; !isNew {
				break
			}
			r.s.wake(l)
		}
	}
	return done && now > before
}
