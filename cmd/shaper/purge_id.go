package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/internal/term"
)

// cancelMessage is purge --id.
func cancelMessage(cmd *cobra.Command, t orderTarget, id string) error {
	if err := checkID(id); err != nil {
		return err
	}
	return t.withOrders(cmd, func(ctx context.Context, orders orderer) error {
		desk, done := newDesk(cmd, orders.space, t.file)
		report, err := desk.Find(ctx, t.route, id)
		done()
		desk.Progress = nil
		switch {
		case err != nil:
			return err
		case len(report.Notes) > 0:
			// A worker of an earlier release would pause the route at this order.
			return errors.New(report.Notes[0] + " Nothing was changed.")
		case len(report.Messages) == 0:
			return explainMissing(ctx, desk, t.route, id, "it is too late")
		}
		question := fmt.Sprintf("Drop %s with the ID %q from %s?", term.Plural(len(report.Messages), "message"), term.Short(id, 80), t)
		if err := confirm(cmd, question); err != nil {
			return err
		}
		report.Messages, err = desk.Cancel(ctx, t.route, report.Messages, func(edit func(*control.Orders)) error {
			_, err := orders.give(ctx, t.owner(), edit)
			return err
		})
		if err != nil {
			return err
		}
		if report.More {
			report.Notes = []string{"More messages with this ID wait: run the command again once these have been dropped."}
		}
		if err := printReport(cmd, report, writeCancelled); err != nil {
			return err
		}
		for _, m := range report.Messages {
			switch m.Outcome {
			case support.InFlight:
				return fmt.Errorf("it is too late: a call for %s is in flight, but if that fails there will be no other", shownID(m))
			case support.Unknown:
				return fmt.Errorf("it is too late: %s was settled a moment ago, and \"shaper trace\" says how", shownID(m))
			}
		}
		return nil
	})
}

func writeCancelled(w io.Writer, _ term.Style, msgs []support.Message) error {
	for _, m := range msgs {
		if m.Reason == "" {
			continue
		}
		if _, err := fmt.Fprintf(w, "Cancelled %s, published at %s. It will not be sent.\n", shownID(m), exactTime(m.Time)); err != nil {
			return err
		}
	}
	return nil
}
