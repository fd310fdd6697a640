//go:build linux

package fault

import (
	"fmt"
	"strings"
	"time"
)

// history is all that happened in a run. Times count from the run's start.
type history struct {
	Start    time.Time
	Messages []message // what the source stream holds, in its order
	// Offered has every message that a publisher sent, by ID, whether or not NATS stored it.
	Offered map[int]message
	Calls   []call         // in the order of their arrival
	Dead    map[int]string // the reason of each dead letter, by ID
	// DeadAt is when each dead letter was stored, by ID.
	DeadAt map[int]time.Duration
	Faults []fault
	// Raised is when the limits were raised, to drain the backlogs.
	Raised time.Duration
}

type message struct {
	ID         int
	Route, Key string
	OfferedAt  time.Duration
	// Due is the time before which the message must not be sent.
	Due time.Duration `json:",omitzero"`
}

func (m message) line() string { return m.Route + "." + m.Key }

type call struct {
	At             time.Duration
	ID             int
	Worker         string
	IdempotencyKey string
	Failed         bool // the receiver answered 500, or never answered
	// HungUntil is when the worker gave up a call that was never answered.
	HungUntil time.Duration
}

// fault is one thing that was done to a run.
type fault struct {
	Kind faultKind
	// Target is a worker, a server, a route, a line, or "servers" or "workers" for all of them.
	Target   string
	From, To time.Duration
	// Limit is the new limit, for setRate and changeLimit.
	Limit limit `json:",omitzero"`
	// Elected is when every consumer answered again, for rewindAll.
	Elected time.Duration `json:",omitzero"`
}

func (f fault) String() string {
	return fmt.Sprintf("%s of %s from %v to %v", f.Kind, f.Target, f.From, f.To)
}

// overlaps reports whether the fault lasted into a stretch of time.
func (f fault) overlaps(from, to time.Duration) bool { return f.From < to && f.To > from }

func (f fault) hitsNATS() bool { return strings.HasPrefix(f.Target, "server") }

type faultKind string

// Faults of a worker or a server.
const (
	kill   faultKind = "kill"
	stop   faultKind = "stop"
	freeze faultKind = "freeze"
)

// Faults of a worker's connections to NATS.
const (
	cut      faultKind = "cut"      // they are closed and refused
	stall    faultKind = "stall"    // they carry nothing, until later
	deafen   faultKind = "deafen"   // they carry only what the worker sends
	distance faultKind = "distance" // a round trip takes 20 to 80 ms
)

// Faults of NATS.
const (
	partition faultKind = "partition"  // a server loses the other two, and keeps its clients
	fillStore faultKind = "fill"       // the account runs out of storage
	rewind    faultKind = "rewind"     // a server comes back with its store of a few seconds ago
	rewindAll faultKind = "rewind-all" // all the servers do, so NATS forgets what it acknowledged
)

// Faults of a route.
const (
	setRate     faultKind = "set-rate"     // a command sets another rate for a few seconds
	changeLimit faultKind = "change-limit" // the files get another rate or algorithm
	hang        faultKind = "hang"         // the receiver never answers one line's calls
)

type algorithm string

const (
	leakyBucket   algorithm = "leaky_bucket"
	tokenBucket   algorithm = "token_bucket"
	slidingWindow algorithm = "sliding_window"
)

// limit is both written into the workers' files and held against the calls.
type limit struct {
	Algorithm algorithm
	Count     int
	Period    time.Duration
	Burst     int // of a token bucket
	// LookedUp says that the rate is in each key's entry of a bucket, and not in the file.
	LookedUp bool `json:",omitzero"`
	PerKey   bool
}
