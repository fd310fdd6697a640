package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/internal/term"
)

// showKey is status --key.
func showKey(ctx context.Context, cmd *cobra.Command, w io.Writer, space store.Space, file *config.File, names []string, key string) error {
	if len(names) != 1 {
		return wrongCall("--key needs one route, as in: shaper status ROUTE --key KEY")
	}
	route, err := findRoute(file, names[0])
	if err != nil {
		return err
	}
	if err := checkKeyed(route); err != nil {
		return err
	}
	desk, done := newDesk(cmd, space, file)
	status, err := desk.Key(ctx, route, key)
	done()
	if err != nil {
		return err
	}
	if wantsJSON(cmd) {
		return printJSON(cmd, status)
	}
	return writeKeyStatus(w, term.StyleFor(cmd.OutOrStdout()), status)
}

func writeKeyStatus(w io.Writer, style term.Style, s support.KeyStatus) error {
	var text strings.Builder
	field := fieldWriter(&text, style)
	fmt.Fprintln(&text, style.Bold(fmt.Sprintf("Key %q of route %s", s.Key, s.Route)))
	waiting := term.Count(s.Waiting)
	if !s.WaitingExact {
		waiting = "at least " + waiting
	}
	if s.Waiting > 0 {
		waiting += ", the oldest for " + term.Duration(time.Duration(s.OldestWaitSeconds*float64(time.Second)))
	}
	field("Waiting", waiting)
	field("In flight", term.Count(s.InFlight))
	field("Held by", s.HeldBy)
	table := term.Table{Header: []string{"LIMIT", "ALGORITHM", "KEY", "RATE", "REMAINING", "NEXT CALL", "FRESH"}}
	for _, b := range s.Budgets {
		key := term.Short(b.Key, 24)
		if b.KeyTemplate == "" {
			key = "(all keys)"
		}
		if b.Balance == nil {
			table.Row(b.Limit, b.Algorithm, key, "", "unknown")
			field("Limit "+b.Limit, b.Unknown)
			continue
		}
		table.Row(b.Limit, b.Algorithm, key, b.Rate, term.Count(b.Remaining)+" of "+term.Count(b.Capacity), fromNow(b.NextAt), fromNow(b.FreshAt))
	}
	if len(s.Budgets) > 0 {
		text.WriteString("\n")
		_ = table.Write(&text, style) // A Builder takes all.
	}
	for _, note := range s.Notes {
		fmt.Fprintln(&text, term.Safe(note))
	}
	_, err := io.WriteString(w, text.String())
	return err
}

func fromNow(at time.Time) string {
	switch left := time.Until(at); {
	case left <= 0:
		return "now"
	case left < time.Minute:
		return "in " + term.Duration(left)
	default:
		return "in " + term.Duration(left) + ", at " + at.Local().Format(time.DateTime)
	}
}
