package shaper

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/stats"
)

// A seed fixes the route and what is done to it. Goroutines and jitter still vary from run to run.
func TestWhateverHappensEachMessageSettlesOnceAndNothingIsLeft(t *testing.T) {
	for seed := range uint64(40) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			inRig(t, func(_ *testing.T, r *rig) { newChaos(r, seed).run() })
		})
	}
}

// routePerSecond is a limit that every route has, whatever else changes.
const routePerSecond = 200

// chaos is a route with a random mix of features, and the receiver that it sends to.
type chaos struct {
	*rig
	random   *rand.Rand
	route    Route
	subjects int
	body     []byte
	orders   control.Orders
	totals   stats.Totals // of the workers that have stopped

	lettersFull atomic.Bool

	sinkMu    sync.Mutex
	answers   *rand.Rand
	trouble   Answer
	odds      float64 // that a call gets trouble
	delivered []seen
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func newChaos(r *rig, seed uint64) *chaos {
	random := rand.New(rand.NewPCG(seed, 0))
	c := &chaos{rig: r, random: random, answers: rand.New(rand.NewPCG(seed, 1)), subjects: oneOf(random, 1, 4, 12, 60)}
	// Large bodies fill the room for parked messages.
	c.body = make([]byte, oneOf(random, 0, 100<<10, 900<<10))
	r.in.memory = oneOf[int64](random, 0, 0, 0, 64<<20)
	c.route = Route{Name: "api", Source: r.in, Ordered: random.IntN(3) == 0}
	switch random.IntN(4) {
	case 0:
		c.route.Collapse = Collapse{Key: "{subject}{header.Priority}", Wait: oneOf(random, 0, 300*ms)}
	case 1:
		c.route.NotBefore = oneOf(random, "3s", "{header.Priority}m")
	}
	c.reshape()
	c.retune()
	return c
}

// reshape makes a change for which the route starts again.
func (c *chaos) reshape() {
	c.route.Key = oneOf(c.random, "", "{subject}", "{subject}", "{subject.1}")
	c.route.Priority = oneOf(c.random, "", "{header.Priority}")
}

// retune makes changes that mostly take effect in place.
func (c *chaos) retune() {
	random, route := c.random, &c.route
	sink := chaosSink{c, Traits{
		Concurrency: oneOf(random, 1, 4, 64), BatchSize: oneOf(random, 0, 0, 8), BatchWait: 50 * ms, ThrottleRoute: random.IntN(4) == 0,
	}}
	own := leaky(oneOf(random, "10/s", "100/s"), oneOf(random, "", "{subject}", "{subject.1}"))
	if own.Cost = oneOf(random, "", "{header.Cost}"); sink.traits.BatchSize == 0 && route.NotBefore == "" && route.Collapse.Key == "" {
		own.Capacity = oneOf[int64](random, 0, 0, 50)
	}
	quota := limitOf(algorithms.FixedWindow, "1000/20s", oneOf(random, "", "{subject.1}"))
	quota.Name, quota.Shared = "quota", random.IntN(4) == 0
	route.Limits = []Limit{limitOf(algorithms.SlidingWindow, fmt.Sprint(routePerSecond, "/s"), "")}
	for _, l := range []Limit{own, quota} {
		if random.IntN(3) > 0 {
			route.Limits = append(route.Limits, l)
		}
	}
	route.Sink, route.Results = sink, oneOf(random, "", "results")
	route.MaxWait, route.DropExpired = oneOf(random, 0, 0, 5*time.Second), random.IntN(2) == 0
	route.Retry = Retry{Attempts: 3, Backoff: oneOf(random, 10*ms, 2*time.Second), MaxBackoff: 5 * time.Second}
}

func (c *chaos) run() {
	c.begin()
	for range 60 {
		c.disturb()
		time.Sleep(oneOf(c.random, 0, 400*time.Microsecond, 20*ms, 300*ms, 2*time.Second))
		c.status()
	}
	c.setTrouble(Answer{Outcome: Delivered}, 0)
	c.lettersFull.Store(false)
	c.leases.cutOff.Store(false)
	c.order(control.Orders{})
	// A rate that was learned from refusals can be very low, and climbs back slowly.
	for waited := 0; waited < 120 && (waited == 0 || c.status().Backlog+c.status().Scheduled > 0); waited++ {
		time.Sleep(30 * time.Second)
	}
	if s := c.status(); s.Backlog > 0 {
		c.t.Fatalf("%d messages never left: %s, %s; the route is %+v", s.Backlog, s.State, s.HeldBy, c.route)
	}
	time.Sleep(12 * time.Minute)
	// Only a call can end an outage.
	if s := c.status(); s.State != stats.StateOutage {
		want(c.t, "state", s.State, stats.StateIdle)
	}
	c.checkEmpty()
	c.end()
	c.checkSettledOnce()
}

func (c *chaos) disturb() {
	random := c.random
	switch random.IntN(16) {
	case 0, 1, 2:
		c.setTrouble(oneOf(random,
			Answer{Outcome: Failed}, Answer{Outcome: Failed}, Answer{Outcome: Unsent}, Answer{Outcome: Dropped},
			Answer{Outcome: Outage}, Answer{Outcome: Outage, WholeRoute: true},
			Answer{Outcome: Throttled}, Answer{Outcome: Throttled, Wait: 2 * time.Second},
			Answer{Outcome: Delivered, Quota: Quota{Remaining: 2, Reset: time.Second}},
		), oneOf(random, 0, 0.1, 0.4, 1))
	case 3:
		c.lettersFull.Store(random.IntN(2) == 0)
	case 4:
		c.order(control.Orders{Paused: random.IntN(3) == 0, PausedKeys: oneOf(random, nil, [][]byte{[]byte("t0"), []byte("t0.0")})})
	case 5:
		c.purge(oneOf(random, nil, new("t0"), new("t1.1")))
	case 6:
		c.retune()
		c.reload(c.route)
	case 7:
		c.reshape()
		c.reload(c.route)
	case 8:
		c.end()
		c.begin()
	case 9:
		c.leases.cutOff.Store(random.IntN(3) == 0)
		signal(c.leases.changed)
	default:
		c.publish(oneOf(random, 1, 10, 150))
	}
}

func (c *chaos) begin() {
	c.start(0, c.route)
	c.worker.engine.do(func(schedule.Instant) { c.worker.backend.stores.deadLetters = chaosLetters{c, c.life} })
	c.order(c.orders)
}

func (c *chaos) end() {
	c.stop()
	totals := c.worker.routes["api"].totals
	c.totals.Delivered += totals.Delivered
	c.totals.Dropped += totals.Dropped
	c.totals.DeadLettered += totals.DeadLettered
}

func (c *chaos) publish(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for range n {
		k := c.random.IntN(c.subjects)
		c.in.msgs = append(c.in.msgs, Message{
			Subject: fmt.Sprintf("t%d.%d", k%3, k), Sequence: uint64(len(c.in.msgs) + 1), Published: time.Now(), Body: c.body,
			Header: map[string][]string{"Priority": {oneOf(c.random, "0", "1", "2")}, "Cost": {oneOf(c.random, "0", "1", "1", "3")}},
		})
	}
	signal(c.in.news)
}

func (c *chaos) order(orders control.Orders) {
	c.orders = orders
	c.worker.setOrders(map[string]control.Orders{control.RouteOwner("api"): orders})
}

// purge goes straight to the route, since the rig has no store to remove a finished order from.
func (c *chaos) purge(key *string) {
	if r := c.worker.runnerOf("api"); r != nil {
		r.engine.do(func(now schedule.Instant) {
			if r.attached {
				r.route.Purges().Purge(key, time.Now(), now)
			}
		})
	}
}

func (c *chaos) setTrouble(a Answer, odds float64) {
	c.sinkMu.Lock()
	defer c.sinkMu.Unlock()
	c.trouble, c.odds = a, odds
}

// checkEmpty looks inside the scheduler, where a leak shows long before it does harm.
func (c *chaos) checkEmpty() {
	r := c.worker.runnerOf("api")
	r.engine.do(func(schedule.Instant) {
		route := reflect.ValueOf(r.route).Elem()
		paths := [][]string{
			{"receiver", "slots", "calls"}, {"receiver", "slots", "troubledCalls"}, {"backlog"}, {"deadLetterBlocked"},
			{"waits", "due", "entries"}, {"waits", "inMemory"}, {"waits", "nextLoad"}, {"collapser", "groups", "all"},
			{"notes", "batches"}, {"state", "Values", "live"},
			{"gate", "waiting", "entries"}, {"saving", "waiting", "entries"},
			{"parked", "records"}, {"parked", "count"}, {"parked", "lines"}, {"parked", "weight"}, {"parked", "loadingWeight"},
			{"s", "ready", "entries"}, {"s", "sleepers", "entries"}, {"s", "expiries", "entries"},
		}
		if r.classifier.Keyed() {
			paths = append(paths, []string{"lines", "Table", "all"})
		}
		for _, path := range paths {
			v := route
			for _, name := range path {
				v = reflect.Indirect(v).FieldByName(name)
			}
			switch {
			case !v.IsValid():
				c.t.Errorf("the scheduler has no field %v", path)
			case v.CanInt():
				want(c.t, fmt.Sprint(path), v.Int(), 0)
			default:
				want(c.t, fmt.Sprint(path), v.Len(), 0)
			}
		}
		want(c.t, "core messages in memory", r.volatile && r.route.HasUnparked(), false)
		want(c.t, "uses of the sink", r.sink.users, 1)
	})
}

func (c *chaos) checkSettledOnce() {
	t, ends := c.t, map[uint64]int{}
	last := map[string]uint64{}
	for _, m := range c.delivered {
		if ends[m.sequence]++; c.route.Ordered && c.route.NotBefore == "" && m.sequence < last[m.subject] {
			t.Errorf("message %d was delivered after %d", m.sequence, last[m.subject])
		}
		last[m.subject] = m.sequence
	}
	for _, l := range c.letters {
		ends[l.Message.Sequence]++
	}
	want(t, "different messages delivered or dead-lettered", len(ends), len(c.delivered)+len(c.letters))
	want(t, "counted as delivered", c.totals.Delivered, uint64(len(c.delivered)))
	want(t, "counted as dead-lettered", c.totals.DeadLettered, uint64(len(c.letters)))
	want(t, "counted as dropped", c.totals.Dropped, uint64(len(c.in.msgs)-len(ends)))
	want(t, "records left", c.holdings().records, 0)
	if c.in.memory == 0 {
		want(t, "messages without an ack", c.holdings().unacked, 0)
	}
	wantBetween(t, "calls in the busiest second", peak(c.seen(""), time.Second), 0, routePerSecond)
}

// chaosLetters refuses dead letters while they are full.
type chaosLetters struct {
	chaos *chaos
	letterStore
}

func (s chaosLetters) Put(ctx context.Context, letters []deadletter.Letter) []error {
	if s.chaos.lettersFull.Load() {
		time.Sleep(300 * time.Microsecond)
		return slices.Repeat([]error{errors.New("no room")}, len(letters))
	}
	return s.letterStore.Put(ctx, letters)
}

// chaosSink answers with the present trouble, and always rejects a few messages.
type chaosSink struct {
	chaos  *chaos
	traits Traits
}

type chaosSender struct {
	chaosSink
	done func(...*Call)
}

func (s chaosSink) Open(_ context.Context, _ Env, done func(...*Call)) (Sender, error) {
	return chaosSender{s, done}, nil
}

func (s chaosSender) Traits() Traits     { return s.traits }
func (chaosSender) Check(*Message) error { return nil }
func (chaosSender) Close() error         { return nil }

func (s chaosSender) Reserve(*Message) bool {
	s.chaos.sinkMu.Lock()
	defer s.chaos.sinkMu.Unlock()
	return s.chaos.answers.IntN(20) > 0
}

func (s chaosSender) Connect(context.Context, *Message) *Answer {
	time.Sleep(ms)
	if a, _ := s.chaos.answer(); a.Outcome == Outage {
		return &a
	}
	return nil
}

func (s chaosSender) Send(calls []*Call) {
	c := s.chaos
	for _, call := range calls {
		a, latency := c.answer()
		if a.Outcome == Delivered && slices.ContainsFunc(call.Messages, func(m *Message) bool { return m.Sequence%37 == 0 }) {
			a.Outcome = Rejected
		}
		c.callsMu.Lock()
		c.calls = append(c.calls, seen{at: time.Since(c.began)})
		for _, m := range call.Messages {
			if a.Outcome == Delivered {
				c.delivered = append(c.delivered, seen{subject: m.Subject, sequence: m.Sequence})
			}
		}
		c.callsMu.Unlock()
		call.Answer = a
		time.AfterFunc(latency, func() { s.done(call) })
	}
}

func (c *chaos) answer() (a Answer, latency time.Duration) {
	c.sinkMu.Lock()
	defer c.sinkMu.Unlock()
	a.Outcome = Delivered
	if c.answers.Float64() < c.odds {
		a = c.trouble
	}
	return a, oneOf(c.answers, 100*time.Microsecond, ms, 5*ms, 100*ms)
}
