package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/internal/term"
)

func newTraceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace ID",
		Short: "Show what became of a message, or where it waits",
		Long: `Show when a message was published, the time and status of each call, and its outcome; or where it
waits, and why. The ID is the publisher's Nats-Msg-Id, or shaper's own, which the receiver sees as the
idempotency key. The exit status is 1 if nothing is known of it.`,
		Example: `  shaper trace order-77
  shaper trace order-77 --json | jq -r '.messages[].outcome'`,
		Args: cobra.ExactArgs(1),
		RunE: trace,
	}
	addJSONFlag(cmd)
	return cmd
}

func trace(cmd *cobra.Command, args []string) error {
	if err := checkID(args[0]); err != nil {
		return err
	}
	file, err := loadFile(cmd, config.NeedServer)
	if err != nil {
		return err
	}
	report, err := askDesk(cmd, file, func(ctx context.Context, desk support.Desk) (support.Report, error) { return desk.Trace(ctx, args[0]) })
	if err != nil {
		return err
	}
	if report.More {
		report.Notes = append(report.Notes, "More messages have this ID than are shown.")
	}
	if err := printReport(cmd, noteHistoryOff(file, report), writeStories); err != nil || len(report.Messages) > 0 {
		return err
	}
	missing := fmt.Sprintf("no message with the ID %q was found waiting", term.Short(args[0], 80))
	if report.HistoryFrom.IsZero() {
		return errors.New(missing)
	}
	return fmt.Errorf("%s, or in the history, which begins at %s", missing, exactTime(report.HistoryFrom))
}

// noteHistoryOff adds a note if the stored history is no longer being added to.
func noteHistoryOff(file *config.File, report support.Report) support.Report {
	if file.Worker.History.Off && !report.HistoryFrom.IsZero() {
		report.Notes = append(report.Notes, "History is turned off in the file, so it may lack what has happened lately.")
	}
	return report
}
