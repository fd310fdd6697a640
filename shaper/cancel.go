package shaper

import (
	"slices"
	"time"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// keepCancel is how long an order to cancel stays on record after its message is settled. Until NATS knows that
// the message is settled, a crash would bring the message back, and the order would be needed again.
const keepCancel = schedule.Instant(30 * time.Second)

// cancellation is the progress of an order to drop one message.
type cancellation struct {
	givenAt, settledAt schedule.Instant
	// dropped says that the message was settled by this order, and not by a call that was already in flight.
	dropped bool
}

// setCancelsLocked takes the orders to cancel as they are now recorded.
func (q *orderQueue) setCancelsLocked(orders []control.Cancel, now schedule.Instant) {
	before := q.cancels
	q.cancels = make(map[stored.Identity]*cancellation, len(orders))
	for _, order := range orders {
		c := before[order.Identity]
		if c == nil {
			c = &cancellation{givenAt: now}
			q.runner.route.Purges().Cancel(order.Identity, string(order.Key), order.Parked, now)
		}
		q.cancels[order.Identity] = c
	}
	for id := range before {
		if q.cancels[id] == nil {
			q.runner.route.Purges().Uncancel(id)
		}
	}
}

// settledLocked notes the end of a message that may have been cancelled.
func (q *orderQueue) settledLocked(it *schedule.Item) {
	if len(q.cancels) == 0 {
		return
	}
	if c := q.cancels[it.Identity()]; c != nil {
		c.settledAt, c.dropped = q.runner.engine.now, it.Disposition != nil && it.Disposition.Reason == message.ReasonPurged
	}
}

// retireCancelsLocked takes the finished orders to cancel off the record. It is called each second. An order
// whose message never came, as when the stream has removed it, is finished once the route is empty.
func (q *orderQueue) retireCancelsLocked(now schedule.Instant) {
	r := q.runner
	if len(q.cancels) == 0 || now < q.retireAt || !r.engine.allowed() || r.writers[0].problem != nil {
		return
	}
	finished := map[stored.Identity]bool{}
	for id, c := range q.cancels {
		if c.settledAt == 0 && r.route.Empty(c.givenAt) {
			c.settledAt = now
		}
		if c.settledAt != 0 && now > c.settledAt+keepCancel {
			finished[id] = true
		}
	}
	if len(finished) > 0 {
		q.retireAt = now + schedule.Instant(requestTimeout)
		go q.removeFromRecord(func(o *control.Orders) {
			o.Cancels = slices.DeleteFunc(o.Cancels, func(c control.Cancel) bool { return finished[c.Identity] })
		})
	}
}

// droppedLocked reports whether an order to cancel has dropped this message.
func (q *orderQueue) droppedLocked(id stored.Identity) bool {
	c := q.cancels[id]
	return c != nil && c.dropped
}
