package schedule

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

var (
	failed    = message.Answer{Outcome: message.Failed}
	throttled = message.Answer{Outcome: message.Throttled}
)

func (r *rig) callsFor(sequence uint64) (calls []sent) {
	for _, s := range r.sent {
		if slices.Contains(s.sequences, sequence) {
			calls = append(calls, s)
		}
	}
	return calls
}

func TestAParkedRetryLeavesWhenItsBackoffEnds(t *testing.T) {
	for _, shape := range []Shape{{}, bySubject} {
		policy := policyOf(leaky("50/s"))
		policy.Backoff = 4 * time.Second
		r := newRig(t, shape, policy)
		r.window = 256
		r.answer = when(func(s sent) bool { return s.sequences[0] == 50 && s.attempts == 0 }, failed)
		r.publish("a", 10_000)
		r.run(2 * time.Second)
		want(t, "the retry is parked", r.route.parked.count > 0, true)
		r.run(10 * time.Second)
		calls := r.callsFor(50)
		wantBetween(t, "its wait", calls[1].at-calls[0].at, 3*time.Second, 4020*ms)
	}
}

func TestARunOfBadMessagesLongerThanTheWindowIsPassed(t *testing.T) {
	for _, shape := range []Shape{{}, bySubject} {
		r := newRig(t, shape, adaptive(leaky("500/s")))
		r.window = 512
		r.answer = when(func(s sent) bool { return s.sequences[0] > 10 && s.sequences[0] <= 2010 }, failed)
		r.publish("a", 4000)
		r.run(30 * time.Minute)
		want(t, "delivered", r.count(""), 2000)
		want(t, "exhausted", r.count(message.ReasonRetriesExhausted), 2000)
		want(t, "records left", len(r.records), 0)
	}
}

func TestAnOutageOfASlowRouteGivesBackTheAttemptsThatItUsed(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("1/m")))
	r.answer = when(func(s sent) bool { return s.at <= 2*time.Hour || s.sequences[0] == 1 }, failed)
	r.publish("a", 20)
	r.run(2 * time.Hour)
	want(t, "ended in the outage", len(r.ended), 0)
	r.sent = nil
	r.run(2 * time.Hour)
	want(t, "delivered", r.count(""), 19)
	want(t, "calls for the bad message afterwards", len(r.callsFor(1)), 3)
}

func TestStrayRefusalsDoNotLowerTheRate(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	r := newRig(t, Shape{}, adaptive(leaky("200/s")))
	r.answer = when(func(sent) bool { return random.IntN(100) == 0 }, throttled)
	r.publish("a", 30_000)
	r.run(2 * time.Minute)
	wantBetween(t, "calls", len(r.sent), 23_280, 24_001)
	want(t, "dead letters", len(r.ended), r.count(""))
}

func TestTheRateIsBackThirtySecondsAfterAnyRunOfRefusals(t *testing.T) {
	for _, length := range []time.Duration{time.Second, 10 * time.Second, 77 * time.Second, time.Hour} {
		r := newRig(t, Shape{}, adaptive(leaky("100/s")))
		end := 3*time.Second + length
		r.answer = when(func(s sent) bool { return s.at > 3*time.Second && s.at < end }, throttled)
		r.publish("a", 5000)
		r.run(end + 35*time.Second)
		want(t, fmt.Sprint("calls in 5 s, after ", length), between(r.times(""), end+30*time.Second, end+35*time.Second), 500)
		want(t, "dead letters", len(r.ended), r.count(""))
	}
}

func TestAnAccountThatIsToldToWaitIsNotCalledThroughEachKey(t *testing.T) {
	r := newRig(t, bySubject, adaptive(leaky("200/s")))
	r.answer = always(message.Answer{Outcome: message.Throttled, Wait: time.Hour})
	r.publishOver(5000, 5000)
	r.run(10 * time.Minute)
	wantBetween(t, "calls", len(r.sent), 30, 40)
	want(t, "cause", r.route.Report(r.now).Cause, Throttling)
}

func TestLinesWithReceiversOfTheirOwnSayNothingAboutEachOther(t *testing.T) {
	policy := adaptive(leaky("200/s"))
	policy.SeparateReceivers = true
	r := newRig(t, bySubject, policy)
	r.answer = always(message.Answer{Outcome: message.Outage})
	r.publishOver(100, 100)
	r.run(500 * ms)
	want(t, "calls", len(r.sent), 100)
	report := r.route.Report(r.now)
	want(t, "cause", report.Cause, KeysHeld)
	want(t, "lines that are down", report.LinesIn[LineDown], 100)
}

func TestAReportCountsTheLinesInEachState(t *testing.T) {
	policy := adaptive(leaky("10/s", keyed))
	policy.PausedKeys = []string{"paused"}
	r := newRig(t, bySubject, policy)
	r.answer = func(s sent) message.Answer {
		return map[string]message.Answer{"sound": {Outcome: message.Delivered}, "throttled": {Outcome: message.Throttled, Wait: time.Hour}}[s.key]
	}
	for _, key := range []string{"sound", "paused", "throttled", "down"} {
		r.publish(key, 100)
	}
	r.run(5 * time.Second)
	report := r.route.Report(r.now)
	want(t, "cause", report.Cause, Pacing)
	want(t, "lines", report.LinesIn, [lineStates]int{LineSound: 1, LinePaused: 1, LineThrottled: 1, LineDown: 1})
	r.run(time.Minute)
	want(t, "cause, once the sound key is done", r.route.Report(r.now).Cause, KeysHeld)
}

