package sources

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/testkit"
	"github.com/shaper/shaper/shaper"
)

func TestCutConnection(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	wire := r.proxy()
	p := r.open(jobs, nil)
	r.publish("jobs.a", 5)
	p.expect(run(1, 5)...)

	// Deliveries are lost, and then acks.
	natstest.Until(t, "a pull", func() bool { return r.info(ownConsumer).NumWaiting > 0 })
	wire.Lose(testkit.ToClient)
	r.publish("jobs.a", 3)
	wire.Lose(testkit.Both)
	sent := r.env.Conn.Stats().OutMsgs
	p.Ack([]uint64{1, 3})
	natstest.Until(t, "the acks to be written", func() bool { return r.env.Conn.Stats().OutMsgs >= sent+2 })
	wire.Cut()
	wire.Mend()
	p.Ack([]uint64{4})
	r.publish("jobs.a", 2)

	p.Ack(p.expect(run(6, 10)...))
	r.awaitUnacked(2)
	p.close()
	r.open(jobs, nil).expectFirst(2, 5)
}

func TestFrozenPredecessorSwallowsNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	check(jobs.Prepare(t.Context(), r.env))
	frozen := must(r.nc.SubscribeSync(nats.NewInbox()))
	pull := func() {
		check(r.nc.PublishRequest("$JS.API.CONSUMER.MSG.NEXT.JOBS."+ownConsumer, frozen.Subject, []byte(`{"batch":1}`)))
	}
	pull()
	natstest.Until(t, "its pull", func() bool { return r.info(ownConsumer).NumWaiting == 1 })

	// No later delivery shows that this one went elsewhere.
	p := r.open(jobs, nil)
	r.publish("jobs.a", 1)
	p.expect(1)
	equal(t, "swallowed", string(must(frozen.NextMsg(natstest.Timeout)).Data), "1")

	pull()
	r.publish("jobs.a", 10)
	p.expect(run(2, 11)...)
}

func TestServerRestart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", 10)
	p := r.open(jobs, nil)
	p.expect(run(1, 10)...)
	r.server.Stop()
	p.await("a problem", func(s shaper.SourceState) bool { return s.Problem != "" })
	p.Ack(run(1, 8))
	r.server.Resume()
	r.awaitUnacked(2)
	r.publish("jobs.a", 2)
	p.expect(11, 12)
	p.await("no problem", func(s shaper.SourceState) bool { return s.Problem == "" })
}

// backup copies one folder of a stopped server's store. The result stops the server and puts the
// copy back, as a crash that loses recent writes would.
func (r *rig) backup(folder string) (restore func()) {
	dir, saved := r.server.StoreDir()+"/$G/streams/JOBS/"+folder, r.t.TempDir()
	resume := func() {
		r.server.Resume()
		natstest.Until(r.t, "the clients", func() bool {
			return r.nc.FlushTimeout(time.Second) == nil && r.env.Conn.FlushTimeout(time.Second) == nil
		})
	}
	r.server.Stop()
	check(os.CopyFS(saved, os.DirFS(dir)))
	resume()
	return func() {
		r.server.Stop()
		check(os.RemoveAll(dir))
		check(os.CopyFS(dir, os.DirFS(saved)))
		resume()
	}
}

// After a restart, the server answers the first update of a consumer with its state at the restart.
func TestTakeoverAfterAServerRestart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	check(jobs.Prepare(t.Context(), r.env))
	r.backup("obs") // which restarts the server
	r.publish("jobs.a", 5)
	r.open(jobs, nil).expect(run(1, 5)...)
	r.crash()
	r.publish("jobs.a", 1)
	p := r.open(jobs, nil)
	p.expectFirst(run(1, 5)...)
	p.expect(6)
	equal(t, "ack wait", r.info(ownConsumer).Config.AckWait, time.Hour)
}

func TestServerForgetsAcks(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	check(jobs.Prepare(t.Context(), r.env))
	restore := r.backup("obs")
	r.publish("jobs.a", 10)
	p := r.open(jobs, nil)
	p.Ack(slices.Delete(p.expect(run(1, 10)...), 3, 4))
	r.awaitUnacked(1)
	restore()
	r.publish("jobs.a", 1)
	p.expect(11)
	r.awaitUnacked(2)
}

// The messages may have been parked, in records that the server has lost with their acks.
func TestForgottenAcksAreRepeatedOnlyOnceTheStoresAreConfirmed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	var refusals atomic.Int64
	r.env.Confirm = func(context.Context) error {
		if refusals.Add(-1) >= 0 {
			return errors.New("writes were lost")
		}
		return nil
	}
	check(jobs.Prepare(t.Context(), r.env))
	r.publish("jobs.a", 10)
	restore := r.backup("")
	p := r.open(jobs, nil)
	p.Ack(p.expect(run(1, 10)...))
	r.awaitUnacked(0)
	refusals.Store(1000)
	restore()
	natstest.Until(t, "the Reader to ask twice", func() bool { return refusals.Load() <= 998 })
	r.env.MarkInDoubt = true
	r.open(jobs, p.close()).expect(run(1, 10)...)
}

