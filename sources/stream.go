package sources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/shaper"
)

// requestTimeout bounds each request to the server.
const requestTimeout = 5 * time.Second

// inputStream is the stream that is created for all the routes that name none. They share it because
// their subjects may overlap, and the subjects of two streams cannot.
const inputStream = "input"

// binding is a JetStream source together with the route that uses it. Its methods find, create and
// update the stream and the consumer.
type binding struct {
	source   JetStream
	env      shaper.Env
	space    store.Space
	log      *zap.Logger
	subjects []string
	name     string // of the consumer
}

func bind(s JetStream, env shaper.Env) (*binding, error) {
	if env.JS == nil {
		return nil, setupf(noJetStream)
	}
	if len(s.Subjects) == 0 && s.Stream == "" {
		return nil, setupf("a JetStream source needs `subjects` or `stream`")
	}
	return &binding{
		source:   s,
		env:      env,
		space:    store.Space{JS: env.JS, Namespace: env.Namespace, Replicas: max(env.Replicas, 1)},
		log:      cmp.Or(env.Log, zap.NewNop()),
		subjects: subject.Reduce(s.Subjects),
		name:     cmp.Or(s.Consumer, consumer.Name(env.Namespace, env.RouteID)),
	}, nil
}

// bound reports whether the route reads through a consumer that its user created.
func (b *binding) bound() bool { return b.source.Consumer != "" }

func (b *binding) prepare(parent context.Context) error {
	ctx, cancel := context.WithTimeout(parent, requestTimeout)
	defer cancel()
	stream, err := b.findStream(ctx)
	if err != nil {
		return err
	}
	info, err := b.findConsumer(ctx, stream, mark{})
	if errors.Is(err, errHistory) && b.hasRun(ctx) {
		return nil // The route is not new, so its consumer was deleted. Open recreates that from the mark.
	} else if err != nil {
		return err
	}
	b.warnOfSettings(stream.CachedInfo(), info.Config)
	return b.cover(parent, stream, info) // No timeout, since the update may queue behind those of many other routes.
}

// findStream returns the stream that holds all of the subjects, and creates one where that is allowed.
func (b *binding) findStream(ctx context.Context) (jetstream.Stream, error) {
	name := b.source.Stream
	if name == "" {
		names, err := b.streamsWithSubjects(ctx)
		switch {
		case err != nil:
			return nil, err
		case len(names) > 1:
			return nil, setupf("the subjects are in several streams (%s): use a route for each, or choose one with `stream`", strings.Join(names, ", "))
		case len(names) == 1:
			name = names[0]
		case b.source.CreateStream && !b.bound():
			name = b.space.Name(inputStream)
		default:
			return nil, setupf("%w stream for %s: create one, set `stream` to have it created, or set the source's type to \"core\"", errMissing, strings.Join(b.subjects, ", "))
		}
	}
	stream, err := b.space.JS.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) && !b.isUnlisted(ctx, name) {
		stream, err = b.space.JS.Stream(ctx, name) // Another route may just have created it.
	} else if errors.Is(err, jetstream.ErrStreamNotFound) {
		if b.bound() || len(b.subjects) == 0 {
			return nil, setupf("%w stream %s: create it, or correct `stream`", errMissing, name)
		}
		if err := b.checkCapture(nil); err != nil {
			return nil, err
		}
		stream, err = consumer.CreateStream(ctx, b.space, name)
		if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			stream, err = b.space.JS.Stream(ctx, name)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("stream %s: %w", name, err)
	}
	return stream, b.checkSubjects(stream.CachedInfo().Config)
}

// isUnlisted reports whether the cluster's leader confirms that a stream is missing. A server that has
// just restarted may deny a stream that exists.
func (b *binding) isUnlisted(ctx context.Context, stream string) bool {
	lister, listed := b.space.JS.StreamNames(ctx), false
	for name := range lister.Name() {
		listed = listed || name == stream
	}
	return lister.Err() == nil && !listed
}

func (b *binding) streamsWithSubjects(ctx context.Context) ([]string, error) {
	var names []string
	for _, s := range b.subjects {
		lister := b.space.JS.StreamNames(ctx, jetstream.WithStreamListSubject(s))
		for name := range lister.Name() {
			if !startsWithWildcard(s) || !b.isOwnStore(name) {
				names = append(names, name)
			}
		}
		if err := lister.Err(); err != nil {
			return nil, fmt.Errorf("finding the stream of %s: %w", s, err)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// isOwnStore reports whether a stream is one of those in which shaper keeps its own records.
func (b *binding) isOwnStore(stream string) bool {
	return stream != b.space.Name(inputStream) && strings.HasPrefix(strings.TrimPrefix(stream, "KV_"), b.space.Name(""))
}

// startsWithWildcard reports whether the first token of a pattern is a wildcard. Such a pattern matches
// reserved subjects without naming them.
func startsWithWildcard(pattern string) bool {
	first, _, _ := strings.Cut(pattern, ".")
	return first == "*" || first == ">"
}

// checkCapture refuses subjects that would make a stream of shaper's store, and answer, requests that
// are meant for NATS or shaper. have is the subjects that the stream has already.
func (b *binding) checkCapture(have []string) error {
	if subject.Within(b.subjects, have) {
		return nil
	}
	reserved := store.OwnSubjects(b.env.Namespace)
	for _, prefix := range store.ReservedPrefixes(b.env.Conn, b.env.Namespace) {
		if prefix != b.space.Subject() { // Users may have the rest of the namespace.
			reserved = append(reserved, prefix+">")
		}
	}
	for _, s := range b.subjects {
		if i := slices.IndexFunc(reserved, func(r string) bool { return subject.Overlap(s, r) }); i >= 0 {
			return setupf("a stream on %s would also take in %s, which is reserved: start the subject with a word of its own", s, reserved[i])
		}
	}
	return nil
}

// cover adds the route's subjects to a stream that shaper created. It does nothing until the consumer
// reads them, because the stream discards a message that no consumer reads.
func (b *binding) cover(ctx context.Context, stream jetstream.Stream, info *jetstream.ConsumerInfo) error {
	cfg := stream.CachedInfo().Config
	if !consumer.OwnsStream(b.space, cfg) || subject.Within(b.subjects, cfg.Subjects) ||
		!subject.Within(b.subjects, consumer.Subjects(info.Config)) {
		return nil
	}
	return consumer.Cover(ctx, b.space, cfg.Name, b.subjects)
}
