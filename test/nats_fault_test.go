package test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// awaitDistinct returns the calls to prefix, once they are for count different messages.
func (a *api) awaitDistinct(prefix string, count int) []call {
	a.t.Helper()
	natstest.Until(a.t, fmt.Sprint(count, " messages at ", prefix), func() bool { return len(byMessage(a.to(prefix))) >= count })
	return a.to(prefix)
}

// awaitTrouble waits for a warning or an error that matches a pattern.
func (w *worker) awaitTrouble(pattern string) {
	w.t.Helper()
	line := regexp.MustCompile(`"level":"(warn|error)".*` + pattern)
	w.until("a warning of "+pattern, func() bool { return line.MatchString(w.log()) })
}

func TestNewLeadersRepeatNothing(t *testing.T) {
	t.Parallel()
	r := &rig{t: t, nats: natstest.StartCluster(t)[0], api: newAPI(t)}
	r.nc, r.js = r.nats.Connect()
	natstest.Until(t, "a replicated stream", func() bool {
		_, err := r.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, Replicas: 3})
		return err == nil
	})
	r.publish("jobs.a.x", 300)
	r.start(routeOn("a", limits("leaky_bucket 50/s", "sliding_window 1000/h")))
	for i, group := range []string{
		"CONSUMER.LEADER.STEPDOWN.JOBS.shaper~a", "STREAM.LEADER.STEPDOWN.JOBS",
		"STREAM.LEADER.STEPDOWN.SHAPER_STATE", "STREAM.LEADER.STEPDOWN.KV_SHAPER_LEASES",
	} {
		r.api.await(30 * (i + 1))
		natstest.Until(t, group, func() bool {
			answer, err := r.nc.Request("$JS.API."+group, nil, time.Second)
			return err == nil && strings.Contains(string(answer.Data), `"success":true`)
		})
	}
	calls := r.api.settleAt("/", 300)
	wantEachOnce(t, calls, 300)
	wantBucket(t, calls, 1, 20*time.Millisecond)
	r.awaitAcked()
}

func TestDeletedConsumerSendsNoHistory(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.publish("jobs.a.x", 60)
	w := r.start(routeOn("a", limits("leaky_bucket 20/s")))
	r.api.await(20)
	must(t, r.js.DeleteConsumer(t.Context(), "JOBS", "shaper~a"))
	r.publish("jobs.a.y", 10)
	r.api.await(70)
	r.awaitAcked()

	w.stop()
	must(t, r.js.DeleteConsumer(t.Context(), "JOBS", "shaper~a"))
	r.publish("jobs.a.z", 10)
	w.start()
	calls := r.api.settleAt("/", 80)
	wantEachOnce(t, calls, 80)
	wantBucket(t, calls, 1, 50*time.Millisecond)
}

func TestDeletedSourceStreamIsNamedAndAwaited(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("a", limits("leaky_bucket 20/s")))
	r.publish("jobs.a.old", 10)
	r.api.await(10)
	must(t, r.js.DeleteStream(t.Context(), "JOBS"))
	w.awaitTrouble("no stream for jobs.a")
	w.awaitReady(false)

	// The new messages have the sequences of the old.
	r.createJobs()
	r.publish("jobs.a.new", 20)
	calls := r.api.settleAt("/", 30)
	wantEachOnce(t, calls, 30)
	wantStableKeys(t, calls)
	wantBucket(t, calls, 1, 50*time.Millisecond)
	w.awaitReady(true)
}

