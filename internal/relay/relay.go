// Package relay serves routes whose source is HTTP callers that wait for their answers. It lets the worker
// that accepted a caller ask for the caller's turn from the holder, the worker that has the route's lease.
// A caller's headers and body never cross NATS: only its method and path, keys and costs, its lookup entry,
// and the meaning of the API's answer.
//
// A session is an ordered stream in each direction, over core NATS. It guarantees that:
//   - nothing is lost or repeated within a session. After a gap, or two seconds of silence, the session
//     ends on both sides, and the worker asks again in a new one;
//   - the times in a [Reply] are on the clock of the worker that receives it. The two clocks are compared
//     by the quickest recent frames, so a frame that was held up is known to be late;
//   - sending never blocks.
//
// The holder starts at [Serve], and other workers at [Dial].
package relay

import (
	"time"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// Rules are the holder's templates. Every worker classifies its callers by them, so that workers whose
// files differ during a deployment still spend the same budgets.
type Rules struct {
	Shape  schedule.Shape
	Limits []LimitRules
}

// LimitRules are the templates of one limit.
type LimitRules struct {
	Key, Cost string
	Shared    bool
}

// RequestKind is what a Request says about a caller.
type RequestKind uint8

// The kinds of Request.
const (
	// Ask puts the caller in its line.
	Ask RequestKind = iota
	// Connected answers a Connect. Answer is nil, or what kept the worker from connecting.
	Connected
	// Done ends the caller's call with Answer. After Unsent, the caller waits for another turn.
	Done
	// Withdraw says that the caller no longer waits, for the given Reason.
	Withdraw
)

// Request goes from the worker that has a caller to the route's holder.
type Request struct {
	Kind RequestKind
	ID   uint64

	Subject string
	Class   schedule.Class
	// In an Ask, Waited is how long a caller that arrived before this session has waited. InFlight says that an
	// earlier holder has granted the caller's call, which is under way.
	Waited   time.Duration
	InFlight bool

	Answer *message.Answer
	Reason message.Reason
}

// ReplyKind is what a Reply tells a caller to do.
type ReplyKind uint8

// The kinds of Reply.
const (
	// Grant says that the call has been charged, and must start between Start and Latest or not at all.
	Grant ReplyKind = iota
	// Connect says that the caller is next, and is charged once its worker has a connection.
	Connect
	// Refuse says that the caller gets no turn.
	Refuse
)

// Reply goes from the route's holder to the worker that has the caller.
type Reply struct {
	Kind ReplyKind
	ID   uint64

	// EntryKey and EntryJSON are the caller's lookup entry, if the route has a lookup.
	EntryKey, EntryJSON string
	Start, Latest       schedule.Instant
	// ActualCosts has the limits' ActualCost templates, which the worker evaluates on the API's answer.
	ActualCosts []string

	Reason     message.Reason
	Detail     string
	RetryAfter time.Duration
}

// welcome is the holder's answer to a worker that wants a session.
type welcome struct {
	Version int
	Session string
	Rules   Rules
}

// version changes with any change that a worker of another version would misread.
const version = 1
