package test

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"
)

func TestPaceIgnoresTheSizeOfBodies(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits("leaky_bucket 10/s")))
	for n := range 30 {
		r.put("jobs.r.a", fmt.Sprintf("%0*d", []int{10, 100_000}[n%2], n))
	}
	calls := r.api.settleAt("/", 30)
	wantEachOnce(t, calls, 30)
	wantBucket(t, calls, 1, 100*time.Millisecond)
}

func TestThreeWorkersKeepOneLimit(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for range 3 {
		r.start(routeOn("r", limits("leaky_bucket 10/s")))
	}
	r.publish("jobs.r.a", 40)
	calls := r.api.settleAt("/", 40)
	wantEachOnce(t, calls, 40)
	wantBucket(t, calls, 1, 100*time.Millisecond)
}

func TestRetriesAreCharged(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.answerByTry(func(c call, try int) int {
		if numberOf(c)%2 == 0 && try == 1 {
			return 500
		}
		return 200
	})
	w := r.start(routeOn("r", limits("sliding_window 10/s"), `retry.backoff = "10ms"`))
	r.publish("jobs.r.a", 20)
	w.awaitOutcomes(20, 0, 0)
	wantWindow(t, r.api.settleAt("/", 30), 10, time.Second)
}

func TestQuietEarnsALeakyBucketNoBurst(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits("leaky_bucket 10/s")))
	r.publish("jobs.r.early", 1)
	r.api.await(1)
	time.Sleep(2 * time.Second)
	start := time.Now()
	r.publish("jobs.r.late", 15)
	calls := r.api.awaitTo("/r/late", 15)
	wantBucket(t, calls, 1, 100*time.Millisecond)
	if took := calls[1].At.Sub(start); took < 98*time.Millisecond {
		t.Errorf("two calls came within %v of publishing", took)
	}
}

func TestSlidingWindowHasNoEdge(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits("sliding_window 5/2s")))
	r.publish("jobs.r.a", 1)
	time.Sleep(time.Until(r.api.await(1)[0].At.Add(1900 * time.Millisecond)))
	r.publish("jobs.r.b", 10)
	wantWindow(t, r.api.awaitTo("/", 11), 5, 2*time.Second)
}

func TestKeyedAndOverallLimitsBothHold(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	users := numbered("jobs.r.u", 4)
	for _, user := range users {
		r.publish(user, 5)
	}
	r.start(routeOn("r", limits("sliding_window 2/s "+perKey, "sliding_window 5/s")))
	calls := r.api.awaitTo("/", 20)
	wantWindow(t, calls, 5, time.Second)
	for _, user := range numbered("/r/u", 4) {
		own := r.api.to(user)
		wantWindow(t, own, 2, time.Second)
		// A user that is held by its own limit leaves the overall one to the others.
		if !own[0].At.Before(calls[10].At) {
			t.Errorf("%s had none of the first ten calls", user)
		}
	}
}

func TestRoutesShareOneBudget(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	const shared = `shared_limits = ["vendor"]`
	r.start("[[shared_limit]]\nname = 'vendor'\nalgorithm = 'leaky_bucket'\nrate = '10/s'" + routeOn("r", shared) + routeOn("s", shared))
	r.flood(20, "jobs.r.a", "jobs.s.a")
	calls := r.api.awaitTo("/", 40)
	wantEachOnce(t, calls, 40)
	wantBucket(t, calls, 1, 100*time.Millisecond)
	if !r.api.to("/r")[5].At.Before(calls[20].At) || !r.api.to("/s")[5].At.Before(calls[20].At) {
		t.Error("the routes did not take turns")
	}
}

func TestOverflowIsJudgedForEachKey(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits(`fixed_window 2/day key = "{json.customer}", overflow = "dead_letter", align = "first_message"`)))
	for n, customer := range "aaaaabb" {
		r.put(fmt.Sprintf("jobs.r.%c", customer), fmt.Sprintf(`{"n":%d,"customer":"%c"}`, n+1, customer))
	}
	w.awaitOutcomes(4, 0, 3)
	r.api.settleAt("/r/b", 2)
	for i, letter := range r.awaitLetters(3, "overflow") {
		wantContains(t, string(letter.Data), fmt.Sprintf(`{"n":%d,"customer":"a"}`, i+3))
	}
}

func TestEachKeyStartsAtOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits("leaky_bucket 1/h "+perKey)))
	r.flood(1, numbered("jobs.r.k", 10)...)
	wantEachOnce(t, r.api.await(10), 10)
}

func TestKeyPassesAnothersBacklog(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits("leaky_bucket 1/s "+perKey)))
	r.flood(5000, "jobs.r.a")
	r.publish("jobs.r.b", 1)
	r.api.awaitTo("/r/b", 1)
	if sent := len(r.api.to("/r/a")); sent > 20 {
		t.Errorf("b waited for %d of a's messages", sent)
	}
}

func TestFailureHoldsOnlyItsOwnOrderedLine(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var inFlight atomic.Int32
	r.api.answerByTry(func(c call, try int) int {
		if c.Path != "/r/a" {
			return 200
		}
		if inFlight.Add(1) > 1 {
			t.Error("a has two calls in flight")
		}
		defer inFlight.Add(-1)
		time.Sleep(20 * time.Millisecond)
		if numberOf(c) == 1 && try == 2 {
			r.api.awaitTo("/r/b", 5)
		}
		if numberOf(c) == 1 && try <= 2 {
			return 500
		}
		return 200
	})
	w := r.start(routeOn("r", "ordered = true", perKey, `retry.backoff = "500ms"`))
	r.publish("jobs.r.a", 5)
	r.publish("jobs.r.b", 5)
	w.awaitOutcomes(10, 0, 0)
	wantNumbers(t, r.api.to("/r/a"), 1, 1, 1, 2, 3, 4, 5)
	wantNumbers(t, r.api.to("/r/b"), 1, 2, 3, 4, 5)
}

func TestBackoffHoldsNoOtherKey(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		if c.Path == "/r/a" {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	r.start(routeOn("r", limits("leaky_bucket 10/s "+perKey), `retry.backoff = "5m"`))
	r.publish("jobs.r.a", 1)
	r.publish("jobs.r.b", 30)
	wantBucket(t, r.api.awaitTo("/r/b", 30), 1, 100*time.Millisecond)
	wantNumbers(t, r.api.to("/r/a"), 1)
}
