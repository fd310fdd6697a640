package schedule

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/timing"
	"github.com/shaper/shaper/message"
)

var delayed = Shape{NotBefore: "{header.At|0s}"}

func (r *rig) order() (sequences []uint64) {
	for _, s := range r.sent {
		sequences = append(sequences, s.sequences...)
	}
	return sequences
}

func TestAScheduledMessageHoldsUpNothingAndExpiresFromItsTime(t *testing.T) {
	policy := policyOf(leaky("1/s"))
	policy.MaxWait = 1500 * ms
	r := newRig(t, Shape{NotBefore: delayed.NotBefore, Ordered: true}, policy)
	r.publish("a", 3, "At", "1h")
	r.publish("a", 1, "At", "soon")
	r.publish("a", 1, "At", "401d")
	r.publish("a", 1)
	r.run(time.Minute)
	report := r.route.Report(r.now)
	want(t, "cause", report.Cause, Scheduled)
	wantAll(t, "backlog, scheduled and oldest", []int64{report.Backlog, report.Scheduled, int64(report.Oldest)}, []int64{0, 3, 0})
	r.run(2 * time.Hour)
	wantAll(t, "order", r.order(), []uint64{6, 1, 2})
	wantAll(t, "times", r.times(""), []time.Duration{0, time.Hour, time.Hour + time.Second})
	want(t, "expired", r.count(message.ReasonExpired), 1)
	want(t, "bad", r.count(message.ReasonBadMessage), 2)
}

func TestParkedMessagesLeaveAtTheirTimesAndInThatOrder(t *testing.T) {
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		shape := Shape{NotBefore: delayed.NotBefore, Key: oneOf(random, "", "{subject}"), Ordered: seed%2 == 0}
		r := newRig(t, shape, policyOf())
		r.window = 512
		due, spread := map[uint64]time.Duration{}, oneOf(random, 1, 100, 100_000)
		for i := range 5000 {
			due[r.sequence+1] = time.Minute + time.Duration(random.IntN(spread))*time.Second
			r.publish(fmt.Sprint("k", i%7), 1, "At", due[r.sequence+1].String())
		}
		r.run(30 * time.Second)
		wantBetween(t, "waits for 5,000 messages", r.route.waits.due.len(), 1, 512+5000/32)
		if seed%3 == 0 {
			r.crash()
		}
		r.run(30 * time.Hour)
		want(t, "calls", len(r.sent), 5000)
		last := map[string]uint64{}
		for _, s := range r.sent {
			n, before := s.sequences[0], last[s.key]
			if s.at != due[n] || shape.Ordered && due[before] == due[n] && before > n {
				t.Fatalf("seed %d: message %d, due at %v, left at %v after message %d", seed, n, due[n], s.at, before)
			}
			last[s.key] = n
		}
	}
}

func TestAFloodThatFallsDueAtOnceHoldsUpNoOtherKey(t *testing.T) {
	r := newRig(t, Shape{NotBefore: delayed.NotBefore, Key: "{subject}"}, policyOf(leaky("10/s", keyed)))
	r.window = 4096
	r.publish("flood", 80_000, "At", "1m")
	r.publish("flood", 1, "At", "59s")
	r.publish("other", 1, "At", "61s")
	r.run(62 * time.Second)
	wantAll(t, "the other key", r.times("other"), []time.Duration{61 * time.Second})
	wantBetween(t, "weight in memory", r.route.parked.weight, 0, mostRoom/2)
}

func TestAPurgeReachesScheduledMessages(t *testing.T) {
	for _, key := range []*string{nil, new("a")} {
		r := newRig(t, Shape{NotBefore: delayed.NotBefore, Key: "{subject}"}, policyOf())
		r.window = 100
		r.publish("a", 1000, "At", "1h")
		r.publish("b", 10, "At", "1h")
		r.run(time.Second)
		upTo := time.Unix(0, int64(r.now))
		r.run(time.Second)
		r.publish("a", 1, "At", "1h")
		for tries := 0; !r.route.Purges().Purge(key, upTo, r.now); tries++ {
			if r.run(time.Second); tries == 5 {
				t.Fatal("the purge does not end")
			}
		}
		kept := 1
		if key != nil {
			kept = 11
		}
		want(t, "purged when it says so", r.count(message.ReasonPurged), 1011-kept)
		r.run(2 * time.Hour)
		want(t, "delivered", r.count(""), kept)
	}
}

