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
	// progress keeps the progress of messages that were dropped from memory. A note in the journal has only a part
	// of it.
	progress map[stored.Ref]*progress
	// changed has the records whose progress is not yet in the journal's values.
	changed []*record
	// finished has the records that wait to be deleted.
	finished []uint64
	// sparse has the records that wait to be shrunk, oldest first.
	sparse []*record
	// found has what Index has found, until Indexed puts it in order.
	found []foundRange

	// count is the number of messages that are parked and not in memory, and lines the number of lines
	// that have any of them.
	count int64
	lines int

	// weight is the total weight of the parked messages that are in memory or being read back. loadingWeight is
	// the part that is being read back. See weightOf.
	weight, loadingWeight int
	// loads has the lines that wait to have messages read back.
	loads queue[*line]

	// One Park and one Delete are under way at a time. The next Park is not before parkAt.
	parking, deleting bool
	parkAt            Instant
	// The last search for something to park found nothing. It was made at emptySearchAt, when the route had
	// admitted emptySearchAdmitted messages.
	emptySearchAt       Instant
	emptySearchAdmitted uint64
}

// parkedRanges is the messages of one line that are parked and not in memory.
type parkedRanges struct {
	// ranges leaves out the messages that are being read back, and count includes them.
	ranges []refRange
	count  int64
	// since is no later than when the first was born.
	since Instant
	// firstSequence is the source's sequence of the first one that a restart found.
	firstSequence uint64
}

// refRange is messages of one line that lie side by side in a record. It is packed, because there may be
// one for each parked message: the first's Ref, how many follow it, and the greatest weight.
type refRange uint64

const (
	weightBits = 14
	countBits  = 6
)

func rangeOf(ref stored.Ref, weight int) refRange {
	return refRange(ref)<<(countBits+weightBits) | refRange(weight)
}

func (r refRange) first() stored.Ref { return stored.Ref(r >> (countBits + weightBits)) }
func (r refRange) len() int          { return int(r>>weightBits)&(1<<countBits-1) + 1 }
func (r refRange) weight() int       { return int(r) & (1<<weightBits - 1) }

// slice returns length of the range's messages, from the one at index from.
func (r refRange) slice(from, length int) refRange {
	return rangeOf(r.first()+stored.Ref(from), r.weight()) | refRange(length-1)<<weightBits
}

// join returns r followed by next, if they are neighbours.
func (r refRange) join(next refRange) (refRange, bool) {
	if r.first()+stored.Ref(r.len()) != next.first() || r.first().Record() != next.first().Record() {
		return 0, false
	}
	return rangeOf(r.first(), max(r.weight(), next.weight())).slice(0, r.len()+next.len()), true
}

// weightOf is about the KiB that a message of the given size takes in memory.
func weightOf(size int) int  { return min(1+size>>10, 1<<weightBits-1) }
func (it *Item) weight() int { return weightOf(int(it.size)) }

// addLast adds to the end of a line's parked messages.
func (x *parkIndex) addLast(l *line, next refRange, born Instant) {
	p := &l.parked
	if !l.hasParked() {
		p.since = born
	}
	x.addCount(l, next.len())
	if n := len(p.ranges); n > 0 {
		if joined, ok := p.ranges[n-1].join(next); ok {
			p.ranges[n-1] = joined
			return
		}
	}
	p.ranges = append(p.ranges, next)
}

// addFirst adds to the start of a line's parked messages.
func (x *parkIndex) addFirst(l *line, first refRange, born Instant) {
	p := &l.parked
	p.since = born
	x.addCount(l, first.len())
	if len(p.ranges) > 0 {
		if joined, ok := first.join(p.ranges[0]); ok {
			p.ranges[0] = joined
			return
		}
	}
	p.ranges = slices.Insert(p.ranges, 0, first)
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
	if !l.hasParked() {
		x.addLines(1)
	}
	l.parked.count += int64(n)
	x.count += int64(n)
	if !l.hasParked() {
		x.addLines(-1)
		l.parked.ranges = nil
		l.back.moveTo(&l.front)
	}
}

// foundRange is a refRange that Index has found.
type foundRange struct {
	line     *line
	born     Instant
	sequence uint64
	refRange refRange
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
			x.index(tag, rangeOf(stored.NewRef(rec.sequence, i), weightOf(tag.Size)), now)
		}
	}
}

func (x *parkIndex) index(tag *stored.Tag, one refRange, now Instant) {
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
		if joined, ok := x.found[n-1].refRange.join(one); ok {
			x.found[n-1].refRange = joined
			return
		}
	}
	x.found = append(x.found, foundRange{l, born, tag.Sequence, one})
}

// Indexed puts what Index has found into its lines, oldest first.
func (r *Route) Indexed() {
	x := &r.parked
	slices.SortFunc(x.found, func(a, b foundRange) int {
		return cmp.Or(cmp.Compare(a.born, b.born), cmp.Compare(a.sequence, b.sequence))
	})
	for _, f := range x.found {
		if !f.line.hasParked() {
			f.line.parked.firstSequence = f.sequence
		}
		x.addLast(f.line, f.refRange, f.born)
		if f.line.front.first == nil {
			r.s.wake(f.line)
		}
	}
	x.found = nil
}
