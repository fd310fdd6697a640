package shaper

import (
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
)

// keepHouse does what needs no hurry.
func (r *runner) keepHouse() {
	e := r.engine
	e.mu.Lock()
	now := e.clock.now()
	due := r.attached && (r.active || now >= r.tidyAt)
	e.mu.Unlock()
	if !due {
		return
	}
	e.do(func(now schedule.Instant) {
		if !r.attached {
			return
		}
		r.active = false
		r.resizeWindow(now)
		source := r.reader.State()
		if now >= r.tidyAt {
			r.tidyAt = now + schedule.Instant(idleTick*9/10)
			r.everySecond(source, now)
		}
		if r.route.Maintain(now) {
			r.markDirty()
		}
	})
}

func (r *runner) everySecond(source SourceState, now schedule.Instant) {
	lag := r.stores.lag()
	r.route.SetLag(lag)
	ledger := r.accounts[0].ledger
	if source.Pending == 0 && !source.Full && source.Problem == "" && r.engine.allowed() {
		ledger.Budgets.CaughtUp(now - lag)
	}
	if !r.stopping {
		ledger.SetMark(r.reader.Mark())
	}
	r.countLost(source)
	r.purge(now)
	r.gauge.sample(now, r.totals.Received+uint64(source.Pending), r.sent)
	r.logState(source, now)
}

func (r *runner) countLost(source SourceState) {
	lost := source.Lost - r.lost
	if r.lost = source.Lost; lost <= 0 {
		return
	}
	if r.volatile {
		r.totals.Dropped += uint64(lost)
		r.logRarely("max_bytes", "dropping messages, since the source's max_bytes is reached")
		return
	}
	r.totals.Lost += uint64(lost)
	r.logRarely("retention", "the stream's own retention is removing messages that wait", zap.Int64("messages", lost))
}
