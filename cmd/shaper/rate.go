package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
)

func newRateCommand() *cobra.Command {
	set := &cobra.Command{
		Use:   "set ROUTE RATE",
		Short: "Replace a limit's rate",
		Long: `Replace a limit's rate, for all of it or for one key, until "shaper rate unset" or --for ends it.

The rate reaches waiting messages at once, and what was spent counts against it. It outlasts a
restart and a reload. That of a shared limit holds for every route that lists it.`,
		Example: `  shaper rate set sms 5/s
  shaper rate set sms 5000/day --limit daily --key acme --for 12h`,
		Args: cobra.ExactArgs(2),
		RunE: setRate,
	}
	set.Flags().String("for", "", "go back to the file's rate after this `duration`")
	unset := &cobra.Command{
		Use:   "unset ROUTE",
		Short: "Go back to the file's rate",
		Example: `  shaper rate unset sms
  shaper rate unset sms --limit daily --key acme
  shaper rate unset sms --all`,
		Args: cobra.ExactArgs(1),
		RunE: unsetRate,
	}
	unset.Flags().Bool("all", false, "lift every rate of the route's own limits, also of those no longer in the file")
	for _, cmd := range []*cobra.Command{set, unset} {
		cmd.ValidArgsFunction = completeRoute
		cmd.Flags().String("limit", "", "the limit's `name`, or its place from 1; needed if the route has several")
		cmd.Flags().String("key", "", "only for this `value` of the limit's key")
		cobra.CheckErr(cmd.RegisterFlagCompletionFunc("limit", completeLimit))
	}
	unset.MarkFlagsMutuallyExclusive("all", "limit")
	unset.MarkFlagsMutuallyExclusive("all", "key")
	cmd := &cobra.Command{
		Use:   "rate",
		Short: "Change a limit's rate without changing the file",
		Example: `  shaper rate set sms 5/s --for 1h
  shaper rate unset sms`,
	}
	cmd.AddCommand(set, unset)
	return cmd
}

func setRate(cmd *cobra.Command, args []string) error {
	rate, err := algorithms.ParseRate(args[1])
	if err != nil {
		return wrongCall("%w", err)
	}
	var lasts time.Duration
	if flag := cmd.Flag("for"); flag.Changed {
		if lasts, err = algorithms.ParseDuration(flag.Value.String()); err != nil {
			return wrongCall("--for: %w", err)
		} else if lasts <= 0 {
			return wrongCall("--for must be more than zero; leave it out for a rate that stays")
		}
	}
	t, err := findTarget(cmd, args[0], config.NeedServer|config.NeedLimits)
	if err != nil {
		return err
	}
	limit, err := findLimit(cmd, t)
	if err != nil {
		return err
	}
	changed := limit.Config
	changed.Rate = rate
	if _, err := algorithms.New(changed); err != nil {
		return wrongCall("%s cannot take %s: %w", limit.description, rate, err)
	}
	return t.withOrders(cmd, func(ctx context.Context, orders orderer) error {
		order, howLong := control.Rate{Limit: limit.id, Key: t.key, Rate: rate}, "until it is unset"
		if lasts > 0 {
			now, err := orders.Now(ctx)
			if err != nil {
				return err
			}
			order.Until, howLong = now.Add(lasts), "for "+term.Duration(lasts)
		}
		running, err := orders.give(ctx, limit.owner, func(o *control.Orders) { o.SetRate(order) })
		if err == nil {
			sayOrdered(cmd, running, "Set %s to %s, %s.", limit.description, rate, howLong)
		}
		return err
	})
}

func unsetRate(cmd *cobra.Command, args []string) error {
	t, err := findTarget(cmd, args[0], config.NeedServer|config.NeedLimits)
	if err != nil {
		return err
	}
	all := cmd.Flag("all").Value.String() == "true"
	limit := chosenLimit{owner: t.owner(), description: "the limits of " + t.String()}
	if !all {
		if limit, err = findLimit(cmd, t); err != nil {
			return err
		}
	}
	return t.withOrders(cmd, func(ctx context.Context, orders orderer) error {
		var lifted bool
		var left int
		running, err := orders.give(ctx, limit.owner, func(o *control.Orders) {
			if all {
				lifted, o.Rates = len(o.Rates) > 0, nil
			} else {
				lifted = o.UnsetRate(limit.id, t.key)
			}
			left = len(o.Rates)
		})
		if err != nil {
			return err
		}
		if lifted {
			sayOrdered(cmd, running, "Lifted what was set for %s.", limit.description)
		} else {
			say(cmd, "No rate was set for %s.", limit.description)
		}
		if left > 0 {
			say(cmd, `Still set: %s, which "shaper status %s" lists.`, term.Plural(left, "other rate"), t.route.Name)
		}
		return nil
	})
}

// chosenLimit is the limit that --limit names.
type chosenLimit struct {
	shaper.Limit
	id, owner   string
	description string // names it, and the key if there is one, in a sentence
}

func findLimit(cmd *cobra.Command, t orderTarget) (chosenLimit, error) {
	names, asked := limitNames(t.route), cmd.Flag("limit").Value.String()
	place := slices.Index(names, asked)
	if n, err := strconv.Atoi(asked); place < 0 && err == nil && n >= 1 && n <= len(names) {
		place = n - 1
	}
	switch {
	case len(names) == 0:
		return chosenLimit{}, wrongCall("route %s has no limit", t.route.Name)
	case asked == "" && len(names) == 1:
		place = 0
	case place < 0:
		var choices []string
		for i, limit := range t.route.Limits {
			choices = append(choices, fmt.Sprintf("%s (%s %s)", names[i], limit.Kind, limit.Rate))
		}
		return chosenLimit{}, wrongCall("--limit must name one of the limits of route %s: %s", t.route.Name, strings.Join(choices, ", "))
	}
	var ids control.LimitIDs
	for _, l := range t.route.Limits {
		ids = ids.Append(l.Name, l.Key, l.Config)
	}
	limit := chosenLimit{
		Limit: t.route.Limits[place], id: ids[place],
		owner: t.owner(), description: "limit " + names[place] + " of route " + t.route.Name,
	}
	if limit.Shared {
		limit.owner, limit.description = control.SharedOwner(limit.Name), "shared limit "+limit.Name
	}
	if t.key != nil {
		if limit.Key == "" {
			return chosenLimit{}, wrongCall("%s has no key, so --key does not apply", limit.description)
		}
		limit.description = overview.Key(*t.key) + " of " + limit.description
	}
	return limit, nil
}

// limitNames returns the names that status shows.
func limitNames(route shaper.Route) []string {
	var names []string
	for _, limit := range overview.Expect([]shaper.Route{route}).Routes[0].Limits {
		names = append(names, limit.Name)
	}
	return names
}

func completeLimit(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	file, err := loadFile(cmd, config.NeedNothing)
	if err != nil || len(args) == 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	route, _ := findRoute(file, args[0]) // An unknown route has no limits.
	return limitNames(route), cobra.ShellCompDirectiveNoFileComp
}
