package shaper

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

// lot is the runner's side of parking.
type lot struct {
	// fruitless is how many messages had been received when Spill last found nothing.
	fruitless uint64
	lookAt    schedule.Instant
	spillAt   schedule.Instant // not before
	spilling  bool
	problem   error

	deleting    bool
	finished    []uint64
	scanning    bool
	lastReplay  uint64
	loadProblem error
}

// patience is the longest that a source's backlog may keep a new key waiting. Past it, messages are
// parked to get at what lies behind them.
const patience = 500 * time.Millisecond

var errStoreReplaced = errors.New("parked messages have been deleted from NATS")

// mayPark reports whether parking could let anything leave sooner.
func (r *runner) mayPark() bool {
	return !r.volatile && r.stores.parking != nil && !r.policy.Paused && (r.classifier.Keyed() || r.route.Retrying())
}

// spill parks messages if the window is full, and the source's backlog is not draining quickly.
func (r *runner) spill(now schedule.Instant) {
	p := &r.lot
	if now < p.spillAt || p.spilling || !r.mayPark() || !r.engine.allowed() {
		return
	}
	// What is pending is a second old at worst, so half a window stands in for what has come since.
	if s := r.reader.State(); !s.Full || float64(s.Pending+int64(r.window.size/2)) < r.window.outflow*patience.Seconds() {
		return
	}
	// Looking takes time, so it waits for the window to have changed.
	if now < p.lookAt && r.totals.Received-p.fruitless < 32 {
		return
	}
	items := r.route.Spill(now)
	if len(items) == 0 {
		p.lookAt, p.fruitless = now+schedule.Instant(livelyTick), r.totals.Received
		return
	}
	msgs := messagesOf(items)
	var refs []parking.Ref
	var err error
	// One write at a time keeps a line's records in order, whatever fails.
	p.spilling = true
	r.background(func() { refs, err = r.stores.parking.Write(r.leased, r.env.RouteID, msgs) }, func(now schedule.Instant) {
		p.spilling = false
		for _, ref := range refs {
			if ref != 0 && ref.Index() == 0 && r.route.Knows(ref.Record()) {
				r.fail(errStoreReplaced)
				clear(refs)
			}
		}
		r.acks = append(r.acks, r.route.Parked(items, refs, now)...)
		if p.problem = err; err != nil {
			p.spillAt = now + schedule.Instant(time.Second)
			r.logRarely("parking", "there is no room to park messages, so they stay in their source, and one key's backlog may hold up others", zap.Error(err))
		}
	})
}

func messagesOf(items []*schedule.Item) []*Message {
	msgs := make([]*Message, len(items))
	for i, it := range items {
		msgs[i] = &it.Message
	}
	return msgs
}

// load reads back the parked messages whose turn is near.
func (r *runner) load() {
	for load := r.route.NextLoad(); load != nil; load = r.route.NextLoad() {
		var items []*schedule.Item
		r.background(func() { items = r.readBack(load.Refs) }, func(now schedule.Instant) {
			if items == nil {
				return
			}
			if lost := r.route.Loaded(load, items, now); lost > 0 {
				r.totals.Lost += uint64(lost)
				r.fail(errStoreReplaced)
			}
		})
	}
}

// readBack keeps trying. It returns nil only if the route stops.
func (r *runner) readBack(refs []parking.Ref) []*schedule.Item {
	for failed := false; ; failed = true {
		msgs, err := r.stores.parking.Read(r.connects, r.env.RouteID, refs)
		if failed || err != nil {
			r.engine.do(func(schedule.Instant) { r.lot.loadProblem = err })
		}
		if err != nil {
			if !timer.Sleep(r.connects, 500*time.Millisecond) {
				return nil
			}
			continue
		}
		items := make([]*schedule.Item, len(msgs))
		for i := range msgs {
			if msgs[i].Subject != "" {
				items[i] = fillItem(new(schedule.Item), &msgs[i], r.origin, r.classifier, r.checker.Load())
			}
		}
		return items
	}
}

// deleteFinished removes the records that have no message left.
func (r *runner) deleteFinished() {
	p := &r.lot
	if p.finished = append(p.finished, r.route.Progress()...); p.deleting || len(p.finished) == 0 {
		return
	}
	records := p.finished
	p.finished, p.deleting = nil, true
	var err error
	r.background(func() { err = r.stores.parking.Delete(r.writes, records) }, func(schedule.Instant) {
		p.deleting = false
		r.route.Deleted(records, err == nil)
	})
}

// findReplays takes in what has been handed to the route since it started: replayed dead letters,
// and the core messages of the worker before.
func (r *runner) findReplays() {
	r.engine.do(func(schedule.Instant) {
		p := &r.lot
		if !r.attached || r.stopping || p.scanning {
			return
		}
		p.scanning = true
		r.background(func() {
			// After an error, the next poll goes on from the last record.
			_ = r.stores.parking.ScanReplays(r.connects, r.env.RouteID, p.lastReplay, func(record uint64, msgs []message.Message) {
				r.engine.do(func(schedule.Instant) {
					r.route.Index(record, msgs)
					r.route.Indexed()
				})
				p.lastReplay = record
			})
		}, func(schedule.Instant) { p.scanning = false })
	})
}
