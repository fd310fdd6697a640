package sources

import (
	"context"
	"time"
)

// askInterval is the time between two questions to a cluster that has not answered the first.
const askInterval = time.Second

// awaitLeaders returns once the cluster, the stream and the consumer answer, even if with an error.
//
// NATS ignores a request that arrives during an election. Without this wait, a Reader would sit out
// that request's timeout, and send no ack, while its route is sending again.
func (r *streamReader) awaitLeaders(ctx context.Context) error {
	return askUntilAnswered(ctx, func(ctx context.Context) {
		r.isUnlisted(ctx, r.stream)
		_, _ = r.space.JS.Stream(ctx, r.stream)
		_, _ = r.consumerInfo(ctx, r.stream)
	})
}

// askUntilAnswered calls ask every askInterval until a call returns, for requestTimeout at most.
// Earlier calls go on meanwhile, so a server that is only slow is heard too.
func askUntilAnswered(ctx context.Context, ask func(context.Context)) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	answered := newSignal()
	for {
		go func() {
			ask(ctx)
			answered.raise()
		}()
		select {
		case <-answered:
			return ctx.Err()
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(askInterval):
		}
	}
}
