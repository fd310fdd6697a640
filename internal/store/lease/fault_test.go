package lease

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/testkit"
)

const stream = "KV_SHAPER_LEASES"

func TestTakeover(t *testing.T) {
	t.Parallel()
	f := newFleet(t, quick)
	x, y := f.start("a b"), f.start("a b")
	f.settle(1, 1)
	x.kill()
	f.settle(2)

	y.kill()
	fresh := f.start("a b")
	if lease := fresh.Lease("a"); lease.Alive && lease.Holder != "w2" {
		t.Errorf("a dead holder is %+v", lease)
	}
	f.settle(2)
}

func TestCutOffWorkerIsFencedAndRejoins(t *testing.T) {
	t.Parallel()
	f := newFleet(t, quick)
	x := f.start("a")
	f.settle(1)
	x.freeze(true)
	x.proxy.Stall(testkit.Both)
	y := f.start("a")
	y.await("a", Run)

	x.proxy.Mend()
	x.await("a", Lost)
	natstest.Until(t, "a new incarnation", func() bool { return x.Lease("a") == Lease{Role: Lost, Holder: "w1", Alive: true} })
	if x.Valid() {
		t.Error("valid with a name that is Lost")
	}
	x.freeze(false)
	x.awaitValid(true)
}

func TestLoneWorkerKeepsItsLeases(t *testing.T) {
	t.Parallel()
	stall := func(d testkit.Direction) func(*worker, bool) {
		return func(w *worker, on bool) {
			if on {
				w.proxy.Stall(d)
			} else {
				w.proxy.Mend()
			}
		}
	}
	for name, fault := range map[string]func(w *worker, on bool){
		"stall":                         stall(testkit.Both),
		"renewals that land unanswered": stall(testkit.ToClient),
		"server restart": func(w *worker, on bool) {
			if on {
				w.f.servers[0].Stop()
			} else {
				w.f.servers[0].Resume()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, quick)
			w := f.start("a b")
			f.settle(2)
			fault(w, true)
			w.awaitValid(false)
			natstest.Until(t, "a problem", func() bool { return w.Problem() != nil })
			time.Sleep(quick.term + quick.grace)
			fault(w, false)
			w.awaitValid(true)
			natstest.Until(t, "no problem", func() bool { return w.Problem() == nil })
			w.undisturbed(2)
			f.start("a b")
			f.settle(1, 1)
		})
	}
}

func TestOutageFencesNobody(t *testing.T) {
	t.Parallel()
	f := newFleet(t, newTiming(defaultBeat))
	x := f.start("a b")
	f.settle(2)
	y := f.start("a b")
	f.settle(1, 1)
	f.servers[0].Stop()
	time.Sleep(f.timing.term + f.timing.grace)
	y.proxy.Stall(testkit.Both) // so that x is back first
	f.servers[0].Resume()
	x.awaitValid(true)
	y.proxy.Mend()
	y.awaitValid(true)
	x.undisturbed(2)
	y.undisturbed(1)
}

func TestLeaveWhileDisconnected(t *testing.T) {
	t.Parallel()
	f := newFleet(t, still)
	w := f.start("a")
	f.settle(1)
	f.servers[0].Stop()
	w.awaitValid(false)
	w.Leave()
	w.await("a", None)
	if w.Close(t.Context()) == nil {
		t.Error("Close must say that it could not release")
	}
}

// The old holder is cut off, so only the newcomer's caution keeps the two apart.
func TestBucketRemoved(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(ctx context.Context, b *bucket) error{
		"deleted": func(ctx context.Context, b *bucket) error { return b.space.JS.DeleteStream(ctx, stream) },
		"purged":  func(ctx context.Context, b *bucket) error { return b.stream.Purge(ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, newTiming(200*time.Millisecond))
			old := f.start("a")
			f.settle(1)
			old.proxy.Stall(testkit.Both)
			must(t, remove(t.Context(), f.bucket()))
			fresh := f.start("a")
			fresh.await("a", Run)
			old.proxy.Mend()
			f.until("the old holder's loss", func() bool { return old.losses == 1 })

			must(t, remove(t.Context(), f.bucket()))
			f.until("the new holder's loss", func() bool { return fresh.losses > 0 })
			f.settle(1)
		})
	}
}

func TestKeyDeletedByHand(t *testing.T) {
	t.Parallel()
	f := newFleet(t, quick)
	w := f.start("a")
	f.settle(1)
	for i, key := range []string{"a", w.current.id} {
		must(t, f.bucket().kv.Delete(t.Context(), key))
		f.until("a loss and a new start", func() bool { return w.losses == i+1 && w.starts == i+2 })
	}
}

func TestFullStore(t *testing.T) {
	t.Parallel()
	srv := natstest.Start(t)
	limit := func(bytes int64) {
		must(t, srv.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{
			"": {MaxMemory: -1, MaxStore: bytes, MaxStreams: -1, MaxConsumers: -1},
		}))
	}
	f := newFleet(t, newTiming(200*time.Millisecond), srv)
	w := f.start("a")
	f.settle(1)
	_, err := f.space.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: "fill"})
	must(t, err)
	_, err = f.space.JS.Publish(t.Context(), "fill", make([]byte, 100_000))
	must(t, err)

	limit(50_000)
	natstest.Until(t, "a full store", func() bool { return store.IsFull(w.Problem()) })
	time.Sleep(2 * f.timing.term)
	natstest.Until(t, "validity with no renewal", func() bool { return w.Valid() && store.IsFull(w.Problem()) })
	must(t, f.space.JS.DeleteStream(t.Context(), "fill"))
	natstest.Until(t, "no problem", func() bool { return w.Problem() == nil })
	w.undisturbed(1)
}

