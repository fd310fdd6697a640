package schedule

import (
	"iter"

	"github.com/shaper/shaper/internal/receiver"
)

// pickAmong bounds the messages that are looked at for one call.
const pickAmong = 64

// pick moves to the front the message that the receiver's state calls for, since a troubled line's
// first message may be the cause of the trouble. It reports false if that has to be read back first.
func (l *line) pick(now Instant) bool {
	r := l.route
	if l.front.first.outOfTurn {
		return true
	}
	from, candidates := &l.front, l.front.all()
	switch r.receiver.Pick(&l.receiver) {
	case receiver.First:
		return true
	case receiver.FirstUntried:
	case receiver.NewestUntried:
		if l.back.len > 0 {
			from = &l.back
		} else if len(l.parked.runs) > 0 {
			r.parked.loadNewest(l)
			return false
		}
		candidates = from.backward()
	}
	best := r.leastTroubled(candidates, now)
	if best == nil || best.troubles() > 0 && from.last().troubles() == 0 && r.sendable(from.last(), now) {
		best = from.last()
	}
	if best != l.front.first && r.sendable(best, now) {
		from.remove(best)
		l.putFirst(best)
	}
	return true
}

// leastTroubled returns the first of the candidates with the fewest failed calls, or nil.
func (r *Route) leastTroubled(candidates iter.Seq[*Item], now Instant) (best *Item) {
	seen := 0
	for it := range candidates {
		if (best == nil || it.troubles() < best.troubles()) && r.sendable(it, now) {
			best = it
		}
		seen++
		if best != nil && best.troubles() == 0 || seen == pickAmong*r.policy.BatchSize {
			break
		}
	}
	return best
}
