package schedule

import "time"

// retry is a message that has left its line until its next attempt, so that it holds up no other.
type retry struct {
	line *line
	// prev and next link the line's retries, oldest first. number counts the route's.
	prev, next *retry
	number     uint64
	at         position // in the scheduler's retries

	// item is nil while the message is only parked, at run.
	item     *Item
	run      run
	progress *progress
	born     Instant
	// loading is set once the message is due, and is being read back. outOfTurn sends it first of all.
	loading, outOfTurn bool
}

// stepAside takes it out of the line until its next attempt, or until it expires.
func (l *line) stepAside(it *Item, now Instant) {
	r := l.route
	l.take(it)
	t := l.addRetry(&retry{item: it, progress: it.progress, born: it.born})
	r.retriesInMemory[t] = struct{}{}
	at := it.retryAt()
	if r.policy.MaxWait > 0 {
		at = min(at, it.born+Instant(r.policy.MaxWait))
	}
	// Ties go to the older, so that a batch comes back in order.
	r.s.retries.put(t, &t.at, rank{int64(at), int64(it.born)})
	if at-now > Instant(time.Second) || r.parked.crowded() {
		t.shed()
	}
}

func (l *line) addRetry(t *retry) *retry {
	r := l.route
	r.lastRetry++
	r.retries++
	l.retryCount++
	t.line, t.number = l, r.lastRetry
	if t.progress != nil && t.progress.batch != nil {
		t.progress.batch.aside++
	}
	if l.retries == nil {
		l.retries, t.prev, t.next = t, t, t
		return t
	}
	t.prev, t.next = l.retries.prev, l.retries
	t.prev.next, t.next.prev = t, t
	return t
}

// remove undoes addRetry.
func (t *retry) remove() {
	l, r := t.line, t.line.route
	r.s.retries.remove(&t.at)
	delete(r.retriesInMemory, t)
	r.retries--
	l.retryCount--
	if t.progress != nil && t.progress.batch != nil {
		t.progress.batch.aside--
	}
	t.prev.next, t.next.prev = t.next, t.prev
	if l.retryCount == 0 {
		l.retries = nil
	} else if l.retries == t {
		l.retries = t.next
	}
}

// shed drops the message from memory, if it is parked.
func (t *retry) shed() {
	it, r := t.item, t.line.route
	if it == nil || it.Ref == 0 {
		return
	}
	r.parked.count++
	t.item, t.run = nil, r.parked.drop(it)
	delete(r.retriesInMemory, t)
}

// longIndex is where a line has too many runs to insert at their start for every retry.
const longIndex = 8192

// rejoin puts the message back at the front of its line. One that is only parked is read back for that,
// unless memory is short. It then goes ahead of the line's other parked messages.
func (t *retry) rejoin() {
	l, r := t.line, t.line.route
	switch {
	case t.item != nil:
		t.remove()
		l.putBack(t.item)
	case r.parked.loadRetry(t):
		return
	default:
		t.remove()
		r.parked.count--
		if len(l.parked.runs) < longIndex {
			r.parked.addFirst(l, t.run, t.born)
		} else {
			r.parked.addLast(l, t.run, t.born)
		}
	}
	r.s.wake(l)
}

// recallRetries has up to most of the line's retries rejoin it now, to be judged again. It takes those
// numbered up to last, and returns how many. With endBackoff, their next attempt is due at once.
func (l *line) recallRetries(last uint64, most int, endBackoff bool) (n int) {
	for ; n < most && l.retries != nil && l.retries.number <= last; n++ {
		t := l.retries
		if endBackoff && t.progress != nil {
			t.progress.retryAt = 0
		}
		// One that has to be read back stays in the ring until then, so it moves to the ring's end.
		l.route.lastRetry++
		l.retries, t.number = t.next, l.route.lastRetry
		if !t.loading {
			l.route.s.retries.remove(&t.at)
			t.rejoin()
		}
	}
	return n
}
