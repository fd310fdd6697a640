package schedule

import (
	"slices"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
)

// forecaster works out a route's time to drain, from the forecast of its last survey. That time is the latest of
// several lower bounds: one for each line's own budgets, one for each budget that lines share, and one for the
// receiver's speed. It assumes that every next attempt succeeds.
type forecaster struct {
	route *Route
	flow  Flow
	// actualCosts has the limits whose charges are corrected from the answers.
	actualCosts map[*budget.Limiter]costRatio
	// claim is what the route last needed of its shared limits, for the forecasts of the other routes.
	claim claim
}

// Flow is what the engine has measured of a route, for the time to drain.
type Flow struct {
	// Unread counts the messages that the source has not handed over.
	Unread int64
	// In is the messages a second that keep being published. Out is those that have lately been sent while
	// others waited, or zero if that is not known.
	In, Out float64
}

// SetFlow takes effect from the next Report.
func (r *Route) SetFlow(flow Flow) { r.forecaster.flow = flow }

// drainTolerance is the share by which what is not known may lengthen a time to drain that is still given.
const drainTolerance = 0.2

// drainedAt returns when the last message that now waits will have left, or Never if that cannot be worked out.
func (fc *forecaster) drainedAt(cause Cause, now Instant) Instant {
	r := fc.route
	f, flow := &r.survey.complete.forecast, fc.flow
	fc.claim = claim{}
	if cause >= Down || !slices.Equal(f.limits, r.limits) || len(f.loads) != len(r.limits) {
		return Never
	}
	waiting := max(r.backlog-r.waits.scheduled.messages-int64(r.receiver.Calls()*r.policy.BatchSize), 0)
	if r.lines.Len() <= surveyLines {
		waiting = f.messages
	}
	start, messages := max(now, r.receiver.PausedUntil(), r.hours.openedAt), waiting+flow.Unread
	end := max(start, f.slowestEnd, start+fc.timeInCalls(messages, fc.routeSlots()))
	slowedByReceiver := cause == Throttling && start == now
	switch {
	case flow.Out > 0 && (slowedByReceiver || cause == Saturated || cause == Flowing):
		// No limit sets the pace, so the measured rate does.
		end = max(end, start+seconds(float64(messages)/flow.Out))
	case slowedByReceiver, messages > 0 && end == now && len(r.limits) == 0:
		return Never
	}
	end = max(end, fc.sharedEnd(messages, start, false))
	fc.claim = claim{messages, end - now}
	end = max(end, fc.sharedEnd(messages, start, true), fc.takingTurnsEnd(start))

	latest := fc.latestEnd(messages-f.messages, start)
	if f.unknown || end >= algorithms.Never || fc.mayChangeBy(end, messages) || float64(latest-now) > (1+drainTolerance)*float64(end-now) {
		return Never
	}
	end = fc.withinHours(start, end, now)
	if maxWait := Instant(r.policy.MaxWait); maxWait > 0 && messages > f.messages {
		end = min(end, now+maxWait)
	} else if maxWait > 0 && messages > 0 {
		end = min(end, f.newest+maxWait)
	}
	if end == Never {
		return Never
	}
	return end + Instant(r.receiver.Latency())
}

// mayChangeBy reports whether the number of messages to send may change by much before a time, although none is
// published. Scheduled messages may fall due, and others may turn out to overflow, be delayed or be superseded.
func (fc *forecaster) mayChangeBy(end Instant, messages int64) bool {
	r := fc.route
	var doubtful int64
	if r.waits.due.next() < end {
		doubtful += r.waits.scheduled.messages
	}
	shape := &r.classifier.shape
	if r.overflows || shape.NotBefore != "" || shape.CollapseKey != "" {
		doubtful += fc.flow.Unread
	}
	if shape.CollapseKey != "" {
		doubtful += r.parked.count
	}
	return float64(doubtful) > drainTolerance*float64(messages)
}

func seconds(s float64) Instant { return Instant(min(s, 1e9) * float64(time.Second)) }

// finish returns when the last of some messages could leave under one budget of the limit with index i. cost is
// their mean, if that varies.
func (fc *forecaster) finish(i int, key string, messages int64, cost float64, from Instant) budget.Finish {
	r := fc.route
	if !r.demands[i].perCall {
		return r.limits[i].Finish(key, messages, fc.chargeFor(i, cost), from)
	}
	size := int64(r.policy.BatchSize)
	finish := r.limits[i].Finish(key, (messages+size-1)/size, 1, from)
	if finish.Together > 1 {
		finish.Together = min(finish.Together*size, messages)
	}
	return finish
}

// chargeFor returns what a message ends up being charged by the limit with index i, given the mean cost of
// the messages if that varies.
func (fc *forecaster) chargeFor(i int, cost float64) float64 {
	r := fc.route
	d := &r.demands[i]
	switch {
	case d.perCall:
		return 1 / float64(r.policy.BatchSize)
	case !d.cost.Varies():
		cost = float64(d.cost.Constant())
	}
	if ratio := fc.actualCosts[r.limits[i]]; ratio.estimated > 0 {
		cost *= ratio.actual / ratio.estimated
	}
	return cost
}

// costRatio compares what recent calls were charged with what their answers said that they cost.
type costRatio struct{ estimated, actual float64 }

func (fc *forecaster) countActualCost(limit *budget.Limiter, estimated, actual int64) {
	const kept = 0.99
	if fc.actualCosts == nil {
		fc.actualCosts = map[*budget.Limiter]costRatio{}
	}
	old := fc.actualCosts[limit]
	fc.actualCosts[limit] = costRatio{kept*old.estimated + float64(estimated), kept*old.actual + float64(actual)}
}

