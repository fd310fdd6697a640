package shaper

import (
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/stored"
)

// orderQueue carries out the operators' orders that happen once, and then takes them off the record.
// Orders that stay in force, such as pauses and rates, are part of the scheduler's policy instead.
type orderQueue struct {
	runner *runner
	purges []control.Purge // not finished yet
	resets []control.Reset // carried out, and still on record
	// cancels has the orders to drop single messages. None is taken off the record before retireAt.
	cancels  map[stored.Identity]*cancellation
	retireAt schedule.Instant
}

// setLocked takes the route's orders as they are now recorded.
func (q *orderQueue) setLocked(orders control.Orders, now schedule.Instant) {
	q.setCancelsLocked(orders.Cancels, now)
	q.purges = slices.Clone(orders.Purges)
	q.purgeLocked(now)
	for _, reset := range orders.Resets {
		if !slices.ContainsFunc(q.resets, reset.Equal) {
			q.runner.route.Reset(keyOf(reset.Key), now)
			go q.removeFromRecord(func(o *control.Orders) { o.RemoveReset(reset) })
		}
	}
	q.resets = orders.Resets
}

// purgeLocked goes on with the purges. It is called again each second until all are finished.
func (q *orderQueue) purgeLocked(now schedule.Instant) {
	r := q.runner
	q.purges = slices.DeleteFunc(q.purges, func(p control.Purge) bool {
		done := r.route.Purges().Purge(keyOf(p.Key), p.Before, now) && r.attached
		if done {
			go q.removeFromRecord(func(o *control.Orders) { o.RemovePurge(p) })
		}
		return done
	})
}

func (q *orderQueue) removeFromRecord(remove func(*control.Orders)) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	r := q.runner
	if err := r.worker.backend.control.Change(ctx, r.leases[0], remove); err != nil {
		r.log.Debug("an order that is done stays on record", zap.Error(err))
	}
}

// keyOf returns nil for an order that covers the whole route.
func keyOf(key *[]byte) *string {
	if key == nil {
		return nil
	}
	return new(string(*key))
}
