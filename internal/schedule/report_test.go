package schedule

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/timing"
	"github.com/shaper/shaper/message"
)

func (r *rig) report() Report {
	r.route.SetFlow(Flow{Unread: int64(len(r.unread))})
	return r.route.Report(r.now)
}

func TestTheTimeToDrainIsWhatThenHappens(t *testing.T) {
	t.Parallel()
	fixed := func(rate string, changes ...func(*budget.Limit)) budget.Limit {
		return limitOf(algorithms.FixedWindow, rate, changes...)
	}
	with := func(p Policy, edit func(*Policy)) Policy {
		edit(&p)
		return p
	}
	nights, _ := timing.ParseHours([]string{"00:00-01:00"})
	days, _ := timing.ParseHours([]string{"08:00-09:00"})
	some := func(n int, headers ...string) func(*rig) { return func(r *rig) { r.publish("a", n, headers...) } }
	firstAnswer := func(a message.Answer, n int) func(*rig) {
		return func(r *rig) {
			r.answer = func(sent) message.Answer {
				if len(r.sent) == 1 {
					return a
				}
				return message.Answer{Outcome: message.Delivered}
			}
			r.publish("a", n)
		}
	}
	for name, c := range map[string]struct {
		shape   Shape
		policy  Policy
		publish func(*rig)
	}{
		"a rate":           {Shape{}, policyOf(leaky("10/s")), some(300)},
		"a burst":          {Shape{}, policyOf(leaky("2/s"), bucket("1/s", 100)), some(300)},
		"a cost":           {Shape{}, policyOf(bucket("100/s", 100, costed)), some(101, "Cost", "100")},
		"a cost, a window": {Shape{}, policyOf(fixed("100/m", costed)), some(20, "Cost", "60")},
		"a sliding quota":  {Shape{}, policyOf(leaky("5/s"), sliding("8/h")), some(30)},
		"a keyed daily quota": {bySubject, policyOf(fixed("100/day", keyed)), func(r *rig) {
			r.run(16 * time.Hour)
			r.publish("a", 108)
		}},
		"a short line with high costs": {bySubject, policyOf(bucket("100/s", 1000, keyed, costed)), func(r *rig) {
			r.publishOver(10, 2000)
			r.publish("costly", 30, "Cost", "1000")
		}},
		"quotas that return together": {bySubject, policyOf(leaky("10/s"), fixed("10/m", keyed)), func(r *rig) {
			r.publishOver(50, 1000)
			r.run(50 * time.Second)
		}},
		"a long line among many": {bySubject, policyOf(leaky("100/s"), leaky("10/s", keyed)), func(r *rig) {
			r.publishOver(500, 10_000)
			r.publish("long", 1000)
		}},
		"a limit with other keys": {Shape{Key: "{header.Tenant}"}, policyOf(leaky("1/s", keyed)), func(r *rig) {
			for tenant := range 4 {
				r.publish("a", 50, "Tenant", fmt.Sprint(tenant))
			}
		}},
		"more lines than a step": {bySubject, policyOf(leaky("1/m", keyed)), func(r *rig) {
			r.window = 100_000
			r.publishOver(3000, 9000)
			for range 30 {
				r.run(100 * ms)
			}
		}},
		"unread messages": {Shape{}, policyOf(leaky("10/s")), func(r *rig) {
			r.window = 100
			r.publish("a", 1000)
		}},
		"batches":       {Shape{}, with(policyOf(leaky("1/s")), func(p *Policy) { p.BatchSize = 10 }), some(500)},
		"max_wait":      {Shape{}, with(policyOf(leaky("1/s")), func(p *Policy) { p.MaxWait = time.Minute }), some(500)},
		"a backoff":     {Shape{}, with(policyOf(leaky("10/s")), func(p *Policy) { p.Backoff = time.Minute }), firstAnswer(message.Answer{}, 3)},
		"a pause":       {Shape{}, policyOf(leaky("1/s")), firstAnswer(message.Answer{Outcome: message.Throttled, Wait: time.Minute}, 60)},
		"a key's pause": {bySubject, policyOf(leaky("1/s")), firstAnswer(message.Answer{Outcome: message.Throttled, Wait: time.Minute}, 60)},
		"few slots": {Shape{}, with(policyOf(leaky("100/s")), func(p *Policy) { p.Concurrency = 2 }), func(r *rig) {
			r.latency = 500 * ms
			r.publish("a", 200)
		}},
		"an ordered line": {Shape{Key: "{subject}", Ordered: true}, policyOf(), func(r *rig) {
			r.latency = 500 * ms
			r.publish("a", 200)
		}},
		"hours that close":    {Shape{}, with(policyOf(leaky("1/m")), func(p *Policy) { p.Hours = nights }), some(150)},
		"hours, for months":   {Shape{}, with(policyOf(leaky("7/h")), func(p *Policy) { p.Hours = nights }), some(900)},
		"hours that are shut": {Shape{}, with(policyOf(leaky("1/m")), func(p *Policy) { p.Hours = days }), some(30)},
	} {
		r := newRig(t, c.shape, c.policy)
		c.publish(r)
		r.run(1100 * ms)
		report, start := r.report(), r.now
		for r.route.backlog > 0 {
			r.now = max(r.now, r.step())
			if r.step(); r.route.backlog == 0 {
				break
			}
		}
		took := time.Duration(r.now - start)
		want(t, name+" is known", report.DrainKnown, true)
		wantBetween(t, name, report.Drain, took*9/10, took*11/10)
	}
}

