package budget

import (
	"fmt"
	"testing"
	"time"
	"unsafe"
)

// breaks are the ways in which a timeline may be interrupted.
func TestALongerWindowAfterACrashCountsTheCallsOfAQuickLimit(t *testing.T) {
	t.Parallel()
	for _, quick := range []Limit{sliding("30/3s"), sliding("10/s"), leaky("10/s"), bucket("10/s", 20)} {
		r := newRig(t, quick)
		var before int
		for range 100 {
			before += len(r.send("", 30, 300*ms))
			r.wait(0)
			r.save()
		}
		r.limits = []Limit{sliding("500/m")}
		r.crash()
		// The crash may cost four seconds of the old rate, and its burst.
		if all := before + len(r.send("", 500, 20*time.Second)); all > 500 || all < 500-40-30 {
			t.Errorf("after %s, the minute had %d calls", describe(quick.Config), all)
		}
	}
}

var breaks = map[string]func(*rig){"running": func(*rig) {}, "restart": (*rig).restart, "crash": (*rig).crash}

func TestAQuotaThatReturnsRemembersWhatWasSpentBeforeAndMeanwhile(t *testing.T) {
	for name, interrupt := range breaks {
		for _, quota := range []Limit{fixed("100/day", keyed), fixed("100/day", keyed, fromFirst), sliding("100/day", keyed), bucket("100/day", 100, keyed)} {
			for _, away := range []Limit{ordered(quota, "100/s"), orderedFor(quota, "a", "100/s"), leaky("100/s", keyed)} {
				r := newRig(t, quota)
				r.send("a", 30, 0)
				r.wait(time.Minute)
				r.change(away)
				r.send("a", 20, time.Second)
				r.send("new", 10, time.Second)
				r.wait(time.Minute)
				interrupt(r)
				r.wait(time.Minute)
				r.change(quota)
				what := fmt.Sprintf("%s, %s, away under %+v", name, quota.Config.Kind, away)
				// A crash wastes the credit that was written ahead: at most twice what was just spent.
				waste := map[string]int{"crash": 2}[name]
				wantBetween(t, what, r.flood("a", time.Second), 50-20*waste, 50)
				wantBetween(t, what+", a new key", r.flood("new", time.Second), 90-10*waste, 90)
			}
		}
	}
}

func TestARemovedLimitCountsWhatLeftWhileItWasAway(t *testing.T) {
	pace, quota := leaky("100/s", keyed), fixed("100/day")
	r := newRig(t, pace, quota)
	r.send("a", 30, time.Second)
	r.change(pace)
	r.send("b", 20, time.Second)
	r.restart()
	r.change(quota, pace)
	want(t, "calls", r.flood("c", time.Minute), 50)
}

func TestANewAlgorithmOrPeriodGivesNoFreshBudget(t *testing.T) {
	for name, interrupt := range breaks {
		for _, c := range []struct{ from, to Limit }{
			{leaky("600/m"), sliding("600/m")},
			{leaky("600/m", keyed), fixed("600/m", keyed)},
			{sliding("600/m"), leaky("600/m")},
			{fixed("600/m"), bucket("600/m", 10)},
		} {
			r := newRig(t, c.from)
			calls := r.flood("a", 16*time.Second)
			interrupt(r)
			r.change(c.to)
			calls += r.flood("a", 43*time.Second)
			wantBetween(t, fmt.Sprint(name, ", ", c.from.Config.Kind, " to ", c.to.Config.Kind), calls, 580, 610)
		}
	}
	r := newRig(t, sliding("10/s"))
	calls := r.flood("", 10*time.Minute)
	r.change(fixed("10000/day"))
	want(t, "calls in the day", calls+r.flood("", time.Hour), 10_000)

	r = newRig(t, sliding("600/m"))
	r.flood("", time.Second)
	r.change(leaky("1000/s"))
	r.change(leaky("600/m"))
	want(t, "calls after passing through a fast rule", r.flood("", 58*time.Second), 0)
}

func TestAChangeHoldsARouteNoLongerThanItMust(t *testing.T) {
	for _, c := range []struct {
		from, to Limit
		most     time.Duration
	}{
		{leaky("1000/s"), leaky("10/s"), 101 * ms},
		{bucket("1000/s", 1000), bucket("10/s", 10), 101 * ms},
		{bucket("1000/s", 1000), leaky("10/s"), 101 * ms},
		{sliding("1000/s"), leaky("10/s"), 1101 * ms},
		{leaky("1/m"), leaky("50/s"), 20 * ms},
		{fixed("100/day"), fixed("1/s"), time.Second},
	} {
		r := newRig(t, c.from)
		r.flood("", 3*time.Second)
		r.change(c.to)
		want(t, fmt.Sprintf("calls soon after %+v", c), len(r.send("", 1, c.most)), 1)
	}
	r := newRig(t, fixed("1000/day"))
	r.flood("", time.Second)
	r.change(leaky("10/day"))
	r.change(leaky("1000/s"))
	want(t, "calls soon after a raise that follows a cut", len(r.send("", 1, time.Second)), 1)

	r = newRig(t, fixed("1000/day"))
	for range 900 {
		r.wait(90 * time.Second)
		r.send("", 1, 0)
	}
	r.change(leaky("1000/day"))
	want(t, "calls soon after an evenly used quota became a bucket", len(r.send("", 1, 30*time.Minute)), 1)
}

