package shaper

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
)

// ending says what comes after a route stops here, which decides what becomes of core messages.
type ending uint8

const (
	// restarts: this worker starts it again, with its core messages and its subscription.
	restarts ending = iota
	// moves: another worker takes it over, and finds its core messages parked.
	moves
	// lost: as moves, but it may be another's already, so nothing more is sent or saved.
	lost
	// ends: nobody follows. Core messages keep leaving while they can.
	ends
)

// closeTimeout bounds the last writes to NATS, which come after the calls have had their time.
const closeTimeout = 4 * time.Second

// stop ends the route, in the order that loses and repeats nothing. Calls in flight may go on until
// patience ends. With restarts, it returns the core messages that still wait.
func (r *runner) stop(patience context.Context, how ending, stopReading func(drain bool)) (left []Message) {
	e := r.engine
	// Until a lost lease is let go, none of the worker's routes may send.
	patience, cancel := context.WithCancel(patience)
	defer cancel()
	defer context.AfterFunc(r.leased, cancel)()
	if how == ends && r.volatile {
		stopReading(true)
		e.await(patience, func(schedule.Instant) bool { return !r.route.HasUnparked() })
	}
	e.do(func(schedule.Instant) {
		r.stopping = true
		r.route.Stop()
	})
	r.endConnects()
	stopReading(r.volatile && how != restarts)
	quiet := func(schedule.Instant) bool {
		return !r.route.Busy() && r.pending == 0 && len(r.letters.waiting)+len(r.results.waiting) == 0
	}
	e.await(patience, func(schedule.Instant) bool { return !r.route.Busy() })
	r.endCalls()
	defer time.AfterFunc(closeTimeout, r.endAll).Stop()
	e.await(context.Background(), quiet)

	if r.volatile {
		left = r.clearMemory(how, quiet)
	}
	e.do(func(now schedule.Instant) { r.route.Maintain(now) })
	e.await(context.Background(), quiet)
	e.do(func(schedule.Instant) {
		r.countLost(r.reader.State())
		e.sched.Detach(r.route)
		r.attached = false
	})
	e.do(func(schedule.Instant) { e.runners[r.route.Owner] = nil })
	if err := errors.Join(r.outlet.Close(), r.close(how)); err != nil {
		r.log.Warn("the route did not stop cleanly, so its next start is as after a crash", zap.Error(err))
	}
	return left
}

// clearMemory finds a place for the core messages that still wait.
func (r *runner) clearMemory(how ending, quiet func(schedule.Instant) bool) (left []Message) {
	var items []*schedule.Item
	r.engine.do(func(schedule.Instant) { items = r.route.TakeUnparked() })
	switch {
	case how == restarts:
		for _, it := range items {
			left = append(left, it.Message)
		}
		return left
	case how != ends && r.stores.parking != nil && len(items) > 0:
		items = r.handOn(items)
	}
	r.engine.do(func(schedule.Instant) {
		r.abandoning = true
		for _, it := range items {
			it.Abandon(shutdown)
		}
	})
	r.engine.await(context.Background(), quiet)
	return nil
}

// handOn parks messages where the route's next holder looks for replays. It returns those that could
// not be.
func (r *runner) handOn(items []*schedule.Item) (rest []*schedule.Item) {
	refs, _ := r.stores.parking.WriteReplay(r.writes, r.env.RouteID, messagesOf(items))
	for i, it := range items {
		if refs[i] == 0 {
			rest = append(rest, it)
		}
	}
	return rest
}

// close lets go of the source and the route's own account. It also undoes a start that failed.
func (r *runner) close(how ending) (err error) {
	defer r.endAll()
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if r.reader != nil && (!r.volatile || how != restarts) {
		err = r.reader.Close(ctx)
	}
	if len(r.accounts) == 0 {
		return err
	}
	own := r.accounts[0]
	if r.reader != nil && !r.volatile {
		r.engine.do(func(schedule.Instant) { own.ledger.SetMark(r.reader.Mark()) })
	}
	return errors.Join(err, own.close(ctx, how != lost && r.outlet != nil))
}
