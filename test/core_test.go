package test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// coreRoute is routeOn with a core source on live.NAME.>.
func coreRoute(name string, keys ...string) string {
	return strings.Replace(routeOn(name, slices.Concat(keys, []string{`source.type = "core"`})...), `"jobs.`, `"live.`, 1)
}

// emit publishes count core messages of about 1 KiB, numbered from 1.
func (r *rig) emit(subject string, count int) {
	r.t.Helper()
	for n := range count {
		must(r.t, r.nc.Publish(subject, fmt.Appendf(nil, `{"n":%d,"text":"%01000d"}`, n+1, 0)))
	}
	must(r.t, r.nc.Flush())
}

func TestFullCoreRouteDropsTheLongestLinesNewest(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(coreRoute("r", perKey, "ordered = true", `source.max_bytes = "180KiB"`))
	w.run("pause", "r")
	r.emit("live.r.long", 300)
	r.emit("live.r.short", 10)
	w.awaitMetric(310, "shaper_received_messages_total")
	w.run("resume", "r")
	wantRising(t, r.api.awaitTo("/r/short", 10), 10)
	w.awaitMetric(310, "shaper_messages_total")
	kept := r.api.to("/r/long")
	if len(kept) < 50 || len(kept) > 90 {
		t.Errorf("%d of the long line were kept", len(kept))
	}
	wantRising(t, kept, len(kept))
	w.awaitOutcomes(10+len(kept), 300-len(kept), 0)
}

func TestAStopParksCoreMessagesForTheNextStart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(coreRoute("r", "ordered = true", limits("leaky_bucket 10/s")))
	r.emit("live.r.a", 200)
	w.awaitMetric(200, "shaper_received_messages_total")
	w.stop()
	if letters := r.held("SHAPER_DEAD").Msgs; letters > 0 {
		t.Errorf("%d dead letters", letters)
	}
	w.run("rate", "set", "r", "1000/s")
	w.start()
	wantEachOnce(t, r.api.settleAt("/", 200), 200)
	wantRising(t, r.api.Calls(), 200)
}

func TestAStopThatLosesCoreMessagesExitsWith1(t *testing.T) {
	t.Parallel()
	r := &rig{t: t, nats: natstest.Start(t, func(o *server.Options) { o.JetStream = false }), api: newAPI(t)}
	r.nc, _ = r.nats.Connect()
	w := r.start("[shutdown]\ntimeout = '1s'" + coreRoute("r", limits("leaky_bucket 1/h")))
	r.emit("live.r.a", 10)
	w.awaitMetric(10, "shaper_received_messages_total")
	w.signal(syscall.SIGTERM)
	if status := w.wait(); status != 1 {
		t.Errorf("exit status %d", status)
	}
	wantContains(t, w.log(), "9 core messages could not be stored")
}

func TestAHangingCallDelaysNoReloadOrHandover(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	release := make(chan struct{})
	r.api.Answer(func(_ http.ResponseWriter, c call) {
		if c.Path == "/r/slow" && numberOf(c) == 1 {
			select {
			case <-release:
			case <-c.Done:
			}
		}
	})
	file := routeOn("r", perKey, "ordered = true")
	first := r.start(file)
	r.publish("jobs.r.slow", 2)
	r.api.await(1)
	file = routeOn("r", perKey, "ordered = true", `priority = "{header.P|0}"`)
	r.reload(first, file)
	first.awaitLog("the route has stopped here", 1)
	r.publish("jobs.r.reloaded", 1)
	r.api.awaitTo("/r/reloaded", 1)

	second := r.start(file)
	first.signal(syscall.SIGTERM)
	second.awaitLog("the route is running here", 1)
	r.publish("jobs.r.moved", 1)
	r.api.awaitTo("/r/moved", 1)
	if calls := len(r.api.to("/r/slow")); calls != 1 {
		t.Errorf("the line of the hanging call has had %d calls", calls)
	}
	close(release)
	if status := first.wait(); status != 0 {
		t.Errorf("exit status %d", status)
	}
	wantEachOnce(t, r.api.settleAt("/r/slow", 2), 2)
}