// lineSlots returns the fixed cap on one line's calls in flight, or zero if there is none.
func (fc *forecaster) lineSlots() int {
	if fc.route.policy.Ordered {
		return 1
	}
	return fc.route.policy.ConcurrencyPerKey
}

// routeSlots returns the calls that the route may have in flight, or zero if that follows its limits.
func (fc *forecaster) routeSlots() int {
	r := fc.route
	if r.policy.Concurrency == 0 && r.policy.Limited {
		return 0
	}
	return r.receiver.Concurrency()
}

// timeInCalls returns how long messages take to leave through a number of slots. Zero slots are no cap.
func (fc *forecaster) timeInCalls(messages int64, slots int) Instant {
	if slots == 0 {
		return 0
	}
	return seconds(float64(messages/int64(fc.route.policy.BatchSize)) / float64(slots) * fc.route.receiver.Latency().Seconds())
}

// sharedEnd returns when the budgets that lines share could have let all messages out. With rivals, other routes
// take their part of shared limits.
func (fc *forecaster) sharedEnd(messages int64, start Instant, rivals bool) (end Instant) {
	r := fc.route
	f := &r.survey.complete.forecast
	for i, d := range r.demands {
		ld := &f.loads[i]
		finish := func(key string, messages int64) Instant {
			if rivals {
				return fc.finishAmongRivals(i, key, messages, start)
			}
			return fc.finish(i, key, messages, ld.meanCost(), start).At
		}
		switch {
		case rivals && !r.limits[i].Shared:
		case d.key == nil:
			end = max(end, finish("", messages))
		default:
			for key, n := range ld.byBudget {
				end = max(end, finish(key, n))
			}
		}
	}
	// Messages that their lines release late still have to pass the route's limits.
	var later int64
	for _, rel := range slices.Backward(f.releases[:]) {
		if later += rel.messages; rel.messages > 0 {
			end = max(end, fc.routeEnd(later, max(rel.at, start)))
		}
	}
	return end
}

// routeEnd returns when the limits without a key could have let a number of messages out.
func (fc *forecaster) routeEnd(messages int64, from Instant) Instant {
	end := from
	for i, d := range fc.route.demands {
		if d.key == nil {
			end = max(end, fc.finish(i, "", messages, fc.route.survey.complete.forecast.loads[i].meanCost(), from).At)
		}
	}
	return end
}

// takingTurnsEnd returns when the slowest line ends, given that it first takes turns with shorter lines under the
// route's limits, and only then goes at its own pace.
func (fc *forecaster) takingTurnsEnd(start Instant) (end Instant) {
	f := &fc.route.survey.complete.forecast
	if f.slowest == nil || f.slowest.priority > f.priority {
		return 0
	}
	sent, longer := int64(0), f.lines
	for _, length := range f.lengths {
		if length.lines == 0 {
			continue
		}
		turns := length.messages / length.lines
		if turns >= f.slowest.waiting() {
			break
		}
		sent, longer = sent+length.messages, longer-length.lines
		own, _ := f.lineEnd(f.slowest, f.slowest.waiting()-turns, fc.routeEnd(sent+longer*turns, start))
		end = max(end, own)
	}
	return end
}

// latestEnd returns the end in the worst case for what the survey could not see. Messages whose keys are not
// known may all be for one budget, and those whose cost is not known may take any time.
func (fc *forecaster) latestEnd(unseen int64, start Instant) (end Instant) {
	r := fc.route
	f := &r.survey.complete.forecast
	for i, d := range r.demands {
		ld := &f.loads[i]
		if d.cost.Varies() && ld.weight == 0 && ld.earlierCost == 0 && f.messages+unseen > 0 {
			return Never
		}
		if unplaced := ld.unplaced + max(unseen, 0); unplaced > 0 && d.key != nil && !d.perLine {
			end = max(end, fc.finish(i, "", unplaced, ld.meanCost(), start).At)
			for key, n := range ld.byBudget {
				end = max(end, fc.finish(i, key, n+unplaced, ld.meanCost(), start).At)
			}
		}
	}
	switch {
	case unseen <= 0:
	case f.slowest != nil:
		own, _ := f.lineEnd(f.slowest, f.slowest.waiting()+unseen, start)
		end = max(end, own)
	case r.classifier.Keyed():
		return Never
	}
	return end
}

// withinHours stretches the time from start to end over the route's hours. Where the closed hours would refill a
// slow limit, or differ from line to line, it returns Never unless all is done before they begin.
func (fc *forecaster) withinHours(start, end, now Instant) Instant {
	r := fc.route
	zone, slowest := r.classifier.timing.zone, r.survey.complete.forecast.slowest
	if r.policy.Hours.IsZero() || end <= start {
		return end
	}
	exact := zone != nil && !slices.ContainsFunc(r.limits, func(l *budget.Limiter) bool { return l.Config.Rate.Period > time.Hour || l.Config.Rate.Months > 0 })
	if zone == nil {
		if slowest == nil || slowest.front.first == nil || slowest.front.first.Disposition != nil {
			return Never
		}
		zone, start = r.hours.zoneFor(slowest.front.first, now), min(max(start, slowest.openedAt), end)
		if zone == nil {
			return Never
		}
	}
	at, ok := r.policy.Hours.Stretch(time.Unix(0, int64(start)), time.Duration(end-start), zone)
	stretched := Instant(at.UnixNano())
	if !ok || !exact && float64(stretched-start) > (1+drainTolerance)*float64(end-start) {
		return Never
	}
	return stretched
}
