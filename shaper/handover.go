package shaper

import (
	"context"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/handover"
	"github.com/shaper/shaper/internal/schedule"
)

// This file is the engine's side of package handover, which lets a route restart or move while some of
// its calls hang.

// handOverCalls lists the calls in flight for the route's next run, and reports whether this run may
// now stop without waiting for them. From then on, their answers go to the next run.
func (r *runner) handOverCalls() bool {
	if r.calls.Err() != nil {
		return false
	}
	var reporter *handover.Reporter
	r.engine.do(func(schedule.Instant) {
		if len(r.inFlight) == 0 {
			return
		}
		reporter = handover.NewReporter(r.stores.callLog(r.env.RouteID))
		r.reporter = reporter
		for _, c := range r.inFlight {
			c.handoverNumber = reporter.Add(c.Messages)
		}
	})
	if reporter == nil {
		return true
	}
	if err := reporter.Announce(r.calls); err != nil {
		r.log.Warn("the calls in flight cannot be handed over, so the route waits for them", zap.Error(err))
		return false
	}
	r.engine.do(func(schedule.Instant) {
		r.handedOver.Store(true)
		for _, c := range r.inFlight {
			for it := c.call.First; it != nil && r.volatile; it = it.Next() {
				// No source will deliver a core message again, so it is passed to the next run with the waiting
				// core messages.
				if it.Ref == 0 {
					r.core.messages = append(r.core.messages, new(it.Message))
				}
			}
		}
	})
	return true
}

// reportCalls passes on the answers to the calls that were handed over, and returns after the last.
func (r *runner) reportCalls() {
	if !r.handedOver.Load() {
		return
	}
	if err := r.reporter.Report(r.worker.lastWrites, r.abortCalls); err != nil {
		r.log.Warn("the answers to calls that were handed over cannot be stored, so those calls will be repeated", zap.Error(err))
	}
}

// followInheritance takes in the answers to the calls that earlier runs left in flight.
func (r *runner) followInheritance() {
	inheritance := r.inheritance.Load()
	if inheritance == nil {
		return
	}
	inheritance.Follow(r.running)
	// Under the mutex, so that no call starts to wait after Close.
	r.engine.do(func(schedule.Instant) { r.inheritance.Store(nil) })
	ctx, cancel := context.WithTimeout(r.writes, closeTimeout)
	defer cancel()
	if err := inheritance.Close(ctx); err != nil {
		r.log.Debug("calls that were handed over stay on record", zap.Error(err))
	}
}

// awaitInheritedLocked gives a call the answer of the earlier run's call, in place of sending it.
func (r *runner) awaitInheritedLocked(c *Call) {
	for it := c.call.First; it != nil; it = it.Next() {
		it.Inherited = 0
	}
	if r.callers != nil {
		r.callers.byMessage[c.Messages[0]].call = c // The caller's worker will report the answer.
		return
	}
	done := func(a Answer) {
		c.Answer = a
		r.engine.answered(c)
	}
	if inheritance := r.inheritance.Load(); inheritance != nil {
		inheritance.Await(c.Messages, done)
	} else {
		done(Answer{Outcome: Unsent})
	}
}
