package schedule

import (
	"math/bits"
	"time"

	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
)

// wait is messages that are kept out of line until a time, so that they hold up no others. It is the one
// mechanism behind retries, not_before and a collapse's wait.
//
// A wait has either one message in memory, or messages of one parked record. All of a record's scheduled
// messages share one wait, so a million of them take some thousands of waits.
type wait struct {
	// line is the line that the message returns to the front of. It is nil for scheduled messages, which
	// join the end of their lines when they are due.
	line *line
	// due is when the first message is to be let in. Ties go to the lowest sequence.
	due, born Instant
	sequence  uint64

	item *Item
	// While item is nil, messages has a bit for each message of record, which together have weight.
	record, messages uint64
	weight           int

	// batch and group are those of a single message.
	batch *batch
	group *group

	// prev and next link the waits of one ring, oldest first. number counts the route's waits.
	prev, next *wait
	number     uint64
	// These are its places in the list's due, toLoad and inMemory.
	at, loadAt, memoryAt position

	loading   bool
	rejudging bool // it is to be read back now, to be judged again
	outOfTurn bool // its message goes ahead of all others
}

// ring is the waits of one line, or the scheduled ones of a route.
type ring struct {
	first    *wait
	messages int64
}

// waitList is a route's waits. They end strictly in order: one whose messages are still being read back
// keeps the later ones waiting. To avoid that, messages are read back a little ahead of their time.
type waitList struct {
	route *Route
	// due has every wait, and toLoad the parked ones, by when they are to be read back.
	due, toLoad queue[*wait]
	inMemory    []*wait
	scheduled   ring
	// nextLoad has the waits for the route's next Load, and toRejudge counts the waits that are rejudging.
	nextLoad  []*wait
	toRejudge int

	lastNumber uint64
	at         position // in the scheduler's waitLists
	// longSince is when a message that is not parked began a long wait, or zero if none has.
	longSince Instant
}

const (
	// loadAhead is how long before its time a parked message is read back.
	loadAhead = Instant(300 * time.Millisecond)
	// A parked message stays in memory for a wait of up to shortWait.
	shortWait = Instant(2 * time.Second)
	// A message with a longWait is parked even if its source is not congested, since the source's own
	// retention may remove it before its time.
	longWait = Instant(time.Minute)
	// loadRetry is how soon reading back is tried again when memory is short.
	loadRetry = Instant(10 * time.Millisecond)
)

func (t *wait) count() int64 { return int64(max(bits.OnesCount64(t.messages), 1)) }

func (w *waitList) ringOf(t *wait) *ring {
	if t.line == nil {
		return &w.scheduled
	}
	return &t.line.waits
}

// delay keeps a message that is in no list until due. It then returns to it.line or, if that is nil, joins
// its line. A message that can expire is let in when it does.
func (w *waitList) delay(it *Item, due, now Instant) {
	if due == Never {
		// It waits for an older message of its collapse key, which may be in line behind the rest of its batch.
		w.route.notes.leaveBatch(it)
	}
	due = w.orExpiry(due, it.born)
	t := &wait{line: it.line, due: due, sequence: it.Sequence, born: it.born, item: it, batch: it.batch()}
	if g := it.group(); g != nil && !g.supersedes(it) {
		t.group, g.aside = g, t
	}
	w.add(t)
	if it.Ref == 0 && due != Never && due-now > longWait && w.longSince == 0 {
		w.longSince = now
	}
	w.shedIfLong(t, now)
}

// orExpiry returns due, or when a message expires if that is sooner.
func (w *waitList) orExpiry(due, born Instant) Instant {
	if maxWait := Instant(w.route.policy.MaxWait); maxWait > 0 {
		return min(due, born+maxWait)
	}
	return due
}

// retime brings a line's wait forward, as far as a new policy may have. A message that is let in too soon
// waits again.
func (w *waitList) retime(t *wait) {
	due := w.orExpiry(t.due, t.born)
	if g := t.group; g != nil && g.first != 0 {
		due = min(due, g.dueAt(w.route))
	}
	if due < t.due {
		w.setDue(t, due)
	}
}

func (w *waitList) add(t *wait) {
	w.lastNumber++
	t.number = w.lastNumber
	ring := w.ringOf(t)
	ring.messages += t.count()
	if ring.first == nil {
		ring.first, t.prev, t.next = t, t, t
	} else {
		t.prev, t.next = ring.first.prev, ring.first
		t.prev.next, t.next.prev = t, t
	}
	if t.batch != nil {
		t.batch.aside++
	}
	if t.item != nil {
		w.inMemory = append(w.inMemory, t)
		t.memoryAt = position(len(w.inMemory))
	} else {
		w.route.parked.count += t.count()
	}
	w.setDue(t, t.due)
}

