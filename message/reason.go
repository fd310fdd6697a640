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

// Reasons lists every Reason.
var Reasons = []Reason{ReasonOverflow, ReasonExpired, ReasonRejected, ReasonRetriesExhausted, ReasonCostTooHigh, ReasonBadMessage, ReasonShutdown}
