package sinks

import (
	"bufio"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"
)

// link is one connection: an *http.ClientConn, or a plainLink.
type link interface {
	http.RoundTripper
	io.Closer
	Reserve() error
	Release()
	Available() int
	Err() error
}

// dialLink leaves TLS, HTTP/2 and proxies to the transport.
func dialLink(ctx context.Context, transport *http.Transport, h host) (link, error) {
	proxy, err := transport.Proxy(&http.Request{URL: &url.URL{Scheme: h.scheme, Host: h.address}})
	if h.scheme != "http" || proxy != nil || err != nil || !canPeek {
		return newGatherConn().dial(ctx, transport, h)
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", h.address)
	if err != nil {
		return nil, err
	}
	l := &plainLink{conn: conn.(*net.TCPConn), w: bufio.NewWriter(conn), limit: io.LimitedReader{R: conn}}
	l.r = bufio.NewReader(&l.limit)
	return l, nil
}

// plainLink makes cleartext HTTP/1.1 calls on the caller's own goroutine. An http.ClientConn passes
// each through two more, which at tens of thousands of calls a second is a third of the work.
type plainLink struct {
	conn  *net.TCPConn
	w     *bufio.Writer
	r     *bufio.Reader
	limit io.LimitedReader

	busy   atomic.Bool
	closed atomic.Bool
	lastUp time.Time // when it last carried an answer; written only while busy
}

var errLinkBusy = errors.New("the connection is busy or closed")

func (l *plainLink) Available() int {
	if l.busy.Load() || l.closed.Load() {
		return 0
	}
	// Nobody reads an idle connection, so a server that has hung up is found by looking.
	if time.Since(l.lastUp) > 100*time.Microsecond && hasSpoken(l.conn) {
		l.closed.Store(true)
		return 0
	}
	return 1
}

func (l *plainLink) Reserve() error {
	if l.closed.Load() || !l.busy.CompareAndSwap(false, true) {
		return errLinkBusy
	}
	return nil
}

func (l *plainLink) Release() { l.busy.Store(false) }

func (l *plainLink) Err() error {
	if l.closed.Load() {
		return io.EOF
	}
	return nil
}

func (l *plainLink) Close() error {
	l.closed.Store(true)
	return l.conn.Close()
}

// RoundTrip uses up a reservation, which ends when the answer's body is closed.
func (l *plainLink) RoundTrip(req *http.Request) (*http.Response, error) {
	body := &plainBody{link: l, stop: context.AfterFunc(req.Context(), func() { _ = l.Close() })}
	unwritten := errors.Join(req.Write(l.w), l.w.Flush())
	// A server may have answered without reading it all.
	resp, err := l.readAnswer(req)
	if err != nil {
		return nil, errors.Join(unwritten, err, body.Close())
	}
	body.Reader, body.ended = resp.Body, resp.Body == http.NoBody
	body.reusable = unwritten == nil && !resp.Close && resp.StatusCode != http.StatusSwitchingProtocols
	if body.ended {
		return resp, body.Close()
	}
	resp.Body = body
	return resp, nil
}

// readAnswer skips the informational ones.
func (l *plainLink) readAnswer(req *http.Request) (*http.Response, error) {
	l.limit.N = maxAnswer
	for {
		resp, err := http.ReadResponse(l.r, req)
		if err != nil || resp.StatusCode >= http.StatusOK || resp.StatusCode == http.StatusSwitchingProtocols {
			l.limit.N = math.MaxInt64
			return resp, err
		}
	}
}

type plainBody struct {
	io.Reader
	link            *plainLink
	stop            func() bool
	ended, reusable bool
}

func (b *plainBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	b.ended = err == io.EOF
	return n, err
}

// Close keeps the connection only if the next answer will start where this one ended.
func (b *plainBody) Close() error {
	l := b.link
	if inTime := b.stop(); !inTime || !b.ended || !b.reusable || l.r.Buffered() > 0 {
		_ = l.Close()
	}
	l.lastUp = time.Now()
	l.Release()
	return nil
}
