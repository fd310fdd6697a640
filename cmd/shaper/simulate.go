package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/spf13/cobra"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/simulate"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

type simulateFlags struct {
	steady, bursts, values, routes []string
	start, capture, stream         string
	lookups                        string
	lasts, since, callTime         durationFlag
	keys                           int
	list                           bool
}

// durationFlag is a flag that takes a duration as the file does.
type durationFlag time.Duration

func (s *durationFlag) Type() string { return "duration" }

func (s *durationFlag) String() string {
	if *s == 0 {
		return "0"
	}
	return term.Duration(time.Duration(*s))
}

func (s *durationFlag) Set(text string) error {
	d, err := algorithms.ParseDuration(text)
	*s = durationFlag(d)
	return err
}

func newSimulateCommand() *cobra.Command {
	f := simulateFlags{lasts: durationFlag(time.Minute)}
	cmd := &cobra.Command{
		Use:   "simulate",
		Short: "Show what a file would do to given traffic, offline",
		Long: `Run the file's routes on virtual time, with the worker's own scheduler, and report what is
delivered, dropped and dead-lettered, and how long it waits. Nothing is sent or stored.

The traffic is a capture from the file sink, what a stream holds, or a pattern of any number of:

  --steady 'RATE [for DURATION] [at DURATION] [key KEY]'
  --burst  'COUNT [at DURATION] [every DURATION [for DURATION]] [key KEY]'

Each route gets the whole pattern, in messages that are made to fit its templates.`,
		Example: `  shaper simulate --burst 5000
  shaper simulate --steady 20/s --for 10m --keys 50 --burst '5000 at 2m key acme'
  shaper simulate --capture traffic.jsonl --call-time 200ms --list
  shaper simulate --stream ORDERS --since 1d --json`,
		Args:              cobra.ExactArgs(0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringArrayVar(&f.steady, "steady", nil, "evenly spaced messages, at this `rate`")
	flags.StringArrayVar(&f.bursts, "burst", nil, "this `count` of messages at one instant")
	flags.Var(&f.lasts, "for", "how long a pattern lasts where it does not say")
	flags.IntVar(&f.keys, "keys", 1, "spread a pattern over this many keys")
	flags.StringArrayVar(&f.values, "set", nil, "give a placeholder in a pattern a value, as `name=value`: header.Tokens=500")
	flags.StringVar(&f.lookups, "lookups", "", "take lookup entries from the JSON object in this `file`; other keys get those of --set lookup.NAME=VALUE")
	flags.StringVar(&f.start, "start", "", "start a pattern at this RFC 3339 `time` (default: today's midnight, UTC)")
	flags.StringVar(&f.capture, "capture", "", "use the JSON Lines in this `file`, or - for stdin")
	flags.StringVar(&f.stream, "stream", "", "use what the stream of this `name` holds, without consuming it")
	flags.Var(&f.since, "since", "use only so much of the stream's recent history")
	flags.StringArrayVar(&f.routes, "route", nil, "simulate only the route of this `name`; can be repeated")
	flags.Var(&f.callTime, "call-time", "how long each call takes")
	flags.BoolVar(&f.list, "list", false, "print each message's outcome in place of the report")
	addJSONFlag(cmd)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("route", completeRouteFlag))
	for _, ofPattern := range []string{"steady", "burst", "for", "keys", "set", "start"} {
		cmd.MarkFlagsMutuallyExclusive(ofPattern, "capture", "stream")
	}
	return cmd
}

func (f *simulateFlags) run(cmd *cobra.Command) error {
	need := config.NeedLimits
	switch {
	case f.stream != "":
		need |= config.NeedServer
	case f.since != 0:
		return wrongCall("--since is for --stream")
	case f.capture == "" && len(f.steady)+len(f.bursts) == 0:
		return wrongCall("say what traffic to use: --steady 100/s, --burst 5000, --capture FILE or --stream NAME")
	}
	if f.callTime > durationFlag(24*time.Hour) {
		return wrongCall("--call-time can be at most 24h")
	}
	file, err := loadFile(cmd, need)
	if err != nil {
		return err
	}
	simulate.TuneGC()
	traffic, err := f.traffic(cmd, file)
	if err != nil {
		return err
	}
	if f.list {
		return listOutcomes(cmd, traffic, time.Duration(f.callTime))
	}
	report, err := traffic.Run(cmd.Context(), time.Duration(f.callTime), nil)
	switch {
	case err != nil:
		return err
	case wantsJSON(cmd):
		return printJSON(cmd, report)
	}
	return report.Write(cmd.OutOrStdout(), term.StyleFor(cmd.OutOrStdout()))
}

func listOutcomes(cmd *cobra.Command, traffic *simulate.Traffic, callTime time.Duration) error {
	out := bufio.NewWriter(cmd.OutOrStdout()) // keeps its first error for Flush
	each := func(o simulate.Outcome) { _, _ = fmt.Fprintln(out, o) }
	if wantsJSON(cmd) {
		encoder := json.NewEncoder(out)
		each = func(o simulate.Outcome) { _ = encoder.Encode(o) }
	}
	_, err := traffic.Run(cmd.Context(), callTime, each)
	return cmp.Or(out.Flush(), err)
}

func (f *simulateFlags) traffic(cmd *cobra.Command, file *config.File) (*simulate.Traffic, error) {
	var chosen []string
	for _, name := range f.routes {
		route, err := findRoute(file, name)
		if err != nil {
			return nil, err
		}
		chosen = append(chosen, route.Name)
	}
	routes := slices.DeleteFunc(slices.Clone(file.Worker.Routes), func(r shaper.Route) bool {
		source, _ := r.Source.(sources.JetStream)
		elsewhere := f.stream != "" && source.Stream != "" && source.Stream != f.stream
		return chosen == nil && elsewhere || chosen != nil && !slices.Contains(chosen, r.Name)
	})
	if err := f.simulateLookups(routes); err != nil {
		return nil, err
	}
	switch {
	case f.stream != "":
		return f.readStream(cmd, file, routes)
	case f.capture != "":
		return f.readCapture(cmd, routes)
	}
	traffic, err := f.generate(routes)
	if err != nil {
		return nil, wrongCallError{err}
	}
	return traffic, nil
}

func (f *simulateFlags) generate(routes []shaper.Route) (*simulate.Traffic, error) {
	p := simulate.Pattern{Start: time.Now().UTC().Truncate(24 * time.Hour), Keys: f.keys, Values: map[string]string{}}
	if f.keys < 1 || f.lasts <= 0 {
		return nil, errors.New("--keys and --for must be above zero")
	}
	if f.start != "" && p.Start.UnmarshalText([]byte(f.start)) != nil {
		return nil, fmt.Errorf("--start %q is not a time such as 2026-03-01T23:59:30Z", f.start)
	}
	for _, text := range f.values {
		name, value, ok := strings.Cut(text, "=")
		if !ok {
			return nil, fmt.Errorf("--set %q is not of the form header.Tokens=500", text)
		}
		p.Values[strings.Trim(name, "{}")] = value
	}
	for i, text := range slices.Concat(f.steady, f.bursts) {
		flag, parse := "--steady", simulate.ParseSteady
		if i >= len(f.steady) {
			flag, parse = "--burst", simulate.ParseBurst
		}
		flow, err := parse(text, time.Duration(f.lasts))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", flag, err)
		}
		p.Flows = append(p.Flows, flow)
	}
	return p.Generate(routes)
}

