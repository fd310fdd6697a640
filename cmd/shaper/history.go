package main

import (
	"context"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/message"
)

func newHistoryCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history ROUTE",
		Short: "List what became of a route's messages",
		Long:  "List the newest messages that have had a call or an outcome and meet the filters, oldest first.",
		Example: `  shaper history sms --key acme --since 2h
  shaper history sms --outcome dead_lettered --json`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRoute,
		RunE:              showHistory,
	}
	flags := cmd.Flags()
	flags.String("key", "", "only messages of the line with this `key`")
	flags.String("outcome", "", "only messages with this `outcome`: delivered, dropped, dead_lettered, or a reason such as expired")
	flags.String("since", "", "only messages with a call or an outcome since a `time`: 2h, 2026-05-01 or 2026-05-01T09:30:00Z")
	addLimitFlag(cmd, "newest")
	addJSONFlag(cmd)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("outcome", cobra.FixedCompletions(outcomeNames(), cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

// addLimitFlag gives a command --limit, which limitOf reads.
func addLimitFlag(cmd *cobra.Command, which string) {
	cmd.Flags().UintP("limit", "n", 100, "how many of the "+which+" to list; 0 is the most, "+term.Count(history.MostMessages))
}

func limitOf(cmd *cobra.Command) (int, error) {
	limit, err := cmd.Flags().GetUint("limit")
	if limit > history.MostMessages {
		return 0, wrongCall("--limit can be at most %s", term.Count(history.MostMessages))
	}
	return int(limit), err
}

func outcomeNames() []string {
	return slices.Concat([]string{history.Delivered, history.Dropped, history.DeadLettered}, reasonNames(),
		[]string{string(message.ReasonPurged), string(message.ReasonSuperseded), string(message.ReasonNoAnswer), string(message.ReasonLeft)})
}

func historyFilter(cmd *cobra.Command) (filter history.Filter, err error) {
	filter.Key = keyFlag(cmd)
	if flag := cmd.Flag("outcome"); flag.Changed {
		filter.Outcome = strings.ReplaceAll(strings.ToLower(flag.Value.String()), "-", "_")
		if !slices.Contains(outcomeNames(), filter.Outcome) {
			return filter, noSuch("outcome", flag.Value.String(), outcomeNames())
		}
	}
	if flag := cmd.Flag("since"); flag.Changed {
		filter.Since, err = parseSince(flag.Value.String(), time.Now())
		if err != nil {
			return filter, err
		}
	}
	filter.Limit, err = limitOf(cmd)
	return filter, err
}

func showHistory(cmd *cobra.Command, args []string) error {
	filter, err := historyFilter(cmd)
	if err != nil {
		return err
	}
	t, err := findLine(cmd, args[0])
	if err != nil {
		return err
	}
	report, err := askDesk(cmd, t.file, func(ctx context.Context, desk support.Desk) (support.Report, error) {
		bar := term.NewProgress(cmd.ErrOrStderr(), "Percent searched:", 100)
		defer bar.Done()
		filter.Progress = func(done, total int) { bar.Set(int64(100 * done / total)) }
		return desk.History(ctx, t.route, filter)
	})
	switch {
	case err != nil:
		return err
	case report.More:
		report.Notes = append(report.Notes, "These are the newest "+term.Count(len(report.Messages))+"; --limit shows more.")
	case len(report.Messages) == 0 && !report.HistoryFrom.IsZero():
		report.Notes = append(report.Notes, "Nothing matches in the history, which begins at "+exactTime(report.HistoryFrom)+".")
	}
	return printReport(cmd, noteHistoryOff(t.file, report), writeHistory)
}

func writeHistory(w io.Writer, style term.Style, msgs []support.Message) error {
	const mostCalls = 6
	table := term.Table{Header: []string{"ID", "KEY", "PUBLISHED", "SETTLED", "OUTCOME", "CALLS"}}
	for _, m := range msgs {
		var calls []string
		if earlier := len(m.Calls) - mostCalls; earlier > 0 {
			calls = append(calls, "("+term.Count(earlier)+" earlier)")
		}
		for _, c := range m.Calls[max(len(m.Calls)-mostCalls, 0):] {
			calls = append(calls, describeAnswer(c))
		}
		settled := ""
		if !m.Settled.IsZero() {
			settled = m.Settled.Local().Format(time.DateTime)
		}
		table.Row(shownID(m), term.Short(m.Key, 24), m.Time.Local().Format(time.DateTime), settled, term.Safe(describeOutcome(m)), term.Safe(strings.Join(calls, " ")))
	}
	return table.Write(w, style)
}
