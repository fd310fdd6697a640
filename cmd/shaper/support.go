package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
)

// This file has what the commands that answer support questions share.

// keyFlag returns the value of --key, or nil if it is not given.
func keyFlag(cmd *cobra.Command) *string {
	if flag := cmd.Flag("key"); flag != nil && flag.Changed {
		return new(flag.Value.String())
	}
	return nil
}

// findKeyed is findTarget for a key of a line or of a limit. A key is refused if the route has none.
func findKeyed(cmd *cobra.Command, name string) (orderTarget, error) {
	t, err := findTarget(cmd, name, config.NeedServer)
	if err != nil || t.key == nil {
		return t, err
	}
	return t, checkKeyed(t.route)
}

func checkKeyed(route shaper.Route) error {
	c, err := support.Classifier(route)
	if err == nil && !c.Keyed() && c.OnlyLineKeys() {
		return wrongCall("route %s has no keys, so --key does not apply", route.Name)
	}
	return err
}

func checkID(id string) error {
	if id == "" {
		return wrongCall("the ID is empty; give a message's Nats-Msg-Id, or the ID that queue list or history shows")
	}
	return nil
}

// newDesk returns a desk that shows its progress, until done is called.
func newDesk(cmd *cobra.Command, space store.Space, file *config.File) (desk support.Desk, done func()) {
	bar := term.NewProgress(cmd.ErrOrStderr(), "Messages searched:", 0)
	var mu sync.Mutex
	var searched int64
	return support.Desk{Space: space, Routes: file.Worker.Routes, Progress: func(more int) {
		mu.Lock()
		defer mu.Unlock()
		searched += int64(more)
		bar.Set(searched)
	}}, bar.Done
}

// askDesk connects to the file's server, and returns the report that ask makes there.
func askDesk(cmd *cobra.Command, file *config.File, ask func(context.Context, support.Desk) (support.Report, error)) (report support.Report, err error) {
	err = withSpace(cmd, file, func(ctx context.Context, space store.Space) (err error) {
		desk, done := newDesk(cmd, space, file)
		defer done()
		report, err = ask(ctx, desk)
		return err
	})
	return report, err
}

// printReport writes a report as JSON or through write, which is given only a report with messages.
func printReport(cmd *cobra.Command, report support.Report, write func(io.Writer, term.Style, []support.Message) error) (err error) {
	if wantsJSON(cmd) {
		return printJSON(cmd, report)
	}
	if out := cmd.OutOrStdout(); len(report.Messages) > 0 {
		err = write(out, term.StyleFor(out), report.Messages)
	}
	for _, gap := range report.Gaps {
		cmd.PrintErrf("History is missing %s from %s to %s: %s.\n", term.Plural(gap.Events, "event"), exactTime(gap.From), exactTime(gap.To), term.Safe(gap.Why))
	}
	printNotes(cmd, report.Notes)
	return err
}

func printNotes(cmd *cobra.Command, notes []string) {
	for _, note := range notes {
		cmd.PrintErrln(term.Safe(note))
	}
}

func exactTime(t time.Time) string { return t.Local().Format("2006-01-02 15:04:05.000") }

// shownID returns the ID that the user is likelier to know a message by.
func shownID(m support.Message) string { return term.Safe(cmp.Or(m.MessageID, m.ID)) }

// describeOutcome says in a few words how a message has ended, or where it is.
func describeOutcome(m support.Message) string {
	switch {
	case m.Reason != "":
		return m.Outcome + " (" + m.Reason + ")"
	case m.Outcome == support.InFlight:
		return "in flight"
	case m.Outcome == support.Unknown:
		return "no outcome on record"
	case m.Outcome != support.Waiting:
		return m.Outcome
	case m.Where == support.Parked:
		return "waiting, parked"
	case m.Where == support.InMemory:
		return "waiting in the worker"
	}
	return "waiting in its stream"
}

func describeAnswer(c history.Call) string {
	if c.Status != 0 {
		return strconv.Itoa(c.Status)
	}
	return c.Answer
}

// writeStories writes all that is known of each message.
func writeStories(w io.Writer, style term.Style, msgs []support.Message) error {
	var text strings.Builder
	field := fieldWriter(&text, style)
	for i, m := range msgs {
		if i > 0 {
			text.WriteString("\n")
		}
		fmt.Fprintln(&text, style.Bold(shownID(m)+" on route "+term.Safe(m.Route)))
		field("ID", m.ID)
		field("Subject", m.Subject)
		field("Key", m.Key)
		field("Published", exactTime(m.Time))
		for n, c := range m.Calls {
			took := term.Duration(time.Duration(c.Seconds * float64(time.Second)))
			call := fmt.Sprintf("%s  %s after %s", exactTime(c.At), c.Answer, took)
			if c.Status != 0 {
				call = fmt.Sprintf("%s  %d, %s after %s", exactTime(c.At), c.Status, c.Answer, took)
			}
			if c.Detail != "" {
				call += ": " + c.Detail
			}
			field(fmt.Sprint("Call ", n+1), call)
		}
		if m.Settled.IsZero() {
			field("Now", describeOutcome(m))
		} else {
			field("Outcome", exactTime(m.Settled)+"  "+describeOutcome(m))
		}
		if !m.Due.IsZero() {
			field("Due", exactTime(m.Due))
		}
		field("Held by", m.HeldBy)
		if m.Truncated {
			field("Note", "the body is too large for the worker's answer, so only its start is shown")
		}
		if m.Whole != nil {
			writeContent(&text, style, m.Whole)
		}
	}
	_, err := io.WriteString(w, text.String())
	return err
}

// explainMissing returns the error for an ID that no longer waits on a route, with what history knows of it.
func explainMissing(ctx context.Context, desk support.Desk, route shaper.Route, id, late string) error {
	report, err := desk.History(ctx, route, history.Filter{ID: id, Limit: 1})
	if err != nil || len(report.Messages) == 0 || report.Messages[0].Settled.IsZero() {
		return fmt.Errorf("no message with the ID %q waits on route %s", term.Short(id, 80), route.Name)
	}
	m := report.Messages[0]
	return fmt.Errorf("%s: %s was %s at %s", late, shownID(m), describeOutcome(m), exactTime(m.Settled))
}
