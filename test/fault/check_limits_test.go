//go:build linux

package fault

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"
)

// shortestSpan returns the least time from the first of n calls to the last that a limit allows.
func (l limit) shortestSpan(n int) time.Duration {
	interval := l.Period / time.Duration(l.Count)
	switch l.Algorithm {
	case slidingWindow:
		return time.Duration((n-1)/l.Count) * l.Period
	case tokenBucket:
		return time.Duration(n-l.Burst) * interval
	default:
		return time.Duration(n-1)*interval - leakySlack
	}
}

func (c *checker) checkLimits(calls []call) {
	var sharing []string
	for _, r := range c.routes {
		if r.limit != (limit{}) {
			c.checkLimit(r.limit, calls, r.name)
		}
		if r.sharesLimit {
			sharing = append(sharing, r.name)
		}
	}
	c.checkLimit(c.shared, calls, sharing...)
}

// checkLimit holds the calls of some routes against their limit, and against whatever replaced it.
func (c *checker) checkLimit(initial limit, calls []call, routes ...string) {
	budgets := map[string][]call{}
	for _, call := range calls {
		if m := c.Offered[call.ID]; call.At < c.Raised && slices.Contains(routes, m.Route) {
			if !initial.PerKey {
				m.Key = ""
			}
			budgets[m.Key] = append(budgets[m.Key], call)
		}
	}
	name := strings.Join(routes, "+")
	changes := slices.DeleteFunc(slices.Clone(c.Faults), func(f fault) bool { return f.Target != name || f.Limit == limit{} })
	slices.SortFunc(changes, func(a, b fault) int { return cmp.Compare(a.From, b.From) })
	for key, calls := range budgets {
		inForce, horizons := make([][]limit, len(calls)), c.horizons(initial, changes, calls)
		for i, call := range calls {
			inForce[i] = c.possibleLimits(initial, changes, call)
			early := time.Duration(math.MaxInt64)
			for _, l := range inForce[i] {
				early = min(early, earliness(l, calls[:i+1], inForce[:i+1], horizons[i]))
			}
			if early > c.late {
				c.violate("over", "%s %q: %+v came %v too early for %+v", name, key, call, early, inForce[i])
			} else {
				c.lateness = max(c.lateness, early)
			}
		}
	}
}

// possibleLimits returns the limits that may have been in force for a call. Nobody knows whether a
// command took effect, so the file's limit stays possible beside a rate that was set.
func (c *checker) possibleLimits(inFile limit, changes []fault, call call) (possible []limit) {
	for _, f := range changes {
		if f.From > call.At {
			break
		}
		replaced := f.Limit // A rate that was set ends with its fault.
		if f.Kind == changeLimit {
			replaced, inFile = inFile, f.Limit
		}
		if call.At < c.adoptedBy(call.Worker, f.To) {
			possible = append(possible, replaced)
		}
	}
	return append(possible, inFile)
}

// horizons returns, for each call, the time before which calls may have left a window by the time that it was
// replaced. A window may have lasted until the change was adopted, but not past a call that it would have refused.
func (c *checker) horizons(inFile limit, changes []fault, calls []call) []time.Duration {
	before := make([]time.Duration, len(calls))
	for _, f := range changes {
		if f.Kind != changeLimit {
			continue
		}
		replaced := inFile
		inFile = f.Limit
		lasted, ended := f.From, false
		for i, call := range calls {
			if replaced.Algorithm != slidingWindow || call.At < f.From {
				continue
			}
			if !ended {
				lasted = min(call.At, c.adoptedBy(call.Worker, f.To))
				ended = lasted < call.At || earliness(replaced, calls[:i+1], nil, 0) > c.late
			}
			before[i] = max(before[i], lasted-replaced.Period)
		}
	}
	return before
}

// longestStretch bounds the checker's work. A bucket that is 1% too fast gains 20 calls in it.
const longestStretch = 2000

// earliness returns how much sooner the last of the calls came than l allows.
//
// A window counts every call within its period, whichever limit let that call through. A bucket has
// no such period, so a stretch of calls that spans a change must keep to any one of the limits that
// were in force during the stretch. Either way, a change gives no fresh budget. A stretch goes no
// further back than horizon, since a bucket takes over only what the window before it still counted.
func earliness(l limit, calls []call, inForce [][]limit, horizon time.Duration) (early time.Duration) {
	last := len(calls) - 1
	if l.Algorithm == slidingWindow {
		if last < l.Count {
			return 0
		}
		return l.Period - (calls[last].At - calls[last-l.Count].At)
	}
	limits := []limit{l}
	for first := last - 1; first >= max(last-longestStretch, 0) && calls[first].At >= horizon; first-- {
		for _, other := range inForce[first] {
			if !slices.Contains(limits, other) {
				limits = append(limits, other)
			}
		}
		needed := time.Duration(math.MaxInt64)
		for _, l := range limits {
			needed = min(needed, l.shortestSpan(last-first+1))
		}
		early = max(early, needed-(calls[last].At-calls[first].At))
	}
	return early
}
