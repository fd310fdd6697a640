package shaper

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

// lot is the runner's side of parking.
type lot struct {
	problem, loadProblem error
	scanning             bool
	lastReplay           uint64
}

// patience is the longest that a source's backlog may keep a new key waiting. Past it, messages are
// parked to get at what lies behind them.
const patience = 500 * time.Millisecond

var errStoreReplaced = errors.New("parked messages have been deleted from NATS")

// Congested implements schedule.Source.
func (r *runner) Congested() bool {
	if r.stores.parking == nil || !r.engine.allowed() {
		return false
	}
	// What is pending is a second old at worst, so half a window stands in for what has come since.
	s := r.reader.State()
	return s.Full && float64(s.Pending+int64(r.window.size/2)) >= r.window.outflow*patience.Seconds()
}

// park writes messages to the parking store, and then acks them in their source.
func (r *runner) park(park *schedule.Park) {
	msgs := messagesOf(park.Items)
	var refs []stored.Ref
	var err error
	r.background(func() { refs, err = r.stores.parking.Write(r.leased, r.env.RouteID, msgs) }, func(now schedule.Instant) {
		if park.Clashes(refs) {
			r.fail(errStoreReplaced)
			clear(refs)
		}
		r.acks = append(r.acks, park.Done(refs, now)...)
		r.lot.problem = err
		if err != nil {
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
func (r *runner) load(load *schedule.Load) {
	var items []*schedule.Item
	r.background(func() { items = r.readBack(load.Refs) }, func(now schedule.Instant) {
		if items == nil {
			return
		}
		if lost := load.Done(items, now); lost > 0 {
			r.totals.Lost += uint64(lost)
			r.fail(errStoreReplaced)
		}
	})
}

// readBack keeps trying. It returns nil only if the route stops.
func (r *runner) readBack(refs []stored.Ref) []*schedule.Item {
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

// deleteRecords removes the parked records that have no message left.
func (r *runner) deleteRecords(del *schedule.Delete) {
	var err error
	r.background(func() { err = r.stores.parking.Delete(r.writes, del.Records) }, func(schedule.Instant) { del.Done(err == nil) })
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
