package store

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// formatKey is the stream metadata that holds the version of what the stream stores.
const formatKey = "shaper.format"

func formatOf(metadata map[string]string) int {
	format, _ := strconv.Atoi(metadata[formatKey])
	return format
}

// EnsureStream returns the stream cfg.Name, and creates it if it is missing. A stream that holds a
// later format than the given one is refused.
func (s Space) EnsureStream(ctx context.Context, cfg jetstream.StreamConfig, format int) (jetstream.Stream, error) {
	stream, err := s.JS.Stream(ctx, cfg.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		cfg.Metadata = map[string]string{formatKey: strconv.Itoa(format)}
		stream, err = s.CreateStream(ctx, cfg)
		if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			stream, err = s.JS.Stream(ctx, cfg.Name)
		}
	}
	if err == nil && formatOf(stream.CachedInfo().Config.Metadata) > format {
		err = ErrNewerFormat
	}
	if err != nil {
		return nil, fmt.Errorf("stream %s: %w", cfg.Name, err)
	}
	return stream, nil
}

// AwaitDeletion pauses if the named stream is missing, and is called before a stream that existed is
// created again. A server frees a stream's name before it removes the files, and a stream that is
// created in between never stores anything.
func (s Space) AwaitDeletion(ctx context.Context, name string) {
	const pause = 400 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, pause)
	defer cancel()
	if _, err := s.JS.Stream(ctx, name); errors.Is(err, jetstream.ErrStreamNotFound) {
		<-ctx.Done()
	}
}

const (
	// joiningTime is how long a cluster with too few servers is given for another to join.
	joiningTime = 4 * time.Second
	// LeastMaxBytes is the smallest bound that is worth asking for.
	LeastMaxBytes = 4 << 10
)

// CreateStream creates a stream in a form that the account accepts: with a bound if it demands one,
// and with fewer replicas if it cannot have the default number.
func (s Space) CreateStream(ctx context.Context, cfg jetstream.StreamConfig) (jetstream.Stream, error) {
	cfg.Replicas = s.Replicas
	unbounded := cfg.MaxBytes <= 0
	for start := time.Now(); ; {
		stream, err := s.JS.CreateStream(ctx, cfg)
		switch {
		case HasCode(err, codeMaxBytesRequired) && cfg.MaxBytes <= 0:
			cfg.MaxBytes, err = s.defaultMaxBytes(ctx, cfg)
			if err != nil {
				return nil, err
			}
		case IsTooLarge(err) && unbounded && cfg.MaxBytes > LeastMaxBytes:
			cfg.MaxBytes /= 2
		case s.exact || cfg.Replicas <= 1:
			return stream, err
		case HasCode(err, codeNotClustered, codeNoTier):
			cfg.Replicas = 1
		// The error ends at "for placement" only if the cluster is too small. If servers are merely
		// offline or unsuitable, its text goes on to say so.
		case !HasCode(err, codeNoPeers) || !strings.HasSuffix(err.Error(), "for placement"):
			return stream, err
		case time.Since(start) > joiningTime || s.firstStreamHasFewer(ctx, cfg.Replicas):
			cfg.Replicas--
		default:
			time.Sleep(100 * time.Millisecond)
		}
	}
}

// firstStreamHasFewer reports whether the first stream that a worker creates has fewer replicas.
// If so, the wait for another server has been made once, and need not be made for each stream.
func (s Space) firstStreamHasFewer(ctx context.Context, replicas int) bool {
	first, err := s.JS.Stream(ctx, s.Name("state"))
	return err == nil && first.CachedInfo().Config.Replicas < replicas
}

// defaultMaxBytes returns a max_bytes that leaves most of the account's room to the streams that come after.
func (s Space) defaultMaxBytes(ctx context.Context, cfg jetstream.StreamConfig) (int64, error) {
	account, err := s.JS.AccountInfo(ctx)
	if err != nil {
		return 0, err
	}
	tier, tiered := TierOf(account, cfg.Replicas)
	room := int64(4 << 30) // for an account with no limit
	if tier.Limits.MaxStore > 0 {
		room = tier.Limits.MaxStore - int64(tier.ReservedStore)
		if !tiered {
			room /= int64(cfg.Replicas)
		}
	}
	share := room / 4
	if cfg.MaxMsgsPerSubject > 0 { // a bucket, which holds little
		share = min(room/16, 16<<20)
	}
	if most := tier.Limits.StoreMaxStreamBytes; most > 0 {
		share = min(share, most)
	}
	return max(share, LeastMaxBytes), nil
}
