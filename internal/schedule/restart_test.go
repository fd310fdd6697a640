package schedule

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/proptest"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

func TestNoSeriesOfCrashesExceedsALimit(t *testing.T) {
	proptest.Check(t, func(t *rapid.T) {
		count := rapid.SampledFrom([]int{1, 3, 40, 500}).Draw(t, "count")
		period := rapid.SampledFrom([]time.Duration{time.Second, 8 * time.Second, time.Minute}).Draw(t, "period")
		kind := rapid.SampledFrom([]algorithms.Kind{algorithms.LeakyBucket, algorithms.TokenBucket, algorithms.FixedWindow, algorithms.SlidingWindow}).Draw(t, "kind")
		limit, most := limitOf(kind, fmt.Sprintf("%d/%s", count, period), keyed), count
		switch kind {
		case algorithms.TokenBucket:
			limit.Config.Burst, most = int64(count), 2*count
		case algorithms.LeakyBucket:
			most += 1 + int(2*ms*time.Duration(count)/period)
		default:
		}
		r := newRig(t, Shape{}, policyOf(limit))
		for range 12 {
			r.publish("a", rapid.IntRange(0, count).Draw(t, "a"))
			r.publish("b", rapid.IntRange(0, 2*count).Draw(t, "b"))
			r.run(time.Duration(rapid.Int64Range(0, int64(period)).Draw(t, "run")))
			r.state.Tidy(r.now)
			if rapid.Bool().Draw(t, "clean") {
				r.stop()
			}
			r.start()
		}
		for _, key := range []string{"a", "b"} {
			got := peak(r.times(key), period)
			if kind == algorithms.FixedWindow {
				windows := map[time.Duration]int{}
				got = 0
				for _, at := range r.times(key) {
					windows[at/period]++
					got = max(got, windows[at/period])
				}
			}
			if got > most {
				t.Fatalf("key %s had %d calls in one period, and %d are allowed", key, got, most)
			}
		}
	})
}

func TestAStopWastesNothingAndACrashAtMostAHundredth(t *testing.T) {
	for _, c := range []struct {
		quota, first, least int
		clean               bool
	}{{1000, 333, 1000, true}, {1000, 333, 990, false}, {50, 20, 49, false}, {1000, 0, 1000, false}} {
		r := newRig(t, Shape{}, policyOf(limitOf(algorithms.FixedWindow, fmt.Sprint(c.quota, "/day"))))
		r.publish("a", c.first)
		if r.run(time.Second); c.clean {
			r.stop()
		}
		r.start()
		r.publish("a", c.quota)
		r.run(time.Hour)
		wantBetween(t, fmt.Sprintf("calls with %+v", c), len(r.sent), c.least, c.quota)
	}
}

func TestAQuotaIsUsedThoughItsWritesAreSlow(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(sliding("1000/day")))
	r.writeTime = 5 * time.Second
	r.publish("a", 30)
	r.run(time.Minute)
	want(t, "calls", len(r.sent), 30)
}

func TestQuotasKeepUpWithTheRateThoughWritesTakeLong(t *testing.T) {
	for _, c := range []struct {
		keys, perSecond int
		writeTime       time.Duration
		limits          []budget.Limit
	}{
		{1000, 1000, 20 * ms, []budget.Limit{leaky("1000/s"), sliding("100/day", keyed)}},
		{1000, 1000, 160 * ms, []budget.Limit{leaky("1000/s"), sliding("100/day", keyed)}},
		{10_000, 1000, 80 * ms, []budget.Limit{leaky("1000/s"), sliding("1/day", keyed)}},
		{1, 10, 80 * ms, []budget.Limit{leaky("10/s"), sliding("100/day")}},
		{20, 200, 40 * ms, []budget.Limit{leaky("10/s", keyed), sliding("100/day", keyed)}},
	} {
		r := newRig(t, Shape{}, policyOf(c.limits...))
		for n := range 10 * c.perSecond {
			r.publish(fmt.Sprint("k", n%c.keys), 1)
		}
		// The rig's own writes stop the clock. These take time while the scheduler works.
		r.unsaved = true
		var batch *checkpoint.Batch
		var savedAt Instant
		for range 8000 {
			if batch != nil && r.now >= savedAt {
				r.sched.Saved(r.state, batch, true, r.now)
				batch = nil
			}
			if r.run(ms); batch == nil && r.state.Urgent() {
				batch, savedAt = r.state.Batch(r.now), r.now+Instant(c.writeTime)
			}
		}
		started, _ := slices.BinarySearch(r.times(""), 4*time.Second)
		wantBetween(t, fmt.Sprintf("calls in 4 s with %d keys and writes of %v", c.keys, c.writeTime), len(r.sent)-started, 4*c.perSecond*97/100, 4*c.perSecond+c.keys)
	}
}

