package schedule

import (
	"math"

	"github.com/shaper/shaper/internal/store/parking"
)

// room is the weight of parked messages that a route keeps in memory: at most about as many KiB.
// Past half of it, lines that have to wait give theirs up.
const room = 24 << 10

func (lot *lot) crowded() bool { return lot.weight > room/2 }

// quantum is the weight of its parked messages that one line keeps in memory. It shrinks as lines grow in
// number, so that they still take turns.
func (r *Route) quantum() int {
	return max(min(room/4/max(r.lot.lines, 1), 1024), 1)
}

// urgent ranks a load that is made even with no room left.
const urgent = math.MinInt64

// wantLoad queues a line to have its next parked messages read back.
func (r *Route) wantLoad(l *line, now Instant) {
	if l.loading {
		return
	}
	at := l.rank()
	if r.overdue(l, now) {
		// It will take no room for long, and must not wait for a route that is paused.
		at.major = urgent + 1
	}
	r.lot.loads.put(l, &l.inLoads, at)
}

// Load is parked messages to read back.
type Load struct {
	Refs []parking.Ref

	lines  []loadPart
	weight int
}

type loadPart struct {
	line  *line
	count int
}

// NextLoad returns what should be read back now, or nil. The caller answers it with Loaded.
func (r *Route) NextLoad() *Load {
	lot := &r.lot
	var load *Load
	for lot.loads.len() > 0 && lot.transit < room/4 && !r.stopped && (load == nil || len(load.Refs) < 1024) {
		// With no room left, only a line that would go ahead of all that wait for their turn is read.
		if first := lot.loads.first(); lot.weight >= room && r.gate.waiting.len() > 0 &&
			first.rank.major >= r.gate.waiting.first().rank.major ||
			lot.weight >= 2*room && (first.rank.major != urgent || r.gate.waiting.len() > 0) {
			break
		}
		l := lot.loads.pop()
		if len(l.parked) == 0 {
			continue
		}
		if load == nil {
			load = &Load{}
		}
		weight := load.add(l, r.quantum(), r.policy.BatchSize-int(l.front.len))
		lot.weight += weight
		lot.transit += weight
	}
	return load
}

// add takes about a quantum from the start of a line's parked messages, or what a batch lacks if that
// is more, and returns its weight.
func (load *Load) add(l *line, quantum, lacks int) (weight int) {
	count := 0
	for len(l.parked) > 0 && (weight < quantum || count < lacks && weight < room/2) {
		first := l.parked[0]
		n := min(first.len(), max((quantum-weight)/first.weight(), min(lacks-count, (room/2-weight)/first.weight()), 1))
		for i := range n {
			load.Refs = append(load.Refs, first.first()+parking.Ref(i))
		}
		count, weight = count+n, weight+n*first.weight()
		if n == first.len() {
			l.parked = l.parked[1:]
		} else {
			l.parked[0] = first.with(first.first()+parking.Ref(n), first.len()-n, 0)
		}
	}
	l.loading = true
	load.lines = append(load.lines, loadPart{l, count})
	load.weight += weight
	return weight
}

// Loaded takes the classified messages of a Load, in the order of its Refs. It returns how many were
// nil, which stands for a message that is no longer in the store.
func (r *Route) Loaded(load *Load, items []*Item, now Instant) (lost int) {
	r.lot.weight -= load.weight
	r.lot.transit -= load.weight
	next := 0
	for _, part := range load.lines {
		l := part.line
		for end := next + part.count; next < end; next++ {
			it := items[next]
			if it == nil {
				lost++
				r.backlog--
				r.lot.finish(load.Refs[next])
				continue
			}
			it.Ref, it.line = load.Refs[next], l
			r.arrive(it, now)
			r.lot.recallVerdict(it)
			r.recall(it)
			r.lot.weight += it.weight()
			l.front.insert(it, nil)
			l.parkedSince = it.born
		}
		l.loading = false
		l.countParked(-part.count)
		l.resized()
		if l.hold == holdLoading || l.queue == nil {
			r.s.wake(l)
		}
	}
	return lost
}
