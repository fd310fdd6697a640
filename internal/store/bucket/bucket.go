// Package bucket reads and writes a lookup bucket: a NATS KV bucket that belongs to the user.
//
// A [Follower] keeps a [lookup.Table] equal to the bucket. It guarantees that the table was confirmed by
// the bucket's leader within the last three seconds, or else has a Problem. That holds through deleted,
// recreated, purged and rolled back buckets, and values that expire without a marker.
//
// The Follower polls, and so needs no consumer, which a restart or an election could lose without a
// word. Start at [Follower.Run].
package bucket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

// Bucket names a bucket, which need not exist.
type Bucket struct {
	Space store.Space
	Name  string
}

// Put stores a key's value, and reports whether it had to create the bucket.
func (b Bucket) Put(ctx context.Context, key string, value []byte) (created bool, err error) {
	kv, err := b.Space.JS.KeyValue(ctx, b.Name)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		created = true
		if _, err = b.Space.CreateStream(ctx, b.config()); err == nil || errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			kv, err = b.Space.JS.KeyValue(ctx, b.Name)
		}
	}
	if err == nil {
		_, err = kv.Put(ctx, key, value)
	}
	return created, b.wrap(err)
}

// config describes the stream of a KV bucket that keeps one value for each key.
func (b Bucket) config() jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name: b.stream().Config.Name, Description: "shaper: lookup entries", Subjects: []string{"$KV." + b.Name + ".>"},
		Storage: jetstream.FileStorage, Discard: jetstream.DiscardNew, MaxMsgsPerSubject: 1,
		AllowDirect: true, AllowRollup: true, DenyDelete: true,
	}
}

// Delete removes a key with all of its earlier values, and reports whether it had a value.
func (b Bucket) Delete(ctx context.Context, key string) (found bool, err error) {
	kv, err := b.Space.JS.KeyValue(ctx, b.Name)
	if err == nil {
		_, err = kv.Get(ctx, key)
	}
	if errors.Is(err, jetstream.ErrBucketNotFound) || errors.Is(err, jetstream.ErrKeyNotFound) {
		return false, nil
	}
	if err == nil {
		err = kv.Purge(ctx, key)
	}
	return err == nil, b.wrap(err)
}

// Keys returns the keys that have a value, sorted. A bucket that does not exist has none.
func (b Bucket) Keys(ctx context.Context) ([]string, error) {
	info, err := b.info(ctx)
	if info == nil {
		return nil, b.wrap(err)
	}
	present := map[string]bool{}
	err = b.scan(ctx, 1, info.State.LastSeq, func(batch []*store.Stored) {
		for _, m := range batch {
			present[keyOf(m)] = !isMarker(m)
		}
	})
	var keys []string
	for key, has := range present {
		if has {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys, b.wrap(err)
}

func (b Bucket) stream() store.Stream {
	return store.Stream{Space: b.Space, Config: jetstream.StreamConfig{Name: "KV_" + b.Name}}
}

// info returns nil if the bucket does not exist.
func (b Bucket) info(ctx context.Context) (*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := b.Space.JS.Stream(ctx, b.stream().Config.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if cluster := stream.CachedInfo().Cluster; cluster != nil && cluster.Leader == "" && len(cluster.Replicas) > 0 {
		return nil, errors.New("it has no leader")
	}
	return stream.CachedInfo(), nil
}

// scan visits the values and markers from one sequence up to and including another.
func (b Bucket) scan(ctx context.Context, from, last uint64, visit func([]*store.Stored)) error {
	if from > last {
		return nil
	}
	return b.stream().Scan(ctx, ">", from, last, func(batch []*store.Stored) error {
		visit(batch)
		return nil
	})
}

func (b Bucket) wrap(err error) error {
	if err == nil {
		return nil
	}
	// A request that is denied is never answered.
	if denial := store.LastDenial(b.Space.Conn()); denial != nil && strings.HasSuffix(denial.Subject, ".KV_"+b.Name) {
		err = denial
	}
	return fmt.Errorf("the lookup bucket %s: %w", b.Name, err)
}

// keyOf takes the key from a subject such as $KV.bucket.key. In a mirror the bucket is the origin's.
func keyOf(m *store.Stored) string {
	_, key, _ := strings.Cut(strings.TrimPrefix(m.Subject, "$KV."), ".")
	return key
}

// isMarker reports whether a message says that its key was deleted, was purged or has expired.
func isMarker(m *store.Stored) bool {
	operation := m.Header.Get("KV-Operation")
	return operation == "DEL" || operation == "PURGE" || m.Header.Get(jetstream.MarkerReasonHeader) != ""
}
