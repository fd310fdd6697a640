package test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestEveryValueIsAKeyOfItsOwn(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	long := strings.Repeat("k", 200_000)
	keys := []string{"", " ", "a", "A", "a.b", "*", ">", "a b", `a\u0000`, `a\r\nb`, "\xff", "\xfe", "é", `e\u0301`, long + "1", long + "2"}
	w := r.start(routeOn("r", limits(`sliding_window 1/day key = "{json.k}"`)))
	for n := range 2 {
		for _, key := range keys {
			r.put("jobs.r.a", fmt.Sprintf(`{"n":%d,"k":"%s"}`, n+1, key))
		}
	}
	r.api.settleAt("/", len(keys))
	w.stop()
	w.start().awaitMetric(float64(len(keys)), "shaper_backlog")
	wantNumbers(t, r.api.settleAt("/", len(keys)), slices.Repeat([]int{1}, len(keys))...)
	if status := w.run("status", "r"); len(status) > 20_000 || strings.ContainsAny(status, "\x00\r") {
		t.Errorf("status prints keys as they are, in %d bytes", len(status))
	}
	w.run("purge", "r", "--key", "", "--yes")
	w.awaitMetric(float64(len(keys)-1), "shaper_backlog")
}

func TestKeysOfTwoLimitsDoNotRunTogether(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits(`leaky_bucket 1/h key = "{header.A}"`, `leaky_bucket 1/h key = "{header.B}"`)))
	want := 0
	for _, between := range []string{"", "/", ".", "|", ",", ":", " "} {
		left, right := fmt.Sprint("l", want), fmt.Sprint("r", want)
		for range 2 {
			r.put("jobs.r.a", "", "a", left+between+"m", "b", right)
		}
		r.put("jobs.r.a", "", "a", left, "b", "m"+between+right)
		want += 2
	}
	r.api.settleAt("/", want)
}

func TestLinesTakeTurns(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", perKey, limits("leaky_bucket 200/s"), "sink.concurrency = 1"))
	w.run("pause", "r")
	for _, key := range numbered("jobs.r.k", 3) {
		r.flood(30, key)
	}
	w.awaitMetric(3, "shaper_lines")
	w.run("resume", "r")
	for round := range slices.Chunk(r.api.await(90)[:60], 3) {
		wantNumbers(t, round, numberOf(round[0]), numberOf(round[0]), numberOf(round[0]))
	}
}

func TestHigherPriorityPassesABacklog(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.flood(overWindow, "jobs.r.low")
	w := r.start(routeOn("r", perKey, `priority = "{header.Priority|0}"`, limits("leaky_bucket 1/h"), "sink.concurrency = 1"))
	for _, priority := range []string{"-1", "1", "1", "9", "9", "5", "many"} {
		r.put("jobs.r.p"+priority, `{"n":`+priority+`}`, "Priority", priority)
	}
	r.awaitLetters(1, "bad_message")
	w.run("rate", "set", "r", "50/s")
	wantNumbers(t, r.api.await(8)[:8], 1, 9, 9, 5, 1, 1, 2, 3)
}

func TestHigherRouteGoesFirstAtASharedLimit(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	file := func(rate string) string {
		const shared = `shared_limits = ["vendor"]`
		return "[[shared_limit]]\nname = 'vendor'\nalgorithm = 'leaky_bucket'\nrate = '" + rate + "'" + routeOn("low", shared) + routeOn("high", shared, "priority = 1")
	}
	w := r.start(file("1/h"))
	r.publish("jobs.low.a", 20)
	r.api.await(1)
	r.publish("jobs.high.a", 20)
	w.until("the higher route to have messages", func() bool { return w.route("high").Totals.Received > 10 })
	r.reload(w, file("20/s"))
	// The lower route rightly has the turns in which the higher one is still connecting.
	if high, low := r.api.awaitTo("/high", 20), r.api.awaitTo("/low", 20); low[10].At.Before(high[19].At) {
		t.Error("the lower route did not wait")
	}
}

func TestConcurrencyIsBoundedForEachKey(t *testing.T) {
	t.Parallel()
	// With no cap for each key, a line's further calls always leave a slot for a new key.
	for keys, calls := range map[string]struct{ first, all int }{"sink.concurrency_per_key = 3": {3, 8}, "": {4, 7}} {
		t.Run(fmt.Sprint(calls.first), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			release := holdCalls(r.api)
			w := r.start(routeOn("r", perKey, "sink.concurrency = 8", keys))
			r.publish("jobs.r.a", 20)
			r.api.settleAt("/", calls.first)
			r.flood(20, "jobs.r.b", "jobs.r.c")
			r.api.settleAt("/", calls.all)
			if route := w.route("r"); route.State != "saturated" || route.HeldBy == "" {
				t.Errorf("the route is %s, held by %q", route.State, route.HeldBy)
			}
			release()
			w.awaitOutcomes(60, 0, 0)
		})
	}
}

