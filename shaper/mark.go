package shaper

import (
	"context"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/journal"
)

// A source's mark says which of its messages are finished, and is stored in the route's journal. A message that is
// parked or dead-lettered counts as finished, which is true only while NATS has that copy. The journal is written
// soon after each such copy, so a journal that has lost writes shows that NATS may have lost copies too.

func (r *runner) setMarkLocked() {
	if !r.markInDoubt {
		r.writers[0].state.SetMark(r.reader.Mark())
	}
}

// saveMarkLocked puts the mark in the next write of the route's own state, if that is due.
func (r *runner) saveMarkLocked() {
	if r.settler.markDue {
		r.settler.ackLocked()
		r.setMarkLocked()
		r.settler.markDue = false
	}
}

// doubtMarkLocked is for a journal that has lost writes. The route starts again with its mark in doubt, and so
// trusts only the acks that NATS still has.
func (r *runner) doubtMarkLocked() {
	if r.volatile || r.callers != nil {
		return
	}
	r.markInDoubt = true
	r.writers[0].state.DoubtMark()
	r.fail(journal.ErrReset)
}

// confirmStored is the runner's Env.Confirm.
func (r *runner) confirmStored(ctx context.Context) (err error) {
	since := r.engine.clock.now()
	if !r.engine.await(ctx, func(now schedule.Instant) bool {
		if r.markInDoubt {
			err = journal.ErrReset
		}
		return r.markInDoubt || r.attached && r.writers[0].checkedSinceLocked(since, now)
	}) {
		return ctx.Err()
	}
	return err
}
