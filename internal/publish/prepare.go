package publish

import (
	"context"
	"fmt"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

// Prepare creates the stream and consumer of each route that takes the subject "to", so that what is
// published before a worker has ever run waits for it.
func Prepare(ctx context.Context, space store.Space, routes []shaper.Route, to string) error {
	env := shaper.Env{Conn: space.Conn(), JS: space.JS, Log: zap.NewNop(), Namespace: space.Namespace, Replicas: space.Replicas}
	for _, route := range routes {
		env.RouteIDs = append(env.RouteIDs, route.ID)
	}
	for _, route := range routes {
		if source, ok := route.Source.(sources.JetStream); ok && subject.Overlap(to, source.Subjects...) {
			env.RouteID = route.ID
			if err := source.Prepare(ctx, env); err != nil {
				return fmt.Errorf("route %s: %w", route.Name, err)
			}
		}
	}
	return nil
}
