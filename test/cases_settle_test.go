package test

import (
	"net/http"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
)

func TestCallsCutOffByACrashAreRepeatedWithTheirKeys(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	release := holdCalls(r.api)
	w := r.start(routeOn("r", "retry.attempts = 1"))
	r.publish("jobs.r.a", 5)
	r.api.await(5)
	w.kill()
	release()
	w.start().awaitOutcomes(5, 0, 0)
	wantStableKeys(t, r.api.settleAt("/", 10))
}

func TestBurstWaitsByDefault(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("token_bucket 20/s burst = 5")))
	r.flood(60, "jobs.r.a")
	w.awaitOutcomes(60, 0, 0)
	wantBucket(t, r.api.to("/"), 5, 50*time.Millisecond)
}

func TestBacklogFromDowntimeDoesNotOverflow(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits(`token_bucket 10/s burst = 2, overflow = "drop"`)))
	w.stop()
	for range 15 {
		r.publish("jobs.r.a", 1)
		time.Sleep(200 * time.Millisecond)
	}
	w.start().awaitOutcomes(15, 0, 0)
	wantBucket(t, r.api.to("/"), 2, 100*time.Millisecond)
}

func TestWaitingPastAckWaitRepeatsNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits("leaky_bucket 2/s"), `source.ack_wait = "1s"`))
	r.publish("jobs.r.a", 10)
	r.awaitAcked()
	wantEachOnce(t, r.api.settleAt("/", 10), 10)
}

func TestThrottleIsWaitedOutWithoutAnAttempt(t *testing.T) {
	t.Parallel()
	for name, hint := range map[string]func(now time.Time) (header string, until time.Time){
		"seconds": func(now time.Time) (string, time.Time) { return "2", now.Add(2 * time.Second) },
		"date": func(now time.Time) (string, time.Time) {
			until := now.Add(3 * time.Second).Truncate(time.Second)
			return until.UTC().Format(http.TimeFormat), until
		},
		"no hint": func(now time.Time) (string, time.Time) { return "", now.Add(100 * time.Millisecond) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.api.Answer(func(w http.ResponseWriter, c call) {
				if len(r.api.Calls()) > 1 {
					return
				}
				if header, _ := hint(c.At); header != "" {
					w.Header().Set("Retry-After", header)
				}
				w.WriteHeader(http.StatusTooManyRequests)
			})
			w := r.start(routeOn("r", "retry.attempts = 1"))
			r.publish("jobs.r.a", 1)
			w.awaitOutcomes(1, 0, 0)
			calls := r.api.settleAt("/", 2)
			if _, until := hint(calls[0].At); calls[1].At.Before(until) {
				t.Errorf("the second call came %v too soon", until.Sub(calls[1].At))
			}
		})
	}
}

func TestBackoffStaysAtItsCap(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.answerByTry(func(call, int) int { return 500 })
	r.start(routeOn("r", `retry = { attempts = 80, backoff = "1ms", max_backoff = "40ms" }`))
	r.publish("jobs.r.a", 1)
	// A wait that kept doubling would never get this far.
	if attempts := r.awaitLetters(1, "retries_exhausted")[0].Header.Get("Shaper-Attempts"); attempts != "80" {
		t.Errorf("Shaper-Attempts is %s", attempts)
	}
	calls := r.api.settleAt("/", 80)
	for i := 10; i < len(calls); i++ {
		if gap := calls[i].At.Sub(calls[i-1].At); gap < 20*time.Millisecond {
			t.Fatalf("call %d came after only %v", i+1, gap)
		}
	}
}

func TestRateSetSlowsAndSpeedsWhatWaits(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("sliding_window 5/s")))
	r.publish("jobs.r.a", 40)
	r.api.await(5)
	w.run("rate", "set", "r", "1/minute")
	time.Sleep(lateness)
	sent := len(r.api.Calls())
	time.Sleep(2 * time.Second)
	if more := len(r.api.Calls()) - sent; more > 0 {
		t.Errorf("%d calls at 1/minute, though calls had just been made", more)
	}
	w.run("rate", "set", "r", "20/s")
	calls := r.api.awaitTo("/", 40)
	wantEachOnce(t, calls, 40)
	wantWindow(t, calls, 20, time.Second)
}

