package shaper

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// read takes messages from the source until ctx ends, or the source does.
func (r *runner) read(ctx context.Context) {
	var msgs []Message
	var items []*schedule.Item
	// Items are filled off the mutex, so a few spare ones are borrowed from the engine each time.
	var spare spares[schedule.Item]
	for {
		var err error
		if cap(msgs) > 4*fullWindow {
			msgs = nil
		}
		msgs, err = r.reader.Read(ctx, msgs[:0])
		for chunk := range slices.Chunk(msgs, atOnce) {
			for i := 0; r.volatile && i < len(chunk); i++ {
				// These were stamped by this machine's clock, not by the server's.
				chunk[i].Published = r.engine.clock.of(chunk[i].Published)
			}
			items = r.appendItems(items[:0], chunk, &spare)
			clear(chunk)
			r.admit(ctx, items, &spare)
			clear(items)
		}
		if err != nil {
			if ctx.Err() == nil && !errors.Is(err, io.EOF) {
				r.fail(err)
			}
			return
		}
	}
}

// admit gives items to the scheduler, and tops up spare for the next.
func (r *runner) admit(ctx context.Context, items []*schedule.Item, spare *spares[schedule.Item]) {
	// A core flood can come faster than its dead letters are stored. It then waits in the source,
	// whose memory is bounded.
	keepingUp := func(schedule.Instant) bool { return len(r.letters.waiting)+len(r.results.waiting) < 4*fullWindow }
	var ok bool
	r.engine.do(func(now schedule.Instant) {
		for _, it := range items {
			r.route.Admit(it, now)
		}
		r.totals.Received += uint64(len(items))
		r.markDirty()
		ok = keepingUp(now)
		spare.topUp(&r.engine.spareItems, min(2*len(items), atOnce))
	})
	if !ok {
		r.engine.await(ctx, keepingUp)
	}
}

// appendItems appends an item for each message.
func (r *runner) appendItems(items []*schedule.Item, msgs []Message, spare *spares[schedule.Item]) []*schedule.Item {
	sink := r.checker.Load()
	for i := range msgs {
		items = append(items, fillItem(spare.take(), &msgs[i], r.origin, r.classifier, sink))
	}
	return items
}

func fillItem(it *schedule.Item, m *Message, origin message.Origin, c *schedule.Classifier, s Sender) *schedule.Item {
	it.Message = *m
	it.Origin = origin
	if c.Classify(it); it.Disposition != nil {
		return it
	}
	if err := s.Check(&it.Message); err != nil {
		it.Disposition = &schedule.Disposition{Reason: message.ReasonBadMessage, Detail: err.Error()}
	}
	return it
}
