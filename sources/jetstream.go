package sources

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/shaper"
)

// Deliver says where a new route starts in its stream.
type Deliver string

// The zero Deliver is DeliverAll, except that it is refused where that could send history again.
const (
	DeliverAll Deliver = "all"
	DeliverNew Deliver = "new"
)

// Defaults of the fields that are left zero.
const (
	DefaultAckWait  = 30 * time.Second
	DefaultMaxBytes = 256 << 20
)

// JetStream reads a stream through a durable pull consumer.
type JetStream struct {
	// Subjects must all be in one stream. With none, the route reads all of Stream or Consumer.
	Subjects []string
	// Stream names the stream, which is then created if it is missing. By default it is found by
	// subject.
	Stream string
	// Consumer names an existing consumer to bind to. By default the route has its own.
	Consumer string
	// Deliver only matters when the route's consumer is first created.
	Deliver Deliver
	// AckWait is how long the server waits for a sign of life before it sends a message again.
	AckWait time.Duration
	// CreateStream allows a stream to be created although Stream is empty.
	CreateStream bool
}

// Prepare finds or creates the stream, and the route's consumer in it.
func (s JetStream) Prepare(ctx context.Context, env shaper.Env) error {
	b, err := bind(s, env)
	if err != nil {
		return err
	}
	return explain(env.Conn, b.prepare(ctx))
}

// Open applies changed Subjects and AckWait to the route's consumer, takes back what an earlier
// Reader left without an ack, and starts reading.
func (s JetStream) Open(ctx context.Context, env shaper.Env, stored []byte) (shaper.Reader, error) {
	b, err := bind(s, env)
	if err != nil {
		return nil, err
	}
	past, err := decodeMark(stored)
	if errors.Is(err, errDamagedMark) {
		b.log.Warn("the record of the route's progress is damaged, so some messages may be sent again", zap.Error(err))
	} else if err != nil {
		return nil, setupf("the record of the route's progress cannot be read: %w", err)
	}
	r, err := openStream(ctx, b, past)
	if setup, ok := errors.AsType[*shaper.SetupError](err); ok && stored != nil && errors.Is(err, errMissing) {
		return nil, setup.Err // The route has run, so what it reads was deleted and may come back.
	} else if err != nil {
		return nil, explain(env.Conn, err)
	}
	return r, nil
}

// MemoryLimit is 0, since the stream stores the messages.
func (JetStream) MemoryLimit() int64 { return 0 }
