package schedule

import (
	"cmp"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/stored"
)

// Park is messages to write to the parking store, in this order. A route has one under way at a time,
// which keeps a line's records in order whatever fails.
type Park struct {
	Route *Route
	Items []*Item
}

const (
	// firstParkDelay gives the sink of a route that has just started a moment to show how fast it is.
	firstParkDelay = Instant(150 * time.Millisecond)
	// longWaitDelay lets messages with a long wait accumulate, so that they share a record.
	longWaitDelay = Instant(5 * time.Second)
	// soon is a wait too short to park a message for.
	soon = Instant(200 * time.Millisecond)
	// When a route without keys has had lookFurtherAfter failed probes, every message in its window may be a bad
	// message. Each further failure has the window parked, so that newer messages can be tried.
	lookFurtherAfter = 3
)

// shouldPark reports whether parking could let anything leave sooner, or keep it safer.
func (x *parkIndex) shouldPark(now Instant) bool {
	r := x.route
	if r.source == nil || r.policy.MemoryLimit > 0 || r.policy.Paused {
		return false
	}
	// The source's retention could remove a message during a long wait.
	hasLongWait := r.waits.longSince != 0 && now > r.waits.longSince+longWaitDelay
	// Scheduled messages that are due cannot leave memory while they are behind one that is not parked.
	needsMemory := x.crowded() && r.waits.scheduled.messages > 0
	return (hasLongWait || needsMemory || x.newerMayOvertake() && r.source.Congested()) && r.source.CanPark()
}

// newerMayOvertake reports whether a message that the source has not handed over could leave before those in its
// window. If not, the backlog is as well off in the source.
func (x *parkIndex) newerMayOvertake() bool {
	r := x.route
	return r.classifier.Keyed() || r.Collapses() || len(r.waits.inMemory) > 0 || r.answerer.failedProbes >= lookFurtherAfter
}

// nextPark returns what should be parked now, or nil.
func (x *parkIndex) nextPark(now Instant) *Park {
	r := x.route
	if x.parking || now < x.parkAt || !x.shouldPark(now) {
		return nil
	}
	// Looking takes time, so after a fruitless look the next waits for the window to have changed.
	if now < x.emptySearchAt+Instant(25*time.Millisecond) && r.admitted-x.emptySearchAdmitted < 32 {
		return nil
	}
	items := x.itemsToPark(now)
	if len(items) == 0 {
		x.emptySearchAt, x.emptySearchAdmitted = now, r.admitted
		return nil
	}
	for _, it := range items {
		it.parking = true
	}
	x.parking = true
	return &Park{r, items}
}

// itemsToPark picks the messages that can leave latest. It always takes those that wait for a time. It takes
// messages from lines only if the source is congested or memory is short.
func (x *parkIndex) itemsToPark(now Instant) []*Item {
	r := x.route
	items := x.delayedItems(now)
	r.waits.longSince = 0
	if !r.source.Congested() && !x.crowded() {
		return items
	}
	anyLine := x.hidesUpdates()
	l := r.lines.only
	if l == nil {
		return x.appendSlowestLines(items, anyLine, now)
	}
	// The backlog of a route without keys normally stays in its source.
	if anyLine || l.hasParked() && x.crowded() || r.answerer.failedProbes >= lookFurtherAfter {
		// It takes another failed probe to have the next window parked.
		r.answerer.failedProbes = min(r.answerer.failedProbes, lookFurtherAfter-1)
		items = l.appendInSource(items)
	}
	return items
}

// delayedItems returns the wait list's messages that their source still has, except those that are due soon.
func (x *parkIndex) delayedItems(now Instant) (items []*Item) {
	// Messages that are due together share a record, so that it is read and finished all at once.
	waits := slices.DeleteFunc(slices.Clone(x.route.waits.inMemory), func(t *wait) bool { return !t.item.inSource() || t.due <= now+soon })
	slices.SortFunc(waits, func(a, b *wait) int { return cmp.Or(cmp.Compare(a.due, b.due), byAge(a.item, b.item)) })
	for _, t := range waits {
		items = append(items, t.item)
	}
	return items
}

// appendSlowestLines appends whole lines until items has three quarters as many messages as the lines have in
// memory. Unless anyLine is set, it passes over the lines that are not worth parking.
func (x *parkIndex) appendSlowestLines(items []*Item, anyLine bool, now Instant) []*Item {
	type candidate struct {
		line  *line
		wakes Instant
	}
	var candidates []candidate
	var inMemory int
	for _, lines := range x.route.lines.bySize[1:] {
		for _, l := range lines {
			inMemory += l.inMemory()
			if anyLine || l.worthParking(now) {
				candidates = append(candidates, candidate{l, l.wakesAt()})
			}
		}
	}
	// The lines that have most to send, or can send it latest, go first.
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.line.waiting(), a.line.waiting()), cmp.Compare(b.wakes, a.wakes),
			cmp.Compare(a.line.priority, b.line.priority), cmp.Compare(b.line.turn, a.line.turn))
	})
	for _, c := range candidates {
		// Taking a line whole keeps what is parked ahead of what is not, so a crash cannot mix them.
		items = c.line.appendInSource(items)
		if len(items) >= inMemory*3/4 {
			break
		}
	}
	return items
}

