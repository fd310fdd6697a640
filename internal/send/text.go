package send

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/stats"
)

// mostFailures is how many kinds of failure are listed.
const mostFailures = 5

// Text describes a running job for people. columns is the width of the terminal, for which Text draws a bar, or 0
// for a log. Each line ends with a newline.
func (p Progress) Text(style term.Style, columns int) string {
	width := cmp.Or(columns, 200)
	count := term.Count(p.Settled())
	if p.Total > 0 {
		count += " of " + term.Count(p.Total)
	}
	if p.Total > 0 && columns >= 72 {
		count = term.Bar(p.Settled(), p.Total) + " " + count
	}
	parts := []string{count}
	if p.Failed > 0 {
		parts = append(parts, style.Red(term.Count(p.Failed)+" failed"))
	}
	if p.PerSecond > 0 {
		parts = append(parts, formatRate(p.PerSecond))
	}
	if p.Left > 0 && !p.Stopping && !p.inOutage() {
		parts = append(parts, term.Duration(p.Left)+" left")
	}
	text := strings.Join(parts, "  ") + "\n"
	if reason := p.reason(); reason != "" {
		paint := style.Yellow
		if p.Route.State == stats.StatePacing && !p.Stopping && p.LastFailure == "" {
			paint = style.Dim
		}
		text += paint(term.Short(reason, width)) + "\n"
	}
	if len(p.Failures) > 0 && columns > 0 {
		text += style.Dim(term.Short("First to fail: "+p.Failures[0].example(), width)) + "\n"
	}
	return text
}

// reason says what holds the job back, if anything does.
func (p Progress) reason() string {
	switch {
	case p.Stopping:
		return "Stopping after " + term.Plural(p.Route.InFlight, "call") + " in flight. Ctrl-C again stops at once."
	case p.inOutage():
		return "Held, since the API is failing: " + p.cause()
	case p.LastFailure != "":
		return "A call failed: " + p.LastFailure
	case p.Route.State == stats.StateStarting || p.Route.State == stats.StateStandby:
		return "Starting."
	case p.Route.HeldBy != "":
		return "Held: " + p.Route.HeldBy
	case p.Route.InFlight > 0:
		return "Waiting for " + term.Plural(p.Route.InFlight, "answer") + "."
	}
	return ""
}

func (f Failure) example() string {
	return fmt.Sprintf("item %s: %s", term.Count(f.Item), term.Short(cmp.Or(f.Detail, f.Reason), 120))
}

// Summary describes a job that has ended, after running for so long. Each line ends with a newline.
func (p Progress) Summary(style term.Style, took time.Duration) string {
	text := "Delivered " + term.Plural(p.Delivered, "item")
	if p.Total > p.Delivered {
		text = "Delivered " + term.Count(p.Delivered) + " of " + term.Plural(p.Total, "item")
	}
	switch now := p.Settled() - p.Earlier; {
	case p.Total == 0:
		return "The input has no items.\n"
	case p.Earlier > 0 && p.Earlier == p.Total:
		text += ", all in earlier runs. Nothing was left to send."
	case p.Earlier > 0:
		text += fmt.Sprintf(", %s of them in earlier runs. This run took %s.", term.Count(p.DeliveredEarlier), term.Duration(took))
	case now >= 10:
		text += fmt.Sprintf(" in %s, at %s.", term.Duration(took), formatRate(float64(now)/took.Seconds()))
	default:
		text += " in " + term.Duration(took) + "."
	}
	if p.Delivered == p.Total {
		text = style.Green(text)
	}
	text += "\n"
	for _, f := range p.Failures[:min(len(p.Failures), mostFailures)] {
		text += fmt.Sprintf("  %s, such as %s\n", style.Red(term.Count(f.Count)+" "+f.Reason), f.example())
	}
	if more := len(p.Failures) - mostFailures; more > 0 {
		text += "  and " + term.Plural(more, "other kind") + " of failure\n"
	}
	return text
}

// formatRate gives a rate in the shortest period in which it is at least 1.
func formatRate(perSecond float64) string {
	switch {
	case perSecond >= 10:
		return term.Count(int64(perSecond+0.5)) + "/s"
	case perSecond >= 1:
		return fmt.Sprintf("%.2g/s", perSecond)
	case perSecond*60 >= 1:
		return fmt.Sprintf("%.2g/minute", perSecond*60)
	}
	return fmt.Sprintf("%.2g/hour", perSecond*3600)
}
