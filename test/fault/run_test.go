//go:build linux

package fault

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

var (
	seed         = flag.Uint64("seed", 1, "chooses the faults and their timing")
	faultCount   = flag.Int("faults", 12, "how many faults to cause")
	stormSize    = flag.Int("storm", 50, "how many faults a storm has; with 0, each fault comes on its own")
	only         = flag.String("only", "", "after the first fault, cause only these kinds, such as kill,partition")
	late         = flag.Duration("late", 400*time.Millisecond, "how long the machine may hold up a call that has been started")
	keep         = flag.String("keep", "", "a folder in which to keep the logs and the history")
	noLeaseCheck = flag.Bool("no-lease-check", false, "build the workers without their lease check, and require the checker to notice")
)

func TestPromisesHoldUnderFaults(t *testing.T) {
	r := start(t)
	ctx, stopPublishing := context.WithCancel(t.Context())
	var publishing sync.WaitGroup
	publishing.Go(func() { r.publisher.publishAll(ctx) })
	if r.awaitFlow(); r.stalls != nil {
		t.Fatal(r.stalls)
	}
	r.awaitRelayedCallers()
	r.causeFaults(*faultCount, rand.New(rand.NewPCG(*seed, 0)))
	stopPublishing()
	publishing.Wait()

	h := r.drain()
	v := check(h, rules{routes: routes, shared: sharedLimit, concurrency: concurrency, late: *late})
	if r.stalls != nil {
		v.violations["stall"] = r.stalls
	}
	r.report(h, v)
	switch caught := len(v.violations["over"]) > 0 && len(v.violations["no lease"]) > 0; {
	case *noLeaseCheck && !caught:
		t.Error("the checker did not notice that the lease check is missing")
	case !*noLeaseCheck && len(v.violations) > 0:
		t.Error("a promise was broken; -keep DIR keeps the logs and the history")
	}
}

// run is three servers and three workers, and what has been done to them.
type run struct {
	t             *testing.T
	dir, binary   string
	clock         clock
	cluster       *cluster
	workers       []*worker
	operator      *worker // has a file and a link for commands, and no process
	receiver      *receiver
	publisher     *publisher
	publisherLink link
	js            jetstream.JetStream

	slowestRecovery time.Duration // the longest that traffic took to flow again in a calm
	stalls          []string      // the calms in which it did not
	ratesSet        int           // by commands that every worker confirmed

	mu     sync.Mutex
	faults []fault // in the order in which they were mended
}

type worker struct {
	*node
	link link
	path string
	file workerFile
}

// clock gives times since the start of a run.
type clock struct{ start time.Time }

func (c clock) at(t time.Time) time.Duration { return t.Sub(c.start) }
func (c clock) now() time.Duration           { return c.at(time.Now()) }

func start(t *testing.T) *run {
	r := &run{t: t, dir: cmp.Or(*keep, t.TempDir()), binary: buildWorker(t)}
	natstest.Must(t, os.MkdirAll(r.dir, 0o700))
	r.cluster = startCluster(t, r.dir)
	// The kernel's times of arrival have no monotonic part, so the run's own times must have none.
	r.clock = clock{time.Now().Round(0)}
	r.receiver, r.publisherLink = startReceiver(t, r.clock), r.cluster.newLink(t)
	nc, err := nats.Connect(r.publisherLink.urls(), nats.MaxReconnects(-1), nats.ReconnectWait(tick), nats.ReconnectBufSize(-1))
	natstest.Must(t, err)
	t.Cleanup(nc.Close)
	r.js, err = jetstream.New(nc)
	natstest.Must(t, err)
	createSource(t, r.js)
	createTenants(t, r.js)
	r.publisher = &publisher{js: r.js, clock: r.clock, offered: map[int]message{}}
	r.operator = r.newWorker("operator")
	for i := range 3 {
		w := r.newWorker(fmt.Sprint("worker", i+1))
		w.node = startNode(t, r.dir, w.file.worker, func() *exec.Cmd { return testkit.Command(r.binary, "run", "-c", w.path) })
		r.workers, r.publisher.listeners = append(r.workers, w), append(r.publisher.listeners, w.file.listen)
	}
	return r
}

// newWorker writes a worker's file, and starts no process.
func (r *run) newWorker(name string) *worker {
	w := &worker{link: r.cluster.newLink(r.t), path: filepath.Join(r.dir, name+".toml")}
	w.file = workerFile{worker: name, natsURL: w.link.urls(), receiverURL: r.receiver.url, changing: changingLimits[0], speedUp: 1}
	w.file.listen = testkit.Loopback(testkit.Port(r.t))
	natstest.Must(r.t, replaceFile(w.path, w.file.String()))
	return w
}

