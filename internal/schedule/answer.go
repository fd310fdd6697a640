package schedule

import (
	"fmt"
	"time"

	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/message"
)

// Answered takes the answer to a call.
func (r *Route) Answered(c Call, a *message.Answer, now Instant) {
	l := c.First.line
	l.calls--
	r.calls--
	r.endProbe(l, c.probe)
	if a.Outcome != message.Unsent {
		r.hearQuota(l, c, a, now)
	}
	switch a.Outcome {
	case message.Delivered:
		r.accepted(l, c, now)
		r.endCall(c, nil)
	case message.Dropped:
		r.accepted(l, c, now)
		r.endCall(c, &Fate{Reason: message.ReasonRejected, Detail: a.Detail, Drop: true})
	case message.Rejected, message.Unusable:
		r.rejected(l, c, a, now)
	case message.Throttled:
		r.throttled(l, c, a, now)
	case message.Failed:
		r.failed(l, c, a, now)
	case message.Outage:
		if !a.WholeRoute {
			c.fail()
		}
		r.down(l, c.First, c.probe, a, now)
		r.returnCall(c)
	case message.Unsent:
		r.returnCall(c)
	}
	r.slotFreed(l)
}

// Connected ends a line's wait for a connection. a is nil, or what kept it from connecting.
func (r *Route) Connected(c Connect, a *message.Answer, now Instant) {
	c.line.connects = false
	r.connects--
	r.endProbe(c.line, c.probe)
	if a != nil && a.Outcome != message.Unsent {
		r.down(c.line, c.First, c.probe, a, now)
	}
	r.s.wake(c.line)
	r.s.open(&r.gate)
}

// slotFreed wakes what may have been waiting for a call to end.
func (r *Route) slotFreed(l *line) {
	if l.hold != holdLimit && l.queue != &r.s.ready && l.waitsAt == nil && l.front.first != nil {
		r.s.wake(l)
	}
	if r.hold != holdLimit {
		r.s.open(&r.gate)
	}
}

// each takes a call apart, and visits its messages.
func (c Call) each(visit func(*Item)) {
	for it := c.First; it != nil; {
		next := it.next
		it.next = nil
		visit(it)
		it = next
	}
}

func (c Call) fail() {
	for it := c.First; it != nil; it = it.next {
		it.failures = min(it.failures, 254) + 1
	}
}

func (r *Route) endCall(c Call, fate *Fate) {
	c.each(func(it *Item) {
		it.Attempts++
		it.Fate = fate
		r.end(it)
	})
}

func (r *Route) returnCall(c Call) { c.each(r.giveBack) }

// giveBack returns a message that has departed to the front of its line.
func (r *Route) giveBack(it *Item) {
	l := it.line
	if it.departed {
		it.departed = false
		l.unsettled--
	}
	l.putBack(it)
	r.s.wake(l)
}

// rejected ends a single message. A batch is halved instead, until the bad message stands alone.
func (r *Route) rejected(l *line, c Call, a *message.Answer, now Instant) {
	reason := message.ReasonBadMessage
	if a.Outcome == message.Rejected {
		reason = message.ReasonRejected
		r.accepted(l, c, now)
	}
	var size, i int32
	for it := c.First; it != nil; it = it.next {
		size++
	}
	if size == 1 {
		r.endCall(c, &Fate{Reason: reason, Detail: a.Detail})
		return
	}
	c.each(func(it *Item) {
		if it.batchCap = size / 2; i >= size/2 {
			it.batchCap = size - size/2
		}
		i++
		r.note(it)
		r.giveBack(it)
	})
}

// failed uses an attempt, unless the failure is part of an outage.
func (r *Route) failed(l *line, c Call, a *message.Answer, now Instant) {
	h := r.failing(l, now)
	c.fail()
	if r.health.outage || h.outage || c.probe != 0 {
		r.probeFailed(l, c.probe, a.Detail, now)
		r.returnCall(c)
		return
	}
	if r.countFailure(l, c.First, a.Detail, now) {
		r.returnCall(c)
		return
	}
	r.useAttempt(c, a.Detail, 0, now)
}

func (r *Route) useAttempt(c Call, detail string, atLeast time.Duration, now Instant) {
	// A batch comes back together.
	retryAt := now + max(r.backoff(c.First.Attempts+1, r.policy.MaxBackoff), Instant(atLeast))
	c.each(func(it *Item) {
		if it.Attempts++; it.Attempts >= r.policy.Attempts {
			it.Fate = &Fate{Reason: message.ReasonRetriesExhausted, Detail: fmt.Sprintf("attempt %d: %s", it.Attempts, detail)}
			r.end(it)
			return
		}
		it.retryAt = retryAt
		r.note(it)
		r.giveBack(it)
	})
}

// backoff returns the wait after the nth failure: doubled each time, and up to a quarter less.
func (r *Route) backoff(n int, most time.Duration) Instant {
	wait := r.policy.Backoff
	for ; n > 1 && wait < most; n-- {
		wait *= 2
	}
	wait = min(wait, most)
	return Instant(wait) - Instant(r.s.jitter.Int64N(int64(wait/4)+1))
}

// end hands a message that is in no list to the caller, to be settled.
func (r *Route) end(it *Item) {
	if it.line != nil && !it.departed {
		it.departed = true
		it.line.unsettled++
	}
	if it.Ref == 0 {
		r.bytes -= it.footprint()
	}
	r.s.work.Ended = append(r.s.work.Ended, it)
}

// Settled says that an ended message is done with. It reports whether its source still needs an ack.
func (r *Route) Settled(it *Item) (ack bool) {
	it.settled = true
	r.Stir()
	r.backlog--
	r.forgetNote(it)
	if l := it.line; l != nil {
		l.unsettled--
		jammed := l.health != nil && l.health.jammed
		if jammed && it.Fate != nil && !it.Fate.Drop {
			r.unjam(l)
			r.s.wake(l)
		} else if l.unsettled == 0 && l.queue == nil && l.hold != holdLoading && (l != r.only || l.front.first != nil) {
			r.s.wake(l)
		}
	}
	if it.Ref != 0 {
		r.lot.weight -= it.weight()
		r.lot.finish(it.Ref)
	}
	return it.Ref == 0
}

// jamPause is the time between tries to store a dead letter.
const jamPause = Instant(time.Second)

// Jammed says that an ended message's dead letter could not be stored. It goes back to its line,
// which stops until there is room.
func (r *Route) Jammed(it *Item, now Instant) {
	if it.line == nil {
		it.line = r.line(it.Key)
	}
	if it.line.health == nil {
		it.line.health = &health{}
	}
	h := it.line.health
	if !h.jammed {
		h.jammed = true
		r.jammed++
	}
	h.jamUntil = now + jamPause
	if it.Ref == 0 {
		r.bytes += it.footprint()
	}
	r.note(it)
	r.giveBack(it)
}

func (r *Route) unjam(l *line) {
	if l.health != nil && l.health.jammed {
		l.health.jammed = false
		r.jammed--
	}
}

func (r *Route) isJammed(key string) bool {
	if r.jammed == 0 {
		return false
	}
	l := r.lines.Get(table.ShortKey(key))
	return l != nil && l.health != nil && l.health.jammed
}

// FirstCall reports, once, that this is the first call for a message, and how long it has waited.
func (it *Item) FirstCall(now Instant) (waited time.Duration, first bool) {
	first, it.called = !it.called, true
	return time.Duration(now - it.born), first
}
