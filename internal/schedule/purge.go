package schedule

import (
	"math"
	"time"

	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/message"
)

// Purges drops the waiting messages that an operator no longer wants: those of a route, of a line, or single ones.
type Purges struct {
	route *Route
	// all and lines say up to when messages are to be dropped, for the route and for single lines.
	all   Instant
	lines map[string]Instant
	// cancelled has the single messages that are to be dropped.
	cancelled map[stored.Identity]bool
	// unchecked is how many of the waits in memory may still hold a cancelled message.
	unchecked int
	// found is set when a sweep meets a line that may still have a message to drop. checking is set
	// while a sweep is under way that began after the source had handed over all that is to be dropped.
	found, checking bool
}

// Purges returns the means to drop the route's waiting messages.
func (r *Route) Purges() *Purges { return &r.purges }

var purged = &Disposition{Reason: message.ReasonPurged, Detail: "an operator purged it", Drop: true}

// before takes a key that has been through table.ShortKey.
func (p *Purges) before(key string) Instant { return max(p.all, p.lines[key]) }

func (p *Purges) cover(it *Item) bool {
	if len(p.cancelled) > 0 && p.cancelled[it.Identity()] {
		return true
	}
	before := p.all
	if len(p.lines) > 0 {
		before = p.before(table.ShortKey(it.Key))
	}
	return before != 0 && Instant(it.Published.UnixNano()) <= before
}

// mayCover reports whether the line's first message may be covered by a purge.
func (p *Purges) mayCover(l *line) bool {
	before := p.before(l.key)
	return before != 0 && l.since() <= before+p.route.publishLag()
}

// Purge drops the messages of a route, or of one line, that were published up to a time, wherever they
// wait. The engine repeats it until it reports that nothing is left to drop.
func (p *Purges) Purge(key *string, upTo time.Time, now Instant) (done bool) {
	r := p.route
	before := Instant(upTo.UnixNano())
	// Until these hold, more may turn up.
	settled := now > before && r.state.Budgets.ReadPast(before) && r.waits.toRejudge == 0
	if key != nil {
		return p.purgeLine(table.ShortKey(*key), before, now) && settled
	}
	switch {
	case before > p.all:
		p.all, p.checking = before, false
		r.startSweep(taskPurge|taskRejudge, now)
		return false
	case r.sweep.tasks != 0:
		return false
	case !p.checking:
		p.found, p.checking = false, settled
		r.startSweep(taskPurge, now)
	}
	if r.sweep.tasks != 0 {
		return false
	}
	done, p.checking = p.checking && !p.found, false
	return done
}

func (p *Purges) purgeLine(key string, before, now Instant) (empty bool) {
	r := p.route
	isNew := before > p.before(key)
	if isNew {
		if p.lines == nil {
			p.lines = map[string]Instant{}
		}
		p.lines[key] = before
	}
	l := r.lines.Get(key)
	switch {
	case isNew && r.waits.scheduled.messages > 0:
		// Scheduled messages are in no line yet, so all of them are looked at.
		r.startSweep(taskPurge|taskRejudge, now)
	case isNew && l != nil:
		l.visit(taskPurge|taskRejudge, r.waits.lastNumber, math.MaxInt, now)
	}
	return !isNew && r.sweep.tasks&taskRejudge == 0 && (l == nil || !p.mayCover(l))
}
