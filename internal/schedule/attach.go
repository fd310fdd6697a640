package schedule

import (
	"iter"
	"slices"
)

// Attach starts a route that has its policy, its parked messages, and all that its source had out.
func (s *Scheduler) Attach(r *Route, now Instant) {
	r.notes.dropUnclaimed()
	s.turn = max(s.turn, r.s.turn)
	s.work.take(&r.s.work)
	if r.sweep.tasks != 0 {
		s.sweeping = append(s.sweeping, r)
	}
	r.s, r.attached, r.dirty = s, true, false
	r.parked.parkAt = now + firstParkDelay
	r.markDirty()
	s.addSpender(r)
	r.waits.wakeBy(now)
	s.parkingRoutes += min(r.parked.lines, 1)
	for _, l := range r.lines.All() {
		s.wake(l)
	}
}

// Detach removes a route.
func (s *Scheduler) Detach(r *Route) {
	r.attached = false
	s.parkingRoutes -= min(r.parked.lines, 1)
	for _, l := range r.lines.All() {
		l.moveTo(nil, rank{})
		s.expiries.remove(&l.inExpiries)
		l.awaitedBudget = nil
	}
	// Other routes' lines may wait behind this route's at a shared limit.
	for _, l := range r.lines.All() {
		if l.leftBudgetGate != nil {
			s.open(l.leftBudgetGate)
		}
	}
	s.waitLists.remove(&r.waits.at)
	s.alarms.remove(&r.gate.at)
	for i := range r.scopeGates {
		s.alarms.remove(&r.scopeGates[i].at)
	}
	s.sweeping = slices.DeleteFunc(s.sweeping, func(other *Route) bool { return other == r })
	s.removeSpender(r)
}

func (s *Scheduler) addSpender(r *Route) {
	for _, state := range r.states {
		s.spenders[state] = append(s.spenders[state], r)
	}
}

func (s *Scheduler) removeSpender(r *Route) {
	for _, state := range r.states {
		s.spenders[state] = slices.DeleteFunc(s.spenders[state], func(other *Route) bool { return other == r })
		if len(s.spenders[state]) == 0 {
			delete(s.spenders, state)
		}
	}
}

// spenders yields the routes that spend from each of this route's limits, itself included. A route comes
// once for each journal that it shares with this one.
func (r *Route) spenders() iter.Seq[*Route] {
	return func(yield func(*Route) bool) {
		for _, state := range r.states {
			for _, spender := range r.s.spenders[state] {
				if !yield(spender) {
					return
				}
			}
		}
	}
}
