package lease

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/testkit"
)

var (
	quick = newTiming(100 * time.Millisecond)
	// With this, no timer of the protocol fires within a test: what happens, happens at once.
	still = func() timing {
		t := newTiming(2 * natstest.Timeout)
		t.request, t.retry = natstest.Timeout, 10*time.Millisecond
		return t
	}()
)

// fleet runs workers, and fails the test if two of them may ever use one name.
type fleet struct {
	t       *testing.T
	servers []*natstest.Server
	space   store.Space // the test's own connection
	timing  timing
	domain  string

	mu      sync.Mutex
	workers []*worker
}

// worker uses a Member as the engine does: it looks only when Changed fires.
type worker struct {
	*Member
	f     *fleet
	proxy *testkit.Proxy

	// Guarded by f.mu.
	running map[string]bool
	looks   int
	starts  int  // how often it has begun to run a name
	losses  int  // how many names it has seen Lost
	valid   bool // as of its last look
	frozen  bool // it does not look, and so releases nothing
}

func newFleet(t *testing.T, timing timing, servers ...*natstest.Server) *fleet {
	if len(servers) == 0 {
		servers = append(servers, natstest.Start(t))
	}
	_, js := servers[0].Connect()
	f := &fleet{t: t, servers: servers, space: store.NewSpace(js, "", 0), timing: timing}
	var group sync.WaitGroup
	t.Cleanup(group.Wait)
	group.Go(func() {
		for t.Context().Err() == nil && !t.Failed() {
			f.check()
			time.Sleep(2 * time.Millisecond)
		}
	})
	return f
}

func (f *fleet) check() {
	f.mu.Lock()
	defer f.mu.Unlock()
	users := map[string]*worker{}
	for _, w := range f.workers {
		if !w.Valid() {
			continue
		}
		for name := range w.running {
			if other := users[name]; other != nil {
				f.t.Errorf("%s and %s are both valid holders of %s", other.name, w.name, name)
			}
			users[name] = w
		}
	}
}

// start joins a worker that wants the given units.
func (f *fleet) start(want string) *worker {
	t := f.t
	t.Helper()
	n := len(f.workers)
	w := &worker{f: f, running: map[string]bool{}, proxy: testkit.StartProxy(t, f.servers[n%len(f.servers)].Addr().String())}
	nc, err := nats.Connect(w.proxy.Addr(), nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond),
		nats.ReconnectBufSize(-1), nats.IgnoreDiscoveredServers(), nats.CustomInboxPrefix("replies"), nats.Timeout(natstest.Timeout))
	must(t, err)
	js, err := jetstream.New(nc)
	if f.domain != "" {
		js, err = jetstream.NewWithDomain(nc, f.domain)
	}
	must(t, err)
	name := fmt.Sprint("w", n)
	natstest.Until(t, "a worker to join", func() bool {
		log := zaptest.NewLogger(t).With(zap.String("worker", name))
		w.Member, err = join(t.Context(), store.NewSpace(js, "", 0), name, log, f.timing)
		if err != nil {
			t.Log(err)
		}
		return err == nil
	})
	w.Want(units(want))
	f.locked(func() { f.workers = append(f.workers, w) })

	var group sync.WaitGroup
	group.Go(func() {
		for {
			select {
			case <-t.Context().Done():
				return
			case <-w.Changed():
				f.locked(w.look)
			}
		}
	})
	t.Cleanup(func() {
		group.Wait()
		w.proxy.Mend()
		w.kill()
	})
	return w
}

func (w *worker) look() {
	if w.frozen {
		return
	}
	w.looks++
	w.valid = w.Valid()
	for _, name := range w.Held() {
		switch w.Lease(name).Role {
		case Run:
			if !w.running[name] {
				w.running[name] = true
				w.starts++
			}
		case Lost:
			w.losses++
			fallthrough
		default:
			delete(w.running, name)
			w.Release(name)
		}
	}
}

func (w *worker) freeze(on bool) {
	w.f.locked(func() {
		w.frozen = on
		w.look()
	})
}

// kill ends the worker with no word to the others.
func (w *worker) kill() {
	w.space.Conn().Close()
	w.stop()
	<-w.done
}

func (w *worker) await(name string, role Role) {
	w.f.t.Helper()
	natstest.Until(w.f.t, fmt.Sprintf("%s to see %s as %v", w.name, name, role), func() bool { return w.Lease(name).Role == role })
}

// awaitValid waits until Changed has told the worker that it is valid, or not.
func (w *worker) awaitValid(valid bool) {
	w.f.t.Helper()
	w.f.until(fmt.Sprintf("%s to learn that valid is %v", w.name, valid), func() bool { return w.valid == valid })
}

// undisturbed fails the test unless the worker has started just so many names, and lost none.
func (w *worker) undisturbed(starts int) {
	w.f.t.Helper()
	w.f.locked(func() {
		if w.starts != starts || w.losses != 0 {
			w.f.t.Errorf("%s started %d names and lost %d, want %d and 0", w.name, w.starts, w.losses, starts)
		}
	})
}

func (f *fleet) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *fleet) until(what string, ok func() bool) {
	f.t.Helper()
	natstest.Until(f.t, what, func() (done bool) {
		f.locked(func() { done = ok() })
		return done
	})
}

// settle waits until the valid workers that run anything run so many names each, fewest first.
func (f *fleet) settle(want ...int) {
	f.t.Helper()
	f.until(fmt.Sprint("loads of ", want), func() bool {
		var loads []int
		for _, w := range f.workers {
			if w.Valid() && len(w.running) > 0 {
				loads = append(loads, len(w.running))
			}
		}
		slices.Sort(loads)
		return slices.Equal(loads, want)
	})
}

func (f *fleet) bucket() *bucket {
	f.t.Helper()
	b, err := openBucket(f.t.Context(), f.space, f.timing.keep)
	must(f.t, err)
	return b
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
