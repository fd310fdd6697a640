//go:build linux

package fault

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shaper/shaper/internal/natstest"
)

// A run is a series of storms, in which faults overlap, with a calm after each. Between two storms
// comes a long fault on its own, so that no other fault can excuse what that fault breaks.

// lane is a series of faults that follow each other. The lanes of a storm run at the same time.
type lane struct {
	kinds            []faultKind // A kind that is listed twice comes twice as often.
	minRest, maxRest time.Duration
	cause            func(faultKind, *rand.Rand)
}

// lanes has one lane for all the servers, so that a quorum stays up.
func (r *run) lanes() []lane {
	lanes := []lane{
		{[]faultKind{kill, stop, freeze, partition, partition, fillStore, rewind}, 5 * time.Second, 35 * time.Second, r.failNATS},
		{[]faultKind{changeLimit, changeLimit, setRate}, 3 * time.Second, 12 * time.Second, r.changeRates},
		{[]faultKind{distance, distance, hang}, time.Second, 8 * time.Second, r.slowDown},
	}
	for _, w := range r.workers {
		kinds := []faultKind{kill, kill, stop, freeze, freeze, cut, stall, deafen}
		lanes = append(lanes, lane{kinds, 500 * time.Millisecond, 5 * time.Second, func(kind faultKind, random *rand.Rand) {
			r.failWorker(w, kind, faultLength(random))
		}})
	}
	return lanes
}

func (r *run) failWorker(w *worker, kind faultKind, lasts time.Duration) {
	switch kind {
	case kill, stop:
		r.failProcess(w.node, kind, lasts/4) // It comes back as a new worker, so the length changes little.
	case freeze:
		r.failProcess(w.node, kind, lasts)
	default:
		r.failLink(w, kind, lasts)
	}
}

func (r *run) failNATS(kind faultKind, random *rand.Rand) {
	s, lasts := pick(random, r.cluster.servers), 2*faultLength(random)
	switch kind {
	case partition:
		r.partition(s, random.IntN(2) == 0, time.Second+lasts)
	case fillStore:
		r.fillStore(time.Second + lasts)
	case rewind:
		r.rewind(fault{Kind: rewind, Target: s.name}, between(random, time.Second, 4*time.Second), s)
	default:
		r.failProcess(s.node, kind, lasts)
	}
	r.awaitHealthy()
}

func (r *run) changeRates(kind faultKind, random *rand.Rand) {
	if kind == setRate {
		r.setRate(3 * time.Second)
		return
	}
	present := r.workers[0].file.changing
	r.changeLimit(pick(random, slices.DeleteFunc(slices.Clone(changingLimits), func(l limit) bool { return l == present })))
}

func (r *run) slowDown(kind faultKind, random *rand.Rand) {
	lasts := between(random, 3*time.Second, 12*time.Second)
	if kind == hang {
		r.hang(lasts)
	} else {
		r.moveAway(between(random, 20*time.Millisecond, 80*time.Millisecond), lasts)
	}
}

// loneKinds are the faults that take turns between storms.
var loneKinds = []faultKind{partition, hang, fillStore, rewindAll}

func (r *run) causeAlone(kind faultKind, random *rand.Rand) {
	switch kind {
	case partition:
		r.awaitQuiet()
		r.partition(r.busiestServer(), random.IntN(2) == 0, longestGap[partition]+2*time.Second)
	case hang:
		r.awaitQuiet()
		r.hang(8 * time.Second)
	case fillStore:
		r.fillStore(8 * time.Second)
	default:
		r.rewindAll(3 * time.Second)
	}
	r.awaitHealthy()
}

// awaitQuiet waits until no earlier fault can excuse a pause.
func (r *run) awaitQuiet() { time.Sleep(r.faults[len(r.faults)-1].To + takeover - r.clock.now()) }

// busiestServer returns the server with the most clients, of which at least one is a worker.
func (r *run) busiestServer() *server {
	clients := map[*server]int{}
	for i, s := range r.cluster.servers {
		r.publisherLink[i].Refuse() // so that the publisher is not counted
		time.Sleep(tick)
		count, err := s.connections()
		natstest.Must(r.t, err)
		clients[s] = count.Connections
		r.publisherLink[i].Mend()
	}
	return slices.MaxFunc(r.cluster.servers, func(a, b *server) int { return clients[a] - clients[b] })
}

// causeFaults returns when it has caused and mended count faults, or the test has failed.
func (r *run) causeFaults(count int, random *rand.Rand) {
	r.isolateHolder()
	left := func() int {
		if r.t.Failed() {
			return 0
		}
		return count - len(r.faults)
	}
	for round, alone := 0, chosen(loneKinds); left() > 0; round++ {
		before := left()
		r.storm(min(left(), *stormSize), random)
		r.calm()
		if len(alone) > 0 && left() > 0 {
			r.causeAlone(alone[round%len(alone)], random)
			r.calm()
		}
		if left() == before {
			r.t.Fatal("-only and -storm leave no kind of fault to cause")
		}
	}
}

// isolateHolder is every run's first fault, since chance may never bring it: a worker that has a
// backlog in memory hears nothing from NATS until long after its successor has started.
func (r *run) isolateHolder() {
	time.Sleep(2 * time.Second) // The routes are still being spread.
	lasts := 7 * time.Second
	if *noLeaseCheck {
		lasts *= 2 // Both workers must send for long enough to pass a limit, however late the successor starts.
	}
	holder := r.receiver.lastCall("right").Worker
	for _, w := range r.workers {
		if w.name == holder {
			r.failLink(w, stall, lasts)
		}
	}
}

// storm causes faults in all lanes, and returns when all are mended.
func (r *run) storm(count int, random *rand.Rand) {
	ctx, end := context.WithCancel(r.t.Context())
	defer end()
	var started atomic.Int64
	var running sync.WaitGroup
	for _, l := range r.lanes() {
		kinds, random := chosen(l.kinds), rand.New(rand.NewPCG(random.Uint64(), 0))
		if len(kinds) == 0 || count == 0 {
			continue
		}
		running.Go(func() {
			// The first rest is short, so that even a small storm reaches every lane.
			for rest := between(random, 0, l.minRest); ; rest = between(random, l.minRest, l.maxRest) {
				select {
				case <-ctx.Done():
					return
				case <-time.After(rest):
				}
				n := int(started.Add(1))
				if n >= count || r.t.Failed() {
					end()
				}
				if n <= count {
					l.cause(pick(random, kinds), random)
				}
			}
		})
	}
	running.Wait()
}

// chosen leaves out the kinds that -only does not name.
func chosen(kinds []faultKind) []faultKind {
	return slices.DeleteFunc(slices.Clone(kinds), func(kind faultKind) bool {
		return *only != "" && !slices.Contains(strings.Split(*only, ","), string(kind))
	})
}

func pick[T any](random *rand.Rand, among []T) T { return among[random.IntN(len(among))] }

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

// faultLength is mostly too short for a takeover, and otherwise near the moment of one or well past it.
func faultLength(random *rand.Rand) time.Duration {
	bounds := []time.Duration{0, 500 * time.Millisecond, leaseTerm, 4 * time.Second, 7 * time.Second}
	i := pick(random, []int{0, 0, 0, 1, 2, 3})
	return between(random, bounds[i], bounds[i+1])
}
