package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
)

func newPurgeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "purge ROUTE",
		Short: "Drop what waits on a route or for one key, or cancel one message",
		Long: `Drop the messages that wait on a route, or for one key. They are counted as dropped, and do not
become dead letters. Calls in flight finish, and what is published afterwards is kept.

The route's worker does the dropping; if none is running, the first to start does.

With --id, cancel one message. The exit status is 1 if it was too late for that.`,
		Example: `  shaper purge sms
  shaper purge sms --key acme --yes
  shaper purge sms --id order-77`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRoute,
		RunE:              purge,
	}
	cmd.Flags().String("key", "", "purge only the line of this `key`")
	cmd.Flags().String("id", "", "cancel only the message with this `ID`: its Nats-Msg-Id, or shaper's own")
	cmd.MarkFlagsMutuallyExclusive("key", "id")
	addYesFlag(cmd)
	addJSONFlag(cmd)
	return cmd
}

func purge(cmd *cobra.Command, args []string) error {
	t, err := findLine(cmd, args[0])
	if err != nil {
		return err
	}
	if flag := cmd.Flag("id"); flag.Changed {
		return cancelMessage(cmd, t, flag.Value.String())
	}
	return t.withOrders(cmd, func(ctx context.Context, orders orderer) error {
		// Taken before the question, so that nothing published while it waits is dropped unseen.
		before, err := orders.Now(ctx)
		if err != nil {
			return err
		}
		now := overview.Gather(ctx, orders.space, overview.Expect([]shaper.Route{t.route})).Routes[0]
		if err := confirm(cmd, fmt.Sprintf("Drop all that waits for %s%s?", t, describeSize(now, t.key))); err != nil {
			return err
		}
		order := control.Purge{Key: t.key, Before: before}
		running, err := orders.give(ctx, t.owner(), func(o *control.Orders) { o.AddPurge(order) })
		done := err == nil && running && orders.awaitPurge(ctx, t.owner(), order)
		switch {
		case err != nil:
			return err
		case wantsJSON(cmd):
			return printJSON(cmd, map[string]bool{"running": running, "done": done})
		case !running:
			say(cmd, "No worker runs route %s now. The first that does will drop what has waited for %s up to now.", t.route.Name, t)
		case done:
			say(cmd, "Purged %s.", t)
		default:
			say(cmd, `The purge of %s is under way; "shaper status" shows it until it is done.`, t)
		}
		return nil
	})
}

// describeSize returns the size of a purge in brackets, if it is known.
func describeSize(route overview.Route, key *[]byte) string {
	if key == nil && route.Running {
		return " (" + term.Plural(route.Backlog, "message") + ")"
	}
	for _, line := range route.BusiestKeys {
		if key != nil && line.Key == string(*key) {
			return " (" + term.Plural(line.Waiting, "message") + ")"
		}
	}
	return ""
}

// awaitPurge reports whether a purge finishes within a few seconds. The worker removes the order when it has.
func (o orderer) awaitPurge(ctx context.Context, owner string, order control.Purge) bool {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	for ; ; time.Sleep(50 * time.Millisecond) {
		all, err := control.Read(ctx, o.space)
		if err != nil {
			return false
		}
		if !slices.ContainsFunc(all[owner].Purges, func(p control.Purge) bool { return p.Before.Equal(order.Before) }) {
			return true
		}
	}
}
