package schedule

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/message"
)

func always(a message.Answer) func(sent) message.Answer {
	return func(sent) message.Answer { return a }
}

func when(match func(sent) bool, a message.Answer) func(sent) message.Answer {
	return func(s sent) message.Answer {
		if match(s) {
			return a
		}
		return message.Answer{Outcome: message.Delivered}
	}
}

func TestBackoffDoublesToItsCapAndStaysThere(t *testing.T) {
	policy := policyOf()
	policy.Attempts, policy.Backoff, policy.MaxBackoff = 80, ms, 40*ms
	r := newRig(t, Shape{}, policy)
	r.answer = always(message.Answer{Outcome: message.Failed})
	r.publish("a", 1)
	r.run(time.Minute)
	want(t, "calls", len(r.sent), 80)
	for i, wait := 1, ms; i < len(r.sent); i, wait = i+1, min(2*wait, 40*ms) {
		wantBetween(t, fmt.Sprint("gap ", i), r.sent[i].at-r.sent[i-1].at, wait*3/4, wait)
	}
	want(t, "exhausted", r.count(message.ReasonRetriesExhausted), 1)
}

func TestAFailingMessageHoldsItsLineOnlyIfOrdered(t *testing.T) {
	for ordered, order := range map[bool][]uint64{true: {1, 1, 1, 2, 3}, false: {1, 2, 3, 1, 1}} {
		r := newRig(t, Shape{Ordered: ordered}, policyOf(leaky("10/s")))
		r.answer = when(func(s sent) bool { return s.sequences[0] == 1 }, message.Answer{Outcome: message.Failed})
		r.publish("a", 3)
		r.run(time.Minute)
		var got []uint64
		for _, s := range r.sent {
			got = append(got, s.sequences[0])
		}
		wantAll(t, fmt.Sprint("ordered ", ordered), got, order)
	}
}

func TestAttemptsAndTheirWaitOutlastARestart(t *testing.T) {
	r := newRig(t, Shape{}, policyOf())
	r.answer = always(message.Answer{Outcome: message.Failed})
	m := r.message("a")
	r.admit(m)
	r.run(1100 * ms)
	r.start(m)
	r.run(time.Minute)
	want(t, "calls", len(r.sent), 3)
	wantBetween(t, "the wait across the restart", r.sent[2].at-r.sent[1].at, 1500*ms, 2*time.Second)
	want(t, "facts left", r.state.Values.Len(), 0)
}

func TestAnOutageHoldsTheBacklogAndUsesNoAttempts(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("100/s")))
	r.answer = when(func(s sent) bool { return s.at < time.Hour }, message.Answer{Outcome: message.Failed})
	r.publish("a", 500)
	r.run(time.Hour)
	wantBetween(t, "calls in an hour's outage", len(r.sent), 120, 170)
	want(t, "cause", r.route.Report(r.now).Cause, Down)
	r.run(40 * time.Second)
	want(t, "delivered", r.count(""), 500)
	want(t, "the busiest second", peak(r.times(""), time.Second), 100)
}

func TestPoisonMessagesDoNotKeepGoodOnesBack(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("10/s")))
	r.answer = when(func(s sent) bool { return s.sequences[0] <= 6 }, message.Answer{Outcome: message.Failed})
	r.publish("a", 200)
	r.run(time.Minute)
	want(t, "delivered", r.count(""), 194)
	wantBetween(t, "exhausted", r.count(message.ReasonRetriesExhausted), 2, 6)
}

func TestOneTenantsOutageIsItsOwn(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("10/s", keyed)))
	r.answer = when(func(s sent) bool { return s.key == "revoked" }, message.Answer{Outcome: message.Failed})
	r.publish("revoked", 100)
	r.publish("good", 100)
	r.run(10 * time.Minute)
	wantAll(t, "the good key", r.times("good"), every(100*ms, 0, 100))
	want(t, "exhausted", r.count(message.ReasonRetriesExhausted), 0)
}

func TestInARoutesOutageALineThatHasNotFailedProbesFirst(t *testing.T) {
	r := newRig(t, bySubject, policyOf(leaky("10/s")))
	r.answer = when(func(s sent) bool { return s.key != "good" }, message.Answer{Outcome: message.Failed})
	for i := range 3 {
		r.publish(fmt.Sprint("bad", i), 10)
	}
	r.run(5 * time.Minute)
	calls := len(r.sent)
	r.publish("good", 1)
	r.run(30 * time.Second)
	want(t, "the next probe", r.sent[calls].key, "good")
}

func TestATenantWithItsOwnReceiverCannotPauseTheOthers(t *testing.T) {
	policy := policyOf()
	policy.SeparateReceivers = true
	r := newRig(t, bySubject, policy)
	r.answer = when(func(s sent) bool { return s.at == 0 }, message.Answer{Outcome: message.Throttled, Wait: time.Minute, WholeRoute: true})
	r.publish("refused", 1)
	r.run(time.Second)
	r.publish("other", 1)
	r.run(time.Hour)
	wantAll(t, "the refused key", r.times("refused"), []time.Duration{0, time.Minute})
	wantAll(t, "the other key", r.times("other"), []time.Duration{time.Second})
}

