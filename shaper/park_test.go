package shaper

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/message"
)

func TestACrashAtAnyWriteLosesNothingAndKeepsOrderAndLimit(t *testing.T) {
	for seed := range uint64(40) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			inRig(t, func(t *testing.T, r *rig) { crashAgainAndAgain(t, r, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

func crashAgainAndAgain(t *testing.T, r *rig, random *rand.Rand) {
	const keys = 6
	for len(r.in.msgs) < 600 {
		r.in.publish(fmt.Sprint("k", random.IntN(keys)), 1+random.IntN(40))
	}
	route := r.route(limitOf(algorithms.SlidingWindow, "10/s", "{subject}"), limitOf(algorithms.SlidingWindow, "400/20s", ""))
	route.Key, route.Ordered = "{subject}", true
	var crashes []time.Duration
	for range 8 {
		r.start(1+random.IntN(120), route)
		select {
		case <-r.life.crashed:
			crashes = append(crashes, r.life.crashedAt.Sub(r.began))
		case <-time.After(30 * time.Second):
		}
		// A dead worker would hold up the next only by the virtual time that its stop takes.
		go r.stop()
		t.Cleanup(r.stop)
		time.Sleep(100 * ms)
	}
	r.start(0, route)
	time.Sleep(2 * time.Minute)

	last := map[uint64]seen{}
	for _, c := range r.seen("") {
		if before, again := last[c.sequence]; again {
			want(t, "a repeat's ID", c.id, before.id)
			if !slices.ContainsFunc(crashes, func(at time.Duration) bool { return before.at <= at && at-before.at < 60*ms }) {
				t.Errorf("message %d was sent at %v and again, and the crashes were at %v", c.sequence, before.at, crashes)
			}
		}
		last[c.sequence] = c
	}
	want(t, "messages delivered", len(last), len(r.in.msgs))
	wantBetween(t, "calls in the busiest 20 s", peak(r.seen(""), 20*time.Second), 1, 400)
	for k := range keys {
		calls := r.seen(fmt.Sprint("k", k))
		want(t, "in order", inOrder(calls), true)
		wantBetween(t, "calls in a key's busiest second", peak(calls, time.Second), 0, 10)
	}
	wantBetween(t, "records written", r.holdings().written, 10, 1000)
	want(t, "records left", r.holdings().records, 0)
	want(t, "messages without an ack", r.holdings().unacked, 0)
}

func TestAQuietKeyDoesNotWaitForABacklog(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("hot", 5000)
		r.start(0, r.route(leaky("10/s", "{subject}")))
		time.Sleep(time.Second)
		r.in.publish("quiet", 1)
		time.Sleep(10 * time.Second)
		want(t, "the quiet key's call", r.seen("quiet")[0].at, time.Second)
		hot := r.seen("hot")
		want(t, "the hot key's 100 gaps", hot[100].at-hot[0].at, 10*time.Second)
		s := r.status()
		want(t, "backlog", s.Backlog, int64(5000-len(hot)))
		wantBetween(t, "parked", s.Parked, 3500, 5000)
		want(t, "busiest key", s.BusiestKeys[0].Key, "hot")
		wantBetween(t, "seconds to drain", *s.DrainSeconds, 480, 500)
	})
}

func TestAPlainBacklogStaysInItsSource(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("a", 5000)
		r.start(0, r.route(leaky("10/s", "")))
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 600)
		want(t, "records written", r.holdings().written, 0)
	})
}

func TestMoreParkedLinesThanFitInMemoryStillTakeTurns(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		const keys = 30_000
		for k := range keys {
			r.in.publish(fmt.Sprint("k", k), 3)
		}
		route := r.route(leaky("1/h", ""))
		route.Key = "{subject}"
		r.start(0, route)
		time.Sleep(time.Minute)
		wantBetween(t, "parked", r.status().Parked, 2*keys, 3*keys)
		route.Limits = []Limit{leaky("2000/s", "")}
		r.reload(route)
		time.Sleep(time.Minute)
		calls := r.seen("")
		want(t, "calls", len(calls), 3*keys)
		served := map[string]bool{}
		for _, c := range calls[:keys+2] {
			served[c.subject] = true
		}
		want(t, "keys served in the first round", len(served), keys)
		wantBetween(t, "time for all", calls[len(calls)-1].at-calls[1].at, 44*time.Second, 46*time.Second)
	})
}

