package shaper

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/handover"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/timer"
)

// stopReason says what follows when a route stops on this worker.
type stopReason uint8

const (
	// stopToRestart: this worker starts the route again, after a reload or a fault.
	stopToRestart stopReason = iota + 1
	// stopToMove: another worker takes the route over.
	stopToMove
	// stopForGood: no run follows, since the route was removed or the last worker is stopping.
	stopForGood
)

const (
	// callGrace is how long a stop waits for calls in flight before it hands them to the next run.
	callGrace = 250 * time.Millisecond
	// subscribeGrace is how long a core route keeps running so that its successor can subscribe.
	subscribeGrace = 250 * time.Millisecond
	// closeTimeout bounds each of the last writes to NATS, which come after the calls have had their time.
	closeTimeout = 4 * time.Second
)

// run is a runner's whole life: load, start, serve until asked to stop, and stop. released is called once the
// next run may start, with the fault that ended this one, if any. Calls that were handed over may keep
// run going after that.
func (r *runner) run(limits []budget.Limit, shared []*sharedLimit, released func(error)) {
	defer r.abortCalls()
	unsettled, err := r.load(limits, shared)
	if err == nil {
		// A stuck worker must not keep renewing its hold on messages that another worker is to send.
		unwatch := context.AfterFunc(r.worker.stuck, func() { _ = closeReader(r.reader) })
		if err = r.start(unsettled); err == nil {
			err = r.serve()
		}
		unwatch()
	}
	r.stopRunning()
	r.close()
	released(err)
	r.reportCalls()
	r.openSinks.Wait()
}

// load reads from NATS where the route was left, and returns the messages that were left unsettled and
// are not parked.
func (r *runner) load(limits []budget.Limit, shared []*sharedLimit) (unsettled []*Message, err error) {
	if err := r.loadLookups(); err != nil {
		return nil, err
	}
	own, err := openStateWriter(r.running, r.engine, r.stores, r.leases[0], slices.DeleteFunc(limits, func(l budget.Limit) bool { return l.Shared }))
	if err != nil {
		return nil, err
	}
	r.writers = []*stateWriter{own}
	for _, s := range shared {
		<-s.opened
		if s.err != nil {
			return nil, s.err
		}
		r.writers = append(r.writers, s.writer)
	}
	inheritance, err := handover.Inherit(r.running, r.stores.callLog(r.env.RouteID))
	if err != nil {
		return nil, err
	}
	r.inheritance.Store(inheritance)
	held, err := r.parker.restore(r.plan.Source)
	for i := range held {
		unsettled = append(unsettled, &held[i])
	}
	return append(unsettled, r.core.messages...), err
}

// start attaches the route to the engine.
func (r *runner) start(unsettled []*Message) error {
	w := r.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := r.attach(w.settingsLocked(r), unsettled); err != nil {
		return err
	}
	r.core.messages, r.started, r.managed.problem = nil, true, nil
	r.log.Info("the route is running here")
	return nil
}

// serve reads the source until the runner is asked to stop or fails, and then stops it.
func (r *runner) serve() (fault error) {
	w := r.worker
	r.callers.open()
	r.loops.Go(r.readSource)
	r.loops.Go(r.followInheritance)
	select {
	case <-r.stopAsked:
	case fault = <-r.failed:
	}
	w.mu.Lock()
	w.stopRunnerLocked(r, stopToRestart)
	timeout := w.config.ShutdownTimeout
	w.mu.Unlock()

	// Calls get as long as they need, unless the route or the worker is ending.
	if r.stopReason == stopForGood {
		defer time.AfterFunc(timeout, r.abortCalls).Stop()
	}
	r.stop()
	r.log.Info("the route has stopped here")
	return fault
}

// stopRunnerLocked asks a runner to stop. Only the first reason counts.
func (w *Worker) stopRunnerLocked(r *runner, reason stopReason) {
	if r.stopReason != 0 {
		return
	}
	r.stopReason = reason
	close(r.stopAsked)
	if !r.started {
		r.stopRunning()
	}
}

// fail has the route started again. It may be called with or without a lock.
func (r *runner) fail(err error) {
	select {
	case r.failed <- err:
	default:
	}
}

// stop takes the route off the engine, in the order that loses and repeats nothing.
func (r *runner) stop() {
	e := r.engine
	noCalls := func(schedule.Instant) bool { return len(r.inFlight) == 0 }

	// 1. Start no more calls, and take in no more messages.
	switch {
	case r.callers != nil && r.stopReason == stopForGood:
		r.callers.lobby.close()
	case r.volatile && r.stopReason == stopToMove:
		timer.Sleep(r.calls, subscribeGrace)
	case r.volatile && r.stopReason == stopForGood && r.stores.parking == nil:
		// With nowhere to park them, core messages keep leaving while they can.
		r.reader.Stop()
		e.await(r.calls, func(schedule.Instant) bool { return r.sourceEnded && !r.route.HasUnparked() })
	}
	e.do(func(schedule.Instant) {
		r.stopping = true
		r.route.Stop()
	})
	if !r.volatile {
		r.reader.Stop()
	}
	r.stopRunning()
	r.loops.Wait()

	// 2. Let the calls in flight end, or hand them to the next run.
	grace, cancel := context.WithTimeout(r.calls, callGrace)
	defer cancel()
	if !e.await(grace, noCalls) && r.stopReason == stopForGood {
		r.releaseCoreMessages() // The process may be killed before a hanging call ends.
		e.await(r.calls, func(now schedule.Instant) bool { return noCalls(now) || r.successorWaits.Load() })
	}
	if r.callers != nil {
		r.callers.close()
	} else if !r.handOverCalls() {
		e.await(context.Background(), noCalls)
	}

	// 3. Finish storing what has become of the messages.
	giveUp := time.AfterFunc(closeTimeout, r.abortWrites)
	e.await(r.writes, func(schedule.Instant) bool {
		return len(r.route.Settling()) == 0 || r.writers[0].fenced || r.leaseLost.Load()
	})
	e.await(context.Background(), r.idleLocked)
	e.do(func(now schedule.Instant) { r.route.Maintain(now) }) // deletes the records that are finished
	e.await(context.Background(), r.idleLocked)
	giveUp.Stop()
	r.releaseCoreMessages()

	// 4. Leave the engine.
	e.do(func(schedule.Instant) {
		r.monitor.countLostLocked(r.reader.State())
		e.sched.Detach(r.route)
		r.attached = false
		r.sink.releaseLocked()
	})
	e.do(func(schedule.Instant) { e.runners[r.route.Owner] = nil })
}

// idleLocked reports whether no task is running, and no message waits to be settled.
func (r *runner) idleLocked(schedule.Instant) bool {
	return r.tasks == 0 && r.settler.waitingLocked() == 0
}

// close lets go of the source and of the route's stored state. It also undoes a start that failed.
func (r *runner) close() {
	defer r.abortWrites()
	var err error
	if r.reader != nil && !r.volatile {
		err = closeReader(r.reader)
	}
	if len(r.writers) > 0 {
		own := r.writers[0]
		if r.reader != nil && !r.volatile {
			r.engine.do(func(schedule.Instant) { r.setMarkLocked() })
		}
		err = errors.Join(err, own.close(r.started && !r.leaseLost.Load()))
	}
	if err != nil && r.started {
		r.log.Warn("the route did not stop cleanly, so its next start is as after a crash", zap.Error(err))
	}
}

func closeReader(reader Reader) error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	return reader.Close(ctx)
}
