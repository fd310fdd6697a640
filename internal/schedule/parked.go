package schedule

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/shaper/shaper/internal/stored"
)

// parkIndex is a route's index of its parked messages, and of the work on them that is under way.
type parkIndex struct {
	route   *Route
	records map[uint64]*record
	// progress has that of the messages which were dropped from memory with some. A note has only part.
	progress map[stored.Ref]*progress
	// changed has the records whose progress is not yet in the journal's values.
	changed []*record
	// finished has the records that wait to be deleted.
	finished []uint64
	// sparse has the records that wait to be shrunk, oldest first.
	sparse []*record
	// found has what Index has found, until Indexed puts it in order.
	found []foundRun

	// count is the number of messages that are parked and not in memory, and lines the number of lines
	// that have any of them.
	count int64
	lines int

	// weight is that of the parked messages that are in memory or on their way there, and transit that
	// of the latter alone.
	weight, transit int
	// loads has the lines that wait to have messages read back.
	loads queue[*line]

	// One Park and one Delete are under way at a time. The next Park is not before parkAt.
	parking, deleting bool
	parkAt            Instant
	// The last search for something to park found nothing at fruitlessAt, when the route had admitted
	// fruitless messages.
	fruitlessAt Instant
	fruitless   uint64
}

// parkedRuns is the messages of one line that are parked and not in memory.
type parkedRuns struct {
	// runs leaves out the messages that are being read back, and count includes them.
	runs  []run
	count int64
	// since is no later than when the first was born.
	since Instant
	// firstSequence is the source's sequence of the first one that a restart found.
	firstSequence uint64
}

// run is messages of one line that lie side by side in a record. It is packed, because there may be
// one for each parked message: the first's Ref, how many follow it, and the greatest weight.
type run uint64

const (
	weightBits = 14
	countBits  = 6
)

func runOf(ref stored.Ref, weight int) run { return run(ref)<<(countBits+weightBits) | run(weight) }

func (r run) first() stored.Ref { return stored.Ref(r >> (countBits + weightBits)) }
func (r run) len() int          { return int(r>>weightBits)&(1<<countBits-1) + 1 }
func (r run) weight() int       { return int(r) & (1<<weightBits - 1) }

// slice returns length of the run's messages, from the one at index from.
func (r run) slice(from, length int) run {
	return runOf(r.first()+stored.Ref(from), r.weight()) | run(length-1)<<weightBits
}

// join returns r followed by next, if they are neighbours.
func (r run) join(next run) (run, bool) {
	if r.first()+stored.Ref(r.len()) != next.first() || r.first().Record() != next.first().Record() {
		return 0, false
	}
	return runOf(r.first(), max(r.weight(), next.weight())).slice(0, r.len()+next.len()), true
}

// weightOf is about the KiB that a message of the given size takes in memory.
func weightOf(size int) int  { return min(1+size>>10, 1<<weightBits-1) }
func (it *Item) weight() int { return weightOf(int(it.size)) }

// addLast adds to the end of a line's parked messages.
func (x *parkIndex) addLast(l *line, next run, born Instant) {
	p := &l.parked
	if !l.split() {
		p.since = born
	}
	x.addCount(l, next.len())
	if n := len(p.runs); n > 0 {
		if joined, ok := p.runs[n-1].join(next); ok {
			p.runs[n-1] = joined
			return
		}
	}
	p.runs = append(p.runs, next)
}

// addFirst adds to the start of a line's parked messages.
func (x *parkIndex) addFirst(l *line, first run, born Instant) {
	p := &l.parked
	p.since = born
	x.addCount(l, first.len())
	if len(p.runs) > 0 {
		if joined, ok := first.join(p.runs[0]); ok {
			p.runs[0] = joined
			return
		}
	}
	p.runs = slices.Insert(p.runs, 0, first)
}

// addLines changes the number of lines that have parked messages.
func (x *parkIndex) addLines(n int) {
	if x.route.attached {
		x.route.s.parkingRoutes += min(x.lines+n, 1) - min(x.lines, 1)
	}
	x.lines += n
}

// addCount changes the number of a line's parked messages. With none left, the line is whole again.
func (x *parkIndex) addCount(l *line, n int) {
	if !l.split() {
		x.addLines(1)
	}
	l.parked.count += int64(n)
	x.count += int64(n)
	if !l.split() {
		x.addLines(-1)
		l.parked.runs = nil
		l.back.moveTo(&l.front)
	}
}

// foundRun is a run that Index has found.
type foundRun struct {
	line     *line
	born     Instant
	sequence uint64
	run      run
}

// Index takes a record that was found in the store: one parked before a restart, or a replay. Its tags
// must be those that the route's Classifier gives. Indexed must follow.
func (r *Route) Index(found stored.Record, now Instant) {
	x := &r.parked
	if x.records[found.Sequence] != nil {
		return
	}
	rec := &record{sequence: found.Sequence, stored: found.Stored, left: found.Stored, stamp: found.Stamp}
	x.records[rec.sequence] = rec
	x.recallRecord(rec)
	if rec.left == 0 || rec.isSparse() {
		x.touch(rec)
	}
	r.backlog += int64(bits.OnesCount64(rec.left))
	for i, tag := range found.All() {
		if rec.left&(1<<i) != 0 {
			x.index(tag, runOf(stored.NewRef(rec.sequence, i), weightOf(tag.Size)), now)
		}
	}
}

func (x *parkIndex) index(tag *stored.Tag, one run, now Instant) {
	r, published, due := x.route, Instant(tag.Published), Instant(tag.Due)
	if len(r.notes.unclaimed) > 0 {
		r.notes.claim(tag.Sequence, tag.Published)
	}
	if due > now {
		r.waits.schedule(one, due, tag.Sequence)
		return
	}
	l, born := r.lines.ofShortKey(tag.Key), max(published+r.publishLag(), due)
	if l.waiting() == 0 {
		l.priority = tag.Priority
	}
	if tag.CollapseKey != "" {
		r.collapser.renew(r.collapser.count(tag.CollapseKey), ageOf(published, due, tag.Sequence, tag.Replay), born, now)
	}
	// Under a new key, two lines may become one. To merge them in strict order, an ordered route's
	// messages are sorted one by one.
	if n := len(x.found); n > 0 && x.found[n-1].line == l && !r.classifier.shape.Ordered {
		if joined, ok := x.found[n-1].run.join(one); ok {
			x.found[n-1].run = joined
			return
		}
	}
	x.found = append(x.found, foundRun{l, born, tag.Sequence, one})
}

// Indexed puts what Index has found into its lines, oldest first.
func (r *Route) Indexed() {
	x := &r.parked
	slices.SortFunc(x.found, func(a, b foundRun) int {
		return cmp.Or(cmp.Compare(a.born, b.born), cmp.Compare(a.sequence, b.sequence))
	})
	for _, f := range x.found {
		if !f.line.split() {
			f.line.parked.firstSequence = f.sequence
		}
		x.addLast(f.line, f.run, f.born)
		if f.line.front.first == nil {
			r.s.wake(f.line)
		}
	}
	x.found = nil
}
