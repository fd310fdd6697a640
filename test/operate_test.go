package test

import (
	"net/http"
	"strings"
	"testing"
	"time"
)

func TestReloadsOfEveryKindSpareOtherRoutes(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	// A restart of the bystander would wait for its call, or cut it off and repeat it.
	r.api.Answer(func(_ http.ResponseWriter, c call) {
		if strings.HasPrefix(c.Path, "/bystander") {
			<-t.Context().Done()
		}
	})
	bystander := routeOn("bystander", `sink.timeout = "5m"`)
	w := r.start(bystander)
	r.publish("jobs.bystander.a", 1)
	r.api.await(1)
	r.flood(5000, "jobs.r.a")
	const pace, ordered = "leaky_bucket 100/s", "ordered = true"
	for _, routes := range []string{
		routeOn("r", ordered, limits(pace)),
		routeOn("r", ordered, limits(pace), perKey, "retry.attempts = 3", `source.ack_wait = "5s"`),
		routeOn("r", ordered, limits(pace), `sink.headers.New = "yes"`, `max_wait = "1h"`),
		strings.Replace(routeOn("r", ordered, limits(pace)), `name = "r"`, "name = 'renamed'\nid = 'r'", 1),
		"[[shared_limit]]\nname = 's'\nalgorithm = 'leaky_bucket'\nrate = '100/s'" + routeOn("r", ordered, `shared_limits = ["s"]`),
		"",
		strings.Replace(routeOn("r", ordered, limits(pace)), `"jobs.r.>"`, `"jobs.r.>", "jobs.more.>"`, 1),
	} {
		r.reload(w, routes+bystander)
		if routes != "" {
			r.api.await(len(r.api.Calls()) + 5)
		}
	}
	r.publish("jobs.more.a", 1)
	wantBucket(t, r.api.to("/r/"), 1, 10*time.Millisecond)
	r.reload(w, strings.Replace(routeOn("r"), `"jobs.r.>"`, `"jobs.r.>", "jobs.more.>"`, 1)+bystander)
	calls := r.api.settleAt("/r/", 5001)
	if len(byMessage(calls)) != 5000 { // the two subjects' first messages look alike
		t.Errorf("the calls were for %d different messages", len(byMessage(calls)))
	}
	r.api.settleAt("/bystander", 1)
}

func TestLimitIsAddedWhileACallHangs(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(_ http.ResponseWriter, c call) {
		if c.Path == "/r/a" {
			<-t.Context().Done()
		}
	})
	keys := []string{perKey, `sink.timeout = "5m"`}
	w := r.start(routeOn("r", keys...))
	r.publish("jobs.r.a", 1)
	r.api.await(1)
	r.reload(w, routeOn("r", append(keys, limits("sliding_window 3/day"))...))
	r.publish("jobs.r.b", 10)
	r.api.settleAt("/", 4)
}

func TestChangedSinkEndsEveryBackoff(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		if c.Header.Get("Authorization") == "" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	keys := []string{`retry.backoff = "5m"`, "sink.concurrency = 1"}
	w := r.start(routeOn("r", keys...))
	r.publish("jobs.r.a", 20)
	w.awaitMetric(1, "shaper_route_state", `state="outage"`)
	r.reload(w, routeOn("r", append(keys, `sink.headers.Authorization = "Bearer new"`)...))
	w.awaitOutcomes(20, 0, 0)
}

func TestPauseAndPurgeReachParkedMessages(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", perKey))
	w.run("pause", "r", "--key", "a")
	w.run("pause", "r", "--key", "b")
	r.flood(100, "jobs.r.b")
	r.parkAll(w)
	w.stop()
	w.start().run("purge", "r", "--key", "a", "--yes")
	r.publish("jobs.r.a", 3)
	w.awaitMetric(overWindow, "shaper_messages_total", `outcome="dropped"`)
	r.api.settleAt("/", 1)
	w.run("resume", "r", "--key", "a")
	r.api.settleAt("/", 4)
	w.run("resume", "r", "--key", "b")
	w.awaitOutcomes(103, overWindow, 0)
	r.awaitNothingParked()
}

