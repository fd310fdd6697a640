package test

import (
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// rigOn is a rig on a server that the test has started itself.
func rigOn(t *testing.T, srv *natstest.Server, replicas int) *rig {
	t.Helper()
	r := &rig{t: t, nats: srv, api: newAPI(t)}
	r.nc, r.js = srv.Connect()
	natstest.Until(t, "the stream", func() bool {
		_, err := r.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, Replicas: replicas})
		return err == nil
	})
	return r
}

// fillStore publishes until the store has refused messages for a second, as publishers that retry do.
func (r *rig) fillStore() {
	var refused time.Time
	for size := 64 << 10; refused.IsZero() || time.Since(refused) < time.Second; {
		if _, err := r.js.Publish(r.t.Context(), "jobs.filler", make([]byte, size), jetstream.WithRetryAttempts(0)); err == nil {
			continue
		}
		if refused.IsZero() {
			refused = time.Now()
		}
		size = max(size/2, 16)
		time.Sleep(5 * time.Millisecond)
	}
}

func TestEverythingWorksInAFullStoreOncePublishersStop(t *testing.T) {
	t.Parallel()
	small := func(o *server.Options) { o.JetStreamMaxStore, o.JetStreamMaxMemory = 16<<20, 1<<20 }
	for name, start := range map[string]func(t *testing.T) (r *rig, fill func()){
		"account": func(t *testing.T) (*rig, func()) {
			r := newRigWithFile(t, "no_auth_user: u\naccounts { A: { jetstream: { max_file: 8MB }, users: [{ user: u, password: p }] } }")
			return r, r.fillStore
		},
		"server": func(t *testing.T) (*rig, func()) {
			r := newRig(t, small)
			return r, r.fillStore
		},
		"account in a cluster": func(t *testing.T) (*rig, func()) {
			skipIfShort(t)
			servers := natstest.StartCluster(t)
			limitTo := func(bytes int64) {
				for _, srv := range servers {
					must(t, srv.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{
						"": {MaxMemory: -1, MaxStore: bytes, MaxStreams: -1, MaxConsumers: -1},
					}))
				}
			}
			limitTo(48 << 20)
			r := rigOn(t, servers[0], 3)
			// Servers learn of each other's use up to 1.5 s late, so a fast publisher can pass the limit by more
			// than any reserve. Here the limit comes down to what is stored instead.
			return r, func() {
				time.Sleep(2 * time.Second)
				account, err := r.js.AccountInfo(t.Context())
				must(t, err)
				limitTo(int64(account.Store))
				r.fillStore()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, fill := start(t)
			w := r.start(routeOn("quota", limits("sliding_window 50/h")) + routeOn("slow", limits("leaky_bucket 1/h")))
			w.run("pause", "quota")
			r.publish("jobs.quota.x", 20)
			r.publish("jobs.slow.x", 10)
			r.api.awaitTo("/slow/", 1)
			w.until("the reserve", func() bool { return r.held("SHAPER_PARKED").Msgs > 8 })
			fill()

			w.run("resume", "quota")
			wantEachOnce(t, r.api.settleAt("/quota/", 20), 20)
			w.stop()
			fill()
			w.start()
			w.run("rate", "set", "slow", "2/h")
			w.run("pause", "quota")
			w.run("purge", "slow", "--yes")
			w.until("the purge", func() bool { return w.route("slow").Backlog == 0 })
		})
	}
}

func TestParkedMessagesThatNATSForgetsAreTakenFromTheirSourceAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", `not_before = "{header.At|0s}"`, limits("sliding_window 1000/h")))
	r.publish("jobs.r.a", 1)
	r.api.await(1)
	r.awaitAcked()
	// These are handed over before the copy, and are parked only after it. Nothing is delivered in between.
	for range 10 {
		r.put("jobs.r.a", "later", "At", "1h")
	}
	w.awaitMetric(11, "shaper_received_messages_total")
	time.Sleep(time.Second) // for the consumer's state to reach the disk
	goBack := r.nats.Copy()
	r.awaitAcked()
	time.Sleep(time.Second) // for the route's state to be stored
	goBack()
	w.awaitLog("NATS has gone back", 1)
	w.awaitReady(true)
	natstest.Until(t, "the reconnection", r.nc.IsConnected)
	r.awaitAcked()
	w.stop()
	if waiting := w.report("queue", "list", "r").Messages; len(waiting) != 10 {
		t.Errorf("%d messages wait, not 10", len(waiting))
	}
}

