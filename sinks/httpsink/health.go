package httpsink

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"
)

const (
	// A host's connections are all replaced once it has done nothing but fail for renewAfter.
	renewAfter = time.Second
	// One connection is replaced after maxConnFailures server errors or timeouts in a row.
	maxConnFailures = 5
)

// usage is what a call tells a pool about its connection.
type usage struct {
	result callResult
	// maxIdle is from the answer's Keep-Alive header, or zero.
	maxIdle time.Duration
}

type callResult uint8

const (
	notSent      callResult = iota // the sink gave the call up before it wrote anything
	notRead                        // the server did not read it
	served                         // any answer but those below
	refused                        // a failure that the call itself may have caused, such as a 401
	serverFailed                   // a 5xx, a timeout or a broken connection
	misdirected                    // a 421: this connection leads to the wrong server
)

// streak counts events of one kind in a row.
type streak struct {
	count       int
	first, last time.Time
}

func (s *streak) add(now time.Time) {
	if s.count == 0 {
		s.first = now
	}
	s.count++
	s.last = now
}

func (s streak) duration() time.Duration { return s.last.Sub(s.first) }

// health is what a host's recent calls say about its connections. A server that has been replaced
// can keep its connections open and fail every call, while its name leads to a healthy server.
type health struct {
	failing streak // failures with no other answer between them
	unread  streak // unread calls in quick succession, with no answer between them
	// retiredAt ends the use of every connection that was opened before it.
	retiredAt time.Time
}

func (c *conn) retiredLocked() bool {
	return c.failures >= maxConnFailures || c.opened.Before(c.pool.retiredAt)
}

func (p *pool) learnLocked(c *conn, u usage, now time.Time) {
	c.maxIdle = u.maxIdle
	switch u.result {
	case notSent:
		return
	case notRead:
		if now.Sub(p.unread.last) > time.Second+c.handshake {
			p.unread = streak{}
		}
		p.unread.add(now)
		return
	case served:
		c.failures, p.failing.count, p.unread.count = 0, 0, 0
		return
	case refused:
	case serverFailed:
		c.failures++
	case misdirected:
		c.failures = maxConnFailures
	}
	p.unread.count = 0
	p.failing.add(now)
	if p.failing.duration() >= renewAfter {
		p.retiredAt, p.failing.first = now, now
	}
}

// streamError has the fields of net/http's HTTP/2 stream error, which errors.As then fills in.
type streamError struct {
	StreamID uint32
	Code     uint32
	Cause    error
}

func (e streamError) Error() string { return fmt.Sprint("HTTP/2 stream error ", e.Code) }

// refusedStream is the code with which a server says that it did not process a request (RFC 9113, 8.7).
const refusedStream = 7

// unreadErrors starts the texts of the errors with which net/http says that the server did not read a
// request. It exports none of them.
var unreadErrors = []string{
	"http: server closed idle connection",
	"readLoopPeekFailLocked",
	"http2: Transport received Server's graceful shutdown GOAWAY",
	"http2: client conn not usable",
	"http2: client conn could not be established",
}

// neverRead reports whether a request that failed with err, before any answer, is known not to have
// been read.
func (c *conn) neverRead(err error) bool {
	for _, text := range unreadErrors {
		if strings.HasPrefix(err.Error(), text) {
			return true
		}
	}
	if stream, ok := errors.AsType[streamError](err); ok {
		return stream.Code == refusedStream
	}
	// A server that closes in good order acknowledges all that it has received. If bytes were left
	// unacknowledged, it closed the connection while the request was on its way.
	return fmt.Sprintf("%T", err) == "http.nothingWrittenError" ||
		!c.multiplexed && errors.Is(err, io.EOF) && c.socket.closedWithUnackedBytes()
}

// probablyUnread reports whether err is what a server causes by closing a kept connection with the
// request unread in its buffer: a reset, within about a round trip.
func (c *conn) probablyUnread(err error, reused bool, took time.Duration) bool {
	reset := errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
	return reset && reused && !c.multiplexed && took < 2*c.handshake+100*time.Millisecond
}
