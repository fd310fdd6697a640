package main

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/internal/term"
)

func newQueueCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "queue",
		Short: "See the messages that wait",
		Example: `  shaper queue list sms --key acme
  shaper queue show sms order-77`,
	}
	list := &cobra.Command{
		Use:   "list ROUTE",
		Short: "List the messages that wait on a route",
		Long: `List the oldest messages that wait or are in flight, without their bodies, wherever they are: in the
route's stream, parked, or in the worker.`,
		Example: `  shaper queue list sms
  shaper queue list sms --key acme --limit 1000 --json`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRoute,
		RunE:              listQueue,
	}
	list.Flags().String("key", "", "only messages with this `key`: that of a line, or of a limit")
	addLimitFlag(list, "oldest")
	addJSONFlag(list)
	show := &cobra.Command{
		Use:   "show ROUTE ID",
		Short: "Show a waiting message whole",
		Long: `Show a waiting message with its headers and body. The ID is the publisher's Nats-Msg-Id, or shaper's own.
Bytes that are not plain text are escaped; --json and --raw give them exactly.`,
		Example: `  shaper queue show sms order-77
  shaper queue show sms order-77 --raw > body.json`,
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeRoute,
		RunE:              showQueued,
	}
	show.Flags().Bool("raw", false, "write only the body, byte for byte")
	addJSONFlag(show)
	show.MarkFlagsMutuallyExclusive("raw", "json")
	cmd.AddCommand(list, show)
	return cmd
}

func listQueue(cmd *cobra.Command, args []string) error {
	limit, err := limitOf(cmd)
	if err != nil {
		return err
	}
	t, err := findKeyed(cmd, args[0])
	if err != nil {
		return err
	}
	report, err := askDesk(cmd, t.file, func(ctx context.Context, desk support.Desk) (support.Report, error) {
		return desk.Queue(ctx, t.route, keyFlag(cmd), limit)
	})
	switch {
	case err != nil:
		return err
	case report.More:
		report.Notes = append(report.Notes, "These are the oldest "+term.Count(len(report.Messages))+", and more wait.")
	case len(report.Messages) == 0 && len(report.Notes) == 0 && !wantsJSON(cmd):
		report.Notes = []string{"Nothing waits for " + t.String() + "."}
	}
	return printReport(cmd, report, writeQueue)
}

func writeQueue(w io.Writer, style term.Style, msgs []support.Message) error {
	table := term.Table{Header: []string{"ID", "KEY", "SUBJECT", "PUBLISHED", "STATE"}}
	for _, m := range msgs {
		state := describeOutcome(m)
		if !m.Due.IsZero() {
			state += ", due " + m.Due.Local().Format(time.DateTime)
		}
		table.Row(shownID(m), term.Short(m.Key, 24), term.Short(m.Subject, 32), m.Time.Local().Format(time.DateTime), state)
	}
	return table.Write(w, style)
}

func showQueued(cmd *cobra.Command, args []string) error {
	if err := checkID(args[1]); err != nil {
		return err
	}
	t, err := findTarget(cmd, args[0], config.NeedServer)
	if err != nil {
		return err
	}
	report, err := askDesk(cmd, t.file, func(ctx context.Context, desk support.Desk) (support.Report, error) {
		report, err := desk.Show(ctx, t.route, args[1])
		if err == nil && len(report.Messages) == 0 {
			printNotes(cmd, report.Notes)
			err = explainMissing(ctx, desk, t.route, args[1], "it no longer waits")
		}
		return report, err
	})
	switch {
	case err != nil:
		return err
	case wantsJSON(cmd):
		return printWholeJSON(cmd, report)
	case cmd.Flag("raw").Value.String() != "true":
		return printReport(cmd, report, writeStories)
	case len(report.Messages) > 1:
		return wrongCall("--raw writes one body, and several messages have this ID; give shaper's own ID of one, or use --json")
	case report.Messages[0].Truncated:
		return errors.New("the body is too large for the worker's answer; without --raw, its start is shown")
	}
	_, err = cmd.OutOrStdout().Write(report.Messages[0].Whole.Body)
	return err
}

func printWholeJSON(cmd *cobra.Command, report support.Report) error {
	type whole struct {
		support.Message
		exactContent

		Truncated bool `json:"truncated,omitempty"`
	}
	var msgs []whole
	for _, m := range report.Messages {
		msgs = append(msgs, whole{m, contentOf(m.Whole), m.Truncated})
	}
	return printJSON(cmd, struct {
		support.Report

		Messages []whole `json:"messages"`
	}{report, msgs})
}