func TestExpiryGoesOnInAStreamWithAnOlderBacklog(t *testing.T) {
	policy := policyOf(leaky("1/s"))
	policy.MaxWait = 2 * time.Second
	r := newRig(t, Shape{}, policy)
	r.publish("a", 1)
	r.run(time.Second)
	r.stop()
	r.start()
	old := r.message("a")
	old.Published = old.Published.Add(-time.Hour)
	r.admit(old)
	r.publish("a", 10)
	r.run(time.Minute)
	want(t, "expired", r.count(message.ReasonExpired), 9)
}

func TestACrashDuringATopUpThatFollowsASlowWriteHidesNoCall(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(sliding("1000/m")))
	r.writeTime = 5 * time.Second
	r.save()
	r.writeTime = 0
	r.publish("a", 1)
	r.run(ms)
	// From here on, the top-up is stored but never answered.
	r.unanswered = true
	r.publish("a", 5)
	r.run(5 * time.Second)
	r.publish("a", 4)
	r.run(time.Second)
	want(t, "calls before the crash", len(r.sent), 10)

	r.unanswered = false
	r.start()
	r.publish("a", 3000)
	r.run(3 * time.Minute)
	want(t, "calls in the busiest minute", peak(r.times(""), time.Minute), 1000)
}

func TestALeakyBucketsLargeCostOutlastsACrash(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("10/s", costed)))
	r.publish("a", 1, "Cost", "600")
	r.run(0)
	r.start()
	r.publish("a", 1)
	r.run(time.Hour)
	wantAll(t, "calls", r.times(""), []time.Duration{0, time.Minute})
}

func TestSpendingFollowsALimitThroughChanges(t *testing.T) {
	quota, pace := sliding("10/h"), leaky("100/s")
	for name, c := range map[string]struct {
		limits []budget.Limit
		calls  int
	}{
		"reordered":              {[]budget.Limit{quota, pace}, 10},
		"raised":                 {[]budget.Limit{pace, sliding("15/h")}, 15},
		"lowered":                {[]budget.Limit{pace, sliding("5/h")}, 8},
		"reordered and changed":  {[]budget.Limit{sliding("12/2h"), leaky("50/s")}, 12},
		"another algorithm":      {[]budget.Limit{pace, bucket("10/h", 10)}, 10},
		"the other one removed":  {[]budget.Limit{quota}, 10},
		"a new key starts fresh": {[]budget.Limit{pace, sliding("10/h", keyed)}, 18},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Shape{}, policyOf(pace, quota))
			r.publish("a", 8)
			r.run(time.Second)
			r.stop()
			r.policy.Limits = c.limits
			r.start()
			r.publish("a", 50)
			r.run(time.Minute)
			want(t, "calls", len(r.sent), c.calls)
		})
	}
}