func (f *simulateFlags) readCapture(cmd *cobra.Command, routes []shaper.Route) (*simulate.Traffic, error) {
	name, from := "stdin", cmd.InOrStdin()
	if f.capture != "-" {
		file, err := os.Open(f.capture)
		if err != nil {
			return nil, wrongCall("--capture: %w", err)
		}
		defer file.Close()
		name, from = f.capture, file
	}
	traffic, err := simulate.ReadCapture(cmd.Context(), from, routes)
	if err != nil {
		return nil, cmp.Or(cmd.Context().Err(), wrongCall("%s: %w", name, err))
	}
	return traffic, nil
}

func (f *simulateFlags) readStream(cmd *cobra.Command, file *config.File, routes []shaper.Route) (traffic *simulate.Traffic, err error) {
	var since time.Time
	if f.since > 0 {
		since = time.Now().Add(-time.Duration(f.since))
	}
	err = withSpace(cmd, file, func(ctx context.Context, space store.Space) error {
		stream, err := space.JS.Stream(ctx, f.stream)
		if errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrInvalidStreamName) {
			var names []string
			for name := range space.JS.StreamNames(ctx).Name() {
				names = append(names, name)
			}
			return noSuch("stream", f.stream, names)
		}
		if err == nil {
			traffic, err = simulate.ReadStream(ctx, stream, since, routes)
		}
		switch {
		case errors.Is(err, simulate.ErrTooMuch):
			return wrongCall("%w: take less of stream %s with --since", err, f.stream)
		case err != nil:
			return fmt.Errorf("stream %s: %w", f.stream, err)
		}
		return nil
	})
	return traffic, err
}
