package message

import "time"

// Answer is what came of one call to a sink.
type Answer struct {
	Outcome Outcome
	// Detail says what went wrong. It reaches logs and dead letters, so it must hold no secret.
	Detail string
	// Only lists the messages of a batch that Outcome applies to, by their index in the call. The
	// others were delivered. Nil means that it applies to all of them.
	Only []int

	// Status and Body are the receiver's own, for the route's results. The worker keeps Body.
	Status int
	Body   []byte
	// Truncated says that Body is only the start of what the receiver sent.
	Truncated bool

	// MayHaveActed says that the receiver may have carried the call out although it did not report
	// success. A replay of the dead letter then keeps the idempotency key.
	MayHaveActed bool
	// Wait is how long the receiver asked to be left alone. Zero means that it gave no hint.
	Wait time.Duration
	// WholeRoute says that a Throttled or an Outage is not confined to the call's line.
	WholeRoute bool
	// Quota is what the receiver announced, on any outcome.
	Quota Quota
	// Costs is what the call really spent. A Sender may leave it out: the worker then reads it from Body.
	Costs []Cost
}

// Cost is the value that an answer gives to a limit's actual cost.
type Cost struct {
	// Template is the actual cost as the limit has it, such as "{answer.usage.total_tokens}".
	Template string
	Value    int64
}

// Quota is a receiver's own count of the calls that it will still take. The zero Quota is none.
type Quota struct {
	// Remaining calls may be made within Reset, which is above zero.
	Remaining int64
	Reset     time.Duration
	// Then is how many may be made once Reset has passed, or zero if the receiver did not say.
	Then int64
}

// Outcome is the meaning of an Answer.
type Outcome uint8

// The outcomes of a call.
const (
	// Failed uses an attempt, and is retried while any are left. It is the zero Outcome, so that an
	// answer that a sink forgot to fill in loses no message.
	Failed Outcome = iota
	// Delivered settles the messages.
	Delivered
	// Throttled uses no attempt, and pauses the line.
	Throttled
	// Outage means that there was no connection. It uses no attempt, and holds the backlog.
	Outage
	// Rejected dead-letters the messages, as rejected.
	Rejected
	// Unusable dead-letters the messages, as bad_message.
	Unusable
	// Dropped discards the messages because the user's own rule says so.
	Dropped
	// Unsent means that the receiver never read the call, and that this says nothing about the
	// receiver. It uses no attempt.
	Unsent
)
