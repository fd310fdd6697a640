package lease

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

// ensureGate decides whether a new bucket may be used at once. A bucket that was deleted or purged
// looks like a first start, yet its holders may be valid for another term. So the gate starts open
// only if the namespace itself is new, and nobody listens for a roll call. Every member that has been
// in a bucket listens, even if it is too slow to answer.
func (m *Member) ensureGate(ctx context.Context, b *bucket) error {
	ctx, cancel := context.WithTimeout(ctx, 2*m.timing.request)
	defer cancel()
	subject := m.space.Subject("leases", "rollcall")
	_, revision, err := b.get(ctx, gateKey)
	if err != nil {
		return err
	}
	if revision == 0 {
		open := m.rollCall == nil && m.namespaceIsNew(ctx) && m.nobodyListens(ctx, subject)
		if _, err := b.swap(ctx, gateKey, record{Open: open}, 0); err != nil && !store.IsConflict(err) {
			return err
		}
	}
	if m.rollCall == nil {
		m.rollCall, err = m.space.Conn().Subscribe(subject, func(msg *nats.Msg) { _ = msg.Respond(nil) })
	}
	return err
}

func (m *Member) nobodyListens(ctx context.Context, subject string) bool {
	ctx, cancel := context.WithTimeout(ctx, m.timing.request/2)
	defer cancel()
	_, err := m.space.Conn().RequestWithContext(ctx, subject, nil)
	return errors.Is(err, nats.ErrNoResponders)
}

// namespaceIsNew reports whether the first stream that a worker creates is missing, or was created
// within the last term. An older namespace may have a holder that is cut off and misses the roll call.
func (m *Member) namespaceIsNew(ctx context.Context) bool {
	first, err := m.space.JS.Stream(ctx, m.space.StateStream().Config.Name)
	if err != nil {
		return errors.Is(err, jetstream.ErrStreamNotFound)
	}
	info := first.CachedInfo()
	return info.TimeStamp.Sub(info.Created) < m.timing.term
}
