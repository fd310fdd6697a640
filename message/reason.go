package message

// Reason is why a message was not delivered.
type Reason string

// The values of a dead letter's Shaper-Reason.
const (
	ReasonOverflow         Reason = "overflow"
	ReasonExpired          Reason = "expired"
	ReasonRejected         Reason = "rejected"
	ReasonRetriesExhausted Reason = "retries_exhausted"
	ReasonCostTooHigh      Reason = "cost_too_high"
	ReasonBadMessage       Reason = "bad_message"
	ReasonShutdown         Reason = "shutdown"
)

// These are given in the results of messages that are dropped, and never in a dead letter.
const (
	// ReasonPurged is for a message that an operator purged.
	ReasonPurged Reason = "purged"
	// ReasonSuperseded is for a message that a newer one replaced, on a route that collapses.
	ReasonSuperseded Reason = "superseded"
)

// Reasons lists the reasons that a dead letter can have.
var Reasons = []Reason{ReasonOverflow, ReasonExpired, ReasonRejected, ReasonRetriesExhausted, ReasonCostTooHigh, ReasonBadMessage, ReasonShutdown}
