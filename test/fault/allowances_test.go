//go:build linux

package fault

import (
	"slices"
	"time"
)

// The checker forgives what this file lists, and nothing else. Each allowance gives its reason.

const (
	// justFinished is how long before a failure a call may have ended and yet be repeated, because
	// outcomes are stored in groups, a round trip away.
	justFinished = time.Second
	// recovery is how long after a failure outcomes may still be lost, to an election or a lost lease.
	recovery = 3 * time.Second
	// election is how long NATS may wait, after a server has gone, before it elects a leader in its place.
	election = 9 * time.Second
	// leaseTerm is how long a worker that hears nothing from NATS may go on sending. Its successor
	// waits longer than that.
	leaseTerm = 2500 * time.Millisecond
	// takeover is how long after a failure a route may still be on its way to another worker.
	takeover = 8 * time.Second
	// adoption is how long a worker may go on under a replaced limit, because it polls its file.
	adoption = 5 * time.Second
	// leakySlack is how far a leaky bucket may catch up after a late wake-up, by its definition.
	leakySlack = 2 * time.Millisecond
)

// longestGap is how long a steady line may go without a call during a fault that should not stop it.
// A hanging line excuses nothing but a retry and a busy machine. A partition excuses the 10 s in
// which a worker leaves the isolated server, which overlap the elections, and then a takeover.
var longestGap = map[faultKind]time.Duration{hang: 3 * time.Second, partition: 10*time.Second + takeover}

// Any call may arrive up to checker.late after it was started, because the machine is busy. Every
// comparison of times allows for that once, and verdict.lateness says how much of it was needed.

// isFailure reports whether a fault can keep a worker from storing outcomes or renewing leases
// without warning. A clean stop, distance, a full store, a new limit and a hanging call cannot.
func (f fault) isFailure() bool {
	return slices.Contains([]faultKind{kill, freeze, cut, stall, deafen, partition, rewind, rewindAll}, f.Kind) ||
		f.Kind == stop && f.hitsNATS()
}

// affects reports whether a fault hit a worker, or the NATS that it depends on.
func (f fault) affects(worker string) bool { return f.Target == worker || f.hitsNATS() }

func (c *checker) anyFault(matches func(fault) bool) bool {
	return slices.ContainsFunc(c.Faults, matches)
}

// outcomeMayBeLost reports whether a call's message may be sent again, or overtaken on a route that
// is not ordered. Delivery is at least once, so that is allowed if the call was in flight or just
// finished when its worker or NATS failed. While the store is full no outcome can be written, so
// "just finished" then reaches back to when it filled, and even a clean stop can repeat a call.
//
// When all of NATS goes back, the leases can have a leader seconds before a route's consumer has. The
// route sends meanwhile, as it must after any restart, and only the consumer can tell it that NATS
// went back. The route then cannot know which of its parked copies, dead letters and results are gone,
// so it sends again whatever has no ack.
func (c *checker) outcomeMayBeLost(call call) bool {
	storedBy := max(call.At, call.HungUntil) + justFinished + c.late
	storeWasFull := false
	for _, f := range c.Faults {
		if f.Kind == fillStore && f.overlaps(call.At-recovery, storedBy) {
			storedBy, storeWasFull = max(storedBy, f.To+recovery), true
		}
	}
	return c.anyFault(func(f fault) bool {
		end := max(f.To, f.Elected) + recovery
		if f.hitsNATS() && f.Kind != rewindAll {
			end = max(end, f.From+election)
		}
		if f.Kind == kill && f.Target == call.Worker {
			end = f.From + c.late // Later calls are those of a new process.
		}
		return f.affects(call.Worker) && (f.isFailure() || f.Kind == stop && storeWasFull) && f.From < storedBy && call.At < end
	})
}

// thawedBefore returns the freeze that a call may have been in flight at. Such a call arrives when
// its worker thaws, which may be after its own repeat, after a newer message of its key, or outside
// its hours.
func (c *checker) thawedBefore(call call) (fault, bool) {
	for _, f := range c.Faults {
		if f.Kind == freeze && f.Target == call.Worker && call.At >= f.To && call.At <= f.To+c.late {
			return f, true
		}
	}
	return fault{}, false
}

// forgotten reports whether NATS lost what it stored at a time. Nothing can then keep the messages,
// the outcomes or the spending of that time. A dead letter may outlive its message's ack, and the
// message is then judged a second time.
func (c *checker) forgotten(at time.Duration) bool {
	return c.anyFault(func(f fault) bool { return f.Kind == rewindAll && at > f.From-justFinished && at < f.To })
}

// chargedCalls returns the calls that limits and leases are held against. It leaves out forgotten
// calls, and at each thaw as many of a route's calls as can have been in flight.
func (c *checker) chargedCalls() (charged []call) {
	type routeAtThaw struct {
		route string
		thaw  fault
	}
	inFlight := map[routeAtThaw]int{}
	for _, call := range c.Calls {
		thaw, thawed := c.thawedBefore(call)
		switch key := (routeAtThaw{c.Offered[call.ID].Route, thaw}); {
		case thawed && inFlight[key] < c.concurrency:
			inFlight[key]++
			c.thawed++
		case c.forgotten(call.At):
			c.forgottenCalls++
		default:
			charged = append(charged, call)
		}
	}
	return charged
}

// adoptedBy returns when a worker must have taken up a change. A worker that was frozen or could not
// reach NATS at the time gets the whole of adoption from when that fault was mended.
func (c *checker) adoptedBy(worker string, changed time.Duration) time.Duration {
	deadline := changed + adoption
	for _, f := range c.Faults {
		if f.affects(worker) && f.overlaps(changed, changed+adoption) {
			deadline = max(deadline, f.To+adoption)
		}
	}
	return deadline
}

// disturbed reports whether another fault can explain a pause of any route during a fault.
func (c *checker) disturbed(during fault) bool {
	return c.anyFault(func(f fault) bool {
		return f != during && (f.isFailure() || f.Kind == stop || f.Kind == fillStore) && f.overlaps(during.From-takeover, during.To)
	})
}
