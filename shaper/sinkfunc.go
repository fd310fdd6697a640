package shaper

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// SinkFunc is a Sink that calls a function for each message, up to 64 at a time. Nil means
// delivered. An error from Reject or Throttle means what they say, and any other, or a panic, is
// retried. Each call has a goroutine of its own, so use Route.Ordered where order matters. The
// context ends if the worker is stopping and can wait no longer.
type SinkFunc func(ctx context.Context, m *Message) error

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
func (f SinkFunc) Open(ctx context.Context, _ Env, done func(calls ...*Call)) (Sender, error) {
	return funcSender{f, ctx, done}, nil
}

type funcSender struct {
	f    SinkFunc
	ctx  context.Context
	done func(calls ...*Call)
}

func (funcSender) Traits() Traits       { return Traits{Concurrency: 64} }
func (funcSender) Check(*Message) error { return nil }
func (funcSender) Close() error         { return nil }

func (s funcSender) Send(calls []*Call) {
	for _, c := range calls {
		go func() {
			c.Answer = s.call(c)
			s.done(c)
		}()
	}
}

func (s funcSender) call(c *Call) (a Answer) {
	if !c.Allowed() {
		return Answer{Outcome: Unsent}
	}
	defer func() {
		if p := recover(); p != nil {
			a = Answer{Outcome: Failed, Detail: fmt.Sprint("panic: ", p)}
		}
	}()
	err := s.f(s.ctx, new(*c.Messages[0])) // a copy, which the function may keep
	if err == nil {
		return Answer{Outcome: Delivered}
	}
	if v, ok := errors.AsType[*verdict](err); ok {
		return Answer{Outcome: v.outcome, Detail: err.Error(), Wait: v.wait}
	}
	if s.ctx.Err() != nil {
		return Answer{Outcome: Unsent}
	}
	return Answer{Outcome: Failed, Detail: err.Error()}
}
