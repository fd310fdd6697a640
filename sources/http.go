package sources

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
)

// HTTP takes requests from callers that wait for the answer, as a reverse proxy does. The route's sink
// must be sinks.HTTP. Nothing is stored or retried. See docs/callers.md.
type HTTP struct {
	// Listen is the host and port at which every worker listens.
	Listen string
	// Token is what callers must send as Shaper-Token. It is required unless Listen is on loopback.
	Token string
	// MaxBytes bounds the bodies that wait in one worker. The default is 256 MiB.
	MaxBytes int64
}

const (
	tokenHeader = "Shaper-Token"
	// bodySilence is how long a caller may pause while it sends its body.
	bodySilence = 30 * time.Second
)

// Prepare implements shaper.Source.
func (h HTTP) Prepare(context.Context, shaper.Env) error {
	_, _, err := net.SplitHostPort(h.Listen)
	switch {
	case err != nil:
		err = fmt.Errorf("its source needs a host and a port to listen at: %w", err)
	case h.Token == "" && !isLoopback(h.Listen):
		err = errors.New("its source listens beyond loopback, so it needs a token")
	case h.MaxBytes < 0:
		err = errors.New("its source's MaxBytes cannot be negative")
	default:
		return nil
	}
	return &shaper.SetupError{Err: err}
}

// Open implements shaper.Source. It always fails, since callers are not read as messages are.
func (HTTP) Open(context.Context, shaper.Env, []byte) (shaper.Reader, error) {
	return nil, errors.New("an HTTP source has no messages to read")
}

// MemoryLimit implements shaper.Source. A caller is not held for the route's next run, so it is 0.
func (HTTP) MemoryLimit() int64 { return 0 }

// Address implements shaper.CallerSource.
func (h HTTP) Address() string { return h.Listen }

// Acceptor implements shaper.CallerSource.
func (h HTTP) Acceptor() func(http.ResponseWriter, *http.Request) (*shaper.Caller, *shaper.Refusal) {
	a := &acceptor{needsToken: h.Token != "", token: sha256.Sum256([]byte(h.Token)), maxBytes: cmp.Or(h.MaxBytes, DefaultMaxBytes)}
	return a.accept
}

type acceptor struct {
	needsToken bool
	token      [sha256.Size]byte // a digest, so that comparing shows nothing of its length
	maxBytes   int64
	waiting    atomic.Int64 // bytes
}

func (a *acceptor) accept(w http.ResponseWriter, r *http.Request) (*shaper.Caller, *shaper.Refusal) {
	if refusal := cmp.Or(a.authorize(r), checkRequest(r)); refusal != nil {
		return nil, refusal
	}
	delete(r.Header, tokenHeader)
	delete(r.Header, "Upgrade") // Some clients offer HTTP/2 this way, and do as well without it.
	body := &bodyReader{acceptor: a, from: r.Body, control: http.NewResponseController(w)}
	data, refusal := body.readAll(r.ContentLength)
	if refusal != nil {
		body.release()
		w.Header().Set("Connection", "close") // The server would otherwise wait for the rest of the body.
		return nil, refusal
	}
	return &shaper.Caller{
		Message: shaper.Message{Subject: r.Method + " " + cmp.Or(r.URL.EscapedPath(), "/"), Header: r.Header, Body: data},
		Request: r, Writer: w, Release: body.release,
	}, nil
}

// authorize keeps out strangers. With no token, those are the web pages that a browser on this machine
// has open, which could otherwise spend the sink's credentials.
func (a *acceptor) authorize(r *http.Request) *shaper.Refusal {
	if a.needsToken {
		given := sha256.Sum256([]byte(r.Header.Get(tokenHeader)))
		if subtle.ConstantTimeCompare(given[:], a.token[:]) == 1 {
			return nil
		}
		return &shaper.Refusal{Status: http.StatusUnauthorized, Reason: message.ReasonForbidden, Detail: "send the source's token as " + tokenHeader}
	}
	crossSite := r.Header.Get("Sec-Fetch-Site") == "cross-site"
	if origin := r.Header.Get("Origin"); origin != "" {
		u, err := url.Parse(origin)
		crossSite = crossSite || err != nil || !isLoopback(u.Host)
	}
	if crossSite || r.Host != "" && !isLoopback(r.Host) {
		detail := "with no token, the source takes only requests to localhost that no other site has caused"
		return &shaper.Refusal{Status: http.StatusForbidden, Reason: message.ReasonForbidden, Detail: detail}
	}
	return nil
}

