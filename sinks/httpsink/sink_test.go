package httpsink

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

func serve(t testing.TB, handler http.HandlerFunc) string {
	t.Helper()
	s := httptest.NewServer(handler)
	t.Cleanup(s.Close)
	return s.URL
}

// echo answers with the request: its line, the named headers and its body.
func echo(names ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		fmt.Fprint(w, req.Method, " ", req.RequestURI)
		for _, name := range names {
			fmt.Fprint(w, "|", strings.Join(req.Header.Values(name), ","))
		}
		fmt.Fprintf(w, "|%s", body)
	}
}

func TestHTTPRequests(t *testing.T) {
	t.Parallel()
	api := serve(t, echo("Content-Type", "Traceparent", "Tenant", "Idempotency-Key", "X-Id"))
	for want, sink := range map[string]Sink{
		`POST /|text/plain|tp||ID||{"to":"a&b/c"}`:                      {},
		`PUT /a&b%2Fc|application/json||t1||ID|{"to":"a&b/c"}`:          {URL: "/{json.to}", Method: "put", ForwardHeaders: []string{"tenant"}, IdempotencyHeader: "x-id"},
		`POST /|a/b|tp|is a|||{"to":"a&b/c"}`:                           {Headers: map[string]string{"content-type": "a/b", "Tenant": "is {subject.2}"}, NoIdempotencyHeader: true},
		`POST /|application/x-www-form-urlencoded|tp||ID||To=a%26b%2Fc`: {Form: map[string]string{"To": "{json.to}"}},
		`POST /|application/json|tp||ID||{"to":["a&b/c"]}`:              {JSON: map[string]any{"to": []any{"{json.to}"}}},
	} {
		sink.URL = api + sink.URL
		r := sinktest.Open(t, sink, nil)
		m := r.Message("jobs.a", `{"to":"a&b/c"}`, "content-type", "text/plain", "traceparent", "tp", "Tenant", "t1")
		sinktest.Equal(t, "request", string(r.Call(m).Body), strings.Replace(want, "ID", m.ID(), 1))
	}
}

