// Package chart draws counts over time as text, for simulate and demo. Count sorts times into columns, Bars
// draws them and Axis labels them. A count above zero is always visible.
package chart

import (
	"strings"
	"time"

	"github.com/shaper/shaper/internal/term"
)

var eighths = []rune(" ▁▂▃▄▅▆▇█")

// Bars draws one column for each count, and returns the rows from the top down. A count of top
// fills its column, and any count above zero shows.
func Bars(counts []int, top, rows int) []string {
	lines := make([]string, rows)
	for row := range lines {
		cells := make([]rune, len(counts))
		for i, count := range counts {
			height := max((count*rows*8+top/2)/max(top, 1), min(count, 1))
			cells[i] = eighths[min(max(height-(rows-1-row)*8, 0), 8)]
		}
		lines[row] = string(cells)
	}
	return lines
}

// tick is the number of columns from one label of an axis to the next.
const tick = 10

// Axis labels columns that each stand for step, and is as wide as they are.
func Axis(columns int, step time.Duration) string {
	var axis strings.Builder
	for at := 0; at < columns; at += tick {
		room := min(tick, columns-at)
		label := "└" + term.Duration(time.Duration(at)*step)
		if term.Width(label) > room {
			label = ""
		}
		axis.WriteString(label + strings.Repeat(" ", room-term.Width(label)))
	}
	return axis.String()
}

// Step returns the shortest round time for a column that fits all from 0 to span in the given number of columns.
func Step(span time.Duration, columns int) time.Duration {
	const ms, s, m, h = time.Millisecond, time.Second, time.Minute, time.Hour
	for _, step := range []time.Duration{
		ms, 2 * ms, 5 * ms, 10 * ms, 20 * ms, 50 * ms, 100 * ms, 200 * ms, 500 * ms, s, 2 * s, 3 * s, 6 * s, 12 * s, 30 * s,
		m, 2 * m, 3 * m, 6 * m, 12 * m, 30 * m, h, 2 * h, 3 * h, 6 * h, 12 * h,
	} {
		if int(span/step) < columns {
			return step
		}
	}
	const day = 24 * h
	return (span / time.Duration(columns)).Truncate(day) + day
}

// Count returns how many of the times fall in each column. Those beyond the last are left out.
func Count(times []time.Duration, columns int, step time.Duration) []int {
	counts := make([]int, columns)
	for _, t := range times {
		if column := int(t / step); t >= 0 && column < columns {
			counts[column]++
		}
	}
	return counts
}
