// Package lease gives each name to one worker at a time, and spreads the names over the workers.
//
// Each incarnation of a worker renews one heartbeat key, and a lease is a key that names a heartbeat.
// Two workers are never valid holders of one name, because:
//
//   - A holder is valid for one term, counted from before a compare-and-set of its heartbeat.
//   - A heartbeat is fenced by compare-and-set, a term after that revision was seen, and for good.
//   - A lease is taken by compare-and-set, once it is released or a grace after its holder's fence.
//
// So a view that is out of date can only lose a compare-and-set, and no two clocks are compared.
// After a reconnection, a holder reads its leases before it is valid again, since NATS may have gone
// back to an older copy. Start at [Join].
package lease

import "time"

// Unit is a set of names that must run on one worker. Its Weight, at least 1, is its share of the load.
type Unit struct {
	Names  []string `json:"names"`
	Weight int      `json:"weight"`
}

// Role is what a worker should do with a name.
type Role int

const (
	// None means that the name is another worker's, or nobody's.
	None Role = iota
	// Next means that the holder is handing the name to this worker. That may yet be called off.
	Next
	// Run means that the name is this worker's, to be used while Valid.
	Run
	// HandOver means that the name is still this worker's, which should finish with it and Release it.
	HandOver
	// Lost means that the name may be another worker's. This one must drop it, save nothing, and Release it.
	Lost
)

func (r Role) String() string {
	return [...]string{"none", "next", "run", "hand over", "lost"}[r]
}

// Lease is one name as a worker sees it.
type Lease struct {
	Role      Role
	Holder    string // the holder's readable name; "" if there is none
	Alive     bool   // the holder is this worker, or has been seen to renew since this one joined
	Successor bool   // with HandOver: another worker is Next
}

// timing holds every duration of the protocol. All workers must agree on term, readTerm and grace.
type timing struct {
	beat        time.Duration // between renewals
	term        time.Duration // how long a renewal makes its worker valid
	readTerm    time.Duration // the same for a read of the heartbeat, when the store is full
	grace       time.Duration // from a fence until its leases are free; longer than readTerm
	quiet       time.Duration // with no renewal for this long, something is wrong
	request     time.Duration // the longest wait for an answer
	retry       time.Duration // between failed attempts
	takeTimeout time.Duration // how long a worker has to take a free name that is planned for it
	passOver    time.Duration // how long a worker that missed takeTimeout is given no names
	keep        time.Duration // how long a tombstone lasts
}

const defaultBeat = 500 * time.Millisecond

func newTiming(beat time.Duration) timing {
	return timing{
		beat: beat, term: 5 * beat, readTerm: 2 * beat, grace: 2*beat + beat/5, quiet: 3 * beat,
		request: time.Second, retry: beat / 2, takeTimeout: 3 * beat, passOver: 60 * beat, keep: 60 * beat,
	}
}
