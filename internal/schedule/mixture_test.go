package schedule

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/message"
)

var mixtures = flag.Uint64("mixtures", 150, "how many mixtures of features and faults to draw")

// mixture is a route with features drawn at random, and what the test knows of its messages.
type mixture struct {
	*rig
	random *rand.Rand
	body   []byte
	// events has the messages by their sequence, from 1.
	events  []event
	crashed bool
	// busyUntil is when the last call for each document ends.
	busyUntil map[string]Instant
}

type event struct {
	document string
	due      Instant
	replay   bool
}

// Whatever is combined, each message ends, none leaves early, a document's last message is its last call, and
// every count is back at zero afterwards.
func TestAnyMixtureOfFeaturesAndFaultsEndsEveryMessage(t *testing.T) {
	// These have each found a fault.
	seeds := []uint64{791, 978, 1008, 1266}
	for seed := range *mixtures {
		seeds = append(seeds, seed)
	}
	for _, seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			m := drawMixture(t, seed)
			for range 60 {
				m.act()
				m.run(oneOf(m.random, 0, ms, 20*ms, 300*ms, 3*time.Second))
			}
			m.heal()
			m.checkCounts(t)
			m.checkOrder(t)
			m.checkCalls(t)
		})
	}
}

func drawMixture(t *testing.T, seed uint64) *mixture {
	random := rand.New(rand.NewPCG(seed, 1))
	shape := Shape{
		Key: oneOf(random, "", "{subject}"), Ordered: random.IntN(3) == 0,
		NotBefore: oneOf(random, "", delayed.NotBefore), CollapseKey: oneOf(random, "", "{header.Doc}", "{header.Doc}"),
	}
	if !shape.Ordered {
		shape.Priority = oneOf(random, "", "", "{header.Priority}")
	}
	policy := adaptive(oneOf(random, leaky("20/s"), leaky("1000/s")))
	if shape.Key != "" && random.IntN(2) == 0 {
		policy.Limits = append(policy.Limits, leaky("10/s", keyed))
	}
	policy.BatchSize, policy.BatchWait = oneOf(random, 1, 5), oneOf(random, 0, 100*ms)
	policy.Backoff, policy.MaxWait = oneOf(random, 100*ms, 5*time.Second), oneOf(random, 0, 0, 20*time.Second)
	policy.CollapseWait, policy.CollapseLongest = oneOf(random, 0, 200*ms, 3*time.Second), 10*time.Second
	m := &mixture{rig: newRig(t, shape, policy), random: random, busyUntil: map[string]Instant{}}
	m.window, m.storeTime, m.body = oneOf(random, 8, 64), oneOf(random, 0, 5*ms, 150*ms), make([]byte, oneOf(random, 0, 2<<20))
	m.callTime = func(s sent) time.Duration {
		took := oneOf(random, ms, 50*ms, time.Second)
		for _, sequence := range s.sequences {
			e := m.events[sequence-1]
			if m.now < e.due || shape.CollapseKey != "" && m.now < m.busyUntil[e.document] {
				t.Fatalf("message %d left at %v: before its time, or beside another of its document", sequence, s.at)
			}
			m.busyUntil[e.document] = m.now + Instant(took)
		}
		return took
	}
	t.Logf("%+v\n%+v\nwindow %d, stores take %v, bodies of %d", shape, policy, m.window, m.storeTime, len(m.body))
	return m
}

func (m *mixture) nextMessage(replay bool) message.Message {
	subject, delay := fmt.Sprint("k", m.random.IntN(4)), time.Duration(0)
	if m.shape.NotBefore != "" && !replay {
		delay = oneOf(m.random, 0, 0, 100*ms, 4*time.Second, 70*time.Second)
	}
	document := fmt.Sprint(subject, "/", m.random.IntN(12))
	m.events = append(m.events, event{document, m.now + Instant(delay), replay})
	next := m.message(subject, "Doc", document, "At", delay.String(), "Priority", subject[1:])
	next.Body = m.body
	return next
}

