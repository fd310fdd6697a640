//go:build linux

package fault

import (
	"fmt"
	"iter"
	"slices"
	"time"
)

// rules is what a history is judged by.
type rules struct {
	routes []route
	shared limit // the limit of all the routes that have sharesLimit
	// concurrency is the most calls that a route has in flight.
	concurrency int
	// late is how long after its start a call may arrive.
	late time.Duration
}

// verdict has the violations, and shows how much the allowances were used.
type verdict struct {
	violations map[string][]string // by kind

	repeats        int
	superseded     int           // messages that a collapsing route never delivered
	guarded        int           // deliveries under the limits whose repeat no fault would have excused
	thawed         int           // calls that were excused as in flight at a freeze
	forgottenCalls int           // calls that were excused because NATS forgot them
	flowChecks     int           // faults during which the steady lines had to keep flowing
	lateness       time.Duration // the most of rules.late that a limit needed
}

type checker struct {
	history
	rules
	verdict
	// firstCall has each message's first call by ID, and delivery has its first that succeeded.
	firstCall, delivery map[int]call
}

// routeCheck judges what became of one route's messages, which are in the order of their stream.
type routeCheck func(*checker, []message)

func newChecker(h history, rules rules) *checker {
	c := &checker{history: h, rules: rules, firstCall: map[int]call{}, delivery: map[int]call{}}
	c.violations = map[string][]string{}
	for _, call := range slices.Backward(h.Calls) {
		c.firstCall[call.ID] = call
		if !call.Failed {
			c.delivery[call.ID] = call
		}
	}
	return c
}

func check(h history, rules rules) verdict {
	c := newChecker(h, rules)
	charged := c.chargedCalls()
	c.checkLimits(charged)
	c.checkLeases(charged)
	c.checkIdentities()
	c.checkRepeats()
	c.checkFlow()
	c.checkRoutes()
	return c.verdict
}

// anyLost reports whether a message would count as lost if the history ended here.
func anyLost(h history, routes []route) bool {
	c := newChecker(h, rules{routes: routes})
	c.checkRoutes()
	return len(c.violations["lost"]) > 0
}

func (c *checker) checkRoutes() {
	for _, r := range c.routes {
		messages := slices.DeleteFunc(slices.Clone(c.Messages), func(m message) bool { return m.Route != r.name })
		for _, check := range r.checks {
			check(c, messages)
		}
	}
}

func (c *checker) violate(kind, format string, args ...any) {
	c.violations[kind] = append(c.violations[kind], fmt.Sprintf(format, args...))
}

// checkLeases requires that a worker stops sending once its lease must have run out.
func (c *checker) checkLeases(calls []call) {
	for _, f := range c.Faults {
		if !f.isFailure() {
			continue
		}
		for _, call := range calls {
			if call.Worker == f.Target && call.At > f.From+leaseTerm+c.late && call.At < f.To {
				c.violate("no lease", "%+v during %v", call, f)
			}
		}
	}
}

// checkIdentities requires that each call is for a published message, with an idempotency key that
// all the calls of that message have, and no call of another.
func (c *checker) checkIdentities() {
	stored, owners := map[int]bool{}, map[string]int{}
	for _, m := range c.Messages {
		stored[m.ID] = true
	}
	for _, call := range c.Calls {
		if m, offered := c.Offered[call.ID]; !stored[call.ID] && (!offered || m.Route != callersRoute && !c.forgotten(m.OfferedAt)) {
			c.violate("invented", "%+v was never published", call)
		}
		key := call.IdempotencyKey
		if owner, taken := owners[key]; taken && owner != call.ID {
			c.violate("key", "%+v has the idempotency key of message %d", call, owner)
		} else if first := c.firstCall[call.ID]; key == "" || key != first.IdempotencyKey {
			c.violate("key", "%+v has no idempotency key, or another than %+v", call, first)
		}
		owners[key] = call.ID
	}
}

