package schedule

import (
	"slices"
	"time"
)

// claim is the messages that a route has waiting, and how long they would take if it had its shared limits
// to itself. The zero claim is that of a route that sends nothing.
type claim struct {
	messages int64
	takes    Instant
}

// rival is another route that spends from the same budget.
type rival struct {
	// It spends backlog evenly over takes, and perSecond for as long as messages keep being published.
	backlog, perSecond float64
	takes              Instant
	// most caps what it spends ahead of this route's last message, if the two take turns. Otherwise it is zero.
	most float64
}

// spentWithin returns what the rival spends within a time.
func (v *rival) spentWithin(d Instant) float64 {
	spent := v.backlog*min(float64(d)/float64(max(v.takes, 1)), 1) + v.perSecond*time.Duration(d).Seconds()
	if v.most > 0 {
		return min(spent, v.most)
	}
	return spent
}

// rivalsFor returns the routes that go ahead of this route's messages, or take turns with them, at one budget
// of the shared limit with index i.
func (fc *forecaster) rivalsFor(i int, key string, messages int64) (rivals []rival) {
	r := fc.route
	own := &r.survey.complete.forecast
	for _, state := range r.states[1:] {
		if state.Budgets.Limiter(0) != r.limits[i] {
			continue
		}
		for _, other := range r.s.spenders[state] {
			f, theirs := &other.survey.complete.forecast, other.forecaster.claim
			at := slices.Index(other.limits, r.limits[i])
			priority := f.priority
			if f.lines == 0 {
				priority = clampPriority(other.classifier.priority.Constant())
			}
			if other == r || at < 0 || priority < own.priority || !slices.Equal(f.limits, other.limits) {
				continue
			}
			cost := other.forecaster.chargeFor(at, f.loads[at].meanCost())
			v := rival{backlog: float64(theirs.messages) * cost, perSecond: other.forecaster.flow.In * cost, takes: theirs.takes}
			if other.demands[at].key != nil {
				v.backlog, v.perSecond = float64(min(f.loads[at].byBudget[key], theirs.messages))*cost, 0
			}
			if priority == own.priority {
				v.most = float64(messages) * float64(max(f.lines, 1)) / float64(max(own.lines, 1)) * cost
			}
			if v.backlog > 0 || v.perSecond > 0 && !other.policy.Paused {
				rivals = append(rivals, v)
			}
		}
	}
	return rivals
}

// finishAmongRivals returns when the last of some messages could leave under one budget of a shared limit. It
// returns Never if other routes keep nearly all of that budget to themselves.
func (fc *forecaster) finishAmongRivals(i int, key string, messages int64, start Instant) Instant {
	r := fc.route
	rivals, cost := fc.rivalsFor(i, key, messages), fc.chargeFor(i, r.survey.complete.forecast.loads[i].meanCost())
	if len(rivals) == 0 || messages == 0 || cost == 0 {
		return start
	}
	// enough reports whether a time suffices for these messages, and for what the rivals spend within it.
	enough := func(d Instant) bool {
		var ahead float64
		for k := range rivals {
			ahead += rivals[k].spentWithin(d)
		}
		return r.limits[i].Finish(key, messages+int64(min(ahead/cost, 1e15)), cost, start).At <= start+d
	}
	var steady float64
	for _, v := range rivals {
		if v.most == 0 {
			steady += v.perSecond
		}
	}
	if steady > 0.9*r.limits[i].Rule(key).Config().Rate.PerSecond() {
		return Never // What is left over is smaller than the error of the measured rates.
	}
	low, high := Instant(0), Instant(100*time.Millisecond)
	for ; !enough(high); low, high = high, 2*high {
		if high > seconds(1e8) {
			return Never
		}
	}
	for range 6 {
		if middle := (low + high) / 2; enough(middle) {
			high = middle
		} else {
			low = middle
		}
	}
	return start + high
}
