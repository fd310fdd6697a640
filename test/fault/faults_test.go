//go:build linux

package fault

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// Each method here causes one fault, mends it, and adds it to the history.

// cause runs begin, waits, and runs mend.
func (r *run) cause(f fault, lasts time.Duration, begin, mend func() error) {
	f.From = r.clock.now()
	err := begin()
	time.Sleep(lasts)
	f.To = r.clock.now()
	if err = errors.Join(err, mend()); err != nil {
		r.t.Errorf("%v: %v", f, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.faults = append(r.faults, f)
}

func nothingToMend() error { return nil }

// onEach returns a step of a fault that does something to each proxy of a link.
func onEach(l link, do func(*testkit.Proxy)) func() error {
	return func() error {
		l.each(do)
		return nil
	}
}

func stalling(d testkit.Direction) func(*testkit.Proxy) {
	return func(p *testkit.Proxy) { p.Stall(d) }
}

// failProcess kills, stops or freezes a worker or a server.
func (r *run) failProcess(n *node, kind faultKind, lasts time.Duration) {
	f := fault{Kind: kind, Target: n.name}
	if kind == freeze {
		r.cause(f, lasts, n.freeze, n.thaw)
		return
	}
	signal := map[faultKind]syscall.Signal{kill: syscall.SIGKILL, stop: syscall.SIGTERM}[kind]
	r.cause(f, lasts, func() error { return n.end(signal) }, n.start)
}

// failLink cuts, stalls or deafens a worker's connections.
func (r *run) failLink(w *worker, kind faultKind, lasts time.Duration) {
	damage := map[faultKind]func(*testkit.Proxy){
		cut: (*testkit.Proxy).Refuse, stall: stalling(testkit.Both), deafen: stalling(testkit.ToClient),
	}[kind]
	r.cause(fault{Kind: kind, Target: w.name}, lasts, onEach(w.link, damage), onEach(w.link, (*testkit.Proxy).Mend))
}

// moveAway puts NATS at a distance from every worker.
func (r *run) moveAway(roundTrip, lasts time.Duration) {
	var all link
	for _, w := range r.workers {
		all = append(all, w.link...)
	}
	r.cause(fault{Kind: distance, Target: "workers"}, lasts,
		onEach(all, func(p *testkit.Proxy) { p.SetLatency(roundTrip) }),
		onEach(all, func(p *testkit.Proxy) { p.SetLatency(0) }))
}

// partition separates a server from the other two, either silently or by closing the connections.
// The publisher leaves that server, so that the routes still have work.
func (r *run) partition(s *server, silently bool, lasts time.Duration) {
	publisher := r.publisherLink[slices.Index(r.cluster.servers, s)]
	damage := (*testkit.Proxy).Refuse
	if silently {
		damage = stalling(testkit.Both)
	}
	r.cause(fault{Kind: partition, Target: s.name}, lasts, func() error {
		publisher.Refuse()
		s.peers.each(damage)
		return nil
	}, func() error {
		count, err := s.connections()
		if !silently && count.Routes > 0 {
			err = errors.New("the server found a way around the proxies")
		}
		publisher.Mend()
		s.peers.each((*testkit.Proxy).Mend)
		return err
	})
}

// fillStore leaves the account so little room that the traffic fills it, and lasts from then on.
func (r *run) fillStore(lasts time.Duration) {
	const room, outOfStorage = 32 << 10, jetstream.ErrorCode(10002)
	r.cause(fault{Kind: fillStore, Target: "servers"}, lasts, func() error {
		return retry(func() error {
			account, err := r.js.AccountInfo(r.t.Context())
			if err != nil {
				return err
			}
			if account.Limits.MaxStore == unlimitedStorage {
				return cmp.Or(r.cluster.limitStorage(int64(account.Store)+room), errors.New("the limit is not in force"))
			}
			// Workers free room as they drain, so filler takes up what the traffic leaves.
			for err == nil {
				_, err = r.js.Publish(r.t.Context(), "filler", make([]byte, room))
			}
			if refusal, ok := errors.AsType[*jetstream.APIError](err); ok && refusal.ErrorCode == outOfStorage {
				return nil
			}
			return err
		})
	}, func() error { return r.cluster.limitStorage(unlimitedStorage) })
}

// rewind copies the stores of some servers, lets the servers go on, and then restarts them on the
// copies, as after a power cut that lost what was not yet on disk.
func (r *run) rewind(f fault, by time.Duration, servers ...*server) {
	r.cause(f, 0, func() error {
		err := errors.Join(
			forEach(servers, (*server).freeze),
			forEach(servers, func(s *server) error { return os.CopyFS(s.storeDir+".copy", os.DirFS(s.storeDir)) }),
			forEach(servers, (*server).thaw))
		time.Sleep(by)
		return errors.Join(err, forEach(servers, func(s *server) error { return s.end(syscall.SIGKILL) }))
	}, func() error {
		return forEach(servers, func(s *server) error {
			return errors.Join(os.RemoveAll(s.storeDir), os.Rename(s.storeDir+".copy", s.storeDir), s.start())
		})
	})
}

// rewindAll rewinds every server, and notes when the last consumer has a leader again.
func (r *run) rewindAll(by time.Duration) {
	r.rewind(fault{Kind: rewindAll, Target: "servers"}, by, r.cluster.servers...)
	// NATS ignores a request during an election, so each waits only briefly.
	await := func(ask func(context.Context) error) {
		if err := retry(func() error {
			ctx, cancel := context.WithTimeout(r.t.Context(), time.Second)
			defer cancel()
			return ask(ctx)
		}); err != nil {
			r.t.Errorf("the source does not answer after NATS went back: %v", err)
		}
	}
	var consumers []string
	await(func(ctx context.Context) error {
		stream, err := r.js.Stream(ctx, "IN")
		if err != nil {
			return err
		}
		lister := stream.ConsumerNames(ctx)
		for name := range lister.Name() {
			consumers = append(consumers, name)
		}
		return lister.Err()
	})
	for _, name := range consumers {
		await(func(ctx context.Context) error {
			_, err := r.js.Consumer(ctx, "IN", name)
			return err
		})
	}
	r.faults[len(r.faults)-1].Elected = r.clock.now() // This fault comes alone.
}

// setRate gives the route "quota" another rate for a time. The command fails while a worker or NATS
// is in trouble, and its order may stand even so. The report says how many were confirmed.
func (r *run) setRate(lasts time.Duration) {
	r.cause(fault{Kind: setRate, Target: "quota", Limit: temporaryQuota}, lasts, func() error {
		out, err := testkit.Command(r.binary, "rate", "set", "quota", temporaryQuota.rate(), "--for", lasts.String(), "-c", r.operator.path).CombinedOutput()
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 {
			r.t.Logf("rate set, at %v: %s", r.clock.now(), out)
			return nil
		}
		r.ratesSet++
		return err
	}, nothingToMend)
}

// changeLimit gives the route "changing" another limit in every worker's file.
func (r *run) changeLimit(l limit) {
	r.cause(fault{Kind: changeLimit, Target: "changing", Limit: l}, 0, func() error {
		return r.rewriteFiles(func(f *workerFile) { f.changing = l })
	}, nothingToMend)
}

// hang leaves the calls of one line unanswered.
func (r *run) hang(lasts time.Duration) {
	const line = "hanging.stuck"
	set := func(line string) func() error {
		return func() error {
			r.receiver.setHangingLine(line)
			return nil
		}
	}
	r.cause(fault{Kind: hang, Target: line}, lasts, set(line), set(""))
}

// retry returns nil once try does, or try's last error after twice the usual wait, since
// a cluster may need several elections.
func retry(try func() error) error {
	for end := time.Now().Add(2 * natstest.Timeout); ; time.Sleep(tick) {
		if err := try(); err == nil || time.Now().After(end) {
			return err
		}
	}
}