// checkRepeats requires that no message is sent again after its delivery, or while its call hangs.
func (c *checker) checkRepeats() {
	delivered, previous := map[int]call{}, map[int]call{}
	for _, call := range c.Calls {
		line := c.Offered[call.ID].line()
		_, thawed := c.thawedBefore(call)
		if before, again := delivered[call.ID]; again {
			c.repeats++
			if !thawed && !c.outcomeMayBeLost(before) {
				c.violate("repeat", "%s: %+v repeats %+v", line, call, before)
			}
		} else if !call.Failed && call.At < c.Raised && !c.outcomeMayBeLost(call) {
			c.guarded++
		}
		if before := previous[call.ID]; call.At+c.late < before.HungUntil && !thawed && !c.outcomeMayBeLost(before) {
			c.violate("overlap", "%s: %+v came while %+v hung", line, call, before)
		}
		previous[call.ID] = call
		if !call.Failed {
			delivered[call.ID] = call
		}
	}
}

// checkFlow requires that steady lines keep flowing beside a hanging line, and through a partition.
func (c *checker) checkFlow() {
	for _, f := range c.Faults {
		allowed, applies := longestGap[f.Kind]
		if !applies || f.To-f.From <= allowed || c.disturbed(f) {
			continue
		}
		c.flowChecks++
		for _, r := range c.routes {
			for _, key := range r.steadyKeys {
				if line := r.name + "." + key; line != f.Target && c.gapDuring(f, line) > allowed {
					c.violate("idle", "%s had no call for %v during %v", line, c.gapDuring(f, line), f)
				}
			}
		}
	}
}

// gapDuring returns the longest time that a line had no call during a fault.
func (c *checker) gapDuring(f fault, line string) (gap time.Duration) {
	last := f.From
	for _, call := range c.Calls {
		if call.At > f.From && call.At < f.To && c.Offered[call.ID].line() == line {
			gap, last = max(gap, call.At-last), call.At
		}
	}
	return max(gap, f.To-last)
}

// allDelivered requires that every message is delivered, and that none is a dead letter.
func allDelivered(c *checker, messages []message) {
	for _, m := range messages {
		if reason, dead := c.Dead[m.ID]; dead {
			c.violate("dead letter", "%+v, as %s", m, reason)
		} else if _, delivered := c.delivery[m.ID]; !delivered {
			c.violate("lost", "%+v", m)
		}
	}
}

// onlyOverflows is allDelivered, but a message of one key may overflow instead.
func onlyOverflows(key string) routeCheck {
	return func(c *checker, messages []message) {
		for _, m := range messages {
			if m.Key != key || c.Dead[m.ID] != "overflow" {
				allDelivered(c, []message{m})
			} else if call, delivered := c.delivery[m.ID]; delivered && !c.forgotten(call.At) && !c.forgotten(c.DeadAt[m.ID]) {
				c.violate("dead letter", "%+v was also delivered: %+v", m, call)
			}
		}
	}
}

// startedInOrder requires that the first calls of a line's messages start in the stream's order.
func startedInOrder(c *checker, messages []message) {
	for before, m := range c.neighbours(messages) {
		if call, ahead := c.firstCall[m.ID], c.firstCall[before.ID]; call.At+c.late < ahead.At && !c.outcomeMayBeLost(call) {
			c.violate("order", "%s: %+v overtook %+v", m.line(), call, ahead)
		}
	}
}

// oneAtATime requires that no message is sent before the one ahead of it in its line is delivered.
func oneAtATime(c *checker, messages []message) {
	for before, m := range c.neighbours(messages) {
		if done, ok := c.delivery[before.ID]; !ok || c.firstCall[m.ID].At < done.At {
			c.violate("order", "%s: %+v came before %d was delivered: %+v", m.line(), c.firstCall[m.ID], before.ID, done)
		}
	}
}

// neighbours yields each two messages that follow each other among those of a line that had a call.
func (c *checker) neighbours(messages []message) iter.Seq2[message, message] {
	return func(yield func(before, m message) bool) {
		last := map[string]message{}
		for _, m := range messages {
			if _, called := c.firstCall[m.ID]; !called {
				continue
			}
			if before, ok := last[m.Key]; ok && !yield(before, m) {
				return
			}
			last[m.Key] = m
		}
	}
}