func (r *run) rewriteFiles(change func(*workerFile)) (err error) {
	for _, w := range r.workers {
		change(&w.file)
		err = errors.Join(err, replaceFile(w.path, w.file.String()))
	}
	return err
}

func (r *run) awaitHealthy() {
	if err := r.cluster.awaitHealthy(); err != nil {
		r.t.Error(err)
	}
}

// calm lets the workers recover. It finds a stall that the next fault would have hidden.
func (r *run) calm() {
	r.slowestRecovery = max(r.slowestRecovery, r.awaitFlow())
	time.Sleep(recovery)
}

// awaitFlow waits for a new call on each route and each steady line, and returns how long that took.
func (r *run) awaitFlow() time.Duration {
	from := r.clock.now()
	var stalled []string
	await := func(routeOrLine string) {
		for r.receiver.lastCall(routeOrLine).At < from {
			if r.clock.now()-from > natstest.Timeout {
				stalled = append(stalled, fmt.Sprint(routeOrLine, " since ", r.receiver.lastCall(routeOrLine).At.Round(time.Millisecond)))
				return
			}
			time.Sleep(50 * time.Millisecond)
		}
	}
	for _, route := range routes {
		await(route.name)
		for _, key := range route.steadyKeys {
			await(route.name + "." + key)
		}
	}
	if stalled != nil {
		r.stalls = append(r.stalls, fmt.Sprintf("there has been no fault since %v, and yet no call on %s", from, strings.Join(stalled, ", ")))
	}
	return r.clock.now() - from
}

// drain raises the limits, waits until no message is missing or there is no more progress, and
// gathers the history.
func (r *run) drain() history {
	h := history{Start: r.clock.start, Offered: r.publisher.offered, Faults: r.faults, Raised: r.clock.now()}
	h.Dead, h.DeadAt = map[int]string{}, map[int]time.Duration{}
	natstest.Must(r.t, r.rewriteFiles(func(f *workerFile) { f.speedUp = 10_000 }))
	for _, m := range h.Offered {
		time.Sleep(m.Due - r.clock.now())
	}
	readAll(r.t, r.js, "IN", func(id int, _ nats.Header, _ time.Time) { h.Messages = append(h.Messages, h.Offered[id]) })
	// gather reports whether anything has happened since it last ran.
	gather := func() bool {
		before := len(h.Calls) + len(h.Dead)
		h.Calls = r.receiver.allCalls()
		readAll(r.t, r.js, "SHAPER_DEAD", func(id int, header nats.Header, stored time.Time) {
			h.Dead[id], h.DeadAt[id] = header.Get("Shaper-Reason"), r.clock.at(stored)
		})
		return len(h.Calls)+len(h.Dead) > before
	}
	for since := time.Now(); time.Since(since) < natstest.Timeout; time.Sleep(time.Second) {
		if gather() {
			since = time.Now()
		} else if !anyLost(h, routes) {
			break
		}
	}
	for _, w := range r.workers {
		if err := w.end(syscall.SIGTERM); err != nil {
			r.t.Error(err)
		}
	}
	gather()
	return h
}

func (r *run) report(h history, v verdict) {
	t, kinds, violations := r.t, map[string]int{}, 0
	for _, f := range h.Faults {
		kinds[strings.TrimRight(f.Target, "123")+" "+string(f.Kind)]++
	}
	for kind, all := range v.violations {
		violations += len(all)
		t.Logf("%s, %d times:\n%s", kind, len(all), strings.Join(all[:min(len(all), 8)], "\n"))
	}
	underLimits, _ := slices.BinarySearchFunc(h.Calls, h.Raised, func(c call, at time.Duration) int { return cmp.Compare(c.At, at) })
	t.Logf("seed %d: %d faults in %v: %v", *seed, len(h.Faults), h.Raised.Round(time.Second), kinds)
	t.Logf("%d messages, %d dead letters, %d calls (%d before the limits were raised), %d repeats, %d violations",
		len(h.Messages), len(h.Dead), len(h.Calls), underLimits, v.repeats, violations)
	t.Logf("allowances: %v of the %v for a late call; %d calls at a thaw; %d calls that NATS forgot",
		v.lateness.Round(time.Millisecond), *late, v.thawed, v.forgottenCalls)
	t.Logf("coverage: %d deliveries could not have been repeated; lines had to flow during %d faults; %d rates were confirmed as set; %d messages were superseded",
		v.guarded, v.flowChecks, r.ratesSet, v.superseded)
	t.Logf("every route flowed again within %v of the start of each calm", r.slowestRecovery.Round(100*time.Millisecond))
	if *keep != "" {
		text, err := json.Marshal(h)
		natstest.Must(t, err, os.WriteFile(filepath.Join(r.dir, "history.json"), text, 0o600))
	}
}
