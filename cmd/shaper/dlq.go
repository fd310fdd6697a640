package main

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/daemon"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/message"
)

func newDLQCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dlq",
		Short: "See, replay and purge dead letters",
		Example: `  shaper dlq list --route sms
  shaper dlq replay --route sms --reason retries_exhausted --since 2h`,
	}
	cmd.AddCommand(newDLQListCommand(), newDLQShowCommand(), newDLQReplayCommand(), newDLQPurgeCommand())
	return cmd
}

// letterJob is what a dlq command works on.
type letterJob struct {
	*deadletter.Selection

	cmd   *cobra.Command
	file  *config.File
	store *deadletter.Store
	// numbered says that the letters were named by sequence.
	numbered bool
}

// withLetters gives cmd the filters and sequences of every dlq command, and makes it run do on the
// letters that they choose.
func withLetters(cmd *cobra.Command, do func(context.Context, letterJob) error) *cobra.Command {
	flags := cmd.Flags()
	flags.String("route", "", "only letters of this `route`")
	flags.String("reason", "", "only letters with this `reason`: "+strings.Join(reasonNames(), ", "))
	flags.String("key", "", "only letters with exactly this `key`")
	flags.String("detail", "", "only letters whose detail contains this `text`, in any letter case")
	flags.String("since", "", "only letters stored since a `time`: 2h, 2026-05-01 or 2026-05-01T09:30:00Z")
	addJSONFlag(cmd)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("route", completeRouteFlag))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("reason", cobra.FixedCompletions(reasonNames(), cobra.ShellCompDirectiveNoFileComp)))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		filter, err := letterFilter(cmd, args)
		if err != nil {
			return err
		}
		file, err := loadFile(cmd, config.NeedServer)
		if err != nil {
			return err
		}
		daemon.TuneGC()
		return withSpace(cmd, file, func(ctx context.Context, space store.Space) (err error) {
			job := letterJob{cmd: cmd, file: file, store: deadletter.Look(space), numbered: len(args) > 0}
			if cmd.Flag("route").Changed {
				filter.Route, err = job.routeName(ctx, cmd.Flag("route").Value.String())
				if err != nil {
					return err
				}
			}
			job.Selection, err = job.store.Select(ctx, filter)
			if err != nil {
				return err
			}
			return do(ctx, job)
		})
	}
	return cmd
}

// routeName checks --route. A route that has left the file can be named while it has letters.
func (job letterJob) routeName(ctx context.Context, name string) (string, error) {
	counts, err := job.store.Counts(ctx)
	if err != nil || counts[name] > 0 {
		return name, err
	}
	if route, err := findRoute(job.file, name); err == nil {
		return route.Name, nil
	}
	names := slices.AppendSeq(routeNames(job.file), maps.Keys(counts))
	slices.Sort(names)
	return "", noSuch("route", name, slices.Compact(names))
}

// showProgress draws a bar while letters are read, until done is called.
func (job letterJob) showProgress(label string) (done func()) {
	bar := term.NewProgress(job.cmd.ErrOrStderr(), label, int64(job.Most()))
	job.Progress = func(looked uint64) { bar.Set(int64(looked)) }
	return func() {
		job.Progress = nil
		bar.Done()
	}
}

// letterFilter reads every filter but --route. A flag that is given empty never widens the choice.
func letterFilter(cmd *cobra.Command, args []string) (filter deadletter.Filter, err error) {
	for _, arg := range args {
		sequence, err := strconv.ParseUint(arg, 10, 63)
		if err != nil || sequence == 0 {
			return filter, wrongCall("%q is not a dead letter's sequence, as dlq list shows it; a route is chosen with --route", term.Short(arg, 80))
		}
		filter.Sequences = append(filter.Sequences, sequence)
	}
	if flag := cmd.Flag("reason"); flag.Changed {
		filter.Reason = message.Reason(strings.ReplaceAll(strings.ToLower(flag.Value.String()), "-", "_"))
		if !slices.Contains(message.Reasons, filter.Reason) {
			return filter, noSuch("reason", flag.Value.String(), reasonNames())
		}
	}
	if flag := cmd.Flag("key"); flag.Changed {
		filter.Key = new(flag.Value.String())
	}
	if flag := cmd.Flag("detail"); flag.Changed {
		filter.Detail = flag.Value.String()
		if filter.Detail == "" {
			return filter, wrongCall("--detail is empty, which every letter would match; give some text, or leave it out")
		}
	}
	if flag := cmd.Flag("since"); flag.Changed {
		filter.Since, err = parseSince(flag.Value.String(), time.Now())
	}
	return filter, err
}

func reasonNames() (names []string) {
	for _, reason := range message.Reasons {
		names = append(names, string(reason))
	}
	return names
}

// parseSince reads a time, in now's zone unless it gives one, or a duration before now.
func parseSince(text string, now time.Time) (time.Time, error) {
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), now.Location()); err == nil {
			return at, nil
		}
	}
	if ago, err := algorithms.ParseDuration(text); err == nil {
		return now.Add(-ago), nil
	}
	return time.Time{}, wrongCall("--since %q is neither a duration, such as 2h, nor a time, such as 2026-05-01 or 2026-05-01T09:30:00Z", term.Short(text, 80))
}