// worthParking is false for a line whose one message only waits for its turn, since a newer message could not
// leave before it.
func (l *line) worthParking(now Instant) bool {
	r := l.route
	hasBacklog := l.inMemory() > 1 || l.hasParked()
	atOtherGate := l.waitsAt != nil && l.waitsAt != &r.gate
	behindOwnCall := l.receiver.Calls() > 0 && l.waitsAt == nil
	return hasBacklog || l.wakesAt() > now+soon || atOtherGate || behindOwnCall || r.classifier.priority.Varies()
}

// hidesUpdates reports whether a route that collapses has so many keys waiting that they keep the source
// from handing over their updates. With fewer, dropping what is superseded makes room enough.
func (x *parkIndex) hidesUpdates() bool {
	r, waiting := x.route, 0
	if !r.Collapses() {
		return false
	}
	for _, lines := range r.lines.bySize[1:] {
		for _, l := range lines {
			waiting += l.inMemory()
		}
	}
	return 2*waiting >= r.source.Unacked()
}

// appendInSource appends the line's messages that only their source has stored.
func (l *line) appendInSource(items []*Item) []*Item {
	for _, part := range []*list{&l.front, &l.back} {
		for it := range part.all() {
			if it.inSource() {
				items = append(items, it)
			}
		}
	}
	return items
}

// Clashes reports whether refs name a record that the route already knows, which means that the stream
// was recreated. The route must then start again, and Done be given no refs.
func (p *Park) Clashes(refs []stored.Ref) bool {
	return slices.ContainsFunc(refs, func(ref stored.Ref) bool {
		return ref != 0 && ref.Index() == 0 && p.Route.parked.records[ref.Record()] != nil
	})
}

// Done takes a Ref for each item, which is zero if the item was not stored. It returns the sequences
// that the source can now be given acks for.
func (p *Park) Done(refs []stored.Ref, now Instant) (acks []uint64) {
	r, x := p.Route, &p.Route.parked
	x.parking = false
	r.markDirty()
	// The next write to the journal must have these records, since it removes the notes that they replace, or
	// is what a collapse key's newer message waits for.
	urgent := map[*record]bool{}
	for i, it := range p.Items {
		ref := refs[i]
		it.parking = false
		settlesInGroup := it.settled && it.group() != nil
		if settlesInGroup {
			r.collapser.settled(it)
		}
		if ref == 0 {
			x.parkAt = now + Instant(time.Second)
			continue
		}
		rec := x.records[ref.Record()]
		if rec == nil {
			rec = &record{sequence: ref.Record(), stamp: it.Published.UnixNano()}
			x.records[ref.Record()] = rec
		}
		rec.stored |= 1 << ref.Index()
		if it.settled {
			x.touch(rec)
			if settlesInGroup {
				urgent[rec] = true
			}
			continue
		}
		rec.left |= 1 << ref.Index()
		it.Ref = ref
		x.weight += it.weight()
		acks = append(acks, it.Sequence)
		if it.noted && it.Attempts == 0 && it.deadLetter() {
			rec.condemn(ref.Index(), it.Disposition)
			urgent[rec] = true
			r.notes.forget(it)
		}
	}
	for rec := range urgent {
		x.writeRecord(rec)
	}
	// Shedding a wait moves the last one to its place.
	for _, t := range slices.Backward(r.waits.inMemory) {
		r.waits.shedIfLong(t, now)
	}
	var last *line
	for _, it := range p.Items {
		l := it.line
		if l == last || l == nil {
			continue
		}
		last = l
		if x.crowded() || l.wakesAt() > now+Instant(time.Minute) {
			x.shed(l, 0)
		} else {
			x.shed(l, x.toKeep(it))
		}
		l.watchExpiry(now)
	}
	return acks
}

// hasWork reports whether records are to be written, shrunk or deleted. A congested source brings no news, although
// parking may become due.
func (x *parkIndex) hasWork(now Instant) bool {
	return len(x.finished) > 0 || x.shouldPark(now) || len(x.sparse) > 0 && x.sparse[0].shrinkAt <= now
}

// shed drops a line's parked messages from memory, except for the first keep messages. They stay in the store.
func (x *parkIndex) shed(l *line, keep int) {
	if l.hasParked() {
		for it := l.back.first; it != nil && it.Ref != 0; it = l.back.first {
			l.back.remove(it)
			x.addLast(l, x.drop(it), it.born)
		}
	} else {
		last := l.front.last()
		for n := int(l.front.len); n > keep && last.Ref == 0; n-- {
			last = last.prev
		}
		if int(l.front.len) <= keep || last.Ref == 0 {
			return
		}
		// What follows the last parked message will lie behind those that are dropped.
		for l.front.last() != last {
			it := l.front.last()
			l.front.remove(it)
			l.back.insert(it, l.back.first)
		}
		keep = min(keep, int(l.front.len)-1)
	}
	// While a load is on its way, what it brings must come next.
	for it := l.front.last(); int(l.front.len) > keep && it.Ref != 0 && !l.loading; it = l.front.last() {
		l.front.remove(it)
		x.addFirst(l, x.drop(it), it.born)
	}
	l.resized()
}

// drop lets go of a parked message that is in no list, and returns where to find it again.
func (x *parkIndex) drop(it *Item) refRange {
	x.weight -= it.weight()
	if g := it.group(); g != nil && g.holder == it {
		g.holder = nil
	}
	if it.progress != nil {
		x.progress[it.Ref] = it.progress
	}
	return rangeOf(it.Ref, it.weight())
}

// shedIfCrowded makes room at the cost of a line that has some time to wait.
func (x *parkIndex) shedIfCrowded(l *line, wait Instant) {
	if x.crowded() && wait > Instant(20*time.Millisecond) {
		x.shed(l, 0)
	}
}
