package schedule

import (
	"math"
	"math/bits"

	"github.com/shaper/shaper/internal/stored"
)

// These bound the weight, which is about the KiB, of the parked messages that one route keeps in memory. A route
// has mostRoom while one or two routes park. More routes share twice mostRoom, but each has at least leastRoom.
const (
	mostRoom  = 24 << 10
	leastRoom = 256
)

// urgent is the rank of a load that is made even when parked messages have used up their share of memory.
const urgent = math.MinInt64

// Load is parked messages to read back.
type Load struct {
	Route *Route
	Refs  []stored.Ref

	// Refs has the messages of waits, and then those of lines.
	waits  []*wait
	lines  []loadPart
	weight int
}

type loadPart struct {
	line  *line
	count int
}

func (x *parkIndex) room() int {
	return max(2*mostRoom/max(x.route.s.parkingRoutes, 2), leastRoom)
}

// crowded reports whether lines that have to wait should give up their parked messages.
func (x *parkIndex) crowded() bool { return x.weight > x.room()/2 }

// quantum is the weight of its parked messages that one line keeps in memory. It shrinks as lines grow
// in number, so that they still take turns.
func (x *parkIndex) quantum() int { return max(min(x.room()/4/max(x.lines, 1), 1024), 1) }

// toKeep returns how many messages like it a line keeps in memory.
func (x *parkIndex) toKeep(it *Item) int {
	return max(x.quantum()/it.weight(), x.route.policy.BatchSize)
}

// wantLoad queues a line to have its next parked messages read back.
func (x *parkIndex) wantLoad(l *line, now Instant) {
	if l.loading {
		return
	}
	place := l.rank()
	if l.overdue(now) {
		// The messages will take no room for long, and must not wait for a route that is paused.
		place.major = urgent + 1
	}
	x.loads.put(l, &l.inLoads, place)
}

// hasRoomForWaits reports whether messages whose time is near may be read back. They have more room than
// lines do, since they go ahead of a line's backlog.
func (x *parkIndex) hasRoomForWaits() bool {
	return x.weight < 2*x.room() && x.loadingWeight < x.room()/2
}

// loadNewest has a line's last parked message read back, to be sent out of turn.
func (x *parkIndex) loadNewest(l *line) {
	if l.waits.first != nil && l.waits.first.prev.outOfTurn {
		return // That is under way.
	}
	ranges := l.parked.ranges
	last := ranges[len(ranges)-1]
	if last.len() > 1 {
		ranges[len(ranges)-1] = last.slice(0, last.len()-1)
	} else {
		l.parked.ranges = ranges[:len(ranges)-1]
	}
	x.addCount(l, -1)
	t := &wait{line: l, due: Never, born: l.parked.since, outOfTurn: true}
	t.setRange(last.slice(last.len()-1, 1))
	x.route.waits.add(t)
	x.route.waits.load(t)
}

// nextLoad returns what should be read back now, or nil.
func (x *parkIndex) nextLoad() *Load {
	r := x.route
	if len(r.waits.nextLoad) == 0 && !x.mayLoadLine() {
		return nil
	}
	load := &Load{Route: r, waits: r.waits.nextLoad}
	r.waits.nextLoad = nil
	for _, t := range load.waits {
		for left := t.messages; left != 0; left &= left - 1 {
			load.Refs = append(load.Refs, stored.NewRef(t.record, bits.TrailingZeros64(left)))
		}
		load.weight += t.weight
	}
	for len(load.Refs) < 1024 && x.mayLoadLine() {
		if l := x.loads.pop(); len(l.parked.ranges) > 0 && !l.loading {
			weight := load.addLine(l, x.quantum(), r.policy.BatchSize-int(l.front.len))
			x.weight += weight
			x.loadingWeight += weight
		}
	}
	if len(load.Refs) == 0 {
		return nil
	}
	return load
}

// mayLoadLine reports whether there is room for the first line that waits to be read back.
func (x *parkIndex) mayLoadLine() bool {
	if x.loads.len() == 0 || x.loadingWeight >= x.room()/4 {
		return false
	}
	first, turns := x.loads.first().rank, &x.route.gate.waiting
	if x.weight >= 2*x.room() {
		// What fills the memory may lie behind parked messages, so one line at a time is always read.
		return turns.len() == 0 && (first.major == urgent || x.loadingWeight == 0)
	}
	// With no room left, only a line that would go ahead of all that wait for their turn is read.
	return x.weight < x.room() || turns.len() == 0 || first.major < turns.first().rank.major
}

// addLine takes about a quantum from the start of a line's parked messages, or as many as a batch lacks
// if that is more, and returns their weight.
func (load *Load) addLine(l *line, quantum, lacks int) (weight int) {
	count, p, x := 0, &l.parked, &l.route.parked
	for len(p.ranges) > 0 && (weight < quantum || count < lacks && weight < x.room()/2) {
		first := p.ranges[0]
		n := min(first.len(), max((quantum-weight)/first.weight(), min(lacks-count, (x.room()/2-weight)/first.weight()), 1))
		for i := range n {
			load.Refs = append(load.Refs, first.first()+stored.Ref(i))
		}
		count, weight = count+n, weight+n*first.weight()
		if n == first.len() {
			p.ranges = p.ranges[1:]
		} else {
			p.ranges[0] = first.slice(n, first.len()-n)
		}
	}
	l.loading = true
	load.lines = append(load.lines, loadPart{l, count})
	load.weight += weight
	return weight
}

// Done takes the classified messages, in the order of Refs. A nil item stands for a message that is no
// longer in the store, and Done returns how many of those there were.
func (load *Load) Done(items []*Item, now Instant) (lost int) {
	r, x := load.Route, &load.Route.parked
	x.weight -= load.weight
	x.loadingWeight -= load.weight
	r.markDirty()
	next := 0
	nextItem := func(l *line) *Item {
		it, ref := items[next], load.Refs[next]
		next++
		if it == nil {
			lost++
			r.backlog--
			x.finish(ref)
			delete(x.progress, ref)
			return nil
		}
		it.Ref, it.line = ref, l
		r.arrive(it, now)
		x.recallDisposition(it)
		r.notes.recall(it)
		if p := x.progress[ref]; p != nil {
			it.progress, it.called = p, true
			delete(x.progress, ref)
		}
		if l != nil && it.collapses() {
			r.collapser.recognise(it)
		}
		x.weight += it.weight()
		return it
	}
	for _, t := range load.waits {
		r.waits.remove(t)
		for range t.count() {
			if it := nextItem(t.line); it != nil {
				r.waits.loaded(t, it, now)
			}
		}
		r.waits.wakeBy(now)
	}
	for _, part := range load.lines {
		l := part.line
		for range part.count {
			if it := nextItem(l); it != nil {
				l.front.insert(it, nil)
				l.parked.since = it.born
				if it.keepsPlace() {
					it.giveUpPlace()
				}
			}
		}
		l.loading = false
		x.addCount(l, -part.count)
		l.resized()
		if l.hold == holdLoading || l.queue == nil {
			r.s.wake(l)
		}
	}
	return lost
}
