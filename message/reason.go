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

// ReasonPurged is given in the result of a message that an operator purged. It never has a dead letter.
const ReasonPurged Reason = "purged"

// Reasons lists the reasons that a dead letter can have.
var Reasons = []Reason{ReasonOverflow, ReasonExpired, ReasonRejected, ReasonRetriesExhausted, ReasonCostTooHigh, ReasonBadMessage, ReasonShutdown}
