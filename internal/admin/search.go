package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/shaper"
)

const (
	// A search may read a whole backlog, so only searchesAtOnce run together, each for up to searchTimeout.
	searchesAtOnce = 4
	searchTimeout  = 6 * time.Second
	listedMessages = 20
)

// question is what a search is about. route and key are set only for a question about a key.
type question struct {
	desk  support.Desk
	route shaper.Route
	key   string
	id    string
}

// search makes a handler of a function that answers a question.
func search[T any](a *api, answer func(context.Context, question) (T, error)) http.HandlerFunc {
	return inJSON(func(r *http.Request) (found T, err error) {
		space, connected := a.space()
		if !connected {
			return found, errNoConnection
		}
		q := question{desk: support.Desk{Space: space, Routes: a.source.Routes()}, key: r.FormValue("key"), id: r.FormValue("id")}
		if q.id == "" {
			route, known := q.desk.Route(r.FormValue("route"))
			if !known {
				return found, fmt.Errorf("this worker's file has no route %.80q", r.FormValue("route"))
			}
			q.route = route
		}
		ctx, cancel := context.WithTimeout(r.Context(), searchTimeout)
		defer cancel()
		select {
		case a.searches <- struct{}{}:
			defer func() { <-a.searches }()
		case <-ctx.Done():
			return found, errors.New("the worker is busy with other searches")
		}
		found, err = answer(ctx, q)
		if errors.Is(err, context.DeadlineExceeded) {
			err = errors.New("NATS did not answer in time, or the worker lacks a permission that docs/guarantees.md lists")
		}
		return found, err
	})
}

func (a *api) registerSearches(mux *http.ServeMux) {
	mux.Handle("GET /api/trace", search(a, func(ctx context.Context, q question) (support.Report, error) {
		if q.id == "" {
			return support.Report{}, errors.New("no ID was given")
		}
		return reportWithoutAnswers(q.desk.Trace(ctx, q.id))
	}))
	mux.Handle("GET /api/history", search(a, func(ctx context.Context, q question) (support.Report, error) {
		return reportWithoutAnswers(q.desk.History(ctx, q.route, history.Filter{Key: &q.key, Limit: listedMessages}))
	}))
	mux.Handle("GET /api/queue", search(a, func(ctx context.Context, q question) (support.Report, error) {
		return reportWithoutAnswers(q.desk.Queue(ctx, q.route, &q.key, listedMessages))
	}))
	mux.Handle("GET /api/key", search(a, func(ctx context.Context, q question) (support.KeyStatus, error) {
		status, err := q.desk.Key(ctx, q.route, q.key)
		status.HeldBy = withoutAnswer(status.HeldBy)
		return status, err
	}))
}
