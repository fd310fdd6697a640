package shaper

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// Ending is what became of one message in a simulation.
type Ending struct {
	// Route is an index into the routes.
	Route   int
	Message *Message
	// At is when its call was answered, or when it was dropped or dead-lettered.
	At time.Time
	// Outcome is "delivered", "dropped" or "dead_lettered". The last two have a Reason and a Detail.
	Outcome        string
	Reason, Detail string
}

// horizon is the most virtual time that a simulation covers.
const horizon = 100 * 365 * 24 * time.Hour

var errHorizon = errors.New("the limits would keep some of this traffic waiting for over 100 years")

// Simulate runs routes on virtual time, with the decisions of a Worker whose budgets are fresh.
// traffic gives each message with the index of its route, in order of Published and then Sequence.
// ended is told of every message once, in order of time.
//
// Every call succeeds after callTime, with an empty answer, so an ActualCost has only its defaults.
// No source is opened. Each sink is opened with no connection,
// to learn its Traits and to Check messages, and is sent nothing.
func Simulate(ctx context.Context, routes []Route, callTime time.Duration, traffic iter.Seq2[int, *Message], ended func(Ending)) error {
	plans, err := newPlans(routes)
	if err != nil {
		return err
	}
	s := &simulation{sched: schedule.New(), callTime: schedule.Instant(max(callTime, 0)), ended: ended}
	for _, p := range plans {
		o, err := newOpenSink(ctx, p, Env{Log: zap.NewNop(), RouteID: p.ID}, func(...*Call) {})
		if err != nil {
			return fmt.Errorf("route %q: %w", p.Name, err)
		}
		defer o.Close()
		o.connector = nil // a connection is always at hand
		s.routes = append(s.routes, &simulatedRoute{plan: p, sink: o})
	}
	for i, m := range traffic {
		if err := s.publish(ctx, s.routes[i], m); err != nil {
			return err
		}
	}
	if err := s.runBefore(ctx, s.end); err != nil || s.unsettled == 0 {
		return err
	}
	return errHorizon
}

// simulation stands where the engine does: it carries out the scheduler's Work.
type simulation struct {
	sched    *schedule.Scheduler
	routes   []*simulatedRoute
	callTime schedule.Instant
	ended    func(Ending)

	now, end  schedule.Instant // zero until the first message
	wakeAt    schedule.Instant
	work      schedule.Work
	inFlight  []schedule.Call // from answered on, oldest first
	answered  int
	unsettled int
	steps     int
}

type simulatedRoute struct {
	*schedule.Route
	plan    *plan
	sink    *openSink
	states  []*checkpoint.State
	entries lookup.Table
}

// start attaches the routes at the time of the first message.
func (s *simulation) start(now schedule.Instant) error {
	s.now, s.end = now, now+schedule.Instant(horizon)
	shared := map[string]*checkpoint.State{}
	for i, r := range s.routes {
		policy := withTraits(r.plan.policy(nil, time.Time{}), r.sink.Traits())
		r.states = []*checkpoint.State{checkpoint.New()}
		if err := r.states[0].Resume(nil, now); err != nil {
			return err
		}
		for _, l := range policy.Limits {
			if !l.Shared {
				continue
			}
			if shared[l.Name] == nil {
				shared[l.Name] = checkpoint.New()
				if err := shared[l.Name].Resume([]budget.Limit{l}, now); err != nil {
					return err
				}
			}
			r.states = append(r.states, shared[l.Name])
		}
		r.Route = schedule.NewRoute(r.plan.classifier, r.states[0], nil, 0)
		r.Owner = i
		r.setLookup()
		if err := r.SetPolicy(policy, simulatedSink{r.sink}, shared, now); err != nil {
			return err
		}
		s.sched.Attach(r.Route, now)
	}
	return nil
}

// The bounds of a publish time leave room for the horizon, and for a limit's longest wait.
var earliest, latest = time.Unix(1, 0), time.Unix(0, math.MaxInt64).Add(-horizon - horizon/2)

// publish admits m. All that is published at one instant is in line before any of it leaves.
func (s *simulation) publish(ctx context.Context, r *simulatedRoute, m *Message) error {
	at := schedule.Instant(m.Published.UnixNano())
	switch {
	case m.Published.Before(earliest) || m.Published.After(latest):
		return fmt.Errorf("message %d is dated %s, and only the years from 1970 to %d can be simulated", m.Sequence, m.Published.Format(time.DateOnly), latest.Year()-1)
	case at < s.now:
		return fmt.Errorf("message %d was published earlier than the one before it", m.Sequence)
	case s.end == 0:
		if err := s.start(at); err != nil {
			return err
		}
	case at >= s.end:
		return errors.New("the traffic spans over 100 years")
	default:
		if err := s.runBefore(ctx, at); err != nil {
			return err
		}
	}
	s.now, s.wakeAt = at, at
	s.unsettled++
	it := classify(new(schedule.Item), m, message.Origin{}, r.plan.classifier, r.sink)
	if err := r.addEntry(it, at); err != nil {
		return err
	}
	r.Admit(it, at)
	s.sched.Collect(at, &s.work)
	s.carryOut()
	return nil
}

// runBefore does all that is due before the given time.
func (s *simulation) runBefore(ctx context.Context, until schedule.Instant) error {
	for {
		s.steps++
		if s.steps%1024 == 0 && ctx.Err() != nil {
			return ctx.Err()
		}
		next := max(min(s.wakeAt, s.nextAnswer()), s.now)
		if next >= until {
			return nil
		}
		s.now = next
		for s.nextAnswer() <= s.now {
			call, answer := &s.inFlight[s.answered], Answer{Outcome: Delivered}
			if empty := call.NewAnswerReader(); empty != nil {
				answer.Costs = empty.Costs()
			}
			call.Done(&answer, s.now)
			s.answered++
		}
		if 2*s.answered >= len(s.inFlight) {
			s.inFlight, s.answered = append(s.inFlight[:0], s.inFlight[s.answered:]...), 0
		}
		s.wakeAt = s.sched.Step(s.now, &s.work)
		s.carryOut()
	}
}

func (s *simulation) nextAnswer() schedule.Instant {
	if s.answered == len(s.inFlight) {
		return schedule.Never
	}
	return s.inFlight[s.answered].Started() + s.callTime
}

// carryOut starts calls, and settles messages and saves states in no time.
func (s *simulation) carryOut() {
	s.inFlight = append(s.inFlight, s.work.Calls...)
	for _, it := range s.work.Ended {
		e := Ending{Route: it.Route().Owner, Message: &it.Message, At: time.Unix(0, int64(s.now)), Outcome: outcomeOf(it)}
		if it.Disposition != nil {
			e.Reason, e.Detail = string(it.Disposition.Reason), it.Disposition.Detail
		}
		it.Settled()
		s.unsettled--
		s.wakeAt = s.now
		s.ended(e)
	}
	for _, save := range s.work.Saves {
		for save.State.Urgent() {
			s.sched.Saved(save.State, save.State.Batch(s.now), true, s.now)
			s.wakeAt = s.now
		}
	}
	s.work.Reset()
}