func TestAnOrderedRateDoesNotMakeLimitsTradeBudgets(t *testing.T) {
	pace, quota := sliding("10/s"), sliding("20/day")
	pace.ID, quota.ID = "pace", "quota"
	r := newRig(t, pace, quota)
	limiter := r.set.Limiter(1)
	r.change(ordered(quota, "10/s"), ordered(pace, "20/day"))
	want(t, "the quota's limiter", r.set.Limiter(0), limiter)
}

func TestAKeysOwnRuleLiesBetweenOrdersAndTheFile(t *testing.T) {
	file := bucket("10/s", 10, keyed)
	r := newRig(t, file)
	r.setRule("a", KeyRule{Rate: rate("5/s"), Burst: 3})
	for _, c := range []struct {
		limit Limit
		rate  string
	}{{file, "5/s"}, {ordered(file, "2/s"), "2/s"}, {orderedFor(file, "a", "7/s"), "7/s"}, {orderedFor(file, "b", "7/s"), "5/s"}} {
		r.change(c.limit)
		got := r.set.Limiter(0).Rule("a").Config()
		want(t, "rule", fmt.Sprint(got.Rate, got.Burst), c.rate+" 3")
	}
	if r.set.Limiter(0).SetRule("a", KeyRule{Capacity: 4}, r.now) == nil {
		t.Error("a token bucket took a capacity")
	}
	r.setRule("a", KeyRule{})
	want(t, "the rule once it is cleared", r.set.Limiter(0).Rule("a").Config(), file.Config)
}

func TestSpendingUnderAKeysOwnRuleWaitsForThatRule(t *testing.T) {
	for name, interrupt := range breaks {
		r := newRig(t, fixed("10/s", keyed))
		own := KeyRule{Rate: rate("50/day")}
		r.setRule("a", own)
		r.send("a", 30, 0)
		for range 2 {
			interrupt(r)
			r.wait(time.Hour)
		}
		r.setRule("a", own)
		wantBetween(t, name, r.flood("a", time.Hour), 19, 20)
		r.setRule("a", KeyRule{Rate: rate("60/day")})
		want(t, name+", calls after a raise", r.flood("a", time.Hour), 10)
	}
}

func TestManyKeysShareRulesAndChangeAlone(t *testing.T) {
	want(t, "a budget fits in 128 bytes", unsafe.Sizeof(Budget{}) <= 128, true)
	file := fixed("100/day", keyed)
	r := newRig(t, file)
	for n := range 5000 {
		r.setRule(fmt.Sprint(n), KeyRule{Rate: rate(fmt.Sprint(1+n%3, "/day"))})
		r.send(fmt.Sprint(n), 1, 0)
	}
	want(t, "rules", len(r.set.Limiter(0).ruleCache), 4)
	r.written = 0
	r.change(orderedFor(file, "7", "9/day"))
	r.setRule("8", KeyRule{Rate: rate("5/day")})
	r.save()
	want(t, "entries written for an order and a rule", r.written, 3)
	r.restart()
	want(t, "what is left under the order", r.remaining("7"), 8)
}

func TestARefundGoesOnlyToWhatWasCharged(t *testing.T) {
	for _, limit := range []Limit{fixed("100/m", adjusted), fixed("100/m", adjusted, fromFirst), sliding("100/m", adjusted), bucket("100/m", 100, adjusted)} {
		r := newRig(t, limit)
		l, kind, first := r.set.Limiter(0), string(limit.Config.Kind), r.now
		r.call("", 60, r.now)
		r.call("", 30, r.now)
		l.Adjust("", first, -40, r.now)
		want(t, kind+" after a refund", r.remaining(""), 50)

		r.wait(70 * time.Second)
		r.call("", 90, r.now)
		l.Adjust("", first, -20, r.now)
		want(t, kind+" after a late refund", r.remaining(""), 10)
	}
	r := newRig(t, sliding("100/m", adjusted))
	r.call("", 60, r.now)
	r.wait(30 * time.Second)
	r.call("", 30, r.now)
	r.set.Limiter(0).Adjust("", epoch, -50, r.now)
	want(t, "at once", r.remaining(""), 60)
	r.wait(31 * time.Second)
	want(t, "once the refunded call has left the window", r.remaining(""), 70)
}