func TestHTTPBasicAuth(t *testing.T) {
	t.Parallel()
	api := serve(t, func(w http.ResponseWriter, req *http.Request) {
		if user, password, _ := req.BasicAuth(); user != "me" || password != "p w" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	sinktest.Expect(t, sinktest.Open(t, Sink{URL: api, BasicAuth: &BasicAuth{"me", "p w"}}, nil).Job(), shaper.Delivered, "")
	sinktest.Expect(t, sinktest.Open(t, Sink{URL: strings.Replace(api, "//", "//me:p%20w@", 1)}, nil).Job(), shaper.Delivered, "")
}

func TestHTTPBatches(t *testing.T) {
	t.Parallel()
	r := sinktest.Open(t, Sink{URL: serve(t, echo("Idempotency-Key")) + "/{subject.2}", ForwardHeaders: []string{"Tenant", "traceparent"}, Batch: Batch{Size: 9, Wrap: "in"}}, nil)
	sinktest.Equal(t, "traits", r.Traits(), shaper.Traits{MaxConcurrency: min(4096, processLimit().shared()), BatchSize: 9, BatchWait: time.Second})
	a, b, c := r.Message("jobs.a", "1", "traceparent", "1"), r.Message("jobs.a", `{"b":2}`, "traceparent", "2"), r.Message("jobs.a", "3")
	batcher := r.Sender.(shaper.Batcher)
	sinktest.Equal(t, "other trace", batcher.SameCall(a, b), true)
	sinktest.Equal(t, "other URL", batcher.SameCall(a, r.Message("jobs.b", "1")), false)
	sinktest.Equal(t, "other forwarded header", batcher.SameCall(a, r.Message("jobs.a", "1", "Tenant", "x")), false)
	sinktest.Equal(t, "a body that would add two elements is refused", r.Check(r.Message("jobs.a", "1,2")) != nil, true)

	parts := func(messages ...*shaper.Message) []string {
		return strings.Split(string(r.Call(messages...).Body), "|")
	}
	sinktest.Equal(t, "body", parts(a, b)[2], `{"in":[1,{"b":2}]}`)
	sinktest.Equal(t, "body of one", parts(c)[2], `{"in":[3]}`)
	sinktest.Equal(t, "the same key again", parts(a, b)[1], parts(a, b)[1])
	sinktest.Equal(t, "the same key for others", parts(a, b)[1] == parts(a, c)[1], false)
}

func TestHTTPRefusesBadSettingsAndMessages(t *testing.T) {
	t.Parallel()
	for want, sink := range map[string]Sink{
		"url: unknown":      {URL: "/{oops}"},
		"method":            {Method: "GET /"},
		"headers: \"A B\"":  {Headers: map[string]string{"A B": "c"}},
		"form":              {Form: map[string]string{}, Batch: Batch{Size: 2}},
		"tls_ca":            {TLS: TLS{CA: []byte("x")}},
		"tls_cert":          {TLS: TLS{Key: []byte("x")}},
		"token_url":         {OAuth2: &OAuth2{}},
		"rule 1: it needs":  {Rules: []Rule{{}}},
		"go together":       {Rules: []Rule{{JSON: "ok"}}},
		"can never match":   {Rules: []Rule{{Error: Timeout, Status: []int{500}}}},
		"must be a string,": {Rules: []Rule{{JSON: "ok", Equals: []any{}}}},
	} {
		sink.URL = "http://127.0.0.1" + sink.URL
		if err := sink.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	r := sinktest.Open(t, Sink{URL: "http://127.0.0.1"}, nil)
	sinktest.Equal(t, "a broken forwarded header is refused", r.Check(r.Message("a", "", "tracestate", "a\x00")) != nil, true)
}

func TestHTTPFollowsNoRedirectAndBoundsAnswers(t *testing.T) {
	t.Parallel()
	r := sinktest.Open(t, Sink{URL: serve(t, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/moved" {
			http.Redirect(w, req, "/endless", http.StatusTemporaryRedirect)
			return
		}
		for err := error(nil); err == nil; {
			_, err = w.Write(make([]byte, 1<<16))
		}
	}) + "/{subject}"}, nil)
	sinktest.Expect(t, r.Call(r.Message("moved", "")), shaper.Rejected, "307")
	answer := r.Call(r.Message("endless", ""))
	sinktest.Expect(t, answer, shaper.Delivered, "first 1 MiB")
	sinktest.Equal(t, "body", len(answer.Body), minMaxBody)
	sinktest.Equal(t, "truncated", answer.Truncated, true)
}

func TestHTTPTimeoutAndCancel(t *testing.T) {
	t.Parallel()
	arrived := make(chan struct{}, 9)
	api := serve(t, func(_ http.ResponseWriter, req *http.Request) {
		if _, _ = io.Copy(io.Discard, req.Body); req.URL.Path != "/quick" {
			arrived <- struct{}{}
			<-req.Context().Done()
		}
	})
	r := sinktest.Open(t, Sink{URL: api}, nil)
	r.Start(r.Message("a", ""))
	sinktest.Receive(t, arrived)
	r.Cancel()
	sinktest.Expect(t, r.Next().Answer, shaper.Unsent, "")

	r = sinktest.Open(t, Sink{URL: api + "/{subject}", Timeout: 100 * time.Millisecond}, nil)
	sinktest.Expect(t, r.Job(), shaper.Failed, "no answer within 100ms")
	natstest.Until(t, "a call after the timeout", func() bool { return r.Call(r.Message("quick", "")).Outcome == shaper.Delivered })

	rules := []Rule{{Error: Connection, Outcome: shaper.Dropped}, {Error: Timeout, Outcome: shaper.Rejected}}
	sinktest.Expect(t, sinktest.Open(t, Sink{URL: api, Timeout: time.Millisecond, Rules: rules}, nil).Job(), shaper.Rejected, "no answer")
}

func TestHTTPBlanksSecrets(t *testing.T) {
	t.Parallel()
	const secret = "s3cr/et +value"
	api := serve(t, func(w http.ResponseWriter, req *http.Request) {
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprint(w, secret, "\n", url.QueryEscape(secret), "\x1b", `s3cr\/et +value `, req.Header.Get("Authorization"), " eu pw model-name")
	})
	answer := sinktest.Open(t, Sink{URL: api, BasicAuth: &BasicAuth{"user", "pw"}, Secrets: []string{secret, "eu", ""}, Private: []string{"model-name"}}, nil).Job()
	sinktest.Equal(t, "detail", answer.Detail, "HTTP 400 Bad Request: *** *** *** Basic *** *** *** ***")
	sinktest.Equal(t, "body", string(answer.Body), "***\n***\x1b*** Basic *** eu pw model-name")
}

func TestOAuth2(t *testing.T) {
	t.Parallel()
	var issued, revoked atomic.Int64
	var down atomic.Bool
	tokenURL := serve(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if _, secret, _ := req.BasicAuth(); down.Load() || secret != "hush-hush" || req.FormValue("scope") != "a b" {
			w.WriteHeader(http.StatusUnauthorized)
			fmt.Fprint(w, `{"error":"invalid_client","error_description":"not hush-hush"}`)
			return
		}
		fmt.Fprintf(w, `{"access_token":"long-token-%d","expires_in":3600}`, issued.Add(1))
	})
	api := serve(t, func(w http.ResponseWriter, req *http.Request) {
		var serial int64
		if _, _ = fmt.Sscanf(req.Header.Get("Authorization"), "Bearer long-token-%d", &serial); serial <= revoked.Load() {
			http.Error(w, req.Header.Get("Authorization"), http.StatusUnauthorized)
		}
		fmt.Fprint(w, serial)
	})
	r := sinktest.Open(t, Sink{URL: api, OAuth2: &OAuth2{TokenURL: tokenURL, ClientID: "id", ClientSecret: "hush-hush", Scopes: []string{"a", "b"}}}, nil)
	sinktest.Equal(t, "tokens of two calls", string(r.Job().Body)+string(r.Job().Body), "11")

	revoked.Store(1)
	down.Store(true)
	sinktest.Expect(t, r.Job(), shaper.Failed, "Bearer ***")
	sinktest.Expect(t, r.Job(), shaper.Outage, "HTTP 401 Unauthorized: invalid_client not ***")
	down.Store(false)
	sinktest.Equal(t, "token after a 401", string(r.Job().Body), "2")

	tokens := r.Sender.(*sender).tokens.of(r.Sender.(*sender).only)
	tokens.mu.Lock()
	sinktest.Equal(t, "renewed ahead of its end", tokens.expiresAt.Sub(tokens.renewAt) > time.Minute, true)
	tokens.renewAt = time.Now().Add(-time.Second)
	tokens.mu.Unlock()
	natstest.Until(t, "the next token", func() bool { return string(r.Job().Body) == "3" })
}

