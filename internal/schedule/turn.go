package schedule

import "github.com/shaper/shaper/internal/receiver"

// hold is what keeps a line, or a whole route, from sending.
type hold uint8

const (
	holdNone       hold = iota
	holdLimit           // a budget has no room
	holdReceiver        // see receiver.Hold
	holdOrder           // an ordered line's last message is not settled
	holdRetry           // an ordered line's first message waits for its next attempt, or for its key to be quiet
	holdHours           // the route's hours are closed
	holdBatch           // a batch is filling
	holdPaused          // by an operator
	holdDeadLetter      // a dead letter could not be stored
	holdSaving          // what a crash must not hide is being written to the journal
	holdLoading         // parked messages are being read back
	holdConnecting      // a connection is being made for its first message
	holdEntry           // its lookup entry is missing or unusable
)

// consider sends the line's first message, or puts the line where it will be woken when that may have
// become possible.
func (l *line) consider(now Instant) {
	l.route.markDirty()
	l.awaitedBudget = nil
	l.hold = l.trySend(now)
	l.reopenGates()
	l.watchExpiry(now)
	l.updateState(now)
	if l.hold == holdNone && l.queue == nil && l.since() == Never {
		l.route.lines.retire(l, now)
	}
}

// trySend goes through all that can hold a line back, and makes a call if nothing does. The check that holds the
// line also arranges for the line to be woken.
func (l *line) trySend(now Instant) hold {
	r := l.route
	if r.stopped {
		return holdPaused
	}
	if why, cleared := l.clearFront(now); !cleared {
		return why
	}
	first := l.front.first
	switch {
	case first == nil:
		return l.awaitParked(now)
	case first.Inherited != 0:
		l.inherit(now)
		return holdNone
	case first.priority != l.priority:
		l.priority = first.priority
		r.s.wake(l)
		return holdNone
	case l.paused():
		return holdPaused
	case l.connecting:
		return holdConnecting
	case r.classifier.shape.Ordered && l.unsettled > 0:
		return holdOrder
	case first.notBefore() > now:
		r.rest(l, first.notBefore(), now)
		return holdRetry
	case r.policy.Paused:
		return r.waitAtGate(l, Never, holdPaused)
	case r.entries != nil && !r.entries.lookUp(l, now):
		return holdEntry
	}
	if why := r.hours.await(l, now); why != holdNone {
		return why
	}
	if h := r.receiver.Check(&l.receiver, now); h.Reason != receiver.None {
		return l.awaitReceiver(h, now)
	}
	// A troubled line may try another message first, which then needs its own lookup entry.
	if l.receiver.Troubled() && !l.pick(now) {
		return holdLoading
	}
	if r.entries != nil && l.front.first != first && !r.entries.lookUp(l, now) {
		return holdEntry
	}
	size, why := r.batcher.buildCall(l, now)
	if why == holdNone {
		why = r.charger.checkLimits(l, now)
	}
	if why == holdNone {
		why = r.charger.checkSaved(l, now)
	}
	if why == holdNone && r.policy.BatchSize > 1 {
		why = r.batcher.saveBatch(l, size)
	}
	if why != holdNone {
		return why
	}
	if !r.sink.Reserve(l.front.first) {
		l.connect(now)
		return holdConnecting
	}
	r.charger.charge(now)
	l.depart(size, r.receiver.Start(&l.receiver, now), r.charger.estimates(), now)
	return holdNone
}

// inherit makes a call of the first messages, which an earlier run has charged and sent.
func (l *line) inherit(now Instant) {
	first, size := l.front.first, 0
	for it := first; it != nil && it.Inherited == first.Inherited && it.Disposition == nil; it = l.front.after(it) {
		size++
	}
	l.depart(size, l.route.receiver.Connect(&l.receiver, now), nil, now)
}

func (l *line) paused() bool { return len(l.route.pausedKeys) > 0 && l.route.pausedKeys[l.key] }

// clearFront takes from the front of the line what will not leave now: messages that will never be
// sent, and those that wait for a time. It reports false if the line must go on later.
func (l *line) clearFront(now Instant) (why hold, cleared bool) {
	r := l.route
	retryAt, blocked := r.deadLetterBlocked.until(l)
	if retryAt > now {
		r.rest(l, retryAt, now)
		return holdDeadLetter, false
	}
	for n := 0; l.front.first != nil; n++ {
		if l.front.first.keepsPlace() && !l.front.first.giveUpPlace() {
			return holdLoading, false
		}
		it := l.front.first
		if it.Disposition == nil || r.purges.cover(it) {
			it.Disposition = r.judge(it, now)
		}
		switch {
		case n == stepLines:
			// The rest waits for a later step, so that other lines are not held up.
			r.s.wake(l)
			return holdNone, false
		case it.Disposition != nil:
			l.take(it)
			it.end()
			if blocked && it.deadLetter() {
				// One letter at a time finds out whether there is room again.
				r.deadLetterBlocked[l] = now + deadLetterRetry
				r.s.sleep(l, now+deadLetterRetry)
				return holdDeadLetter, false
			}
		case it.notBefore() > now && !r.classifier.shape.Ordered:
			l.take(it)
			r.waits.delay(it, it.notBefore(), now)
		default:
			if blocked {
				delete(r.deadLetterBlocked, l)
			}
			return holdNone, true
		}
	}
	if blocked && !l.hasParked() {
		delete(r.deadLetterBlocked, l)
	}
	return holdNone, true
}

