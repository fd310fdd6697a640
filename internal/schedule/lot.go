package schedule

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/message"
)

// lot is a route's index of its parked messages.
type lot struct {
	records  map[uint64]*record
	changed  []*record
	count    int64 // messages that are parked and not in memory
	lines    int   // lines that have such messages
	indexing []indexed

	// weight is that of the parked messages that are in memory, or on their way there.
	weight, transit int
	loads           queue[*line]
}

// run is messages of one line that lie side by side in a record. It is packed, because there may be
// one for each parked message: the first's Ref, how many follow it, and the greatest weight.
type run uint64

const (
	weightBits = 14
	countBits  = 6
)

func runOf(ref parking.Ref, weight int) run {
	return run(ref)<<(countBits+weightBits) | run(weight)
}

func (r run) first() parking.Ref { return parking.Ref(r >> (countBits + weightBits)) }
func (r run) len() int           { return int(r>>weightBits)&(1<<countBits-1) + 1 }
func (r run) weight() int        { return int(r) & (1<<weightBits - 1) }

func (r run) with(first parking.Ref, length, weight int) run {
	return runOf(first, max(weight, r.weight())) | run(length-1)<<weightBits
}

// join returns r followed by next, if they are neighbours.
func (r run) join(next run) (run, bool) {
	if r.first()+parking.Ref(r.len()) != next.first() || r.first().Record() != next.first().Record() {
		return 0, false
	}
	return r.with(r.first(), r.len()+next.len(), next.weight()), true
}

// weightOf is about the KiB that a message takes in memory.
func weightOf(size int) int  { return min(1+size>>10, 1<<weightBits-1) }
func (it *Item) weight() int { return weightOf(int(it.size)) }

// parkLast adds to the end of a line's parked messages.
func (l *line) parkLast(next run, born Instant) {
	if !l.split() {
		l.parkedSince = born
	}
	l.countParked(next.len())
	if n := len(l.parked); n > 0 {
		if joined, ok := l.parked[n-1].join(next); ok {
			l.parked[n-1] = joined
			return
		}
	}
	l.parked = append(l.parked, next)
}

// parkFirst adds to the start of them.
func (l *line) parkFirst(first run, born Instant) {
	l.parkedSince = born
	l.countParked(first.len())
	if len(l.parked) > 0 {
		if joined, ok := first.join(l.parked[0]); ok {
			l.parked[0] = joined
			return
		}
	}
	l.parked = slices.Insert(l.parked, 0, first)
}

func (l *line) countParked(n int) {
	lot := &l.route.lot
	if !l.split() {
		lot.lines++
	}
	l.parkedCount += int64(n)
	lot.count += int64(n)
	if !l.split() {
		lot.lines--
		l.parked = nil
		l.back.moveTo(&l.front)
	}
}

// indexed is a run that has been found, before the runs are put in order.
type indexed struct {
	line     *line
	born     Instant
	sequence uint64
	run      run
}

// Index takes a record that was found in the store: one parked before a restart, or a replay. Lines
// are worked out afresh, so a new key applies to what waits. Indexed must follow.
func (r *Route) Index(sequence uint64, msgs []message.Message) {
	if len(msgs) == 0 || r.lot.records[sequence] != nil {
		return
	}
	rec := &record{sequence: sequence, left: 1<<len(msgs) - 1, stamp: msgs[0].Published.UnixNano()}
	r.lot.records[sequence] = rec
	r.recallRecord(rec)
	if rec.left == 0 {
		r.lot.touch(rec)
	}
	r.backlog += int64(bits.OnesCount64(rec.left))
	for i := range msgs {
		if rec.left&(1<<i) != 0 {
			r.index(&msgs[i], parking.NewRef(sequence, i))
		}
	}
}

func (r *Route) index(m *message.Message, ref parking.Ref) {
	if len(r.unclaimed) > 0 {
		delete(r.unclaimed, string(noteKey(m)))
	}
	// A message that has no key is dead-lettered when it is read back.
	m.Key, _ = r.classifier.key(m)
	l, next := r.line(m.Key), runOf(ref, weightOf(m.Size()))
	if l.waiting() == 0 {
		priority, _ := r.classifier.priority.Of(m)
		l.priority = clampPriority(priority)
	}
	// Under a new key, two lines may become one. To merge them in strict order, an ordered route's
	// messages are sorted one by one.
	if n := len(r.lot.indexing); n > 0 && r.lot.indexing[n-1].line == l && !r.classifier.shape.Ordered {
		if joined, ok := r.lot.indexing[n-1].run.join(next); ok {
			r.lot.indexing[n-1].run = joined
			return
		}
	}
	r.lot.indexing = append(r.lot.indexing, indexed{l, r.bornAt(m), m.Sequence, next})
}

// Indexed puts what Index has found into its lines, oldest first.
func (r *Route) Indexed() {
	slices.SortFunc(r.lot.indexing, func(a, b indexed) int {
		return cmp.Or(cmp.Compare(a.born, b.born), cmp.Compare(a.sequence, b.sequence))
	})
	for _, x := range r.lot.indexing {
		if !x.line.split() {
			x.line.foundSequence = x.sequence
		}
		x.line.parkLast(x.run, x.born)
		if x.line.front.first == nil {
			r.s.wake(x.line)
		}
	}
	r.lot.indexing = nil
}
