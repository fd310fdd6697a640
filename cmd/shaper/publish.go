package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/embedded"
	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/publish"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/term"
)

// longestSubject leaves room in the 4,096 bytes that a server allows a protocol line.
const longestSubject = 3800

func newPublishCommand() *cobra.Command {
	var (
		count   int64
		headers []string
	)
	cmd := &cobra.Command{
		Use:   "publish SUBJECT [BODY]",
		Short: "Publish messages",
		Long: `Publish BODY, --count times. With neither, publish each line of stdin that is not blank, or each
value if stdin is pretty-printed JSON.

Where a stream holds the subject, the report counts what it stored. Otherwise the messages go to
the subject's subscribers, with a reply subject, and it is an error if there are none. On the
embedded server this works before the worker has started.`,
		Example: `  shaper publish sms.acme '{"to": "+15550100"}' --count 100
  shaper publish sms.acme -H 'Tenant: acme' < messages.jsonl`,
		Args: cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			subject := args[0]
			if err := checkPublishSubject(subject); err != nil {
				return err
			}
			header, err := parseHeaders(headers)
			if err != nil {
				return err
			}
			if count < 1 {
				return wrongCall("--count must be at least 1")
			}
			file, err := loadFile(cmd, config.NeedServer)
			if err == nil && file.UsesEmbedded() { // The sources will be created, so their variables must be set.
				file, err = loadFile(cmd, config.NeedServer|config.NeedLimits)
			}
			if err != nil {
				return err
			}
			if len(args) == 2 || cmd.Flags().Changed("count") {
				body := []byte(strings.Join(args[1:], ""))
				return runPublish(cmd, file, publish.NewJob(subject, header, publish.Repeat(body, count)), count)
			}
			if term.IsTerminal(cmd.InOrStdin()) {
				cmd.PrintErrln("Type one message on each line, and end with Ctrl-D.")
			}
			return runPublish(cmd, file, publish.NewJob(subject, header, publish.Lines(cmd.InOrStdin())), 0)
		},
	}
	cmd.Flags().Int64VarP(&count, "count", "n", 1, "how many times to publish BODY")
	cmd.Flags().StringArrayVarP(&headers, "header", "H", nil, "a header for each message, as `'Name: value'`; may be repeated")
	addJSONFlag(cmd)
	return cmd
}

func checkPublishSubject(subject string) error {
	if !server.IsValidPublishSubject(subject) || strings.ContainsFunc(subject, isSpaceOrControl) || len(subject) > longestSubject {
		return wrongCall("cannot publish to %q: a subject is words with dots between them, with no space, * or >, of up to %d bytes", term.Short(subject, 80), longestSubject)
	}
	return nil
}

func isSpaceOrControl(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }

func parseHeaders(lines []string) (nats.Header, error) {
	header := nats.Header{}
	for i, line := range lines {
		name, value, ok := strings.Cut(line, ":")
		if !ok || !natsmsg.ValidName(name) || strings.ContainsAny(value, "\r\n") {
			return nil, wrongCall("header %d is not one line of the form 'Name: value'", i+1)
		}
		header.Add(name, strings.TrimSpace(value))
	}
	return header, nil
}

func runPublish(cmd *cobra.Command, file *config.File, job *publish.Job, total int64) error {
	idle := time.Duration(math.MaxInt64)
	if file.UsesEmbedded() {
		// Let go of the data folder while stdin is quiet, and between batches if a worker wants it.
		idle = time.Second
		job.ShouldYield = func() bool { return embedded.Wanted(file.Embedded.DataDir) }
	}
	bar := term.NewProgress(cmd.ErrOrStderr(), "publishing", total)
	progress := bar.Set
	if total == 0 && term.IsTerminal(cmd.InOrStdin()) {
		progress = func(int64) {} // the bar would overwrite what is being typed
	}
	var err error
	for more := true; more; more = err == nil && job.More(cmd.Context()) {
		err = withSpace(cmd, file, func(ctx context.Context, space store.Space) error {
			if file.UsesEmbedded() {
				if err := publish.Prepare(ctx, space, file.Worker.Routes, job.Report.Subject); err != nil {
					return err
				}
			}
			return job.Send(ctx, space, idle, progress)
		})
	}
	bar.Done()
	err = cmp.Or(err, cmd.Context().Err())
	if err != nil && job.Report.Published == 0 {
		return err
	}
	return cmp.Or(printPublished(cmd, job.Report), err)
}

func printPublished(cmd *cobra.Command, report publish.Report) error {
	if wantsJSON(cmd) {
		return printJSON(cmd, report)
	}
	text := fmt.Sprintf("Published %s to %s", term.Plural(report.Published, "message"), report.Subject)
	switch {
	case report.Published+report.Duplicates == 0:
		text += ": stdin had no lines."
	case report.Stream == "":
		text += " with core NATS. No stream holds that subject, so only its present subscribers got them."
	case report.Duplicates > 0:
		text += fmt.Sprintf("; stream %s left out %s, by Nats-Msg-Id.", report.Stream, term.Plural(report.Duplicates, "duplicate"))
	default:
		text += ", stored in stream " + report.Stream + "."
	}
	_, err := fmt.Fprintln(cmd.OutOrStdout(), term.Safe(text))
	return err
}
