package shaper

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/stats"
)

func TestNothingLeavesWhileTheLeaseIsNotValid(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("a", 50)
		r.start(0, r.route(leaky("10/s", "")))
		time.Sleep(time.Second)
		r.leases.cutOff.Store(true)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 10)
		want(t, "state", r.status().State, stats.StateBlocked)
		r.leases.cutOff.Store(false)
		signal(r.leases.changed)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 50)
		want(t, "the busiest 100 ms", peak(r.seen(""), 100*ms), 1)
	})
}

func TestNothingIsParkedWhileTheLeaseIsNotValid(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(0, r.route(leaky("1/s", "{subject}")))
		time.Sleep(time.Second)
		r.leases.cutOff.Store(true)
		r.in.publish("a", 500)
		time.Sleep(5 * time.Second)
		want(t, "parked while cut off", r.status().Parked, 0)
		r.leases.cutOff.Store(false)
		time.Sleep(5 * time.Second)
		wantBetween(t, "backlog that is not in the source", len(r.in.msgs)-r.holdings().unacked, 436, 500)
	})
}

func TestAnOutageCanBeReportedWhileTheLeaseIsNotValid(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route()
		route.Sink = r.sink(func(context.Context, *Message) error {
			time.Sleep(3 * time.Second)
			return errors.New("down")
		})
		r.in.publish("a", 20)
		r.start(0, route)
		time.Sleep(5 * time.Second)
		r.leases.cutOff.Store(true)
		time.Sleep(10 * time.Second)
		want(t, "state", r.status().State, stats.StateBlocked)
	})
}

func TestALostRouteIsLetGoWithoutWaitingForItsCalls(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route()
		route.Sink = r.sink(takes(time.Hour))
		r.in.publish("a", 1)
		r.start(0, route)
		time.Sleep(time.Second)
		r.setRole(lease.Lease{Role: lease.Lost})
		time.Sleep(time.Second)
		want(t, "state", r.status().State, stats.StateStandby)
	})
}