func TestADebtOutlastsARestart(t *testing.T) {
	for name, interrupt := range breaks {
		for _, limit := range []Limit{bucket("100/s", 100, adjusted), leaky("100/s", adjusted), sliding("6000/m", adjusted)} {
			r := newRig(t, limit)
			r.call("", 100, r.now)
			r.set.Limiter(0).Adjust("", r.now, 6000, r.now)
			r.save()
			interrupt(r)
			what := name + ", " + string(limit.Config.Kind)
			want(t, what+", calls while in debt", r.flood("", 59*time.Second), 0)
			want(t, what+", calls after", len(r.send("", 1, 3*time.Second)), 1)
		}
	}
}

func TestStatusAndFinishAgreeWithWhatThenHappens(t *testing.T) {
	for _, limit := range []Limit{leaky("10/s", keyed), bucket("10/m", 20, keyed), fixed("10/m", keyed), fixed("10/m", keyed, fromFirst), sliding("10/m", keyed)} {
		for _, total := range []int{1, 4, 7, 14, 45} {
			r := newRig(t, limit)
			l, what := r.set.Limiter(0), fmt.Sprint(limit.Config.Kind, " ", total)
			l.Status("unknown", r.now)
			want(t, "budgets after a status", l.Len(), 0)
			for range 2 {
				r.now += Instant(7 * time.Second)
				r.send("a", 3, time.Second)
			}
			status, finish := l.Status("a", r.now), l.Finish("a", int64(total), 1, r.now)
			want(t, what+": whole when fresh", l.Status("a", status.FreshAt).Remaining, l.Status("unknown", r.now).Remaining)
			atOnce := len(r.send("a", total, 0))
			want(t, what+": at once", int64(atOnce), min(status.Remaining, int64(total)))
			r.send("a", total-atOnce, time.Hour)
			want(t, what+": time", r.now, finish.At)
		}
	}
}

func TestKeysAreForgottenWhileTheJournalCannotBeWritten(t *testing.T) {
	for _, answered := range []bool{true, false} {
		r := newRig(t, leaky("10/s", keyed, overflows, func(l *Limit) { l.Config.Capacity = 5 }))
		l, most := r.set.Limiter(0), 0
		for n := range 100_000 {
			r.set.Observe(uint64(n+1), r.now)
			r.set.Meter([]Spend{{l.Budget(fmt.Sprint(n)), 1}})
			r.call(fmt.Sprint(n), 1, r.now)
			if n%2000 != 0 {
				continue
			}
			if answered {
				r.set.Saved(r.set.Batch(r.now), false, r.now)
			}
			r.wait(500 * ms)
			most = max(most, l.Len(), len(r.set.pending.budgets))
		}
		wantBetween(t, "the most budgets", most, 2000, 12_000)
	}
}

func TestASnapshotMissesNoBudgetThoughOthersAreForgotten(t *testing.T) {
	r := newRig(t, sliding("1/m", keyed))
	for n := range 12_000 {
		if n == 6000 {
			r.now += Instant(30 * time.Second)
		}
		r.send(fmt.Sprint(n), 1, 0)
	}
	r.now += Instant(40 * time.Second)
	r.set.Close()
	r.journal = nil
	for ; r.set.Dirty(); r.wait(0) {
		batch := r.set.Batch(r.now)
		r.journal = append(r.journal, batch.Entries...)
		r.set.Saved(batch, true, r.now)
	}
	r.crash()
	want(t, "budgets", r.set.Limiter(0).Len(), 6000)
}

func TestOnlyAStepOfTheClockKeepsMessagesYoung(t *testing.T) {
	const hour = Instant(time.Hour)
	r := newRig(t, leaky("1/s"))
	r.set.Observe(1, r.now)
	r.set.Observe(2, r.now-hour)
	r.wait(0)
	want(t, "the shift after a step back", r.set.ClockShift(), hour)
	r.set.Observe(3, r.now)
	r.wait(0)
	want(t, "the shift once the clock is right again", r.set.ClockShift(), 0)

	r.restart()
	r.set.Observe(10, r.now-hour)
	want(t, "the shift in a stream with an older backlog", r.set.ClockShift(), 0)
}

func TestLoweringAKeysOwnRuleCondemnsNoBacklog(t *testing.T) {
	r := newRig(t, sliding("1/s", keyed, overflows))
	r.setRule("a", KeyRule{Rate: rate("10/s")})
	r.wait(time.Second)
	r.setRule("a", KeyRule{Rate: rate("2/s")})
	for n, published := range []Instant{epoch, r.now + Instant(time.Second)} {
		admitted := 0
		for i := range 20 {
			r.set.Observe(uint64(20*n+i+1), published)
			if r.set.Meter([]Spend{{r.set.Limiter(0).Budget("a"), 1}}) == nil {
				admitted++
			}
		}
		want(t, "admitted", admitted, []int{10, 2}[n])
	}
}
