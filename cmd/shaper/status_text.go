package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/stats"
)

// writeStatus prints a table of the routes, and below it the details of each that has some.
func writeStatus(w io.Writer, style term.Style, o overview.Overview) error {
	var out strings.Builder
	table := term.Table{
		Header: []string{"ROUTE", "STATE", "IN", "OUT", "LIMIT", "BACKLOG", "OLDEST", "DRAIN", "WORKER"},
		Right:  []int{2, 3, 5, 6, 7},
	}
	for _, r := range o.Routes {
		table.Row(statusRow(style, r)...)
	}
	_ = table.Write(&out, style) // A Builder takes everything.

	for _, r := range o.Routes {
		if len(o.Routes) == 1 || hasDetails(r) {
			out.WriteString("\n" + style.Bold(term.Safe(r.Name)) + "\n")
			_ = statusDetails(style, r, o.DeadLetters).Write(&out, style)
		}
	}

	notes, answered := slices.Clone(o.Problems), 0
	for _, worker := range o.Workers {
		if worker.Answered {
			answered++
		}
		if worker.Problem != "" {
			notes = append(notes, "worker "+worker.Name+": "+worker.Problem)
		}
		if worker.ConfigRefused {
			notes = append(notes, "worker "+worker.Name+` refused its file, and runs the last good one; see "shaper check"`)
		}
	}
	for _, c := range o.Attention {
		hasName := func(r overview.Route) bool { return c.DeadLetters == r.Name || c.DeadLetters == r.ID }
		if c.DeadLetters != "" && !slices.ContainsFunc(o.Routes, hasName) {
			notes = append(notes, fmt.Sprintf("no route is named %s now, but %s; see %q", c.DeadLetters, c.Text, c.Command))
		}
	}
	if len(o.Workers) == 0 {
		out.WriteString("\n" + style.Yellow("No worker is running.") + "\n")
	} else {
		out.WriteString("\n" + style.Dim(term.Plural(answered, "worker")+" answered.") + "\n")
	}
	for _, note := range notes {
		out.WriteString(style.Red("! "+term.Safe(note)) + "\n")
	}
	_, err := io.WriteString(w, out.String())
	return err
}

// hasDetails reports whether there is more to say of a route than its row in the table does.
func hasDetails(r overview.Route) bool {
	return r.Running && r.HeldBy != "" || r.ParkedRecords > 0 || len(r.Orders) > 0 || r.DeadLetters != nil && *r.DeadLetters > 0 ||
		r.Scheduled > 0 || r.HungCalls > 0 || r.TroubledKeys > 0 || r.Totals.Lost > 0 || r.Callers != nil
}

func statusRow(style term.Style, r overview.Route) []string {
	in, out, backlog, oldest, drain := "-", "-", "-", "-", "-"
	if r.Running {
		in, out = perSecond(r.RateIn), perSecond(r.RateOut)
	}
	if r.BacklogKnown {
		backlog = term.Count(r.Backlog)
	}
	if r.Running && r.Backlog > 0 {
		oldest, drain = "unknown", "unknown"
		if r.Backlog > r.Unread {
			oldest = seconds(r.OldestWaitSeconds)
		}
		if r.DrainSeconds != nil {
			drain = seconds(*r.DrainSeconds)
		}
	}
	var limits []string
	for _, limit := range r.Limits {
		if limit.Key != "" {
			limit.Rate += " each"
		}
		limits = append(limits, limit.Rate)
	}
	return []string{
		term.Safe(r.Name), paintState(style, r.State), in, out, cmp.Or(term.Safe(strings.Join(limits, ", ")), "-"),
		backlog, oldest, drain, cmp.Or(term.Safe(r.Worker), "-"),
	}
}

func paintState(style term.Style, state stats.State) string {
	paint := style.Yellow
	switch state {
	case stats.StateIdle, stats.StateScheduled, stats.StateStarting:
		paint = style.Dim
	case stats.StateFlowing:
		paint = style.Green
	case stats.StatePacing:
		paint = style.Cyan
	case stats.StateOutage, stats.StateBlocked, overview.StateStopped, overview.StateUnknown:
		paint = style.Red
	}
	return paint(term.Safe(string(state)))
}

