package schedule

import "time"

// deadLetterRetry is the time between tries to store a dead letter.
const deadLetterRetry = Instant(time.Second)

// end hands a message that is in no list to the engine, to be settled.
func (it *Item) end() {
	r := it.route
	if it.line != nil && !it.departed {
		it.departed = true
		it.line.unsettled++
	}
	if it.Ref == 0 {
		r.bytes -= it.footprint()
	}
	r.notes.leaveBatch(it)
	if it.group() != nil {
		r.collapser.ended(it)
		return
	}
	r.s.work.Ended = append(r.s.work.Ended, it)
}

// giveBack returns a message that has departed to the front of its line.
func (it *Item) giveBack() {
	l := it.line
	if it.departed {
		it.departed = false
		l.unsettled--
	}
	if g := it.group(); g != nil {
		g.returned(it)
	}
	l.putBack(it)
	l.route.s.wake(l)
}

// Settled says that an ended message is done with. It reports whether its source still needs an ack.
func (it *Item) Settled() (ack bool) {
	r := it.route
	it.settled = true
	r.markDirty()
	r.backlog--
	r.notes.forget(it)
	if l := it.line; l != nil {
		l.unsettled--
		if _, blocked := r.deadLetterBlocked.until(l); blocked && it.deadLetter() {
			delete(r.deadLetterBlocked, l)
			r.s.wake(l)
		} else if l.unsettled == 0 && l.queue == nil && l.hold != holdLoading && (l != r.lines.only || l.since() != Never) {
			// An ordered line can go on, and an empty one can be forgotten.
			r.s.wake(l)
		}
	}
	if it.Ref != 0 {
		r.parked.weight -= it.weight()
		r.parked.finish(it.Ref)
	}
	// The record that is being written would bring the message back, so for its group it lasts until Park.Done.
	if it.group() != nil && !it.parking {
		r.collapser.settled(it)
	}
	return it.Ref == 0
}

// DeadLetterBlocked says that an ended message's dead letter could not be stored. The message goes back
// to its line, which stops until there is room.
func (it *Item) DeadLetterBlocked(now Instant) {
	r := it.route
	if it.line == nil {
		it.line = r.lines.of(it.Key)
	}
	r.deadLetterBlocked[it.line] = now + deadLetterRetry
	if it.Ref == 0 {
		r.bytes += it.footprint()
	}
	if it.collapses() {
		r.collapser.reopen(it)
	}
	r.notes.write(it)
	it.giveBack()
}

// blockedLines has the lines whose dead letters cannot be stored, each with the time to try again.
type blockedLines map[*line]Instant

// until reports whether a dead letter of l could not be stored, and when to try again.
func (b blockedLines) until(l *line) (retryAt Instant, blocked bool) {
	if len(b) == 0 {
		return 0, false
	}
	retryAt, blocked = b[l]
	return retryAt, blocked
}
