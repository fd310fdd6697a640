package term

import (
	"fmt"
	"io"
	"strings"
	"time"
)

const (
	barColumns  = 24
	redrawEvery = 100 * time.Millisecond
	clearLine   = "\r\x1b[K"
)

// Progress is a bar on one line of a terminal. It writes nothing if its writer is no terminal, or if
// the job ends at once. It is for one goroutine.
type Progress struct {
	w     io.Writer // nil when silent
	label string
	total int64
	last  time.Time
	drawn bool
}

// NewProgress returns a bar toward total. With a total of 0 it only counts.
func NewProgress(w io.Writer, label string, total int64) *Progress {
	if !IsTerminal(w) {
		w = nil
	}
	return &Progress{w: w, label: label, total: total, last: time.Now()}
}

// Set says how much is done. It is cheap enough to call for each item.
func (p *Progress) Set(done int64) {
	if p.w == nil || time.Since(p.last) < redrawEvery {
		return
	}
	p.last, p.drawn = time.Now(), true
	line := Count(done)
	if p.total > 0 {
		line = Bar(done, p.total) + " " + line + " of " + Count(p.total)
	}
	_, _ = fmt.Fprint(p.w, clearLine, p.label, " ", line)
}

// Bar draws how much of a total, which is above zero, is done.
func Bar(done, total int64) string {
	full := int(min(max(done, 0), total) * barColumns / total)
	return strings.Repeat("█", full) + strings.Repeat("░", barColumns-full)
}

// Done erases the bar.
func (p *Progress) Done() {
	if p.drawn {
		_, _ = fmt.Fprint(p.w, clearLine)
		p.drawn = false
	}
}