func TestSharedLimitHasABudgetForEachKey(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	const shared = `shared_limits = ["vendor"]`
	w := r.start(`
[[shared_limit]]
name = "vendor"
algorithm = "sliding_window"
rate = "3/day"
override = [{ key = "big", rate = "5/day" }]
` + perKey + routeOn("r", shared) + routeOn("s", shared))
	r.flood(4, "jobs.r.a", "jobs.s.a", "jobs.r.b", "jobs.r.big", "jobs.s.big")
	r.api.settleAt("/", 11)
	w.stop()
	w.start()
	r.flood(1, "jobs.s.b", "jobs.s.c")
	r.api.awaitTo("/s/c", 1)
	r.api.settleAt("/", 12)
	if big := len(r.api.to("/r/big")) + len(r.api.to("/s/big")); big != 5 {
		t.Errorf("the overridden key had %d calls", big)
	}
}

func TestCostIsChargedAndCanBeTooHigh(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits(`sliding_window 10/day cost = "{json.n}"`)))
	for _, cost := range []int{11, 6, 4, 1} {
		r.put("jobs.r.a", fmt.Sprintf(`{"n":%d}`, cost))
	}
	r.awaitLetters(1, "cost_too_high")
	r.api.settleAt("/", 2)
	w.awaitMetric(1, "shaper_backlog")
}

func TestFullDeadLettersStopOnlyLinesThatNeedThem(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const bad = 2 * overWindow
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		if c.Path == "/r/bad" {
			w.WriteHeader(http.StatusBadRequest)
		}
	})
	file := func(size string) string { return "[dead_letter]\nmax_bytes = '" + size + "'" + routeOn("r", perKey) }
	w := r.start(file("16KiB"))
	r.flood(bad, "jobs.r.bad")
	w.until("status names the cause", func() bool { return strings.Contains(w.route("r").HeldBy, "dead letter") })
	r.publish("jobs.r.good", 20)
	r.api.awaitTo("/r/good", 20)
	if calls := len(r.api.to("/r/bad")); calls > bad/2 {
		t.Errorf("the line with no room for its letters went on, to %d calls", calls)
	}
	stored := r.held("SHAPER_DEAD").LastSeq
	w.run("dlq", "purge", "--yes")
	w.until("a purge makes room", func() bool { return r.held("SHAPER_DEAD").LastSeq > stored })
	r.reload(w, file("64MiB"))
	w.awaitOutcomes(20, 0, bad)
	wantEachOnce(t, r.api.to("/r/bad"), bad)
}

func TestKeyPassesAFloodThatOverflowsIntoFullDeadLetters(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	r.start("[dead_letter]\nmax_bytes = '16KiB'" + routeOn("r", limits("leaky_bucket 1/h capacity = 1, "+perKey)))
	r.flood(5*overWindow, "jobs.r.a")
	r.publish("jobs.r.b", 1)
	r.api.awaitTo("/r/b", 1)
	r.api.settleAt("/", 2)
}

func TestBatchesKeepToTheirLineAndIsolateABadMessage(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		if c.Path == "/r/a" && strings.Contains(c.Body, `{"n":7}`) {
			w.WriteHeader(http.StatusBadRequest)
		}
	})
	r.flood(overWindow, "jobs.r.a", "jobs.r.b")
	w := r.start(strings.Replace(routeOn("r", perKey, limits("leaky_bucket 20/s "+perKey), `sink.batch = { size = 100, wait = "50ms" }`), "{subject.3+}", "{key}", 1))
	w.awaitOutcomes(2*overWindow-1, 0, 1)
	wantContains(t, string(r.awaitLetters(1, "rejected")[0].Data), `{"n":7}`)
	calls, sent := r.api.to("/r/b"), 0
	for _, c := range calls {
		sent += strings.Count(c.Body, "{")
	}
	if sent != overWindow || len(calls) > overWindow/50 {
		t.Errorf("b's messages went as %d in %d calls", sent, len(calls))
	}
	wantBucket(t, r.api.to("/r/a"), 1, 50*time.Millisecond)
}
