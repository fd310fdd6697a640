// Package sinktest drives a sink in tests as the worker does.
package sinktest

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/shaper"
)

// Rig drives a Sender as the engine does.
type Rig struct {
	shaper.Sender

	t   testing.TB
	ctx context.Context
	// Cancel aborts the calls in flight.
	Cancel   context.CancelFunc
	answered chan *shaper.Call
	sequence uint64
}

// Open opens a sink until the test ends. nc may be nil.
func Open(t testing.TB, sink shaper.Sink, nc *nats.Conn) *Rig {
	t.Helper()
	r := &Rig{t: t, answered: make(chan *shaper.Call, 1<<14)}
	r.ctx, r.Cancel = context.WithCancel(context.Background())
	var err error
	r.Sender, err = sink.Open(r.ctx, shaper.Env{Conn: nc}, func(calls ...*shaper.Call) {
		for _, call := range calls {
			r.answered <- call
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		r.Cancel()
		if err := r.Close(); err != nil || len(r.answered) > 0 && !t.Failed() {
			t.Errorf("Close: %v, with %d answers too many", err, len(r.answered))
		}
	})
	return r
}

// Message makes a message, and takes its headers as names and values in turn.
func (r *Rig) Message(subject, body string, headers ...string) *shaper.Message {
	r.sequence++
	m := &shaper.Message{Subject: subject, Body: []byte(body), Sequence: r.sequence, Published: time.Now()}
	for i := 0; i < len(headers); i += 2 {
		if m.Header == nil {
			m.Header = map[string][]string{}
		}
		m.Header[headers[i]] = append(m.Header[headers[i]], headers[i+1])
	}
	return m
}

// Start sends one call, or returns the answer that kept it from connecting.
func (r *Rig) Start(messages ...*shaper.Message) *shaper.Answer {
	r.t.Helper()
	for _, m := range messages {
		if err := r.Check(m); err != nil {
			r.t.Fatal(err)
		}
	}
	for c, ok := r.Sender.(shaper.Connector); ok && !c.Reserve(messages[0]); {
		ctx, cancel := context.WithTimeout(r.ctx, natstest.Timeout)
		answer := c.Connect(ctx, messages[0])
		cancel()
		if answer != nil {
			return answer
		}
	}
	r.Send([]*shaper.Call{{Messages: messages}})
	return nil
}

// Next waits for the next call that ends.
func (r *Rig) Next() *shaper.Call {
	r.t.Helper()
	return Receive(r.t, r.answered)
}

// Call makes one call, and waits for its answer.
func (r *Rig) Call(messages ...*shaper.Message) shaper.Answer {
	r.t.Helper()
	if answer := r.Start(messages...); answer != nil {
		return *answer
	}
	return r.Next().Answer
}

// Job is Call with a message of no interest.
func (r *Rig) Job() shaper.Answer {
	r.t.Helper()
	return r.Call(r.Message("jobs.a", "{}"))
}

// Receive waits for a value, and fails the test if none comes.
func Receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(natstest.Timeout):
		t.Fatal("nothing came")
	}
	return value
}

// Equal fails the test if got is not want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// Expect fails the test unless the answer has the outcome, and the text in its Detail.
func Expect(t testing.TB, answer shaper.Answer, outcome shaper.Outcome, detail string) {
	t.Helper()
	if answer.Outcome != outcome || !strings.Contains(answer.Detail, detail) {
		t.Errorf("got outcome %d, %q; want %d, %q", answer.Outcome, answer.Detail, outcome, detail)
	}
}
