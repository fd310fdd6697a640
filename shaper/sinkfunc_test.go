package shaper

import (
	"context"
	"errors"
	"testing"
	"time"
)

func TestAReloadWithASinkFuncKeepsBackoffsAndTakesTheNewFunction(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route()
		route.Retry.Backoff = time.Hour
		route.Sink = r.sink(func(context.Context, *Message) error { return errors.New("down") })
		r.in.publish("a", 1)
		r.start(0, route)
		for range 20 {
			time.Sleep(time.Second)
			r.reload(route)
		}
		want(t, "calls", len(r.seen("")), 1)
		route.Sink = r.sink(nil)
		r.reload(route)
		time.Sleep(2 * time.Hour)
		want(t, "delivered by the new function", r.status().Totals.Delivered, 1)
	})
}

func TestASinkFuncKeepsToItsOptions(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		route := r.route()
		route.Retry.Attempts = 1
		route.Sink = r.sink(takes(time.Hour)).(SinkFunc).With(FuncOptions{Concurrency: 2, Timeout: 10 * time.Second})
		r.in.publish("a", 4)
		r.start(0, route)
		time.Sleep(9 * time.Second)
		want(t, "calls before the timeout", len(r.seen("")), 2)
		time.Sleep(time.Minute)
		want(t, "dead letters", r.status().Totals.DeadLettered, 4)
	})
}
