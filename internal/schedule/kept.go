package schedule

import "time"

const (
	// longestKept is the most that one turn is kept.
	longestKept = Instant(time.Second)
	// keptRecheck is how soon a line that is held back looks again, since nothing wakes it when the turn is given up.
	keptRecheck = Instant(2 * time.Millisecond)
	// A budget stands unused for kept turns during one part in keptShare of the time, plus keptAllowance, at most.
	keptShare     = 50
	keptAllowance = Instant(500 * time.Millisecond)
)

// keptTurn saves a line's turn from lines of a lower priority, while its connection is being made. Otherwise
// a backlog would take the turn, and the new connection might be closed as unused before the next one.
type keptTurn struct {
	priority    int32
	from, until Instant
	// heldBack is set once another line has had to wait for it.
	heldBack bool
}

// holdsBack reports whether l has to leave the budget alone for now. k may be nil.
func (k *keptTurn) holdsBack(l *line, now Instant) bool {
	if k == nil || now >= k.until || l.priority >= k.priority {
		return false
	}
	k.heldBack = true
	return true
}

// end is called when the connection has been made, or has failed. k may be nil.
func (k *keptTurn) end(now Instant) {
	if k != nil {
		k.until = min(k.until, now)
	}
}

// keepTurn keeps the budgets in c.spends for a line that was about to charge them, for no longer than the
// line would wait for another turn. It returns nil if it keeps none.
func (c *charger) keepTurn(l *line, now Instant) (kept *keptTurn) {
	for _, s := range c.spends {
		// A budget has a gate only if lines have had to wait for it.
		g := gateOf(s.Budget)
		if g == nil || !g.mayKeep(l, now) {
			continue
		}
		if kept == nil {
			kept = &keptTurn{priority: l.priority, from: now}
		}
		nextTurn := float64(s.Cost) / s.Budget.Rule().Config().Rate.PerSecond() * float64(time.Second)
		kept.until = max(kept.until, now+Instant(min(nextTurn, float64(longestKept))))
		g.kept = kept
	}
	return kept
}

// mayKeep reports whether l may keep a turn at the gate's budget. It first counts what the last kept turn has cost.
func (g *gate) mayKeep(l *line, now Instant) bool {
	if k := g.kept; k != nil {
		if now < k.until && k.priority >= l.priority {
			return false
		}
		if k.heldBack {
			g.nextKeep = max(g.nextKeep, k.from-keptShare*keptAllowance) + keptShare*(min(k.until, now)-k.from)
		}
		g.kept = nil
	}
	return now >= g.nextKeep
}