func TestOAuth2WithOtherIssuersHabits(t *testing.T) {
	t.Parallel()
	var issued atomic.Int64
	tokenURL := serve(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if req.PostFormValue("client_secret") != "hush" || req.PostFormValue("audience") != "api" {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		issued.Add(1)
		fmt.Fprint(w, `{"access_token":"tok","token_type":"BearerToken","expires_in":"1799"}`)
	})
	api := serve(t, echo("Authorization", "X-Token"))
	grant := func(header string) *OAuth2 {
		return &OAuth2{TokenURL: tokenURL, ClientID: "id", ClientSecret: "hush", Params: map[string]string{"audience": "api"}, Header: header}
	}
	for header, want := range map[string]string{"": "POST /|Bearer tok||{}", "X-Token": "POST /||tok|{}"} {
		sinktest.Equal(t, "request", string(sinktest.Open(t, Sink{URL: api, OAuth2: grant(header)}, nil).Job().Body), want)
	}

	refusing := serve(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) })
	r := sinktest.Open(t, Sink{URL: refusing, OAuth2: grant("")}, nil)
	issued.Store(0)
	start := time.Now()
	for range 20 {
		sinktest.Expect(t, r.Job(), shaper.Failed, "401")
	}
	if most := 2 + 2*int64(time.Since(start)/tokenRetry); issued.Load() > most {
		t.Errorf("%d tokens for an API that refuses them all", issued.Load())
	}
}

