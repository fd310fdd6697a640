package schedule

import "github.com/shaper/shaper/internal/receiver"

// gate is where lines wait for the same thing, best first. Opening a gate wakes only its first line,
// which opens it again once it has gone on. So a thousand waiting lines cost no more than one.
type gate struct {
	waiting queue[*line]
	at      position // in the scheduler's alarms

	// scope is the group of lines that the gate is for, if they wait for the receiver.
	scope receiver.Scope
	// shared is set for a shared limit's budget, whose lines may be of different routes.
	shared bool

	// claimant is the best line that a budget is holding back, until claimUntil. No other line may go
	// ahead of it, or cheap messages could keep a costly one waiting for ever.
	claimant   *line
	claimUntil Instant
	// kept is the last turn that a line kept while it connected, or nil. None is kept again before nextKeep.
	kept     *keptTurn
	nextKeep Instant
}

// Busy reports whether a line waits at the gate, or an alarm is set for it.
func (g *gate) Busy() bool { return g.waiting.len() > 0 || g.at != 0 }

// forCaution reports whether the gate's lines wait for a cautious route to try them.
func (g *gate) forCaution() bool { return g.scope == receiver.Probes || g.scope == receiver.Trials }

// wait puts a line at a gate, which is opened at the given time or by an event.
func (s *Scheduler) wait(l *line, g *gate, until Instant) {
	place := l.rank()
	if g.forCaution() {
		place.major, place.minor = l.route.receiver.TrialRank(&l.receiver)
	}
	l.moveTo(&g.waiting, place)
	l.waitsAt = g
	if until != Never && (g.at == 0 || until < s.alarms.timeOf(g.at)) {
		s.alarms.put(g, &g.at, rank{major: int64(until)})
	}
}

// open wakes the first line at a gate.
func (s *Scheduler) open(g *gate) {
	if g.waiting.len() > 0 {
		s.wake(g.waiting.first().value)
	}
}

// openAll wakes every line at a gate.
func (s *Scheduler) openAll(g *gate) {
	for g.waiting.len() > 0 {
		s.wake(g.waiting.first().value)
	}
}

// reopenGates opens again the gates that a line was woken from, now that it has been considered.
//
// A line that only waits for its turn keeps those gates shut until it has left. If the lines behind it
// followed it to the route's gate, each call would move them all there and back.
func (l *line) reopenGates() {
	r, s := l.route, l.route.s
	if l.leftRouteGate && l.waitsAt != &r.gate {
		s.open(&r.gate)
	}
	l.leftRouteGate = false
	awaitsTurn := l.waitsAt == &r.gate || l.hold == holdLoading || l.hold == holdSaving

	if l.leftScopeGate != receiver.OneLine {
		// Lines that were ranked for a caution all leave its gate when it ends, to be ranked by turn again.
		g := &r.scopeGates[l.leftScopeGate]
		if g == l.waitsAt {
			l.leftScopeGate = receiver.OneLine
		} else if !awaitsTurn || g.forCaution() && !r.receiver.Cautious() {
			l.leftScopeGate = receiver.OneLine
			s.open(g)
		}
	}

	switch g := l.leftBudgetGate; {
	case g == nil:
	case g == l.waitsAt:
		l.leftBudgetGate = nil
	case !awaitsTurn || g.shared:
		l.leftBudgetGate = nil
		s.open(g)
	case l.hold == holdLoading && !l.loading:
		// The lines behind l may hold all the read-back memory, so load l anyway to avoid a deadlock.
		r.parked.loads.put(l, &l.inLoads, rank{urgent, l.turn})
	}
}
