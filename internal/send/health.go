package send

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/stats"
)

// A worker waits out an outage for ever, but a person at a shell wants an end. These say how long the API
// may fail every call. An API that has not worked in this run is more likely misconfigured than down.
const (
	giveUpOnCredentials = 2 * time.Second
	giveUpAtStart       = 10 * time.Second
	giveUpMidway        = 5 * time.Minute
)

// apiHealth wraps a sink to see its answers, and decides when a job should give up.
type apiHealth struct {
	shaper.Sink

	mu sync.Mutex
	// failures counts the calls that have failed in a row, and last has the status and detail of the latest.
	failures int
	last     shaper.Answer

	// failingSince is when verdict first saw the present trouble, and settledThen how many items were settled.
	failingSince time.Time
	settledThen  int64
}

// Open implements shaper.Sink.
func (h *apiHealth) Open(ctx context.Context, env shaper.Env, done func(...*shaper.Call)) (shaper.Sender, error) {
	return h.Sink.Open(ctx, env, func(calls ...*shaper.Call) {
		h.note(calls)
		done(calls...)
	})
}

// note counts the calls that have failed since the last call that did not.
func (h *apiHealth) note(calls []*shaper.Call) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, call := range calls {
		switch a := call.Answer; a.Outcome {
		case shaper.Failed, shaper.Outage:
			h.failures++
			h.last = shaper.Answer{Status: a.Status, Detail: a.Detail}
		case shaper.Unsent:
		default:
			h.failures, h.last = 0, shaper.Answer{}
		}
	}
}

func (h *apiHealth) lastFailure() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.last.Detail
}

// verdict returns an error once the job should give up. limit is how long the API may fail every call. If it is
// zero, one of the giveUp constants applies.
func (h *apiHealth) verdict(p Progress, limit time.Duration, now time.Time) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	outage := p.inOutage()
	if !outage && h.failures == 0 || p.Settled() != h.settledThen || h.failingSince.IsZero() {
		h.failingSince, h.settledThen = now, p.Settled()
		return nil
	}
	unauthorised := h.last.Status == http.StatusUnauthorized || h.last.Status == http.StatusForbidden && p.Delivered == 0
	// Once the API has delivered something, a few items that keep failing are left to use up their attempts.
	neverWorked := p.Delivered == 0 && (p.Route.State == stats.StateRetrying || h.failures >= 3)
	if !outage && (p.Route.InFlight > 0 || !unauthorised && !neverWorked) {
		return nil
	}
	switch {
	case limit > 0:
	case p.Delivered > p.DeliveredEarlier:
		limit = giveUpMidway
	case unauthorised:
		limit = giveUpOnCredentials
	default:
		limit = giveUpAtStart
	}
	switch {
	case now.Sub(h.failingSince) < limit:
		return nil
	case unauthorised:
		return fmt.Errorf("the API does not accept the credentials: %s", h.last.Detail)
	}
	return fmt.Errorf("the API has failed every call for %s: %s", term.Duration(limit), p.cause())
}

// inOutage reports whether the API is down for all that is left to send.
func (p Progress) inOutage() bool {
	lines := p.Route.LinesIn
	return p.Route.State == stats.StateOutage || lines.Outage > 0 && lines.Sound+lines.Throttled == 0
}

// cause says how calls are failing. A failure to connect never reaches the sink's done function, so it is taken
// from the worker's HeldBy, which has it in brackets.
func (p Progress) cause() string {
	heldBy := p.Route.HeldBy
	if open, end := strings.Index(heldBy, "("), strings.LastIndex(heldBy, ")"); p.inOutage() && 0 <= open && open < end {
		return heldBy[open+1 : end]
	}
	return cmp.Or(p.LastFailure, heldBy)
}