func TestALimitThatComesBackRemembers(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(leaky("100/s"), sliding("10/h")))
	r.publish("a", 8)
	for _, limits := range [][]budget.Limit{r.policy.Limits[:1], r.policy.Limits} {
		r.run(time.Second)
		r.stop()
		r.policy.Limits = limits
		r.start()
	}
	r.publish("a", 50)
	r.run(time.Minute)
	want(t, "calls", len(r.sent), 10)
}

func TestANewRateReachesWaitingMessagesAtOnce(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(sliding("5/s")))
	r.publish("a", 25)
	r.run(500 * ms)
	r.change(func(p *Policy) { p.Limits[0] = sliding("1/m") })
	r.run(2 * time.Second)
	want(t, "calls while slow", len(r.sent), 5)
	r.change(func(p *Policy) { p.Limits[0] = sliding("20/s") })
	r.run(0)
	want(t, "calls on the raise", len(r.sent), 25)
}

func TestTheJournalShrinksOnceBudgetsAreFresh(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(sliding("1/m", keyed, overflows)))
	for i := range 5000 {
		r.publish(fmt.Sprint("k", i), 1)
	}
	r.run(time.Second)
	wantBetween(t, "entries while spent", len(r.journal), 5000, 20_000)
	for range 100 {
		r.run(time.Second)
		r.state.Budgets.CaughtUp(r.now)
		r.state.Tidy(r.now)
	}
	want(t, "entries when fresh", len(r.journal), 2)
}

type storedEntry struct{ Key, Value []byte }

// fixtureRig has spent 2 of key a's 3 an hour, has key b paused for two hours, and has a message of
// key c that has used two attempts.
func fixtureRig(t *testing.T) (*rig, message.Message) {
	r := newRig(t, Shape{}, policyOf(sliding("3/h", keyed, overflows, func(l *budget.Limit) { l.Config.Margin = 250 * ms })))
	r.answer = func(s sent) message.Answer {
		return map[string]message.Answer{"a": {Outcome: message.Delivered}, "b": {Outcome: message.Throttled, Wait: 2 * time.Hour}, "c": {Outcome: message.Failed}}[s.key]
	}
	r.publish("a", 2)
	r.publish("b", 1)
	failing := r.message("c")
	r.admit(failing)
	r.state.SetMark([]byte("mark"))
	r.run(1100 * ms)
	r.stop()
	return r, failing
}

func TestAJournalOfFormat1Opens(t *testing.T) {
	const path = "testdata/ledger-1.json"
	r, failing := fixtureRig(t)
	var entries []storedEntry
	data, err := os.ReadFile(path)
	r.must(err)
	r.must(json.Unmarshal(data, &entries))
	r.journal, r.sent, r.ended = nil, nil, nil
	for _, e := range entries {
		r.journal = append(r.journal, stored.Entry{Key: string(e.Key), Value: e.Value})
	}
	r.start(failing)
	r.publish("a", 3)
	r.publish("b", 1)
	r.run(90 * time.Minute)
	want(t, "mark", string(r.state.Mark()), "mark")
	wantAll(t, "calls for a, b and c", []int{len(r.times("a")), len(r.times("b")), len(r.times("c"))}, []int{1, 0, 1})
	want(t, "overflow", r.count(message.ReasonOverflow), 2)
	want(t, "exhausted", r.count(message.ReasonRetriesExhausted), 1)
}

func FuzzRestore(f *testing.F) {
	r, _ := fixtureRig(&testing.T{})
	for _, e := range r.journal {
		f.Add(e.Key, e.Value)
	}
	f.Fuzz(func(t *testing.T, key string, value []byte) {
		g := checkpoint.New()
		for _, e := range append(slices.Clone(r.journal), stored.Entry{Key: key, Value: value}) {
			g.Restore(e)
		}
		if g.Resume(r.policy.Limits, r.now) != nil {
			return
		}
		NewRoute(r.route.classifier, g, nil, 0)
		if batch := g.Batch(r.now); batch.Entries[0].Key != "h" {
			t.Fatalf("a snapshot starts with %q", batch.Entries[0].Key)
		}
	})
}
