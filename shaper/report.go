package shaper

import (
	"cmp"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/stats"
)

// gauge measures a route's rates over the last few seconds.
type gauge struct {
	samples [4]sample // newest first

	// logged is the last state that the log was told of, and loggedAt when the route was last in it.
	logged   stats.State
	loggedAt schedule.Instant
}

type sample struct {
	at      schedule.Instant
	in, out uint64
}

func (m *gauge) sample(now schedule.Instant, in, out uint64) {
	copy(m.samples[1:], m.samples[:])
	m.samples[0] = sample{now, in, out}
}

func (m *gauge) rates() (in, out float64) {
	newest := m.samples[0]
	for _, s := range m.samples[1:] {
		if seconds := time.Duration(newest.at - s.at).Seconds(); s.at != 0 {
			in, out = max(float64(newest.in)-float64(s.in), 0)/seconds, float64(newest.out-s.out)/seconds
		}
	}
	return in, out
}

var states = map[schedule.Cause]stats.State{
	schedule.Idle: stats.StateIdle, schedule.Flowing: stats.StateFlowing, schedule.KeysHeld: stats.StateKeysHeld, schedule.Pacing: stats.StatePacing,
	schedule.Saturated: stats.StateSaturated, schedule.Retrying: stats.StateRetrying, schedule.Throttling: stats.StateThrottled,
	schedule.Down: stats.StateOutage, schedule.Paused: stats.StatePaused, schedule.Blocked: stats.StateBlocked,
}

// state puts what NATS is doing to the route ahead of what the scheduler knows.
func (r *runner) state(report schedule.Report, source SourceState) (stats.State, string) {
	for _, a := range r.accounts {
		if a.problem != nil {
			return stats.StateBlocked, "budgets cannot be stored: " + explainFull(a.problem, "make room in JetStream")
		}
	}
	switch {
	case !r.engine.allowed():
		return stats.StateBlocked, "the worker cannot reach NATS, so it may no longer hold the route"
	case source.Problem != "":
		return stats.StateBlocked, source.Problem
	case r.lot.loadProblem != nil:
		return stats.StateBlocked, "parked messages cannot be read back: " + r.lot.loadProblem.Error()
	case report.Cause == schedule.Blocked && r.letterProblem != nil:
		return stats.StateBlocked, report.HeldBy + ": " + explainFull(r.letterProblem, "replay or purge dead letters, or raise max_bytes")
	case r.stopping:
		return stats.StateStarting, "it is being handed over, once " + strconv.Itoa(report.InFlight) + " calls have ended"
	case r.lot.problem != nil && source.Full:
		return states[report.Cause], report.HeldBy + "; and other keys wait behind it, since nothing can be parked: " + r.lot.problem.Error()
	}
	return states[report.Cause], report.HeldBy
}

// logState logs each trouble once, and its end once that has lasted.
func (r *runner) logState(source SourceState, now schedule.Instant) {
	m := &r.gauge
	state, why := r.state(r.route.Report(now), source)
	switch state {
	case stats.StateThrottled, stats.StateOutage, stats.StatePaused, stats.StateBlocked:
		if state != m.logged {
			r.log.Warn("the route is held back", zap.String("state", string(state)), zap.String("by", why))
		}
		m.logged, m.loggedAt = state, now
	default:
		if m.logged != "" && (m.logged != stats.StateThrottled || time.Duration(now-m.loggedAt) > time.Minute) {
			r.log.Info("the route is no longer held back", zap.String("was", string(m.logged)))
			m.logged = ""
		}
	}
}

// report fills in what is known of a route that runs here.
func (r *runner) report(s *stats.Route, now schedule.Instant) {
	report, source := r.route.Report(now), r.reader.State()
	r.countLost(source)
	s.State, s.HeldBy = r.state(report, source)
	s.RateIn, s.RateOut = r.gauge.rates()
	s.Backlog, s.Parked = report.Backlog+source.Pending, report.Parked
	s.InFlight, s.Lines, s.OldestWaitSeconds = report.InFlight, report.Lines, report.Oldest.Seconds()
	in := report.LinesIn
	s.LinesIn = stats.LineStates{
		Sound: in[schedule.LineSound], Paused: in[schedule.LinePaused], Throttled: in[schedule.LineThrottled],
		Outage: in[schedule.LineDown], Blocked: in[schedule.LineBlocked],
	}
	for _, l := range report.Busiest {
		s.BusiestKeys = append(s.BusiestKeys, stats.Key(l))
	}
	for i, l := range r.policy.Limits {
		s.Limits = append(s.Limits, stats.Limit{
			Name: cmp.Or(l.Name, strconv.Itoa(i+1)), Algorithm: string(l.Config.Kind), Rate: l.Config.Rate.String(),
			PerSecond: l.Config.Rate.PerSecond(), Key: l.Key, Shared: l.Shared,
			Overridden: l.Config.Rate != r.plan.Limits[i].Rate, Budgets: report.Budgets[i],
		})
	}
	switch rate := r.drainRate(s); {
	case s.Backlog == 0:
		s.DrainSeconds = new(0.0)
	case s.State == stats.StatePaused || s.State == stats.StateOutage || s.State == stats.StateBlocked:
	case rate > 0:
		s.DrainSeconds = new(max(float64(s.Backlog)/rate, report.Drain.Seconds()))
	case report.Drain > 0:
		s.DrainSeconds = new(report.Drain.Seconds())
	}
}

// drainRate estimates how fast the backlog will leave. It is zero if there is no telling.
func (r *runner) drainRate(s *stats.Route) float64 {
	var allowed float64
	for _, l := range r.policy.Limits {
		c := l.Config
		// A limit that lets the whole backlog out at once says nothing.
		if l.Key == "" && l.Cost == "" && (c.Kind == algorithms.LeakyBucket || s.Backlog > cmp.Or(c.Burst, c.Rate.Count)) {
			perSecond := c.Rate.PerSecond() * float64(max(r.policy.BatchSize, 1))
			allowed = min(cmp.Or(allowed, perSecond), perSecond)
		}
	}
	// The rate that was measured may reach back to before the backlog.
	if allowed > 0 && (s.State == stats.StatePacing || s.RateOut == 0 || s.RateOut > allowed) {
		return allowed
	}
	return s.RateOut
}