func TestPurgeDropsWhatWaitsAnywhere(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("leaky_bucket 1/h "+perKey)))
	r.put("jobs.r.a", "", "Unused", "")
	r.parkAll(w)
	w.run("pause", "r")
	r.flood(3*overWindow, "jobs.r.b") // most stay in the source
	w.run("purge", "r", "--yes")
	w.awaitOutcomes(2, 4*overWindow, 0)
	r.awaitAcked()
	r.awaitNothingParked()
	r.publish("jobs.r.b", 1)
	w.run("resume", "r")
	r.api.settleAt("/", 3)
}

func TestPurgeOfAKeyReachesBehindAPausedBacklog(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", perKey))
	w.run("pause", "r")
	r.flood(overWindow, "jobs.r.keep", "jobs.r.drop")
	w.run("purge", "r", "--key", "drop", "--yes")
	w.stop()
	w.start().run("resume", "r")
	r.awaitAcked()
	wantEachOnce(t, r.api.awaitTo("/r/keep", overWindow), overWindow)
	r.api.settleAt("/", overWindow)
}

func TestRateForATimeAndAKeyLapses(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("leaky_bucket 1/h "+perKey)))
	r.publish("jobs.r.b", 5)
	r.parkAll(w)
	w.run("rate", "set", "r", "50/s", "--key", "a", "--for", "3s")
	lapsed := time.Now().Add(3 * time.Second)
	r.api.awaitTo("/r/a", 5)
	w.stop()
	w.start()
	time.Sleep(time.Until(lapsed) + time.Second)
	calls := r.api.to("/r/a")
	if late := calls[len(calls)-1].At.Sub(lapsed); late > lateness {
		t.Errorf("a call came %v after the rate had lapsed", late)
	}
	wantBucket(t, calls, 1, 20*time.Millisecond)
	r.api.settleAt("/r/b", 1)
}

func TestExpiredMessageIsChargedToNoLimit(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.publish("jobs.r.old", 5)
	time.Sleep(2 * time.Second)
	w := r.start(routeOn("r", limits("sliding_window 2/day"), `max_wait = "2s"`, `expired = "drop"`))
	r.publish("jobs.r.new", 3)
	w.awaitOutcomes(2, 6, 0)
	r.api.settleAt("/r/new", 2)
}

func TestReplayNeitherOverflowsNorExpiresNorReachesOtherRoutes(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	twin := strings.Replace(routeOn("twin"), "jobs.twin.>", "jobs.r.>", 1)
	r.flood(10, "jobs.r.a")
	time.Sleep(3 * time.Second)
	w := r.start(routeOn("r", limits("leaky_bucket 20/s capacity = 2"), `max_wait = "3s"`) + twin)
	w.awaitOutcomes(10, 0, 10)
	w.run("dlq", "replay")
	w.awaitOutcomes(20, 0, 10)
	wantEachOnce(t, r.api.Calls(), 20)
	wantBucket(t, r.api.to("/r/"), 1, 50*time.Millisecond)
	wantStableKeys(t, r.api.Calls())
}

func TestBacklogTakesNoMemory(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	backlog := 100_000
	if *soakLength > 0 {
		backlog = 1_000_000
	}
	for name, keys := range map[string]string{"in the source": "", "parked": " " + perKey} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			w := newWorker(t, r.file(routeOn("r", limits("leaky_bucket 10/s"+keys))))
			w.env = append(w.env, "GOGC=20")
			w.start()
			// The size at which the next collection starts follows the live heap.
			heap := func(published int) float64 {
				w.until("the backlog is seen", func() bool {
					route := w.route("r")
					return route.Backlog > int64(published-1000) && (keys == "" || route.Parked > int64(published-overWindow-1000))
				})
				return w.metric("go_memstats_next_gc_bytes")
			}
			r.flood(10_000, "jobs.r.a")
			small := heap(10_000)
			r.flood(backlog-10_000, "jobs.r.a")
			large := heap(backlog)
			t.Logf("the heap went from %.0f to %.0f bytes; %.0f are resident", small, large, w.metric("process_resident_memory_bytes"))
			if large > small+8<<20 {
				t.Error("the heap grew with the backlog")
			}
		})
	}
}
