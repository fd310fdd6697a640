package schedule

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/shaper/shaper/message"
)

// mostInFlight lets time pass, and returns the most calls that were seen in flight.
func (r *rig) mostInFlight(d time.Duration) (most int) {
	for range d / (10 * ms) {
		r.run(10 * ms)
		most = max(most, r.flights.len())
	}
	return most
}

func (r *rig) publishOver(keys, n int) {
	for i := range n {
		r.publish(fmt.Sprint("k", i%keys), 1)
	}
}

func shapeFor(keys int) Shape {
	if keys > 1 {
		return bySubject
	}
	return Shape{}
}

func TestASlowAPIGetsItsRate(t *testing.T) {
	for _, keys := range []int{1, 5, 2000} {
		r := newRig(t, shapeFor(keys), adaptive(leaky("200/s")))
		r.latency = 3 * time.Second
		r.publishOver(keys, 8000)
		r.run(35 * time.Second)
		wantBetween(t, fmt.Sprint(keys, " keys: calls in 10 s"), between(r.times(""), 25*time.Second, 35*time.Second), 1940, 2000)
	}
}

func TestAnAPIWhoseAnswersVaryInLengthGetsItsRate(t *testing.T) {
	for seed := range uint64(10) {
		random := rand.New(rand.NewPCG(seed, 0))
		r := newRig(t, Shape{}, adaptive(leaky("50/s")))
		r.callTime = func(sent) time.Duration { return time.Duration(5e9 * math.Exp(0.8*random.NormFloat64())) }
		r.publish("a", 15_000)
		r.run(5 * time.Minute)
		wantBetween(t, fmt.Sprint("seed ", seed, ": calls in 3 min"), between(r.times(""), 2*time.Minute, 5*time.Minute), 8730, 9000)
	}
}

func TestABusyAPIIsNotBuried(t *testing.T) {
	for _, keys := range []int{1, 20} {
		r := newRig(t, shapeFor(keys), adaptive(leaky("1000/s")))
		var busyUntil time.Duration
		r.callTime = func(s sent) time.Duration { // It works on eight calls at once, for 100 ms each.
			busyUntil = max(busyUntil, s.at) + 100*ms/8
			return max(busyUntil-s.at, 100*ms)
		}
		r.publishOver(keys, 30_000)
		wantBetween(t, fmt.Sprint(keys, " keys: most in flight"), r.mostInFlight(5*time.Minute), 64, 128)
		wantBetween(t, "delivered", r.count(""), 23_500, 24_000)
	}
}

func TestSteadyTimeoutsDoNotRaiseConcurrency(t *testing.T) {
	r := newRig(t, Shape{}, adaptive(leaky("500/s")))
	times := func(s sent) bool { return s.sequences[0]%2 == 0 }
	r.answer = when(times, message.Answer{Outcome: message.Failed})
	r.callTime = func(s sent) time.Duration {
		if times(s) {
			return 5 * time.Second
		}
		return 50 * ms
	}
	r.publish("a", 100_000)
	r.run(time.Minute)
	wantBetween(t, "most in flight", r.mostInFlight(time.Minute), 1, 128)
}

func TestARouteWithNoLimitKeepsToSixtyFourCalls(t *testing.T) {
	r := newRig(t, Shape{}, adaptive())
	r.latency = 100 * ms
	r.publish("a", 10_000)
	want(t, "most in flight", r.mostInFlight(10*time.Second), 64)
}

func TestAConcurrencyThatIsSetIsACapThatLeavesRoomForOtherKeys(t *testing.T) {
	policy := policyOf(leaky("1000/s"))
	policy.Concurrency = 16
	r := newRig(t, bySubject, policy)
	r.latency = time.Minute
	for i, calls := range []int{8, 4, 2, 1, 1, 0} {
		key := fmt.Sprint("k", i)
		r.publish(key, 100)
		r.run(time.Second)
		want(t, "calls of "+key, len(r.times(key)), calls)
	}
}

func TestFailingKeysHoldAtMostHalfOfTheCalls(t *testing.T) {
	policy := policyOf()
	policy.Concurrency, policy.SeparateReceivers, policy.Attempts = 10, true, 100
	r := newRig(t, bySubject, policy)
	r.answer = when(func(s sent) bool { return s.key != "sound" }, message.Answer{Outcome: message.Failed})
	r.callTime = func(s sent) time.Duration {
		if s.key == "sound" {
			return ms
		}
		return 10 * time.Second
	}
	r.publishOver(30, 300)
	r.run(time.Minute)
	want(t, "most in flight", r.mostInFlight(time.Minute), 5)
	r.publish("sound", 1)
	r.run(2 * ms)
	want(t, "delivered", r.count(""), 1)
}
