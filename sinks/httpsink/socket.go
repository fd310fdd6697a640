package httpsink

import (
	"net"
	"runtime"
	"sync"
	"time"
)

// maxPending is how many bytes may wait to be written before a writer waits for the network, as it
// would without coalescing.
const maxPending = 32 << 10

// socket is a connection below an http.ClientConn. It takes one writer at a time, and adds two
// things to net.Conn.
//
// It can join writes that follow each other closely. net/http makes two for each HTTP/2 call, and
// those system calls are a quarter of the sink's work.
//
// It also records, as it closes, whether the peer had received all that was written.
type socket struct {
	net.Conn

	mu         sync.Mutex
	drained    sync.Cond // signalled when pending has been emptied, or writeErr set
	pending    []byte    // accepted by Write, and not yet given to Conn
	writing    []byte    // being written by flush
	coalescing bool
	flushing   bool
	writeErr   error

	closing bool
	unacked bool // the peer had not acknowledged every byte when closing began
}

func newSocket() *socket {
	s := &socket{}
	s.drained.L = &s.mu
	return s
}

func (s *socket) startCoalescing() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.coalescing = true
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	if !s.coalescing && !s.flushing {
		s.mu.Unlock()
		return s.Conn.Write(p)
	}
	defer s.mu.Unlock()
	for len(s.pending) >= maxPending && s.writeErr == nil {
		s.drained.Wait()
	}
	if s.writeErr != nil {
		return 0, s.writeErr
	}
	s.pending = append(s.pending, p...)
	if !s.flushing {
		s.flushing = true
		go s.flush()
	}
	return len(p), nil
}

func (s *socket) flush() {
	runtime.Gosched() // Other calls that are ready to write add their bytes first.
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.pending) > 0 && s.writeErr == nil {
		s.pending, s.writing = s.writing[:0], s.pending
		s.drained.Signal()
		s.mu.Unlock()
		_, err := s.Conn.Write(s.writing)
		s.mu.Lock()
		s.writeErr = err
	}
	s.flushing = false
	s.drained.Signal()
}

// SetWriteDeadline is the first sign that a TLS connection is closing: crypto/tls sets a deadline,
// writes its last alert, and calls Close straight away.
func (s *socket) SetWriteDeadline(t time.Time) error {
	s.beginClosing()
	return s.Conn.SetWriteDeadline(t)
}

func (s *socket) Close() error {
	s.beginClosing()
	return s.Conn.Close()
}

// beginClosing stops coalescing, which would lose a last write.
func (s *socket) beginClosing() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closing {
		s.closing, s.coalescing, s.unacked = true, false, hasUnackedBytes(s.Conn)
	}
}

func (s *socket) closedWithUnackedBytes() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unacked
}
