package schedule

import (
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/message"
)

// overflowing returns each algorithm at 100 a second with room for the given burst, and a margin.
func overflowing(burst int64) map[string]budget.Limit {
	margin := func(l *budget.Limit) { l.Config.Margin = 50 * ms }
	return map[string]budget.Limit{
		"leaky bucket":   leaky("100/s", overflows, margin, func(l *budget.Limit) { l.Config.Capacity = burst }),
		"token bucket":   bucket("100/s", burst, overflows, margin),
		"sliding window": sliding("100/s", overflows, margin),
		"fixed window":   limitOf(algorithms.FixedWindow, "100/s", overflows, margin),
		"first message":  limitOf(algorithms.FixedWindow, "100/s", overflows, margin, func(l *budget.Limit) { l.Config.FromFirstMessage = true }),
	}
}

func TestOverflow(t *testing.T) {
	for name, limit := range overflowing(100) {
		t.Run(name+"/of a burst, the limit's count get in", func(t *testing.T) {
			r := newRig(t, Shape{}, policyOf(limit))
			r.publish("a", 250)
			r.run(time.Minute)
			want(t, "delivered", r.count(""), 100)
			want(t, "overflow", r.count(message.ReasonOverflow), 150)
		})
		t.Run(name+"/exactly the written rate never overflows", func(t *testing.T) {
			r := newRig(t, Shape{}, policyOf(limit))
			for range 6000 {
				r.publish("a", 1)
				r.run(10 * ms)
			}
			want(t, "overflow", r.count(message.ReasonOverflow), 0)
		})
		t.Run(name+"/a flood builds no backlog, and ends", func(t *testing.T) {
			r := newRig(t, Shape{}, policyOf(limit))
			for range 12_000 {
				r.publish("a", 3)
				r.run(10 * ms)
			}
			wantBetween(t, "backlog", r.route.backlog, 0, 110)
			wantBetween(t, "delivered", r.count(""), 11_300, 12_100)
			for i := range 1000 {
				if i == 400 {
					r.ended = nil
				}
				r.publish("a", 1)
				r.run(10 * ms)
			}
			want(t, "overflow at the written rate, after the flood", r.count(message.ReasonOverflow), 0)
		})
		t.Run(name+"/a backlog is no burst, even once the rate is lowered", func(t *testing.T) {
			r := newRig(t, Shape{}, policyOf(limit))
			r.run(0)
			r.stop()
			var backlog []message.Message
			for range 1000 {
				backlog = append(backlog, r.message("a"))
				r.now += Instant(10 * ms)
			}
			r.policy.Limits = []budget.Limit{limit}
			r.policy.Limits[0].Config.Rate.Count = 50
			r.start()
			r.run(0)
			r.stop()
			r.start(backlog...)
			r.run(time.Minute)
			want(t, "delivered", r.count(""), 1000)
		})
	}
}

func TestWhatOverflowsOneLimitIsChargedToNone(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(sliding("3/h", overflows), sliding("1/h", overflows, keyed)))
	r.publish("a", 10)
	r.publish("b", 1)
	r.publish("c", 1)
	r.publish("d", 1)
	r.run(time.Minute)
	wantAll(t, "keys", []string{r.sent[0].key, r.sent[1].key, r.sent[2].key}, []string{"a", "b", "c"})
	want(t, "overflow", r.count(message.ReasonOverflow), 10)
}

func TestARedeliveryKeepsItsVerdictAndIsNotMeteredAgain(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(sliding("3/h", overflows)))
	r.policy.Paused, r.full = true, true
	r.start()
	msgs := []message.Message{r.message("a"), r.message("a"), r.message("a"), r.message("a")}
	for _, m := range msgs {
		r.admit(m)
	}
	r.run(0)
	r.policy.Paused, r.full = false, false
	r.start(msgs...)
	r.publish("a", 1)
	r.run(time.Minute)
	want(t, "delivered", r.count(""), 3)
	want(t, "overflow", r.count(message.ReasonOverflow), 2)
}

func TestAServerClockThatStepsBackDropsNothing(t *testing.T) {
	policy := policyOf(bucket("10/s", 1, overflows))
	policy.MaxWait = time.Minute
	r := newRig(t, Shape{}, policy)
	for i := range 20 {
		m := r.message("a")
		if i >= 10 {
			m.Published = m.Published.Add(-time.Hour)
		}
		r.admit(m)
		r.run(100 * ms)
	}
	want(t, "delivered", r.count(""), 20)
}

func TestMessagesExpireWhileTheirLineWaits(t *testing.T) {
	policy := policyOf(leaky("1/h", keyed))
	policy.MaxWait = time.Minute
	r := newRig(t, Shape{}, policy)
	r.publish("a", 3)
	r.run(30 * time.Second)
	r.publish("a", 1)
	r.run(30 * time.Second)
	want(t, "expired after a minute", r.count(message.ReasonExpired), 2)
	r.run(30 * time.Second)
	want(t, "expired in all", r.count(message.ReasonExpired), 3)
}

func TestUnusableMessagesEndAtOnce(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(bucket("10/s", 10, costed, overflows)))
	for _, cost := range []string{"11", "-1", "many", "NaN", "1e30", "9.5", "0"} {
		r.publish("a", 1, "Cost", cost)
	}
	r.run(0)
	want(t, "too costly", r.count(message.ReasonCostTooHigh), 2)
	want(t, "bad", r.count(message.ReasonBadMessage), 3)
	want(t, "delivered", r.count(""), 2)
}

func TestFullDeadLettersStopOnlyLinesWithOneToStore(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(sliding("2/s", keyed, overflows)))
	r.full = true
	r.publish("a", 2)
	r.run(0)
	r.publish("a", 3)
	r.run(2 * time.Second)
	r.publish("a", 1)
	r.publish("b", 1)
	r.run(10 * time.Second)
	want(t, "calls for a", len(r.times("a")), 2)
	want(t, "calls for b", len(r.times("b")), 1)
	want(t, "cause", r.route.Report(r.now).Cause, Blocked)
	r.full = false
	r.run(2 * time.Second)
	want(t, "calls for a, with room", len(r.times("a")), 3)
	want(t, "overflow", r.count(message.ReasonOverflow), 3)
	want(t, "cause, with room", r.route.Report(r.now).Cause, Idle)
}

func TestAtTheMemoryLimitTheLongestLineLosesItsNewest(t *testing.T) {
	policy := policyOf()
	policy.Paused, policy.MemoryLimit = true, 10*message.Footprint(8, 0)
	r := newRig(t, bySubject, policy)
	r.publish("hot", 20)
	r.publish("quiet", 3)
	r.change(func(p *Policy) { p.Paused = false })
	r.run(0)
	want(t, "calls for the quiet key", len(r.times("quiet")), 3)
	want(t, "dropped", r.count(message.ReasonOverflow), 13)
	want(t, "the last of the hot key", r.sent[len(r.sent)-1].sequences[0], 7)
}

func TestPurgeDropsOnlyWhatWasPublishedBefore(t *testing.T) {
	r := newRig(t, bySubject, policyOf(leaky("1/m", keyed)))
	r.publish("a", 5)
	r.publish("b", 5)
	r.run(time.Second)
	key, upTo := "a", time.Unix(0, int64(r.now))
	r.run(time.Second)
	r.publish("a", 1)
	want(t, "done at once", r.route.Purges().Purge(&key, upTo, r.now), false)
	r.run(0)
	want(t, "done", r.route.Purges().Purge(&key, upTo, r.now), true)
	r.run(time.Hour)
	want(t, "purged", r.count("purged"), 4)
	want(t, "delivered", r.count(""), 7)
}