func statusDetails(style term.Style, r overview.Route, deadLetters map[string]uint64) *term.Table {
	var table term.Table
	section := func(label string, lines ...string) {
		for _, line := range lines {
			if line != "" {
				table.Row("", style.Dim(label), term.Safe(line))
				label = ""
			}
		}
	}
	section("held by", r.HeldBy)
	section("hanging", r.Hung())
	section("orders", r.Orders...)
	var limits, keys []string
	for _, limit := range r.Limits {
		limits = append(limits, limitLine(limit))
	}
	section("limits", limits...)
	if r.Running && r.Backlog > 0 {
		section("backlog", fmt.Sprintf("%s in %s; %s in flight, %s parked",
			term.Plural(r.Backlog, "message"), term.Plural(r.Lines, "line"), term.Count(r.InFlight), term.Count(r.Parked)))
	}
	if r.Scheduled > 0 {
		section("scheduled", term.Plural(r.Scheduled, "message")+" not yet due")
	}
	section("held lines", heldLines(r.LinesIn))
	for _, key := range r.BusiestKeys {
		line := overview.Key([]byte(key.Key)) + " has " + term.Count(key.Waiting)
		if key.HeldBy != "" {
			line += ": " + key.HeldBy
		}
		keys = append(keys, line)
	}
	if len(keys) > 0 && r.Unread > 0 {
		keys = append(keys, term.Count(r.Unread)+" more in the source, not yet counted by key")
	}
	section("keys", keys...)
	if c := r.Callers; c != nil {
		section("callers", fmt.Sprintf("%s waiting at %s; %s refused since start", term.Count(c.Waiting), c.Listen, term.Count(c.Refused)))
	}
	if t := r.Totals; r.Running {
		line := fmt.Sprintf("%s delivered, %s dropped, %s dead-lettered", term.Count(t.Delivered), term.Count(t.Dropped), term.Count(t.DeadLettered))
		if t.Lost > 0 {
			line += ", " + term.Count(t.Lost) + " lost by the source"
		}
		section("since start", line)
	}
	if r.DeadLetters == nil {
		section("dead letters", "unknown")
		return &table
	}
	underName := deadLetters[r.Name]
	stored := func(count uint64, name string) string {
		if count == 0 {
			return ""
		}
		return fmt.Sprintf(`%s stored; see "shaper dlq list --route %s"`, term.Count(count), name)
	}
	section("dead letters", stored(underName, r.Name), stored(*r.DeadLetters-underName, r.ID))
	return &table
}

// heldLines lists the states that lines are held in, each with its count.
func heldLines(in stats.LineStates) string {
	var counts []string
	for _, state := range []struct {
		lines int
		words string
	}{{in.Outage, "in an outage"}, {in.Throttled, "throttled"}, {in.Paused, "paused"}, {in.NoEntry, "with no lookup entry"}, {in.Blocked, "blocked"}} {
		if state.lines > 0 {
			counts = append(counts, term.Count(state.lines)+" "+state.words)
		}
	}
	return strings.Join(counts, ", ")
}

func limitLine(limit stats.Limit) string {
	line := limit.Name + ": " + limit.Algorithm + " " + limit.Rate
	if limit.Key != "" {
		line += " for each " + limit.Key
	}
	if limit.Cost != "" {
		line += ", at a cost of " + limit.Cost
	}
	if limit.Shared {
		line += ", shared"
	}
	if limit.Overridden {
		line += ", set by an operator"
	}
	return line
}

func perSecond(rate float64) string {
	if rate >= 10 {
		return term.Count(int64(math.Round(rate))) + "/s"
	}
	return strconv.FormatFloat(math.Round(rate*100)/100, 'f', -1, 64) + "/s"
}

func seconds(s float64) string {
	const century = 100 * 365 * 24 * time.Hour
	if s > century.Seconds() {
		return ">100y"
	}
	return term.Duration(time.Duration(s * float64(time.Second)))
}
