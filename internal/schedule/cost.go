package schedule

import (
	"slices"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
)

// estimate is a charge that the call's answer may correct.
type estimate struct {
	limit  *budget.Limiter
	key    string
	cost   int64
	actual *template.ActualCost
}

// estimates returns the part of c.spends that is for limits with an actual cost.
func (c *charger) estimates() (estimates []estimate) {
	for i, s := range c.spends {
		if actual := c.route.demands[i].actual; actual != nil {
			estimates = append(estimates, estimate{c.route.limits[i], s.Budget.Key(), s.Cost, actual})
		}
	}
	return estimates
}

// HasEstimates reports whether the call was charged to a limit with an actual cost.
func (c *Call) HasEstimates() bool { return c.estimates != nil }

// NewAnswerReader returns a reader for the body of the call's answer, which gives the answer's Costs.
// It returns nil if no limit has an actual cost. It may be called from any goroutine.
func (c *Call) NewAnswerReader() *template.AnswerReader {
	if !c.HasEstimates() {
		return nil
	}
	costs := make([]*template.ActualCost, len(c.estimates))
	for i, e := range c.estimates {
		costs[i] = e.actual
	}
	return template.NewAnswerReader(costs...)
}

// correct replaces the call's estimates with the costs that its answer gives.
func (c *Call) correct(costs []message.Cost, now Instant) {
	l := c.First.line
	r, refunded := l.route, false
	for _, e := range c.estimates {
		i := slices.IndexFunc(costs, func(cost message.Cost) bool { return cost.Template == e.actual.String() })
		if i < 0 {
			continue
		}
		actual := max(costs[i].Value, 0)
		e.limit.Adjust(e.key, c.Started(), actual-e.cost, now)
		r.forecaster.countActualCost(e.limit, e.cost, actual)
		if actual >= e.cost {
			continue
		}
		refunded = true
		if g := gateOf(e.limit.Budget(e.key)); g != nil {
			r.s.open(g)
		}
	}
	if !refunded {
		return
	}
	// Lines wait for a budget in three places: at its own gate, asleep, or at their route's gate.
	if l.hold == holdLimit && l.waitsAt == nil {
		r.s.wake(l)
	}
	for spender := range r.spenders() {
		r.s.open(&spender.gate)
	}
}
