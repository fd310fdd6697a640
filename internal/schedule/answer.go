package schedule

import (
	"fmt"
	"slices"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// answerer decides, from the answer to a call, whether its messages end or are called again.
type answerer struct {
	route *Route
	// answered is the memory for the messages of the call that is being answered.
	answered []*Item
	// failedProbes counts the probes that have failed since a message was last delivered or rejected.
	failedProbes int
}

// Done takes the answer to a call.
func (c *Call) Done(a *message.Answer, now Instant) {
	l := c.First.line
	r := l.route
	c.correct(a.Costs, now)
	items, partial := r.answerer.endDelivered(c, a)
	switch o := a.Outcome; {
	case r.policy.Callers && o != message.Unsent:
		r.answerer.concludeCaller(l, c.receiver, items[0], a, now)
	case o == message.Delivered, o == message.Dropped, o == message.Rejected, o == message.Unusable:
		r.answerer.keepPause(l, r.receiver.Answered(&l.receiver, c.receiver, a, nil, false, now))
		r.answerer.failedProbes = 0
		r.answerer.conclude(items, a)
	default:
		r.answerer.retry(l, c.receiver, items, partial, a, now)
	}
	clear(items)
	r.answerer.callEnded(l, now)
}

// endDelivered unlinks a call's messages, and ends the ones that a partial answer says were delivered. It returns
// the others, in memory that is valid until the route's next answer.
func (x *answerer) endDelivered(c *Call, a *message.Answer) (rest []*Item, partial bool) {
	x.answered = x.answered[:0]
	for i, it := 0, c.First; it != nil; i++ {
		next := it.next
		it.next = nil
		if a.Only != nil && !slices.Contains(a.Only, i) {
			it.Attempts++
			it.end()
			partial = true
		} else {
			x.answered = append(x.answered, it)
		}
		if a.MayHaveActed {
			it.ensureProgress().mayHaveActed = true
		}
		it = next
	}
	return x.answered, partial
}

// conclude takes an answer that is final. A batch that is rejected as a whole is halved instead, until
// the bad message stands alone.
func (x *answerer) conclude(items []*Item, a *message.Answer) {
	var d *Disposition
	switch a.Outcome {
	case message.Dropped:
		d = &Disposition{Reason: message.ReasonRejected, Detail: a.Detail, Drop: true}
	case message.Rejected:
		d = &Disposition{Reason: message.ReasonRejected, Detail: a.Detail}
	case message.Unusable:
		d = &Disposition{Reason: message.ReasonBadMessage, Detail: a.Detail}
	default:
	}
	if d != nil && !d.Drop && len(items) > 1 && a.Only == nil {
		x.route.notes.formBatch(items[:len(items)/2])
		x.route.notes.formBatch(items[len(items)/2:])
		for _, it := range items {
			it.giveBack()
		}
		return
	}
	for _, it := range items {
		it.Attempts++
		it.Disposition = d
		it.end()
	}
}

// retry takes an answer after which the messages are to be called again, if they have attempts left.
// partial says that others in the call were delivered. A batch has one history, kept on each member.
func (x *answerer) retry(l *line, call receiver.Call, items []*Item, partial bool, a *message.Answer, now Instant) {
	r := x.route
	var history receiver.History
	if len(items) > 0 {
		history = items[0].ensureProgress().history
	}
	alone := r.classifier.shape.Ordered || l.waiting() == 0
	var verdict receiver.Verdict
	if partial && a.Outcome == message.Failed {
		verdict = r.receiver.FailedInPart(&l.receiver, call, a, &history, now)
	} else {
		verdict = r.receiver.Answered(&l.receiver, call, a, &history, alone, now)
	}
	x.keepPause(l, verdict)
	if call.Probes() && a.Outcome == message.Failed {
		x.failedProbes++
	}
	changed := len(items) > 0 && (int(history.Attempts) != items[0].Attempts || verdict.RetryAt > now || a.MayHaveActed)
	for _, it := range items {
		p := it.ensureProgress()
		p.history, p.retryAt, it.Attempts = history, verdict.RetryAt, int(history.Attempts)
	}
	if verdict.Exhausted {
		d := &Disposition{Reason: message.ReasonRetriesExhausted, Detail: fmt.Sprintf("attempt %d: %s", history.Attempts, a.Detail)}
		for _, it := range items {
			it.Disposition = d
			it.end()
		}
		return
	}
	if r.policy.BatchSize > 1 && len(items) > 0 && (items[0].batch() == nil || items[0].batch().size != len(items)) {
		r.notes.formBatch(items)
	}
	for _, it := range items {
		if changed {
			r.notes.write(it)
		}
		it.giveBack()
	}
}

// keepPause has a long pause outlast a restart.
func (x *answerer) keepPause(l *line, v receiver.Verdict) {
	if v.PausedUntil == 0 {
		return
	}
	key := checkpoint.RoutePauseKey
	if !v.RoutePaused {
		key = checkpoint.PausePrefix + l.key
	}
	x.route.state.Values.Set(key, string(stored.AppendInts(nil, int64(v.PausedUntil))))
}

// Done ends a line's wait for a connection. a is nil, or what kept it from connecting.
func (c *Connect) Done(a *message.Answer, now Instant) {
	l := c.line
	l.connecting = false
	c.kept.end(now)
	l.route.receiver.Connected(&l.receiver, c.receiver, a, now)
	l.route.s.wake(l)
	l.route.answerer.callEnded(l, now)
}

// callEnded wakes the lines that may have been waiting for an answer.
func (x *answerer) callEnded(l *line, now Instant) {
	r, s := x.route, x.route.s
	r.markDirty()
	l.updateState(now)
	waitsWithOthers := l.waitsAt != nil && l.waitsAt.scope == receiver.OneLine
	if l.hold != holdLimit && l.hold != holdLoading && l.queue != &s.ready && !waitsWithOthers && l.since() != Never {
		s.wake(l)
	}
	if r.hold != holdLimit {
		s.open(&r.gate)
	}
	for scope := receiver.BusyLines; scope < receiver.Scopes; scope++ {
		s.open(&r.scopeGates[scope])
	}
}
