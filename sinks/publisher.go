package sinks

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
)

// confirmTimeout is how long a server has to confirm a publish.
const confirmTimeout = 10 * time.Second

var disconnected = shaper.Answer{Outcome: shaper.Outage, WholeRoute: true, Detail: "the connection to NATS is down"}

// publisher is what the NATS and JetStream senders have in common.
type publisher struct {
	ctx     context.Context
	conn    *nats.Conn
	subject *template.Template
	traits  shaper.Traits
	done    func(...*shaper.Call)
	calls   *queue[*shaper.Call]
	denials *denialLog
	header  nats.Header // reused for each publish
}

func parseSubject(text string) (*template.Template, error) {
	subject, err := template.Parse(text, template.Subject)
	if err != nil {
		return nil, fmt.Errorf("subject: %w", err)
	}
	return subject, nil
}

// openPublisher opens a sink that publishes to a subject template. start makes its Sender, if env has a
// connection. With none, as in a simulation, the Sender checks messages but is always in an outage.
func openPublisher(ctx context.Context, env shaper.Env, subjectText string, traits shaper.Traits, done func(...*shaper.Call),
	start func(*publisher) (shaper.Sender, error),
) (shaper.Sender, error) {
	subject, err := parseSubject(subjectText)
	if err != nil {
		return nil, err
	}
	p := &publisher{ctx: ctx, conn: env.Conn, subject: subject, traits: traits, done: done, calls: newQueue[*shaper.Call](), header: nats.Header{}}
	if env.Conn == nil {
		return unconnectedSender{p}, nil
	}
	p.denials = watchDenials(env.Conn)
	return start(p)
}

type unconnectedSender struct{ *publisher }

func (s unconnectedSender) Send(calls []*shaper.Call) {
	answerAll(calls, disconnected)
	s.done(calls...)
}

func (unconnectedSender) Close() error { return nil }

func (p *publisher) Traits() shaper.Traits { return p.traits }

func (p *publisher) Check(m *shaper.Message) error {
	_, err := p.subject.Render(m)
	return err
}

// ReadEntry implements shaper.EntryReader.
func (p *publisher) ReadEntry(e *shaper.Entry) ([]string, error) { return p.subject.ReadEntry(nil, e) }

func (p *publisher) Send(calls []*shaper.Call) { p.calls.put(calls...) }

// departure is when some calls were published. The count of reconnects tells on which TCP connection.
type departure struct {
	at         time.Time
	reconnects uint64
}

// depart reports whether calls may be published now. If not, it has answered them and passed them to done.
func (p *publisher) depart(calls []*shaper.Call) (departure, bool) {
	d := departure{time.Now(), p.conn.Stats().Reconnects}
	switch {
	case p.ctx.Err() != nil || !calls[0].Allowed():
		answerAll(calls, unsent)
	case !p.conn.IsConnected(): // A reconnect buffer would let them out later, in a burst.
		answerAll(calls, disconnected)
	default:
		return d, true
	}
	p.done(calls...)
	return d, false
}

// tightHeader is for a message that has no room for the longer names that natsmsg.Header gives.
// Nats-X becomes Nats_X, which has the same length and which servers also ignore.
func tightHeader(m *shaper.Message) nats.Header {
	header := make(nats.Header, len(m.Header))
	for name, values := range m.Header {
		if word, rest, ok := strings.Cut(name, "-"); ok && strings.EqualFold(word, "Nats") {
			name = word + "_" + rest
		}
		header[name] = append(header[name], values...)
	}
	return header
}

// refusal is the answer for an error from the client's Publish.
func (p *publisher) refusal(err error) shaper.Answer {
	switch {
	case errors.Is(err, nats.ErrMaxPayload):
		return unusable(fmt.Errorf("with its headers, the message is over the server's max_payload of %d bytes", p.conn.MaxPayload()))
	case errors.Is(err, nats.ErrBadHeaderMsg), errors.Is(err, nats.ErrBadSubject):
		return unusable(err)
	}
	return disconnected
}

// subjectOutage is an outage of one subject, and so of the whole route if the subject is constant.
func (p *publisher) subjectOutage(detail string) shaper.Answer {
	_, constant := p.subject.Constant()
	return shaper.Answer{Outcome: shaper.Outage, WholeRoute: constant, Detail: detail}
}

// denied returns an answer if the server has refused the call's subject since the given time.
func (p *publisher) denied(call *shaper.Call, since time.Time) (shaper.Answer, bool) {
	subject, err := p.subject.Render(call.Messages[0])
	if err != nil || !p.denials.deniedSince(subject, since) {
		return shaper.Answer{}, false
	}
	return p.subjectOutage("the NATS user is not permitted to publish to the sink's subject"), true
}
