package test

import (
	"bufio"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// proxy is a worker with the route "live", whose source is http.
type proxy struct {
	*worker
	address string
}

// liveRoute takes more keys of the route, of its source and of its sink, and then its limits.
type liveRoute struct{ route, source, sink, limits string }

func (l liveRoute) text(address string) string {
	return fmt.Sprintf("[[route]]\nname = 'live'\n%s\n[route.source]\ntype = 'http'\nlisten = %q\n%s\n%s\n[route.sink]\ntype = 'http'\nurl = '$API/v1'\n%s\n",
		l.route, address, l.source, l.limits, l.sink)
}

func freeAddress(t *testing.T) string { return testkit.Loopback(testkit.Port(t)) }

func paced(rate string, keys ...string) string {
	return fmt.Sprintf("[[route.limit]]\nalgorithm = 'leaky_bucket'\nrate = %q\n%s\n", rate, strings.Join(keys, "\n"))
}

// roomy is a limit that holds nothing back, with a margin that a busy machine cannot use up.
const roomy = "[[route.limit]]\nalgorithm = 'token_bucket'\nrate = '100000/10s'\nburst = 100000\nmargin = '1s'\n"

// startProxy starts a worker. The first of a rig holds the route.
func (r *rig) startProxy(l liveRoute) proxy {
	r.t.Helper()
	address := freeAddress(r.t)
	return proxy{r.start(l.text(address)), address}
}

// answer is what a caller got. Its status is 0 if the request failed, and body is then the error.
type answer struct {
	status int
	header http.Header
	body   string
}

func (a answer) String() string {
	return strings.TrimSpace(fmt.Sprint(a.status, " ", a.header.Get("Shaper-Reason")))
}

var callerClient = &http.Client{Timeout: natstest.Timeout, Transport: &http.Transport{DisableCompression: true, DisableKeepAlives: true}}

func (p proxy) open(ctx context.Context, method, path, body string, headers ...string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://"+p.address+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	return callerClient.Do(request)
}

func (p proxy) askWith(ctx context.Context, method, path, body string, headers ...string) answer {
	response, err := p.open(ctx, method, path, body, headers...)
	if err != nil {
		return answer{body: err.Error()}
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return answer{body: err.Error()}
	}
	return answer{response.StatusCode, response.Header, string(text)}
}

func (p proxy) ask(path, body string, headers ...string) answer {
	return p.askWith(p.t.Context(), http.MethodPost, path, body, headers...)
}

// askLater returns once the caller waits.
func (p proxy) askLater(ctx context.Context, path, body string) <-chan answer {
	p.t.Helper()
	before, got := p.waiting(), make(chan answer, 1)
	go func() { got <- p.askWith(ctx, http.MethodPost, path, body) }()
	p.awaitWaiting(before + 1)
	return got
}

func (p proxy) waiting() int { return int(p.metric("shaper_waiting_callers")) }

func (p proxy) awaitWaiting(n int) {
	p.t.Helper()
	p.until(fmt.Sprint(n, " callers wait"), func() bool { return p.waiting() == n })
}

func wantAnswer(t *testing.T, what string, got answer, want string) {
	t.Helper()
	if got.String() != want {
		t.Errorf("%s: got %s, want %s: %s", what, got, want, got.body)
	}
}

func TestCallersRequestsAndAnswersPassThroughAnyWorker(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, _ call) {
		w.Header()["Content-Type"], w.Header()["Set-Cookie"] = nil, []string{"a=1", "b=2"}
		w.WriteHeader(http.StatusUnprocessableEntity)
		fmt.Fprint(w, "<html>no")
	})
	route := liveRoute{
		route: "lookup = { bucket = 'tenants', key = '{path.1}' }", limits: roomy,
		sink: "headers = { authorization = 'Bearer {lookup.token}', X-Verb = '{method}' }\nsign = { scheme = 'hmac_sha256', header = 'X-Sig', secret = '{lookup.token}' }",
	}
	holder := r.startProxy(route)
	holder.run("lookup", "put", "live", "acme", `{"token":"t0ps3cret"}`)
	mac := hmac.New(sha256.New, []byte("t0ps3cret"))
	mac.Write([]byte("hello"))
	for i, p := range []proxy{holder, r.startProxy(route)} {
		got := p.askWith(t.Context(), "PATCH", "/acme/a%2Fb?x=1;y=%20", "hello",
			"Authorization", "mine", "X-Sig", "forged", "X-Forwarded-For", "a", "Upgrade", "h2c", "Connection", "Upgrade")
		c := r.api.await(i + 1)[i]
		seen := fmt.Sprint(c.Method, " ", c.Path, " ", c.Body, c.Header["Authorization"], c.Header["X-Verb"], c.Header["X-Forwarded-For"], c.Header["Idempotency-Key"], c.Header["Upgrade"], c.Header["X-Sig"])
		if want := "PATCH /v1/acme/a%2Fb?x=1;y=%20 hello[Bearer t0ps3cret] [PATCH] [a] [] [] [" + hex.EncodeToString(mac.Sum(nil)) + "]"; seen != want {
			t.Errorf("the API saw\n%s, want\n%s", seen, want)
		}
		if seen := fmt.Sprintf("%s %s %v %v", got, got.body, got.header["Set-Cookie"], got.header["Content-Type"]); seen != "422 <html>no [a=1 b=2] []" {
			t.Errorf("the caller saw %s", seen)
		}
	}
}

