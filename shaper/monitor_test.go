package shaper

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/stats"
)

// withRival starts the route "api" and a second one, which share a limit of 10/s.
func (r *rig) withRival(priority string, own ...Limit) *stream {
	shared := leaky("10/s", "")
	shared.Name, shared.Shared = "vendor", true
	in := r.stream("rival")
	r.start(0, r.route(shared), Route{Name: "rival", Source: in, Sink: r.sink(nil), Priority: priority, Limits: append(own, shared)})
	time.Sleep(time.Minute)
	return in
}

func TestTimeToDrainCountsOtherRoutesOfASharedLimit(t *testing.T) {
	for name, c := range map[string]struct {
		priority string
		own      []Limit
	}{
		"a higher priority":              {"1", nil},
		"a higher priority that is slow": {"1", []Limit{leaky("5/s", "")}},
		"the same priority":              {"", nil},
		"a lower priority":               {"-1", nil},
	} {
		inRig(t, func(t *testing.T, r *rig) {
			r.withRival(c.priority, c.own...).publish("rival", 1500)
			r.in.publish("a", 200)
			time.Sleep(2 * time.Second)
			forecast, start := *r.status().DrainSeconds, time.Since(r.began)
			time.Sleep(200 * time.Second)
			took := (r.seen("a")[199].at - start).Seconds()
			wantBetween(t, name, forecast, 0.9*took, 1.1*took)
		})
	}
}

func TestTimeToDrainIsUnknownWhileAHigherPriorityKeepsASharedLimitFull(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		rival := r.withRival("1")
		r.in.publish("a", 200)
		for range 100 {
			rival.publish("rival", 1)
			time.Sleep(100 * ms)
		}
		want(t, "seconds to drain", r.status().DrainSeconds, nil)
	})
}

func TestAReceiverThatNeverAnswersIsNotFlowing(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route(leaky("100/s", ""))
		route.Sink = r.sink(func(ctx context.Context, _ *Message) error {
			<-ctx.Done()
			return ctx.Err()
		})
		r.start(0, route)
		time.Sleep(time.Minute)
		r.in.publish("a", 3)
		time.Sleep(20 * time.Second)
		s := r.status()
		want(t, "state", s.State, stats.StateSaturated)
		want(t, "the time is named", strings.Contains(s.HeldBy, "20 s"), true)
		want(t, "hung calls", s.HungCalls, 3)
		wantBetween(t, "longest call", s.LongestCallSeconds, 19.9, 20)
		want(t, "seconds to drain", s.DrainSeconds, nil)
	})
}

func TestTheTrendOutlastsARestartOfTheRoute(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route(leaky("10/s", ""))
		r.start(0, route)
		r.in.publish("a", 2000)
		time.Sleep(time.Minute)
		route.Key = "{subject}"
		r.reload(route)
		time.Sleep(time.Minute)
		points := r.worker.Trend("api").Points
		wantBetween(t, "points", len(points), 18, 24)
		for _, p := range points {
			wantBetween(t, "rate out", p.RateOut, 9.5, 10.5)
			want(t, "rate in", p.RateIn, 0)
		}
	})
}
