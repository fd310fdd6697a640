package httpsink

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
)

// forwarder is what a sender needs only to pass on callers' requests. It is immutable.
type forwarder struct {
	// cannotForward is nil unless the sink has a setting that cannot apply to a caller.
	cannotForward error
	ownHeaders    headerBuilder
	fixedHost     host
}

func (s Sink) newForwarder(b *requestBuilder) forwarder {
	f := forwarder{ownHeaders: b.headers.own(), fixedHost: hostOf(b.url.URL())}
	switch {
	case s.Batch.Size > 1:
		f.cannotForward = errors.New("each caller makes one call, so the sink cannot have a Batch")
	case s.Method != "" && s.Method != http.MethodPost || !b.body.unchanged:
		f.cannotForward = errors.New("a caller's method and body are passed on, so the sink cannot give others")
	case b.url.MessageGivesHost():
		f.cannotForward = errors.New("a caller cannot choose the host, so the sink's URL can have only {lookup.…} there")
	}
	return f
}

// CheckForwarding implements shaper.Forwarder.
func (s *sender) CheckForwarding() error { return s.cannotForward }

// onlyHost returns the host of every call, unless tenants have their own hosts or OAuth2 tokens.
func (s *sender) onlyHost() (h host, ok bool) {
	return s.fixedHost, s.url.FixedHost() && (s.tokens == nil || !s.tokens.perTenant)
}

// FreeConnections implements shaper.Forwarder.
func (s *sender) FreeConnections() int {
	h, ok := s.onlyHost()
	if !ok {
		return 0
	}
	ps := s.pools
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	p := ps.hosts[h]
	if p == nil {
		return 0
	}
	switch c := p.nextLocked(); {
	case c == nil:
		return 0
	case c.multiplexed:
		return c.Available()
	}
	return len(p.fresh) + len(p.free)
}

// Grow implements shaper.Forwarder.
func (s *sender) Grow() {
	if h, ok := s.onlyHost(); ok {
		s.pools.limit.mu.Lock()
		defer s.pools.limit.mu.Unlock()
		s.pools.poolLocked(h).growLocked()
	}
}

// Unreserve implements shaper.Forwarder.
func (s *sender) Unreserve(m *shaper.Message) {
	if _, h, err := s.target(m); err == nil {
		s.giveBack(s.pools.claim(h))
	}
}

// giveBack ends the reservation of a connection that has carried no call. c may be nil.
func (s *sender) giveBack(c *conn) {
	if c != nil {
		c.Release()
		s.pools.release(c, usage{result: notSent, maxIdle: c.maxIdle})
	}
}

// copyBuffers lends ReverseProxy the memory that it copies answers through.
type copyBuffers struct{ pool sync.Pool }

const copyBufferSize = 32 << 10

func (b *copyBuffers) Get() []byte {
	if buf, ok := b.pool.Get().(*[copyBufferSize]byte); ok {
		return buf[:]
	}
	return make([]byte, copyBufferSize)
}

func (b *copyBuffers) Put(buf []byte) { b.pool.Put((*[copyBufferSize]byte)(buf)) }

var (
	buffers copyBuffers
	// silentLog takes ReverseProxy's own reports, which may quote a URL. An Answer says the same.
	silentLog = log.New(io.Discard, "", 0)
)

// forwarding is one caller's call. It is the transport of a ReverseProxy, and the body of the answer.
type forwarding struct {
	*sender

	caller *shaper.Caller
	costs  shaper.CostReader
	done   func(shaper.Answer)
	tenant *tenant
	token  token
	conn   *conn

	// silence is the timer that cancels the call if the API sends nothing for the sink's timeout.
	silence  *time.Timer
	timedOut atomic.Bool
	control  *http.ResponseController

	buildErr, err error
	sent, reused  bool
	reply         reply
	answeredAt    time.Time
	body          io.ReadCloser
	// unread is how much of the body is still to come, or -1 if that is unknown.
	unread int64
	// flushes says that Read must flush the answer, since ReverseProxy would hold back what it has written.
	// started says that some of the answer has been written.
	flushes, started bool
	finished         bool
	refusal          *shaper.Refusal
}

