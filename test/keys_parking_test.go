package test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// overWindow is more messages than a worker holds unacked, so a key behind them forces parking.
const overWindow = 4500

// parkAll parks what has been published to route r, and a backlog for key a behind it. It returns
// once key z, published last, has got past them.
func (r *rig) parkAll(w *worker) {
	r.t.Helper()
	r.flood(overWindow, "jobs.r.a")
	r.publish("jobs.r.z", 1)
	r.api.awaitTo("/r/z", 1)
	w.awaitParked()
}

// awaitNothingParked waits until NATS holds no parked message.
func (r *rig) awaitNothingParked() {
	r.t.Helper()
	natstest.Until(r.t, "nothing is parked", func() bool {
		stream, err := r.js.Stream(r.t.Context(), "SHAPER_PARKED")
		must(r.t, err)
		info, err := stream.Info(r.t.Context(), jetstream.WithSubjectFilter("shaper.parked.*.>"))
		return err == nil && len(info.State.Subjects) == 0
	})
}

// wantRising requires the numbers 1 to count in order. A crash may step back, and nothing may skip ahead.
func wantRising(t testing.TB, calls []call, count int) {
	t.Helper()
	most := 0
	for i, c := range calls {
		if numberOf(c) > most+1 {
			t.Fatalf("call %d to %s is for message %d, before any for %d", i+1, c.Path, numberOf(c), most+1)
		}
		most = max(most, numberOf(c))
	}
	if most != count {
		t.Fatalf("the calls reached message %d of %d", most, count)
	}
}

func TestParkedMessageKeepsAllThatItHad(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		if strings.HasPrefix(c.Path, "/r/a.") {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	route := func(rate string) string {
		return routeOn("r", limits("leaky_bucket "+rate+" "+perKey), `retry = { attempts = 2, backoff = "1ms" }`, `sink.forward_headers = ["Trace"]`)
	}
	w := r.start(route("1/h"))
	r.put("jobs.r.a.deep", "\x00\xffbody", "Trace", "one", "Trace", "two", "Nats-Msg-Id", "mine")
	first := r.api.await(1)[0]
	r.parkAll(w)
	w.stop()
	w.write("shaper.toml", r.file(route("100/s")))
	w.start()

	letter := r.awaitLetters(1, "retries_exhausted")[0]
	second := r.api.settleAt("/r/a.deep", 2)[1]
	if second.Body != first.Body || second.IdempotencyKey() != first.IdempotencyKey() || !slices.Equal(second.Header["Trace"], first.Header["Trace"]) {
		t.Errorf("the call was %+v, and after parking %+v", first, second)
	}
	stream, err := r.js.Stream(t.Context(), "JOBS")
	must(t, err)
	original, err := stream.GetMsg(t.Context(), 1)
	must(t, err)
	if published, _ := time.Parse(time.RFC3339Nano, letter.Header.Get("Shaper-Published")); !published.Equal(original.Time) {
		t.Errorf("it was published at %v, and its letter says %v", original.Time, published)
	}
	wantContains(t, fmt.Sprint(letter.Header), "Trace:[one two]", "Msg-Id:[mine]", "Shaper-Attempts:[2]",
		"Shaper-Subject:[jobs.r.a.deep]", "Shaper-Key:[a]", "Shaper-Id:["+first.IdempotencyKey()+"]")
}

func TestParkedMessagesExpire(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	route := func(keys ...string) string { return routeOn("r", append(keys, limits("leaky_bucket 1/h "+perKey))...) }
	w := r.start(route())
	r.parkAll(w)
	r.reload(w, route(`max_wait = "2s"`))
	w.awaitOutcomes(2, 0, overWindow-1)
	w.awaitMetric(overWindow-1, "shaper_dead_lettered_messages_total", `reason="expired"`)
	r.awaitNothingParked()
	r.awaitAcked()
}

func TestParkedMessagesOutliveCrashesAtRandomMoments(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const each, crashes = 1600, 3
	r := newRig(t)
	r.flood(each, "jobs.r.a", "jobs.r.b", "jobs.r.c")
	r.flood(each, "jobs.r.d")
	route := func(rate string) string {
		return routeOn("r", "ordered = true", perKey, limits("leaky_bucket "+rate+" "+perKey))
	}
	w := newWorker(t, r.file(route("50/s")))
	var kills []time.Time
	for crash := range crashes {
		w.start()
		r.api.await(len(r.api.Calls()) + 1)
		if crash == crashes-1 {
			w.awaitParked()
		}
		wait := rand.N([]time.Duration{50 * time.Millisecond, 300 * time.Millisecond, time.Second}[crash])
		t.Log("killed after", wait)
		time.Sleep(wait)
		kills = append(kills, time.Now())
		w.kill()
	}
	w.write("shaper.toml", r.file(route("10000/s")))
	w.start()
	r.awaitAcked()
	r.awaitNothingParked()
	w.awaitMetric(0, "shaper_backlog")
	for _, key := range "abcd" {
		wantRising(t, r.api.to("/r/"+string(key)), each)
	}
	wantStableKeys(t, r.api.Calls())
	for message, calls := range byMessage(r.api.to("/")) {
		for _, c := range calls[:len(calls)-1] {
			if !slices.ContainsFunc(kills, func(kill time.Time) bool { return kill.Sub(c.At).Abs() < 4*lateness }) {
				t.Fatalf("%s was repeated, though its call at %v was near none of the crashes at %v", message, c.At, kills)
			}
		}
	}
}

func TestParkedMessagesFollowANewKey(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("leaky_bucket 1/h "+perKey)))
	r.publish("jobs.r.a", 1)
	r.flood(2, numbered("jobs.r.a.k", 10)...)
	r.parkAll(w)
	r.reload(w, routeOn("r", limits(`leaky_bucket 1/h key = "{subject.4|none}"`)))
	calls := r.api.settleAt("/r/a.k", 10)
	wantEachOnce(t, calls, 10)
	wantNumbers(t, calls, slices.Repeat([]int{1}, 10)...)
}

