package main

import (
	"cmp"
	"context"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [ROUTE...]",
		Short: "Show what waits on each route, why, and for how long",
		Long: `Show each route across all workers: its traffic against its limits, its backlog, its busiest keys,
and what holds it back. With no worker running, it shows what NATS holds.

With --key, show what waits for one key of a route and why, and what is left of its budgets.`,
		Example: `  shaper status
  shaper status sms --watch
  shaper status sms --key acme
  shaper status --json | jq '.routes[] | {name, backlog}'`,
		ValidArgsFunction: completeRouteFlag,
		RunE:              showStatus,
	}
	cmd.Flags().BoolP("watch", "w", false, "show it again every second, until interrupted")
	cmd.Flags().String("key", "", "show one `key`: that of a line, or of a limit")
	addJSONFlag(cmd)
	return cmd
}

func showStatus(cmd *cobra.Command, names []string) error {
	file, err := loadFile(cmd, config.NeedServer)
	if err != nil {
		return err
	}
	// Each look has a connection of its own, so that watching an embedded server outlasts its worker
	// and does not keep the next one from the data folder.
	look := func(w io.Writer) error {
		return withSpace(cmd, file, func(ctx context.Context, space store.Space) error {
			if key := keyFlag(cmd); key != nil {
				return showKey(ctx, cmd, w, space, file, names, *key)
			}
			o, err := gatherStatus(ctx, space, file, names)
			if err != nil {
				return err
			}
			if wantsJSON(cmd) {
				return printJSON(cmd, o)
			}
			return writeStatus(w, term.StyleFor(cmd.OutOrStdout()), o)
		})
	}
	if cmd.Flag("watch").Value.String() == "true" {
		return watchStatus(cmd, look)
	}
	return look(cmd.OutOrStdout())
}

// gatherStatus returns the overview of the named routes, or of all. A worker's file may have routes
// that this one lacks.
func gatherStatus(ctx context.Context, space store.Space, file *config.File, names []string) (overview.Overview, error) {
	o := overview.Gather(ctx, space, overview.Expect(file.Worker.Routes))
	var known []string
	for i, route := range o.Routes {
		known = append(known, route.Name, route.ID)
		if i < len(file.Worker.Routes) && !route.BacklogKnown {
			o.Routes[i].Backlog, o.Routes[i].BacklogKnown = boundBacklog(ctx, space, file.Worker.Routes[i].Source)
		}
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return o, noSuch("route", name, slices.Compact(known))
		}
	}
	o.Routes = slices.DeleteFunc(o.Routes, func(r overview.Route) bool {
		return len(names) > 0 && !slices.Contains(names, r.Name) && !slices.Contains(names, r.ID)
	})
	o.Attention = slices.DeleteFunc(o.Attention, func(c overview.Concern) bool {
		about := cmp.Or(c.Route, c.DeadLetters)
		return len(names) > 0 && about != "" && !slices.ContainsFunc(o.Routes, func(r overview.Route) bool { return about == r.ID || about == r.Name })
	})
	return o, ctx.Err()
}

// boundBacklog counts what waits for a user's own consumer, which only the file ties to its route.
func boundBacklog(ctx context.Context, space store.Space, source shaper.Source) (backlog int64, known bool) {
	bound, _ := source.(sources.JetStream)
	if bound.Consumer == "" {
		return 0, false
	}
	if bound.Stream == "" && len(bound.Subjects) > 0 {
		bound.Stream, _ = space.JS.StreamNameBySubject(ctx, bound.Subjects[0]) // No stream has no consumer.
	}
	c, err := space.JS.Consumer(ctx, bound.Stream, bound.Consumer)
	if err != nil {
		return 0, false
	}
	return int64(consumer.Backlog(c.CachedInfo())), true
}
