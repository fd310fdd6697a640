package schedule

import (
	"iter"
	"slices"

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
	pick := r.receiver.Pick(&l.receiver)
	if pick == receiver.First {
		return true
	}
	from := &l.front
	best := r.leastTroubled(from.all(), now)
	if pick == receiver.NewestUntried || best.troubles() > 0 {
		if l.back.len > 0 {
			from, best = &l.back, nil
		} else if len(l.parked.ranges) > 0 {
			r.parked.loadNewest(l)
			return false
		}
		if newest := r.leastTroubled(from.backward(), now); best == nil || newest != nil && newest.troubles() <= best.troubles() {
			best = newest
		}
	}
	if best == nil || best == l.front.first {
		return true
	}
	picked := []*Item{best}
	for it := from.after(best); it != nil && it.progress == nil && len(picked) < r.policy.BatchSize; it = from.after(it) {
		picked = append(picked, it)
	}
	for _, it := range slices.Backward(picked) {
		from.remove(it)
		l.putFirst(it)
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
