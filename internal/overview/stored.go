package overview

import (
	"cmp"
	"context"
	"strings"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/term"
)

// Stored is what shaper keeps in NATS for one route, dead letters aside.
type Stored struct {
	// Consumers has shaper's own consumers. There is more than one only if the route has changed streams.
	Consumers     []consumer.Info
	ParkedRecords uint64
	// Journal is set if the route has budgets or progress.
	Journal bool
	Orders  control.Orders
}

// Backlog counts the messages that wait in the route's stream.
func (s *Stored) Backlog() uint64 {
	var backlog uint64
	for _, c := range s.Consumers {
		backlog += c.Backlog
	}
	return backlog
}

// Parked says how many messages are parked. NATS counts only the records that they are packed in.
func (s *Stored) Parked() string {
	return "up to " + term.Plural(s.ParkedRecords*stored.PerRecord, "parked message")
}

// ReadStored returns what NATS holds for each route ID, removed routes too.
func ReadStored(ctx context.Context, space store.Space) (map[string]*Stored, error) {
	consumers, err := consumer.List(ctx, space)
	if err != nil {
		return nil, err
	}
	parked, parkedErr := parking.Look(space).Routes(ctx)
	journals, journalsErr := journal.Look(space).Owners(ctx)
	orders, ordersErr := control.Read(ctx, space)
	if err := cmp.Or(parkedErr, journalsErr, ordersErr); err != nil {
		return nil, err
	}

	all := map[string]*Stored{}
	of := func(id string) *Stored {
		if all[id] == nil {
			all[id] = &Stored{}
		}
		return all[id]
	}
	for _, c := range consumers {
		s := of(c.RouteID)
		s.Consumers = append(s.Consumers, c)
	}
	for id, records := range parked {
		of(id).ParkedRecords = records
	}
	for owner := range journals {
		if id, ok := strings.CutPrefix(owner, control.RouteOwner("")); ok {
			of(id).Journal = true
		}
	}
	for owner, o := range orders {
		if id, ok := strings.CutPrefix(owner, control.RouteOwner("")); ok {
			of(id).Orders = o
		}
	}
	return all, nil
}