func TestAResetEndsWhatTheReceiverHoldsBack(t *testing.T) {
	for name, a := range map[string]message.Answer{
		"a pause":           {Outcome: message.Throttled, Wait: time.Hour},
		"the route's pause": {Outcome: message.Throttled, Wait: time.Hour, WholeRoute: true},
		"an outage":         {Outcome: message.Outage},
		"a backoff":         failed,
	} {
		policy := policyOf()
		policy.Backoff, policy.MaxBackoff, policy.SeparateReceivers = time.Hour, time.Hour, true
		r := newRig(t, bySubject, policy)
		r.answer = when(func(s sent) bool { return s.at < time.Second }, a)
		r.publishOver(1000, 1000)
		r.run(2 * time.Second)
		r.route.Reset(new("k7"), r.now)
		r.run(ms)
		if !a.WholeRoute {
			want(t, name+": delivered for one key", r.count(""), 1)
		}
		r.route.Reset(nil, r.now)
		r.run(ms)
		want(t, name+": delivered", r.count(""), 1000)
		want(t, name+": values left", r.state.Values.Len(), 0)
	}
}

func TestABatchKeepsItsMembers(t *testing.T) {
	for name, c := range map[string]struct {
		answer message.Answer
		crash  bool
	}{
		"after a failure":             {failed, false},
		"after a refusal":             {throttled, false},
		"after an outage":             {message.Answer{Outcome: message.Outage}, false},
		"after a failure and a crash": {failed, true},
		"after a crash in its call":   {message.Answer{Outcome: message.Delivered}, true},
	} {
		for _, shape := range []Shape{{}, {Ordered: true}, bySubject} {
			r := newRig(t, shape, batching(10, leaky("10/s")))
			r.window, r.answer = 16, when(func(sent) bool { return len(r.sent) == 1 }, c.answer)
			if c.answer.Outcome == message.Delivered {
				r.latency = time.Second
			}
			r.publish("a", 3)
			r.run(1100 * ms)
			r.publish("a", 40)
			r.run(300 * ms)
			if c.crash {
				r.crash()
			}
			r.run(time.Minute)
			calls := r.callsFor(1)
			if len(calls) < 2 {
				t.Fatalf("%s, %+v: the batch was sent %d times", name, shape, len(calls))
			}
			wantAll(t, fmt.Sprintf("%s, %+v", name, shape), calls[1].sequences, []uint64{1, 2, 3})
			want(t, "batches left", len(r.route.notes.batches), 0)
		}
	}
}

func TestOnlyTheItemsThatABatchsAnswerNamesFail(t *testing.T) {
	for outcome, calls := range map[message.Outcome][]int{message.Rejected: {4}, message.Failed: {4, 2}} {
		r := newRig(t, Shape{}, batching(4))
		r.answer = when(func(s sent) bool { return s.at == 0 }, message.Answer{Outcome: outcome, Only: []int{1, 3}})
		r.publish("a", 4)
		r.run(time.Minute)
		wantAll(t, "sizes", sizes(r.sent), calls)
		want(t, "delivered", r.count(""), 2*len(calls))
	}
}

func TestBatchesThatFailInPartAreNoOutage(t *testing.T) {
	r := newRig(t, Shape{}, batching(4, leaky("10/s")))
	r.answer = func(s sent) message.Answer {
		if i := slices.IndexFunc(s.sequences, func(sequence uint64) bool { return sequence%4 == 0 }); i >= 0 {
			return message.Answer{Outcome: message.Failed, Only: []int{i}}
		}
		return message.Answer{Outcome: message.Delivered}
	}
	r.publish("a", 400)
	r.run(40 * time.Second)
	want(t, "delivered", r.count(""), 300)
	want(t, "exhausted", r.count(message.ReasonRetriesExhausted), 100)
}

func TestACallThatMayHaveActedIsRememberedAcrossARestart(t *testing.T) {
	r := newRig(t, Shape{}, policyOf())
	r.window = 10
	r.answer = always(message.Answer{Outcome: message.Failed, MayHaveActed: true})
	r.publish("a", 1)
	r.run(100 * ms)
	r.crash()
	r.answer = always(message.Answer{Outcome: message.Rejected})
	r.run(time.Minute)
	want(t, "it may have acted", r.ended[0].MayHaveActed(), true)
}

func TestANoteOfFormat1IsRewritten(t *testing.T) {
	state := checkpoint.New()
	state.Restore(stored.Entry{Key: "n\x0e\xd0\x0f", Value: []byte("\x04\xa0\x1f\x08rejected HTTP 400")})
	n := restoreNotes(&state.Values)
	it := &Item{Message: message.Message{Sequence: 7, Published: time.Unix(0, 1000)}}
	n.recall(it)
	want(t, "attempts", it.Attempts, 2)
	want(t, "next attempt", it.retryAt(), 2000)
	want(t, "disposition", *it.Disposition, Disposition{Reason: message.ReasonRejected, Detail: "HTTP 400"})
	want(t, "format 2", state.Values.Get("m\x0e\xd0\x0f"), "\x04\xa0\x1f\x00\x02rejected HTTP 400")
	want(t, "values", state.Values.Len(), 1)
}

func TestALineKeepsItsRateWhileAFewOfItsMessagesHang(t *testing.T) {
	for _, shape := range []Shape{{}, bySubject} {
		r := newRig(t, shape, adaptive(leaky("100/s")))
		hangs := func(s sent) bool { return s.sequences[0]%50 == 0 }
		r.answer = when(hangs, failed)
		r.callTime = func(s sent) time.Duration {
			if hangs(s) {
				return 30 * time.Second
			}
			return 5 * ms
		}
		r.publish("a", 13_000)
		r.run(2 * time.Minute)
		wantBetween(t, "calls with the key "+shape.Key, len(r.sent), 11_640, 12_001)
	}
}
