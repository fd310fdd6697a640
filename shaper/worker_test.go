package shaper

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

func takes(d time.Duration) func(context.Context, *Message) error {
	return func(ctx context.Context, _ *Message) error {
		timer.Sleep(ctx, d)
		return ctx.Err()
	}
}

func TestAStopFinishesCallsInFlightAndHandsTheRestBack(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("a", 50)
		route := r.route(leaky("1/s", ""))
		route.Sink = r.sink(takes(10 * time.Second))
		r.start(0, route)
		time.Sleep(4500 * ms)
		r.stop()
		want(t, "messages without an ack", r.holdings().unacked, 45)
		r.start(0, route)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 50)
	})
}

func TestACallThatOutlastsTheShutdownTimeoutUsesNoAttempt(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("a", 1)
		route := r.route()
		route.Sink = r.sink(takes(time.Minute))
		r.start(0, route)
		time.Sleep(time.Second)
		r.stop()
		wantBetween(t, "time to stop", time.Since(r.began), 26*time.Second, 27*time.Second)
		r.start(0, route)
		time.Sleep(time.Second)
		again := r.seen("")[1]
		want(t, "attempts used", again.attempts, 0)
		want(t, "ID", again.id, r.seen("")[0].id)
	})
}

func TestAStopParksCoreMessagesAtOnce(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.memory = 1 << 20
		route := r.route(leaky("1/s", ""))
		r.start(0, route)
		r.in.publish("a", 100)
		time.Sleep(4500 * ms)
		r.stop()
		wantBetween(t, "time to stop", time.Since(r.began), 4500*ms, 4600*ms)
		r.start(0, route)
		time.Sleep(2 * time.Minute)
		want(t, "calls", len(r.seen("")), 100)
		want(t, "in order", inOrder(r.seen("")), true)
		want(t, "dead letters", len(r.letters), 0)
	})
}

func TestAStopParksCoreMessagesBeforeAHangingCallEnds(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.memory = 1 << 20
		route := r.route(leaky("1/m", ""))
		route.Sink = r.sink(takes(time.Hour))
		r.start(0, route)
		r.in.publish("a", 17)
		time.Sleep(time.Second)
		go r.stop()
		time.Sleep(time.Second)
		want(t, "records, while the call hangs", r.holdings().records, 1)
		r.stop()
		want(t, "records, once it has been aborted", r.holdings().records, 2)
	})
}

func TestCoreMessagesThatCannotBeParkedAreDeadLetteredOrCounted(t *testing.T) {
	for _, noLetters := range []bool{false, true} {
		inRig(t, func(t *testing.T, r *rig) {
			r.in.memory, r.full, r.stopFails = 1<<20, true, noLetters
			r.noLetters.Store(noLetters)
			r.start(0, r.route(leaky("1/s", "")))
			r.in.publish("a", 100)
			time.Sleep(4500 * ms)
			r.stop()
			if totals := r.status().Totals; noLetters {
				want(t, "dropped", totals.Dropped, 95)
			} else {
				want(t, "counted", totals.DeadLetteredBy[string(message.ReasonShutdown)], 95)
				want(t, "dead letters", len(r.letters), 95)
			}
		})
	}
}

func TestCoreMessagesFollowTheirRouteToAnotherWorker(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.memory = 1 << 20
		route := r.route(leaky("1/s", ""))
		r.start(0, route)
		r.in.publish("a", 100)
		time.Sleep(4500 * ms)
		r.setRole(lease.Lease{Role: lease.HandOver, Successor: true})
		r.stop()
		wantBetween(t, "time to hand over", time.Since(r.began), 4500*ms, 5*time.Second)
		r.start(0, route)
		time.Sleep(2 * time.Minute)
		want(t, "calls", len(r.seen("")), 100)
		want(t, "in order", inOrder(r.seen("")), true)
		want(t, "the busiest second", peak(r.seen(""), time.Second), 1)
	})
}

func TestAReloadKeepsCoreMessagesAndLeavesOtherRoutesAlone(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.memory = 1 << 20
		route, other := r.route(leaky("1/s", "")), r.route(leaky("10/s", ""))
		other.Name, other.Source = "other", r.stream("other")
		r.start(0, route, other)
		r.in.publish("a", 20)
		r.stream("other").publish("other", 100)
		time.Sleep(4550 * ms)
		route.Key = "{subject}"
		r.reload(route, other)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("a")), 20)
		want(t, "the busiest second", peak(r.seen("a"), time.Second), 1)
		calls := r.seen("other")
		want(t, "the other route's 99 gaps", calls[99].at-calls[0].at, 9900*ms)
	})
}