func TestReloadsLoseNoCoreMessage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	const pace, ordered = "leaky_bucket 100/s", "ordered = true"
	w := r.start(coreRoute("r", ordered, limits(pace)))
	done, published := make(chan struct{}), make(chan int, 1)
	var sent atomic.Int64
	go func() {
		for n := 1; ; n++ {
			_ = r.nc.Publish("live.r.a", fmt.Appendf(nil, `{"n":%d}`, n))
			sent.Add(1)
			select {
			case <-time.After(2 * time.Millisecond):
				continue
			case <-done:
			case <-t.Context().Done():
			}
			published <- n
			return
		}
	}()
	r.reload(w, coreRoute("r", ordered, limits(pace), perKey))
	r.reload(w, "[[shared_limit]]\nname = 's'\nalgorithm = 'leaky_bucket'\nrate = '100/s'"+coreRoute("r", ordered, `shared_limits = ["s"]`))
	r.reload(w, coreRoute("r", ordered, limits(pace), `sink.headers.New = "yes"`))
	// From here on the subscription is replaced, which may swap neighbours.
	inOrder := int(sent.Load())
	r.reload(w, coreRoute("r", ordered, limits(pace), `source.max_bytes = "64MiB"`))
	r.reload(w, strings.Replace(coreRoute("r", ordered), `"live.r.>"`, `"live.r.*", "live.more.>"`, 1))
	close(done)
	count := <-published
	w.awaitOutcomes(count, 0, 0)
	wantEachOnce(t, r.api.Calls(), count)
	wantRising(t, r.api.Calls()[:inOrder], inOrder)
}

func TestCoreRoutesRunWithoutJetStream(t *testing.T) {
	t.Parallel()
	r := &rig{t: t, nats: natstest.Start(t, func(o *server.Options) { o.JetStream = false }), api: newAPI(t)}
	r.nc, _ = r.nats.Connect()
	quota := limits("sliding_window 3/day overflow = 'dead_letter', " + perKey)
	w := r.start(coreRoute("r", quota))
	r.emit("live.r.a", 5)
	w.awaitOutcomes(3, 2, 0)
	w.awaitLog("overflow", 1)
	r.reload(w, coreRoute("r", quota, `sink.headers.New = "yes"`))
	r.nats.Stop()
	w.awaitReady(false)
	r.nats.Resume()
	w.awaitReady(true)
	natstest.Until(t, "the client is back", r.nc.IsConnected)
	r.emit("live.r.a", 1)
	r.emit("live.r.b", 1)
	w.awaitOutcomes(4, 3, 0)
	wantContains(t, w.run("status"), "3/day")
	w.stop()
}

func TestReadyAfterAReconnectionMeansSubscribed(t *testing.T) {
	t.Parallel()
	// Without JetStream, no renewal of a lease shows that the server has read the subscriptions.
	r := &rig{t: t, nats: natstest.Start(t, func(o *server.Options) { o.JetStream = false }), api: newAPI(t)}
	r.nc, _ = r.nats.Connect()
	link := testkit.StartProxy(t, strings.TrimPrefix(r.nats.ClientURL(), "nats://"))
	w := newWorker(t, strings.Replace(r.file(coreRoute("r")), r.nats.ClientURL(), "nats://"+link.Addr(), 1)).start()
	link.Refuse()
	w.awaitReady(false)
	link.SetLatency(400 * time.Millisecond)
	link.Mend()
	w.awaitReady(true)
	r.emit("live.r.a", 1)
	w.awaitOutcomes(1, 0, 0)
}

func TestCoreMessagesAreSentOnceAsWorkersComeAndGo(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var routes string
	names := numbered("r", 4)
	for _, name := range names {
		routes += coreRoute(name, "ordered = true", limits("leaky_bucket 1/h"))
	}
	first := r.start(routes)
	for _, name := range names {
		r.emit("live."+name+".a", 50)
	}
	r.api.await(len(names))
	second := r.start(routes)
	second.until("it has taken over a backlog", func() bool { return second.metric("shaper_backlog") > 0 })
	for _, name := range names {
		second.run("rate", "set", name, "25/s")
	}
	first.stop()
	wantEachOnce(t, r.api.settleAt("/", 200), 200)
	for _, name := range names {
		wantRising(t, r.api.to("/"+name), 50)
		wantBucket(t, r.api.to("/"+name), 1, 40*time.Millisecond)
	}
}

func TestBurstOverflowsByEachAlgorithmsSize(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var routes string
	each := []string{quotas["token_bucket"], quotas["sliding_window"], quotas["fixed_window"], "leaky_bucket 10/week capacity = 10"}
	for i, limit := range each {
		keys := limits(limit + ", overflow = 'drop'")
		routes += coreRoute(fmt.Sprint("core", i), keys) + routeOn(fmt.Sprint("stream", i), keys)
	}
	w := r.start(routes)
	for i := range each {
		r.emit(fmt.Sprintf("live.core%d.a", i), 25)
		r.publish(fmt.Sprintf("jobs.stream%d.a", i), 25)
	}
	r.api.settleAt("/", 2*(3*10+1))
	for i := range each {
		w.awaitMetric(15, "shaper_messages_total", `outcome="dropped"`, fmt.Sprintf(`route="core%d"`, i))
		w.awaitMetric(15, "shaper_messages_total", `outcome="dropped"`, fmt.Sprintf(`route="stream%d"`, i))
	}
}
