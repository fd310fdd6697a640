package schedule

import (
	"time"

	"github.com/shaper/shaper/internal/budget"
)

// Shape is the part of a route that decides which line and which budgets a message belongs to. It
// is fixed for the life of a Route, whose limits can change as far as Classifier.Serves says.
type Shape struct {
	Key      string
	Ordered  bool
	Priority string
}

// Policy is the part of a route that can change while messages wait.
type Policy struct {
	Limits []budget.Limit

	MaxWait     time.Duration
	DropExpired bool

	Attempts   int
	Backoff    time.Duration
	MaxBackoff time.Duration

	Concurrency       int
	ConcurrencyPerKey int // zero means half of Concurrency on a route with keys
	BatchSize         int
	BatchWait         time.Duration
	ThrottleRoute     bool

	// MemoryLimit bounds the bytes of waiting messages that no source stores. Zero means that the
	// source stores them.
	MemoryLimit int64

	Paused     bool
	PausedKeys []string
}

// Sink is what the scheduler asks of a route's sink before it charges a call.
type Sink interface {
	// Reserve reports whether a call that starts with it can start now. If not, the item's line
	// waits until Route.Connected.
	Reserve(it *Item) bool
	// SameCall reports whether next can travel in a batch that starts with first.
	SameCall(first, next *Item) bool
}
