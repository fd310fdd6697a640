package testkit

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"
)

// Receiver is an HTTP server that records each call. It answers 200 until Answer says otherwise.
type Receiver struct {
	URL string

	mu        sync.Mutex
	calls     []Call
	forgetful bool
	respond   func(http.ResponseWriter, Call)
}

// Call is one request to a Receiver.
type Call struct {
	// At is when the request arrived. On Linux that is the kernel's time, so a receiver that is short
	// of CPU does not make calls seem closer together than they were.
	At     time.Time
	Method string
	Path   string // with the query
	Header http.Header
	Body   string
	// Done is closed when the call has been answered, the caller has hung up, or the test has ended.
	// An answer that is meant to hang waits for Done.
	Done <-chan struct{}
}

// IdempotencyKey returns the header that tells a repeat from a new message.
func (c Call) IdempotencyKey() string { return c.Header.Get("Idempotency-Key") }

type connKey struct{}

// StartReceiver starts a receiver that lives as long as its test.
func StartReceiver(t testing.TB) *Receiver {
	t.Helper()
	listener, err := listenWithArrivalTimes()
	if err != nil {
		t.Fatal(err)
	}
	r := &Receiver{respond: func(http.ResponseWriter, Call) {}}
	ctx, endCalls := context.WithCancel(context.Background())
	server := &httptest.Server{Listener: listener, Config: &http.Server{
		Handler:     http.HandlerFunc(r.serve),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
	}}
	server.Start()
	t.Cleanup(func() {
		endCalls()
		server.Close()
	})
	r.URL = server.URL
	return r
}

func (r *Receiver) serve(w http.ResponseWriter, req *http.Request) {
	at := arrivalTime(req.Context().Value(connKey{}).(net.Conn))
	body, err := io.ReadAll(req.Body)
	if err != nil {
		return // The caller was killed in the middle of the call.
	}
	c := Call{At: at, Method: req.Method, Path: req.URL.RequestURI(), Header: req.Header, Body: string(body), Done: req.Context().Done()}
	r.mu.Lock()
	if !r.forgetful {
		r.calls = append(r.calls, c)
	}
	respond := r.respond
	r.mu.Unlock()
	respond(w, c)
}

// Answer sets how later calls are answered. respond runs for many calls at once, and may block.
func (r *Receiver) Answer(respond func(http.ResponseWriter, Call)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.respond = respond
}

// StopRecording saves the memory of later calls, for a long run that keeps what it needs in Answer.
func (r *Receiver) StopRecording() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.forgetful = true
}

// Calls returns the calls so far, in the order of their arrival.
func (r *Receiver) Calls() []Call {
	r.mu.Lock()
	defer r.mu.Unlock()
	slices.SortStableFunc(r.calls, func(a, b Call) int { return a.At.Compare(b.At) })
	return slices.Clone(r.calls)
}