func TestAThrottlePausesOnlyItsLineUnlessItIsTheRoutes(t *testing.T) {
	for wholeRoute, other := range map[bool]time.Duration{false: time.Second, true: 30 * time.Second} {
		policy := policyOf()
		policy.Attempts = 1
		r := newRig(t, bySubject, policy)
		r.answer = when(func(s sent) bool { return s.at == 0 }, message.Answer{Outcome: message.Throttled, Wait: 30 * time.Second, WholeRoute: wholeRoute})
		for i := range 5 {
			r.publish(fmt.Sprint("k", i), 1)
		}
		r.run(time.Second)
		r.publish("other", 1)
		r.run(time.Minute)
		wantAll(t, "a throttled key", r.times("k0"), []time.Duration{0, 30 * time.Second})
		wantAll(t, "the other key", r.times("other"), []time.Duration{other})
		want(t, "delivered", r.count(""), 6)
	}
}

func TestALongPauseOutlastsACrashAndIsCappedAtADay(t *testing.T) {
	for _, shape := range []Shape{{}, bySubject} {
		r := newRig(t, shape, policyOf())
		r.answer = when(func(s sent) bool { return s.at == 0 }, message.Answer{Outcome: message.Throttled, Wait: 1000 * time.Hour})
		m := r.message("a")
		r.admit(m)
		r.run(time.Second)
		r.start(m)
		r.run(48 * time.Hour)
		wantAll(t, "calls", r.times(""), []time.Duration{0, 24 * time.Hour})
	}
}

func TestATinyHintMakesNoTightLoop(t *testing.T) {
	r := newRig(t, Shape{Ordered: true}, policyOf())
	r.answer = always(message.Answer{Outcome: message.Throttled, Wait: time.Microsecond})
	r.publish("a", 2)
	r.run(10 * time.Second)
	wantBetween(t, "calls", len(r.sent), 5, 15)
}

func TestAMessageThatAloneIsThrottledUsesItsAttempts(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("10/s")))
	r.answer = when(func(s sent) bool { return s.sequences[0] == 1 }, message.Answer{Outcome: message.Throttled, Wait: time.Second})
	r.publish("a", 10)
	r.run(20 * time.Second)
	want(t, "delivered", r.count(""), 9)
	want(t, "exhausted", r.count(message.ReasonRetriesExhausted), 1)
}

func TestAHiddenLimitIsFound(t *testing.T) {
	for _, c := range []struct {
		told    budget.Limit
		count   int
		period  time.Duration
		latency time.Duration
		lines   int
		// wholeRoute is throttle_scope = "route". refused is the most of the calls that may be refused.
		wholeRoute bool
		refused    float64
	}{
		{leaky("200/s"), 50, time.Second, ms, 1, false, 0.03},
		{leaky("200/s"), 50, time.Second, 80 * ms, 1, false, 0.03},
		{leaky("200/s"), 50, time.Second, ms, 20, true, 0.03},
		{leaky("55/s"), 50, time.Second, ms, 1, false, 0.03},
		{leaky("2000/s"), 500, time.Second, 5 * ms, 1, false, 0.03},
		{bucket("1000/s", 200), 30, time.Second, 20 * ms, 1, false, 0.03},
		{leaky("100/s"), 100, 5 * time.Second, ms, 1, false, 0.03},
		// Each learned rate lapses in seconds, so where few calls are made in that time, more are refused.
		{leaky("50/s"), 10, time.Second, ms, 1, false, 0.04},
		{leaky("200/s"), 50, time.Second, ms, 20, false, 0.1},
		{leaky("10/s"), 100, time.Minute, 100 * ms, 1, false, 0.12},
	} {
		t.Run(fmt.Sprintf("%s against %d in %s, %d lines", c.told.Config.Rate, c.count, c.period, c.lines), func(t *testing.T) {
			shape, policy := Shape{}, policyOf(c.told)
			if c.lines > 1 {
				shape, policy.ThrottleRoute = bySubject, c.wholeRoute
			}
			r := newRig(t, shape, policy)
			var accepted, refused []time.Duration
			r.latency, r.answer = c.latency, func(s sent) message.Answer {
				if n := len(accepted); n >= c.count && s.at-accepted[n-c.count] < c.period {
					refused = append(refused, s.at)
					return message.Answer{Outcome: message.Throttled}
				}
				accepted = append(accepted, s.at)
				return message.Answer{Outcome: message.Delivered}
			}
			for i := range 70 * c.count {
				r.publish(fmt.Sprint("k", i%c.lines), 1)
			}
			for _, periods := range []int{5, 15, 40} {
				good, bad := len(accepted), len(refused)
				if r.run(time.Duration(periods) * c.period); periods == 5 {
					continue
				}
				good, bad = len(accepted)-good, len(refused)-bad
				wantBetween(t, "share of the limit used", float64(good)/float64(periods*c.count), 0.8, 1.07)
				wantBetween(t, "share refused", float64(bad)/float64(good+bad), 0, c.refused)
			}
			want(t, "exhausted", r.count(message.ReasonRetriesExhausted), 0)
		})
	}
}

