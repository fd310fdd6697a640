package shaper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
)

// SinkFunc is a Sink that calls a function for each message, up to 64 at a time. Nil means
// delivered. An error from Reject or Throttle means what they say, and any other, or a panic, is
// retried. Each call has a goroutine of its own, so use Route.Ordered where order matters. The
// context ends if the worker is stopping and can wait no longer. [SinkFunc.With] sets another
// concurrency, or a timeout.
//
// Go cannot compare functions. So a reload always switches to the function that it is given, and
// keeps all backoffs and pauses as if the function were the same.
type SinkFunc func(ctx context.Context, m *Message) error

// FuncOptions changes how a SinkFunc is called. A zero field keeps its default.
type FuncOptions struct {
	// Concurrency is the most calls at once. The default is 64.
	Concurrency int
	// ConcurrencyPerKey is the most calls at once for one line. See [Traits] for its default.
	ConcurrencyPerKey int
	// Timeout ends a call's context. An error that the function then returns uses an attempt, like any
	// other. By default there is no timeout.
	Timeout time.Duration
}

// With returns a Sink that calls f as the options say.
func (f SinkFunc) With(options FuncOptions) Sink { return funcSink{f, options} }

// Reject marks an error as final: the message becomes a dead letter at once.
func Reject(err error) error { return &verdict{err: err, outcome: Rejected} }

// Throttle says that the receiver asked to slow down. It uses no attempt, and pauses the message's
// line for wait. With zero, the worker finds the rate that is accepted.
func Throttle(wait time.Duration) error {
	return &verdict{err: errors.New("throttled"), outcome: Throttled, wait: wait}
}

type verdict struct {
	err     error
	outcome Outcome
	wait    time.Duration
}

func (v *verdict) Error() string { return fmt.Sprint(v.err) }
func (v *verdict) Unwrap() error { return v.err }

// Open implements Sink.
func (f SinkFunc) Open(ctx context.Context, env Env, done func(calls ...*Call)) (Sender, error) {
	return funcSink{f: f}.Open(ctx, env, done)
}

type funcSink struct {
	f       SinkFunc
	options FuncOptions
}

func (s funcSink) Open(ctx context.Context, _ Env, done func(calls ...*Call)) (Sender, error) {
	if s.f == nil {
		return nil, errors.New("the SinkFunc is nil")
	}
	if o := s.options; o.Concurrency < 0 || o.ConcurrencyPerKey < 0 || o.Timeout < 0 {
		return nil, errors.New("no field of FuncOptions can be negative")
	}
	return &funcSender{s, ctx, done}, nil
}

type funcSender struct {
	funcSink

	ctx  context.Context
	done func(calls ...*Call)
}

func (s *funcSender) Traits() Traits {
	return Traits{Concurrency: cmp.Or(s.options.Concurrency, 64), ConcurrencyPerKey: s.options.ConcurrencyPerKey}
}

func (*funcSender) Check(*Message) error { return nil }
func (*funcSender) Close() error         { return nil }

func (s *funcSender) Send(calls []*Call) {
	for _, c := range calls {
		go func() {
			c.Answer = s.call(c)
			s.done(c)
		}()
	}
}

func (s *funcSender) call(c *Call) (a Answer) {
	if !c.Allowed() {
		return Answer{Outcome: Unsent}
	}
	defer func() {
		if p := recover(); p != nil {
			a = Answer{Outcome: Failed, Detail: fmt.Sprint("panic: ", p)}
		}
	}()
	ctx := s.ctx
	if s.options.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.options.Timeout)
		defer cancel()
	}
	err := s.f(ctx, new(*c.Messages[0])) // a copy, which the function may keep
	if err == nil {
		return Answer{Outcome: Delivered}
	}
	if v, ok := errors.AsType[*verdict](err); ok {
		return Answer{Outcome: v.outcome, Detail: err.Error(), Wait: v.wait}
	}
	if s.ctx.Err() != nil {
		return Answer{Outcome: Unsent}
	}
	return Answer{Outcome: Failed, Detail: err.Error(), MayHaveActed: ctx.Err() != nil}
}
