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

// Open implements shaper.Sink.
func (s JetStream) Open(ctx context.Context, env shaper.Env, done func(...*shaper.Call)) (shaper.Sender, error) {
	return openPublisher(ctx, env, s.Subject, shaper.Traits{Concurrency: streamConcurrency}, done, startJetStream)
}

func startJetStream(p *publisher) (shaper.Sender, error) {
	inbox, acks := p.conn.NewInbox()+".", make(chan *nats.Msg, 2*streamConcurrency)
	sub, err := p.conn.ChanSubscribe(inbox+"*", acks)
	if err != nil {
		p.denials.close()
		return nil, fmt.Errorf("subscribing to the stream's acks: %w", err)
	}
	sender := &streamSender{publisher: p, inbox: inbox, sub: sub, acks: acks}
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

	// pending[i] is publish number first+i. Its call is nil once it has an answer.
	pending []pendingPublish
	first   uint64
	// answered holds the calls that have yet to be handed to done.
	answered []*shaper.Call
	id       [1]string // reused for each publish
}

// pendingPublish is a publish that waits for its ack.
type pendingPublish struct {
	departure

	call *shaper.Call
	// withID is false for a message that is too large to carry a Nats-Msg-Id as well.
	withID bool
}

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
			s.answerOverdue()
		case <-cancelled:
			cancelled = nil
			s.answerOverdue()
		}
		s.readAcks()
		for len(s.pending) > 0 && s.pending[0].call == nil {
			s.pending, s.first = s.pending[1:], s.first+1
		}
		if len(s.answered) > 0 {
			s.done(s.answered...)
			clear(s.answered)
			s.answered = s.answered[:0]
		}
		if overdue == nil && len(s.pending) > 0 {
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
			s.publish(pendingPublish{left, call, withID})
		}
	}
}

func (s *streamSender) publish(a pendingPublish) {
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
	reply := strconv.AppendUint(append(buf[:0], s.inbox...), s.first+uint64(len(s.pending)), 36)
	switch err := s.conn.PublishMsg(&nats.Msg{Subject: subject, Reply: string(reply), Header: header, Data: m.Body}); {
	case err == nil:
		s.pending = append(s.pending, a)
	case a.withID && errors.Is(err, nats.ErrMaxPayload):
		a.withID = false
		s.publish(a)
	default:
		s.answer(&a, s.refusal(err))
	}
}

func (s *streamSender) answer(a *pendingPublish, answer shaper.Answer) {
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
	if err != nil || number-s.first >= uint64(len(s.pending)) {
		return
	}
	a := &s.pending[number-s.first]
	if a.call == nil {
		return
	}
	answer, ok := s.meaning(ack)
	switch {
	case !ok: // A subscriber that is no stream has answered. The stream's ack may still come.
	case answer.Outcome == shaper.Unusable && a.withID: // The message may fit without a Nats-Msg-Id.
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

// meaning returns what a reply says, and false if the reply is not from a stream.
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

// answerOverdue answers the publishes whose acks will not come.
func (s *streamSender) answerOverdue() {
	s.readAcks()
	reconnects, connected := s.conn.Stats().Reconnects, s.conn.IsConnected()
	late := time.Now().Add(-confirmTimeout)
	for i := range s.pending {
		switch a := &s.pending[i]; {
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