func TestALimitIsAddedWithoutWaitingForCallsInFlight(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route(leaky("10/s", "{subject}"))
		route.Sink = r.sink(takes(20 * time.Second))
		r.in.publish("slow", 1)
		r.start(0, route)
		time.Sleep(time.Second)
		route.Limits = append([]Limit{leaky("1/s", ""), leaky("5/s", "{subject}")}, route.Limits...)
		r.reload(route)
		time.Sleep(time.Second)
		r.in.publish("other", 10)
		time.Sleep(4500 * ms)
		want(t, "calls", len(r.seen("other")), 5)
	})
}

func TestRoutesShareALimitByPriorityThroughARestart(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		shared := limitOf(algorithms.SlidingWindow, "30/m", "")
		shared.Name, shared.Shared = "vendor", true
		bulk, urgent := r.route(shared), r.route(shared)
		urgent.Name, urgent.Source, urgent.Priority = "urgent", r.stream("urgent"), "1"
		r.in.publish("bulk", 60)
		r.start(0, bulk, urgent)
		time.Sleep(time.Second)
		r.stop()
		r.stream("urgent").publish("urgent", 20)
		r.start(0, bulk, urgent)
		time.Sleep(90 * time.Second)
		want(t, "urgent calls", len(r.seen("urgent")), 20)
		want(t, "bulk calls", len(r.seen("bulk")), 40)
	})
}

func TestAnOrderedRateLapses(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("a", 1000)
		route := r.route(leaky("1/s", ""))
		r.start(0, route)
		time.Sleep(500 * ms)
		r.worker.setOrders(map[string]control.Orders{control.RouteOwner("api"): {Rates: []control.Rate{
			{Limit: control.LimitIDs{}.Append("", "", route.Limits[0].Config)[0], Rate: leaky("10/s", "").Rate, Until: time.Now().Add(9500 * ms)},
		}}})
		want(t, "overridden", r.status().Limits[0].Overridden, true)
		time.Sleep(20 * time.Second)
		wantBetween(t, "calls", len(r.seen("")), 105, 108)
	})
}

func TestAnOrderDoesNotEndABackoff(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route()
		route.Retry.Backoff = time.Hour
		route.Sink = r.sink(func(context.Context, *Message) error { return errors.New("down") })
		r.in.publish("a", 1)
		r.start(0, route)
		time.Sleep(time.Second)
		r.worker.setOrders(map[string]control.Orders{control.RouteOwner("other"): {Paused: true}})
		time.Sleep(time.Second)
		want(t, "calls", len(r.seen("")), 1)
	})
}

func TestOneKeysPauseDoesNotHoldARouteThatNoLongerHasKeys(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route()
		route.Key, route.Sink = "{subject}", r.sink(func(context.Context, *Message) error { return Throttle(time.Hour) })
		r.in.publish("a", 1)
		r.start(0, route)
		time.Sleep(time.Second)
		r.reload(r.route())
		time.Sleep(time.Second)
		r.in.publish("b", 1)
		time.Sleep(time.Second)
		want(t, "calls", len(r.seen("b")), 1)
	})
}

func TestEveryOutcomeIsPublishedAsAResult(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		limit := limitOf(algorithms.SlidingWindow, "3/m", "")
		limit.Overflow = Drop
		route := r.route(limit)
		route.Results, route.Retry.Attempts = "results.{subject}", 1
		route.Sink = r.sink(func(_ context.Context, m *Message) error {
			if m.Subject == "panics" {
				panic("oops")
			}
			return map[string]error{"bad": Reject(errors.New("no"))}[m.Subject]
		})
		for _, subject := range []string{"good", "bad", "panics", "late"} {
			r.in.publish(subject, 1)
		}
		r.start(0, route)
		time.Sleep(time.Second)
		r.stop()
		var got []string
		for _, m := range r.results {
			got = append(got, m.Subject+" "+m.Header.Get("Shaper-Outcome")+" "+m.Header.Get("Shaper-Reason"))
		}
		slices.Sort(got)
		want(t, "results", strings.Join(got, ", "), "results.bad dead_lettered rejected, results.good delivered , "+
			"results.late dropped overflow, results.panics dead_lettered retries_exhausted")
	})
}

// withConnector is a sink that has to connect in the way that its connector says.
type withConnector struct {
	Sink
	connector Connector
}

