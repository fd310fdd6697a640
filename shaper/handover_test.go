package shaper

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/store/lease"
)

// hangsFor is a sink whose first call for the subject "slow" takes the given time and ends with result.
func (r *rig) hangsFor(d time.Duration, result error) Sink {
	return r.sink(func(ctx context.Context, m *Message) error {
		if m.Subject != "slow" || m.Sequence != 1 || m.Attempts > 0 {
			return nil
		}
		if err := takes(d)(ctx, m); err != nil {
			return err
		}
		return result
	})
}

// move hands the route to a second worker, while the first goes on running.
func (r *rig) move(routes ...Route) {
	r.setRole(lease.Lease{Role: lease.HandOver, Successor: true})
	for r.worker.runnerOf("api") != nil {
		time.Sleep(ms)
	}
	stopFirst := r.stop
	r.start(0, routes...)
	stopSecond := r.stop
	r.stop = func() { stopFirst(); stopSecond() }
}

func TestAHangingCallDelaysNoReloadOrMove(t *testing.T) {
	reload := func(r *rig, route Route) {
		route.Priority = "{subject.9|0}"
		r.reload(route)
	}
	changes := map[string]func(*rig, Route){
		"reload": reload,
		"move":   func(r *rig, route Route) { r.move(route) },
		"move and reload": func(r *rig, route Route) {
			r.move(route)
			time.Sleep(500 * ms)
			reload(r, route)
		},
	}
	results := map[string]error{"delivered": nil, "failed": errors.New("down"), "rejected": Reject(errors.New("no"))}
	for name, change := range changes {
		for outcome, result := range results {
			for source, memory := range map[string]int64{"stream": 0, "core": 1 << 20} {
				t.Run(name+"/"+outcome+"/"+source, func(t *testing.T) {
					inRig(t, func(t *testing.T, r *rig) {
						r.in.memory = memory
						route := r.route(leaky("10/s", ""))
						route.Key, route.Ordered, route.Sink = "{subject}", true, r.hangsFor(time.Minute, result)
						r.start(0, route)
						r.in.publish("slow", 3)
						time.Sleep(time.Second)
						change(r, route)
						time.Sleep(time.Second)
						r.in.publish("other", 20)
						time.Sleep(2 * time.Second)
						want(t, "the other line's calls", len(r.seen("other")), 20)
						time.Sleep(50 * time.Second)
						want(t, "the hanging line's calls", len(r.seen("slow")), 1)

						time.Sleep(15 * time.Second)
						calls, totals := r.seen("slow"), r.status().Totals
						want(t, "its calls in the end", len(calls), map[bool]int{false: 3, true: 4}[outcome == "failed"])
						want(t, "in order", inOrder(calls), true)
						want(t, "dead letters", totals.DeadLettered, map[bool]uint64{true: 1}[outcome == "rejected"])
						want(t, "backlog", r.status().Backlog, 0)
						want(t, "the busiest 100 ms", peak(r.seen(""), 100*ms), 1)
						left := 0
						_ = r.callLogs("api").Read(t.Context(), 0, func(uint64, []byte) error { left++; return nil })
						want(t, "records left in the log", left, 0)
					})
				})
			}
		}
	}
}

func TestAnInheritedCallIsNeitherChargedAgainNorExpired(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route(limitOf(algorithms.SlidingWindow, "2/h", ""))
		route.MaxWait, route.Sink = 5*time.Second, r.hangsFor(time.Minute, nil)
		r.in.publish("slow", 1)
		r.start(0, route)
		time.Sleep(10 * time.Second)
		r.move(route)
		r.in.publish("other", 1)
		time.Sleep(2 * time.Minute)
		want(t, "calls", len(r.seen("")), 2)
		want(t, "delivered", r.status().Totals.Delivered, 2)
	})
}

func TestARouteWaitsForCallsThatCannotBeHandedOver(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.noCallLog.Store(true)
		route := r.route()
		route.Sink = r.hangsFor(time.Minute, nil)
		r.in.publish("slow", 1)
		r.start(0, route)
		time.Sleep(time.Second)
		r.move(route)
		wantBetween(t, "time to move", time.Since(r.began), time.Minute, 61*time.Second)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 1)
	})
}

func TestAWorkerThatIsStoppingGivesWayToOneThatJoins(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route()
		route.Sink = r.hangsFor(20*time.Second, nil)
		r.in.publish("slow", 1)
		r.start(0, route)
		time.Sleep(time.Second)
		go r.stop()
		time.Sleep(time.Second)
		r.move(route)
		wantBetween(t, "time to move", time.Since(r.began), 2*time.Second, 3*time.Second)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 1)
		want(t, "delivered by the second worker", r.status().Totals.Delivered, 1)
	})
}
