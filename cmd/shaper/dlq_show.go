package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/term"
)

var errNoLetter = errors.New("there is no such dead letter; see what there is with \"shaper dlq list\"")

func newDLQListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list [SEQUENCE...]",
		Short: "List dead letters",
		Long:  "List the newest dead letters that meet the filters, oldest first and without their bodies.",
		Example: `  shaper dlq list
  shaper dlq list --route sms --key acme --since 1d
  shaper dlq list --limit 0 --json`,
	}
	limit := cmd.Flags().UintP("limit", "n", 20, "how many of the newest to list; 0 is all")
	return withLetters(cmd, func(ctx context.Context, job letterJob) error {
		most, exact := job.Most(), job.WholeRoutes()
		if err := job.keepNewest(ctx, *limit); err != nil {
			return err
		}
		if wantsJSON(cmd) {
			_, err := job.printJSON(ctx, false)
			return err
		}
		listed, err := job.printTable(ctx)
		switch {
		case err != nil:
		case listed == 0:
			cmd.PrintErrln("No dead letters.")
		case exact && listed < most:
			cmd.PrintErrf("These are the newest %s of %s; --limit shows more.\n", term.Count(listed), term.Count(most))
		case listed == uint64(*limit) && listed < most:
			cmd.PrintErrf("These are the newest %s; --limit shows any more.\n", term.Count(listed))
		}
		return err
	})
}

func newDLQShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show [SEQUENCE...]",
		Short: "Show dead letters whole",
		Long: `Show the dead letters with the given sequences, or else the newest that meets the filters.
Bytes that are not plain text are escaped; --json and --raw give them exactly.`,
		Example: `  shaper dlq show 42
  shaper dlq show --route sms --reason rejected
  shaper dlq show 42 --raw > body.json`,
	}
	limit := cmd.Flags().UintP("limit", "n", 1, "how many of the newest to show; 0 is all")
	raw := cmd.Flags().Bool("raw", false, "write only the body of one letter, byte for byte")
	withLetters(cmd, func(ctx context.Context, job letterJob) error {
		if err := job.keepNewest(ctx, *limit); err != nil {
			return err
		}
		if *raw {
			count, err := job.Count(ctx)
			if err != nil {
				return err
			}
			if count > 1 {
				return wrongCall("--raw writes one body, and %s would run together; choose one letter, or use --json", term.Count(count))
			}
		}
		show := job.printWhole
		if wantsJSON(cmd) {
			show = job.printJSON
		}
		shown, err := show(ctx, !*raw)
		if err == nil && shown == 0 {
			return errNoLetter
		}
		return err
	})
	cmd.MarkFlagsMutuallyExclusive("raw", "json")
	return cmd
}

// keepNewest applies --limit. Its default does not apply to letters that are named.
func (job letterJob) keepNewest(ctx context.Context, limit uint) error {
	if limit == 0 || job.numbered && !job.cmd.Flag("limit").Changed {
		return nil
	}
	defer job.showProgress("Searching")()
	return job.Newest(ctx, uint64(limit))
}

// each visits the letters, whole or as they are listed, and counts them.
func (job letterJob) each(ctx context.Context, whole bool, visit func(n uint64, k *deadletter.Kept) error) (count uint64, err error) {
	err = job.Each(ctx, func(k *deadletter.Kept) error {
		if whole {
			if err := job.store.Complete(ctx, k); err != nil {
				return err
			}
		}
		count++
		return visit(count, k)
	})
	return count, err
}

func (job letterJob) printTable(ctx context.Context) (uint64, error) {
	// A table is aligned a page at a time, so that a million rows need no more memory.
	const page = 5000
	out := job.cmd.OutOrStdout()
	table := term.Table{Header: []string{"SEQUENCE", "STORED", "ROUTE", "REASON", "KEY", "SUBJECT", "DETAIL"}, Right: []int{0}}
	count, err := job.each(ctx, false, func(n uint64, k *deadletter.Kept) (err error) {
		table.Row(strconv.FormatUint(k.Sequence, 10), k.Time.Local().Format(time.DateTime), term.Short(k.Route, 64),
			term.Short(string(k.Reason), 20), term.Short(k.Message.Key, 24), term.Short(k.Message.Subject, 32), term.Short(k.Detail, 60))
		if n%page == 0 {
			err, table = table.Write(out, term.StyleFor(out)), term.Table{Right: table.Right}
		}
		return err
	})
	if err != nil || count == 0 {
		return count, err
	}
	return count, table.Write(out, term.StyleFor(out))
}

// printWhole writes each letter for a person to read, or else only its body.
func (job letterJob) printWhole(ctx context.Context, described bool) (uint64, error) {
	out := job.cmd.OutOrStdout()
	style := term.StyleFor(out)
	return job.each(ctx, true, func(n uint64, k *deadletter.Kept) error {
		m := k.Message
		if !described {
			_, err := out.Write(m.Body)
			return err
		}
		var text strings.Builder
		if n > 1 {
			text.WriteString("\n")
		}
		field := fieldWriter(&text, style)
		fmt.Fprintln(&text, style.Bold(fmt.Sprint("Dead letter ", k.Sequence)))
		field("Route", k.Route)
		field("Reason", string(k.Reason))
		field("Detail", k.Detail)
		field("Subject", m.Subject)
		field("Key", m.Key)
		field("Published", m.Published.Local().Format(time.RFC3339))
		field("Stored", k.Time.Local().Format(time.RFC3339))
		field("Attempts", strconv.Itoa(m.Attempts))
		field("ID", k.ID)
		writeContent(&text, style, m)
		_, err := io.WriteString(out, text.String())
		return err
	})
}
