package shaper

import (
	"errors"
	"io"
	"slices"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// maxUnsettled is how many ended messages may wait for their dead letters and results before reading pauses. Core
// NATS messages can overflow faster than their dead letters are stored. Further messages then wait in the source,
// whose memory is bounded.
const maxUnsettled = 4 * fullWindow

// readSource gives the source's messages to the scheduler, until the route stops or the source ends.
func (r *runner) readSource() {
	e := r.engine
	var msgs []Message
	var items []*schedule.Item
	// Items are filled off the engine's mutex, so a few free ones are borrowed from the engine each time.
	var free freeList[schedule.Item]
	var keepingUp bool
	check := func(schedule.Instant) bool { return r.settler.waitingLocked() < maxUnsettled }
	admit := func(now schedule.Instant) {
		r.admitLocked(items, now)
		keepingUp = check(now)
		free.topUp(&e.freeItems, min(2*len(items), stepSize))
	}
	var err error
	for err == nil {
		if cap(msgs) > 4*fullWindow {
			msgs = nil
		}
		msgs, err = r.reader.Read(r.running, msgs[:0])
		for chunk := range slices.Chunk(msgs, stepSize) {
			for i := range chunk {
				if r.volatile {
					e.clock.restamp(&chunk[i])
				}
				items = append(items, r.fillItem(free.take(), &chunk[i]))
			}
			clear(chunk)
			e.do(admit)
			clear(items)
			items = items[:0]
			if !keepingUp {
				e.await(r.running, check)
			}
		}
	}
	if r.running.Err() == nil && !errors.Is(err, io.EOF) {
		r.fail(err)
	}
	e.do(func(schedule.Instant) { r.sourceEnded = true })
}

func (r *runner) admitLocked(items []*schedule.Item, now schedule.Instant) {
	for _, it := range items {
		r.route.Admit(it, now)
	}
	r.totals.Received += uint64(len(items))
	r.markDirtyLocked()
}

// fillItem prepares a message for the scheduler, whether it comes from the source or from parking. It
// runs off the engine's mutex.
func (r *runner) fillItem(it *schedule.Item, m *Message) *schedule.Item {
	classify(it, m, r.origin, r.classifier, r.latestSink.Load())
	if inheritance := r.inheritance.Load(); inheritance != nil {
		it.Inherited = inheritance.Tag(m)
	}
	return it
}

// classify works out a message's line and costs, or why it can never be sent.
func classify(it *schedule.Item, m *Message, origin message.Origin, c *schedule.Classifier, s Sender) *schedule.Item {
	it.Message = *m
	it.Origin = origin
	c.Classify(it)
	if it.Disposition != nil {
		return it
	}
	if err := checkMessage(s, &it.Message, c.LookupKey() != ""); err != nil {
		it.Disposition = &schedule.Disposition{Reason: message.ReasonBadMessage, Detail: err.Error()}
	}
	return it
}
