package shaper

import (
	"context"
	"time"

	"github.com/shaper/shaper/internal/schedule"
)

// flight is the worker's own part of a Call.
type flight struct {
	outlet *outlet
	call   schedule.Call
	one    [1]*Message // spares a call of one message an allocation
}

// Allowed reports whether the worker still holds the route. A Sender asks just before it sends, and
// answers Unsent if not, so that a worker that was frozen sends nothing after its lease has ended.
func (c *Call) Allowed() bool { return c.outlet == nil || c.outlet.runner.engine.allowed() }

// outlet is an open sink. After a reload, the old one lives on until its calls have ended.
type outlet struct {
	Sender
	plan      *plan     // that it was opened for
	connector Connector // nil if the sender needs none
	batcher   Batcher
	runner    *runner
	busy      int
	replaced  bool
}

func openOutlet(ctx context.Context, sink Sink, env Env, done func(...*Call)) (*outlet, error) {
	sender, err := sink.Open(ctx, env, done)
	if err != nil {
		return nil, err
	}
	o := &outlet{Sender: sender}
	o.connector, _ = sender.(Connector)
	o.batcher, _ = sender.(Batcher)
	return o, nil
}

// Reserve implements schedule.Sink.
func (o *outlet) Reserve(it *schedule.Item) bool {
	return o.connector == nil || o.connector.Reserve(&it.Message)
}

// SameCall implements schedule.Sink.
func (o *outlet) SameCall(first, next *schedule.Item) bool {
	return o.batcher == nil || o.batcher.SameCall(&first.Message, &next.Message)
}

// release ends one use of the outlet.
func (o *outlet) release() {
	if o.busy--; o.replaced && o.busy == 0 {
		o.runner.background(func() { _ = o.Close() }, nil)
	}
}

// send hands calls to their sinks, those of a route together.
func (e *engine) send(calls []schedule.Call) {
	for len(calls) > 0 {
		route := calls[0].First.Route()
		r := e.runners[route.Owner]
		for len(calls) > 0 && calls[0].First.Route() == route {
			e.sending = append(e.sending, e.newCall(r, calls[0]))
			calls = calls[1:]
		}
		r.outlet.busy += len(e.sending)
		r.markDirty()
		r.totals.Calls += uint64(len(e.sending))
		r.outlet.Send(e.sending)
		e.sending = e.sending[:0]
	}
}

func (e *engine) newCall(r *runner, call schedule.Call) *Call {
	c := e.spareCalls.take()
	c.outlet, c.call, c.Messages = r.outlet, call, c.one[:0]
	for it := call.First; it != nil; it = it.Next() {
		c.Messages = append(c.Messages, &it.Message)
		if waited, first := it.FirstCall(call.Started()); first {
			r.totals.Wait.Observe(waited)
		}
	}
	r.sent += uint64(len(c.Messages))
	return c
}

// answered is the done function of every Sender.
func (e *engine) answered(calls ...*Call) {
	e.answersMu.Lock()
	first := len(e.answers) == 0
	e.answers = append(e.answers, calls...)
	e.answersMu.Unlock()
	if first {
		signal(e.news)
	}
}

func (e *engine) takeAnswers() []*Call {
	e.answersMu.Lock()
	defer e.answersMu.Unlock()
	e.taken, e.answers = e.answers, e.taken[:0]
	return e.taken
}

func (e *engine) hear(calls []*Call, now schedule.Instant) {
	for _, c := range calls {
		c.outlet.runner.answered(c, now)
		c.outlet.release()
		e.spareCalls.keep(c)
	}
}

func (r *runner) answered(c *Call, now schedule.Instant) {
	a := &c.Answer
	took := time.Duration(now - c.call.Started())
	r.totals.CallTime.Observe(took)
	switch a.Outcome {
	case Failed, Outage:
		r.totals.Failed++
	case Throttled:
		r.totals.Throttled++
	default:
	}
	if r.wantsResults() && a.Status != 0 {
		kept := new(*a)
		for it := c.call.First; it != nil; it = it.Next() {
			it.Answer = kept
		}
	}
	c.call.Done(a, now)
	r.markDirty()
}

// connect waits, off the mutex, for a connection on behalf of a line.
func (r *runner) connect(c schedule.Connect) {
	o := r.outlet
	o.busy++
	var answer *Answer
	r.background(func() {
		if a := o.connector.Connect(r.connects, &c.First.Message); a != nil && r.connects.Err() == nil {
			answer = a
		}
	}, func(now schedule.Instant) {
		c.Done(answer, now)
		o.release()
	})
}