func TestARecordThatIsMostlyFinishedIsShrunk(t *testing.T) {
	r := newRig(t, bySubject, policyOf(leaky("1/m", keyed)))
	r.window = 256
	r.change(func(p *Policy) { p.PausedKeys = []string{"k0", "k50", "k100", "k150"} })
	r.publishOver(200, 600)
	r.run(3 * time.Minute)
	r.idle(20 * time.Second)
	stored := 0
	for _, record := range r.records {
		stored += len(slices.DeleteFunc(slices.Clone(record), func(m message.Message) bool { return m.Subject == "" }))
	}
	wantBetween(t, "messages that take space, of 12 that wait", stored, 1, 36)
	r.crash()
	r.change(func(p *Policy) { p.PausedKeys = nil })
	r.run(3 * time.Minute)
	want(t, "calls", len(r.sent), 600)
}

// idle lets time pass with the route maintained every second.
func (r *rig) idle(d time.Duration) {
	for range d / time.Second {
		r.run(time.Second)
	}
}

func opening(t *testing.T, spans ...string) timing.Hours {
	hours, err := timing.ParseHours(spans)
	if err != nil {
		t.Fatal(err)
	}
	return hours
}

func TestCallsStartOnlyWithinTheHoursOfTheirOwnZone(t *testing.T) {
	policy := policyOf(leaky("2/h"))
	policy.Hours = opening(t, "09:00-10:00")
	r := newRig(t, Shape{Timezone: "{header.Zone|UTC}"}, policy)
	r.publish("a", 3)
	r.publish("a", 1, "Zone", "Asia/Tokyo")
	r.publish("a", 1, "Zone", "Nowhere")
	r.run(8 * time.Hour)
	report := r.route.Report(r.now)
	want(t, "cause", report.Cause, Scheduled)
	want(t, "oldest while closed", report.Oldest, 0)
	r.run(70 * time.Minute)
	want(t, "oldest, which counts from the opening", r.route.Report(r.now).Oldest, 10*time.Minute)
	r.run(48 * time.Hour)
	wantAll(t, "times", r.times(""), []time.Duration{0, 9 * time.Hour, 9*time.Hour + 30*time.Minute, 33 * time.Hour})
	want(t, "bad", r.count(message.ReasonBadMessage), 1)
}

var byDocument = Shape{CollapseKey: "{subject}"}

func TestTheNewestGoesAtTheOldestsPlaceOrAtItsOwnIfOrdered(t *testing.T) {
	for ordered, order := range map[bool][]uint64{false: {5, 4, 3}, true: {3, 4, 5}} {
		r := newRig(t, Shape{CollapseKey: "{subject}", Ordered: ordered}, policyOf(leaky("1/s")))
		for _, document := range []string{"a", "b", "c", "b", "a"} {
			r.publish(document, 1)
		}
		r.run(time.Minute)
		wantAll(t, fmt.Sprint("ordered ", ordered), r.order(), order)
		want(t, "superseded", r.count(message.ReasonSuperseded), 2)
	}
}

func TestAParkedMessageKeepsItsPlaceForItsSuccessor(t *testing.T) {
	r := newRig(t, Shape{CollapseKey: "{header.Doc}", Key: "{subject}"}, policyOf(leaky("100/s")))
	r.window = 128
	for round := range 3 {
		for doc := range 3000 {
			if round > 0 {
				doc = 2999 - doc
			}
			r.publish("a", 1, "Doc", fmt.Sprint(doc))
		}
	}
	r.run(time.Minute)
	order := r.order()
	wantBetween(t, "calls", len(order), 3000, 3030)
	// The few that left before their updates came have lost their places.
	updates := slices.DeleteFunc(order, func(sequence uint64) bool { return sequence <= 3000 || sequence > 8970 })
	slices.Reverse(updates)
	want(t, "the third round went in the order of the first", len(updates) == 2970 && slices.IsSorted(updates) && updates[0] == 6001, true)
}

