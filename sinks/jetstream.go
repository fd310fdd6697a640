package sinks

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/shaper"
)

// JetStream publishes into a stream. A message is delivered once the stream has acknowledged it. Its
// ID is the Nats-Msg-Id, so the stream discards a repeat within its duplicate window.
type JetStream struct {
	// Subject is a template.
	Subject string
}

const (
	streamConcurrency = 2048
	// overdueEvery is how often publishes that have no ack yet are looked over.
	overdueEvery = 250 * time.Millisecond
)

// Validate reports the mistakes that can be found offline.
func (s JetStream) Validate() error { return NATS(s).Validate() }

// Traits returns those of its Senders, which need a connection to be opened.
func (JetStream) Traits() shaper.Traits { return shaper.Traits{Concurrency: streamConcurrency} }

// Open implements shaper.Sink.
func (s JetStream) Open(ctx context.Context, env shaper.Env, done func(...*shaper.Call)) (shaper.Sender, error) {
	p, err := newPublisher(ctx, env.Conn, s.Subject, done)
	if err != nil {
		return nil, err
	}
	sender := &streamSender{
		publisher: p,
		inbox:     env.Conn.NewInbox() + ".",
		acks:      make(chan *nats.Msg, 2*streamConcurrency),
	}
	if sender.sub, err = env.Conn.ChanSubscribe(sender.inbox+"*", sender.acks); err != nil {
		p.denials.close()
		return nil, fmt.Errorf("subscribing to the stream's acks: %w", err)
	}
	sender.running.Go(sender.run)
	return sender, nil
}

// streamSender publishes and reads acks on one goroutine. Each publish is numbered, and the number
// ends its reply subject.
type streamSender struct {
	*publisher

	inbox   string
	sub     *nats.Subscription
	acks    chan *nats.Msg
	running sync.WaitGroup

	// awaited[i] is publish number first+i. Its call is nil once it has an answer.
	awaited []awaited
	first   uint64
	// answered is the calls that have yet to be handed to done.
	answered []*shaper.Call
	id       [1]string // reused for each publish
}

type awaited struct {
	departure

	call *shaper.Call
	// withID is false for a message that has no room for anything of ours.
	withID bool
}

func (*streamSender) Traits() shaper.Traits { return JetStream{}.Traits() }

func (s *streamSender) run() {
	var overdue <-chan time.Time
	for cancelled := s.ctx.Done(); ; {
		select {
		case _, open := <-s.calls.ready:
			if !open {
				return
			}
			s.publishAll(s.calls.take(), true)
			s.calls.release()
		case ack := <-s.acks:
			s.readAck(ack)
		case <-overdue:
			overdue = nil
			s.giveUp()
		case <-cancelled:
			cancelled = nil
			s.giveUp()
		}
		s.readAcks()
		for len(s.awaited) > 0 && s.awaited[0].call == nil {
			s.awaited, s.first = s.awaited[1:], s.first+1
		}
		if len(s.answered) > 0 {
			s.done(s.answered...)
			clear(s.answered)
			s.answered = s.answered[:0]
		}
		if overdue == nil && len(s.awaited) > 0 {
			overdue = time.After(overdueEvery)
		}
	}
}

func (s *streamSender) publishAll(calls []*shaper.Call, withID bool) {
	if len(calls) == 0 {
		return
	}
	if left, ok := s.depart(calls); ok {
		for _, call := range calls {
			s.publish(awaited{left, call, withID})
		}
	}
}

func (s *streamSender) publish(a awaited) {
	m := a.call.Messages[0]
	subject, err := s.subject.Render(m)
	if err != nil {
		s.answer(&a, unusable(err))
		return
	}
	var header nats.Header
	if a.withID {
		header, s.id[0] = natsmsg.Reuse(s.header, m), m.ID()
		header[jetstream.MsgIDHeader] = s.id[:]
	} else {
		header = tightHeader(m)
	}
	var buf [96]byte
	reply := strconv.AppendUint(append(buf[:0], s.inbox...), s.first+uint64(len(s.awaited)), 36)
	switch err := s.conn.PublishMsg(&nats.Msg{Subject: subject, Reply: string(reply), Header: header, Data: m.Body}); {
	case err == nil:
		s.awaited = append(s.awaited, a)
	case a.withID && errors.Is(err, nats.ErrMaxPayload):
		a.withID = false
		s.publish(a)
	default:
		s.answer(&a, s.refusal(err))
	}
}

