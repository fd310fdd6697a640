package budget

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/proptest"
)

// madeCall is a call as the independent calculation sees it.
type madeCall struct {
	at     Instant
	config algorithms.Config // in force at the time
	// between lists the rules that were in force since the call before.
	between []algorithms.Config
	// lost is set if a crash followed, and the call's rule was too quick to be written ahead.
	lost bool
}

// mostIn returns how many calls c allows from one instant to another, both included. Times are
// rounded to whole nanoseconds, and a leaky bucket may catch up by 2 ms.
func mostIn(c algorithms.Config, from, to Instant) int64 {
	count, period := c.Rate.Count, Instant(c.Rate.Period)
	switch {
	case c.Kind == algorithms.LeakyBucket:
		return 1 + int64(to-from+Instant(2*ms))*count/int64(period)
	case c.Kind == algorithms.TokenBucket:
		return c.Burst + int64(to-from+1)*count/int64(period)
	case c.Kind == algorithms.SlidingWindow:
		return count * int64((to-from)/period+1)
	case c.FromFirstMessage:
		return count * int64((to-from)/period+2)
	}
	return count * int64(to/period-from/period+1)
}

// passes reports whether the last of the calls is one too many for the rule that let it out.
//
// A window counts every call in it, whichever rule let that call out. A bucket has no window, so a
// stretch of calls across a change must keep to one of the two rules, for the period of the earlier.
//
// The calls of a key that was then idle for long enough to be forgotten count only under the rule that
// they were made under. Calls that a crash has lost count only until that rule is replaced.
func passes(calls []madeCall, keyed bool) bool {
	last := calls[len(calls)-1]
	c, period := last.config, Instant(last.config.Rate.Period)
	window, most := c.Kind == algorithms.SlidingWindow || c.Kind == algorithms.FixedWindow, c.Rate.Count
	if c.FromFirstMessage {
		most *= 2 // where its windows start is for the limiter to say, and a period can straddle two
	}
	configs, n := []algorithms.Config{c}, int64(0)
	var idle, changed bool
	for i, call := range slices.Backward(calls) {
		idle = idle || keyed && i+1 < len(calls) && calls[i+1].at-call.at >= Instant(time.Second)
		if window && (call.at <= last.at-period || c.Kind == algorithms.FixedWindow && !c.FromFirstMessage && call.at/period != last.at/period) {
			break
		}
		if !slices.Contains(configs, call.config) && !window {
			configs = append(configs, call.config)
		}
		if len(configs) > 2 || len(configs) == 2 && last.at-call.at >= Instant(configs[1].Rate.Period) {
			break
		}
		if call.config == c && (!call.lost || !changed) || !call.lost && !idle && !c.FromFirstMessage {
			n++
		}
		if window && n > most || !window &&
			!slices.ContainsFunc(configs, func(c algorithms.Config) bool { return n <= mostIn(c, call.at, last.at) }) {
			return true
		}
		for _, other := range call.between {
			changed = changed || other != c
			if !slices.Contains(configs, other) && !window {
				configs = append(configs, other)
			}
		}
	}
	return false
}

func describe(c algorithms.Config) string {
	return fmt.Sprintf("%s %s, burst %d, from first %v", c.Kind, c.Rate, c.Burst, c.FromFirstMessage)
}

func drawLimit(t *rapid.T) Limit {
	count := rapid.SampledFrom([]int64{1, 4, 30}).Draw(t, "count")
	text := fmt.Sprint(count, "/", rapid.SampledFrom([]string{"s", "8s", "30s", "2m"}).Draw(t, "period"))
	return []Limit{leaky(text), bucket(text, count), bucket(text, 3), sliding(text), fixed(text), fixed(text, fromFirst)}[rapid.IntRange(0, 5).Draw(t, "kind")]
}

func TestNoSeriesOfChangesRestartsAndCrashesPassesOrStarvesALimit(t *testing.T) {
	t.Parallel()
	proptest.Check(t, func(t *rapid.T) {
		pool := []Limit{drawLimit(t), drawLimit(t), drawLimit(t)}
		key := rapid.SampledFrom([]string{"", "a"}).Draw(t, "key")
		for i := range pool {
			if key != "" {
				keyed(&pool[i])
			}
		}
		file := pool[0]
		r := newRig(t, file)
		var calls []madeCall
		var own KeyRule
		var steps []string
		var longestRefill time.Duration
		var between []algorithms.Config
		// inForce works out the key's rule from the order of precedence alone.
		inForce := func() algorithms.Config {
			l := r.limits[0]
			if len(l.Overrides) > 0 {
				return l.Overrides[0].Config
			}
			if own.Rate.Count > 0 && l.FileRate.Count == 0 {
				l.Config.Rate = own.Rate
			}
			return l.Config
		}
		send := func(n int, d time.Duration) int {
			a, _ := algorithms.New(inForce())
			between, longestRefill = append(between, inForce()), max(longestRefill, a.Refill())
			times := r.send(key, n, d)
			for _, at := range times {
				calls, between = append(calls, madeCall{at: at, config: inForce(), between: between}), nil
				if passes(calls, key != "") {
					t.Fatalf("call %d, at %v, passes %s, after %s", len(calls), time.Duration(at-epoch), describe(inForce()), steps)
				}
			}
			return len(times)
		}
		for range 14 {
			other := pool[rapid.IntRange(0, 2).Draw(t, "other")]
			step := rapid.SampledFrom([]string{"reload", "order", "key order", "own rule", "restart", "crash", "wait"}).Draw(t, "step")
			steps = append(steps, fmt.Sprintf("\n%d calls by %v under %s; %s", len(calls), time.Duration(r.now-epoch), describe(inForce()), step))
			switch {
			case step == "reload":
				file = other
				r.change(file)
			case step == "order":
				r.change(ordered(file, other.Config.Rate.String()))
			case step == "key order" && key != "":
				r.change(orderedFor(file, key, other.Config.Rate.String()))
			case step == "own rule" && key != "":
				own = KeyRule{Rate: other.Config.Rate}
				r.setRule(key, own)
				r.save()
			case step == "restart":
				r.restart()
				r.setRule(key, own)
			case step == "crash":
				for i, call := range calls {
					a, _ := algorithms.New(call.config)
					calls[i].lost = a.Refill() < 11*time.Second
				}
				r.crash()
				r.setRule(key, own)
			default:
				r.wait(time.Duration(rapid.IntRange(0, 40_000).Draw(t, "idle")) * ms)
			}
			send(rapid.IntRange(0, 60).Draw(t, "calls"), time.Duration(rapid.IntRange(0, 20_000).Draw(t, "for"))*ms)
			r.wait(0)
		}

		// A window is held for at most its own period. A bucket may first owe what the slowest rule let out.
		c := inForce()
		held := c.Rate.Period
		if c.Kind == algorithms.LeakyBucket || c.Kind == algorithms.TokenBucket {
			held += 4 * longestRefill
		}
		if send(1, held) == 0 {
			t.Fatalf("no call in %v under %s, after %s", held, describe(c), steps)
		}
		if got := send(1000, 4*c.Rate.Period); int64(got) < 3*c.Rate.Count {
			t.Fatalf("%d calls in four periods of %s, after %s", got, describe(c), steps)
		}
	})
}