func TestAQuotaAndAPauseOutlastNATSGoingBack(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("quota", limits("sliding_window 5/h")) + routeOn("held") + routeOn("free"))
	r.publish("jobs.quota.x", 1)
	r.api.awaitTo("/quota/", 1)
	r.awaitAcked()
	goBack := r.nats.Copy()
	r.publish("jobs.quota.x", 4)
	r.api.awaitTo("/quota/", 5)
	w.run("pause", "held")
	time.Sleep(time.Second) // for the heartbeat to be newer than the copy
	goBack()
	w.awaitLog("NATS has gone back", 1)
	w.awaitReady(true)

	// A crash shows that what NATS lost has been stored again, and is not only remembered.
	time.Sleep(5 * time.Second)
	w.kill()
	w.start()
	r.publish("jobs.quota.y", 5)
	r.publish("jobs.held.y", 1)
	r.publish("jobs.free.y", 1)
	r.api.awaitTo("/free/", 1)
	r.api.settleAt("/quota/", 5)
	r.api.settleAt("/held/", 0)
}

func TestTwoDomainsWithOneNamespaceAreRefused(t *testing.T) {
	t.Parallel()
	hubServer, leafServer := natstest.StartHubAndLeaf(t)
	hub := rigOn(t, hubServer, 1)
	hub.start(routeOn("a"))
	file := "[nats]\nurl = '" + leafServer.ClientURL() + "'\n"
	route := "[[route]]\nname = 'a'\nsource = { stream = 'EDGE', subjects = ['edge.>'] }\nsink = { type = 'nats', subject = 'out' }\n"
	refused := newWorker(t, file+route).launch()
	if refused.wait() == 0 {
		t.Error("it exited with status 0")
	}
	wantContains(t, refused.log(), "nats.namespace")
	newWorker(t, file+"namespace = 'own'\n"+route).start()
}

func TestAKilledReplayRepeatsNothing(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const count = 6000
	r := newRig(t)
	w := r.start(routeOn("r", `key = "{header.Missing}"`))
	r.flood(count, "jobs.r.x")
	w.until("the dead letters", func() bool { return r.held("SHAPER_DEAD").Msgs == count })
	r.reload(w, routeOn("r"))

	parked, err := r.nc.SubscribeSync("shaper.parked.r.replay")
	must(t, err)
	replay := w.command("dlq", "replay")
	must(t, replay.Start())
	_, err = parked.NextMsg(natstest.Timeout)
	must(t, err)
	_ = replay.Process.Kill() // It may have finished.
	_ = replay.Wait()
	must(t, parked.Unsubscribe())
	w.run("dlq", "replay")
	wantEachOnce(t, r.api.settleAt("/r/", count), count)
}

func TestASpentQuotaOutlastsADeletedJournalAndACrash(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("quota", limits("sliding_window 3/h")) + routeOn("free"))
	r.publish("jobs.quota.x", 5)
	r.api.awaitTo("/quota/", 3)
	time.Sleep(3 * time.Second) // for the route to have nothing more to store
	must(t, r.js.DeleteStream(t.Context(), "SHAPER_STATE"))
	w.until("the budgets to be stored again", func() bool {
		stream, err := r.js.Stream(t.Context(), "SHAPER_STATE")
		if err == nil {
			_, err = stream.GetLastMsgForSubject(t.Context(), "shaper.state.route.quota")
		}
		return err == nil
	})
	w.kill()
	w.start()
	r.publish("jobs.free.x", 1)
	r.api.awaitTo("/free/", 1)
	r.api.settleAt("/quota/", 3)
}
