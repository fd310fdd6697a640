package shaper

import (
	"cmp"
	"math"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/trend"
	"github.com/shaper/shaper/stats"
)

// monitor works out what a route is doing, for the status and the log. The engine's mutex guards it.
type monitor struct {
	runner *runner
	trend  *trend.Recorder
	// sent counts the messages that have been put in calls.
	sent    uint64
	samples [4]sample // taken once a second, newest first

	// loggedState is the last trouble that was logged, and loggedAt when the route was last in it.
	loggedState stats.State
	loggedAt    schedule.Instant
	warnedAt    map[string]time.Time // by kind of warning
}

type sample struct {
	at      schedule.Instant
	in, out uint64
	// backlog counts the messages that waited, those in flight aside.
	backlog int64
}

// sampleLocked is called once a second.
func (m *monitor) sampleLocked(source SourceState, now schedule.Instant) {
	m.countLostLocked(source)
	if m.samples[0].at == 0 {
		m.trend.Restart()
	}
	copy(m.samples[1:], m.samples[:])
	m.samples[0] = sample{now, m.runner.totals.Received + uint64(source.Pending), m.sent, m.samples[1].backlog}
	report := m.routeReportLocked(source, now)
	m.samples[0].backlog = report.Backlog + source.Pending - int64(report.InFlight)
	m.trend.Observe(time.Unix(0, int64(now)), m.samples[0].in, m.sent, report.Backlog+source.Pending)
	m.logStateLocked(report, source, now)
	m.logOutagesLocked(report)
}

// routeReportLocked tells the scheduler what only the worker can measure, and returns its report.
func (m *monitor) routeReportLocked(source SourceState, now schedule.Instant) schedule.Report {
	flow := schedule.Flow{Unread: source.Pending}
	_, flow.Out = m.rates()
	flow.In = math.Inf(1)
	for i, older := range m.samples[1:] {
		newer := m.samples[i]
		// The slowest second's rate leaves out a burst, which is in the backlog already.
		flow.In = min(flow.In, max(float64(newer.in)-float64(older.in), 0)/max(time.Duration(newer.at-older.at).Seconds(), 0.1))
		if older.backlog <= 0 {
			flow.Out = 0 // The route was idle for some of the time, so it may be able to send faster.
		}
	}
	m.runner.route.SetFlow(flow)
	return m.runner.route.Report(now)
}

// logOutagesLocked warns of keys that are in an outage while their route is not.
func (m *monitor) logOutagesLocked(report schedule.Report) {
	down := report.LinesIn[schedule.LineDown]
	if down > 0 && report.Cause != schedule.Down {
		m.warnRarelyLocked("keys", "some keys are in an outage, and their messages wait; status names them", zap.Int("keys", down))
	}
}

// countLostLocked adds to the totals the messages that the source has lost since the last count.
func (m *monitor) countLostLocked(source SourceState) {
	r := m.runner
	lost := source.Lost - r.core.lostCounted
	r.core.lostCounted = source.Lost
	switch {
	case lost <= 0:
	case r.volatile:
		r.totals.Dropped += uint64(lost)
		m.warnRarelyLocked("max_bytes", "dropping messages, since the source's max_bytes is reached")
	default:
		r.totals.Lost += uint64(lost)
		m.warnRarelyLocked("retention", "the stream's own retention is removing messages that wait", zap.Int64("messages", lost))
	}
}

// warnRarelyLocked logs a warning unless its kind was due in the last five minutes, so a lasting fault
// is logged once.
func (m *monitor) warnRarelyLocked(kind, message string, fields ...zap.Field) {
	now := time.Now()
	if now.Sub(m.warnedAt[kind]) > 5*time.Minute {
		m.runner.log.Warn(message, fields...)
	}
	if m.warnedAt == nil {
		m.warnedAt = map[string]time.Time{}
	}
	m.warnedAt[kind] = now
}

// rates returns the messages a second that were published and sent over the last few seconds.
func (m *monitor) rates() (in, out float64) {
	newest := m.samples[0]
	for _, s := range m.samples[1:] {
		if seconds := time.Duration(newest.at - s.at).Seconds(); s.at != 0 {
			in, out = max(float64(newest.in)-float64(s.in), 0)/seconds, float64(newest.out-s.out)/seconds
		}
	}
	return in, out
}

var states = map[schedule.Cause]stats.State{
	schedule.Idle: stats.StateIdle, schedule.Flowing: stats.StateFlowing, schedule.Scheduled: stats.StateScheduled,
	schedule.KeysHeld: stats.StateKeysHeld, schedule.Pacing: stats.StatePacing,
	schedule.Saturated: stats.StateSaturated, schedule.Retrying: stats.StateRetrying, schedule.Throttling: stats.StateThrottled,
	schedule.Down: stats.StateOutage, schedule.Paused: stats.StatePaused, schedule.Blocked: stats.StateBlocked,
}

