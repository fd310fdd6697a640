package sources

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
	"github.com/shaper/shaper/shaper"
)

const ownConsumer = "shaper~api"

// jobs has an ack wait that no test outlasts, so whatever comes back was fetched back.
var jobs = JetStream{Subjects: []string{"jobs.>"}, AckWait: time.Hour}

// rig is a server, a client of the test's own, and the Env of a route called api.
type rig struct {
	t         testing.TB
	server    *natstest.Server
	nc        *nats.Conn
	js        jetstream.JetStream
	env       shaper.Env
	logs      *observer.ObservedLogs
	published int
}

func newRig(t testing.TB, changes ...func(*server.Options)) *rig {
	return rigOn(t, natstest.Start(t, changes...))
}

func rigOn(t testing.TB, s *natstest.Server) *rig {
	core, logs := observer.New(zap.InfoLevel)
	r := &rig{t: t, server: s, logs: logs}
	r.env = shaper.Env{Log: zap.New(core), Namespace: "shaper", Replicas: 1, RouteID: "api", RouteIDs: []string{"api"}}
	r.nc, r.js = s.Connect()
	r.env.Conn, r.env.JS = s.Connect()
	return r
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// stream creates JOBS on jobs.>.
func (r *rig) stream(cfg jetstream.StreamConfig) jetstream.Stream {
	cfg.Name = "JOBS"
	if cfg.Subjects == nil {
		cfg.Subjects = jobs.Subjects
	}
	return must(r.js.CreateStream(r.t.Context(), cfg))
}

// publish stores n messages, whose bodies count up through the test. It never retries, since a
// message that is sent again is stored behind later ones.
func (r *rig) publish(subject string, n int) {
	var acks []jetstream.PubAckFuture
	for range n {
		r.published++
		acks = append(acks, must(r.js.PublishAsync(subject, []byte(strconv.Itoa(r.published)), jetstream.WithStallWait(natstest.Timeout), jetstream.WithRetryAttempts(0))))
	}
	for _, ack := range acks {
		select {
		case <-ack.Ok():
		case err := <-ack.Err():
			r.t.Fatal(err)
		}
	}
}

func (r *rig) info(name string) *jetstream.ConsumerInfo {
	return must(r.js.Consumer(r.t.Context(), "JOBS", name)).CachedInfo()
}

func (r *rig) awaitUnacked(n int) {
	r.t.Helper()
	natstest.Until(r.t, strconv.Itoa(n)+" without an ack", func() bool {
		ctx, cancel := context.WithTimeout(r.t.Context(), time.Second)
		defer cancel()
		c, err := r.js.Consumer(ctx, "JOBS", ownConsumer)
		return err == nil && c.CachedInfo().NumAckPending == n
	})
}

// open prepares and opens a source, and makes the first Read.
func (r *rig) open(s shaper.Source, mark []byte) *tap {
	r.t.Helper()
	check(s.Prepare(r.t.Context(), r.env))
	p := &tap{Reader: must(s.Open(r.t.Context(), r.env, mark)), t: r.t}
	r.t.Cleanup(func() { _ = p.Close(r.t.Context()) })
	p.unread = must(p.Read(r.t.Context(), nil))
	p.SetWindow(usualWindow)
	return p
}

// crash ends a Reader with no goodbye, and gives the route a new connection.
func (r *rig) crash() {
	r.env.Conn.Close()
	r.env.Conn, r.env.JS = r.server.Connect()
}

func (r *rig) refused(s shaper.Source, words ...string) {
	r.t.Helper()
	wantSetup(r.t, s.Prepare(r.t.Context(), r.env), words...)
}

func wantSetup(t testing.TB, err error, words ...string) {
	t.Helper()
	if _, ok := errors.AsType[*shaper.SetupError](err); !ok {
		t.Fatalf("got %v, want a SetupError about %q", err, words)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q does not say %q", err, word)
		}
	}
}

// tap is a Reader that a test takes a given number of messages from.
type tap struct {
	shaper.Reader

	t      testing.TB
	unread []shaper.Message
}

func (p *tap) take(n int) []shaper.Message {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), natstest.Timeout)
	defer cancel()
	for len(p.unread) < n {
		var err error
		if p.unread, err = p.Read(ctx, p.unread); err != nil {
			p.t.Fatalf("after %d of %d messages: %v; state %+v", len(p.unread), n, err, p.State())
		}
	}
	taken := p.unread[:n:n]
	p.unread = p.unread[n:]
	return taken
}

// expect takes messages with exactly these bodies, and returns their sequences.
func (p *tap) expect(want ...uint64) []uint64 {
	p.t.Helper()
	var seqs []uint64
	for i, m := range p.take(len(want)) {
		if string(m.Body) != strconv.FormatUint(want[i], 10) {
			p.t.Fatalf("message %d is %q, want %d", i, m.Body, want[i])
		}
		seqs = append(seqs, m.Sequence)
	}
	return seqs
}

// expectFirst is expect for messages that the first Read must have brought.
func (p *tap) expectFirst(want ...uint64) []uint64 {
	p.t.Helper()
	if len(p.unread) < len(want) {
		p.t.Fatalf("the first Read had %d messages, want %d", len(p.unread), len(want))
	}
	return p.expect(want...)
}

// end reads until an error, and returns it.
func (p *tap) end() (err error) {
	ctx, cancel := context.WithTimeout(p.t.Context(), natstest.Timeout)
	defer cancel()
	for err == nil {
		p.unread, err = p.Read(ctx, p.unread)
	}
	return err
}

func (p *tap) await(what string, ok func(shaper.SourceState) bool) {
	p.t.Helper()
	natstest.Until(p.t, what, func() bool { return ok(p.State()) })
}

func (p *tap) close() []byte {
	check(p.Close(p.t.Context()))
	return p.Mark()
}

// run returns the numbers from first to last.
func run(first, last uint64) []uint64 {
	var all []uint64
	for n := first; n <= last; n++ {
		all = append(all, n)
	}
	return all
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// proxy gives the route a connection through a proxy.
func (r *rig) proxy() *testkit.Proxy {
	p := testkit.StartProxy(r.t, strings.TrimPrefix(r.server.ClientURL(), "nats://"))
	nc := must(nats.Connect(p.Addr(), nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond), nats.ReconnectBufSize(-1)))
	r.env.Conn, r.env.JS = nc, must(jetstream.New(nc))
	r.t.Cleanup(nc.Close)
	return p
}

// usualWindow is what a worker sets for a route with keys.
const usualWindow = 4096