func TestCluster(t *testing.T) {
	t.Parallel()
	servers := natstest.StartCluster(t)
	f := newFleet(t, newTiming(defaultBeat), servers...)
	first := f.start(routes(6))
	f.settle(6)
	stepDown := func() {
		natstest.Until(t, "the leader to step down", func() bool {
			reply, err := f.space.Conn().Request(f.space.API("STREAM.LEADER.STEPDOWN."+stream), nil, time.Second)
			return err == nil && bytes.Contains(reply.Data, []byte(`"success":true`))
		})
		since := time.Now()
		natstest.Until(t, "a renewal", func() bool { g := first.grant.Load(); return g != nil && g.renewed.Sub(since) > f.timing.beat })
	}
	stepDown()
	f.settle(6)
	first.undisturbed(6)

	f.start(routes(6))
	f.start(routes(6))
	stepDown()
	f.settle(2, 2, 2)
	first.kill()
	f.settle(3, 3)
}

func TestChurn(t *testing.T) {
	t.Parallel()
	files := []string{"a b c d e f", "a+b c d+e f", "a+b+c d e+f", "a+f b c", "d e"}
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(seed, 0))
			f := newFleet(t, newTiming(40*time.Millisecond))
			live := []*worker{f.start(files[0]), f.start(files[0]), f.start(files[0])}
			heal := func(w *worker) {
				w.proxy.Mend()
				w.freeze(false)
			}
			for range 50 {
				i, file := random.IntN(len(live)), files[random.IntN(len(files))]
				switch w := live[i]; random.IntN(13) {
				case 0:
					w.kill()
					live[i] = f.start(file)
				case 1:
					heal(w)
					w.Leave()
					f.until("a handover", func() bool { return len(w.Held()) == 0 })
					_ = w.Close(t.Context()) // It fails if the bucket has just been deleted.
					live[i] = f.start(file)
				case 2:
					w.proxy.Stall(testkit.Both)
				case 3:
					w.proxy.Stall(testkit.ToClient)
				case 4:
					w.proxy.Stall(testkit.ToServer)
				case 5:
					w.freeze(true)
				case 6:
					w.proxy.Cut()
				case 7:
					if random.IntN(2) == 0 {
						_ = f.space.JS.DeleteStream(t.Context(), stream) // It may not be back yet.
					}
				case 8, 9:
					w.Want(units(file))
				default:
					heal(w)
				}
				time.Sleep(time.Duration(random.Int64N(int64(f.timing.term))))
			}
			for _, w := range live {
				heal(w)
				w.Want(units(files[0]))
			}
			f.settle(2, 2, 2)
		})
	}
}

func TestAHolderKeepsWhatAnOlderCopyStillGivesIt(t *testing.T) {
	t.Parallel()
	srv := natstest.Start(t)
	f := newFleet(t, newTiming(200*time.Millisecond), srv)
	w := f.start("a")
	f.settle(1)
	goBack := srv.Copy()
	w.Want(units("a b"))
	f.settle(2)
	time.Sleep(2 * f.timing.beat)
	goBack()
	f.until("b to be lost and taken again", func() bool { return w.starts == 3 && len(w.running) == 2 && w.Valid() })
	f.locked(func() {
		if w.losses != 1 {
			t.Errorf("%d names were lost", w.losses)
		}
	})
}

func TestANewBucketInAnOldNamespaceStartsShut(t *testing.T) {
	t.Parallel()
	f := newFleet(t, quick)
	_, err := f.space.StateStream().Ensure(t.Context())
	must(t, err)
	time.Sleep(f.timing.term)
	began := time.Now()
	f.start("a").await("a", Run)
	if took := time.Since(began); took < f.timing.term {
		t.Fatalf("a lease was taken after %v, while a holder that is cut off could be valid", took)
	}
}

func TestAWorkerStopsWhileAnotherDomainSharesItsSubjects(t *testing.T) {
	t.Parallel()
	hub, leaf := natstest.StartHubAndLeaf(t)
	w := newFleet(t, quick, leaf).start("a")
	w.await("a", Run)
	_, js := hub.Connect()
	other := store.NewSpace(js, "", 0).StateStream()
	_, err := other.Ensure(t.Context())
	must(t, err)
	natstest.Until(t, "the worker to stop", func() bool { return !w.Valid() && errors.Is(w.Problem(), store.ErrSharedSubjects) })
	must(t, js.DeleteStream(t.Context(), other.Config.Name))
	natstest.Until(t, "the worker to go on", w.Valid)
}

func TestALeaderThatHasLostItsFollowersIsNotBelieved(t *testing.T) {
	t.Parallel()
	servers := natstest.StartCluster(t)
	f := newFleet(t, quick, servers...)
	natstest.Until(t, "the bucket", func() bool {
		_, err := openBucket(t.Context(), f.space, quick.keep)
		return err == nil
	})
	var leader *natstest.Server
	natstest.Until(t, "its leader", func() bool {
		i := slices.IndexFunc(servers, func(s *natstest.Server) bool { return s.JetStreamIsStreamLeader("$G", "KV_SHAPER_LEASES") })
		leader = servers[max(i, 0)]
		return i >= 0
	})
	_, js := leader.Connect()
	h := &heartbeat{m: &Member{space: store.NewSpace(js, "", 0), timing: quick}}
	natstest.Until(t, "a quorum", func() bool { return h.leaderHasQuorum(t.Context()) })
	for _, s := range servers {
		if s != leader {
			s.Stop()
		}
	}
	time.Sleep(3500 * time.Millisecond)
	if h.leaderHasQuorum(t.Context()) {
		t.Fatal("a leader with no followers has a quorum")
	}
}
