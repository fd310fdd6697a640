package test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/stats"
)

// tenantRoute has a line for each X of jobs.X, which it sends to the API's /X.
func tenantRoute(rate string) string {
	return strings.NewReplacer(`name = "jobs"`, "name = 'jobs'\nkey = '{subject.2}'", "$API/jobs", "$API/{subject.2}").Replace(jobsRoute(rate))
}

func retryTable(attempts int, backoff string) string {
	return fmt.Sprintf("\n[route.retry]\nattempts = %d\nbackoff = %q\nmax_backoff = %[2]q\n", attempts, backoff)
}

// awaitDelivered is for a route that still has a backlog.
func (w *worker) awaitDelivered(count int) {
	w.t.Helper()
	w.awaitMetric(float64(count), "shaper_messages_total", `outcome="delivered"`)
}

func (w *worker) awaitRouteState(state stats.State) {
	w.t.Helper()
	w.awaitMetric(1, "shaper_route_state", fmt.Sprintf("state=%q", state))
}

// awaitOneLine waits until exactly one line is in a state, which is not then the route's own.
func (w *worker) awaitOneLine(state stats.State) {
	w.t.Helper()
	w.awaitMetric(1, "shaper_lines_in_state", fmt.Sprintf("state=%q", state))
}

// refuse gives this answer to the calls that match, and 200 to the others.
func (a *api) refuse(answer canned, matches func(call) bool) {
	a.Answer(func(w http.ResponseWriter, c call) {
		if matches(c) {
			answer.write(w, c)
		}
	})
}

func (a *api) countWhere(matches func(call) bool) int {
	return len(slices.DeleteFunc(a.Calls(), func(c call) bool { return !matches(c) }))
}

func toPath(path string) func(call) bool { return func(c call) bool { return c.Path == path } }
func withBody(part string) func(call) bool {
	return func(c call) bool { return strings.Contains(c.Body, part) }
}

func TestLongPauseOutlastsARestart(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*worker){"stop": (*worker).stop, "kill": (*worker).kill} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			state, err := r.nc.SubscribeSync("shaper.state.>")
			must(t, err)
			r.api.refuse(can(429, "", "Retry-After: 3600"), toPath("/asked-to-wait"))
			r.publish("jobs.asked-to-wait", 1)
			w := r.start(tenantRoute("100/s"))
			w.awaitOneLine(stats.StateThrottled)
			r.publish("jobs.b", 20)
			w.awaitDelivered(20)
			for stored := false; !stored; {
				m, err := state.NextMsg(natstest.Timeout)
				must(t, err)
				stored = strings.Contains(string(m.Data), "asked-to-wait")
			}
			end(w)

			w.start()
			r.publish("jobs.asked-to-wait", 1)
			r.publish("jobs.c", 20)
			w.until("c is delivered", func() bool { return len(r.api.to("/c")) == 20 })
			w.awaitOneLine(stats.StateThrottled)
			if n := len(r.api.to("/asked-to-wait")); n != 1 {
				t.Errorf("the paused line made %d calls", n)
			}
		})
	}
}

func TestAbsurdHintsNeitherSpinNorStall(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	hints := map[string]string{"/negative": "-5", "/zero": "0", "/words": "soon", "/past": "Sun, 06 Nov 1994 08:49:37 GMT", "/tiny": "0.000001"}
	w := r.start(tenantRoute("1000/s") + retryTable(12, "400ms"))
	delivered := 0
	for path, hint := range hints {
		// The API refuses for a set time, so a slow machine makes fewer calls, never more.
		until := time.Now().Add(400 * time.Millisecond)
		r.api.refuse(can(429, "", "Retry-After: "+hint), func(c call) bool { return c.At.Before(until) })
		r.publish("jobs."+path[1:], 1)
		delivered++
		w.awaitOutcomes(delivered, 0, 0)
		if n := len(r.api.to(path)); n > 20 {
			t.Errorf("Retry-After: %s drew %d calls in 400 ms", hint, n)
		}
	}
	r.api.inTurn(can(429, "", "Retry-After: 99999999999999999999"))
	w.stop()
	w = r.start(jobsRoute("1000/s")) // With no keys, the route's state tells the length of the pause.
	r.publish("jobs.huge", 1)
	w.awaitRouteState(stats.StateThrottled)
	wantContains(t, w.route("jobs").HeldBy, "24.0 h")
}