// isLoopback takes a host, with or without a port.
func isLoopback(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	address, err := netip.ParseAddr(name)
	return err == nil && address.IsLoopback() || strings.EqualFold(strings.TrimSuffix(name, "."), "localhost")
}

// checkRequest refuses what cannot be passed on safely.
func checkRequest(r *http.Request) *shaper.Refusal {
	refuse := func(status int, detail string) *shaper.Refusal {
		return &shaper.Refusal{Status: status, Reason: message.ReasonBadMessage, Detail: detail}
	}
	switch {
	case strings.EqualFold(r.Method, http.MethodConnect) || strings.EqualFold(r.Method, http.MethodTrace):
		// The answer to a TRACE repeats the request, with the sink's credentials.
		return refuse(http.StatusNotImplemented, "CONNECT and TRACE are not passed on: use this address as the base URL, not as a proxy setting")
	case strings.EqualFold(r.Header.Get("Upgrade"), "websocket"):
		return refuse(http.StatusNotImplemented, "WebSockets are not passed on, since no limit could count their messages")
	case r.URL.Opaque != "" || r.URL.Path != "" && r.URL.Path[0] != '/' || climbs(r.URL.Path):
		return refuse(http.StatusBadRequest, "the path must start with /, and cannot have a .. segment")
	}
	return nil
}

// climbs reports whether some server would read a decoded path as having a ".." segment. Servers
// variously decode twice, take \ for /, and drop a segment's ;parameters or its last spaces.
func climbs(path string) bool {
	if strings.Contains(path, "%") {
		path = strings.NewReplacer("%2e", ".", "%2f", "/", "%5c", "/", "%3b", ";").Replace(strings.ToLower(path))
	}
	if !strings.Contains(path, "..") {
		return false
	}
	for segment := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' || r == '\\' }) {
		segment, _, _ = strings.Cut(segment, ";")
		if strings.TrimRightFunc(segment, func(r rune) bool { return r <= ' ' }) == ".." {
			return true
		}
	}
	return false
}

var errNoRoom = errors.New("no room")

// bodyReader reads one body. Bytes count as they arrive, so a caller that announces a large body and
// sends none of it keeps nobody out.
type bodyReader struct {
	*acceptor

	from    io.Reader
	control *http.ResponseController
	held    int64
}

func (b *bodyReader) Read(p []byte) (int, error) {
	_ = b.control.SetReadDeadline(time.Now().Add(bodySilence)) // A writer with no deadlines has no socket.
	n, err := b.from.Read(p)
	b.held += int64(n)
	if b.waiting.Add(int64(n)) > b.maxBytes && n > 0 {
		return n, errNoRoom
	}
	return n, err
}

func (b *bodyReader) release() {
	b.waiting.Add(-b.held)
	b.held = 0
}

// readAll takes the length that the caller has announced, or -1.
func (b *bodyReader) readAll(length int64) ([]byte, *shaper.Refusal) {
	const firstBuffer = 32 << 10
	if length == 0 {
		return nil, nil
	}
	var body bytes.Buffer
	err := errNoRoom
	if length <= b.maxBytes-b.waiting.Load() {
		body.Grow(int(min(max(length, 0), firstBuffer)) + bytes.MinRead)
		_, err = body.ReadFrom(b)
	}
	switch {
	case err == nil:
		_ = b.control.SetReadDeadline(time.Time{})
		return body.Bytes(), nil
	case max(length, b.held) > b.maxBytes:
		detail := fmt.Sprintf("the body is larger than the source's max_bytes, %d", b.maxBytes)
		return nil, &shaper.Refusal{Status: http.StatusRequestEntityTooLarge, Reason: message.ReasonTooLarge, Detail: detail}
	case errors.Is(err, errNoRoom):
		return nil, &shaper.Refusal{Status: http.StatusServiceUnavailable, Reason: message.ReasonOverflow, Detail: "the bodies that wait have reached the source's max_bytes"}
	}
	return nil, &shaper.Refusal{Status: http.StatusBadRequest, Reason: message.ReasonBadMessage, Detail: "the body broke off, or stalled for " + bodySilence.String()}
}