func (s withConnector) Open(ctx context.Context, env Env, done func(...*Call)) (Sender, error) {
	sender, err := s.Sink.Open(ctx, env, done)
	return struct {
		Sender
		Connector
	}{sender, s.connector}, err
}

// slowToConnect is a Connector whose first connection takes a while, after two that fail.
type slowToConnect struct {
	tries atomic.Int32
	up    atomic.Bool
}

func (s *slowToConnect) Reserve(*Message) bool { return s.up.Load() }

func (s *slowToConnect) Connect(context.Context, *Message) *Answer {
	if time.Sleep(time.Second); s.tries.Add(1) <= 2 {
		return &Answer{Outcome: Outage, WholeRoute: true}
	}
	s.up.Store(true)
	return nil
}

func TestACallIsChargedOnlyOnceItHasAConnection(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("a", 20)
		route := r.route(leaky("10/s", ""), limitOf(algorithms.SlidingWindow, "20/h", ""))
		route.Sink = withConnector{route.Sink, &slowToConnect{}}
		r.start(0, route)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 20)
		want(t, "the busiest 99 ms", peak(r.seen(""), 99*ms), 1)
	})
}

// connectsForEachCall is a Connector whose connections take a while to make, and carry one call each.
type connectsForEachCall struct {
	takes time.Duration
	ready atomic.Bool
}

func (s *connectsForEachCall) Reserve(*Message) bool { return s.ready.Swap(false) }

func (s *connectsForEachCall) Connect(context.Context, *Message) *Answer {
	time.Sleep(s.takes)
	s.ready.Store(true)
	return nil
}

// startBulkAndUrgent starts two routes that share 5/s. Only the urgent one has to connect, and only the other has a backlog.
func (r *rig) startBulkAndUrgent(connecting time.Duration) {
	shared := leaky("5/s", "")
	shared.Name, shared.Shared = "vendor", true
	bulk, urgent := r.route(shared), r.route(shared)
	urgent.Name, urgent.Source, urgent.Priority = "urgent", r.stream("urgent"), "1"
	urgent.Sink = withConnector{urgent.Sink, &connectsForEachCall{takes: connecting}}
	r.in.publish("bulk", 2000)
	r.start(0, bulk, urgent)
	time.Sleep(1100 * ms)
}

func TestAHigherPriorityKeepsItsTurnWhileItConnects(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.startBulkAndUrgent(20 * ms)
		before := len(r.seen("bulk"))
		r.stream("urgent").publish("urgent", 10)
		time.Sleep(10 * 220 * ms)
		want(t, "urgent calls", len(r.seen("urgent")), 10)
		want(t, "bulk calls meanwhile", len(r.seen("bulk"))-before, 0)
	})
}

func TestKeptTurnsLeaveLittleOfALimitUnused(t *testing.T) {
	for _, connecting := range []time.Duration{50 * ms, 150 * ms, 10 * time.Second} {
		inRig(t, func(t *testing.T, r *rig) {
			r.startBulkAndUrgent(connecting)
			before := len(r.seen(""))
			r.stream("urgent").publish("urgent", 2000)
			time.Sleep(2 * time.Minute)
			wantBetween(t, "calls", len(r.seen(""))-before, 600*97/100, 601)
		})
	}
}

func TestATurnIsKeptOnlyUntilTheConnectionIsMade(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		shared := leaky("100/s", "")
		shared.Name, shared.Shared = "vendor", true
		// Its own slow limit is what lets the urgent route keep a turn for long.
		bulk, urgent := r.route(shared), r.route(leaky("1/s", ""), shared)
		urgent.Name, urgent.Source, urgent.Priority, urgent.Key = "urgent", r.stream("urgent"), "1", "{subject}"
		urgent.Sink = withConnector{urgent.Sink, &connectsForEachCall{takes: 10 * ms}}
		r.in.publish("bulk", 4000)
		r.stream("urgent").publish("urgent", 100)
		r.start(0, bulk, urgent)
		time.Sleep(30 * time.Second)
		wantBetween(t, "calls", len(r.seen("")), 3000*98/100, 3001)
	})
}

// allAtOnce is a sink that answers each thousand calls together, the first thousand as unsent.
type allAtOnce struct {
	done      func(...*Call)
	calls     []*Call
	sequences []uint64
}

func (s *allAtOnce) Open(_ context.Context, _ Env, done func(...*Call)) (Sender, error) {
	s.done = done
	return s, nil
}