func TestSequencesGoBack(t *testing.T) {
	t.Parallel()
	for name, folder := range map[string]string{"with the consumer": "", "under the consumer": "msgs"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.stream(jetstream.StreamConfig{})
			check(jobs.Prepare(t.Context(), r.env))
			r.publish("jobs.a", 3)
			restore := r.backup(folder)
			r.publish("jobs.a", 7)
			p := r.open(jobs, nil)
			p.Ack(p.expect(run(1, 10)...))
			r.awaitUnacked(0)
			restore()
			r.publish("jobs.a", 2)
			equal(t, "replaced", errors.Is(p.end(), errStreamReplaced), true)
			equal(t, "extra messages", len(p.unread), 0)
			r.env.MarkInDoubt = true
			p = r.open(jobs, p.close())
			if folder == "" {
				p.expect(1, 2, 3) // They may have been parked, in records that went with their acks.
			}
			equal(t, "sequence", p.expect(11, 12)[0], 4)
		})
	}
}

// The server goes back, and publishers pass the old last sequence before the Reader can look.
func TestReusedSequencesAreAllRead(t *testing.T) {
	t.Parallel()
	for name, folder := range map[string]string{"with the consumer": "", "under the consumer": "msgs"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.stream(jetstream.StreamConfig{AllowDirect: folder != ""})
			check(jobs.Prepare(t.Context(), r.env))
			r.publish("jobs.a", 3)
			restore := r.backup(folder)
			direct := r.env
			wire := r.proxy()
			r.publish("jobs.a", 7)
			p := r.open(jobs, nil)
			p.Ack(p.expect(run(1, 10)...)[:8])
			r.awaitUnacked(2)

			wire.Refuse()
			wire.Cut()
			proxied := r.env
			r.env = direct
			restore()
			r.env = proxied
			r.publish("jobs.a", 20)
			p.Ack([]uint64{9}) // This sequence is now a new message's.
			wire.Mend()
			equal(t, "replaced", errors.Is(p.end(), errStreamReplaced), true)
			equal(t, "extra messages", len(p.unread), 0)
			r.env.MarkInDoubt = true
			p = r.open(jobs, p.close())
			if folder == "" {
				p.expect(1, 2, 3)
			}
			p.expect(run(11, 30)...)
		})
	}
}

func TestExpiredConsumerOfAnInterestStream(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stream := r.stream(jetstream.StreamConfig{
		Retention: jetstream.InterestPolicy, ConsumerLimits: jetstream.StreamConsumerLimits{InactiveThreshold: time.Hour},
	})
	p := r.open(jobs, nil)
	equal(t, "warnings", r.logs.FilterMessageSnippet("inactive_threshold").Len(), 1)
	p.SetWindow(10)
	r.publish("jobs.a", 30)
	p.Ack(p.expect(run(1, 10)...)[:4])
	mark := p.close()
	check(stream.DeleteConsumer(t.Context(), ownConsumer)) // as the server does when the time has passed
	r.publish("jobs.a", 5)
	natstest.Until(t, "an empty stream", func() bool { return must(stream.Info(t.Context())).State.Msgs == 0 })

	p = r.open(jobs, mark)
	equal(t, "lost", p.State().Lost, 31)
	r.publish("jobs.a", 1)
	p.expect(36)
	equal(t, "lost, once it runs", p.State().Lost, 31)
	equal(t, "lost at the next start", r.open(jobs, p.close()).State().Lost, 0)
}

func TestDeletedConsumer(t *testing.T) {
	t.Parallel()
	for _, deliver := range []Deliver{DeliverAll, DeliverNew} {
		t.Run(string(deliver), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			stream := r.stream(jetstream.StreamConfig{})
			source := JetStream{Subjects: jobs.Subjects, Deliver: deliver, AckWait: time.Hour}
			p := r.open(source, nil)
			r.publish("jobs.a", 10)
			p.expect(run(1, 10)...)
			p.Ack([]uint64{1, 2, 4, 5, 6, 8, 10})
			check(stream.DeleteConsumer(t.Context(), ownConsumer))
			r.publish("jobs.a", 2)
			p.Ack(p.expect(11, 12))
			r.awaitUnacked(3)
			p.close()

			// The next Reader learns what lies between from the server, and passes that on.
			mark := r.open(source, nil).close()
			check(stream.DeleteConsumer(t.Context(), ownConsumer))
			r.publish("jobs.a", 1)
			p = r.open(source, mark)
			p.expectFirst(3, 7, 9)
			p.expect(13)
		})
	}
}