func TestAnUpdateDuringACallOrABackoffIsSentAfterIt(t *testing.T) {
	r := newRig(t, byDocument, policyOf())
	r.latency, r.answer = time.Second, when(func(s sent) bool { return s.sequences[0] == 3 }, failed)
	r.publish("a", 1)
	r.run(300 * ms)
	r.publish("a", 2)
	r.run(1800 * ms)
	r.publish("a", 1)
	r.run(time.Minute)
	wantAll(t, "order", r.order(), []uint64{1, 3, 4})
	wantAll(t, "times", r.times(""), []time.Duration{0, time.Second, 2100 * ms})
}

func TestAnUpdateIsNotOvertakenByAScheduledOneThatIsStillBeingReadBack(t *testing.T) {
	r := newRig(t, Shape{NotBefore: delayed.NotBefore, Key: "{subject}", CollapseKey: "{subject}"}, policyOf())
	r.window = 128
	r.publish("a", 1, "At", "2m")
	r.run(119 * time.Second)
	r.storeTime = 5 * time.Second
	r.run(2 * time.Second)
	r.storeTime = 0
	r.publish("a", 1)
	r.run(time.Minute)
	order := r.order()
	want(t, "the last to be sent", order[len(order)-1], 2)
}

func TestAnUpdateIsNotSettledWhileARecordCouldBringBackItsPredecessor(t *testing.T) {
	r := newRig(t, byDocument, policyOf(leaky("1/s")))
	r.window = 4
	for _, document := range []string{"a", "b", "c", "d", "b"} {
		r.publish(document, 1)
	}
	// The first Park has the old "b". Its record lands only after the new "b" has been sent.
	var slow *Work
	for slow == nil {
		var work Work
		r.route.Maintain(r.now)
		r.sched.Step(r.now, &work)
		for _, c := range work.Calls {
			r.call(c)
		}
		if len(work.Parks) > 0 {
			slow = &work
		}
		r.now += Instant(10 * ms)
	}
	r.run(time.Minute)
	want(t, "the update was sent", slices.Contains(r.order(), 5), true)
	_, unacked := r.unacked[5]
	want(t, "its source still has it", unacked, true)
	r.store(slow)
	r.run(time.Minute)
	want(t, "unacked after the record has landed", len(r.unacked), 0)
}

func TestACollapseWaitsForQuietButNotForEver(t *testing.T) {
	policy := policyOf()
	policy.CollapseWait, policy.CollapseLongest = 500*ms, 2*time.Second
	r := newRig(t, byDocument, policy)
	for range 50 {
		r.publish("busy", 1)
		r.run(100 * ms)
		if r.sequence == 10 {
			r.publish("quiet", 1)
		}
	}
	r.run(time.Minute)
	wantAll(t, "times", r.times(""), []time.Duration{1500 * ms, 2 * time.Second, 4 * time.Second, 5400 * ms})
	want(t, "the last", r.order()[3], r.sequence)
}

func TestABatchHasOnlyTheNewestOfEachKey(t *testing.T) {
	r := newRig(t, byDocument, batching(3, leaky("1/s")))
	r.publishOver(5, 50)
	r.run(time.Minute)
	wantAll(t, "sizes", sizes(r.sent), []int{3, 2})
	wantAll(t, "order", r.order(), []uint64{46, 47, 48, 49, 50})
}

func TestAReplaySupersedesNothingThatWaits(t *testing.T) {
	r := newRig(t, byDocument, policyOf())
	replay := func(subject string) {
		m := r.message(subject)
		m.Replay = &message.Replay{}
		r.admit(m)
	}
	r.publish("a", 1)
	replay("a")
	replay("b")
	r.publish("b", 1)
	r.run(time.Second)
	replay("a")
	r.run(time.Second)
	wantAll(t, "order", r.order(), []uint64{1, 4, 5})
}
