package shaper

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

// parker carries out a route's reads and writes of parked messages. The engine's mutex guards it.
type parker struct {
	runner                    *runner
	writeProblem, readProblem error

	// scanning is set while findReplays reads the store. lastRecord is the last record that the scheduler has been
	// told of, and belongs to that read until it ends.
	scanning   bool
	lastRecord uint64
}

// maxKeyDelay is the longest that a source's backlog may keep a new key waiting. Past that, the messages in the
// window are parked, so that the source hands over the messages behind them.
const maxKeyDelay = 500 * time.Millisecond

var errStoreReplaced = errors.New("parked messages have been deleted from NATS")

// CanPark implements schedule.Source.
func (p *parker) CanPark() bool { return p.runner.stores.parking != nil && p.runner.engine.allowed() }

// Congested implements schedule.Source.
func (p *parker) Congested() bool {
	r := p.runner
	// Pending is up to a second old, so half a window stands in for what has come since.
	s := r.reader.State()
	return s.Full && float64(s.Pending+int64(r.window.size/2)) >= r.window.outflow*maxKeyDelay.Seconds()
}

// Unacked implements schedule.Source.
func (p *parker) Unacked() int { return p.runner.reader.State().Unacked }

// parkLocked writes messages to the parking store, and then acks them in their source.
func (p *parker) parkLocked(park *schedule.Park) {
	r := p.runner
	msgs := messagesOf(park.Items)
	var refs []stored.Ref
	var err error
	r.startTaskLocked(func() { refs, err = r.stores.parking.Write(r.writes, r.env.RouteID, r.classifier, msgs) }, func(now schedule.Instant) {
		if park.Clashes(refs) {
			r.fail(errStoreReplaced)
			clear(refs)
		}
		r.settler.acks = append(r.settler.acks, park.Done(refs, now)...)
		r.settler.markDue, p.writeProblem = true, err
		if err != nil {
			r.monitor.warnRarelyLocked("parking", "there is no room to park messages, so they stay in their source, and one key's backlog may hold up others", zap.Error(err))
		}
	})
}

// messagesOf copies the items' messages, since the scheduler may send an item, and so change it, while it is being parked.
func messagesOf(items []*schedule.Item) []*Message {
	copies, msgs := make([]Message, len(items)), make([]*Message, len(items))
	for i, it := range items {
		copies[i], msgs[i] = it.Message, &copies[i]
	}
	return msgs
}

// loadLocked reads back the parked messages whose turn is near.
func (p *parker) loadLocked(load *schedule.Load) {
	r := p.runner
	var items []*schedule.Item
	r.startTaskLocked(func() { items = p.readBack(load.Refs) }, func(now schedule.Instant) {
		if items == nil {
			return
		}
		if lost := load.Done(items, now); lost > 0 {
			r.totals.Lost += uint64(lost)
			r.fail(errStoreReplaced)
		}
	})
}

// readBack tries until the read succeeds. It returns nil only if the route stops.
func (p *parker) readBack(refs []stored.Ref) []*schedule.Item {
	r := p.runner
	for failed := false; ; failed = true {
		msgs, err := r.stores.parking.Read(r.running, r.env.RouteID, refs)
		if failed || err != nil {
			r.engine.do(func(schedule.Instant) { p.readProblem = err })
		}
		if err != nil {
			if !timer.Sleep(r.running, 500*time.Millisecond) {
				return nil
			}
			continue
		}
		items := make([]*schedule.Item, len(msgs))
		for i := range msgs {
			if msgs[i].Subject != "" {
				items[i] = r.fillItem(new(schedule.Item), &msgs[i])
			}
		}
		return items
	}
}

// deleteLocked removes the parked records that have no message left, and shrinks those that have few.
func (p *parker) deleteLocked(del *schedule.Delete) {
	r := p.runner
	var deleteErr, shrinkErr error
	r.startTaskLocked(func() {
		if len(del.Shrink) > 0 {
			shrinkErr = r.stores.parking.Shrink(r.running, r.env.RouteID, r.classifier, del.Shrink)
		}
		deleteErr = r.stores.parking.Delete(r.writes, del.Records)
	}, func(now schedule.Instant) { del.Done(deleteErr == nil, shrinkErr == nil, now) })
}

// findReplays takes in the records that others have parked for the route since it started: replayed dead letters,
// and the core messages that the route's previous holder left.
func (p *parker) findReplays() {
	r := p.runner
	r.engine.do(func(schedule.Instant) {
		if !r.attached || r.stopping || p.scanning || r.callers != nil {
			return
		}
		p.scanning = true
		r.startTaskLocked(func() {
			// After an error, the next poll goes on from the last record.
			_ = r.stores.parking.ScanReplays(r.running, r.env.RouteID, p.lastRecord, func(record uint64, msgs []message.Message) {
				found := parking.RecordOf(record, msgs, r.classifier)
				r.engine.do(func(now schedule.Instant) {
					r.route.Index(found, now)
					r.route.Indexed()
				})
				p.lastRecord = record
			})
		}, func(schedule.Instant) { p.scanning = false })
	})
}
