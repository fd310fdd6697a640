package sources

import (
	"io"
	"runtime"
	"strconv"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
)

// send publishes n core messages, taking the subjects in turn.
func (r *rig) send(n int, subjects ...string) {
	for i := range n {
		r.published++
		check(r.nc.Publish(subjects[i%len(subjects)], []byte(strconv.Itoa(r.published))))
	}
	check(r.nc.Flush())
}

func TestCoreDeliversOnceInOrder(t *testing.T) {
	t.Parallel()
	for _, subjects := range [][]string{{"a.>", "a.b.c"}, {"a.*.c", "a.b.*", "a.z"}} {
		r := newRig(t, func(o *server.Options) { o.JetStream = false })
		r.env.JS = nil
		p := r.open(Core{Subjects: subjects}, nil)
		r.send(9000, "a.b.c", "a.x.c", "a.z")
		p.Stop()
		equal(t, "the end", p.end(), io.EOF)
		equal(t, "messages", len(p.unread), 9000)
		equal(t, "the last sequence", p.expect(run(1, 9000)...)[8999], 9000)
	}
}

func TestCoreHandoverDoublesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	source := Core{Subjects: []string{"a"}}
	old := r.open(source, nil)
	r.env.Conn, r.env.JS = r.server.Connect()
	next := r.open(source, nil)
	r.send(500, "a")
	old.Stop()
	r.send(500, "a")
	next.Stop()
	seen := map[string]bool{}
	for _, p := range []*tap{old, next} {
		equal(t, "the end", p.end(), io.EOF)
		for _, m := range p.unread {
			seen[string(m.Body)] = true
		}
	}
	equal(t, "different messages", len(seen), 1000)
	equal(t, "messages", len(old.unread)+len(next.unread), 1000)
}

func TestCoreBufferIsBounded(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	p := &tap{Reader: must(Core{Subjects: []string{"a"}, MaxBytes: 10 * message.Footprint(100, 0)}.Open(t.Context(), r.env, nil)), t: t}
	for range 25 {
		check(r.nc.Publish("a", make([]byte, 99)))
	}
	p.await("10 kept and 15 lost", func(s shaper.SourceState) bool { return s.Pending == 10 && s.Lost == 15 })
	p.take(10)
	r.send(100, "a")
	p.expect(run(1, 100)...)
}

func TestCoreAccountsForAllThatArrivedBeforeItsSubscriptionClosed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	p := r.open(Core{Subjects: []string{"a"}}, nil)
	core := p.Reader.(*coreReader)
	sub := core.subs[0]
	// The state of receive when it has had 3 messages, and knows of 7 more.
	core.mu.Lock()
	core.group, core.following = []*nats.Msg{{Data: []byte("1")}, {Data: []byte("2")}, {Data: []byte("3")}}, 7
	core.mu.Unlock()
	check(sub.Unsubscribe())
	p.Stop()
	equal(t, "the end", p.end(), io.EOF)
	p.expect(1, 2, 3)
	equal(t, "lost", p.State().Lost, 7)
}

func TestPendingCountsAllThatReadHasNotReturned(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	p := &tap{Reader: must(Core{Subjects: []string{"a"}}.Open(t.Context(), r.env, nil)), t: t}
	must(p.Read(t.Context(), nil))
	r.send(5000, "a")
	p.await("all to arrive", func(s shaper.SourceState) bool { return s.Pending == 5000 })
	read := must(p.Read(t.Context(), nil))
	equal(t, "pending", p.State().Pending, int64(5000-len(read)))
}

// This measures the heap, so it runs alone.
func TestAWaitingMessageKeepsNoOtherInMemory(t *testing.T) {
	r := newRig(t, func(o *server.Options) { o.JetStream = false })
	p := &tap{Reader: must(Core{Subjects: []string{">"}}.Open(t.Context(), r.env, nil)), t: t}
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // The server's pools take two.
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc >> 20)
	}
	before, leftOut := heap(), make([]byte, 4000)
	for range 100 {
		for range 100 {
			check(r.nc.Publish("a", nil))
			check(r.nc.Publish("_INBOX.other", leftOut))
		}
		check(r.nc.Flush())
	}
	p.await("all to arrive", func(s shaper.SourceState) bool { return s.Pending == 10_000 })
	if grown := heap() - before; grown > 10 {
		t.Errorf("10,000 empty messages take %d MiB", grown)
	}
	runtime.KeepAlive(p)
}

func TestCoreWildcardLeavesOutOwnTraffic(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", 1)
	p := r.open(Core{Subjects: []string{">"}}, nil)
	r.open(jobs, nil).expect(1)
	r.send(3, "shaper.status", "_INBOX.x", "$KV.SHAPER_LEASES.a")
	r.send(1, "svc.time")
	p.expect(5)
}

func TestCoreNeverAnswers(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	p := r.open(Core{Subjects: []string{"svc.>"}}, nil)
	check(r.nc.PublishRequest("svc.time", nats.NewInbox(), []byte("1")))
	p.Ack(p.expect(1))
	p.close()
	equal(t, "messages sent", r.env.Conn.Stats().OutMsgs, 0)
}

func TestCoreStopsWhileDisconnected(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	p := r.open(Core{Subjects: []string{"a"}}, nil)
	r.server.Stop()
	p.await("a problem", func(s shaper.SourceState) bool { return s.Problem != "" })
	p.Stop()
	equal(t, "the end", p.end(), io.EOF)
}

func BenchmarkCore(b *testing.B) {
	r := newRig(b)
	p := r.open(Core{Subjects: []string{"a"}}, nil)
	b.ReportAllocs()
	b.ResetTimer()
	go func() {
		body := make([]byte, 256)
		for range b.N {
			check(r.nc.Publish("a", body))
		}
	}()
	var buf []shaper.Message
	for read := 0; read < b.N; read += len(buf) {
		buf = must(p.Read(b.Context(), buf[:0]))
	}
}
