package algorithms

import (
	"bytes"
	"cmp"
	"flag"
	"math"
	"os"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/proptest"
)

// TestMain has each property checked 400 times, unless the command line gives another number.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.checks", "400"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func property(t *testing.T, check func(*rapid.T)) {
	t.Helper()
	t.Parallel()
	proptest.Check(t, check)
}

func TestNeverOver(t *testing.T) {
	property(t, func(t *rapid.T) { drawSender(t, drawConfig(t)).run(t) })
}

// A call that is made to wait would have broken the limit at any earlier instant.
func TestNeverIdle(t *testing.T) {
	property(t, func(t *rapid.T) {
		c := drawConfig(t).warm(0)
		if c.Slots <= 2 {
			c.Slots = 0
		}
		// Calls that share a slot may be remembered for as much longer as the slot is wide.
		model := c
		if slots := cmp.Or(c.Slots, defaultSlots); c.Kind == SlidingWindow && c.Rate.Count > int64(slots) {
			model.Margin += time.Duration(period(c)) / time.Duration(slots-1)
		}
		s := drawSender(t, c)
		for range 40 {
			cost := s.arrive(t)
			asked, before := s.now, s.sent
			s.send(cost)
			for _, early := range []Instant{asked, asked + (s.now-asked)/2, s.now - 1} {
				if asked < s.now && before.allows(model, early, cost, 0) {
					t.Fatalf("%+v: %d waited until %d, but could have left at %d, after %v", c, cost, s.now, early, before)
				}
			}
		}
	})
}

func TestWarmupMatchesGuava(t *testing.T) {
	property(t, func(t *rapid.T) {
		c := leaky("1/s").margin(time.Duration(rapid.IntRange(0, 100).Draw(t, "margin")) * ms)
		c.Rate.Count = rapid.Int64Range(1, 300).Draw(t, "count")
		c.Warmup = time.Duration(rapid.IntRange(1, 10_000).Draw(t, "warmup")) * ms
		s, model := &sender{Algorithm: must(New(c)), now: start}, newGuava(c)
		for range 40 {
			at := model.free
			// Guava has no catching up, so a late call is late by more than that.
			if late := rapid.IntRange(-3000, 3000).Draw(t, "late"); late > 2 {
				at += float64(late) * float64(ms)
				s.now = start + Instant(at)
			}
			cost := rapid.Int64Range(1, 20).Draw(t, "cost")
			s.send(cost)
			model.acquire(at, cost)
			if got := float64(s.now - start); math.Abs(got-at) > float64(5*us) {
				t.Fatalf("%+v: a call left at %v, want %v", c, time.Duration(got), time.Duration(at))
			}
		}
	})
}

// Timers fire late, and by different amounts.
func TestBacklogUsesTheLimit(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]Config{
		"leaky":            leaky("5000/s"),
		"leaky, warm-up":   leaky("5000/s").warm(400 * ms),
		"token, warm-up":   token("5000/s", 50).warm(400 * ms),
		"sliding":          sliding("5000/s"),
		"sliding, by slot": sliding("1001/s"),
	} {
		s := &sender{Algorithm: must(New(c)), now: start}
		for s.now < start.add(20*time.Second) {
			if next := s.Next(&s.state, s.now, 1); next > s.now {
				s.now = next.add(time.Duration(len(s.sent)*7919%1500) * us)
			}
			s.send(1)
			s.now += Instant(150 * us)
		}
		if used := float64(len(s.sent)) / 20 / c.Rate.PerSecond(); used < 0.98 {
			t.Errorf("%s used %.1f%% of its limit", name, 100*used)
		}
		if remembered := len(s.state.more.live()) + 1; remembered > defaultSlots {
			t.Errorf("%s remembers %d instants", name, remembered)
		}
	}
}

func TestForgettingAndStoringChangeNothing(t *testing.T) {
	property(t, func(t *rapid.T) {
		kept := drawSender(t, drawConfig(t))
		other := *kept
		for range 40 {
			cost := kept.arrive(t)
			if rapid.Bool().Draw(t, "just fresh") {
				kept.now = max(kept.now, other.FreshAt(&other.state))
			}
			other.now = kept.now
			if other.FreshAt(&other.state) <= other.now {
				other.state = State{}
			}
			kept.send(cost)
			other.send(cost)
			if other.now != kept.now {
				t.Fatalf("%+v: a call left at %d, and at %d if the state was kept", kept.Config(), other.now, kept.now)
			}
			var err error
			if other.state, _, err = DecodeState(other.state.Append(nil)); err != nil {
				t.Fatal(err)
			}
		}
	})
}

