package admin

import (
	"regexp"
	"strings"

	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/support"
)

// The words for a failure quote the start of the receiver's answer, which may in turn quote the message. The
// listener has no authentication, so it leaves those quotations to the commands.

var quotedAnswer = regexp.MustCompile(`(?s)(HTTP \d{3}[^:;)]*): .*`)

// withoutAnswer cuts text after the first HTTP status that is followed by an answer's body.
func withoutAnswer(text string) string {
	cut := quotedAnswer.ReplaceAllString(text, "$1")
	if cut != text && strings.Count(cut, "(") > strings.Count(cut, ")") {
		cut += ")"
	}
	return cut
}

func overviewWithoutAnswers(o overview.Overview) overview.Overview {
	for i := range o.Attention {
		o.Attention[i].Text = withoutAnswer(o.Attention[i].Text)
	}
	for i := range o.Routes {
		r := &o.Routes[i]
		r.HeldBy = withoutAnswer(r.HeldBy)
		for k := range r.BusiestKeys {
			r.BusiestKeys[k].HeldBy = withoutAnswer(r.BusiestKeys[k].HeldBy)
		}
	}
	return o
}

func reportWithoutAnswers(report support.Report, err error) (support.Report, error) {
	for i := range report.Messages {
		m := &report.Messages[i]
		m.HeldBy = withoutAnswer(m.HeldBy)
		for k := range m.Calls {
			m.Calls[k].Detail = withoutAnswer(m.Calls[k].Detail)
		}
	}
	return report, err
}