func TestWithNoRoomToParkMessagesStayInTheirSource(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.full = true
		r.in.publish("hot", 300)
		r.start(0, r.route(leaky("10/s", "{subject}")))
		time.Sleep(5 * time.Second)
		want(t, "it says why", strings.Contains(r.status().HeldBy, "no room"), true)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), 300)
		want(t, "in order", inOrder(r.seen("")), true)
	})
}

func TestANewKeyAppliesToParkedMessagesInOrder(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		for i := range 300 {
			r.in.publish(fmt.Sprintf("t%d.u%d", i%2, i%6), 1+i%3)
			time.Sleep(time.Microsecond)
		}
		route := r.route(leaky("1/h", "{subject}"))
		route.Key, route.Ordered = "{subject}", true
		r.start(0, route)
		time.Sleep(10 * time.Second)
		want(t, "calls under the old key", len(r.seen("")), 6)
		route.Key, route.Limits = "{subject.1}", []Limit{leaky("10/s", "{subject.1}")}
		r.reload(route)
		time.Sleep(time.Minute)
		want(t, "calls", len(r.seen("")), len(r.in.msgs))
		tenant := slices.DeleteFunc(r.seen("")[6:], func(c seen) bool { return c.subject[:2] != "t0" })
		want(t, "a tenant's busiest second", peak(tenant, time.Second), 10)
		want(t, "a tenant's messages in order", inOrder(tenant), true)
	})
}

func TestParkedMessagesExpireOnTime(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		for k := range 500 {
			r.in.publish(fmt.Sprint("k", k), 3)
		}
		route := r.route(leaky("1/h", "{subject}"))
		route.MaxWait = time.Minute
		r.start(0, route)
		time.Sleep(59 * time.Second)
		want(t, "dead letters before their time", r.status().Totals.DeadLettered, 0)
		time.Sleep(2 * time.Second)
		want(t, "expired", r.status().Totals.DeadLetteredBy[string(message.ReasonExpired)], 1000)
		want(t, "records left", r.holdings().records, 0)
	})
}

func TestParkedRetriesKeepTheirAttemptsAndHoldUpNothing(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		for range 200 {
			r.in.publish("bad", 1)
			r.in.publish("good", 1)
		}
		route := r.route(leaky("100/s", ""))
		route.Retry = Retry{Attempts: 2, Backoff: time.Minute}
		route.Sink = r.sink(func(_ context.Context, m *Message) error {
			switch {
			case m.Subject == "good":
				return nil
			case m.Attempts == 0:
				return errors.New("not yet")
			}
			return Reject(errors.New("never"))
		})
		r.start(0, route)
		time.Sleep(10 * time.Second)
		want(t, "good calls", len(r.seen("good")), 200)
		r.stop()
		r.start(0, route)
		time.Sleep(30 * time.Second)
		want(t, "bad calls during the backoff", len(r.seen("bad")), 200)
		time.Sleep(time.Minute)
		want(t, "bad calls", len(r.seen("bad")), 400)
		want(t, "rejected on the second attempt", r.status().Totals.DeadLetteredBy[string(message.ReasonRejected)], 200)
	})
}

func TestAFloodThatIsParkedWhileDeadLettersAreFullKeepsItsVerdictsInLittleRoom(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		const flood = 4000
		limit := limitOf(algorithms.SlidingWindow, "10/s", "{subject}")
		limit.Overflow = DeadLetter
		r.noLetters.Store(true)
		r.start(0, r.route(limit))
		r.in.publish("hot", flood)
		time.Sleep(2 * time.Second)
		r.in.publish("hot", 5) // within the limit, but behind the flood
		r.in.publish("quiet", 100)
		time.Sleep(2 * time.Second)
		want(t, "the quiet key's calls", len(r.seen("quiet")), 10)
		r.stop()
		wantBetween(t, "entries in the journal", len(r.journals[control.RouteOwner("api")].entries), 1, flood/8)

		r.noLetters.Store(false)
		r.start(0, r.route(limit))
		time.Sleep(time.Minute)
		r.stop()
		want(t, "the hot key's calls", len(r.seen("hot")), 15)
		want(t, "dead letters", len(r.letters), flood-10+90)
		want(t, "their reason", r.letters[flood/2].Reason, "overflow")
		want(t, "their detail", r.letters[flood/2].Detail, r.letters[0].Detail)
		want(t, "records left", r.holdings().records, 0)
	})
}
