// Package receiver keeps what a sink's answers say about one line of messages, or about a whole
// route: pauses, outages, learned rates, announced quotas, and how many calls may be in flight. It has
// no clock, no I/O and no goroutine.
//
// It guarantees that one line's trouble does not hold up another line, and that a receiver which is
// down, or has asked for a pause, gets few calls. Five rules give that, each in a file of its own:
//
//   - A refusal pauses its own line, or the route if the answer or the policy says so (throttle.go).
//     Refusals that give no hint also lower the rate for a while (pace.go).
//   - Failures of different messages in a row are tested with the line's newest message. If that
//     fails too, the line is in an outage, which uses no attempts (outage.go).
//   - First trouble on several lines, with no success between, may be the whole API's. The route
//     then sends few calls, until one succeeds (caution.go).
//   - Calls in flight are capped, so that slow lines leave room for the others (slots.go).
//   - Unless the user has set it, that cap doubles while answers come back no slower (window.go).
//
// A refusal is an answer that the calls are too many. Trouble is a refusal, a failure or an outage.
// Three kinds of call find out what is wrong. A test asks whether a line's failures are an outage, and a
// probe whether trouble has ended. A trial, on a line with no trouble, asks whether the whole API has it.
//
// Start at [Route.Check], which says whether a call may start. Pass each call that does to
// [Route.Start], and its answer to [Route.Answered], which says what becomes of the message.
package receiver

import (
	"cmp"
	"math"
	"math/rand/v2"
	"time"

	"github.com/shaper/shaper/algorithms"
)

// Instant is a time in Unix nanoseconds.
type Instant = algorithms.Instant

// Never is later than any other Instant.
const Never = Instant(math.MaxInt64)

// Policy is what the user and the sink have said about a route's calls.
type Policy struct {
	// Keyed is set if the route can have several lines, and Ordered if a line cannot skip a message.
	Keyed, Ordered bool
	// Limited is set if the route has a limit. Only then may its concurrency grow.
	Limited bool

	// Attempts includes the first call. Backoff is the first wait, which doubles up to MaxBackoff.
	Attempts            int
	Backoff, MaxBackoff time.Duration

	// Concurrency and ConcurrencyPerKey are hard caps on calls in flight. Zero lets a cap adapt, up to
	// MaxConcurrency or 4,096, whichever is less.
	Concurrency, ConcurrencyPerKey int
	MaxConcurrency                 int

	// ThrottleRoute applies refusals and announced quotas to the route, not to one line.
	ThrottleRoute bool
	// SeparateReceivers says that trouble on one line says nothing about the others.
	SeparateReceivers bool
}

// Route is what is known of one route's receiver. It is not safe for concurrent use.
type Route struct {
	policy Policy
	jitter *rand.Rand

	// serial is the number of the latest call to have started. An event records it, so that the late
	// answer to a call from before the event can be recognised.
	serial int64
	// lastOKCall is the serial of the latest call to have succeeded.
	lastOKCall int64
	// lines numbers the lines in the order in which they appeared.
	lines uint32

	accepted tally
	throttle throttle
	outage   outage
	caution  caution
	slots    slots
}

// Line is what is known of one line. There may be a million, so the state that only a troubled or a
// busy line needs is allocated when it is first used.
type Line struct {
	number uint32
	calls  int32
	// troubles counts the line's answers since its last success. lastOKCall is as in Route.
	troubles   uint32
	lastOKCall int64
	// heardAt is the time of the last answer, or of the first call after a time with none in flight.
	heardAt Instant

	accepted tally
	trouble  *trouble
	window   *window
}

// trouble is the state of a line that has had an answer other than success, or a quota.
type trouble struct {
	throttle throttle
	outage   outage
	failures failureRun
	evidence cautionEvidence
	// lastFailure is the detail of the line's last call that failed.
	lastFailure string
}

// New returns a route that knows nothing yet. Its jitter follows from seed.
func New(seed uint64) *Route {
	r := &Route{jitter: rand.New(rand.NewPCG(seed, 0))}
	r.slots = slots{policy: &r.policy, window: window{size: firstRouteWindow}}
	return r
}

// SetPolicy takes effect from the next call.
func (r *Route) SetPolicy(p Policy) {
	p.MaxConcurrency = cmp.Or(p.Concurrency, min(cmp.Or(p.MaxConcurrency, mostCalls), mostCalls))
	if !p.Limited {
		r.slots.window = window{size: firstRouteWindow}
	}
	r.policy = p
}

// NewLine returns the state of a line that has made no call.
func (r *Route) NewLine() Line {
	r.lines++
	return Line{number: r.lines}
}

// Calls is the number of the route's calls in flight.
func (r *Route) Calls() int { return r.slots.calls }

// Calls is the number of the line's calls in flight.
func (l *Line) Calls() int { return int(l.calls) }

// Troubled reports whether the line's last answer was not a success.
func (l *Line) Troubled() bool { return l.troubles > 0 }

func (l *Line) ensureTrouble() *trouble {
	if l.trouble == nil {
		l.trouble = &trouble{}
	}
	return l.trouble
}

// ForgetAt returns when the state of a line with no messages is no longer worth keeping.
func (l *Line) ForgetAt() Instant {
	if l.trouble == nil {
		return 0
	}
	at := l.trouble.throttle.lapsesAt()
	if l.Troubled() {
		at = max(at, l.heardAt+Instant(time.Minute))
	}
	return at
}

// EndOutage forgets the failures of l or, if l is nil, those of the route as a whole. It is for when
// the receiver or its credentials have been changed.
func (r *Route) EndOutage(l *Line, now Instant) {
	if l == nil {
		r.outage.end(now)
		r.caution.end(now)
		return
	}
	l.troubles = 0
	if l.trouble != nil {
		l.trouble.outage.end(now)
		l.trouble.failures = failureRun{}
	}
}

// Reset is like EndOutage, and also forgets pauses, learned rates and quotas.
func (r *Route) Reset(l *Line, now Instant) {
	r.EndOutage(l, now)
	if l == nil {
		r.throttle = throttle{}
	} else if l.trouble != nil {
		l.trouble.throttle = throttle{}
	}
}

// backoff returns the wait after the nth setback: doubled each time, and up to a quarter less.
func (r *Route) backoff(n int, most time.Duration) Instant {
	wait := doubled(r.policy.Backoff, n-1, min(most, r.policy.MaxBackoff))
	return Instant(wait) - Instant(r.jitter.Int64N(int64(wait/4)+1))
}

// doubled doubles d the given number of times, but not past most.
func doubled(d time.Duration, times int, most time.Duration) time.Duration {
	for ; times > 0 && d > 0 && d < most; times-- {
		d *= 2
	}
	return min(d, most)
}
