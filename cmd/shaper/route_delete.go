package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/term"
)

func newRouteDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "delete ID",
		Short: "Delete a removed route's backlog and all else that NATS holds for it",
		Long: `Delete shaper's own consumer for a route, its parked messages, its budgets and its orders.

Your streams, a consumer that the route binds to, and its dead letters are left as they are. A route
that a worker runs is refused: take it out of the file first.`,
		Example: `  shaper route delete old-sms
  shaper route delete old-sms --yes`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRemovedRoute,
		RunE:              deleteRoute,
	}
	addYesFlag(cmd)
	return cmd
}

func deleteRoute(cmd *cobra.Command, args []string) error {
	file, err := loadFile(cmd, config.NeedServer)
	if err != nil {
		return err
	}
	return withSpace(cmd, file, func(ctx context.Context, space store.Space) error {
		route, err := findUnheld(ctx, space, file, args[0])
		if err != nil {
			return err
		}
		var things []string
		for _, c := range route.stored.Consumers {
			things = append(things, fmt.Sprintf("its consumer of stream %s with %s", c.Stream, term.Plural(c.Backlog, "waiting message")))
		}
		if things = append(things, route.extras()...); len(things) == 0 {
			say(cmd, "NATS holds nothing for route %s.", term.Safe(route.ID))
			return nil
		}
		what := fmt.Sprintf("route %s: %s", route.ID, strings.Join(things, ", "))
		question := "Delete " + what + "?"
		if route.InFile {
			question += " It is still in the file, so it will start anew: with fresh budgets, and sending again whatever its stream still holds."
		}
		if err := confirm(cmd, question); err != nil {
			return err
		}
		// A worker may have started while the question waited.
		if route, err = findUnheld(ctx, space, file, route.ID); err != nil {
			return err
		}
		if err := removeRoute(ctx, space, route); err != nil {
			return fmt.Errorf("%w; run the command again to delete the rest", err)
		}
		say(cmd, "Deleted %s.", term.Safe(what))
		return nil
	})
}

// findUnheld returns the route with that ID, unless a live worker holds it.
func findUnheld(ctx context.Context, space store.Space, file *config.File, id string) (storedRoute, error) {
	routes, err := readRoutes(ctx, space, file)
	if err != nil {
		return storedRoute{}, err
	}
	var ids []string
	for _, route := range routes {
		switch {
		case route.ID != id:
			ids = append(ids, route.ID)
		case route.Worker != "":
			return route, fmt.Errorf(`worker %s runs route %s: take it out of the file first, or use "shaper purge" to drop only its backlog`, route.Worker, id)
		default:
			return route, nil
		}
	}
	return storedRoute{}, noSuch("route with the ID", id, ids)
}

// removeRoute takes the messages away before the budgets and orders that hold them back, so that an
// interruption releases nothing.
func removeRoute(ctx context.Context, space store.Space, route storedRoute) error {
	for _, c := range route.stored.Consumers {
		if err := consumer.Delete(ctx, space, c); err != nil {
			return err
		}
	}
	if err := parking.Look(space).Remove(ctx, route.ID); err != nil {
		return err
	}
	if err := journal.Look(space).CallLog(route.ID).Remove(ctx); err != nil {
		return err
	}
	owner := control.RouteOwner(route.ID)
	if err := journal.Look(space).Remove(ctx, owner); err != nil || route.stored.Orders.Empty() {
		return err
	}
	orders, err := control.Open(ctx, space)
	if err != nil {
		return err
	}
	return orders.Change(ctx, owner, func(o *control.Orders) { *o = control.Orders{} })
}

func completeRemovedRoute(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	var ids []string
	if file, err := loadFile(cmd, config.NeedServer); err == nil && len(args) == 0 {
		// A completion has nowhere to show an error.
		_ = withSpace(cmd, file, func(ctx context.Context, space store.Space) error {
			routes, err := readRoutes(ctx, space, file)
			for _, route := range routes {
				if !route.InFile {
					ids = append(ids, route.ID)
				}
			}
			return err
		})
	}
	return ids, cobra.ShellCompDirectiveNoFileComp
}
