package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/jsonstream"
	"github.com/shaper/shaper/internal/logging"
	"github.com/shaper/shaper/internal/send"
	"github.com/shaper/shaper/internal/term"
)

// logProgressEvery is how often progress is printed where stderr is not a terminal.
const logProgressEvery = 30 * time.Second

type sendFlags struct {
	url, rate, key, method string
	concurrency            int
	headers                []string
	route, subject, output string
	giveUp                 durationFlag
}

func newSendCommand() *cobra.Command {
	var f sendFlags
	cmd := &cobra.Command{
		Use:   "send [FILE]",
		Short: "Send a file of JSON to an API within its limits, with no server",
		Long: `Send each JSON value of FILE, or of stdin, to an API, and write one line for each outcome. The
input is JSON Lines, or one array. Describe the API with --url, or use a route of a file with -c.

With -o, the same command after an interruption sends only what is not yet settled, under the same
budgets and idempotency keys. The exit status is 0 if every item was delivered.`,
		Example: `  shaper send --url https://api.example.com/v1/sms --rate 50/s -H "Authorization: Bearer $TOKEN" < in.jsonl
  shaper send --url 'https://api.example.com/users/{json.id}' --method PUT --rate 600/minute users.json -o done.jsonl
  shaper send -c openai.toml --route openai prompts.jsonl -o answers.jsonl`,
		Args: cobra.MaximumNArgs(1),
		RunE: f.run,
	}
	cmd.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveDefault)
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.url, "url", "", "the `URL` to call, which can have placeholders such as {json.id}")
	flags.StringVar(&f.rate, "rate", "", "space the calls evenly at this `rate`, such as 50/s or 600/minute")
	flags.StringVar(&f.key, "key", "", "give each value of this `field` or template a rate and a line of its own")
	flags.StringVarP(&f.method, "method", "X", "", "the HTTP `method` (default POST)")
	flags.IntVar(&f.concurrency, "concurrency", 0, "the most calls in flight (default: as many as the rate needs)")
	flags.StringArrayVarP(&f.headers, "header", "H", nil, "a header, as `'Name: value'`: of each call with --url, else of each message")
	flags.StringVarP(&f.output, "output", "o", "", "write the outcomes to this `file`, and resume from it")
	flags.StringVar(&f.route, "route", "", "use the route of this `name` in the file; needed if it has several")
	flags.StringVar(&f.subject, "subject", "", "the messages' `subject`, for a route whose templates read it")
	flags.Var(&f.giveUp, "give-up", "stop once the API has failed every call for so long (default 10s at the start, then 5m)")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("route", completeRouteFlag))
	return cmd
}

func (f *sendFlags) run(cmd *cobra.Command, args []string) error {
	// A closed terminal or pipe must stop the job in order, as Ctrl-C does.
	signal.Ignore(syscall.SIGPIPE)
	ctx := cmd.Context()
	if !signal.Ignored(syscall.SIGHUP) { // nohup ignores it.
		var stop func()
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGHUP)
		defer stop()
	}
	job, file, err := f.newJob(cmd)
	if err != nil {
		return err
	}
	name := "stdin"
	job.Input, job.Stdout = cmd.InOrStdin(), cmd.OutOrStdout()
	if len(args) == 1 && args[0] != "-" {
		input, err := os.Open(args[0])
		if err != nil {
			return wrongCall("cannot read the input: %w", err)
		}
		defer input.Close()
		if info, err := input.Stat(); err == nil && info.IsDir() {
			return wrongCall("%s is a folder: name one file, or join several with cat", args[0])
		}
		name, job.Input = args[0], input
	}

	mask := logging.NewMask(file.Secrets)
	screen, style := term.NewScreen(cmd.ErrOrStderr()), term.StyleFor(cmd.ErrOrStderr())
	if term.IsTerminal(job.Input) {
		screen.Print("Type one JSON value on each line, and end with Ctrl-D.\n")
	} else {
		job.Watch = showProgress(screen, style, mask)
	}
	if term.IsTerminal(job.Stdout) && screen.Live() {
		job.Stdout = screen // so that the lines appear above the bar
	}
	start := time.Now()
	last, err := job.Run(ctx)
	screen.Print("")
	if _, invalid := errors.AsType[*jsonstream.Error](err); invalid {
		err = fmt.Errorf("%s: %w", name, err)
	}
	if _, refused := errors.AsType[*send.RefusedError](err); refused {
		return wrongCallError{err}
	}
	if err == nil || last.Settled() > 0 {
		screen.Print(mask.Text(last.Summary(style, time.Since(start))))
	}
	return mask.Error(explainEnd(last, err, job.OutputPath))
}

// showProgress returns a send.Job's Watch.
func showProgress(screen *term.Screen, style term.Style, mask logging.Mask) func(send.Progress) {
	logged := time.Now()
	return func(p send.Progress) {
		if screen.Live() {
			screen.Show(mask.Text(p.Text(style, screen.Columns())))
		} else if time.Since(logged) >= logProgressEvery {
			logged = time.Now()
			screen.Print(mask.Text(p.Text(style, 0)))
		}
	}
}

// explainEnd returns nil if every item was delivered, and otherwise says what to do next.
func explainEnd(last send.Progress, err error, outputPath string) error {
	if err == nil && last.Failed == 0 {
		return nil
	}
	if err == nil {
		return fmt.Errorf("%s failed; each has a line in %s with its request and the reason", term.Plural(last.Failed, "item"), cmp.Or(outputPath, "the output"))
	}
	if errors.Is(err, context.Canceled) {
		err = context.Canceled // A signal's own cause is worded for programmers.
	}
	rest := "the rest"
	if last.Total > 0 {
		rest = "the " + term.Plural(last.Total-last.Settled(), "remaining item")
	}
	switch {
	case send.Resumable(outputPath):
		return fmt.Errorf("%w\nNothing is lost. The same command sends %s.", err, rest) //nolint:revive,staticcheck // It ends in a sentence for the user.
	case last.Settled() > 0:
		return fmt.Errorf("%w\nThe same command would start again from the first item. A job with -o FILE can be resumed.", err) //nolint:revive,staticcheck // It ends in a sentence for the user.
	}
	return err
}
