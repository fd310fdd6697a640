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

// ask sends the workers a status request with the given header, and returns own followed by their
// answers, one for each worker. workerOf names an answer's worker, and is empty for an own that no
// worker made.
//
// It waits for each expected worker whose heartbeat is fresh, and for at least one worker, because a live
// worker has no heartbeat where JetStream is missing or full.
func ask[T any](ctx context.Context, space store.Space, header nats.Header, own T, workerOf func(T) string, expected []lease.Worker) ([]T, error) {
	answers, names := []T{own}, []string{workerOf(own)}
	nc := space.Conn()
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	if err == nil {
		defer inbox.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
		err = nc.PublishMsg(&nats.Msg{Subject: space.Subject("status"), Reply: inbox.Subject, Header: header})
	}
	if err != nil {
		return answers, fmt.Errorf("asking the workers: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var unreadable error
	awaited := func(w lease.Worker) bool { return !w.Stale && !slices.Contains(names, w.Name) }
	for {
		queued, _, _ := inbox.Pending()
		if queued <= 0 && names[len(names)-1] != "" && !slices.ContainsFunc(expected, awaited) {
			return answers, unreadable
		}
		msg, err := inbox.NextMsgWithContext(ctx)
		if errors.Is(err, nats.ErrNoResponders) || errors.Is(err, context.DeadlineExceeded) {
			if denial := store.ParseDenial(nc, nc.LastError()); denial != nil && denial.Subject == space.Subject("status") {
				return answers, fmt.Errorf("asking the workers: %w", denial)
			}
			return answers, unreadable
		} else if err != nil {
			return answers, fmt.Errorf("asking the workers: %w", err)
		}
		var answer T
		if err := json.Unmarshal(msg.Data, &answer); err != nil {
			unreadable = fmt.Errorf("an answer on %s is no worker's status: %w", space.Subject("status"), err)
		} else if name := workerOf(answer); name != "" && !slices.Contains(names, name) {
			answers, names = append(answers, answer), append(names, name)
		}
	}
}

func answered(reports []stats.Worker, worker string) bool {
	return slices.ContainsFunc(reports, func(r stats.Worker) bool { return r.Worker == worker })
}
