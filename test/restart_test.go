package test

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// quotas has, for each algorithm that can burst, a limit of 10 that does not refill during a test.
var quotas = map[string]string{
	"token_bucket":   "token_bucket 10/week burst = 10",
	"sliding_window": "sliding_window 10/week margin = '0s'",
	"fixed_window":   "fixed_window 10/week align = 'first_message'",
}

func TestSpendingOutlastsEveryChangeButANewKey(t *testing.T) {
	t.Parallel()
	for name, quota := range quotas {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const other = "leaky_bucket 100/s"
			r := newRig(t)
			w := r.start(routeOn("r", limits(quota, other)))
			r.publish("jobs.r.a", 4)
			w.awaitOutcomes(4, 0, 0)
			r.reload(w, routeOn("r", limits(other, quota)))
			r.publish("jobs.r.b", 2)
			w.awaitOutcomes(6, 0, 0)
			w.stop()
			quota = strings.ReplaceAll(quota, "10", "8")
			w.write("shaper.toml", r.file(routeOn("r", limits("sliding_window 500/s", quota, other))))
			w.start()
			r.publish("jobs.r.c", 30)
			r.api.settleAt("/", 8)
			r.reload(w, routeOn("r", limits(quota+", "+perKey)))
			wantEachOnce(t, r.api.settleAt("/", 16), 16)
		})
	}
}

func TestSpendingOutlastsANewPeriodNameOrAlgorithm(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("sliding_window 3/day", "sliding_window 100/s")))
	r.publish("jobs.r.a", 20)
	r.api.await(3)
	for _, changed := range [][]string{
		{"sliding_window 200/2s", "sliding_window 3/2d"},
		{"sliding_window 3/2d name = 'quota'"},
		{"sliding_window 3/2d name = 'renamed', cost = 1, margin = '1s'"},
		{"token_bucket 3/2d burst = 3"},
	} {
		r.reload(w, routeOn("r", limits(changed...)))
		t.Log(changed)
		r.api.settleAt("/", 3)
	}
}

func TestCrashLoopWastesLittleOfAQuotaAndNeverExceedsIt(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const quota, crashes = 300, 3
	r := newRig(t)
	r.flood(2*quota, "jobs.r.a", "jobs.r.b")
	w := newWorker(t, r.file(routeOn("r", limits(fmt.Sprintf("sliding_window %d/day %s", quota, perKey), "leaky_bucket 300/s"))))
	for range crashes {
		w.start()
		r.api.await(len(r.api.Calls()) + 60)
		w.kill()
	}
	w.start()
	for _, key := range []string{"/r/a", "/r/b"} {
		// Each crash can waste 1%, and cut off a call that was charged.
		r.api.awaitTo(key, quota-crashes*(quota/100+1))
	}
	time.Sleep(time.Second)
	wantWindow(t, r.api.to("/r/a"), quota, time.Hour)
	wantWindow(t, r.api.to("/r/b"), quota, time.Hour)
}

func TestCrashGivesAShortLimitNoSecondBurst(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.flood(10, "jobs.r.a", "jobs.r.b")
	w := r.start(routeOn("r", limits("sliding_window 5/6s "+perKey)))
	r.api.await(10)
	w.kill()
	w.start()
	wantWindow(t, r.api.awaitTo("/r/a", 6), 5, 6*time.Second)
}

func TestCleanRestartRepeatsNothingAndKeepsOrderAndPace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.answerByTry(func(call, int) int { time.Sleep(10 * time.Millisecond); return 200 })
	r.flood(60, "jobs.r.a", "jobs.r.b")
	w := r.start(routeOn("r", "ordered = true", perKey, limits("token_bucket 20/s burst = 20, "+perKey)))
	for _, calls := range []int{45, 70, 90} {
		r.api.await(calls)
		w.stop()
		w.start()
	}
	r.awaitAcked()
	wantEachOnce(t, r.api.Calls(), 120)
	wantRising(t, r.api.to("/r/a"), 60)
	wantBucket(t, r.api.to("/r/a"), 20, 50*time.Millisecond)
}

func TestFreshBudgetsLeaveNATS(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const keys = 3000
	r := newRig(t)
	w := r.start(routeOn("r", limits("sliding_window 1/12s "+perKey)))
	r.flood(1, numbered("jobs.r.k", keys)...)
	w.awaitOutcomes(keys, 0, 0)
	if stored := r.held("SHAPER_STATE").Bytes; stored < 5*keys {
		t.Fatalf("%d bytes cannot hold the budgets", stored)
	}
	w.until("the budgets are forgotten", func() bool { return w.route("r").Limits[0].Budgets == 0 })
	w.until("the budgets leave NATS", func() bool { return r.held("SHAPER_STATE").Bytes < keys })
}

func TestOverflowIsJudgedOnceAcrossRestarts(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*worker){"stop": (*worker).stop, "crash": (*worker).kill} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			route := func(rate string) string {
				return routeOn("r", limits("sliding_window 200/day overflow = 'dead_letter'", "leaky_bucket "+rate))
			}
			w := r.start(route("1/h"))
			r.flood(210, "jobs.r.a")
			r.awaitLetters(10, "overflow")
			end(w)
			r.publish("jobs.r.late", 5)
			w.write("shaper.toml", r.file(route("1000/s")))
			w.start()
			// Those that had got in stay in, though a crash may leave two of them waiting for tomorrow.
			r.api.awaitTo("/r/a", 198)
			for _, letter := range r.awaitLetters(15, "overflow") {
				if n := numberOf(call{Body: string(letter.Data)}); letter.Header.Get("Shaper-Subject") == "jobs.r.a" && n <= 200 {
					t.Errorf("message %d overflowed after it had got in", n)
				}
			}
		})
	}
}

func TestLoweredRateDropsNoBacklog(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for name, lower := range map[string]func(r *rig, w *worker, routes string){
		"reload":   (*rig).reload,
		"rate set": func(_ *rig, w *worker, _ string) { w.run("rate", "set", "r", "10/s") },
		"restart": func(r *rig, w *worker, routes string) {
			w.stop()
			w.write("shaper.toml", r.file(routes))
			w.start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			route := func(rate string) string { return routeOn("r", limits("sliding_window "+rate+" overflow = 'drop'")) }
			w := r.start(route("100000/s"))
			w.run("pause", "r")
			r.flood(2*overWindow, "jobs.r.a") // so that some are first read at the lower rate
			lower(r, w, route("10/s"))
			w.run("resume", "r")
			wantWindow(t, r.api.awaitTo("/", 15), 10, time.Second)
			w.run("rate", "set", "r", "50000/s")
			w.awaitOutcomes(2*overWindow, 0, 0)
		})
	}
}

func TestLoweredRateDropsNothingThatKeepsToIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	routes := func(rate, size string) string {
		return routeOn("token", limits("token_bucket "+rate+" overflow = 'drop', burst = "+size)) +
			routeOn("leaky", limits("leaky_bucket "+rate+" overflow = 'drop', capacity = "+size))
	}
	w := r.start(routes("1000/s", "500"))
	r.flood(400, "jobs.token.early", "jobs.leaky.early")
	w.awaitOutcomes(800, 0, 0)
	time.Sleep(time.Second) // both buckets are as new again
	r.reload(w, routes("10/s", "2"))
	for range 5 {
		r.flood(1, "jobs.token.late", "jobs.leaky.late")
		time.Sleep(200 * time.Millisecond)
	}
	w.awaitOutcomes(810, 0, 0)
}
