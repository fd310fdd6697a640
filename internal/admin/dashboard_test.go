package admin_test

import (
	"encoding/json"
	"fmt"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/admin"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/stats"
)

const (
	desktop = 1280
	phone   = 360
)

// TestDashboard runs its parts in turn, because a browser is costly to start.
func TestDashboard(t *testing.T) {
	t.Parallel()
	b := startBrowser(t)
	for name, part := range map[string]func(*testing.T, *browser){
		"no routes":          testNoRoutes,
		"many routes":        testManyRoutes,
		"keys stay text":     testKeysStayText,
		"commands are exact": testCommandsAreExact,
		"real workers":       testRealWorkers,
	} {
		t.Run(name, func(t *testing.T) {
			b.t = t
			part(t, b)
		})
	}
}

// changing is a worker whose routes a test can replace.
type changing struct {
	worker
	current atomic.Pointer[[]stats.Route]
}

func (c *changing) Status() stats.Worker {
	return stats.Worker{Worker: "w1", Routes: *c.current.Load()}
}

// serve starts the admin listener of a made-up worker, with an hour of history.
func serve(t *testing.T, routes ...stats.Route) (*httptest.Server, *changing) {
	t.Helper()
	_, js := natstest.Start(t).Connect()
	w := &changing{worker: worker{space: store.NewSpace(js, "", 0)}}
	for i := range 720 {
		at := time.Now().Add(time.Duration(i-720) * 5 * time.Second)
		w.points = append(w.points, stats.Point{UnixMilli: at.UnixMilli(), RateIn: float32(10 + i%40/2), RateOut: 10, Backlog: int64(i * 5 / 3)})
	}
	w.current.Store(&routes)
	server := httptest.NewServer(admin.Handler(w, ""))
	t.Cleanup(server.Close)
	return server, w
}

func testNoRoutes(t *testing.T, b *browser) {
	server, _ := serve(t)
	b.open(server.URL, desktop)
	b.await("#view", "No routes")
	b.look("none")
	for address, text := range map[string]string{
		"attention": "Nothing does", "dead-letters": "None is stored", "route/gone": "No such route", "key/gone/a": "No such route",
		"search/a": "No route has keys", "%zz": "No routes",
	} {
		b.eval(fmt.Sprintf("location.hash = %q", "#/"+address))
		b.await("#view", text)
	}
	server.Close()
	b.await("#lost", "The worker does not answer. These figures are from")
	b.want(`$("#main").className`, "stale")
}

func testManyRoutes(t *testing.T, b *browser) {
	var routes []stats.Route
	for i := range 200 {
		routes = append(routes, stats.Route{Name: fmt.Sprint("r", i), ID: fmt.Sprint("r", i), Worker: "w1", State: stats.StateIdle})
	}
	routes[1].Name, routes[1].ID = "workers", "workers" // An element has this ID.
	routes[46] = busyRoute()
	server, w := serve(t, routes...)

	b.open(server.URL, desktop)
	b.await("#view", "sms pacing", "Waiting 1,200", "Drains in unknown")
	b.want("location.hash", "#/route/sms")
	b.want(`$("#routes").children.length`, "200")
	b.open(server.URL+"/#/route/sms/1h", desktop)
	natstest.Until(t, "an hour of history", func() bool {
		return b.eval(`$(".line.backlog")?.getAttribute("d").split("L").length > 700`) == "true"
	})
	b.look("many")

	// The keyboard reaches a route, and stays on it while the list is reordered.
	b.tabTo(`#routes [data-key="workers"]`)
	b.eval(`getSelection().selectAllChildren($("#view h2"))`)
	b.press("Enter")
	wantNone(t, b.await("#view", "workers idle", "Waiting 0"), "sms")
	b.want("scrollY", "0")
	b.eval(`getSelection().selectAllChildren($("#view h2"))`)
	changed := slices.Clone(routes)
	changed[0].State, changed[0].OldestWaitSeconds = stats.StatePacing, 60
	changed[150].State, changed[150].HeldBy = stats.StateOutage, "the sink is failing (HTTP 503)"
	changed[151].State, changed[151].HungCalls, changed[151].LongestCallSeconds = stats.StatePacing, 3, 45
	changed[152].Totals.Lost = 12
	changed[153].State, changed[153].HeldBy = stats.StatePaused, "an operator paused it"
	w.current.Store(&changed)
	b.await("#attention", "r150 The sink is failing", "r152 Its source has lost 12", "r151 No answer yet to 3 calls", "All 4")
	b.want(`$("#routes a").dataset.key`, "r150")
	b.want(`document.activeElement.dataset.key`, "workers")
	b.want(`getSelection().toString().includes("workers")`, "true")

	b.open(server.URL+"/#/attention", desktop)
	b.await("#view", "4 items", "shaper resume r153")
	b.look("attention")
	b.open(server.URL, phone)
	b.await("#view", "r150 outage")
	b.look("many-phone")
}

func testKeysStayText(t *testing.T, b *browser) {
	route := busyRoute()
	route.HeldBy, route.Unread = `key <script>document.title = "run"</script> is throttled`, 50_000
	route.Callers = &stats.Callers{Listen: "127.0.0.1:8481", Waiting: 7, Refused: 2, RefusedBy: map[string]uint64{"expired": 2}}
	route.BusiestKeys = []stats.Key{
		{Key: `"><img src=x onerror=alert(1)>`, Waiting: 900, HeldBy: "<b>bold</b>", Trouble: "failing"},
		{Key: "left\u202eright\x1b[2J\n", Waiting: 5},
		{Key: strings.Repeat("long", 50_000) + "-end-1", Waiting: 1},
		{Key: strings.Repeat("tenant/", 12) + "end-2", Waiting: 1},
		{Key: "", Waiting: 1},
	}
	server, _ := serve(t, route)
	b.open(server.URL, phone)
	b.await("#view",
		`Held back: key <script>document.title = "run"</script> is throttled.`, `"><img src=x onerror=alert(1)> failing`, "<b>bold</b>",
		`left\u{202e}right\u{1b}[2J\u{a}`, "-end-1", "end-2", "no key", "Waiting for their turn 7",
	)
	b.want(`$("#view img, #view script")`, "null")
	b.want(`[...document.querySelectorAll("#view code")].every((code) => code.getBoundingClientRect().right <= innerWidth)`, "true")
	b.look("keys-phone")
}

// testCommandsAreExact has a real shell split the commands that the page offers.
func testCommandsAreExact(t *testing.T, b *browser) {
	bash, err := exec.LookPath("bash")
	if err != nil {
		t.Skip("bash is not on PATH")
	}
	server, _ := serve(t)
	b.open(server.URL, desktop)
	for _, text := range []string{"", "acme", "a b", "it's", `a\'; echo run; '`, "$(echo run)`echo run`", "two\nlines\x1b[2J\u202e", "--yes", "*", "~", "=ls", "é!"} {
		literal, _ := json.Marshal(text)
		line := b.eval(fmt.Sprintf(`import("./format.js").then((f) => f.commandLine("purge", [%s], { key: %[1]s }))`, literal))
		out, err := exec.CommandContext(t.Context(), bash, "-c", `shaper() { printf '%s\0' "$@"; }; `+line).Output()
		want := []string{"purge", text, "--key=" + text, ""}
		if strings.HasPrefix(text, "-") {
			want = []string{"purge", "--key=" + text, "--", text, ""}
		}
		if got := strings.Split(string(out), "\x00"); err != nil || !slices.Equal(got, want) || strings.ContainsAny(line, "\n\x1b") {
			t.Errorf("%q gives %q: %v", line, got, err)
		}
	}
}