func TestThrottledLinesDoNotPauseASoundOne(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(tenantRoute("100/s"))
	r.api.refuse(can(429, "", "Retry-After: 3600"), func(c call) bool { return c.Path != "/free" })
	throttled := uint64(0)
	throttle := func(keys ...string) {
		for _, key := range keys {
			r.publish("jobs."+key, 1)
			throttled++
			w.until(key+" is throttled", func() bool { return w.route("jobs").Totals.Throttled == throttled })
		}
	}
	throttle("a", "b", "c", "d")
	r.publish("jobs.free", 5)
	w.awaitDelivered(5)
	if n := len(r.api.Calls()); n != 9 {
		t.Errorf("%d calls, want one for each paused line and five for the sound one", n)
	}
}

func TestMessageThatAloneIsThrottledEnds(t *testing.T) {
	t.Parallel()
	for name, others := range map[string]int{"among others": 30, "by itself": 0} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.api.refuse(can(429, "too large for the limit", "Retry-After: 0.02"), withBody(`"n":1}`))
			r.publish("jobs.a", 1+others)
			w := r.start(jobsRoute("100/s") + retryTable(3, "20ms"))
			w.awaitOutcomes(others, 0, 1)
			wantContains(t, w.run("dlq", "list", "--json"), "retries_exhausted", "too large for the limit")
		})
	}
}

func TestPoisonMessageEnds(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.refuse(can(500, ""), withBody(`"n":3}`))
	r.publish("jobs.a", 10)
	w := r.start(jobsRoute("100/s") + retryTable(7, "10ms"))
	w.awaitOutcomes(9, 0, 1)
	if n := r.api.countWhere(withBody(`"n":3}`)); n != 7 {
		t.Errorf("it was tried %d times, want 7", n)
	}
}

func TestPoisonMessagesInARowEnd(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.refuse(can(500, ""), toPath("/bad"))
	r.publish("jobs.bad", 6) // enough to look like an outage
	r.publish("jobs.good", 200)
	r.start(strings.Replace(jobsRoute("100/s"), "$API/jobs", "$API/{subject.2}", 1)+retryTable(2, "10ms")).awaitOutcomes(200, 0, 6)
}

func TestOneTenantsRevokedTokenHoldsOnlyItsBacklog(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.refuse(can(401, ""), toPath("/revoked"))
	r.publish("jobs.revoked", 30)
	r.publish("jobs.sound", 30)
	w := r.start(tenantRoute("200/s") + retryTable(6, "50ms"))
	w.awaitDelivered(30)
	w.awaitOneLine(stats.StateOutage)
	w.until("it has probed", func() bool { return len(r.api.to("/revoked")) > 20 })
	r.publish("jobs.sound", 30)
	w.awaitDelivered(60)
	r.api.inTurn(can(200, ""))
	w.awaitOutcomes(90, 0, 0)
}

func TestManyRevokedTenantsDoNotHoldABusySoundOne(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.refuse(can(401, ""), func(c call) bool { return c.Path != "/sound" })
	r.flood(300, "jobs.sound")
	w := r.start(tenantRoute("200/s"))
	r.api.await(1)
	r.flood(10, numbered("jobs.revoked", 20)...)
	w.awaitDelivered(300)
}

func TestRuledOutageOfManyLinesSlowsTheRoute(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.inTurn(can(401, ""))
	r.flood(1, numbered("jobs.", 50)...)
	r.start(tenantRoute("500/s") + "concurrency = 1\nrule = [{ status = [401], outcome = 'outage' }]" + retryTable(1, "30s"))
	// After the first few failures, one new line is tried every half second.
	calls := r.api.await(9)
	if took := calls[8].At.Sub(calls[0].At); took < time.Second {
		t.Errorf("nine calls came within %v", took)
	}
}

func TestRouteOutageProbesAndRecoversWithNoBurst(t *testing.T) {
	t.Parallel()
	const interval, backoff = 20 * time.Millisecond, 200 * time.Millisecond
	r := newRig(t)
	r.api.inTurn(can(503, ""))
	for key := range 10 {
		r.publish(fmt.Sprint("jobs.", key), 5)
	}
	w := r.start(tenantRoute("50/s") + "concurrency = 3\n" + retryTable(6, backoff.String()))
	w.awaitRouteState(stats.StateOutage)

	// Each bound counts from an earlier instant, so a late arrival cannot break it. Three calls may
	// be on their way at that instant.
	wantSpacing := func(from time.Time, calls []call, gap time.Duration) {
		t.Helper()
		for i, c := range calls {
			if took := c.At.Sub(from); took < time.Duration(i-4)*gap {
				t.Fatalf("call %d came after %v, with %v due between calls", i+1, took, gap)
			}
		}
	}
	from, before := time.Now(), len(r.api.Calls())
	wantSpacing(from, r.api.await(before + 10)[before:], backoff*3/4)

	from, before = time.Now(), len(r.api.Calls())
	r.api.inTurn(can(200, ""))
	w.awaitOutcomes(50, 0, 0)
	wantSpacing(from, r.api.Calls()[before:], interval)
}