func TestTheTimeToDrainIsUnknownWhereItCannotBeWorkedOut(t *testing.T) {
	t.Parallel()
	for name, arrange := range map[string]func(*rig){
		"a paused route": func(r *rig) { r.change(func(p *Policy) { p.Paused = true }) },
		"a paused key":   func(r *rig) { r.change(func(p *Policy) { p.PausedKeys = []string{"a"} }) },
		"an outage":      func(r *rig) { r.answer = always(message.Answer{Outcome: message.Outage}) },
	} {
		r := newRig(t, bySubject, policyOf(leaky("1/s", keyed)))
		arrange(r)
		r.publish("a", 100)
		r.run(time.Second)
		want(t, name, r.report().DrainKnown, false)
	}
	r := newRig(t, bySubject, policyOf(leaky("1/s", keyed)))
	r.publish("a", 100)
	r.route.SetFlow(Flow{Unread: 5000})
	want(t, "many messages whose keys are not known", r.route.Report(r.now).DrainKnown, false)
}

func TestLinesInTroubleAreListedFirstAndExcuseTheirWait(t *testing.T) {
	t.Parallel()
	r := newRig(t, bySubject, adaptive(leaky("1/s", keyed)))
	r.answer = func(s sent) message.Answer {
		if s.key == "down" || s.key == "failing" {
			return message.Answer{Outcome: message.Failed, Detail: "HTTP 503"}
		}
		return message.Answer{Outcome: message.Delivered}
	}
	r.callTime = func(s sent) time.Duration { return map[string]time.Duration{"hanging": time.Hour}[s.key] + ms }
	r.publish("down", 20)
	r.run(time.Hour)
	r.publishOver(7, 7000)
	r.publish("hanging", 1)
	r.run(10 * time.Second)
	r.publish("failing", 2)
	r.run(1500 * ms)

	report := r.report()
	var listed []string
	for _, l := range report.Listed[:4] {
		listed = append(listed, l.Trouble)
	}
	wantAll(t, "troubles", listed, []string{"outage", "failing", "hanging", ""})
	want(t, "the failure is named", strings.Contains(report.Listed[0].HeldBy, "HTTP 503") && strings.Contains(report.Listed[1].HeldBy, "HTTP 503"), true)
	want(t, "the silence is named", report.Listed[2].HeldBy, "no call has been answered for 12 s")
	want(t, "cause", report.Cause, Pacing)
	want(t, "held", report.Held, 22)
	want(t, "oldest", report.Oldest, time.Hour+11500*ms)
	want(t, "oldest that is not held", report.OldestUnheld, 11500*ms)
}

func TestALongKeyIsListedWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t, bySubject, policyOf(leaky("1/s")))
	key := strings.Repeat("long", 40) + "-1"
	r.publish(key, 5)
	r.run(time.Second)
	want(t, "key", r.report().Listed[0].Key, key)
}