func TestCallersThatAreRefusedMakeNoCall(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	p := r.startProxy(liveRoute{source: "max_bytes = '1MiB'", limits: roomy + "cost = '{header.Cost|1}'"})
	for _, c := range []struct {
		want, method, path string
		headers            []string
	}{
		{"403 forbidden", "GET", "/", []string{"Host", "site.example"}},
		{"403 forbidden", "GET", "/", []string{"Sec-Fetch-Site", "cross-site"}},
		{"403 forbidden", "POST", "/", []string{"Origin", "null"}},
		{"400 bad_message", "GET", "/a/../../b", nil},
		{"400 bad_message", "GET", "/%2e%2E%2fb", nil},
		{"400 bad_message", "GET", "/%252e%252e%5Cb", nil},
		{"400 bad_message", "GET", "/..;/b", nil},
		{"400 bad_message", "GET", "/", []string{"Cost", "much"}},
		{"429 cost_too_high", "GET", "/", []string{"Cost", "100001"}},
		{"501 bad_message", "TRACE", "/", nil},
		{"501 bad_message", "GET", "/", []string{"Upgrade", "websocket"}},
	} {
		wantAnswer(t, fmt.Sprint(c.method, c.path, c.headers), p.askWith(t.Context(), c.method, c.path, "", c.headers...), c.want)
	}
	// The body is only announced. Writing it would race with the refusal, which closes the connection.
	large, err := net.Dial("tcp", p.address)
	must(t, err)
	defer large.Close()
	fmt.Fprintf(large, "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n", 1<<20+1)
	refusal, err := http.ReadResponse(bufio.NewReader(large), nil)
	must(t, err)
	defer refusal.Body.Close()
	wantAnswer(t, "a body that never fits", answer{status: refusal.StatusCode, header: refusal.Header}, "413 too_large")

	// A body that is announced and not sent takes no room, and one that waits does.
	slow, err := net.Dial("tcp", p.address)
	must(t, err)
	defer slow.Close()
	fmt.Fprint(slow, "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n")
	p.run("pause", "live")
	waiting := p.askLater(t.Context(), "/a..b", strings.Repeat("x", 1<<20-10))
	wantAnswer(t, "a body with no room", p.ask("/", "more than ten bytes"), "503 overflow")
	p.run("resume", "live")
	wantAnswer(t, "the body that waited", <-waiting, "200")
	wantAnswer(t, "a body once there is room", p.ask("/", "more than ten bytes"), "200")

	p.write("shaper.toml", r.file(liveRoute{source: "token = 'sesame'", limits: roomy}.text(p.address)))
	p.until("the token is needed", func() bool { return p.askWith(t.Context(), "TRACE", "/", "").status == http.StatusUnauthorized })
	wantAnswer(t, "with the token", p.ask("/", "", "Shaper-Token", "sesame", "Host", "site.example"), "200")
	if calls := r.api.Calls(); len(calls) != 3 || calls[2].Header.Get("Shaper-Token") != "" {
		t.Errorf("the API had %d calls, the last with %v", len(calls), calls[len(calls)-1].Header)
	}
}

func TestCallersWhoLeaveAreChargedNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	route := liveRoute{limits: "[[route.limit]]\nalgorithm = 'sliding_window'\nrate = '2/h'\nmargin = '2s'"}
	holder, other := r.startProxy(route), r.startProxy(route)
	holder.run("pause", "live")
	ctx, leave := context.WithCancel(t.Context())
	holder.askLater(ctx, "/left", "")
	other.askLater(ctx, "/left", "")
	holder.awaitMetric(2, "shaper_backlog")
	leave()
	holder.awaitMetric(0, "shaper_backlog")
	holder.run("resume", "live")
	wantAnswer(t, "the first", holder.ask("/", ""), "200")
	wantAnswer(t, "the second", other.ask("/", ""), "200")
	for _, p := range []proxy{holder, other} {
		got := p.ask("/", "")
		wantAnswer(t, "one too many", got, "429 expired")
		if wait, _ := time.ParseDuration(got.header.Get("Retry-After") + "s"); wait < 58*time.Minute || wait > 61*time.Minute {
			t.Errorf("it was told to wait for %v", wait)
		}
	}
	if len(r.api.Calls()) != 2 {
		t.Errorf("the API had %d calls", len(r.api.Calls()))
	}
}

