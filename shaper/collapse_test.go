package shaper

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
)

// documents is a receiver that keeps the last update of each document, which is all that a collapse must
// get right. It shares no logic with the scheduler.
type documents struct {
	mu      sync.Mutex
	random  *rand.Rand
	stored  map[string]uint64
	callers map[string]*life // the worker whose call for a document is in flight
	overlap string
}

func (d *documents) put(r *rig, m *Message) error {
	r.mu.Lock()
	worker := r.life
	r.mu.Unlock()
	d.mu.Lock()
	if d.callers[m.Subject] == worker {
		d.overlap = m.Subject
	}
	d.callers[m.Subject] = worker
	fails, takes := d.random.IntN(10) == 0, oneOf(d.random, 0, ms, 30*ms)
	if !fails {
		d.stored[m.Subject] = m.Sequence
	}
	d.mu.Unlock()

	time.Sleep(takes)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.callers[m.Subject] == worker {
		delete(d.callers, m.Subject)
	}
	if fails {
		return errors.New("not now")
	}
	return nil
}

func TestTheLastMessageOfAKeyIsSentLastThroughACrashAtAnyWrite(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			inRig(t, func(t *testing.T, r *rig) { collapseThroughCrashes(t, r, seed) })
		})
	}
}

func collapseThroughCrashes(t *testing.T, r *rig, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	receiver := &documents{random: rand.New(rand.NewPCG(seed, 1)), stored: map[string]uint64{}, callers: map[string]*life{}}
	route := Route{
		Name: "api", Source: r.in, Limits: []Limit{leaky(oneOf(random, "100/s", "2000/s"), "")},
		Key: oneOf(random, "", "{subject.1}"), Ordered: random.IntN(3) == 0, NotBefore: oneOf(random, "", "", "3s"),
		Collapse: Collapse{Key: "{subject}", Wait: oneOf(random, 0, 0, 50*ms, 3*time.Second)},
		Retry:    Retry{Attempts: 100, Backoff: oneOf(random, 10*ms, 3*time.Second), MaxBackoff: 3 * time.Second},
		Results:  oneOf(random, "", "results"),
		Sink:     SinkFunc(func(_ context.Context, m *Message) error { return receiver.put(r, m) }),
	}
	r.in.ackDelay = 40 * ms
	last := map[string]uint64{}
	// Each run has documents of its own, so that a later update cannot hide a wrong end.
	for run := range 10 {
		documents := oneOf(random, 3, 40, 300)
		r.start(1+random.IntN(oneOf(random, 40, 400)), route)
		for round := 0; round < 40 && r.life.alive(); round++ {
			for range random.IntN(30) {
				n := random.IntN(documents)
				subject := fmt.Sprintf("t%d.%d-%d", n%3, run, n)
				r.in.publish(subject, 1)
				last[subject] = uint64(len(r.in.msgs))
			}
			time.Sleep(oneOf(random, 0, ms, 20*ms, 500*ms))
		}
		select {
		case <-r.life.crashed:
			go r.stop()
			t.Cleanup(r.stop)
			time.Sleep(100 * ms)
		case <-time.After(10 * time.Second):
			r.stop()
		}
	}
	r.start(0, route)
	time.Sleep(30 * time.Minute)

	receiver.mu.Lock()
	defer receiver.mu.Unlock()
	for subject, sequence := range last {
		want(t, "the update that "+subject+" ended with", receiver.stored[subject], sequence)
	}
	want(t, "a document with two calls at once", receiver.overlap, "")
	want(t, "records left", r.holdings().records, 0)
	want(t, "messages without an ack", r.holdings().unacked, 0)
}