// act has one thing happen to the route.
func (m *mixture) act() {
	switch m.random.IntN(18) {
	case 0:
		m.crash()
		m.crashed = true
		clear(m.busyUntil)
	case 1, 2:
		share := oneOf(m.random, 0, 0.3, 1)
		answer := oneOf(m.random, failed, failed, message.Answer{Outcome: message.Rejected},
			message.Answer{Outcome: message.Throttled}, message.Answer{Outcome: message.Throttled, Wait: time.Second})
		m.answer = when(func(sent) bool { return m.random.Float64() < share }, answer)
	case 3:
		m.full = m.random.IntN(3) == 0
	case 4:
		m.change(func(p *Policy) { p.PausedKeys = oneOf(m.random, nil, []string{"k0"}) })
	case 5:
		replay := m.nextMessage(true)
		replay.Replay = &message.Replay{}
		m.lastRecord++
		m.records[m.lastRecord] = []message.Message{replay}
		m.index(m.lastRecord)
		m.route.Indexed()
	case 6:
		m.route.Reset(nil, m.now)
	case 7:
		m.route.Purges().Purge(oneOf(m.random, nil, new("k1")), time.Unix(0, int64(m.now)-int64(10*time.Second)), m.now)
	case 8:
		m.change(func(p *Policy) {
			p.CollapseWait, p.BatchSize, p.Paused = oneOf(m.random, 0, time.Second), oneOf(m.random, 1, 3, 5), m.random.IntN(4) == 0
		})
	default:
		for range oneOf(m.random, 1, 5, 30) {
			m.unread = append(m.unread, m.nextMessage(false))
		}
	}
}

// heal ends every fault, and lets the route finish.
func (m *mixture) heal() {
	m.answer, m.full = when(func(sent) bool { return false }, failed), false
	// A change of policy wakes every line, which could hide a line that nothing else would wake.
	if m.policy.PausedKeys != nil || m.policy.Paused {
		m.change(func(p *Policy) { p.PausedKeys, p.Paused = nil, false })
	}
	for left := 3600; left > 0 && m.route.backlog+int64(len(m.unread)) > 0; left-- {
		m.run(time.Second)
	}
	m.idle(90 * time.Second)
}

func (m *mixture) checkCounts(t *testing.T) {
	r := m.route
	for what, n := range map[string]int{
		"messages":        int(r.backlog) + len(m.unread) + len(m.unacked),
		"parked messages": int(r.parked.count), "weight": r.parked.weight, "records": len(m.records),
		"waits": r.waits.due.len() + r.waits.toRejudge, "groups": r.collapser.groups.Len(), "batches": len(r.notes.batches),
		"progress": len(r.parked.progress), "blocked lines": len(r.deadLetterBlocked), "calls": r.receiver.Calls(),
	} {
		want(t, what+" left", n, 0)
	}
	for _, l := range r.lines.All() {
		if l != r.lines.only || l.waiting() > 0 {
			t.Errorf("line %q is left with %d messages and hold %d", l.key, l.waiting(), l.hold)
		}
	}
	if t.Failed() {
		t.FailNow()
	}
}

func (m *mixture) checkCalls(t *testing.T) {
	ends := map[uint64]*Disposition{}
	for _, it := range m.ended {
		if _, again := ends[it.Sequence]; again && !m.crashed {
			t.Fatalf("message %d ended twice", it.Sequence)
		}
		ends[it.Sequence] = it.Disposition
	}
	want(t, "messages that ended", len(ends), len(m.events))
	if m.shape.CollapseKey == "" {
		return
	}
	// A replay may be sent after anything. The newest of the others is the one that is due last, though one
	// that was published later may follow it out of a backlog in the source.
	newest, lastCall := map[string]uint64{}, map[string]uint64{}
	for i, e := range m.events {
		if n := newest[e.document]; !e.replay && (n == 0 || e.due >= m.events[n-1].due) {
			newest[e.document] = uint64(i + 1)
		}
	}
	for _, sequence := range slices.DeleteFunc(m.order(), func(n uint64) bool { return m.events[n-1].replay }) {
		lastCall[m.events[sequence-1].document] = sequence
	}
	for document, n := range newest {
		if d := ends[n]; (d == nil || d == superseded) && lastCall[document] < n {
			t.Errorf("the last call for %s had message %d, and its last message is %d", document, lastCall[document], n)
		}
	}
}

// checkOrder checks that an ordered line's messages had their first calls in the order of their publication.
func (m *mixture) checkOrder(t *testing.T) {
	called, last := map[uint64]bool{}, map[string]uint64{}
	for _, s := range m.sent {
		for _, n := range s.sequences {
			if !m.shape.Ordered || m.shape.NotBefore != "" || called[n] || m.events[n-1].replay {
				continue
			}
			if n < last[s.key] {
				t.Fatalf("message %d left at %v, after message %d", n, s.at, last[s.key])
			}
			called[n], last[s.key] = true, n
		}
	}
}
