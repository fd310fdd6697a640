package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/term"
)

func newDLQReplayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replay [SEQUENCE...]",
		Short: "Send dead letters through their routes again",
		Long: `Move dead letters back to their own routes, where they are paced like any message. They cannot
overflow, and max_wait counts from now. No worker needs to be running.

Each letter is moved once, so a replay that was interrupted or killed can be run again.

--exec runs a shell command for each letter, with the body on stdin, and sends what the command writes
to stdout. If the command fails or writes nothing, that letter stays as it is.

On a route that collapses, an old letter can overwrite newer state at the receiver, so it asks first.`,
		Example: `  shaper dlq replay --route sms
  shaper dlq replay --reason retries_exhausted --since 2h
  shaper dlq replay --detail "missing field" --exec "jq -c '.text = .message'" --dry-run
  shaper dlq replay 42 43`,
	}
	cmd.Flags().String("exec", "", "pass each body through this shell `command`")
	addDryRunFlag(cmd)
	addYesFlag(cmd)
	return withLetters(cmd, replayLetters)
}

func addDryRunFlag(cmd *cobra.Command) {
	cmd.Flags().Bool("dry-run", false, "show what would happen, and change nothing")
}

func (job letterJob) isDryRun() bool { return job.cmd.Flag("dry-run").Value.String() == "true" }

func replayLetters(ctx context.Context, job letterJob) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var left uint64
	var firstCause error
	how := deadletter.Replay{
		RouteID: job.routeID,
		Left:    func(err error) { left, firstCause = left+1, cmp.Or(firstCause, err) },
		Waiting: func() {
			job.cmd.PrintErrln("Waiting for another replay to end. One that was killed is given a few seconds.")
		},
	}
	if flag := job.cmd.Flag("exec"); flag.Changed {
		if strings.TrimSpace(flag.Value.String()) == "" {
			return wrongCall("--exec is empty; give a command that reads a body from stdin and writes it to stdout")
		}
		how.Mend = func(ctx context.Context, k *deadletter.Kept) error {
			err := mendBody(ctx, flag.Value.String(), job.cmd.ErrOrStderr(), k)
			if errors.Is(err, errCannotExec) {
				stop(err)
			}
			return err
		}
	}
	replay := job.replay
	if job.isDryRun() {
		replay = job.previewReplay
	} else if err := job.confirmIfCollapsing(ctx); err != nil {
		return err
	}
	count, err := replay(ctx, how)
	if err == nil && left > 0 {
		err = fmt.Errorf("%s could not be replayed: %w", term.Plural(left, "dead letter"), firstCause)
	}
	return job.finish("replay", count, err)
}

func (job letterJob) replay(ctx context.Context, how deadletter.Replay) (uint64, error) {
	defer job.showProgress("Replaying")()
	return job.Replay(ctx, how)
}

// previewReplay counts the letters that a replay would move, and shows the first as they would be sent.
func (job letterJob) previewReplay(ctx context.Context, how deadletter.Replay) (count uint64, err error) {
	const shown = 20
	table := term.Table{Header: []string{"SEQUENCE", "ROUTE", "IDEMPOTENCY KEY", "BODY"}, Right: []int{0}}
	done := job.showProgress("Trying")
	err = job.DryRun(ctx, how, func(k *deadletter.Kept) {
		count++
		id := "the same"
		if k.GetsNewID() {
			id = "new"
		}
		if count <= shown {
			table.Row(strconv.FormatUint(k.Sequence, 10), term.Short(k.Route, 64), id, term.Short(strings.TrimSpace(string(k.Message.Body)), 120))
		}
	})
	done()
	if count == 0 || wantsJSON(job.cmd) {
		return count, err
	}
	out := job.cmd.OutOrStdout()
	return count, cmp.Or(err, table.Write(out, term.StyleFor(out)))
}

// routeID returns the ID of the file's route that owns a letter.
func (job letterJob) routeID(k *deadletter.Kept) (string, error) {
	if k.Message.Subject == "" {
		return "", fmt.Errorf("number %d has no Shaper-Subject, so shaper did not store it", k.Sequence)
	}
	want := cmp.Or(k.RouteID, k.Route)
	for i := range job.file.Worker.Routes {
		if route := &job.file.Worker.Routes[i]; cmp.Or(route.ID, route.Name) == want {
			return want, nil
		}
	}
	return "", fmt.Errorf("%s has no route with the id %q; add one, or purge the letters of route %q", filePath(job.cmd), want, k.Route)
}

func newDLQPurgeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "purge [SEQUENCE...]",
		Short: "Delete dead letters",
		Long:  "Delete the dead letters that meet the filters, for good. Those that arrive meanwhile are kept.",
		Example: `  shaper dlq purge --route sms --reason overflow
  shaper dlq purge 42 --yes`,
	}
	addYesFlag(cmd)
	addDryRunFlag(cmd)
	return withLetters(cmd, purgeLetters)
}

func purgeLetters(ctx context.Context, job letterJob) error {
	if yes, _ := job.cmd.Flags().GetBool("yes"); !yes || job.isDryRun() {
		done := job.showProgress("Counting")
		count, err := job.Count(ctx)
		done()
		if job.isDryRun() {
			return job.finish("purge", count, err)
		}
		if err == nil && count > 0 {
			err = confirm(job.cmd, fmt.Sprintf("Delete %s for good?", term.Plural(count, "dead letter")))
		}
		if err != nil {
			return err
		}
	}
	done := job.showProgress("Purging")
	purged, err := job.Purge(ctx)
	done()
	return job.finish("purge", purged, err)
}

// finish says how many letters were dealt with, also when err ended the job early. verb is "replay"
// or "purge".
func (job letterJob) finish(verb string, count uint64, err error) error {
	if err == nil && count == 0 && job.numbered {
		return errNoLetter
	}
	for _, passing := range []error{context.Canceled, parking.ErrLockLapsed} {
		if errors.Is(err, passing) {
			err = fmt.Errorf("%w; run the same command again for the rest", passing)
		}
	}
	words := map[string]string{"replay": "Replayed", "purge": "Purged"}[verb]
	if job.isDryRun() {
		words = "Would " + verb
	}
	if wantsJSON(job.cmd) {
		return cmp.Or(err, printJSON(job.cmd, map[string]uint64{strings.ToLower(strings.ReplaceAll(words, " ", "_")): count}))
	}
	_, printErr := fmt.Fprintf(job.cmd.OutOrStdout(), "%s %s.\n", words, term.Plural(count, "dead letter"))
	return cmp.Or(err, printErr)
}

// confirmIfCollapsing asks before letters are replayed to a route that collapses.
func (job letterJob) confirmIfCollapsing(ctx context.Context) error {
	collapsing := map[string]string{}
	for _, route := range job.file.Worker.Routes {
		if route.Collapse.Key != "" {
			collapsing[cmp.Or(route.ID, route.Name)] = route.Name
		}
	}
	if len(collapsing) == 0 {
		return nil
	}
	var name string
	found := errors.New("found")
	err := job.Each(ctx, func(k *deadletter.Kept) error {
		if name = collapsing[cmp.Or(k.RouteID, k.Route)]; name != "" {
			return found
		}
		return nil
	})
	if !errors.Is(err, found) {
		return err
	}
	return confirm(job.cmd, fmt.Sprintf("Route %q sends only the last message of each key, so an old one may overwrite newer state at the receiver. Replay anyway?", name))
}