func TestBodyAndItsHeadersGoTogether(t *testing.T) {
	t.Parallel()
	api := serve(t, echo("Content-Type", "Content-Encoding"))
	for _, c := range []struct {
		sink       Sink
		body, want string
	}{
		{Sink{}, "zip", "POST /|a/b|gzip|zip"},
		{Sink{}, "", "POST /|||"},
		{Sink{NoBody: true}, "zip", "POST /|||"},
		{Sink{Method: "GET"}, "zip", "GET /|||"},
		{Sink{Method: "GET", Body: "{body}"}, "zip", "GET /|a/b|gzip|zip"},
		{Sink{Body: `{{"in":{body}}}`}, "1", `POST /|application/json||{"in":1}`},
		{Sink{Body: "<a>{subject}</a>"}, "", "POST /|application/xml||<a>jobs</a>"},
		{Sink{JSONDefaults: map[string]any{"a": 1, "b": "{subject}"}}, `{"a":2 } `, `POST /|application/json||{"a":2,"b":"jobs"}`},
		{Sink{JSONDefaults: map[string]any{"a": 1}}, `{ }`, `POST /|application/json||{"a":1}`},
	} {
		c.sink.URL = api
		r := sinktest.Open(t, c.sink, nil)
		sinktest.Equal(t, "request", string(r.Call(r.Message("jobs", c.body, "Content-Type", "a/b", "content-encoding", "gzip")).Body), c.want)
	}
}

func TestHeadersGoAsTheyAreSpelled(t *testing.T) {
	t.Parallel()
	b, err := newRequestBuilder(Sink{URL: "http://api.test", IdempotencyHeader: "x-ID", Headers: map[string]string{
		"apiKEY": " k ", "user-agent": "mine", "content-type": "a/b", "host": "other.test",
	}})
	natstest.Must(t, err)
	m, req, wire := &shaper.Message{Body: []byte("1")}, new(http.Request), new(strings.Builder)
	natstest.Must(t, b.build(req, b.only, []*shaper.Message{m}, nil, new(lastURL)))
	natstest.Must(t, req.Write(wire))
	sinktest.Equal(t, "request", strings.ReplaceAll(wire.String(), "\r\n", "|"), "POST / HTTP/1.1|Host: other.test|Content-Length: 1|"+
		"Accept-Encoding: identity|apiKEY: k|content-type: a/b|user-agent: mine|x-ID: "+m.ID()+"||1")
}

func TestSeparateReceivers(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		url, header string
		want        bool
	}{
		{"http://{key}.api.test", "Trace", true},
		{"http://api.test", "x-api-key", true},
		{"http://api.test/{key}", "Trace", false},
	} {
		sink := Sink{URL: c.url, Headers: map[string]string{c.header: "{key}", "Authorization": "fixed"}}
		sinktest.Equal(t, c.url+" "+c.header, sinktest.Open(t, sink, nil).Traits().SeparateReceivers, c.want)
	}
}

func TestCompressedAnswersAreRead(t *testing.T) {
	t.Parallel()
	const refusal = `{"ok":false}`
	answerWith := func(coding string, body []byte) shaper.Answer {
		api := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", coding)
			_, _ = w.Write(body)
		})
		return sinktest.Open(t, Sink{URL: api, Rules: []Rule{{JSON: "ok", Equals: false, Outcome: shaper.Rejected}}}, nil).Job()
	}
	var buf bytes.Buffer
	compress := func(w io.WriteCloser, text string) []byte {
		defer buf.Reset()
		_, _ = io.WriteString(w, text)
		natstest.Must(t, w.Close())
		return bytes.Clone(buf.Bytes())
	}
	raw, _ := flate.NewWriter(&buf, 1)
	standard, _ := zstd.NewWriter(&buf)
	for coding, body := range map[string][]byte{
		"gzip": compress(gzip.NewWriter(&buf), refusal), "deflate": compress(zlib.NewWriter(&buf), refusal), "Deflate": compress(raw, refusal),
		"br": compress(brotli.NewWriter(&buf), refusal), "zstd": compress(standard, refusal), "UTF-8": []byte(refusal),
	} {
		sinktest.Expect(t, answerWith(coding, body), shaper.Rejected, refusal)
	}
	sinktest.Expect(t, answerWith("gzip", compress(gzip.NewWriter(&buf), refusal)[:15]), shaper.Failed, "decompressed")
	large := answerWith("gzip", compress(gzip.NewWriter(&buf), strings.Repeat(" ", 3*minMaxBody)))
	sinktest.Equal(t, "a large answer is cut", large.Truncated && len(large.Body) == minMaxBody, true)
}
