package schedule

// hold is what keeps a line, or a whole route, from sending.
type hold uint8

const (
	holdNone      hold = iota
	holdLimit          // a budget has no room
	holdSlots          // as many calls as are allowed are in flight
	holdOrder          // an ordered line's last message is not settled
	holdRetry          // an ordered line's first message waits for its next attempt
	holdBatch          // a batch is filling
	holdPaused         // by an operator
	holdThrottled      // the receiver asked for a pause
	holdLearned        // the rate found from the receiver's refusals
	holdQuota          // the quota that the receiver announced
	holdOutage
	holdJammed // a dead letter could not be stored
	holdSaving // credit is being written ahead
	holdLoading
	holdConnecting
)

// consider sends a line's first message, or puts the line where it will be woken when that may have
// become possible.
func (r *Route) consider(l *line, now Instant) {
	wasFirst := l.wasFirst
	l.wasFirst, l.blocker = false, nil
	l.hold = r.try(l, now)
	if wasFirst && l.waitsAt != &r.gate {
		r.s.open(&r.gate)
	}
	// A line that only waits for its turn stands in for all those behind it at a budget's gate. If
	// they followed it to the route's gate, each call would move them all there and back.
	standsIn := l.waitsAt == &r.gate || l.hold == holdLoading || l.hold == holdSaving
	if g := l.opened; g == l.waitsAt {
		l.opened = nil
	} else if g != nil && (!standsIn || g.shared) {
		r.s.passOn(l)
	} else if g != nil && l.hold == holdLoading && !l.loading {
		// Those behind it may be what fills the room.
		r.lot.loads.put(l, &l.inLoads, rank{urgent, l.turn})
	}
	r.watchExpiry(l, now)
	if l.hold == holdNone && l.queue == nil && l.since() == Never {
		r.retire(l, now)
	}
}

func (r *Route) try(l *line, now Instant) hold {
	if r.stopped {
		return holdPaused
	}
	if h := l.health; h != nil && h.jammed && h.jamUntil > now {
		r.rest(l, h.jamUntil, now)
		return holdJammed
	}
	if why, cleared := r.clearFront(l, now); !cleared {
		return why
	}
	first := l.front.first
	switch {
	case first == nil && !l.split():
		r.unjam(l)
		return holdNone
	case first == nil && r.pausedKeys[l.key] && !r.overdue(l, now):
		return holdPaused
	case first == nil:
		r.wantLoad(l, now)
		return holdLoading
	case first.priority != l.priority:
		l.priority = first.priority
		r.s.wake(l)
		return holdNone
	}
	if until, why := r.lineHold(l, now); why != holdNone {
		if why != holdSlots && why != holdOrder && why != holdConnecting {
			r.rest(l, until, now)
		}
		return why
	}
	if until, why := r.routeHold(now); why != holdNone {
		return r.block(l, until, why)
	}
	if r.health.outage || l.health != nil && l.health.outage {
		first = r.pickProbe(l)
	}
	size, why := r.gather(l, first, now)
	if why == holdNone {
		why = r.checkLimits(l, now)
	}
	if why == holdNone {
		why = r.checkSaved(l, now)
	}
	if why != holdNone {
		return why
	}
	if !r.sink.Reserve(first) {
		r.connect(l, first)
		return holdConnecting
	}
	r.depart(l, size, now)
	return holdNone
}

// clearFront takes from the front of a line what will not leave now: messages that have met their
// fate, and those that wait for another attempt. It reports false if the line must go on later.
func (r *Route) clearFront(l *line, now Instant) (why hold, cleared bool) {
	for n := 0; l.front.first != nil; n++ {
		it := l.front.first
		if it.Fate == nil || r.purges.cover(it) {
			it.Fate = r.judge(it, now)
		}
		switch {
		case n == stepLines:
			r.s.wake(l)
			return holdNone, false
		case it.Fate != nil:
			l.take(it)
			r.end(it)
			if l.health != nil && l.health.jammed && !it.Fate.Drop {
				// One letter at a time finds out whether there is room again.
				l.health.jamUntil = now + jamPause
				r.s.sleep(l, l.health.jamUntil)
				return holdJammed, false
			}
		case it.retryAt > now && !r.classifier.shape.Ordered:
			r.stepAside(l, it, now)
		default:
			r.unjam(l)
			return holdNone, true
		}
	}
	return holdNone, true
}

