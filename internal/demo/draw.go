package demo

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/chart"
	"github.com/shaper/shaper/internal/term"
)

// Every chart has the same scale, so that they can be compared.
const (
	step        = 100 * time.Millisecond
	columns     = 36
	callsPerRow = 10
)

// draw returns a chart of the calls, from the first on, beside the counts.
func (a scenario) draw(seen calls, dead int, style term.Style) string {
	count := func(times []time.Time) []int {
		since := make([]time.Duration, len(times))
		for i, t := range times {
			// Evenly spaced calls are kept off the edges of columns, where jitter would move them about.
			since[i] = t.Sub(seen.accepted[0]) + step/10
		}
		return chart.Count(since, columns, step)
	}
	accepted, all := count(seen.accepted), count(slices.Concat(seen.accepted, seen.refused))
	rows := max((slices.Max(all)+callsPerRow-1)/callsPerRow, 2)
	lines, acceptedLines := chart.Bars(all, rows*callsPerRow, rows), chart.Bars(accepted, rows*callsPerRow, rows)
	for row := range lines {
		lines[row] = shade([]rune(lines[row]), []rune(acceptedLines[row]), style)
	}
	lines = append(lines, style.Dim(chart.Axis(columns, step)))

	tally := func(n int, what string, paint func(string) string) string {
		if n == 0 {
			paint = style.Dim
		}
		return paint(fmt.Sprintf("%4d %s", n, what))
	}
	lines[rows-2] += tally(len(seen.accepted), "delivered", style.Green)
	lines[rows-1] += tally(len(seen.refused), "refused", style.Red)
	lines[rows] += tally(dead, "dead-lettered", style.Yellow)

	for row, line := range lines {
		lines[row] = strings.TrimRight("  "+line, " ")
	}
	title := strings.TrimSpace(style.Bold(a.name) + "  " + style.Cyan(a.limitKeys))
	return title + "\n" + a.about + "\n" + strings.Join(lines, "\n") + "\n\n"
}

// shade marks the cells of a row that include refused calls.
func shade(all, accepted []rune, style term.Style) string {
	var row strings.Builder
	for i, cell := range all {
		switch {
		case cell != accepted[i]:
			row.WriteString(style.Red("░"))
		case cell != ' ':
			row.WriteString(style.Green(string(cell)))
		default:
			row.WriteRune(cell)
		}
	}
	return row.String()
}
