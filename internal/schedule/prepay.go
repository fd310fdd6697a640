package schedule

import "time"

// A slow limit, such as a daily quota, is written to the journal before it is spent. If a line asked
// for that write only when its turn had come, each call would wait for a round trip to NATS. So lines
// that are about to send ask early. No others do, because a crash wastes what was written ahead.

// lookahead decides which lines ask early, by how many calls a route starts in the time of a few writes.
type lookahead struct {
	route *Route
	// calls counts the calls that have started. It is halved each time a span has passed since halvedAt.
	calls    int
	halvedAt Instant
	// nextAt is when the lines at the route's gate are next looked at.
	nextAt Instant
}

// mostPrepaid bounds the lines of a route that are written ahead at once.
const mostPrepaid = 2048

// prepayWithin is how far off a call may be for its line to ask. It is well within the life of credit.
const prepayWithin = Instant(time.Second)

// writeTime returns how long the slowest of the route's journals last took to write.
func (a *lookahead) writeTime() (longest Instant) {
	for _, l := range a.route.limits {
		longest = max(longest, Instant(l.WriteTime()))
	}
	return longest
}

// linesAhead returns how many lines should have credit, or be getting it.
func (a *lookahead) linesAhead(now Instant) int {
	// A request may wait for one write to end and then take another, and is made only so often.
	span := min(4*a.writeTime()+Instant(20*time.Millisecond), prepayWithin)
	if spans := (now - a.halvedAt) / span; spans > 0 {
		a.calls, a.halvedAt = a.calls>>min(spans, 32), now
	}
	return min(a.calls, mostPrepaid)
}

// prepayNext follows a call that needed credit, and asks for the lines that will go next.
func (a *lookahead) prepayNext(now Instant) {
	r := a.route
	ahead := min(a.linesAhead(now)+1, mostPrepaid)
	a.calls++
	for i, s := range r.charger.spends {
		if g := gateOf(s.Budget); g != nil && r.limits[i].Key != "" {
			g.prepay(1, now)
		}
	}
	if now >= a.nextAt {
		a.nextAt = now + max(a.writeTime()/2, Instant(5*time.Millisecond))
		r.gate.prepay(ahead, now)
	}
}

// prepay asks for credit for the first n lines at the gate.
func (g *gate) prepay(n int, now Instant) {
	if n == 1 && g.waiting.len() > 0 {
		g.waiting.first().value.prepay(now)
		return
	}
	// A heap yields its values in order only by giving them up.
	first := make([]entry[*line], min(n, g.waiting.len()))
	for i := range first {
		first[i] = *g.waiting.first()
		g.waiting.pop().prepay(now)
	}
	for _, e := range first {
		g.waiting.put(e.value, e.at, e.rank)
	}
}

// prepay asks for the credit that the line's first message needs, if its limits will soon have room.
func (l *line) prepay(now Instant) {
	r, first := l.route, l.front.first
	if first == nil || first.Disposition != nil {
		return
	}
	at := now
	for i, limit := range r.limits {
		n := r.demands[i].of(first)
		at = max(at, limit.Budget(n.key).Next(now, n.cost))
	}
	if at > now+prepayWithin {
		return
	}
	for i, limit := range r.limits {
		n := r.demands[i].of(first)
		if b := limit.Budget(n.key); !b.Prepaid(at, n.cost) {
			b.Prepay(n.cost)
			r.markDirty()
		}
	}
}
