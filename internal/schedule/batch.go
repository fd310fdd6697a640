package schedule

import (
	"slices"
)

// batch is messages that must travel together again, because the idempotency key of a call depends on
// its members. Messages become a batch when their call comes back without settling them. They also do
// just before a call that is short of members only for the moment, since a restart would fill it up.
type batch struct {
	// id names the batch in its members' notes.
	id int64
	// size counts the members that have not ended.
	size int
	// aside counts the members that have left their line until their next attempt.
	aside int
	// write is the journal write that has the members' notes.
	write uint64
}

// batcher decides which of a line's messages make up its next call.
type batcher struct {
	route *Route
	// shortForNow says that the call being built is a batch which would have had other members at another time.
	shortForNow bool
}

// buildCall returns how many of the line's messages its next call has, and leaves what they cost in
// the route's charger.
func (x *batcher) buildCall(l *line, now Instant) (size int, why hold) {
	r, first := x.route, l.front.first
	r.charger.price(first)
	x.shortForNow = false
	most, fixed := r.policy.BatchSize, first.batch()
	switch {
	case most == 1:
		return 1, holdNone
	case fixed != nil:
		most = min(most, fixed.size)
		if why := x.reunite(l, fixed); why != holdNone {
			return 0, why
		}
	}
	size = 1
	for it := first; size < most; {
		it = x.nextForBatch(l, it, now)
		if it == nil {
			x.shortForNow = true
			return size, x.awaitBatch(l, now)
		}
		if !x.joins(first, it, now) {
			break
		}
		r.charger.add(it)
		size++
	}
	return size, holdNone
}

// nextForBatch returns the message that follows last. On the way it clears those that are dropped or
// wait for a time, which would otherwise cut the batch short.
func (x *batcher) nextForBatch(l *line, last *Item, now Instant) *Item {
	r := x.route
	for {
		it := l.front.after(last)
		switch {
		case it == nil || it.Disposition != nil || it.batch() != nil:
			return it
		case it.keepsPlace():
			if !it.giveUpPlace() {
				return it
			}
		case r.judge(it, now).drops():
			l.take(it)
			r.waits.endIfDoomed(it, now)
		case it.notBefore() > now && !r.classifier.shape.Ordered:
			l.take(it)
			r.waits.delay(it, it.notBefore(), now)
		default:
			return it
		}
	}
}

func (d *Disposition) drops() bool { return d != nil && d.Drop }

// awaitBatch decides whether a batch that has all of the line's front in it waits for more.
func (x *batcher) awaitBatch(l *line, now Instant) hold {
	r, first := x.route, l.front.first
	switch full := first.arrived + Instant(r.policy.BatchWait); {
	case first.batch() != nil || first.outOfTurn:
	case l.hasParked() && r.parked.weight >= r.parked.room() && !l.loading:
		// Lines that each wait for the rest of a batch could fill all the read-back memory.
	case l.hasParked():
		r.parked.wantLoad(l, now)
		return holdLoading
	case !first.returned && now < full:
		r.s.sleep(l, full)
		return holdBatch
	}
	return holdNone
}

// reunite moves the members of a batch to the front, oldest first. It waits for members that are still
// on their way back from their backoff or from the parking store.
func (x *batcher) reunite(l *line, b *batch) hold {
	var members []*Item
	for it := range l.front.all() {
		if it.batch() == b {
			members = append(members, it)
		}
		if len(members) == b.size {
			break
		}
	}
	r := x.route
	switch {
	case len(members) == b.size:
	case b.aside > 0:
		return holdBatch
	case l.hasParked():
		r.parked.loads.put(l, &l.inLoads, rank{urgent, l.turn})
		return holdLoading
	}
	outOfTurn := l.front.first.outOfTurn
	slices.SortFunc(members, byAge)
	for _, it := range slices.Backward(members) {
		l.front.remove(it)
		l.front.insert(it, l.front.first)
		it.returned, it.outOfTurn = true, outOfTurn
	}
	l.lastReturned = nil
	return holdNone
}

// joins reports whether it can be added to the call whose cost is in the route's charger.
func (x *batcher) joins(first, it *Item, now Instant) bool {
	r := x.route
	if it.batch() != first.batch() || it.outOfTurn != first.outOfTurn || !r.sendable(it, now) {
		x.shortForNow = true
		return false
	}
	for i, s := range r.charger.spends {
		n, b := r.demands[i].of(it), s.Budget
		if n.key != b.Key() {
			return false
		}
		if r.demands[i].perCall {
			continue
		}
		if n.cost > b.Rule().MaxCost()-s.Cost {
			return false
		}
		// What is left of a window is lost unless a smaller batch uses it. A bucket saves it up.
		if it.batch() == nil && b.Rule().IsWindow() && b.Next(now, s.Cost) <= now && b.Next(now, s.Cost+n.cost) > now {
			x.shortForNow = true
			return false
		}
	}
	return r.entries.share(first, it) && r.sink.SameCall(first, it)
}

// saveBatch has a call that a restart would group differently wait until its members are in the journal.
// A crash loses the messages of a source that stores nothing, so those calls need not wait.
func (x *batcher) saveBatch(l *line, size int) hold {
	r, first := x.route, l.front.first
	if r.policy.MemoryLimit > 0 {
		return holdNone
	}
	if first.batch() == nil && x.shortForNow {
		members := make([]*Item, 0, size)
		for it := first; len(members) < size; it = it.next {
			members = append(members, it)
		}
		r.notes.formBatch(members).write = r.state.NextBatch()
		r.state.Hurry(r.state.NextBatch())
	}
	if b := first.batch(); b != nil && !r.state.Attempted(b.write) {
		r.s.wait(l, &r.saving, Never)
		return holdSaving
	}
	return holdNone
}