func (*allAtOnce) Traits() Traits       { return Traits{Concurrency: 1000} }
func (*allAtOnce) Check(*Message) error { return nil }
func (*allAtOnce) Close() error         { return nil }

func (s *allAtOnce) Send(calls []*Call) {
	for _, c := range calls {
		c.Answer.Outcome = Delivered
		if len(s.sequences) < 1000 {
			c.Answer.Outcome = Unsent
		}
		s.calls, s.sequences = append(s.calls, c), append(s.sequences, c.Messages[0].Sequence)
	}
	if len(s.calls) == 1000 {
		slices.Reverse(s.calls)
		s.done(s.calls...)
		s.calls = nil
	}
}

func TestAnswersThatComeTogetherAreAllHeardBeforeTheNextCall(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		sink := &allAtOnce{}
		r.in.memory = 1 << 20
		r.start(0, Route{Name: "api", Source: r.in, Sink: sink})
		time.Sleep(time.Second)
		r.in.publish("a", 3000)
		time.Sleep(time.Second)
		want(t, "delivered", r.status().Totals.Delivered, 3000)
		r.stop()
		want(t, "calls", len(sink.sequences), 4000)
		want(t, "those after the unsent are in order", slices.IsSorted(sink.sequences[1000:]), true)
	})
}

func TestStatusNamesWhatHoldsARouteBack(t *testing.T) {
	for words, answer := range map[string]func(context.Context, *Message) error{
		"the limit of 100/s (leaky_bucket)":        nil,
		"all 64 calls are in flight, at 58 s each": takes(58 * time.Second),
		"the API asked for 40 s more":              func(context.Context, *Message) error { return Throttle(100 * time.Second) },
		"the sink is failing (down)":               func(context.Context, *Message) error { return errors.New("down") },
	} {
		inRig(t, func(t *testing.T, r *rig) {
			r.in.memory = 1 << 30
			route := r.route(leaky("100/s", ""))
			route.Sink = r.sink(answer)
			r.start(0, route)
			r.in.publish("a", 10_000)
			time.Sleep(time.Minute)
			if s := r.status(); !strings.Contains(s.HeldBy, words) || s.OldestWaitSeconds != 60 {
				t.Errorf("want %q and a wait of 60 s, got %q and %v", words, s.HeldBy, s.OldestWaitSeconds)
			}
		})
	}
}

func TestTimeToDrainFollowsTheLimitThatHolds(t *testing.T) {
	for seconds, quota := range map[float64]string{18: "1000/h", 3598.7: "8/h"} {
		inRig(t, func(t *testing.T, r *rig) {
			r.start(0, r.route(leaky("5/s", ""), limitOf(algorithms.SlidingWindow, quota, "")))
			time.Sleep(time.Minute)
			r.in.publish("a", map[float64]int{18: 100, 3598.7: 12}[seconds])
			time.Sleep(1900 * ms)
			wantBetween(t, "seconds to drain under "+quota, *r.status().DrainSeconds, seconds-0.5, seconds+0.5)
		})
	}
}

func TestBadRoutesAreRefused(t *testing.T) {
	shared := func(rate string) Limit {
		l := leaky(rate, "")
		l.Name, l.Shared = "vendor", true
		return l
	}
	for words, change := range map[string]func(a, b *Route){
		"letters, digits":      func(a, _ *Route) { a.Name = "a.b" },
		"its name or ID":       func(_, b *Route) { b.ID = "a" },
		"a source and a sink":  func(a, _ *Route) { a.Sink = nil },
		"subjet":               func(a, _ *Route) { a.Key = "{subjet}" },
		"only if it has a cap": func(a, _ *Route) { a.Limits[0].Overflow = Drop },
		"limit 1":              func(a, _ *Route) { a.Limits[0].Rate.Count = 0 },
		"is not a number":      func(a, _ *Route) { a.Limits[0].Cost = "many" },
		"differs":              func(a, b *Route) { a.Limits, b.Limits = []Limit{shared("1/s")}, []Limit{shared("2/s")} },
	} {
		sink := SinkFunc(func(context.Context, *Message) error { return nil })
		a := Route{Name: "a", Source: &stream{}, Sink: sink, Limits: []Limit{leaky("1/s", "")}}
		b := Route{Name: "b", Source: &stream{}, Sink: sink}
		change(&a, &b)
		if _, err := NewWorker(nil, Config{Routes: []Route{a, b}}); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("want an error with %q, got %v", words, err)
		}
	}
}
