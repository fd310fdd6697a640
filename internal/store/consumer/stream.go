package consumer

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/subject"
)

// CreateStream creates a stream for routes to read. It keeps a message until every route that
// matches it is done, and no longer. Such a stream discards what no consumer matches, so it starts
// with none of the routes' subjects: Cover adds them once their consumer exists.
func CreateStream(ctx context.Context, space store.Space, name string) (jetstream.Stream, error) {
	return space.CreateStream(ctx, jetstream.StreamConfig{
		Name:      name,
		Subjects:  []string{placeholder(space, name)},
		Retention: jetstream.InterestPolicy,
		Discard:   jetstream.DiscardNew,
		Metadata:  map[string]string{namespaceKey: space.Namespace},
	})
}

// placeholder is a subject that nothing is published to. A stream must have at least one subject.
func placeholder(space store.Space, stream string) string { return space.Subject("stream", stream) }

// StreamSubjects returns the subjects of a stream to which messages are published.
func StreamSubjects(space store.Space, cfg jetstream.StreamConfig) []string {
	return slices.DeleteFunc(slices.Clone(cfg.Subjects), func(s string) bool { return s == placeholder(space, cfg.Name) })
}

// OwnsStream reports whether a stream came from CreateStream. shaper changes no other stream.
func OwnsStream(space store.Space, cfg jetstream.StreamConfig) bool {
	return cfg.Metadata[namespaceKey] == space.Namespace
}

// Cover makes a stream from CreateStream take in these subjects too. A server compares every pair of a
// stream's subjects at each change, so routes that wait for their turn together share one change.
func Cover(ctx context.Context, space store.Space, stream string, subjects []string) error {
	u := updaterOf(space, stream)
	u.wanted.Store(&subjects, nil)
	defer u.wanted.Delete(&subjects)
	return setSubjects(ctx, space, stream, func(s jetstream.Stream) ([]string, error) {
		all := slices.Clone(s.CachedInfo().Config.Subjects)
		if subject.Within(subjects, all) {
			return all, nil
		}
		for wanted := range u.wanted.Range {
			all = append(all, *wanted.(*[]string)...)
		}
		return all, nil
	})
}

// Trim makes a stream from CreateStream take in only what its consumers read, so that a publisher
// gets an error rather than an ack for a message that would be discarded.
func Trim(ctx context.Context, space store.Space, stream string) error {
	return setSubjects(ctx, space, stream, func(s jetstream.Stream) ([]string, error) {
		subjects := []string{placeholder(space, stream)}
		lister := s.ListConsumers(ctx)
		for c := range lister.Info() {
			for _, read := range Subjects(c.Config) {
				for _, have := range s.CachedInfo().Config.Subjects {
					if both, ok := subject.Intersect(read, have); ok {
						subjects = append(subjects, both)
					}
				}
			}
		}
		return subjects, lister.Err()
	})
}

// Delete removes a consumer, and with it the backlog that only it was keeping.
func Delete(ctx context.Context, space store.Space, c Info) error {
	if err := space.JS.DeleteConsumer(ctx, c.Stream, c.Name); err != nil {
		return fmt.Errorf("deleting consumer %s of stream %s: %w", c.Name, c.Stream, err)
	}
	return Trim(ctx, space, c.Stream)
}

// updater lets a worker's routes change one stream in turn: NATS has no compare-and-set for a stream's
// settings. If another worker overwrites a change, the route's Reader calls Cover again at its next audit.
type updater struct {
	turn sync.Mutex
	// wanted has a *[]string as a key for each call of Cover that is under way.
	wanted sync.Map
}

// updaters holds an *updater for each connection and stream.
var updaters sync.Map

func updaterOf(space store.Space, stream string) *updater {
	type key struct {
		conn   *nats.Conn
		stream string
	}
	u, _ := updaters.LoadOrStore(key{space.Conn(), stream}, new(updater))
	return u.(*updater)
}

func setSubjects(ctx context.Context, space store.Space, name string, want func(jetstream.Stream) ([]string, error)) error {
	u := updaterOf(space, name)
	u.turn.Lock()
	defer u.turn.Unlock()
	stream, err := space.JS.Stream(ctx, name)
	if err != nil {
		return fmt.Errorf("stream %s: %w", name, err)
	}
	cfg := stream.CachedInfo().Config
	if !OwnsStream(space, cfg) {
		return nil
	}
	subjects, err := want(stream)
	if err != nil {
		return fmt.Errorf("stream %s: %w", name, err)
	}
	if !slices.Equal(subjects, cfg.Subjects) { // Disjoint is slow for many subjects.
		subjects = subject.Disjoint(subjects)
	}
	if slices.Equal(subjects, cfg.Subjects) {
		return nil
	}
	cfg.Subjects = subjects
	if _, err := space.JS.UpdateStream(ctx, cfg); err != nil {
		return fmt.Errorf("setting the subjects of stream %s: %w", name, err)
	}
	return nil
}
