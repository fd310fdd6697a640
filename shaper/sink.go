package shaper

import (
	"context"
	"time"

	"github.com/shaper/shaper/message"
)

// Sink describes where a route's messages go. Package sinks has the usual ones, and SinkFunc makes
// one of a function. A reload compares sinks with reflect.DeepEqual.
type Sink interface {
	// Open returns a Sender without waiting on the network. Each Call that it is given must reach
	// done exactly once. done never blocks, may be called from any goroutine, and does not keep the
	// slice. Cancelling ctx aborts the calls in flight, which then end as Unsent.
	Open(ctx context.Context, env Env, done func(calls ...*Call)) (Sender, error)
}

// Sender is an open Sink.
type Sender interface {
	Traits() Traits
	// Check reports why m can never be sent, such as a value that a template needs and m lacks. It
	// is called from any goroutine, before m is charged to a limit.
	Check(m *Message) error
	// Send starts calls that have just been charged to their limits, in order. All routes are
	// paced by the goroutine that calls it, so it must not block. It must not keep the slice, nor
	// touch a Call or its Messages after passing it to done.
	Send(calls []*Call)
	// Close is called once no call is in flight.
	Close() error
}

// Connector is a Sender that needs a connection for each call. Calls are charged only once they
// have one, so that those behind a slow handshake do not arrive in a clump.
type Connector interface {
	// Reserve sets a connection aside for the next Call that starts with m, if one is free. When it
	// returns true, that Call follows. It must not block.
	Reserve(m *Message) bool
	// Connect waits until Reserve is likely to succeed. It returns nil, or the Answer that kept it
	// from connecting. It is called from a goroutine of its own.
	Connect(ctx context.Context, m *Message) *Answer
}

// Batcher is a Sender whose calls can carry several messages.
type Batcher interface {
	// SameCall reports whether next can travel in a call that starts with first.
	SameCall(first, next *Message) bool
}

// Traits is how a Sender wants to be driven.
type Traits struct {
	// Concurrency is a hard cap on the calls in flight. With zero and a MaxConcurrency, the worker keeps
	// as many in flight as the route's limits need, up to that or 4,096. With neither, it is 1.
	Concurrency    int
	MaxConcurrency int
	// ConcurrencyPerKey is a hard cap for one line. With zero, the worker leaves room for other lines.
	ConcurrencyPerKey int
	// BatchSize, if above 1, is the most messages in a call, and BatchWait how long the first of
	// them waits for the rest.
	BatchSize int
	BatchWait time.Duration
	// SeparateReceivers says that each line has a host or credentials of its own, so that trouble on
	// one line says nothing about the others.
	SeparateReceivers bool
	// ThrottleRoute applies throttling and announced quotas to the route, not to one line.
	ThrottleRoute bool
}

// Call is one use of a sink: one message, or a batch from one line.
type Call struct {
	Messages []*Message
	// Answer is for the Sender to fill in.
	Answer Answer

	callState
}

// Answer is what came of a Call. Its zero value means Failed.
type Answer = message.Answer

// Quota is a receiver's own count of the calls that it will still take.
type Quota = message.Quota

// Outcome is the meaning of an Answer.
type Outcome = message.Outcome

// The outcomes of a call, which [message.Outcome] describes.
const (
	Failed    = message.Failed
	Delivered = message.Delivered
	Throttled = message.Throttled
	Outage    = message.Outage
	Rejected  = message.Rejected
	Unusable  = message.Unusable
	Dropped   = message.Dropped
	Unsent    = message.Unsent
)