// Forward implements shaper.Forwarder.
func (s *sender) Forward(c *shaper.Caller, costs shaper.CostReader, done func(shaper.Answer)) (refusal *shaper.Refusal) {
	f := &forwarding{sender: s, caller: c, costs: costs, done: done, control: http.NewResponseController(c.Writer)}
	defer func() {
		f.finish()
		refusal = f.refusal
	}()
	var h host
	f.tenant, h, f.buildErr = s.target(&c.Message)
	if f.buildErr != nil {
		return nil
	}
	f.conn, f.token = s.pools.claim(h), s.tokens.of(f.tenant).current()
	if f.conn == nil || f.conn.Err() != nil || s.tokens != nil && f.token.value == nil {
		return nil
	}
	ctx, cancel := context.WithCancel(c.Request.Context())
	defer cancel()
	f.silence = time.AfterFunc(s.timeout, func() {
		f.timedOut.Store(true)
		cancel()
	})
	defer f.silence.Stop()
	proxy := httputil.ReverseProxy{
		Rewrite: f.rewrite, Transport: f, BufferPool: &buffers, ErrorLog: silentLog,
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) { f.err = cmp.Or(f.err, err) },
	}
	proxy.ServeHTTP(c.Writer, c.Request.WithContext(ctx))
	return nil
}

// rewrite puts the caller's request under the sink's URL, headers and signature.
func (f *forwarding) rewrite(r *httputil.ProxyRequest) {
	m, out := &f.caller.Message, r.Out
	base, err := f.urlFor(f.tenant, m, new(lastURL))
	if err != nil {
		f.buildErr = err
		return
	}
	out.URL, out.Host, out.RequestURI = joinURL(base, r.In.URL), "", ""
	out.Body, out.ContentLength, out.TransferEncoding, out.Trailer = nil, int64(len(m.Body)), nil, nil
	// The transport sends a plain reader's bytes in one write with the headers.
	if body := bytes.NewReader(m.Body); len(m.Body) > copyBufferSize {
		out.Body = io.NopCloser(upload{body, f})
	} else if len(m.Body) > 0 {
		out.Body = io.NopCloser(body)
	}

	theirs := out.Header
	delete(theirs, "Expect") // The whole body is here.
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := r.In.Header[name]; values != nil {
			theirs[name] = values // ReverseProxy has removed it.
		}
	}
	if f.costs != nil || len(f.judge.rules) > 0 {
		theirs["Accept-Encoding"] = []string{"identity"} // The answer has to be read on its way.
	}
	if len(f.ownHeaders) == 0 {
		return
	}
	f.buildErr = f.ownHeaders.build(out, []*shaper.Message{m}, f.tenant.basic, f.token.value)
	if f.tenant.sign != nil {
		f.tenant.sign(out.Header, cmp.Or(theirs.Get("Idempotency-Key"), m.ID()), m.Body)
	}
	for name := range out.Header {
		theirs.Del(name)
	}
	maps.Copy(theirs, out.Header)
	out.Header = theirs
}

// upload is a long body on its way to the API. While the API takes it, the API is not silent.
type upload struct {
	body io.Reader
	call *forwarding
}

func (u upload) Read(p []byte) (int, error) {
	u.call.silence.Reset(u.call.timeout)
	return u.body.Read(p)
}

// own returns the headers that the user has given the sink, without its defaults and those of a message.
func (hb headerBuilder) own() headerBuilder {
	return slices.DeleteFunc(slices.Clone(hb), func(h header) bool {
		return h.source == fromMessage || h.source == fromID || h.source == fromConstant && h.template == nil
	})
}

// joinURL puts a caller's path below the sink's, and its query after the sink's. A caller cannot
// replace a parameter that the sink gives.
func joinURL(base, caller *url.URL) *url.URL {
	u := *base
	u.User = nil
	if caller.Path != "" && caller.Path != "/" {
		u.RawPath = strings.TrimSuffix(base.EscapedPath(), "/") + caller.EscapedPath()
		u.Path, _ = url.PathUnescape(u.RawPath) // Both parts are validly escaped.
	}
	if base.RawQuery == "" {
		u.RawQuery = caller.RawQuery
		return &u
	}
	given := base.Query()
	for pair := range strings.SplitSeq(caller.RawQuery, "&") {
		name, _, _ := strings.Cut(pair, "=")
		if name, err := url.QueryUnescape(name); pair != "" && (err != nil || !given.Has(name)) {
			u.RawQuery += "&" + pair
		}
	}
	return &u
}

// RoundTrip makes the call on its reserved connection. Unlike an http.Transport, it never repeats it.
func (f *forwarding) RoundTrip(req *http.Request) (*http.Response, error) {
	if err := cmp.Or(f.buildErr, req.Context().Err()); err != nil {
		return nil, err
	}
	f.sent, f.reused = true, f.conn.answered.Load()
	resp, err := f.conn.roundTrip(req)
	if err != nil {
		return nil, err
	}
	f.silence.Stop()
	f.conn.answered.Store(true)
	if resp.StatusCode == http.StatusUnauthorized {
		f.tokens.of(f.tenant).discard(f.token, f.tenant)
	}
	if resp.StatusCode == http.StatusSwitchingProtocols {
		return nil, errors.Join(errors.ErrUnsupported, resp.Body.Close())
	}
	f.reply, f.answeredAt = reply{status: resp.StatusCode, header: resp.Header}, time.Now()
	f.body, f.unread, resp.Body = resp.Body, resp.ContentLength, f
	contentType, typed := resp.Header["Content-Type"]
	if !typed {
		f.caller.Writer.Header()["Content-Type"] = nil // keeps the server from guessing one
	}
	f.flushes = resp.ContentLength > 0 && !strings.Contains(strings.ToLower(first(contentType)), "text/event-stream")
	if resp.ContentLength == 0 || req.Method == http.MethodHead {
		f.unread = 0
	}
	return resp, nil
}