func TestReloadThatChangesTheSinkEndsAnOutage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.refuse(can(401, ""), func(c call) bool { return c.Header.Get("Authorization") != "new-token" })
	r.publish("jobs.a", 10)
	// The first probe would come after 22 to 30 s.
	rule := "rule = [{ status = [401], outcome = 'outage' }]\n"
	w := newWorker(t, r.file(jobsRoute("100/s")+"headers.Authorization = '${file:token}'\n"+rule+retryTable(1, "30s")))
	w.write("token", "old-token")
	w.start().awaitRouteState(stats.StateOutage)
	w.write("token", "new-token")
	w.awaitOutcomes(10, 0, 0)
	if calls := r.api.Calls(); calls[len(calls)-10].At.Sub(calls[0].At) > 22*time.Second {
		t.Error("it waited for a probe")
	}
}

func TestBatchesAreChargedByCostAndHalved(t *testing.T) {
	t.Parallel()
	const batch = "batch = { size = 8, wait = '1h', wrap = 'inputs' }\n"
	quota := func(keys string) string {
		return strings.Replace(jobsRoute("1000/s"), "[route.sink]", "[[route.limit]]\nalgorithm = 'sliding_window'\n"+keys+"\n[route.sink]", 1)
	}
	t.Run("as one call", func(t *testing.T) {
		t.Parallel()
		r := newRig(t)
		r.publish("jobs.a", 32)
		w := r.start(quota("rate = '3/h'") + batch)
		w.awaitDelivered(24)
		w.awaitRouteState(stats.StatePacing)
		if calls := r.api.Calls(); len(calls) != 3 || !slices.ContainsFunc(calls, withBody(`{"inputs":[{"n":1},{"n":2},`)) {
			t.Errorf("the calls are %v", calls)
		}
	})
	t.Run("by cost", func(t *testing.T) {
		t.Parallel()
		r := newRig(t)
		r.publish("jobs.a", 32)
		w := r.start(quota("rate = '32/h'\ncost = 2") + batch)
		w.awaitDelivered(16)
		w.awaitRouteState(stats.StatePacing)
		if n := len(r.api.Calls()); n != 2 {
			t.Errorf("%d calls, want 2", n)
		}
	})
	t.Run("halved", func(t *testing.T) {
		t.Parallel()
		r := newRig(t)
		r.api.refuse(can(400, ""), withBody(`"n":6}`))
		r.publish("jobs.a", 8)
		r.start(jobsRoute("1000/s")+batch).awaitOutcomes(7, 0, 1)
		// 8; 4 and 4; 2 and 2; 1 and 1.
		if n := len(r.api.Calls()); n != 7 || r.api.countWhere(withBody(`[{"n":6}]`)) != 1 {
			t.Errorf("the calls are %v", r.api.Calls())
		}
	})
}

func TestOAuth2TokenIsReplacedAndItsLackIsAnOutage(t *testing.T) {
	t.Parallel()
	r, issuer := newRig(t), newAPI(t)
	issuer.inTurn(can(503, ""))
	var valid atomic.Value
	valid.Store("Bearer first-token")
	r.api.refuse(can(401, ""), func(c call) bool { return c.Header.Get("Authorization") != valid.Load() })
	issue := func(token string) {
		issuer.inTurn(can(200, `{"access_token":"`+token+`","token_type":"bearer","expires_in":3600}`, "Content-Type: application/json"))
	}
	r.publish("jobs.a", 10)
	w := r.start(jobsRoute("100/s") + issuer.fill("oauth2 = { token_url = '$API', client_id = 'me', client_secret = 'hush-hush' }") + retryTable(3, "50ms"))
	w.awaitRouteState(stats.StateOutage)
	issue("first-token")
	w.awaitOutcomes(10, 0, 0)
	if n := len(r.api.Calls()); n != 10 {
		t.Errorf("%d calls for 10 messages", n)
	}
	issue("second-token")
	valid.Store("Bearer second-token")
	r.publish("jobs.a", 10)
	w.awaitOutcomes(20, 0, 0)
	if log := w.log(); strings.Contains(log, "-token") || strings.Contains(log, "hush") {
		t.Error("a secret was logged")
	}
}
