package sinks

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/shaper"
)

// NATS is a core publish. A message is delivered once the server has it, whether or not anyone is
// subscribed.
type NATS struct {
	// Subject is a template.
	Subject string
}

// Validate reports the mistakes that can be found offline.
func (s NATS) Validate() error {
	_, err := parseSubject(s.Subject)
	return err
}

// Open implements shaper.Sink.
func (s NATS) Open(ctx context.Context, env shaper.Env, done func(...*shaper.Call)) (shaper.Sender, error) {
	return openPublisher(ctx, env, s.Subject, shaper.Traits{Concurrency: 8192}, done, startNATS)
}

func startNATS(p *publisher) (shaper.Sender, error) {
	sender := &natsSender{publisher: p, unconfirmed: newQueue[published]()}
	sender.running.Go(func() {
		defer sender.unconfirmed.close()
		sender.calls.each(func(calls []*shaper.Call) {
			sender.publish(calls)
			sender.queued.Add(-int64(len(calls)))
		})
	})
	sender.running.Go(func() { sender.unconfirmed.each(sender.confirm) })
	return sender, nil
}

// natsSender publishes on one goroutine and flushes on another, so that neither waits for the other.
// Each flush confirms all that was published during the previous flush.
type natsSender struct {
	*publisher

	queued      atomic.Int64 // calls that the publishing goroutine has yet to finish with
	unconfirmed *queue[published]
	running     sync.WaitGroup
}

// published is a group of calls that wait for a flush to confirm them.
type published struct {
	departure

	calls []*shaper.Call
}

// inlineBytes is about what a socket takes without waiting.
const inlineBytes = 256 << 10

// Send publishes a small group of calls directly, because handing them to another goroutine, which
// often runs on another core, costs more than publishing them.
func (s *natsSender) Send(calls []*shaper.Call) {
	size := 0
	for _, call := range calls {
		size += len(call.Messages[0].Body)
	}
	if size <= inlineBytes && s.queued.Load() == 0 {
		s.publish(calls)
		return
	}
	s.queued.Add(int64(len(calls)))
	s.calls.put(calls...)
}

func (s *natsSender) publish(calls []*shaper.Call) {
	left, ok := s.depart(calls)
	if !ok {
		return
	}
	for _, call := range calls {
		m := call.Messages[0]
		subject, err := s.subject.Render(m)
		if err != nil {
			call.Answer = unusable(err)
			continue
		}
		err = s.conn.PublishMsg(&nats.Msg{Subject: subject, Header: natsmsg.Reuse(s.header, m), Data: m.Body})
		if errors.Is(err, nats.ErrMaxPayload) {
			err = s.conn.PublishMsg(&nats.Msg{Subject: subject, Header: tightHeader(m), Data: m.Body})
		}
		call.Answer.Outcome = shaper.Delivered
		if err != nil {
			call.Answer = s.refusal(err)
		}
	}
	s.unconfirmed.put(published{left, slices.Clone(calls)})
}

func (s *natsSender) confirm(groups []published) {
	ctx, cancel := context.WithTimeout(s.ctx, confirmTimeout)
	defer cancel()
	err := s.conn.FlushWithContext(ctx)
	if err == nil {
		s.denials.catchUp()
	}
	reconnects := s.conn.Stats().Reconnects
	for _, group := range groups {
		switch {
		case err != nil && s.ctx.Err() != nil:
			answerAll(group.calls, unsent)
		case err != nil || reconnects != group.reconnects: // A flush vouches only for its own connection.
			answerAll(group.calls, disconnected)
		case s.denials.anySince(group.at):
			for _, call := range group.calls {
				if answer, ok := s.denied(call, group.at); ok {
					call.Answer = answer
				}
			}
		}
		s.done(group.calls...)
	}
}

func (s *natsSender) Close() error {
	s.calls.close()
	s.running.Wait()
	s.denials.close()
	return nil
}