func TestReplacedConsumerKeepsTheBacklog(t *testing.T) {
	eachRetention(t, func(t *testing.T, r *rig, stream jetstream.Stream) {
		r.publish("jobs.a", 3)
		p := r.open(jobs, nil)
		p.Ack(p.expect(1, 2, 3))
		mark := p.close()
		check(stream.DeleteConsumer(t.Context(), ownConsumer))
		check(jobs.Prepare(t.Context(), r.env))
		r.publish("jobs.a", 2)
		stale := must(decodeMark(mark))
		stale.high = 2 // as after a crash, which on a stream that keeps it repeats the third
		p = r.open(jobs, stale.encode())
		if stream.CachedInfo().Config.Retention == jetstream.LimitsPolicy {
			p.expect(3)
		}
		p.expect(4, 5)
		equal(t, "consumers", must(stream.Info(t.Context())).State.Consumers, 1)
	})
}

func TestRecreatedStream(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	source := JetStream{Subjects: jobs.Subjects, Deliver: DeliverNew}
	p := r.open(source, nil)
	r.publish("jobs.a", 5)
	p.Ack(p.expect(run(1, 5)...)[1:])
	check(r.js.DeleteStream(t.Context(), "JOBS"))
	p.await("a problem", func(s shaper.SourceState) bool { return s.Problem != "" })
	p.Ack([]uint64{1})
	_, err := source.Open(t.Context(), r.env, p.Mark())
	if _, final := errors.AsType[*shaper.SetupError](err); final || err == nil {
		t.Errorf("a successor got %v, want an error that it may retry", err)
	}

	r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", 8)
	equal(t, "replaced", errors.Is(p.end(), errStreamReplaced), true)
	r.open(source, p.close()).expect(run(6, 13)...)
}

func TestDeletedStreamIsCreatedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	source := JetStream{Subjects: jobs.Subjects, Stream: "JOBS"}
	p := r.open(source, nil)
	r.publish("jobs.a", 2)
	p.Ack(p.expect(1, 2))
	check(r.js.DeleteStream(t.Context(), "JOBS"))
	equal(t, "replaced", errors.Is(p.end(), errStreamReplaced), true)
	r.publish("jobs.a", 1)
	r.open(source, p.close()).expect(3)
}

// codeOtherStream is the refusal of a message that expects another stream.
const codeOtherStream = 10060

func TestLeaderChanges(t *testing.T) {
	t.Parallel()
	r := rigOn(t, natstest.StartCluster(t)[0])
	r.env.Replicas = 3
	source := JetStream{Subjects: jobs.Subjects, Stream: "JOBS", AckWait: time.Hour}
	natstest.Until(t, "the stream", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		return source.Prepare(ctx, r.env) == nil
	})
	// The stream's leader has subscribed to jobs.>, but this client's server may not have heard yet.
	natstest.Until(t, "the stream to take messages", func() bool {
		_, err := r.js.Publish(t.Context(), "jobs.a", nil, jetstream.WithExpectStream("ANOTHER"), jetstream.WithRetryAttempts(0))
		return store.HasCode(err, codeOtherStream)
	})
	p := r.open(source, nil)
	p.SetWindow(200)
	r.publish("jobs.a", 3000)
	p.expect(1)
	for first := uint64(2); first < 2900; first += 100 {
		if first%1000 == 502 {
			_, _ = r.nc.Request("$JS.API.CONSUMER.LEADER.STEPDOWN.JOBS."+ownConsumer, nil, time.Second)
		}
		p.Ack(p.expect(run(first, first+99)...))
	}
	r.awaitUnacked(100)
	r.crash()
	p = r.open(source, nil)
	p.Ack(p.expectFirst(append([]uint64{1}, run(2902, 3000)...)...)[:98])
	r.open(source, p.close()).expectFirst(2999, 3000)
}

func TestAckWaitThatIsLoweredLateIsPutBack(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stream := r.stream(jetstream.StreamConfig{})
	cfg := must(stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "theirs", AckWait: time.Hour, MaxAckPending: 2})).CachedInfo().Config
	r.publish("jobs.a", 3)
	p := r.open(JetStream{Subjects: []string{"jobs.a"}, Consumer: "theirs"}, nil)
	held := p.expect(1, 2)

	// As if the request of a Reader that was cut off had only now arrived.
	cfg.AckWait, cfg.Metadata = time.Minute, map[string]string{savedAckWait: "1h"}
	must(stream.UpdateConsumer(t.Context(), cfg))
	natstest.Until(t, "the old ack wait", func() bool { return r.info("theirs").Config.AckWait == time.Hour })
	p.Ack(held)
	p.expect(3)
}