// lineHold returns what holds back one line, limits aside. Never means until an event.
func (r *Route) lineHold(l *line, now Instant) (Instant, hold) {
	switch {
	case len(r.pausedKeys) > 0 && r.pausedKeys[l.key]:
		return Never, holdPaused
	case l.connects:
		return Never, holdConnecting
	case r.classifier.shape.Ordered && l.unsettled > 0:
		return Never, holdOrder
	case l.front.first.retryAt > now:
		return l.front.first.retryAt, holdRetry
	case int(l.calls) >= r.policy.ConcurrencyPerKey && r.only == nil:
		return Never, holdSlots
	case l.health != nil:
		return l.health.hold(now, int(l.calls))
	}
	return 0, holdNone
}

// routeHold returns what holds back every line, limits aside.
func (r *Route) routeHold(now Instant) (Instant, hold) {
	if r.policy.Paused {
		return Never, holdPaused
	}
	if until, why := r.health.hold(now, r.calls); why != holdNone {
		return until, why
	}
	if r.calls+r.connects >= r.policy.Concurrency || r.only != nil && r.calls >= r.policy.ConcurrencyPerKey {
		return Never, holdSlots
	}
	return 0, holdNone
}

// block puts a line at the route's gate.
func (r *Route) block(l *line, until Instant, why hold) hold {
	r.hold, r.holdUntil, r.blocker = why, until, l.blocker
	r.s.wait(l, &r.gate, until)
	return why
}

// rest lets a line wait for something of its own.
func (r *Route) rest(l *line, until, now Instant) {
	r.s.sleep(l, until)
	r.shedIfCrowded(l, until-now)
}

func (r *Route) connect(l *line, first *Item) {
	l.connects, first.lent = true, true
	r.connects++
	r.s.work.Connects = append(r.s.work.Connects, Connect{first, l, r.startProbe(l)})
}

// depart charges the call in r.spends, and takes its messages from the line.
func (r *Route) depart(l *line, size int, now Instant) {
	for _, s := range r.spends {
		s.Budget.Charge(now, s.Cost)
	}
	l.turn = r.s.nextTurn()
	call := Call{First: l.front.first, Started: now, serial: l.turn, probe: r.startProbe(l)}
	var last *Item
	for range size {
		it := l.front.first
		l.front.remove(it)
		if it.departed = true; last != nil {
			last.next = it
		}
		last = it
	}
	l.resized()
	l.unsettled += int32(size)
	l.calls++
	r.calls++
	r.lately++
	r.tally.sent(now)
	r.health.pace.charge(now)
	if l.tally.sent(now); l.health != nil {
		l.health.pace.charge(now)
	}
	r.s.work.Calls = append(r.s.work.Calls, call)
	if l.split() && int(l.front.len) <= max(r.quantum()/2, r.policy.BatchSize-1) {
		r.wantLoad(l, now)
	}
	if l.front.first != nil {
		r.s.wake(l)
	}
}

// watchExpiry has a line woken when its first message expires, whatever it waits for.
func (r *Route) watchExpiry(l *line, now Instant) {
	if r.policy.MaxWait == 0 && l.inExpiries == 0 {
		return
	}
	since := l.since()
	if at := since + Instant(r.policy.MaxWait); since != Never && r.policy.MaxWait > 0 && at > now {
		r.s.expiries.put(l, &l.inExpiries, rank{major: int64(at)})
	} else {
		r.s.expiries.remove(&l.inExpiries)
	}
}

// overdue reports whether a line's first parked message may have expired or been purged.
func (r *Route) overdue(l *line, now Instant) bool {
	return r.policy.MaxWait > 0 && now >= l.parkedSince+Instant(r.policy.MaxWait) || r.mayBePurged(l)
}
