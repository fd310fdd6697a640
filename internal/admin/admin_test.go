package admin_test

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/shaper/shaper/internal/admin"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/stats"
)

// worker is a Source with a made-up status.
type worker struct {
	unhealthy error
	notReady  error
	badFile   bool
	routes    []stats.Route
	points    []stats.Point
	space     store.Space
}

func (w worker) Healthy() error             { return w.unhealthy }
func (w worker) DroppedLogLines() uint64    { return 0 }
func (w worker) Ready() error               { return w.notReady }
func (w worker) ConfigValid() bool          { return !w.badFile }
func (w worker) Status() stats.Worker       { return stats.Worker{Worker: "w1", Routes: w.routes} }
func (w worker) Trend(string) stats.Trend   { return stats.Trend{Worker: "w1", Points: w.points} }
func (w worker) Routes() []shaper.Route     { return nil }
func (w worker) Space() (store.Space, bool) { return w.space, w.space.JS != nil }

func request(source admin.Source, method, path string) (int, string) {
	answer := httptest.NewRecorder()
	admin.Handler(source, "v1.2.3").ServeHTTP(answer, httptest.NewRequest(method, path, nil))
	body, _ := io.ReadAll(answer.Body)
	return answer.Code, string(body)
}

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing", part)
		}
	}
}

func wantNone(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is there", part)
		}
	}
}

func busyRoute() stats.Route {
	r := stats.Route{
		Name: "sms", ID: "sms", Worker: "w1", State: stats.StatePacing, HeldBy: "the limit of 10/s",
		RateIn: 25, RateOut: 10, Backlog: 1200, OldestWaitSeconds: 42.5,
		Limits:      []stats.Limit{{Name: "1", Algorithm: "leaky_bucket", Rate: "10/s", PerSecond: 10}},
		BusiestKeys: []stats.Key{{Key: "acme", Waiting: 900}},
		Callers:     &stats.Callers{Listen: "127.0.0.1:8481", Waiting: 3},
		Totals:      stats.Totals{Delivered: 7, DeadLettered: 2, DeadLetteredBy: map[string]uint64{"rejected": 2}},
	}
	r.Totals.Wait.Counts[0], r.Totals.Wait.Counts[2], r.Totals.Wait.Counts[len(stats.HistogramBounds)] = 3, 4, 1
	return r
}

func TestHealthFailsWithTheReason(t *testing.T) {
	t.Parallel()
	if code, body := request(worker{unhealthy: errors.New("stuck")}, http.MethodGet, "/healthz"); code != 503 || body != "stuck\n" {
		t.Errorf("got %d %q", code, body)
	}
}

func TestProbes(t *testing.T) {
	t.Parallel()
	down := worker{notReady: errors.New("NATS is away")}
	if code, _ := request(down, "GET", "/healthz"); code != http.StatusOK {
		t.Errorf("/healthz of a worker that is not ready: %d", code)
	}
	if code, body := request(down, "GET", "/readyz"); code != http.StatusServiceUnavailable || body != "NATS is away\n" {
		t.Errorf("/readyz of a worker that is not ready: %d %q", code, body)
	}
	if code, _ := request(worker{}, "GET", "/readyz"); code != http.StatusOK {
		t.Errorf("/readyz: %d", code)
	}
}

func TestOnlyReading(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"/", "/healthz", "/readyz", "/metrics", "/api/status", "/api/trend"} {
		for method, want := range map[string]int{"GET": 200, "POST": 405, "PUT": 405, "DELETE": 405} {
			if code, _ := request(worker{}, method, path); code != want {
				t.Errorf("%s %s: %d", method, path, code)
			}
		}
	}
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	moved := stats.Route{Name: "mail", ID: "mail", State: stats.StateStandby, Totals: stats.Totals{Delivered: 5}}
	_, text := request(worker{badFile: true, routes: []stats.Route{busyRoute(), moved}}, "GET", "/metrics")
	wantAll(t, text,
		`shaper_messages_total{outcome="delivered",route="sms"} 7`,
		`shaper_messages_total{outcome="dropped",route="sms"} 0`,
		`shaper_messages_total{outcome="dead_lettered",route="sms"} 2`,
		`shaper_messages_total{outcome="delivered",route="mail"} 5`,
		`shaper_dead_lettered_messages_total{reason="expired",route="sms"} 0`,
		`shaper_backlog{route="sms"} 1200`,
		`shaper_oldest_wait_seconds{route="sms"} 42.5`,
		`shaper_route_state{route="sms",state="pacing"} 1`,
		`shaper_route_state{route="sms",state="idle"} 0`,
		`shaper_wait_seconds_bucket{route="sms",le="0.005"} 3`,
		`shaper_wait_seconds_bucket{route="sms",le="86400"} 7`,
		`shaper_wait_seconds_count{route="sms"} 8`,
		"shaper_config_valid 0", "shaper_ready 1", "shaper_build_info{", `version="v1.2.3"`, "go_goroutines ",
	)
	wantNone(t, text, "acme", `shaper_backlog{route="mail"}`, "shaper_dead_letters")
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("against Prometheus conventions: %v %v", problems, err)
	}
}

// withDeadLetter returns a worker with a server, which holds a dead letter of a removed route.
func withDeadLetter(t *testing.T, server *natstest.Server) worker {
	t.Helper()
	_, js := server.Connect()
	w := worker{routes: []stats.Route{busyRoute()}, space: store.NewSpace(js, "", 0)}
	letters, err := deadletter.Open(t.Context(), w.space, deadletter.Limits{})
	if err != nil {
		t.Fatal(err)
	}
	letter := deadletter.Letter{Message: &message.Message{Subject: "a"}, Route: "old", RouteID: "old", Reason: message.ReasonRejected}
	if errs := letters.Put(t.Context(), []deadletter.Letter{letter}); errs != nil {
		t.Fatal(errs)
	}
	return w
}

func TestAnswersWithAndWithoutNATS(t *testing.T) {
	t.Parallel()
	server := natstest.Start(t)
	w := withDeadLetter(t, server)
	var text string
	natstest.Until(t, "a count of dead letters", func() bool {
		_, text = request(w, "GET", "/metrics")
		return strings.Contains(text, `shaper_dead_letters{route="old"} 1`)
	})
	wantAll(t, text, `shaper_dead_letters{route="sms"} 0`)

	_, text = request(w, "GET", "/api/dead-letters")
	wantAll(t, text, `"old":{"total":1,"uncounted":0,"causes":[{"reason":"rejected","text":"","count":1}]}`)

	server.Stop()
	_, text = request(w, "GET", "/metrics")
	wantAll(t, text, `shaper_backlog{route="sms"} 1200`)
	wantNone(t, text, "shaper_dead_letters")
	_, text = request(w, "GET", "/api/status")
	var o overview.Overview
	if err := json.Unmarshal([]byte(text), &o); err != nil || len(o.Problems) == 0 || len(o.Routes) != 1 || o.Routes[0].Backlog != 1200 ||
		o.DeadLetters != nil || o.Routes[0].DeadLetters != nil {
		t.Errorf("with NATS away: %s %v", text, err)
	}
}
