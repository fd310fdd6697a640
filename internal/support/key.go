package support

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/shaper"
)

// KeyStatus is what waits for one key and why, and what the key has left to spend.
type KeyStatus struct {
	Route string `json:"route"`
	Key   string `json:"key"`
	// Running says that a worker answered for the route.
	Running bool `json:"running"`
	// Waiting leaves out what is in flight. Unless WaitingExact, there may be more.
	Waiting           int64            `json:"waiting"`
	WaitingExact      bool             `json:"waiting_exact"`
	InFlight          int              `json:"in_flight"`
	OldestWaitSeconds float64          `json:"oldest_wait_seconds"`
	HeldBy            string           `json:"held_by,omitempty"`
	Budgets           []inquiry.Budget `json:"budgets"`
	Notes             []string         `json:"notes,omitempty"`
}

// countTimeout bounds the counting of a key's messages in a long backlog.
const countTimeout = 2 * time.Second

// Key describes the key of a line, or of a limit.
func (d Desk) Key(ctx context.Context, route shaper.Route, key string) (KeyStatus, error) {
	status := KeyStatus{Route: route.Name, Key: key, Budgets: []inquiry.Budget{}}
	a, err := d.ask(ctx, route, inquiry.Question{Selection: selectKey(&key), Sync: true})
	switch {
	case a != nil:
		k := a.Key
		status.Running, status.Waiting, status.WaitingExact, status.InFlight = true, k.Waiting, k.Complete, k.InFlight
		status.OldestWaitSeconds, status.HeldBy, status.Budgets = k.Oldest.Seconds(), k.HeldBy, append(status.Budgets, k.Budgets...)
	case err != nil && !errors.Is(err, errNoAnswer):
		return status, err
	default:
		if err == nil {
			status.HeldBy = noWorker
		}
		if err := d.addStoredBudgets(ctx, route, &status); err != nil {
			return status, err
		}
	}
	// Limits may have different kinds of key, such as a tenant and a region. If one limit has seen this key, the
	// key is of that limit's kind, and its untouched budgets of the other kinds would only confuse.
	if slices.ContainsFunc(status.Budgets, func(b inquiry.Budget) bool { return b.Used && b.KeyTemplate != "" && b.Key == key }) {
		status.Budgets = dropUnusedBudgets(status.Budgets, key)
	}
	if status.WaitingExact {
		return status, nil
	}
	return status, d.countWaiting(ctx, route, &status)
}

// dropUnusedBudgets leaves out the key's budgets under each key template for which no limit has seen the key.
func dropUnusedBudgets(budgets []inquiry.Budget, key string) []inquiry.Budget {
	known := map[string]bool{"": true}
	for _, b := range budgets {
		known[b.KeyTemplate] = known[b.KeyTemplate] || b.Used
	}
	return slices.DeleteFunc(budgets, func(b inquiry.Budget) bool { return b.Key == key && !known[b.KeyTemplate] })
}

// countWaiting searches for the messages that the key's line does not have yet, or that are in other lines.
func (d Desk) countWaiting(ctx context.Context, route shaper.Route, status *KeyStatus) error {
	s := search{desk: d, route: route, countAll: true, timeout: countTimeout, Question: inquiry.Question{Selection: selectKey(&status.Key), Limit: 1}}
	f, err := s.run(ctx)
	if err != nil {
		return err
	}
	counted := int64(max(f.total-len(s.isBusy), 0))
	if f.partial {
		counted = max(counted, status.Waiting)
	}
	status.Waiting, status.WaitingExact, status.InFlight, status.Notes = counted, !f.partial, len(s.isBusy), append(status.Notes, f.Notes...)
	if len(f.Messages) == 0 || counted == 0 {
		return nil
	}
	oldest := &f.Messages[0]
	status.OldestWaitSeconds = max(status.OldestWaitSeconds, time.Since(oldest.Time).Seconds())
	if status.HeldBy == "" {
		d.addHeldBy(ctx, route, f.Messages)
		status.HeldBy = oldest.HeldBy
	}
	if status.HeldBy == "" && !oldest.Due.IsZero() {
		status.HeldBy = "its oldest message is not due until " + oldest.Due.UTC().Format(time.RFC3339)
	}
	return nil
}

// addStoredBudgets reads the budgets from the journals, as the next worker will find them.
func (d Desk) addStoredBudgets(ctx context.Context, route shaper.Route, status *KeyStatus) error {
	classifier, err := Classifier(route)
	if err != nil || len(route.Limits) == 0 || !d.hasJetStream(ctx) {
		return err
	}
	now := budget.Instant(time.Now().UnixNano())
	sets, ownLimits := map[string]*budget.Set{}, 0
	for i, limit := range route.Limits {
		owner, index := control.RouteOwner(idOf(route)), ownLimits
		if limit.Shared {
			owner, index = control.SharedOwner(limit.Name), 0
		} else {
			ownLimits++
		}
		if sets[owner] == nil {
			state, err := d.loadState(ctx, owner)
			if err != nil {
				return err
			}
			if err := state.Resume(state.Budgets.Limits(), now); err != nil {
				return err
			}
			sets[owner] = state.Budgets
		}
		b := inquiry.Budget{Limit: cmp.Or(limit.Name, strconv.Itoa(i+1)), Algorithm: string(limit.Kind), KeyTemplate: limit.Key, Shared: limit.Shared}
		if limit.Key != "" {
			b.Key = table.ShortKey(classifier.BudgetKey(limit.Key, status.Key))
		}
		switch limits := sets[owner].Limits(); {
		case index >= len(limits) || limits[index].Key != limit.Key || limits[index].Config.Kind != limit.Kind:
			b.Unknown = "no worker has run this limit yet"
		case limit.Lookup != shaper.LimitLookup{}:
			b.Unknown = "only a running worker knows what the lookup allows"
		default:
			b = inquiry.BudgetOf(b.Limit, sets[owner].Limiter(index), b.Key, now)
		}
		status.Budgets = append(status.Budgets, b)
	}
	status.Notes = append(status.Notes, "The budgets are as the last worker left them, under its rates.")
	return nil
}
