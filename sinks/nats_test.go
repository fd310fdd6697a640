package sinks

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

func addStream(t testing.TB, js jetstream.JetStream, cfg jetstream.StreamConfig) jetstream.Stream {
	t.Helper()
	stream, err := js.CreateStream(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	return stream
}

// eachPublisher runs test for both sinks that publish, with a stream on out.>.
func eachPublisher(t *testing.T, change func(*server.Options), test func(*testing.T, *sinktest.Rig, *natstest.Server, *nats.Conn)) {
	t.Helper()
	for _, sink := range []shaper.Sink{NATS{"out.{subject.2}"}, JetStream{"out.{subject.2}"}} {
		t.Run(fmt.Sprintf("%T", sink), func(t *testing.T) {
			t.Parallel()
			s := natstest.Start(t, change)
			nc, js := s.Connect(nats.CustomInboxPrefix("mine"), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
			addStream(t, js, jetstream.StreamConfig{Name: "OUT", Subjects: []string{"out.>"}})
			test(t, sinktest.Open(t, sink, nc), s, nc)
		})
	}
}

func asItIs(*server.Options) {}

func TestPublishersKeepOrderAndHeaders(t *testing.T) {
	t.Parallel()
	eachPublisher(t, asItIs, func(t *testing.T, r *sinktest.Rig, _ *natstest.Server, nc *nats.Conn) {
		const n = 2000
		got := make(chan *nats.Msg, n)
		if _, err := nc.ChanSubscribe("out.a", got); err != nil {
			t.Fatal(err)
		}
		for i := range n {
			r.Start(r.Message("jobs.a", fmt.Sprint(i), "Trace", "kept", "Nats-Expected-Stream", "JOBS"))
		}
		for i := range n {
			sinktest.Expect(t, r.Next().Answer, shaper.Delivered, "")
			m := sinktest.Receive(t, got)
			sinktest.Equal(t, "message", string(m.Data)+m.Header.Get("Trace")+m.Header.Get("Nats-Expected-Stream"), fmt.Sprint(i, "kept"))
		}
		if r.Check(r.Message("jobs", "")) == nil {
			t.Error("a message with no second token passed the check")
		}
	})
}

func TestPublishersAtTheSizeLimit(t *testing.T) {
	t.Parallel()
	eachPublisher(t, func(o *server.Options) { o.MaxPayload = 4096 }, func(t *testing.T, r *sinktest.Rig, _ *natstest.Server, nc *nats.Conn) {
		got := make(chan *nats.Msg, 2)
		if _, err := nc.ChanSubscribe("out.a", got); err != nil {
			t.Fatal(err)
		}
		full := strings.Repeat("x", 4096)
		const header = "NATS/1.0\r\nNats-Expected-Stream: JOBS\r\n\r\n"
		sinktest.Expect(t, r.Call(r.Message("jobs.a", full[len(header):], "Nats-Expected-Stream", "JOBS")), shaper.Delivered, "")
		sinktest.Equal(t, "header", sinktest.Receive(t, got).Header.Get("Nats_Expected-Stream"), "JOBS")
		sinktest.Expect(t, r.Call(r.Message("jobs.a", full)), shaper.Delivered, "")
		sinktest.Expect(t, r.Call(r.Message("jobs.a", full, "Trace", "a")), shaper.Unusable, "max_payload of 4096")
	})
}

func TestPublishersRideOutARestart(t *testing.T) {
	t.Parallel()
	eachPublisher(t, asItIs, func(t *testing.T, r *sinktest.Rig, s *natstest.Server, _ *nats.Conn) {
		s.Stop()
		answer := r.Job()
		sinktest.Expect(t, answer, shaper.Outage, "NATS is down")
		sinktest.Equal(t, "whole route", answer.WholeRoute, true)
		s.Resume()
		natstest.Until(t, "a delivery", func() bool { return r.Job().Outcome == shaper.Delivered })
		r.Cancel()
		sinktest.Expect(t, r.Job(), shaper.Unsent, "")
	})
}

func TestPublishersTellDeniedFromDelivered(t *testing.T) {
	t.Parallel()
	deny := func(o *server.Options) {
		o.NoAuthUser = "u"
		o.Users = []*server.User{{Username: "u", Permissions: &server.Permissions{
			Publish: &server.SubjectPermission{Deny: []string{"out.x", "out.y"}},
		}}}
	}
	eachPublisher(t, deny, func(t *testing.T, r *sinktest.Rig, _ *natstest.Server, _ *nats.Conn) {
		for range 3 {
			for i := range 300 {
				r.Start(r.Message("jobs."+string("xayb"[i%4]), ""))
			}
			for range 300 {
				call := r.Next()
				if subject := call.Messages[0].Subject; subject == "jobs.x" || subject == "jobs.y" {
					sinktest.Expect(t, call.Answer, shaper.Outage, "not permitted")
				} else {
					sinktest.Expect(t, call.Answer, shaper.Delivered, "")
				}
				sinktest.Equal(t, "whole route", call.Answer.WholeRoute, false)
			}
		}
	})
}

func TestJetStreamAcks(t *testing.T) {
	t.Parallel()
	nc, js := natstest.Start(t).Connect()
	r := sinktest.Open(t, JetStream{"out.{subject.2}"}, nc)
	sinktest.Expect(t, r.Job(), shaper.Outage, "no stream")
	sinktest.Equal(t, "whole route, with a template", r.Job().WholeRoute, false)
	sinktest.Equal(t, "whole route, with a constant", sinktest.Open(t, JetStream{"out.a"}, nc).Job().WholeRoute, true)

	stream := addStream(t, js, jetstream.StreamConfig{Name: "OUT", Subjects: []string{"out.>"}, MaxMsgs: 2, MaxMsgSize: 100, Discard: jetstream.DiscardNew})
	if _, err := nc.Subscribe("out.>", func(m *nats.Msg) { _ = m.Respond([]byte("not an ack")) }); err != nil {
		t.Fatal(err)
	}
	m := r.Message("jobs.a", "once")
	sinktest.Expect(t, r.Call(r.Message("jobs.a", strings.Repeat("x", 101))), shaper.Unusable, "size exceeds")
	sinktest.Expect(t, r.Call(m), shaper.Delivered, "")
	sinktest.Expect(t, r.Call(m), shaper.Delivered, "")
	sinktest.Expect(t, r.Call(r.Message("jobs.a", strings.Repeat("x", 100))), shaper.Delivered, "")
	sinktest.Expect(t, r.Job(), shaper.Outage, "maximum messages")

	stored, err := stream.GetMsg(t.Context(), 1)
	if err != nil {
		t.Fatal(err)
	}
	sinktest.Equal(t, "Nats-Msg-Id", stored.Header.Get("Nats-Msg-Id"), m.ID())
}

func TestJetStreamGivesUpWhenCancelled(t *testing.T) {
	t.Parallel()
	nc, _ := natstest.Start(t).Connect()
	got := make(chan *nats.Msg, 1)
	if _, err := nc.ChanSubscribe("out", got); err != nil {
		t.Fatal(err)
	}
	r := sinktest.Open(t, JetStream{"out"}, nc)
	r.Start(r.Message("jobs.a", ""))
	sinktest.Receive(t, got)
	r.Cancel()
	sinktest.Expect(t, r.Next().Answer, shaper.Unsent, "")
}

func TestJetStreamGivesUpOnAnAck(t *testing.T) {
	t.Parallel()
	nc, _ := natstest.Start(t).Connect()
	subject, err := parseSubject("out")
	natstest.Must(t, err)
	p := &publisher{ctx: t.Context(), conn: nc, subject: subject, denials: watchDenials(nc)}
	defer p.denials.close()
	since := func(ago time.Duration) pendingPublish {
		return pendingPublish{departure: departure{at: time.Now().Add(-ago)}, call: &shaper.Call{Messages: []*shaper.Message{{}}}}
	}
	s := &streamSender{publisher: p, pending: []pendingPublish{since(2 * confirmTimeout), since(0)}}
	s.answerOverdue()
	if len(s.answered) != 1 {
		t.Fatalf("it gave up on %d publishes, want only the overdue one", len(s.answered))
	}
	sinktest.Expect(t, s.answered[0].Answer, shaper.Outage, "no stream acknowledged it")
}

func TestPublishersOpenWithNoConnection(t *testing.T) {
	t.Parallel()
	for _, sink := range []shaper.Sink{NATS{"out.{subject.2}"}, JetStream{"out.{subject.2}"}} {
		r := sinktest.Open(t, sink, nil)
		sinktest.Equal(t, "a short subject is refused", r.Check(r.Message("jobs", "")) != nil, true)
		sinktest.Expect(t, r.Job(), shaper.Outage, "connection")
	}
}
