package deadletter

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

// Limits bound the dead letters. At MaxBytes new letters are refused; old ones go only by MaxAge.
type Limits struct {
	// MaxAge is how long a letter is kept. Zero is for ever.
	MaxAge time.Duration
	// MaxBytes is 1 GiB if zero.
	MaxBytes int64
}

const (
	defaultMaxBytes = 1 << 30
	// safeGap is more than workers can store between two requests.
	safeGap = 128 << 20
	// refuseAll is a max_msg_size that no letter meets.
	refuseAll = 1
)

// fit creates or updates a stream, and returns it with the limits that it got. NATS reserves a
// stream's max_bytes, so where there is less room than that, the size is halved until it fits.
func fit(ctx context.Context, stream store.Stream, limits Limits) (store.Stream, error) {
	stream.Config.MaxAge, stream.Config.MaxBytes = limits.MaxAge, limits.MaxBytes
	for {
		err := apply(ctx, stream)
		if !store.IsTooLarge(err) || stream.Config.MaxBytes < store.LeastMaxBytes {
			return stream, err
		}
		stream.Config.MaxBytes /= 2
	}
}

// apply gives a stream the limits in its Config, if they leave room for other streams.
func apply(ctx context.Context, stream store.Stream) error {
	want := stream.Config
	// Asking for a quarter more first shows that there is room to spare.
	stream.Config.MaxBytes += min(want.MaxBytes/4, defaultMaxBytes)
	handle, err := stream.Ensure(ctx)
	if err != nil {
		return err
	}
	info := handle.CachedInfo()
	update := func(change func(*jetstream.StreamConfig)) error {
		cfg := info.Config
		// Given no duplicate window, the server picks the longest that max_age and its own limit allow.
		cfg.Duplicates = 0
		change(&cfg)
		updated, err := stream.JS.UpdateStream(ctx, cfg)
		if err != nil {
			return fmt.Errorf("setting the limits of stream %s: %w", cfg.Name, err)
		}
		info = updated.CachedInfo()
		return nil
	}
	switch have := info.Config; {
	case have.MaxBytes == want.MaxBytes:
		if have.MaxAge == want.MaxAge && have.MaxMsgSize != refuseAll {
			return nil
		}
	case have.MaxBytes > 0 && have.MaxBytes < want.MaxBytes:
		err = update(func(cfg *jetstream.StreamConfig) { cfg.MaxBytes = stream.Config.MaxBytes })
	}
	// A max_bytes below what is stored would delete letters, so the stream refuses new letters while it
	// is measured.
	if err == nil && info.Config.MaxBytes != want.MaxBytes && want.MaxBytes-int64(info.State.Bytes) < safeGap {
		err = update(func(cfg *jetstream.StreamConfig) { cfg.MaxMsgSize = refuseAll })
	}
	if err != nil {
		return err
	}
	// The stream must take letters again, even if this worker is stopping.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	return update(func(cfg *jetstream.StreamConfig) {
		cfg.MaxBytes = max(want.MaxBytes, int64(info.State.Bytes))
		cfg.MaxAge, cfg.MaxMsgSize = want.MaxAge, -1
	})
}
