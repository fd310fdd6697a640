package algorithms

import "sort"

// slotLog is a queue of entries. Each is stored with a running total in place of its amount, so that
// sums and searches need no walk. Totals may wrap; only their differences are used. A nil slotLog
// can be read, and is empty.
type slotLog struct {
	entries []entry
	head    int   // entries before it are gone
	base    int64 // the running total before head
}

func (l *slotLog) live() []entry {
	if l == nil {
		return nil
	}
	return l.entries[l.head:]
}

// all yields each entry with its own amount, oldest first.
func (l *slotLog) all(yield func(entry) bool) {
	if l == nil {
		return
	}
	before := l.base
	for _, e := range l.live() {
		if !yield(entry{e.at, e.n - before}) {
			return
		}
		before = e.n
	}
}

func (l *slotLog) sum() int64 {
	live := l.live()
	if len(live) == 0 {
		return 0
	}
	return live[len(live)-1].n - l.base
}

// reaches returns the instant of the entry with which the amounts come to n, for 0 < n <= sum.
func (l *slotLog) reaches(n int64) Instant {
	live := l.live()
	if live[0].n-l.base >= n {
		return live[0].at
	}
	return live[sort.Search(len(live)-1, func(i int) bool { return live[i].n-l.base >= n })].at
}

func (l *slotLog) push(e entry) {
	e.n += l.base + l.sum()
	// Reuse the room at the front once there is enough of it to pay for the copy.
	if len(l.entries) == cap(l.entries) && l.head > len(l.entries)/4 {
		l.entries, l.head = l.entries[:copy(l.entries, l.live())], 0
	}
	l.entries = append(l.entries, e)
}

// trim drops entries up to the instant through, and those hidden behind newer ones that already
// come to more than any limit allows. The second rule keeps sum from overflowing.
func (l *slotLog) trim(through Instant) {
	live := l.live()
	for _, e := range live {
		if e.at > through && live[len(live)-1].n-e.n < maxCount {
			return
		}
		l.head, l.base = l.head+1, e.n
	}
}

// refund takes up to n from the first entry that is no earlier than at, and reports whether there is
// such an entry.
func (l *slotLog) refund(at Instant, n int64) bool {
	live := l.live()
	i := sort.Search(len(live), func(i int) bool { return live[i].at >= at })
	if i == len(live) {
		return false
	}
	before := l.base
	if i > 0 {
		before = live[i-1].n
	}
	n = min(n, live[i].n-before)
	for ; i < len(live); i++ {
		live[i].n -= n
	}
	return true
}
