package shaper

import (
	"bytes"
	"io"
	"time"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/message"
)

// callState is the worker's own part of a Call.
type callState struct {
	runner *runner
	sink   *openSink // nil if the call is inherited from an earlier run, and so is not sent
	call   schedule.Call
	index  int // in the runner's inFlight
	// handoverNumber is above zero once the call has been listed for the route's next run.
	handoverNumber int
	one            [1]*Message // saves a call of one message an allocation
}

// Allowed reports whether the worker still holds the route. A Sender asks just before it sends, and
// answers Unsent if not, so that a worker that was frozen sends nothing after its lease has ended.
func (c *Call) Allowed() bool {
	return c.runner == nil || !c.runner.handedOver.Load() && c.runner.engine.allowed()
}

// ReadCosts returns the Costs for the call's Answer, from the whole body that the receiver sent. A
// Sender needs it only if Answer.Body is not that body. It reads nothing unless a limit has an ActualCost,
// and returns nil if the body breaks off.
func (c *Call) ReadCosts(body io.Reader) []message.Cost {
	reader := c.call.NewAnswerReader()
	if reader == nil {
		return nil
	}
	if _, err := io.Copy(reader, body); err != nil {
		return nil
	}
	return reader.Costs()
}

// sendLocked hands calls to their sinks, with one Send for the neighbouring calls of a route.
func (e *engine) sendLocked(calls []schedule.Call) {
	for len(calls) > 0 {
		route := calls[0].First.Route()
		r := e.runners[route.Owner]
		for ; len(calls) > 0 && calls[0].First.Route() == route; calls = calls[1:] {
			c := r.newCallLocked(calls[0])
			if calls[0].First.Inherited != 0 {
				r.awaitInheritedLocked(c)
				continue
			}
			c.sink = r.sink
			r.monitor.sent += uint64(len(c.Messages))
			e.sending = append(e.sending, c)
		}
		r.markDirtyLocked()
		if len(e.sending) > 0 {
			r.sink.users += len(e.sending)
			r.totals.Calls += uint64(len(e.sending))
			r.sink.Send(e.sending)
			e.sending = e.sending[:0]
		}
	}
}

func (r *runner) newCallLocked(call schedule.Call) *Call {
	c := r.engine.freeCalls.take()
	c.runner, c.call, c.Messages, c.index = r, call, c.one[:0], len(r.inFlight)
	r.inFlight = append(r.inFlight, c)
	for it := call.First; it != nil; it = it.Next() {
		c.Messages = append(c.Messages, &it.Message)
		if waited, first := it.FirstCall(call.Started()); first && it.Inherited == 0 {
			r.totals.Wait.Observe(waited)
		}
	}
	return c
}

// answered is the done function of every Sender. It only reads the calls' actual costs and queues the calls for
// the next step, since a Sender may call it from Send, or from a goroutine that must not wait for the engine's
// mutex.
func (e *engine) answered(calls ...*Call) {
	for _, c := range calls {
		if a := &c.Answer; c.call.HasEstimates() && a.Costs == nil && !a.Truncated && (a.Status != 0 || len(a.Body) > 0) {
			a.Costs = c.ReadCosts(bytes.NewReader(a.Body))
		}
	}
	e.answersMu.Lock()
	first := len(e.answers) == 0
	e.answers = append(e.answers, calls...)
	e.answersMu.Unlock()
	if first {
		signal(e.wake)
	}
}

// takeAnswersLocked returns the queued calls, in memory that is valid until it is called again.
func (e *engine) takeAnswersLocked() []*Call {
	e.answersMu.Lock()
	defer e.answersMu.Unlock()
	e.takenAnswers, e.answers = e.answers, e.takenAnswers[:0]
	return e.takenAnswers
}

func (e *engine) endCallsLocked(calls []*Call, now schedule.Instant) {
	for _, c := range calls {
		c.runner.endCallLocked(c, now)
		e.freeCalls.keep(c)
	}
}

// endCallLocked gives a call's answer to the scheduler or, after a handover, to the route's next run.
func (r *runner) endCallLocked(c *Call, now schedule.Instant) {
	last := len(r.inFlight) - 1
	r.inFlight[last].index = c.index
	r.inFlight[c.index] = r.inFlight[last]
	r.inFlight[last], r.inFlight = nil, r.inFlight[:last]

	a := &c.Answer
	if c.sink != nil {
		c.sink.releaseLocked()
		r.engine.history.Called(r.env.RouteID, c.Messages, a, int64(c.call.Started()), int64(now))
		if r.callers != nil && a.Status != 0 && a.Outcome != Delivered {
			// A caller is given whatever the API answers, and has no further call.
			r.engine.history.Ended(r.env.RouteID, c.Messages[0], history.Delivered, "", int64(now))
		}
		r.totals.CallTime.Observe(time.Duration(now - c.call.Started()))
		switch a.Outcome {
		case Failed, Outage:
			r.totals.Failed++
		case Throttled:
			r.totals.Throttled++
		default:
		}
	}
	if c.handoverNumber != 0 {
		if r.handedOver.Load() {
			r.reporter.Answered(c.handoverNumber, a)
			return
		}
		// The call ended while the list was being written, so this run deals with its answer.
		r.reporter.Answered(c.handoverNumber, &Answer{Outcome: Unsent})
	}
	if a.Status != 0 && r.settler.wantsResultsLocked() {
		kept := new(*a)
		for it := c.call.First; it != nil; it = it.Next() {
			it.Answer = kept
		}
	}
	c.call.Done(a, now)
	r.markDirtyLocked()
}

// connectLocked starts to wait for a connection on behalf of a line.
func (r *runner) connectLocked(c schedule.Connect) {
	if r.callers != nil {
		r.callers.connectLocked(c)
		return
	}
	sink := r.sink
	sink.users++
	var answer *Answer
	ctx, release := r.connectContextLocked(&c.First.Message)
	r.startTaskLocked(func() {
		if a := sink.connector.Connect(ctx, &c.First.Message); a != nil && ctx.Err() == nil {
			answer = a
		}
	}, func(now schedule.Instant) {
		release()
		c.Done(answer, now)
		sink.releaseLocked()
	})
}