func TestCallersAnswersSteerTheirLine(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		switch c.Path {
		case "/v1/busy":
			w.Header().Set("Retry-After", "600")
			w.WriteHeader(http.StatusTooManyRequests)
		case "/v1/broken":
			w.WriteHeader(http.StatusInternalServerError)
		case "/v1/cut":
			panic(http.ErrAbortHandler)
		case "/v1/silent":
			<-c.Done
		}
	})
	route := liveRoute{route: "key = '{path.1}'", sink: "timeout = '2s'", limits: roomy}
	r.startProxy(route)
	p := r.startProxy(route)
	for _, c := range [][2]string{{"/busy", "429"}, {"/busy", "429 expired"}, {"/broken", "500"}, {"/cut", "502 no_answer"}, {"/silent", "504 no_answer"}, {"/fine", "200"}} {
		wantAnswer(t, c[0], p.ask(c[0], "{}", "Idempotency-Key", "k"), c[1])
		wantAnswer(t, "another line", p.ask("/fine", "{}"), "200")
	}
	if calls := r.api.Calls(); len(calls) != 11 || calls[0].IdempotencyKey() != "k" {
		t.Errorf("the API had %d calls, the first with the key %q", len(calls), calls[0].IdempotencyKey())
	}
	p.until("the history of the broken call", func() bool {
		return len(p.report("history", "live", "--key", "broken", "--outcome", "delivered").Messages) == 1
	})
}

func TestCallersUploadMayTakeLongerThanTheTimeout(t *testing.T) {
	t.Parallel()
	const pieces, pieceSize = 32, 2 << 20
	api := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		for range pieces {
			time.Sleep(150 * time.Millisecond)
			_, _ = io.CopyN(io.Discard, req.Body, pieceSize)
		}
	}))
	defer api.Close()
	r, address := newRig(t), freeAddress(t)
	text := strings.Replace(liveRoute{sink: "timeout = '3s'", limits: roomy}.text(address), "$API", api.URL, 1)
	wantAnswer(t, "the upload", proxy{r.start(text), address}.ask("/", strings.Repeat("x", pieces*pieceSize)), "200")
}

func TestCallersWaitForTheRefundsOfAnotherRoute(t *testing.T) {
	t.Parallel()
	r, release := newRig(t), make(chan struct{})
	r.api.Answer(func(w http.ResponseWriter, c call) {
		select {
		case <-release:
		case <-c.Done:
		}
		fmt.Fprint(w, `{"used":1}`)
	})
	const shared = `shared_limits = ["tokens"]`
	address := freeAddress(t)
	p := proxy{r.start("[[shared_limit]]\nname = 'tokens'\nalgorithm = 'sliding_window'\nrate = '100/h'\ncost = 60\nactual_cost = '{answer.used}'\n" +
		liveRoute{route: shared}.text(address) + routeOn("r", shared)), address}
	r.publish("jobs.r.a", 1)
	r.api.await(1)
	answered := p.askLater(t.Context(), "/", "{}")
	p.awaitWaiting(1)
	close(release)
	wantAnswer(t, "the caller", <-answered, "200")
}

func TestCallersPayWhatTheirStreamReports(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprintf(w, "data: {\"usage\":null}\n\ndata: {\"usage\":{\"total\":%s}}\n\ndata: [DONE]\n\n", c.Body)
	})
	route := liveRoute{limits: "[[route.limit]]\nalgorithm = 'sliding_window'\nrate = '1000/h'\nmargin = '2s'\ncost = 600\nactual_cost = '{answer.usage.total}'"}
	r.startProxy(route)
	p := r.startProxy(route)
	for _, c := range [][2]string{{"100", "200"}, {"100", "200"}, {"300", "200"}, {"1", "429 expired"}} {
		wantAnswer(t, "a call that costs "+c[0], p.ask("/", c[0]), c[1])
	}
}

