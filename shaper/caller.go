package shaper

import (
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/shaper/shaper/message"
)

// CallerSource is a Source of HTTP requests that wait for their answers, such as sources.HTTP. Every
// worker listens at its address. The worker that accepts a request asks the route's holder for a turn,
// and makes the call itself, so the route's Sink must open a [Forwarder]. The source's Open is never called.
type CallerSource interface {
	Source
	// Address is the host and port to listen at.
	Address() string
	// Acceptor returns the function that checks each request and reads its body. The function is called from many
	// goroutines, and returns either a Caller or a Refusal.
	Acceptor() func(http.ResponseWriter, *http.Request) (*Caller, *Refusal)
}

// Caller is a request that waits for its answer.
type Caller struct {
	// Message has the request's headers and whole body. Its Subject is the method, a space, and the
	// escaped path.
	Message
	Request *http.Request
	Writer  http.ResponseWriter
	// Release tells the source that the body no longer waits. It may be called more than once.
	Release func()
}

// Forwarder is a Sender that can pass a caller's request on, and the answer back.
type Forwarder interface {
	Sender
	Connector
	EntryReader
	// CheckForwarding reports the sink's settings that cannot apply to a caller's request.
	CheckForwarding() error
	// FreeConnections is about how many times Reserve would succeed now, whatever the message. It must not block.
	FreeConnections() int
	// Grow starts to open more connections, so that FreeConnections rises. It must not block.
	Grow()
	// Unreserve gives back what Reserve set aside for m.
	Unreserve(m *Message)
	// Forward makes the call for which Reserve has just succeeded, and writes the answer to the caller as it
	// arrives. It returns a Refusal if the call failed with nothing written, and panics with
	// [http.ErrAbortHandler] if the answer breaks off.
	//
	// It calls done exactly once, before the caller has the end of the answer. After Unsent without
	// MayHaveActed, nothing has been written and the caller can take another turn. costs is nil unless a
	// limit has an ActualCost.
	Forward(c *Caller, costs CostReader, done func(Answer)) *Refusal
}

// CostReader finds an Answer's Costs in its body, as that passes.
type CostReader interface {
	io.Writer
	// Costs is called once the whole body has been written.
	Costs() []message.Cost
}

// Refusal is the worker's own answer to a caller.
type Refusal struct {
	Status int
	Reason message.Reason
	// Detail says what happened. It must hold no secret.
	Detail string
	// RetryAfter is sent, in whole seconds and at least one, with a 429 or a 503.
	RetryAfter time.Duration
}

// write answers in the form that the SDKs of many APIs show to their users.
func (r *Refusal) write(w http.ResponseWriter) {
	header := w.Header()
	header.Set("Content-Type", "application/json")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Shaper-Reason", string(r.Reason))
	if r.Status == http.StatusTooManyRequests || r.Status == http.StatusServiceUnavailable {
		header.Set("Retry-After", strconv.FormatInt(int64(max((r.RetryAfter+time.Second-1)/time.Second, 1)), 10))
	}
	if r.Reason == message.ReasonCostTooHigh {
		header.Set("X-Should-Retry", "false")
	}
	var body struct {
		Error struct {
			Type    string         `json:"type"`
			Code    message.Reason `json:"code"`
			Message string         `json:"message"`
		} `json:"error"`
	}
	body.Error.Type, body.Error.Code, body.Error.Message = "shaper", r.Reason, r.Detail
	w.WriteHeader(r.Status)
	_ = json.NewEncoder(w).Encode(body) // The caller may have left.
}