func TestNoRoomToParkLosesNothing(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	const count = 9000
	r := newRig(t, func(o *server.Options) { o.JetStreamMaxStore = 12 << 20 })
	for n := range count {
		body := fmt.Sprintf(`{"n":%d,"text":"%01000d"}`, n+1, 0)
		if n%200 == 0 {
			r.put("jobs.r.a", body)
		} else {
			must(t, r.nc.Publish("jobs.r.a", []byte(body)))
		}
	}
	r.publish("jobs.r.b", 1)
	w := r.start("[dead_letter]\nmax_bytes = '64KiB'" + routeOn("r", limits("leaky_bucket 1/h "+perKey)))
	w.awaitLog("no room to park", 1)
	w.until("status names the cause", func() bool { return strings.Contains(w.route("r").HeldBy, "park") })
	w.run("rate", "set", "r", "20000/s")
	w.awaitOutcomes(count+1, 0, 0)
	wantEachOnce(t, r.api.Calls(), count+1)
}

func TestLargestMessageGoesEverywhere(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	r.api.answerByTry(func(c call, try int) int {
		if c.Path == "/r/a.large" && try == 1 {
			return 400
		}
		return 200
	})
	body := strings.Repeat("0123456789abcdef", int(r.nc.MaxPayload())/16)
	w := r.start(routeOn("r", limits("leaky_bucket 1/h "+perKey)))
	r.publish("jobs.r.a", 1)
	r.put("jobs.r.a.large", body)
	r.parkAll(w)
	w.stop()
	w.start().run("rate", "set", "r", "20000/s")
	r.awaitLetters(1, "rejected")
	if w.run("dlq", "show", "--raw") != body {
		t.Error("the dead letter's body differs")
	}
	w.run("dlq", "replay")
	calls := r.api.settleAt("/r/a.large", 2)
	if calls[0].Body != body || calls[1].Body != body {
		t.Error("a call's body differs")
	}
	if calls[0].IdempotencyKey() == calls[1].IdempotencyKey() {
		t.Error("a rejected message was replayed with the same idempotency key")
	}
	r.awaitNothingParked()
}

func TestKeyPassesManyThatHaveSpentTheirQuota(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	r.flood(2, numbered("jobs.r.k", overWindow)...)
	r.publish("jobs.r.z", 1)
	w := r.start(routeOn("r", limits("sliding_window 1/day "+perKey)))
	r.api.awaitTo("/r/z", 1)
	r.api.await(overWindow + 1)
	w.stop()
	w.start().awaitMetric(overWindow, "shaper_backlog")
	r.api.settleAt("/", overWindow+1)
	w.run("rate", "set", "r", "2/day")
	wantEachOnce(t, r.api.settleAt("/", 2*overWindow+1), 2*overWindow+1)
}

func TestKeyPassesAnothersTrouble(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for name, answer := range map[string]func(w http.ResponseWriter, done <-chan struct{}){
		"failing": func(w http.ResponseWriter, _ <-chan struct{}) { w.WriteHeader(http.StatusInternalServerError) },
		"hanging": func(_ http.ResponseWriter, done <-chan struct{}) { <-done },
		"throttled": func(w http.ResponseWriter, _ <-chan struct{}) {
			w.Header().Set("Retry-After", "3600")
			w.WriteHeader(http.StatusTooManyRequests)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.api.Answer(func(w http.ResponseWriter, c call) {
				if c.Path == "/r/a" {
					answer(w, t.Context().Done())
				}
			})
			r.flood(2*overWindow, "jobs.r.a")
			r.publish("jobs.r.b", 50)
			r.start(routeOn("r", perKey, `sink.timeout = "5m"`))
			wantEachOnce(t, r.api.awaitTo("/r/b", 50), 50)
		})
	}
}