// stream opens an answer that has a first line now, and its last once release is closed.
func (r *rig) stream(p proxy, path string, release <-chan struct{}) (rest func() string) {
	r.api.Answer(func(w http.ResponseWriter, c call) {
		if strings.HasSuffix(c.Path, "/sized") {
			w.Header().Set("Content-Length", "10")
		} else if !strings.HasSuffix(c.Path, "/stream") {
			return
		}
		fmt.Fprintln(w, "first")
		w.(http.Flusher).Flush()
		select {
		case <-release:
			fmt.Fprint(w, "last")
		case <-c.Done:
		}
	})
	response, err := p.open(r.t.Context(), http.MethodGet, path, "") //nolint:bodyclose // rest closes it.
	must(r.t, err)
	body := bufio.NewReader(response.Body)
	_, err = body.ReadString('\n')
	must(r.t, err)
	return func() string {
		defer response.Body.Close()
		text, err := io.ReadAll(body)
		return fmt.Sprint(string(text), " ", err)
	}
}

func TestCallersOutlastAReloadAndAMove(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	route := liveRoute{sink: "concurrency = 2\nheaders.Token = 'old'", limits: roomy}
	holder, other := r.startProxy(route), r.startProxy(route)
	release := make(chan struct{})
	streams := []func() string{r.stream(holder, "/sized", release), r.stream(other, "/stream", release)}
	waiting := other.askLater(t.Context(), "/waited", "")

	// A new priority restarts the route. The streams still fill its two slots afterwards.
	route.route, route.sink = "priority = 1", "concurrency = 2\nheaders.Token = 'new'"
	holder.run("pause", "live")
	for _, p := range []proxy{holder, other} {
		p.write("shaper.toml", r.file(route.text(p.address)))
		p.awaitLog("reloaded", 1)
	}
	holder.awaitLog("the route is running here", 2)
	holder.awaitMetric(2, "shaper_in_flight")
	holder.signal(syscall.SIGTERM)
	other.awaitLog("the route is running here", 1)
	other.run("resume", "live")
	close(release)
	for _, rest := range streams {
		if got := rest(); got != "last <nil>" {
			t.Errorf("a stream ended with %q", got)
		}
	}
	wantAnswer(t, "the caller that waited", <-waiting, "200")
	if calls := r.api.Calls(); len(calls) != 3 || calls[2].Header.Get("Token") != "new" || holder.wait() != 0 {
		t.Errorf("the calls were %v, and the holder exited with %d", calls, holder.wait())
	}

	// The last worker turns away those that wait.
	other.run("pause", "live")
	waiting = other.askLater(t.Context(), "/", "")
	other.stop()
	wantAnswer(t, "a caller at the stop", <-waiting, "503 shutdown")
}

func TestCallersWaitOutACrashWithTheDocumentedPermissions(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/guarantees.md")
	must(t, err)
	worker := string(regexp.MustCompile("(?s)```conf\r?\n(.*?)```").FindSubmatch(page)[1])
	worker = strings.Replace(strings.Replace(worker, "subscribe: [", `subscribe: ["shaper.callers.>", `, 1), "publish: [", `publish: ["shaper.callers.>", `, 1)
	r := newRigWithFile(t, worker+"no_auth_user: admin\nauthorization { users: [{ user: admin, password: p }, { user: worker, password: p, permissions: $WORKER },\n"+
		"{ user: commands, password: p, permissions: $COMMANDS }] }")
	var proxies []proxy
	for range 2 {
		address := freeAddress(t)
		proxies = append(proxies, proxy{r.start("user = 'worker'\npassword = 'p'\n" + liveRoute{limits: roomy}.text(address)), address})
	}
	wantAnswer(t, "through another worker", proxies[1].ask("/", ""), "200")
	proxies[0].kill()
	wantAnswer(t, "while no worker holds the route", proxies[1].ask("/", ""), "200")
}

func TestCallersInAFloodGetOneAnswerEach(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	route := liveRoute{route: "max_wait = '1m'", limits: paced("5000/10s", "margin = '500ms'")}
	proxies := []proxy{r.startProxy(route), r.startProxy(route)}
	var group sync.WaitGroup
	for i := range 300 {
		group.Go(func() { wantAnswer(t, "a caller", proxies[i%2].ask("/", fmt.Sprint(i)), "200") })
	}
	group.Wait()
	bodies := map[string]bool{}
	for _, c := range r.api.Calls() {
		bodies[c.Body] = true
	}
	if len(bodies) != 300 || len(r.api.Calls()) != 300 {
		t.Errorf("%d calls had %d bodies", len(r.api.Calls()), len(bodies))
	}
	proxies[0].awaitMetric(0, "shaper_backlog")
}
