package sources

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/shaper"
)

// eachRetention runs a test against each kind of stream.
func eachRetention(t *testing.T, test func(*testing.T, *rig, jetstream.Stream)) {
	t.Parallel()
	for _, retention := range []jetstream.RetentionPolicy{jetstream.LimitsPolicy, jetstream.InterestPolicy, jetstream.WorkQueuePolicy} {
		t.Run(retention.String(), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			stream := r.stream(jetstream.StreamConfig{Retention: retention})
			check(jobs.Prepare(t.Context(), r.env))
			test(t, r, stream)
		})
	}
}

func TestReadsAllInOrder(t *testing.T) {
	eachRetention(t, func(t *testing.T, r *rig, _ jetstream.Stream) {
		r.publish("jobs.a", 6000)
		p := r.open(jobs, nil)
		for first := uint64(1); first < 6000; first += 500 {
			seqs := p.expect(run(first, first+499)...)
			slices.Reverse(seqs)
			p.Ack(seqs)
		}
		p.Stop()
		equal(t, "the end", p.end(), io.EOF)
		equal(t, "extra messages", len(p.unread), 0)
		p.close()
		equal(t, "without an ack", r.info(ownConsumer).NumAckPending, 0)
	})
}

func TestMessageIsWholeInADomain(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *server.Options) { o.JetStreamDomain = "hub" })
	r.env.Conn, _ = r.server.Connect(nats.CustomInboxPrefix("mine"))
	r.env.JS = must(jetstream.NewWithDomain(r.env.Conn, "hub"))
	stream := r.stream(jetstream.StreamConfig{})
	p := r.open(JetStream{Stream: "JOBS"}, nil)
	header := nats.Header{"Status": {"408"}, "Tenant": {"a", "b"}}
	must(r.js.PublishMsg(t.Context(), &nats.Msg{Subject: "jobs.a", Header: header}))
	m := p.take(1)[0]
	if m.Subject != "jobs.a" || !reflect.DeepEqual(nats.Header(m.Header), header) || !m.Published.Equal(must(stream.GetMsg(t.Context(), 1)).Time) {
		t.Errorf("got %+v", m)
	}
	p.Ack([]uint64{1})
	r.awaitUnacked(0)
}

func TestWindowByCount(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	p := r.open(jobs, nil)
	p.SetWindow(10)
	r.publish("jobs.a", 30)
	p.expect(run(1, 10)...)
	p.await("20 pending", func(s shaper.SourceState) bool { return s.Full && s.Pending == 20 })
	r.publish("jobs.a", 5)
	p.await("25 pending", func(s shaper.SourceState) bool { return s.Pending == 25 })
	equal(t, "out", r.info(ownConsumer).NumAckPending, 10)

	mark := p.Mark()
	equal(t, "an unchanged mark", bytes.Equal(mark, p.Mark()), true)
	p.Ack([]uint64{4})
	equal(t, "a changed mark", bytes.Equal(mark, p.Mark()), false)
	p.expect(11)
	p.SetWindow(100)
	p.expect(run(12, 35)...)
	equal(t, "full", p.State().Full, false)
}

func TestWindowByBytes(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *server.Options) { o.MaxPayload = 4 << 20 })
	r.stream(jetstream.StreamConfig{Storage: jetstream.MemoryStorage})
	for range 13 {
		must(r.js.Publish(t.Context(), "jobs.a", make([]byte, 3<<20))) // more than a pull may carry
	}
	p := r.open(jobs, nil)
	p.take(11)
	p.await("a full window", func(s shaper.SourceState) bool { return s.Full && s.Pending == 2 })
	r.crash()
	p = r.open(jobs, nil)
	equal(t, "taken back", len(p.unread) >= 11, true)
	p.Ack(run(1, 11))
	equal(t, "the last", p.take(13)[12].Sequence, 13)
}

func TestWaitingOutlastsAckWait(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	progress := must(r.nc.SubscribeSync("$JS.ACK.>"))
	r.publish("jobs.a", 1)
	p := r.open(JetStream{Subjects: jobs.Subjects, AckWait: 300 * time.Millisecond}, nil)
	p.expect(1)
	for range 5 {
		equal(t, "ack", string(must(progress.NextMsg(natstest.Timeout)).Data), "+WPI")
	}
	r.publish("jobs.a", 1)
	p.expect(2)
}

func TestNextReaderGetsTheUnackedFirst(t *testing.T) {
	eachRetention(t, func(_ *testing.T, r *rig, _ jetstream.Stream) {
		r.publish("jobs.a", 3000)
		p := r.open(jobs, nil)
		p.expect(run(1, 3000)...)
		p.Ack([]uint64{3, 1})
		p.close()
		r.publish("jobs.a", 1)

		p = r.open(jobs, nil)
		p.expectFirst(append([]uint64{2}, run(4, 3000)...)...)
		p.expect(3001)
		p.Ack(run(5, 1000))
		r.awaitUnacked(2003)
		r.crash()
		r.publish("jobs.a", 1)

		p = r.open(jobs, nil)
		p.expectFirst(append([]uint64{2, 4}, run(1001, 3001)...)...)
		p.expect(3002)
	})
}

