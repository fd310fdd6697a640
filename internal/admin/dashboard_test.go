package admin_test

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/shaper/shaper/internal/admin"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/stats"
)

// browse returns the page as Chromium has it after a few polls. Anything on the browser's console
// fails the test: that is where errors and breaches of the content policy go.
func browse(t *testing.T, handler http.Handler, fragment string) string {
	t.Helper()
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		t.Skip("the dashboard is tested in a real browser, and chromium is not on PATH")
	}
	server := httptest.NewServer(handler)
	defer server.Close()
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir=" + t.TempDir(),
		"--enable-logging=stderr", "--virtual-time-budget=3500", "--dump-dom", server.URL + "/" + fragment,
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // It does not start as root otherwise.
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*natstest.Patience)
	defer cancel()
	var log bytes.Buffer
	browser := exec.CommandContext(ctx, chromium, args...)
	browser.Stderr = &log
	page, err := browser.Output()
	if err != nil {
		t.Fatalf("chromium: %v\n%s", err, &log)
	}
	for line := range strings.Lines(log.String()) {
		if strings.Contains(line, ":CONSOLE") && strings.Contains(line, server.URL) {
			t.Error(line)
		}
	}
	return string(page)
}

func TestDashboardShowsManyRoutesAndKeepsKeysText(t *testing.T) {
	t.Parallel()
	var routes []stats.Route
	for i := range 199 {
		routes = append(routes, stats.Route{Name: fmt.Sprint("r", i), ID: fmt.Sprint("r", i), State: stats.StateStandby})
	}
	hostile := busyRoute()
	hostile.HeldBy = `key <script>document.title = "run"</script> is throttled`
	hostile.BusiestKeys = []stats.Key{
		{Key: `"><img src=x onerror=alert(1)>`, Waiting: 900, HeldBy: "<b>bold</b>"},
		{Key: "left\u202eright\x1b[2J\n", Waiting: 5},
		{Key: strings.Repeat("long", 50_000), Waiting: 1},
		{Key: "", Waiting: 1},
	}
	page := browse(t, admin.Handler(worker{routes: append(routes, hostile)}, ""), "#sms")
	wantAll(t, page,
		`<title>shaper</title>`, `>live<`, `<span id="name">sms</span>`, `>1,200<`, `>rejected<`,
		`Held back: key &lt;script&gt;document.title = "run"&lt;/script&gt; is throttled.`,
		`>"&gt;&lt;img src=x onerror=alert(1)&gt;</code>`, `&lt;b&gt;bold&lt;/b&gt;`,
		`left\u{202e}right\u{1b}[2J\u{a}`, `long…<`, `>no key<`,
		`class="line good`, `class="line warn dashed"`, `class="line backlog`, "199 of 200",
	)
	wantNone(t, page, "<b>bold", "\u202e", "NaN", "undefined")
	if got := strings.Count(page, `<a href="#`); got != 200 {
		t.Errorf("%d routes are listed", got)
	}
}

func TestDashboardSaysWhenItLosesTheWorker(t *testing.T) {
	t.Parallel()
	handler := admin.Handler(worker{routes: []stats.Route{busyRoute()}}, "")
	var polls atomic.Int64
	page := browse(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/api/status" && polls.Add(1) > 1 {
			panic(http.ErrAbortHandler)
		}
		handler.ServeHTTP(w, r)
	}), "")
	wantAll(t, page, ">no answer<", "The worker does not answer. These figures are from", `class="stale"`, ">1,200<")
}