// Read takes the next piece of the answer. The timeout bounds each wait for the API, and each wait for
// the caller to take a piece.
func (f *forwarding) Read(p []byte) (n int, err error) {
	if f.finished {
		return 0, io.EOF
	}
	if f.flushes && f.started {
		_ = f.control.Flush() // The next write meets the same error.
	}
	f.silence.Reset(f.timeout)
	n, err = f.body.Read(p)
	f.unread -= int64(n)
	if f.unread == 0 && err == nil {
		// HTTP/2 reports the end on its own, and the caller would have its whole answer before then.
		_, err = f.body.Read(make([]byte, 1))
	}
	f.silence.Stop()
	f.started = true
	_ = f.control.SetWriteDeadline(time.Now().Add(f.timeout)) // A writer with no deadlines has no socket.

	if r := &f.reply; r.status/100 != 2 || len(f.judge.rules) > 0 {
		kept := min(n, maxJudged-len(r.body))
		r.body, r.truncated = append(r.body, p[:kept]...), r.truncated || kept < n
	}
	if f.costs != nil {
		_, _ = f.costs.Write(p[:n]) // The charge stands if the cost cannot be read.
	}
	if errors.Is(err, io.EOF) {
		if f.costs != nil {
			f.reply.costs = f.costs.Costs()
		}
		f.finish()
	} else if err != nil {
		f.err = err
	}
	return n, err
}

// maxJudged is how much of an answer's body is kept for rules and hints.
const maxJudged = 64 << 10

// Close leaves the answer's own body to finish.
func (f *forwarding) Close() error { return nil }

// finish gives the connection back and reports the call. Only the first use counts.
func (f *forwarding) finish() {
	if f.finished {
		return
	}
	f.finished = true
	if f.body != nil {
		_ = f.body.Close() // What was read has been passed on.
	}
	answer := f.conclude()
	if answer.Outcome != shaper.Unsent && f.reply.status == 0 {
		f.refusal = &shaper.Refusal{Status: http.StatusBadGateway, Reason: message.ReasonNoAnswer, Detail: answer.Detail}
		if f.timedOut.Load() {
			f.refusal.Status = http.StatusGatewayTimeout
		} else if f.buildErr != nil {
			f.refusal.Status, f.refusal.Reason = http.StatusBadRequest, message.ReasonBadMessage
		}
	}
	f.done(answer)
}

func (f *forwarding) conclude() shaper.Answer {
	r, left := f.reply, f.caller.Request.Context().Err() != nil
	switch {
	case f.buildErr != nil:
		f.giveBack(f.conn)
		return unusable(f.buildErr)
	case !f.sent && f.conn != nil && f.conn.Err() != nil:
		f.conn.Release()
		return f.sender.unread(f.conn)
	case !f.sent:
		f.giveBack(f.conn)
		return unsent
	case r.status >= 300 || r.status != 0 && (f.err == nil || left):
	case left:
		f.pools.release(f.conn, usage{result: notSent})
		return shaper.Answer{Outcome: shaper.Unsent, MayHaveActed: true}
	case f.timedOut.Load():
		r = reply{fault: Timeout, body: []byte("the API was silent for " + f.timeout.String())}
	case r.status == 0 && tlsAlert(f.err) != nil && !f.reused:
		f.pools.release(f.conn, usage{result: serverFailed})
		return f.noConnection(describe(f.err))
	case r.status == 0 && f.conn.neverRead(f.err):
		return f.sender.unread(f.conn)
	default:
		r = reply{fault: Connection, body: []byte("the connection broke: " + describe(f.err))}
	}
	if codings := r.header["Content-Encoding"]; len(codings) > 0 && len(r.body) > 0 {
		_ = r.decompress(strings.Split(strings.ToLower(strings.Join(codings, ",")), ","), maxJudged) // The status is enough to go on.
	}
	answer := f.judgeAndRelease(f.conn, f.tenant, f.token, &r, []*shaper.Message{&f.caller.Message})
	// The API announced its quota with the headers, and a stream may have run long since then.
	answer.Quota.Reset -= time.Since(f.answeredAt).Truncate(100 * time.Millisecond)
	if answer.Quota.Reset <= 0 {
		answer.Quota = shaper.Quota{}
	}
	return answer
}