// stateLocked returns the route's state and what holds it back. Trouble with NATS comes before the
// scheduler's own reasons.
func (m *monitor) stateLocked(report schedule.Report, source SourceState) (stats.State, string) {
	r := m.runner
	for _, w := range r.writers {
		if w.problem != nil {
			return stats.StateBlocked, "budgets cannot be stored: " + explainFull(w.problem, "make room in JetStream")
		}
	}
	switch {
	case !r.engine.allowed():
		return stats.StateBlocked, "the worker cannot reach NATS, so it may no longer hold the route"
	case source.Problem != "":
		return stats.StateBlocked, source.Problem
	case r.lookups.table.Problem != nil:
		return stats.StateBlocked, r.lookups.table.Problem.Error()
	case r.parker.readProblem != nil:
		return stats.StateBlocked, "parked messages cannot be read back: " + r.parker.readProblem.Error()
	case report.Cause == schedule.Blocked && r.settler.letterProblem != nil:
		return stats.StateBlocked, report.HeldBy + ": " + explainFull(r.settler.letterProblem, "replay or purge dead letters, or raise max_bytes")
	case r.stopping:
		return stats.StateStarting, "it is stopping here, with " + strconv.Itoa(report.InFlight) + " calls in flight"
	case r.parker.writeProblem != nil && source.Full:
		return states[report.Cause], report.HeldBy + "; and other keys wait behind it, since nothing can be parked: " + r.parker.writeProblem.Error()
	}
	return states[report.Cause], report.HeldBy
}

// logStateLocked logs each trouble once, and its end once that has lasted.
func (m *monitor) logStateLocked(report schedule.Report, source SourceState, now schedule.Instant) {
	r := m.runner
	state, why := m.stateLocked(report, source)
	switch state {
	case stats.StateThrottled, stats.StateOutage, stats.StatePaused, stats.StateBlocked:
		if state != m.loggedState {
			r.log.Warn("the route is held back", zap.String("state", string(state)), zap.String("by", why))
		}
		m.loggedState, m.loggedAt = state, now
	default:
		if m.loggedState != "" && (m.loggedState != stats.StateThrottled || time.Duration(now-m.loggedAt) > time.Minute) {
			r.log.Info("the route is no longer held back", zap.String("was", string(m.loggedState)))
			m.loggedState = ""
		}
	}
}

// reportLocked fills in what is known of a route that runs here.
func (m *monitor) reportLocked(s *stats.Route, now schedule.Instant) {
	r := m.runner
	source := r.reader.State()
	report := m.routeReportLocked(source, now)
	m.countLostLocked(source)
	s.State, s.HeldBy = m.stateLocked(report, source)
	s.RateIn, s.RateOut = m.rates()
	s.Backlog, s.Parked, s.Unread = report.Backlog+source.Pending, report.Parked, source.Pending
	s.InFlight, s.Lines, s.OldestWaitSeconds = report.InFlight, report.Lines, report.Oldest.Seconds()
	in := report.LinesIn
	s.LinesIn = stats.LineStates{
		Sound: in[schedule.LineSound], Paused: in[schedule.LinePaused], Throttled: in[schedule.LineThrottled],
		Outage: in[schedule.LineDown], Blocked: in[schedule.LineBlocked], NoEntry: in[schedule.LineNoEntry],
	}
	s.Keyed, s.TroubledKeys = r.plan.classifier.Keyed(), report.Troubled
	s.Scheduled, s.Held, s.OldestUnheldWaitSeconds = report.Scheduled, report.Held, report.OldestUnheld.Seconds()
	for _, l := range report.Listed {
		s.BusiestKeys = append(s.BusiestKeys, stats.Key(l))
	}
	for i, l := range r.policy.Limits {
		s.Limits = append(s.Limits, stats.Limit{
			Name: cmp.Or(l.Name, strconv.Itoa(i+1)), Algorithm: string(l.Config.Kind), Rate: l.Config.Rate.String(),
			PerSecond: l.Config.Rate.PerSecond(), Key: l.Key, Shared: l.Shared, Cost: l.Cost,
			Overridden: l.Config.Rate != r.plan.Limits[i].Rate, Budgets: report.Budgets[i],
		})
		describeLookedUp(&s.Limits[i], r.plan.Limits[i])
	}
	m.countHungLocked(s, report.Overdue, now)
	switch {
	case s.Backlog == 0 && s.Scheduled == 0:
		s.DrainSeconds = new(0.0)
	case s.Backlog > 0 && report.DrainKnown && s.State != stats.StateBlocked && s.HungCalls == 0:
		s.DrainSeconds = new(report.Drain.Seconds())
	}
}

// countHungLocked counts the calls that have been in flight for longer than overdue. A route with nothing
// else in flight is not flowing.
func (m *monitor) countHungLocked(s *stats.Route, overdue time.Duration, now schedule.Instant) {
	calls := m.runner.inFlight
	var longest time.Duration
	for _, c := range calls {
		age := time.Duration(now - c.call.Started())
		longest = max(longest, age)
		if age > overdue {
			s.HungCalls++
		}
	}
	s.LongestCallSeconds = longest.Seconds()
	if s.State == stats.StateFlowing && s.HungCalls > 0 && (s.HungCalls == len(calls) || !s.Keyed && 2*s.HungCalls > len(calls)) {
		s.State, s.HeldBy = stats.StateSaturated, "calls in flight have had no answer for up to "+receiver.Brief(longest)
	}
}

// explainFull adds what to do to an error from a store that is full.
func explainFull(err error, advice string) string {
	if store.IsFull(err) {
		return err.Error() + ": " + advice
	}
	return err.Error()
}
