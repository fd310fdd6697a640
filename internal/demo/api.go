package demo

import (
	"net/http"
	"slices"
	"sync"
	"time"
)

// limitedAPI accepts limit calls to each path in any second, and answers the rest with 429. It
// shares no code with the worker's limits, so that it is a real check on them.
type limitedAPI struct {
	limit int

	mu    sync.Mutex
	paths map[string]calls
}

// calls is when calls arrived, oldest first.
type calls struct{ accepted, refused []time.Time }

func newLimitedAPI(limit int) *limitedAPI {
	return &limitedAPI{limit: limit, paths: map[string]calls{}}
}

func (a *limitedAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !a.admit(r.URL.Path, time.Now) {
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
	}
}

func (a *limitedAPI) admit(path string, clock func() time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	c, now := a.paths[path], clock()
	ok := len(c.accepted) < a.limit || now.Sub(c.accepted[len(c.accepted)-a.limit]) >= time.Second
	if ok {
		c.accepted = append(c.accepted, now)
	} else {
		c.refused = append(c.refused, now)
	}
	a.paths[path] = c
	return ok
}

func (a *limitedAPI) seen(path string) calls {
	a.mu.Lock()
	defer a.mu.Unlock()
	return calls{slices.Clone(a.paths[path].accepted), slices.Clone(a.paths[path].refused)}
}
