package schedule

import (
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/shaper/shaper/message"
)

// keyedLoad has every key's budget live. Each message goes to a key far from the last one.
type keyedLoad struct {
	*rig
	keys []string
	next int
	work Work
}

func newKeyedLoad(t tester, keys int) *keyedLoad {
	// Each key gets one message every 5 s, and its limit keeps it live for all of that time.
	l := &keyedLoad{rig: newRig(t, Shape{}, policyOf(leaky("1/5s", keyed)))}
	l.run(0)
	for i := range keys {
		l.keys = append(l.keys, "customer-"+strconv.Itoa(i))
	}
	return l
}

func (l *keyedLoad) one() {
	const stride = 7919
	l.next = (l.next + stride) % len(l.keys)
	l.now += Instant(5*time.Second) / Instant(len(l.keys))
	l.sequence++
	l.admit(message.Message{Subject: l.keys[l.next], Sequence: l.sequence, Published: time.Unix(0, int64(l.now))})
	l.work.Reset()
	l.sched.Step(l.now, &l.work)
	for _, c := range l.work.Calls {
		c.Done(&message.Answer{Outcome: message.Delivered}, l.now)
	}
	for _, it := range l.work.Ended {
		it.Settled()
	}
}

func heapInUse() float64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc)
}

// BenchmarkKeys times one message from Admit to Settled. With "spent", each key has a live budget,
// and B/key is what that takes. With "waiting", each also has a line and a message that waits.
func BenchmarkKeys(b *testing.B) {
	for _, state := range []string{"spent", "waiting"} {
		for _, keys := range []int{1000, 1_000_000} {
			b.Run(fmt.Sprintf("%s/%d", state, keys), func(b *testing.B) {
				l := newKeyedLoad(b, keys)
				before := heapInUse()
				for range keys {
					if l.one(); state == "waiting" {
						l.admit(message.Message{Subject: l.keys[l.next], Published: time.Unix(0, int64(l.now))})
					}
				}
				perKey := (heapInUse() - before) / float64(keys)
				for b.Loop() {
					l.one()
				}
				b.ReportMetric(perKey, "B/key")
			})
		}
	}
}

func TestSchedulingAllocatesNothingButTheItem(t *testing.T) {
	l := &keyedLoad{rig: newRig(t, Shape{}, policyOf(leaky("1/s"), bucket("1/s", 5), sliding("2/s"))), keys: []string{"a"}}
	l.run(0)
	want(t, "allocations", testing.AllocsPerRun(1000, l.one), 1)
	want(t, "backlog", l.route.backlog, 1)
}
