package schedule

import (
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/timing"
)

// Shape is the part of a route that decides which line and which budgets a message belongs to. It
// is fixed for the life of a Route, whose limits can change as far as Classifier.Serves says.
type Shape struct {
	Key      string
	Ordered  bool
	Priority string
	// Bucket names the lookup bucket, if there is one. LookupKey is empty for the key of the line.
	Bucket, LookupKey string
	// These are templates, and may be empty.
	NotBefore, Timezone, CollapseKey string
}

// Policy is the part of a route that can change while messages wait.
type Policy struct {
	// Policy has the retries and the concurrency. SetPolicy fills in Keyed, Ordered and Limited.
	receiver.Policy
	Limits []budget.Limit

	MaxWait     time.Duration
	DropExpired bool
	// Callers says that each message is a request that waits for its answer. See caller.go.
	Callers bool

	Hours timing.Hours
	// The newest message of a collapse key leaves once the key has been quiet for CollapseWait, or its
	// oldest has waited for CollapseLongest.
	CollapseWait, CollapseLongest time.Duration

	BatchSize int
	BatchWait time.Duration

	// MemoryLimit bounds the bytes of waiting messages that no source stores. Zero means that the
	// source stores them.
	MemoryLimit int64

	Paused     bool
	PausedKeys []string
}

// Sink is what the scheduler asks of a route's sink before it charges a call.
type Sink interface {
	// Reserve reports whether a call that starts with it can start now. If not, the item's line waits
	// for a Connect.
	Reserve(it *Item) bool
	// SameCall reports whether next can travel in a batch that starts with first.
	SameCall(first, next *Item) bool
}

// Source is what the scheduler asks of a route's source before it parks messages.
type Source interface {
	// Congested reports whether the source holds messages that it cannot hand over soon, because as
	// many as it allows have not been acked.
	Congested() bool
	// Unacked is the number of messages that the source has out without an ack.
	Unacked() int
	// CanPark reports whether the parking store may be written just now.
	CanPark() bool
}