func TestTheRateClimbsBackOnceTheHiddenLimitIsGone(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("100/s")))
	r.answer = when(func(s sent) bool { return s.sequences[0] == 5 && s.at < time.Second/2 }, message.Answer{Outcome: message.Throttled})
	r.publish("a", 6000)
	r.run(40 * time.Second)
	r.sent = nil
	r.run(5 * time.Second)
	want(t, "calls", len(r.sent), 500)
}

func TestAnAnnouncedQuotaIsKeptAndUsed(t *testing.T) {
	for _, limit := range []budget.Limit{leaky("100/s"), bucket("1000/s", 20)} {
		r := newRig(t, Shape{}, policyOf(limit))
		var reset time.Duration
		var remaining int64
		r.latency, r.answer = 10*ms, func(s sent) message.Answer {
			if s.at >= reset {
				reset, remaining = s.at+2*time.Second, 40
			}
			if remaining--; remaining < 0 {
				t.Fatalf("refused at %v", s.at)
			}
			return message.Answer{Outcome: message.Delivered, Quota: message.Quota{Remaining: remaining, Reset: reset - s.at}}
		}
		r.publish("a", 400)
		r.run(19 * time.Second)
		want(t, "delivered in ten windows", r.count(""), 400)
	}
}

func batching(size int, limits ...budget.Limit) Policy {
	policy := policyOf(limits...)
	policy.BatchSize, policy.BatchWait = size, time.Second
	return policy
}

func sizes(calls []sent) (sizes []int) {
	for _, s := range calls {
		sizes = append(sizes, len(s.sequences))
	}
	return sizes
}

func TestABatchLeavesWhenFullOrOld(t *testing.T) {
	r := newRig(t, Shape{}, batching(10, leaky("10/s")))
	r.publish("a", 4)
	r.run(300 * ms)
	r.publish("a", 19)
	r.run(time.Minute)
	wantAll(t, "sizes", sizes(r.sent), []int{10, 10, 3})
	wantAll(t, "times", r.times(""), []time.Duration{300 * ms, 400 * ms, 1300 * ms})
}

func TestABatchWithACostUsesWhatIsLeftOfAWindow(t *testing.T) {
	r := newRig(t, Shape{}, batching(10, sliding("25/m", costed)))
	r.publish("a", 50)
	r.run(59 * time.Second)
	wantAll(t, "sizes", sizes(r.sent), []int{10, 10, 5})
}

func TestARejectedBatchIsHalvedUntilTheBadMessageIsAlone(t *testing.T) {
	r := newRig(t, Shape{}, batching(8, leaky("10/s")))
	r.answer = when(func(s sent) bool { return slices.Contains(s.sequences, 3) }, message.Answer{Outcome: message.Rejected})
	r.publish("a", 16)
	r.run(time.Minute)
	wantAll(t, "sizes", sizes(r.sent), []int{8, 4, 2, 2, 1, 1, 4, 8})
	want(t, "delivered", r.count(""), 15)
	want(t, "rejected", r.count(message.ReasonRejected), 1)
}

func TestManyRevokedTenantsDoNotStallASoundOne(t *testing.T) {
	for _, outcome := range []message.Outcome{message.Failed, message.Outage} {
		r := newRig(t, bySubject, policyOf(leaky("200/s")))
		r.answer = when(func(s sent) bool { return s.key != "sound" }, message.Answer{Outcome: outcome})
		r.publish("sound", 200)
		for i := range 20 {
			r.publish(fmt.Sprint("revoked", i), 200)
		}
		r.run(10 * time.Second)
		want(t, "delivered", r.count(""), 200)
	}
}

func TestOutagesOfManyLinesAreTheRoutes(t *testing.T) {
	r := newRig(t, bySubject, policyOf(leaky("200/s")))
	r.answer = always(message.Answer{Outcome: message.Outage})
	for i := range 200 {
		r.publish(fmt.Sprint("k", i), 1)
	}
	r.run(time.Minute)
	wantBetween(t, "calls: a trial every half second, and a few probes", len(r.sent), 120, 132)
}

func TestATenantThatArrivesBehindRevokedOnesIsProbedNext(t *testing.T) {
	r := newRig(t, bySubject, policyOf(leaky("200/s")))
	r.answer = when(func(s sent) bool { return s.key != "sound" }, message.Answer{Outcome: message.Failed})
	for i := range 20 {
		r.publish(fmt.Sprint("revoked", i), 200)
	}
	r.publish("sound", 200)
	r.run(10 * time.Second)
	want(t, "delivered", r.count(""), 200)
}