// remove undoes add.
func (w *waitList) remove(t *wait) {
	w.due.remove(&t.at)
	w.toLoad.remove(&t.loadAt)
	ring := w.ringOf(t)
	ring.messages -= t.count()
	t.prev.next, t.next.prev = t.next, t.prev
	if ring.messages == 0 {
		ring.first = nil
	} else if ring.first == t {
		ring.first = t.next
	}
	if t.batch != nil {
		t.batch.aside--
	}
	if t.group != nil && t.group.aside == t {
		t.group.aside = nil
	}
	if t.rejudging {
		w.toRejudge--
	}
	if t.item != nil {
		w.leaveMemory(t)
		return
	}
	w.route.parked.count -= t.count()
	if rec := w.route.parked.records[t.record]; rec.scheduled == t {
		rec.scheduled = nil
	}
}

func (w *waitList) leaveMemory(t *wait) {
	last := w.inMemory[len(w.inMemory)-1]
	w.inMemory[t.memoryAt-1], last.memoryAt = last, t.memoryAt
	w.inMemory = table.Shrink(w.inMemory)
}

// setDue moves a wait to another time.
func (w *waitList) setDue(t *wait, due Instant) {
	t.due = due
	w.due.put(t, &t.at, rank{int64(due), int64(t.sequence)})
	switch {
	case t.item != nil || t.loading:
	case t.rejudging:
		w.toLoad.put(t, &t.loadAt, rank{0, int64(t.number)})
	case due != Never:
		w.toLoad.put(t, &t.loadAt, rank{int64(due - loadAhead), int64(t.sequence)})
	}
	w.wakeBy(min(w.due.next(), w.toLoad.next()))
}

// wakeBy has the list advanced at the given time, unless that is to happen sooner.
func (w *waitList) wakeBy(at Instant) {
	lists := &w.route.s.waitLists
	if at != Never && w.route.attached && (w.at == 0 || at < lists.timeOf(w.at)) {
		lists.put(w, &w.at, rank{major: int64(at)})
	}
}

// shedIfLong drops a wait's message from memory, if it is parked and not due soon.
func (w *waitList) shedIfLong(t *wait, now Instant) {
	x, it := &w.route.parked, t.item
	if it.Ref == 0 || t.due-now <= shortWait && !x.crowded() || t.due-now <= 2*loadAhead {
		return
	}
	if t.line == nil {
		w.remove(t)
		w.schedule(x.drop(it), t.due, t.sequence)
		return
	}
	w.leaveMemory(t)
	x.count++
	t.item = nil
	t.setRange(x.drop(it))
	w.setDue(t, t.due)
}

func (t *wait) setRange(one refRange) {
	t.record, t.messages, t.weight = one.first().Record(), 1<<one.first().Index(), one.weight()
}

// schedule adds a parked message, which is not in memory, to the wait of its record.
func (w *waitList) schedule(one refRange, due Instant, sequence uint64) {
	x := &w.route.parked
	rec := x.records[one.first().Record()]
	t := rec.scheduled
	if t == nil || t.loading {
		rec.scheduled = &wait{due: due, sequence: sequence}
		rec.scheduled.setRange(one)
		w.add(rec.scheduled)
		return
	}
	t.messages |= 1 << one.first().Index()
	t.weight += one.weight()
	w.scheduled.messages++
	x.count++
	if (rank{int64(due), int64(sequence)}).before(rank{int64(t.due), int64(t.sequence)}) {
		t.sequence = sequence
		w.setDue(t, due)
	}
}

// advance starts to read back the messages whose time is near, and lets in those whose time has come.
func (w *waitList) advance(now Instant) {
	x := &w.route.parked
	for n := 0; n < stepLines && w.toLoad.due(now) && x.hasRoomForWaits(); n++ {
		w.load(w.toLoad.first().value)
	}
	for n := 0; n < stepLines && w.due.due(now); n++ {
		t := w.due.first().value
		if t.item == nil && !t.loading && t.line != nil && !x.hasRoomForWaits() {
			w.returnParked(t)
			continue
		}
		if t.item == nil {
			// Load.Done wakes the list again.
			w.load(t)
			w.wakeBy(max(w.toLoad.next(), now+loadRetry))
			return
		}
		w.letIn(t, now)
	}
	loadAt := w.toLoad.next()
	if !x.hasRoomForWaits() {
		loadAt = max(loadAt, now+loadRetry)
	}
	w.wakeBy(min(w.due.next(), loadAt))
}

