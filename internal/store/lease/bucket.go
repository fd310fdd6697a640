package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

// bucket reads and writes records. It goes below the KV API, which can neither read from the leader
// nor delete a key on the condition that it is missing.
type bucket struct {
	space  store.Space
	stream jetstream.Stream
	kv     jetstream.KeyValue
	prefix string        // of a key's subject
	keep   time.Duration // a tombstone's life
}

func bucketName(space store.Space) string { return space.Name("leases") }

// openBucket creates the bucket if it is missing.
func openBucket(ctx context.Context, space store.Space, keep time.Duration) (*bucket, error) {
	name := bucketName(space)
	b := &bucket{space: space, prefix: "$KV." + name + ".", keep: keep}
	var err error
	// A KV bucket's stream, but with no direct gets, which a follower that lags may answer.
	b.stream, err = space.EnsureStream(ctx, jetstream.StreamConfig{
		Name:              "KV_" + name,
		Description:       "shaper: which worker runs what",
		Subjects:          []string{b.prefix + ">"},
		MaxMsgsPerSubject: 1,
		Discard:           jetstream.DiscardNew,
		AllowRollup:       true,
		DenyDelete:        true,
		AllowMsgTTL:       true,
	}, format)
	if err != nil {
		return nil, err
	}
	b.kv, err = space.JS.KeyValue(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("bucket %s: %w", name, err)
	}
	return b, nil
}

// swap writes r if the key is at the given revision, where 0 means missing, and returns the new one.
func (b *bucket) swap(ctx context.Context, key string, r record, revision uint64) (uint64, error) {
	return b.put(ctx, key, r, jetstream.WithExpectLastSequencePerSubject(revision))
}

func (b *bucket) put(ctx context.Context, key string, r record, options ...jetstream.PublishOpt) (uint64, error) {
	msg := nats.NewMsg(b.prefix + key)
	if b.space.JS.Options().Domain != "" {
		msg.Subject = b.space.API(msg.Subject)
	}
	msg.Data = r.encode()
	if r.Gone {
		msg.Header.Set("KV-Operation", "DEL")
		options = append(options, jetstream.WithMsgTTL(b.keep))
	}
	ack, err := b.space.JS.PublishMsg(ctx, msg, append(options, jetstream.WithRetryAttempts(0))...)
	if err != nil {
		return 0, err
	}
	return ack.Sequence, nil
}

// get asks the stream's leader for a key. A missing one has revision 0.
func (b *bucket) get(ctx context.Context, key string) (data []byte, revision uint64, err error) {
	msg, err := b.stream.GetLastMsgForSubject(ctx, b.prefix+key)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, 0, nil
	}
	if err != nil {
		return nil, 0, err
	}
	return msg.Data, msg.Sequence, nil
}

// watch sends every key, then nil, then every change, until stop is called. ctx bounds only the
// start of the watch.
func watch(ctx context.Context, kv jetstream.KeyValue) (updates <-chan jetstream.KeyValueEntry, stop func(), err error) {
	life, cancel := context.WithCancel(context.Background())
	defer context.AfterFunc(ctx, cancel)()
	watcher, err := kv.WatchAll(life)
	if err != nil {
		cancel()
		return nil, nil, fmt.Errorf("watch bucket %s: %w", kv.Bucket(), cmp.Or(ctx.Err(), err))
	}
	return watcher.Updates(), func() {
		cancel()
		go func() {
			for range watcher.Updates() { // The library's goroutine ends only once its updates are read.
			}
		}()
	}, nil
}

// load passes on what a watch sends before its nil.
func load(ctx context.Context, updates <-chan jetstream.KeyValueEntry, each func(jetstream.KeyValueEntry)) error {
	for {
		select {
		case <-ctx.Done():
			return fmt.Errorf("read the leases: %w", ctx.Err())
		case update, ok := <-updates:
			if !ok {
				return errors.New("read the leases: the watch ended")
			}
			if update == nil {
				return nil
			}
			each(update)
		}
	}
}
