package schedule

import (
	"cmp"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/store/parking"
)

// Spill chooses messages to park, so that a full window makes room for what might leave sooner: the
// long lines, those that wait for something of their own, and retries. A plain backlog is left in
// its source. The caller writes them in this order, and then calls Parked.
func (r *Route) Spill(now Instant) []*Item {
	if r.stopped {
		return nil
	}
	const soon = Instant(200 * time.Millisecond)
	var items []*Item
	for t := range r.aside {
		if it := t.item; it != nil && it.held() && it.retryAt > now+soon {
			items = append(items, it)
		}
	}
	type candidate struct {
		line  *line
		wakes Instant
	}
	var candidates []candidate
	var inMemory int
	for _, lines := range r.bySize[1:] {
		for _, l := range lines {
			wakes := r.wakesAt(l)
			inMemory += int(l.front.len + l.back.len)
			if l != r.only && (l.front.len+l.back.len > 1 || l.split() || wakes > now+soon ||
				l.waitsAt != nil && l.waitsAt != &r.gate || r.classifier.priority.Varies()) {
				candidates = append(candidates, candidate{l, wakes})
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
		if items = c.line.appendHeld(items); len(items) >= inMemory*3/4 {
			break
		}
	}
	for _, it := range items {
		it.parking = true
	}
	return items
}

// held reports whether only the source has the message.
func (it *Item) held() bool { return it.Ref == 0 && !it.parking }

func (l *line) appendHeld(items []*Item) []*Item {
	for _, part := range []*list{&l.front, &l.back} {
		for it := part.first; it != nil; it = part.after(it) {
			if it.held() {
				items = append(items, it)
			}
		}
	}
	return items
}

// wakesAt returns when a line that waits for something of its own will be considered again. It is
// zero for a line that only waits for its turn.
func (r *Route) wakesAt(l *line) Instant {
	switch g := l.waitsAt; {
	case l.queue == &r.s.sleepers:
		return Instant(l.queue.entries[l.at-1].rank.major)
	case g != nil && g != &r.gate && g.at != 0:
		return Instant(r.s.alarms.entries[g.at-1].rank.major)
	case g == nil && (l.hold == holdPaused || l.hold == holdOutage):
		return Never
	}
	return 0
}

// Knows reports whether a record is in the route's index. A new one that is means that the store has
// been created again.
func (r *Route) Knows(record uint64) bool { return r.lot.records[record] != nil }

// Parked takes the Refs of messages from Spill, zero where one was not stored. It returns the
// sequences that the source can now be given acks for.
func (r *Route) Parked(items []*Item, refs []parking.Ref, now Instant) (acks []uint64) {
	condemned := map[*record]bool{}
	for i, it := range items {
		ref := refs[i]
		if it.parking = false; ref == 0 {
			continue
		}
		rec := r.lot.records[ref.Record()]
		if rec == nil {
			rec = &record{sequence: ref.Record(), stamp: it.Published.UnixNano()}
			r.lot.records[ref.Record()] = rec
		}
		if it.settled {
			r.lot.touch(rec)
			continue
		}
		rec.left |= 1 << ref.Index()
		it.Ref = ref
		r.lot.weight += it.weight()
		acks = append(acks, it.Sequence)
		if it.noted && it.Attempts == 0 && it.Fate != nil && !it.Fate.Drop {
			rec.condemn(ref.Index(), it.Fate)
			condemned[rec] = true
			r.forgetNote(it)
		}
	}
	// These go in the same batch as the end of the notes that they replace.
	for rec := range condemned {
		r.noteRecord(rec)
	}
	for t := range r.aside {
		t.shed()
	}
	var last *line
	for _, it := range items {
		if l := it.line; l != last {
			last = l
			if r.lot.crowded() || r.wakesAt(l) > now+Instant(time.Minute) {
				r.shed(l, 0)
			} else {
				r.shed(l, max(r.quantum(), r.policy.BatchSize))
			}
			r.watchExpiry(l, now)
		}
	}
	return acks
}

// shed drops a line's parked messages from memory, but for the first few.
func (r *Route) shed(l *line, keep int) {
	if !l.split() {
		// What follows the last parked message will lie behind those that are dropped.
		last := l.front.last()
		for n := int(l.front.len); n > keep && last.Ref == 0; n-- {
			last = last.prev
		}
		if int(l.front.len) <= keep || last.Ref == 0 {
			return
		}
		for l.front.last() != last {
			it := l.front.last()
			l.front.remove(it)
			l.back.insert(it, l.back.first)
		}
		keep = min(keep, int(l.front.len)-1)
	} else {
		for it := l.back.first; it != nil && it.Ref != 0; it = l.back.first {
			l.back.remove(it)
			r.lot.weight -= it.weight()
			l.parkLast(runOf(it.Ref, it.weight()), it.born)
		}
	}
	// While a load is on its way, what it brings must come next.
	for it := l.front.last(); int(l.front.len) > keep && it.Ref != 0 && !l.loading; it = l.front.last() {
		l.front.remove(it)
		r.lot.weight -= it.weight()
		l.parkFirst(runOf(it.Ref, it.weight()), it.born)
	}
	l.resized()
}

// shedIfCrowded makes room at the cost of a line that has some time to wait.
func (r *Route) shedIfCrowded(l *line, wait Instant) {
	if r.lot.crowded() && wait > Instant(20*time.Millisecond) {
		r.shed(l, 0)
	}
}