// load puts a parked wait in the route's next Load.
func (w *waitList) load(t *wait) {
	if t.loading {
		return
	}
	x := &w.route.parked
	w.toLoad.remove(&t.loadAt)
	t.loading = true
	x.weight += t.weight
	x.loadingWeight += t.weight
	w.nextLoad = append(w.nextLoad, t)
	w.route.markDirty()
}

// loaded takes a message of a wait that has been read back and removed. It waits on in memory.
func (w *waitList) loaded(t *wait, it *Item, now Instant) {
	switch {
	case t.outOfTurn:
		t.line.putFirst(it)
		w.route.s.wake(t.line)
	case w.endIfDoomed(it, now):
	case t.line == nil:
		w.delay(it, it.due(), now)
	case t.group != nil && t.group.placeholder != nil && t.group.placeholder.list != nil:
		t.line.replace(t.group.placeholder, it)
	default:
		w.delay(it, t.due, now)
	}
	if t.group == nil {
		return
	}
	t.group.placeholder = nil
	// The line may be waiting for this message to take an older one's place. A line that waits for anything
	// else may have dropped that one from memory, and would read both back again and again.
	if t.line.hold == holdLoading {
		w.route.s.wake(t.line)
	}
}

// endIfDoomed ends a message that is in no list, if it is never to be sent.
func (w *waitList) endIfDoomed(it *Item, now Instant) bool {
	if it.Disposition == nil {
		it.Disposition = w.route.judge(it, now)
	}
	if it.Disposition != nil {
		it.end()
	}
	return it.Disposition != nil
}

// letIn ends a wait that is in memory.
func (w *waitList) letIn(t *wait, now Instant) {
	r, it := w.route, t.item
	w.remove(t)
	if t.line != nil {
		t.line.putBack(it)
		r.s.wake(t.line)
		return
	}
	l := r.lines.of(it.Key)
	it.arrived = now
	l.enter(it, now)
	// Very many may be due at once. Those that their line cannot send soon go back to being only parked.
	switch keep := r.parked.toKeep(it); {
	case it.Ref == 0:
	case r.parked.weight > r.parked.room() && r.gate.waiting.len() > 0:
		r.parked.shed(l, 0)
	case l.hasParked() || l.inMemory() > 2*keep:
		r.parked.shed(l, keep)
	}
	r.markDirty()
}

// catchUp lets in the messages in memory that were due by an earlier time. It keeps them ahead of one that
// was published then, although the source hands over all of a backlog at once. It reports false if some are
// still to be read back.
func (w *waitList) catchUp(to, now Instant) bool {
	for w.scheduled.messages > 0 && w.due.due(to) {
		t := w.due.first().value
		if t.item == nil {
			return false
		}
		w.letIn(t, now)
	}
	return true
}

// longIndex is where a line has too many ranges to insert at their start for every wait.
const longIndex = 8192

// returnParked ends a line's wait without reading its message back, for which memory is short. The message
// goes ahead of the line's other parked ones.
func (w *waitList) returnParked(t *wait) {
	x, l := &w.route.parked, t.line
	w.remove(t)
	one := rangeOf(stored.NewRef(t.record, bits.TrailingZeros64(t.messages)), t.weight)
	if len(l.parked.ranges) < longIndex {
		x.addFirst(l, one, t.born)
	} else {
		x.addLast(l, one, t.born)
	}
	w.route.s.wake(l)
}

// rejudge has a wait's messages judged again now, and ended if they are not to be sent.
func (w *waitList) rejudge(t *wait, now Instant) {
	switch {
	case t.item == nil && !t.rejudging:
		t.rejudging = true
		w.toRejudge++
		w.setDue(t, t.due)
	case t.item != nil && w.route.judge(t.item, now) != nil:
		w.remove(t)
		w.endIfDoomed(t.item, now)
	}
}

// visit calls f for up to most of a ring's waits that are numbered up to last, and returns how many. Each
// is renumbered and moved to the ring's end, so that the next visit goes on where this one stopped.
func (w *waitList) visit(ring *ring, last uint64, most int, f func(*wait)) (n int) {
	for ; n < most && ring.first != nil && ring.first.number <= last; n++ {
		t := ring.first
		w.lastNumber++
		ring.first, t.number = t.next, w.lastNumber
		f(t)
	}
	return n
}

// endBackoff makes the next attempt of a line's waiting message due at once.
func (w *waitList) endBackoff(t *wait) {
	p := w.route.parked.progress[stored.NewRef(t.record, bits.TrailingZeros64(t.messages))]
	if t.item != nil {
		p = t.item.progress
	}
	if p != nil {
		p.retryAt = 0
		w.setDue(t, 0)
	}
}
