// Package consumer names, lists and deletes the durable consumers that routes read through, and keeps
// the subjects of the streams that shaper creates for routes.
//
// It changes only what carries the namespace's metadata, and never a user's own stream or consumer.
// Start at [Name] for consumers, and at [CreateStream] for streams. Package sources does the reading.
package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

// The metadata that says whose a consumer is.
const (
	namespaceKey = "shaper.namespace"
	routeKey     = "shaper.route"
)

// Name returns the name of a route's consumer, or of its queue group. Neither part can hold the
// "~", so no two routes share a name.
func Name(namespace, routeID string) string { return namespace + "~" + routeID }

// RouteID is the reverse of Name.
func RouteID(namespace, name string) (string, bool) {
	return strings.CutPrefix(name, Name(namespace, ""))
}

// Metadata returns what marks a consumer as a route's own.
func Metadata(namespace, routeID string) map[string]string {
	return map[string]string{namespaceKey: namespace, routeKey: routeID}
}

// Subjects returns the subjects that a consumer reads.
func Subjects(cfg jetstream.ConsumerConfig) []string {
	if len(cfg.FilterSubjects) > 0 {
		return cfg.FilterSubjects
	}
	return []string{cmp.Or(cfg.FilterSubject, ">")}
}

// Backlog counts the messages that a consumer has yet to deliver, or has delivered without an ack.
func Backlog(c *jetstream.ConsumerInfo) uint64 { return c.NumPending + uint64(c.NumAckPending) }

// Info describes a consumer that shaper created.
type Info struct {
	RouteID  string
	Stream   string
	Name     string
	Subjects []string
	Backlog  uint64
}

// List returns the namespace's consumers in all streams, by route ID and then stream. A consumer
// that a route only binds to is its user's, and is left out.
func List(ctx context.Context, space store.Space) ([]Info, error) {
	var streams []string
	lister := space.JS.ListStreams(ctx)
	for stream := range lister.Info() {
		if stream.State.Consumers > 0 {
			streams = append(streams, stream.Config.Name)
		}
	}
	if err := lister.Err(); err != nil {
		return nil, fmt.Errorf("listing streams: %w", err)
	}
	var all []Info
	for _, name := range streams {
		stream, err := space.JS.Stream(ctx, name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("stream %s: %w", name, err)
		}
		found, err := listIn(ctx, stream, space.Namespace)
		if err != nil {
			return nil, err
		}
		all = append(all, found...)
	}
	slices.SortFunc(all, func(a, b Info) int {
		return cmp.Or(cmp.Compare(a.RouteID, b.RouteID), cmp.Compare(a.Stream, b.Stream))
	})
	return all, nil
}

func listIn(ctx context.Context, stream jetstream.Stream, namespace string) ([]Info, error) {
	var found []Info
	lister := stream.ListConsumers(ctx)
	for c := range lister.Info() {
		if c.Config.Metadata[namespaceKey] == namespace {
			found = append(found, Info{
				RouteID: c.Config.Metadata[routeKey], Stream: c.Stream, Name: c.Name,
				Subjects: Subjects(c.Config), Backlog: Backlog(c),
			})
		}
	}
	if err := lister.Err(); err != nil {
		return nil, fmt.Errorf("listing the consumers of stream %s: %w", stream.CachedInfo().Config.Name, err)
	}
	return found, nil
}
