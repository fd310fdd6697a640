package simulate

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/chart"
	"github.com/shaper/shaper/internal/term"
)

const chartRows = 3

// Write prints the report for people.
func (r *Report) Write(w io.Writer, style term.Style) error {
	var out strings.Builder
	for _, route := range r.Routes {
		route.write(&out, style)
	}
	if r.Unmatched > 0 {
		fmt.Fprintln(&out, style.Yellow("Left out, since no route takes the subject: "+term.Plural(r.Unmatched, "message")+"."))
	}
	fmt.Fprintln(&out, style.Dim("Times count from "+r.Start.Format(time.RFC3339)+". Every call is taken to succeed."))
	_, err := io.WriteString(w, out.String())
	return err
}

func (r *RouteReport) write(out *strings.Builder, style term.Style) {
	row := func(label, text string) { fmt.Fprintf(out, "  %s%s\n", style.Dim(fmt.Sprintf("%-15s", label)), text) }
	failures := func(label string, by map[string]int) {
		if len(by) == 0 {
			row(label, "0")
		}
		for _, reason := range slices.Sorted(maps.Keys(by)) {
			row(label, style.Yellow(term.Count(by[reason])+" "+reason)+style.Dim(": "+term.Short(r.Details[reason], 120)))
			label = ""
		}
	}
	fmt.Fprintln(out, style.Bold("route "+r.Name))
	defer fmt.Fprintln(out)
	row("published", term.Count(r.Published))
	if r.Published == 0 {
		return
	}
	row("delivered", term.Count(r.Delivered))
	failures("dropped", r.DroppedBy)
	failures("dead-lettered", r.DeadLetteredBy)
	if r.Delivered > 0 {
		row("wait", fmt.Sprintf("p50 %s, p90 %s, p99 %s, max %s", r.Wait.P50, r.Wait.P90, r.Wait.P99, r.Wait.Max))
	}
	row("peak backlog", term.Count(r.PeakBacklog))
	row("time to drain", r.Drain.String()+style.Dim(" after the last message is published"))
	fmt.Fprintln(out)

	t := r.Timeline
	draw := func(name, unit string, counts []int, paint func(string) string) {
		top := slices.Max(counts)
		labels := [chartRows]string{name, "up to " + term.Count(top), unit}
		for i, bars := range chart.Bars(counts, top, chartRows) {
			label := fmt.Sprintf("%-16s", labels[i])
			if i > 0 {
				label = style.Dim(label)
			}
			fmt.Fprintf(out, "  %s%s%s\n", label, style.Dim([chartRows]string{"┐", "│", "┘"}[i]), paint(strings.TrimRight(bars, " ")))
		}
	}
	draw("published", "in "+t.Step.String(), t.Published, style.Cyan)
	draw("sent", "in "+t.Step.String(), t.Sent, style.Green)
	draw("backlog", "", t.Backlog, style.Yellow)
	fmt.Fprintf(out, "%19s%s\n", "", style.Dim(strings.TrimRight(chart.Axis(max(len(t.Sent), 3), time.Duration(t.Step)), " ")))
}

// String is the outcome as one line for people.
func (o Outcome) String() string {
	end := o.Outcome
	if o.Reason != "" {
		end += " (" + o.Reason + ")"
	}
	line := fmt.Sprintf("%s #%d %s: %s after %s", o.Route, o.Number, term.Short(o.Subject, 80), end, o.WaitSeconds)
	if o.Key != "" {
		line += ", key " + term.Short(o.Key, 40)
	}
	return line
}