func (s *streamSender) answer(a *awaited, answer shaper.Answer) {
	a.call.Answer = answer
	s.answered, a.call = append(s.answered, a.call), nil
}

func (s *streamSender) readAcks() {
	for range len(s.acks) {
		s.readAck(<-s.acks)
	}
}

func (s *streamSender) readAck(ack *nats.Msg) {
	number, err := strconv.ParseUint(strings.TrimPrefix(ack.Subject, s.inbox), 36, 64)
	if err != nil || number-s.first >= uint64(len(s.awaited)) {
		return
	}
	a := &s.awaited[number-s.first]
	if a.call == nil {
		return
	}
	answer, ok := s.meaning(ack)
	switch {
	case !ok: // A subscriber that is no stream has answered. The stream's ack may still come.
	case answer.Outcome == shaper.Unusable && a.withID: // It may fit without our header.
		call := a.call
		a.call = nil
		s.publishAll([]*shaper.Call{call}, false)
	default:
		s.answer(a, answer)
	}
}

// The server's codes for the refusals that need telling apart.
const (
	codeMessageTooLarge = 10054
	codeHeaderTooLarge  = 10097
	codeSealed          = 10109
)

// meaning returns what an ack says, if it is one.
func (s *streamSender) meaning(ack *nats.Msg) (shaper.Answer, bool) {
	if bytes.HasPrefix(ack.Data, []byte(`{"stream":`)) && !bytes.Contains(ack.Data, []byte(`"error":`)) {
		return shaper.Answer{Outcome: shaper.Delivered}, true
	}
	if len(ack.Data) == 0 && ack.Header.Get("Status") == "503" {
		return s.subjectOutage("no stream takes the sink's subject"), true
	}
	var body struct{ Error *jetstream.APIError }
	if json.Unmarshal(ack.Data, &body) != nil || body.Error == nil || body.Error.ErrorCode == 0 {
		return shaper.Answer{}, false
	}
	refusal := body.Error
	answer := shaper.Answer{Detail: "the stream refused it: " + refusal.Description}
	switch code := refusal.ErrorCode; {
	case code == codeMessageTooLarge, code == codeHeaderTooLarge:
		answer.Outcome = shaper.Unusable
	case refusal.Code == http.StatusTooManyRequests:
		answer.Outcome = shaper.Throttled
	case refusal.Code == http.StatusConflict: // An earlier copy is still being stored.
		answer.Outcome = shaper.Failed
	case refusal.Code == http.StatusBadRequest && code != codeSealed && !store.IsFull(refusal):
		answer.Outcome = shaper.Rejected
	default:
		answer = s.subjectOutage(answer.Detail)
	}
	return answer, true
}

// giveUp answers the publishes whose acks will not come.
func (s *streamSender) giveUp() {
	s.readAcks()
	reconnects, connected := s.conn.Stats().Reconnects, s.conn.IsConnected()
	late := time.Now().Add(-confirmTimeout)
	for i := range s.awaited {
		switch a := &s.awaited[i]; {
		case a.call == nil:
		case s.ctx.Err() != nil:
			s.answer(a, unsent)
		case !connected || reconnects != a.reconnects:
			s.answer(a, disconnected)
		case a.at.Before(late):
			s.answer(a, s.subjectOutage(fmt.Sprintf("no stream acknowledged it within %v", confirmTimeout)))
		default:
			if answer, ok := s.denied(a.call, a.at); ok {
				s.answer(a, answer)
			}
		}
	}
}

func (s *streamSender) Close() error {
	s.calls.close()
	s.running.Wait()
	s.denials.close()
	_ = s.sub.Unsubscribe() // It fails only where the connection, and so the subscription, has ended.
	return nil
}
