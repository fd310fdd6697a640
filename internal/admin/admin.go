// Package admin serves a worker's read-only HTTP listener: probes, metrics, status and the
// dashboard. Nothing that it serves holds a message body or a secret.
//
// Start at [Handler], which reports on a [Source]. [RequireHost] keeps other sites' pages out.
package admin

import (
	"embed"
	"fmt"
	"io/fs"
	"net/http"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/stats"
)

//go:embed dashboard
var embedded embed.FS

// contentPolicy lets the dashboard load its own files and nothing else, and makes the browser refuse
// to turn any string into HTML.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// Source is the worker that a Handler reports on. Its methods are called from any goroutine.
type Source interface {
	// Healthy returns nil, or a fault that restarting the process would mend. It never blocks.
	Healthy() error
	// Ready returns nil, or why the worker is not ready.
	Ready() error
	// Status returns the worker's report, and Trend its part of a route's last hour.
	Status() stats.Worker
	Trend(routeID string) stats.Trend
	// Routes returns those of the file that is in force.
	Routes() []shaper.Route
	// ConfigValid is false while the file on disk has a mistake, so that the worker runs an earlier version.
	ConfigValid() bool
	// DroppedLogLines counts the lines that the log could not take.
	DroppedLogLines() uint64
	// Space returns false while there is no connection to NATS. The server need not have JetStream.
	Space() (store.Space, bool)
}

// Handler answers GET and HEAD, and no other method. The version is shaper's, for the metrics.
func Handler(source Source, version string) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", probe(source.Healthy, "ok"))
	mux.Handle("GET /readyz", probe(source.Ready, "ready"))
	mux.Handle("GET /metrics", metricsHandler(source, version))
	(&api{source: source, searches: make(chan struct{}, searchesAtOnce)}).register(mux)
	dashboard, _ := fs.Sub(embedded, "dashboard") // The name is valid.
	mux.Handle("GET /", http.FileServerFS(dashboard))

	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		mux.ServeHTTP(w, r)
	})
}

// probe answers 200 with the given word while check passes, and otherwise 503 with the reason.
func probe(check func() error, word string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, word)
	}
}
