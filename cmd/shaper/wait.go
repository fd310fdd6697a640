package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/internal/timer"
)

func newWaitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait ROUTE",
		Short: "Wait until what has been published is settled",
		Long: `Wait until every message that was published before this command started has been delivered, dead-lettered
or dropped. The exit status is then 0, and it is 1 if the timeout comes first.`,
		Example: `  shaper wait sms --timeout 10m
  shaper wait sms --key acme`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRoute,
		RunE:              waitForRoute,
	}
	cmd.Flags().String("key", "", "wait only for messages with this `key`: that of a line, or of a limit")
	cmd.Flags().String("timeout", "", "give up after this `duration`; by default, never")
	addJSONFlag(cmd)
	return cmd
}

func waitForRoute(cmd *cobra.Command, args []string) (err error) {
	var timeout time.Duration
	if flag := cmd.Flag("timeout"); flag.Changed {
		timeout, err = algorithms.ParseDuration(flag.Value.String())
		if err != nil || timeout <= 0 {
			return wrongCall("--timeout %q is not a duration above zero, such as 30s or 2h", term.Short(flag.Value.String(), 80))
		}
	}
	t, err := findKeyed(cmd, args[0])
	if err != nil {
		return err
	}
	began := time.Now()
	var last support.Report
	bar := term.NewProgress(cmd.ErrOrStderr(), "Seconds waited:", 0)
	wait := func(ctx context.Context, space store.Space) error {
		if timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(ctx, began.Add(timeout))
			defer cancel()
		}
		return support.Desk{Space: space}.Wait(ctx, t.route, keyFlag(cmd), func(pending support.Report) {
			last = pending
			bar.Set(int64(time.Since(began).Seconds()))
		})
	}
	err = withSpace(cmd, t.file, wait)
	// The command's own embedded server gives way to a worker that starts. The wait goes on with that worker.
	for errors.Is(err, context.Canceled) && timer.Sleep(cmd.Context(), time.Second) {
		err = withSpace(cmd, t.file, wait)
	}
	bar.Done()
	timedOut := timeout > 0 && errors.Is(err, context.DeadlineExceeded)
	if err != nil && !timedOut {
		return err
	}
	if wantsJSON(cmd) {
		err = printJSON(cmd, struct {
			Settled bool    `json:"settled"`
			Seconds float64 `json:"seconds"`
		}{!timedOut, time.Since(began).Seconds()})
	}
	if !timedOut {
		return err
	}
	printNotes(cmd, last.Notes)
	if len(last.Messages) == 0 {
		return fmt.Errorf("after %s, it is not known whether all is settled for %s", term.Duration(timeout), t)
	}
	return fmt.Errorf("after %s, messages still wait for %s, such as %s", term.Duration(timeout), t, shownID(last.Messages[0]))
}