// A clock that steps back runs behind true time, and the limit must hold in true time.
func TestClockSteppingBackGainsNothing(t *testing.T) {
	property(t, func(t *rapid.T) {
		c := drawConfig(t)
		s := drawSender(t, c)
		var behind, latest Instant
		var truth history
		for range 40 {
			back := period(c) * Instant(rapid.IntRange(-20, 10).Draw(t, "back")) / 7
			if back > 0 {
				s.now, behind = s.now-back, behind+back
			}
			cost := s.arrive(t)
			s.send(cost)
			at, model := s.now+behind, c
			if latest = max(latest, s.now); c.Kind == FixedWindow {
				// A fixed window exists only on the clock: the latest one must not be overfilled.
				if at = latest; c.followsClock() {
					model.Margin = 0
				}
			}
			if !truth.allows(model, at, cost, catchUp) {
				t.Fatalf("%+v: %d at %d is over the limit, after %v", c, cost, at, truth)
			}
			truth = append(truth, entry{at, cost})
		}
	})
}

func TestSpentCoversAnyPast(t *testing.T) {
	property(t, func(t *rapid.T) {
		s := drawSender(t, drawConfig(t))
		s.unit = s.Config().Kind == LeakyBucket
		s.run(t)
		s.arrive(t)
		s.state = Spent(s.Algorithm, s.now)
		if _, warmth := s.state.ramp(); warmth != 0 {
			t.Fatalf("a warmth of %d", warmth)
		}
		if s.Config().FromFirstMessage {
			// Where the old window ended is unknown, so a whole one must pass.
			if next := s.Next(&s.state, s.now, 1); next < s.now+period(s.Config()) {
				t.Fatalf("spent at %d, and a call may leave at %d", s.now, next)
			}
		}
		s.run(t)
	})
}

// The calls that a state still answers for must count in full against the new limit.
func TestCarryCountsEarlierCalls(t *testing.T) {
	property(t, func(t *rapid.T) {
		from, to := drawConfig(t), drawConfig(t)
		if rapid.Bool().Draw(t, "a raise") && from.isBucket() {
			to = from
			to.Rate.Count += rapid.Int64Range(1, 100).Draw(t, "more")
		}
		s := drawSender(t, from)
		s.unit = from.Kind == LeakyBucket
		s.run(t)
		known := s.known(to)
		s.arrive(t)

		before := s.state.Append(nil)
		next := &sender{Algorithm: must(New(to)), now: s.now, sent: known}
		next.state = Carry(s.Algorithm, next.Algorithm, &s.state, s.now)
		if next.FreshAt(&next.state) > s.now.add(maxRefill) {
			t.Skip("debt is not counted beyond 30 years")
		}
		if to.FromFirstMessage {
			// Its windows depend on calls that nobody remembers. The last call is in one of them.
			last := known[len(known)-1]
			if at := next.Next(&next.state, s.now, next.MaxCost()); at == last.at {
				t.Fatalf("%+v to %+v: a whole window may leave beside the last call", from, to)
			}
		} else {
			next.run(t)
		}
		if !bytes.Equal(before, s.state.Append(nil)) {
			t.Fatal("the old state changed")
		}
	})
}

// known returns the calls that the sender's limit has to remember, for a change to another.
func (s *sender) known(to Config) history {
	c, last := s.Config(), len(s.sent)-1
	first := last
	switch {
	case c.Kind == TokenBucket && to.Kind == TokenBucket && period(to) == period(c) && to.Rate.Count >= c.Rate.Count:
		first = 0
	case c.Kind == SlidingWindow:
		for first > 0 && s.now-s.sent[first-1].at < period(c) {
			first--
		}
	case c.followsClock():
		for first > 0 && window(c, zones[c.Timezone], s.sent[first-1].at) == window(c, zones[c.Timezone], s.now) {
			first--
		}
	}
	return s.sent[first:]
}