func TestBoundConsumerIsLeftAsItWas(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stream := r.stream(jetstream.StreamConfig{})
	before := must(stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{
		Durable: "theirs", AckWait: time.Hour, MaxAckPending: 5, MaxRequestBatch: 2, MaxRequestExpires: 2 * time.Second,
		MaxRequestMaxBytes: 1000, Metadata: map[string]string{"team": "mail"},
	})).CachedInfo().Config
	source := JetStream{Subjects: []string{"jobs.a"}, Consumer: "theirs", AckWait: time.Second}
	r.publish("jobs.a", 8)
	p := r.open(source, nil)
	p.expect(run(1, 5)...)
	p.await("a full window", func(s shaper.SourceState) bool { return s.Full })
	r.crash()

	// As if a Reader had died while the ack wait was lowered.
	lowered := before
	lowered.AckWait, lowered.Metadata = time.Millisecond, map[string]string{"team": "mail", savedAckWait: "1h"}
	must(stream.UpdateConsumer(t.Context(), lowered))
	p = r.open(source, nil)
	p.Ack(p.expectFirst(run(1, 5)...))
	p.expect(6, 7, 8)
	if after := r.info("theirs").Config; !reflect.DeepEqual(after, before) {
		t.Errorf("the consumer changed from\n%+v to\n%+v", before, after)
	}

	check(stream.DeleteConsumer(t.Context(), "theirs"))
	p.await("a problem", func(s shaper.SourceState) bool { return s.Problem != "" })
	must(stream.CreateConsumer(t.Context(), before))
	r.publish("jobs.a", 1)
	p.expect(9)
}

func TestRetentionLossesAreCounted(t *testing.T) {
	t.Parallel()
	t.Run("whole stream", func(t *testing.T) {
		t.Parallel()
		r := newRig(t)
		r.stream(jetstream.StreamConfig{MaxMsgs: 10})
		r.publish("jobs.a", 12)
		check(jobs.Prepare(t.Context(), r.env))
		p := r.open(jobs, nil)
		equal(t, "warnings", r.logs.FilterMessageSnippet("retention").Len(), 1)
		p.Ack(p.expect(run(3, 12)...))
		equal(t, "lost before the route's time", p.State().Lost, 0)
		mark := p.close()
		r.publish("jobs.a", 25)
		p = r.open(jobs, mark)
		p.expect(run(28, 37)...)
		equal(t, "lost", p.State().Lost, 15)
	})
	for _, subjects := range [][]string{{"jobs.a"}, {"jobs.a", "jobs.b"}} {
		t.Run(fmt.Sprint("a limit is added to a created stream on ", subjects), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			other := r.env
			other.RouteID = "other"
			check(JetStream{Subjects: subjects, Stream: "JOBS"}.Prepare(t.Context(), other))
			p := r.open(JetStream{Subjects: subjects[:1], Stream: "JOBS"}, nil)
			p.SetWindow(1)
			r.publish("jobs.a", 20)
			p.expect(1)
			p.await("19 pending", func(s shaper.SourceState) bool { return s.Pending == 19 })
			cfg := must(r.js.Stream(t.Context(), "JOBS")).CachedInfo().Config
			cfg.MaxMsgs, cfg.Discard = 5, jetstream.DiscardOld
			must(r.js.UpdateStream(t.Context(), cfg))
			p.await("14 lost", func(s shaper.SourceState) bool { return s.Lost == 14 && s.Pending == 5 })
		})
	}
	t.Run("one subject", func(t *testing.T) {
		t.Parallel()
		r := newRig(t)
		r.stream(jetstream.StreamConfig{MaxMsgs: 10})
		p := r.open(on("jobs.a"), nil)
		p.SetWindow(1)
		r.publish("jobs.b", 2)
		r.publish("jobs.a", 4)
		p.expect(3)
		p.await("3 pending", func(s shaper.SourceState) bool { return s.Pending == 3 })
		r.publish("jobs.b", 20)
		p.await("none pending", func(s shaper.SourceState) bool { return s.Pending == 0 })
		equal(t, "lost", p.State().Lost, 3)
	})
}

// An ack's subject is the latest delivery's with another sequence put in. No server documents that
// this works, so the test runs against the oldest one too.
func TestSplicedAckSubjects(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", 5)
	p := r.open(jobs, nil)
	p.expect(run(1, 5)...)
	p.Ack([]uint64{4, 1})
	r.awaitUnacked(3)
	equal(t, "the ack floor", r.info(ownConsumer).AckFloor.Stream, 1)
	p.close()

	// The ack wait is an hour, so only the spliced naks can bring these back.
	var back []string
	for m := range must(must(r.js.Consumer(t.Context(), "JOBS", ownConsumer)).Fetch(3)).Messages() {
		back = append(back, string(m.Data()))
	}
	slices.Sort(back)
	equal(t, "handed back", fmt.Sprint(back), "[2 3 5]")
}

func TestOldestServer(t *testing.T) {
	const variable = "SHAPER_TEST_OLDEST_NATS_SERVER"
	if os.Getenv(variable) == "" {
		t.Skipf("set %s to the path of nats-server 2.11.0", variable)
	}
	t.Parallel()
	names := []string{"TestSplicedAckSubjects", "TestWaitingOutlastsAckWait", "TestExpiredConsumerOfAnInterestStream"}
	tests := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^("+strings.Join(names, "|")+")$")
	tests.Env = append(os.Environ(), natstest.BinaryVariable+"="+os.Getenv(variable))
	if out, err := tests.CombinedOutput(); err != nil || bytes.Count(out, []byte("--- PASS")) != len(names) {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestClosedConnectionEndsTheReader(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	p := r.open(jobs, nil)
	r.env.Conn.Close()
	equal(t, "closed", errors.Is(p.end(), nats.ErrConnectionClosed), true)
}

func BenchmarkJetStream(b *testing.B) {
	r := newRig(b)
	r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", b.N)
	b.ReportAllocs()
	b.ResetTimer()
	p := r.open(jobs, nil)
	var seqs []uint64
	for read, buf := 0, p.unread; ; buf = must(p.Read(b.Context(), buf[:0])) {
		seqs = seqs[:0]
		for i := range buf {
			seqs = append(seqs, buf[i].Sequence)
		}
		p.Ack(seqs)
		if read += len(buf); read == b.N {
			break
		}
	}
	p.close()
}
