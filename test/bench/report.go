package main

import (
	"fmt"
	"io"
	"math"
	"time"

	"github.com/shaper/shaper/internal/term"
)

// figure is one measured value, or NaN where there is none. Its name includes the unit.
type figure struct {
	name  string
	value float64
}

func (f figure) String() string {
	if math.IsNaN(f.value) {
		return ""
	}
	if f.value >= 100 {
		return term.Count(int64(f.value + 0.5))
	}
	return fmt.Sprintf("%.3g", f.value)
}

// usage is what a number of messages took.
type usage struct {
	messages                      int
	elapsed, workerCPU, serverCPU time.Duration
	peakMiB                       float64
}

func (u usage) rate() float64 { return float64(u.messages) / u.elapsed.Seconds() }

func (u usage) peak() figure { return figure{"peak memory, MiB", u.peakMiB} }

// figures are the columns of the speed table.
func (u usage) figures() []figure {
	return []figure{
		{"messages a second", u.rate()},
		{"worker's CPU for each, µs", in(time.Microsecond, u.workerCPU) / float64(u.messages)},
		{"server's CPU for each, µs", in(time.Microsecond, u.serverCPU) / float64(u.messages)},
		u.peak(),
	}
}

func in(unit, d time.Duration) float64 { return float64(d) / float64(unit) }

const (
	speedHead = `| Row | Messages | A second | Worker µs | Server µs | Peak MiB | Plain | Reference | Reference, CPU |
|---|--:|--:|--:|--:|--:|--:|--:|--:|`
	figuresHead = `| Row | Figure | Value |
|---|---|--:|`
)

// report prints each row as soon as it is measured.
type report struct {
	w    io.Writer
	head string // of the table being printed
}

func (p *report) add(r row, figures []figure) {
	if r.figures != nil {
		p.begin(figuresHead)
		for _, f := range figures {
			fmt.Fprintf(p.w, "| %s | %s | %s |\n", r.name, f.name, f)
		}
		return
	}
	p.begin(speedHead)
	fmt.Fprintf(p.w, "| %s | %s |", r.name, figure{value: float64(r.messages)})
	for _, f := range figures {
		fmt.Fprintf(p.w, " %s |", f)
	}
	fmt.Fprintln(p.w)
}

func (p *report) begin(head string) {
	if p.head != head {
		p.head = head
		fmt.Fprintf(p.w, "\n%s\n", head)
	}
}