// awaitParked has a line with nothing in front read its parked messages back, unless they would only
// sit in memory while the line waits for something of its own.
func (l *line) awaitParked(now Instant) hold {
	if !l.hasParked() {
		return holdNone
	}
	if !l.overdue(now) {
		if l.paused() {
			return holdPaused
		}
		if l.route.entries.holds(l, now) {
			return holdEntry
		}
		h := l.route.receiver.Check(&l.receiver, now)
		if h.Reason != receiver.None && h.Scope != receiver.AllLines && (h.Reason != receiver.Slots || l.receiver.Troubled()) {
			return l.awaitReceiver(h, now)
		}
	}
	l.route.parked.wantLoad(l, now)
	return holdLoading
}

// awaitReceiver has the line wait, with the other lines of the hold's scope.
func (l *line) awaitReceiver(h receiver.Hold, now Instant) hold {
	r := l.route
	switch h.Scope {
	case receiver.AllLines:
		return r.waitAtGate(l, h.Until, holdReceiver)
	case receiver.OneLine:
		r.s.sleep(l, h.Until)
	default:
		r.s.wait(l, &r.scopeGates[h.Scope], h.Until)
	}
	if l.receiver.Troubled() || h.Reason != receiver.Slots {
		r.parked.shedIfCrowded(l, h.Until-now)
	}
	return holdReceiver
}

// waitAtGate puts a line at the route's gate, records the reason for status, and returns why.
func (r *Route) waitAtGate(l *line, until Instant, why hold) hold {
	r.hold, r.holdUntil, r.awaitedBudget = why, until, l.awaitedBudget
	r.s.wait(l, &r.gate, until)
	return why
}

// rest lets a line sleep while it waits for something of its own, such as a backoff. If memory is short, the
// line's parked messages are dropped from memory meanwhile.
func (r *Route) rest(l *line, until, now Instant) {
	r.s.sleep(l, until)
	r.parked.shedIfCrowded(l, until-now)
}

func (l *line) connect(now Instant) {
	r, first := l.route, l.front.first
	l.connecting, first.pinned = true, true
	r.s.work.Connects = append(r.s.work.Connects, Connect{first, l, r.receiver.Connect(&l.receiver, now), r.charger.keepTurn(l, now)})
}

// depart makes a call of the line's first size messages.
func (l *line) depart(size int, started receiver.Call, estimates []estimate, now Instant) {
	r := l.route
	l.turn = r.s.nextTurn()
	call := Call{First: l.front.first, receiver: started, estimates: estimates}
	var last *Item
	for range size {
		it := l.front.first
		l.front.remove(it)
		it.departed = true
		if g := it.group(); g != nil {
			g.departed(it)
		}
		if last != nil {
			last.next = it
		}
		last = it
	}
	l.resized()
	l.unsettled += int32(size)
	r.s.work.Calls = append(r.s.work.Calls, call)
	if l.hasParked() && int(l.front.len) <= max(r.parked.toKeep(last)/2, r.policy.BatchSize-1) {
		r.parked.wantLoad(l, now)
	}
	if l.front.first != nil {
		r.s.wake(l)
	}
}

// watchExpiry has the line woken when its first message expires, whatever else it waits for.
func (l *line) watchExpiry(now Instant) {
	maxWait, expiries := Instant(l.route.policy.MaxWait), &l.route.s.expiries
	if maxWait == 0 && l.inExpiries == 0 {
		return
	}
	if since := l.since(); since != Never && maxWait > 0 && since+maxWait > now {
		expiries.put(l, &l.inExpiries, rank{major: int64(since + maxWait)})
	} else {
		expiries.remove(&l.inExpiries)
	}
}

// overdue reports whether the line's first parked message may have expired or been purged.
func (l *line) overdue(now Instant) bool {
	maxWait := Instant(l.route.policy.MaxWait)
	return maxWait > 0 && now >= l.parked.since+maxWait || l.route.purges.mayCover(l)
}
