package schedule

import (
	"fmt"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/proptest"
	"github.com/shaper/shaper/message"
)

// The same callers come to two routes. The one that takes them for messages finds out who is in time
// by letting all of them wait.
func TestCallersAreRefusedEarlyOnlyIfTheyWouldExpire(t *testing.T) {
	t.Parallel()
	kinds := []algorithms.Kind{algorithms.LeakyBucket, algorithms.TokenBucket, algorithms.FixedWindow, algorithms.SlidingWindow}
	proptest.Check(t, func(t *rapid.T) {
		kind, count := rapid.SampledFrom(kinds).Draw(t, "kind"), rapid.Int64Range(1, 7).Draw(t, "count")
		limit := limitOf(kind, fmt.Sprint(count, "/s"), func(l *budget.Limit) {
			if kind == algorithms.TokenBucket {
				l.Config.Burst = count + 1
			}
		})
		maxWait := time.Duration(rapid.IntRange(1, 400).Draw(t, "maxWait"))*10*time.Millisecond + 3*time.Millisecond
		earlier, pause := rapid.IntRange(0, 8).Draw(t, "earlier"), time.Duration(rapid.IntRange(0, 30).Draw(t, "pause"))*50*time.Millisecond
		var calls [2]int
		for i, callers := range []bool{false, true} {
			policy := policyOf(limit)
			policy.MaxWait, policy.DropExpired, policy.Callers = maxWait, true, callers
			r := newRig(t, Shape{}, policy)
			r.publish("a", earlier)
			r.run(pause)
			r.publish("a", 60)
			r.run(time.Millisecond)
			refusedAtOnce := r.count(message.ReasonExpired)
			r.run(time.Minute)
			calls[i] = len(r.times(""))
			if late := r.count(message.ReasonExpired) - refusedAtOnce; callers && late > int(count) {
				t.Fatalf("%d callers waited in vain", late)
			}
		}
		if calls[0] != calls[1] {
			t.Fatalf("%d callers were in time, and %d had a call", calls[0], calls[1])
		}
	})
}
