package admin

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/rules"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/stats"
)

// api answers the dashboard's questions in JSON. Only /api/status is a stable interface.
type api struct {
	source   Source
	gatherer overview.Gatherer
	letters  letterCounter
	// searches has an element for each search that is running.
	searches chan struct{}
}

var errNoConnection = errors.New("this worker has no connection to NATS")

func (a *api) register(mux *http.ServeMux) {
	mux.Handle("GET /api/status", inJSON(a.status))
	mux.Handle("GET /api/trend", inJSON(a.trend))
	mux.Handle("GET /api/dead-letters", inJSON(a.deadLetters))
	a.registerSearches(mux)
}

// inJSON serves what find returns, or 503 with its error as text.
func inJSON[T any](find func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		found, err := find(r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(found) // It fails only if the client has gone.
	}
}

// space is Source.Space for a request that asks the other workers or reads the history. A worker need not
// be allowed to do either.
func (a *api) space() (store.Space, bool) {
	space, connected := a.source.Space()
	if connected {
		history := space.Name("history")
		store.MayBeDenied(space.Subject("status"), space.API("STREAM.MSG.GET."+history), space.API("DIRECT.GET."+history))
	}
	return space, connected
}

func (a *api) status(r *http.Request) (overview.Overview, error) {
	space, connected := a.space()
	if !connected {
		return overviewWithoutAnswers(overview.Alone(a.source.Status())), nil
	}
	return overviewWithoutAnswers(a.gatherer.Gather(r.Context(), space, a.source.Status())), nil
}

func (a *api) trend(r *http.Request) ([]stats.Point, error) {
	routeID := r.FormValue("route")
	own := a.source.Trend(routeID)
	space, connected := a.space()
	if !connected || !rules.Name.MatchString(routeID) {
		return own.Points, nil
	}
	return a.gatherer.Trend(r.Context(), space, routeID, own), nil
}

func (a *api) deadLetters(r *http.Request) (letterReport, error) {
	space, connected := a.source.Space()
	if !connected {
		return letterReport{}, errNoConnection
	}
	return a.letters.count(r.Context(), space)
}