func TestOwnStoreDeletedUnderAWorker(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"SHAPER_STATE", "SHAPER_PARKED", "SHAPER_DEAD", "KV_SHAPER_LEASES", "KV_SHAPER_CONTROL"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			w := r.start(routeOn("a", limits("leaky_bucket 20/s")) + routeOn("quota", limits("sliding_window 3/h")) +
				routeOn("bad", `key = "{header.Missing}"`))
			r.publish("jobs.quota.x", 5)
			r.api.settleAt("/quota/", 3)
			r.publish("jobs.a.x", 60)
			r.api.awaitTo("/a/", 20)
			must(t, r.js.DeleteStream(t.Context(), name))

			r.put("jobs.bad.x", "")
			r.awaitLetters(1, "bad_message")
			calls := r.api.awaitDistinct("/a/", 60)
			wantBucket(t, calls, 1, 50*time.Millisecond)
			wantStableKeys(t, calls)
			if name != "KV_SHAPER_LEASES" { // which is as a crash
				wantEachOnce(t, calls, 60)
			}
			w.run("pause", "bad")
			w.until("the pause", func() bool { return w.route("bad").State == "paused" })

			// The quota has not been touched since, and must still be spent for the next worker.
			w.stop()
			w.start()
			r.put("jobs.a.y", "")
			r.api.awaitTo("/a/y", 1)
			r.api.settleAt("/quota/", 3)
		})
	}
}

func TestDeletedParkedMessagesAreReported(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("a", limits("leaky_bucket 1/h "+perKey)))
	r.flood(6000, "jobs.a.x")
	r.put("jobs.a.y", "")
	r.api.awaitTo("/a/y", 1)
	w.awaitParked()
	must(t, r.js.DeleteStream(t.Context(), "SHAPER_PARKED"))

	w.run("rate", "set", "a", "5000/s")
	w.awaitTrouble("parked messages have been deleted")
	r.put("jobs.a.x", "last")
	natstest.Until(t, "the line to go on", func() bool {
		return slices.ContainsFunc(r.api.Calls(), func(c call) bool { return c.Body == "last" })
	})
	w.awaitMetric(0, "shaper_backlog")
	calls := r.api.Calls()
	wantEachOnce(t, calls, len(calls))
}

func TestRollingDeployKeepsTheLimitInForce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	file := func(version, rate, quota string) string {
		return routeOn("a", limits("leaky_bucket "+rate, "sliding_window "+quota), fmt.Sprintf("sink.headers.Version = %q", version))
	}
	before, after := file("old", "40/s", "150/h"), file("new", "20/s", "200/h")+routeOn("added")
	r.publish("jobs.a.x", 300)
	r.publish("jobs.added.x", 5)
	old := []*worker{r.start(before), r.start(before)}
	for _, w := range old {
		r.api.awaitTo("/a/", min(len(r.api.to("/a/"))+30, 150))
		r.start(after)
		w.stop()
	}
	// What the old workers spent counts against the new quota.
	calls := r.api.settleAt("/a/", 200)
	wantEachOnce(t, calls, 200)
	wantBucket(t, calls, 1, 25*time.Millisecond)
	wantBucket(t, slices.DeleteFunc(calls, func(c call) bool { return c.Header.Get("Version") == "old" }), 1, 50*time.Millisecond)
	wantEachOnce(t, r.api.to("/added/"), 5)
}

func TestCoreRouteIsHandedOverWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	file := func(name string) string {
		return coreRoute("a", limits("leaky_bucket 100/s"), fmt.Sprintf("sink.headers.Worker = %q", name))
	}
	first := r.start(file("first"))
	r.start(file("second"))

	// Messages keep coming, faster than they leave, from before the handover until after it.
	sent := 0
	send := func() {
		sent++
		must(t, r.nc.Publish("live.a.x", fmt.Appendf(nil, `{"n":%d}`, sent)))
	}
	for range 100 {
		send()
	}
	r.api.await(10)
	first.signal(syscall.SIGTERM)
	natstest.Until(t, "the second worker", func() bool {
		send()
		return slices.ContainsFunc(r.api.Calls(), func(c call) bool { return c.Header.Get("Worker") == "second" })
	})
	if status := first.wait(); status != 0 {
		t.Errorf("the first worker exited with %d", status)
	}
	calls := r.api.settleAt("/", sent)
	wantEachOnce(t, calls, sent)
	wantBucket(t, calls, 1, 10*time.Millisecond)
}
