package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

// Limits bound the history. The oldest events make way for new ones.
type Limits struct {
	// Off stops recording. What is stored stays until it is too old.
	Off bool
	// MaxAge is three days if zero.
	MaxAge time.Duration
	// MaxBytes is 256 MiB if zero.
	MaxBytes int64
}

const (
	defaultMaxAge   = 72 * time.Hour
	defaultMaxBytes = 256 << 20
	// The free storage is divided by these numbers to bound the history: by defaultShare unless the user has
	// chosen MaxBytes.
	defaultShare, chosenShare = 16, 2
	// writeUpTo is the percentage of the storage at which history stops. Parking goes on to 90.
	writeUpTo = 80
	// leastBytes is the smallest history that is worth a stream.
	leastBytes = 64 << 10
)

var (
	errNoRoom   = fmt.Errorf("JetStream has too little free storage, and what is past %d%% is kept for the routes", writeUpTo)
	errNoStream = errors.New("the account has no stream to spare: raise its max_streams")
)

// The second token of the stream's subjects. Records and indexes have their segment's ID as the third.
const (
	recordsToken = "records"
	indexToken   = "index"
	gapToken     = "gap"
)

func streamOf(space store.Space) store.Stream {
	stream := space.Stream("history", "shaper: what became of each message", version)
	stream.Config.Discard = jetstream.DiscardOld
	return stream
}

// freeRoom returns how many bytes, up to most, may be stored before the storage is too full for history.
func freeRoom(ctx context.Context, stream store.Stream, most int64) int64 {
	// A Gauge needs a stream that exists, and the history's may not exist yet.
	parked := stream.ParkedStream()
	return store.Gauge{Stream: parked, Percent: writeUpTo, AskCluster: true}.Free(ctx, 1, most-1)
}

// ensureStream creates or updates the stream, and returns it with the limits that it got.
func ensureStream(ctx context.Context, space store.Space, limits Limits) (store.Stream, error) {
	stream := streamOf(space)
	var have *jetstream.StreamInfo
	switch handle, err := space.JS.Stream(ctx, stream.Config.Name); {
	case err == nil:
		have = handle.CachedInfo()
	case !errors.Is(err, jetstream.ErrStreamNotFound):
		return stream, err
	}
	census, err := space.ParkedStream().Census(ctx, "")
	if err != nil {
		return stream, err
	}
	// History gets as many copies as the other streams could have.
	stream.Replicas = cmp.Or(census.Replicas, stream.Replicas)
	asked, share := int64(defaultMaxBytes), int64(defaultShare)
	if limits.MaxBytes > 0 {
		asked, share = max(min(limits.MaxBytes, 1<<50), leastBytes), chosenShare
	}
	stream.Config.MaxAge = cmp.Or(limits.MaxAge, defaultMaxAge)
	stream.Config.MaxBytes = freeRoom(ctx, stream, asked*share) / share
	if have != nil {
		return stream, resize(ctx, &stream, have.Config, asked)
	}
	if err := checkStreamQuota(ctx, space, stream.Replicas); err != nil {
		return stream, err
	}
	for stream.Config.MaxBytes >= leastBytes {
		if _, err := stream.Ensure(ctx); !store.IsTooLarge(err) {
			return stream, err
		}
		stream.Config.MaxBytes /= 2
	}
	return stream, errNoRoom
}

// resize gives an existing stream its limits. It shrinks the stream only to the size that was asked for.
func resize(ctx context.Context, stream *store.Stream, have jetstream.StreamConfig, asked int64) error {
	want := &stream.Config
	want.MaxBytes = max(min(max(want.MaxBytes, have.MaxBytes), asked), leastBytes)
	if _, err := stream.Ensure(ctx); err != nil {
		return err
	}
	for want.MaxAge != have.MaxAge || want.MaxBytes != have.MaxBytes {
		update := have
		// Given no duplicate window, the server picks the longest that max_age allows.
		update.MaxAge, update.MaxBytes, update.Duplicates = want.MaxAge, want.MaxBytes, 0
		_, err := stream.JS.UpdateStream(ctx, update)
		if !store.IsTooLarge(err) || want.MaxBytes <= have.MaxBytes {
			return err
		}
		want.MaxBytes = have.MaxBytes
	}
	return nil
}

// checkStreamQuota keeps history from taking the account's last stream, which a very large dead letter
// or a new route may need.
func checkStreamQuota(ctx context.Context, space store.Space, replicas int) error {
	account, err := space.JS.AccountInfo(ctx)
	if err != nil {
		return err
	}
	if tier, _ := store.TierOf(account, replicas); tier.Limits.MaxStreams > 0 && tier.Limits.MaxStreams-tier.Streams < 2 {
		return errNoStream
	}
	return nil
}
