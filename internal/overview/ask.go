package overview

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/stats"
)

// ask adds the workers' answers to reports. It waits for each worker with a fresh heartbeat, and
// for at least one: with no JetStream, or a full one, a live worker has none.
func ask(ctx context.Context, space store.Space, reports []stats.Worker, expected []lease.Worker) ([]stats.Worker, error) {
	nc := space.Conn()
	answers, err := nc.SubscribeSync(nc.NewInbox())
	if err == nil {
		defer answers.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
		err = nc.PublishRequest(space.Subject("status"), answers.Subject, nil)
	}
	if err != nil {
		return reports, fmt.Errorf("asking the workers: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var unreadable error
	awaited := func(w lease.Worker) bool { return !w.Stale && !answered(reports, w.Name) }
	for {
		queued, _, _ := answers.Pending()
		if queued <= 0 && reports[len(reports)-1].Worker != "" && !slices.ContainsFunc(expected, awaited) {
			return reports, unreadable
		}
		answer, err := answers.NextMsgWithContext(ctx)
		if errors.Is(err, nats.ErrNoResponders) || errors.Is(err, context.DeadlineExceeded) {
			return reports, unreadable
		} else if err != nil {
			return reports, fmt.Errorf("asking the workers: %w", err)
		}
		var report stats.Worker
		if err := json.Unmarshal(answer.Data, &report); err != nil {
			unreadable = fmt.Errorf("an answer on %s is no worker's status: %w", space.Subject("status"), err)
		} else if report.Worker != "" && !answered(reports, report.Worker) {
			reports = append(reports, report)
		}
	}
}

func answered(reports []stats.Worker, worker string) bool {
	return slices.ContainsFunc(reports, func(r stats.Worker) bool { return r.Worker == worker })
}
