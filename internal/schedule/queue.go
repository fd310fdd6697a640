package schedule

import "github.com/shaper/shaper/internal/table"

// rank orders a queue: the least comes first.
type rank struct{ major, minor int64 }

func (a rank) before(b rank) bool {
	return a.major < b.major || a.major == b.major && a.minor < b.minor
}

// position is a value's place in a queue, from 1. Zero means that it is in none.
type position int32

// queue is a heap whose values know their position, so that they can leave from the middle. It has
// four children to a node, which halves the cache misses at a million entries.
type queue[T any] struct{ entries []entry[T] }

type entry[T any] struct {
	rank  rank
	value T
	at    *position
}

const children = 4

func (q *queue[T]) len() int { return len(q.entries) }

// first returns the least entry of a queue that is not empty.
func (q *queue[T]) first() *entry[T] { return &q.entries[0] }

// due reports whether the first entry of a queue ranked by time has come.
func (q *queue[T]) due(now Instant) bool { return q.next() <= now }

// next returns the first time in a queue ranked by time.
func (q *queue[T]) next() Instant {
	if len(q.entries) == 0 {
		return Never
	}
	return Instant(q.entries[0].rank.major)
}

// timeOf returns the time of a value in a queue ranked by time.
func (q *queue[T]) timeOf(at position) Instant { return Instant(q.entries[at-1].rank.major) }

// put adds a value, or moves it if at says that it is in the queue already.
func (q *queue[T]) put(value T, at *position, r rank) {
	if *at == 0 {
		q.entries = append(q.entries, entry[T]{})
		*at = position(len(q.entries))
	}
	q.sift(int(*at)-1, entry[T]{r, value, at})
}

func (q *queue[T]) pop() T {
	first := q.entries[0]
	q.remove(first.at)
	return first.value
}

// remove takes a value out, if it is in.
func (q *queue[T]) remove(at *position) {
	if *at == 0 {
		return
	}
	i, last := int(*at)-1, len(q.entries)-1
	moved := q.entries[last]
	q.entries = table.Shrink(q.entries)
	*at = 0
	if i != last {
		q.sift(i, moved)
	}
}

// sift puts e where it belongs, starting from the hole at i.
func (q *queue[T]) sift(i int, e entry[T]) {
	for i > 0 && e.rank.before(q.entries[(i-1)/children].rank) {
		i = q.fill(i, (i-1)/children)
	}
	for first := i*children + 1; first < len(q.entries); first = i*children + 1 {
		least := first
		for c := first + 1; c < min(first+children, len(q.entries)); c++ {
			if q.entries[c].rank.before(q.entries[least].rank) {
				least = c
			}
		}
		if !q.entries[least].rank.before(e.rank) {
			break
		}
		i = q.fill(i, least)
	}
	q.entries[i] = e
	*e.at = position(i + 1)
}

// fill moves an entry into the hole, and returns the new hole.
func (q *queue[T]) fill(hole, from int) int {
	q.entries[hole] = q.entries[from]
	*q.entries[hole].at = position(hole + 1)
	return from
}