func TestZeroIsNeverUnlimited(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	refused := func(w *worker, args ...string) {
		cmd := w.command(args...)
		if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 2 {
			t.Errorf("%v exited with %d: %s", args, cmd.ProcessState.ExitCode(), out)
		}
	}
	refused(newWorker(t, r.file(routeOn("r", limits("leaky_bucket 0/s")))), "check")
	refused(newWorker(t, r.file(routeOn("r", limits("token_bucket 1/s burst = 0")))), "check")
	w := r.start(routeOn("r", limits(`leaky_bucket 5/s warmup = "0s"`)))
	refused(w, "rate", "set", "r", "0/s")
	r.publish("jobs.r.a", 15)
	wantBucket(t, r.api.awaitTo("/", 15), 1, 200*time.Millisecond)
}

func TestWarmupStartsAtAThirdOfTheRate(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits(`leaky_bucket 2/s warmup = "4s"`)))
	due := time.Now()
	r.publish("jobs.r.a", 6)
	calls := r.api.awaitTo("/", 6)
	for i, wait := range []int{0, 1370, 1120, 870, 620, 495} {
		if due = due.Add(time.Duration(wait) * time.Millisecond); calls[i].At.Before(due) {
			t.Errorf("call %d came %v too soon", i+1, due.Sub(calls[i].At))
		}
	}
}

func TestHeadersForJetStreamDoNotSpoilADeadLetter(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.answerByTry(func(call, int) int { return 400 })
	r.start(routeOn("r"))
	r.put("jobs.r.a", "body", "Nats-Expected-Stream", "JOBS")
	header := r.awaitLetters(1, "rejected")[0].Header
	if header.Get("Nats-Expected-Stream") == "JOBS" || header.Get("Shaper-Original-Nats_Expected-Stream") != "JOBS" {
		t.Errorf("the headers are %v", header)
	}
	r.awaitAcked()
}

func TestReplayedBadMessageIsBadAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits(`leaky_bucket 2/s key = "{json.tenant}"`)))
	r.publish("jobs.r.bad", 1)
	r.awaitLetters(1, "bad_message")
	w.run("dlq", "replay")
	for range 6 {
		r.put("jobs.r.good", `{"tenant":"a"}`)
	}
	w.awaitOutcomes(6, 0, 2)
	r.awaitLetters(1, "bad_message")
	wantBucket(t, r.api.settleAt("/", 6), 1, 500*time.Millisecond)
}

func TestCoreRouteAnswersNoRequest(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(coreRoute("r"))
	_, err := r.nc.Subscribe("live.r.time", func(m *nats.Msg) {
		time.Sleep(100 * time.Millisecond)
		_ = m.Respond([]byte("noon"))
	})
	must(t, err)
	replies, err := r.nc.SubscribeSync("replies")
	must(t, err)
	for range 20 {
		must(t, r.nc.PublishRequest("live.r.time", "replies", nil))
	}
	for range 20 {
		if reply, err := replies.NextMsgWithContext(t.Context()); err != nil || string(reply.Data) != "noon" {
			t.Fatalf("the reply is %v: %v", reply, err)
		}
	}
	r.api.settleAt("/", 20)
	if extra, _, _ := replies.Pending(); extra > 0 {
		t.Errorf("%d more replies", extra)
	}
}

func TestDeliveryResumesAfterEachRestartOfNATS(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.publish("jobs.r.a", 50)
	w := r.start(routeOn("r", limits("leaky_bucket 10/s")))
	for range 2 {
		r.api.await(len(r.api.Calls()) + 5)
		r.nats.Stop()
		w.awaitReady(false)
		r.nats.Resume()
		w.awaitReady(true)
	}
	w.awaitOutcomes(50, 0, 0)
	calls := r.api.to("/")
	wantEachOnce(t, calls, 50)
	wantBucket(t, calls, 1, 100*time.Millisecond)
}
