package journal

import (
	"context"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
)

// CallLog is where the workers that have held a route tell each other about calls that outlast a
// handover. Unlike a Journal it takes any number of writers. Package handover has its records.
type CallLog struct {
	stream  store.Stream
	subject string
}

// CallLog returns a route's log.
func (s *Store) CallLog(routeID string) CallLog {
	return CallLog{s.stream, s.subject("calls." + routeID)}
}

// MaxRecord is the most bytes in a record.
func (l CallLog) MaxRecord() int { return l.stream.Room() }

// Append stores a record. After an error it may be stored even so.
func (l CallLog) Append(ctx context.Context, record []byte) error {
	return l.stream.Publish(ctx, []*nats.Msg{store.NewMsg(l.subject, record)})[0].Err
}

// Read visits in order the records that come after a position.
func (l CallLog) Read(ctx context.Context, after uint64, visit func(position uint64, record []byte) error) error {
	return l.stream.Scan(ctx, l.subject, after+1, 0, func(batch []*store.Stored) error {
		for _, m := range batch {
			if err := visit(m.Sequence, m.Data); err != nil {
				return err
			}
		}
		return nil
	})
}

// Trim removes the records up to and including a position.
func (l CallLog) Trim(ctx context.Context, last uint64) error {
	_, err := l.stream.Purge(ctx, l.subject, last)
	return err
}

// Remove removes all records.
func (l CallLog) Remove(ctx context.Context) error { return l.stream.Remove(ctx, l.subject) }
