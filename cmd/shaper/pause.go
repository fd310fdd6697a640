package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/term"
)

func newPauseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pause ROUTE",
		Short: "Stop sending a route's messages, or one key's",
		Long: `Stop sending a route's messages, or one key's, until "shaper resume".

Calls in flight finish, and none starts once the command has returned. Messages keep arriving and
wait. The pause reaches every worker and outlasts a restart.`,
		Example: `  shaper pause sms
  shaper pause sms --key acme`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRoute,
		RunE: func(cmd *cobra.Command, args []string) error {
			t, err := findLine(cmd, args[0])
			if err != nil {
				return err
			}
			return t.withOrders(cmd, func(ctx context.Context, orders orderer) error {
				running, err := orders.give(ctx, t.owner(), func(o *control.Orders) { o.Pause(t.key) })
				if err == nil {
					sayOrdered(cmd, running, "Paused %s.", t)
				}
				return err
			})
		},
	}
	cmd.Flags().String("key", "", "pause only the line of this `key`")
	return cmd
}

func newResumeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "resume ROUTE",
		Short: "Lift a pause",
		Long: `Lift the pause of a route, or of one key. What has waited leaves within the limits.

A route and its keys are paused apart: resuming one does not resume the other.

With --now it also ends what the API's answers hold back: a pause that the API asked for, an outage,
a learned rate, an announced quota and the backoff of failed messages. Without --key, that is for the
route and all of its keys. The limits in the file still hold.`,
		Example: `  shaper resume sms
  shaper resume sms --key acme
  shaper resume sms --now`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRoute,
		RunE:              resume,
	}
	cmd.Flags().String("key", "", "resume only the line of this `key`")
	cmd.Flags().Bool("now", false, "also end pauses that the API asked for, outages and learned rates")
	return cmd
}

func resume(cmd *cobra.Command, args []string) error {
	t, err := findLine(cmd, args[0])
	if err != nil {
		return err
	}
	return t.withOrders(cmd, func(ctx context.Context, orders orderer) error {
		now, _ := cmd.Flags().GetBool("now")
		reset := control.Reset{Key: t.key, At: time.Now()}
		var lifted bool
		var left control.Orders
		running, err := orders.give(ctx, t.owner(), func(o *control.Orders) {
			lifted = o.Resume(t.key)
			if now {
				o.AddReset(reset)
			}
			left = *o
		})
		if err != nil {
			return err
		}
		if lifted || now {
			sayOrdered(cmd, running, "Resumed %s.", t)
		} else {
			say(cmd, "No operator had paused %s. To end a pause that the API asked for, add --now.", t)
		}
		if left.Paused {
			say(cmd, "The whole route is still paused.")
		} else if len(left.PausedKeys) > 0 {
			say(cmd, `Still paused: %s, which "shaper status %s" lists.`, term.Plural(len(left.PausedKeys), "key"), t.route.Name)
		}
		return nil
	})
}
