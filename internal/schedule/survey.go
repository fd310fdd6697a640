package schedule

import (
	"cmp"
	"slices"
)

// survey finds the oldest message and the busiest lines, a few lines at a time, so that a report does
// not disturb pacing however many lines there are.
type survey struct {
	// next is the index of the next line to look at, for partial. complete is the last whole survey's.
	next              int
	partial, complete findings
}

type findings struct {
	oldest  Instant
	busiest []*line
}

const (
	busiestLines = 5
	// surveyLines bounds the work of one step of a survey.
	surveyLines = 2048
)

// advance looks at the next lines, and reports whether they were the last.
func (s *survey) advance(r *Route) (done bool) {
	if s.next == 0 {
		s.partial = findings{oldest: Never}
	}
	lines := r.lines.All()
	for end := min(s.next+surveyLines, len(lines)); s.next < end; s.next++ {
		s.partial.add(lines[s.next])
	}
	if s.next < len(lines) {
		if s.complete.busiest == nil {
			s.complete = findings{s.partial.oldest, slices.Clone(s.partial.busiest)}
		}
		return false
	}
	s.next, s.complete = 0, s.partial
	return true
}

func (f *findings) add(l *line) {
	f.oldest = min(f.oldest, l.lateSince())
	n := len(f.busiest)
	if l.waiting() == 0 || n == busiestLines && l.waiting() <= f.busiest[n-1].waiting() {
		return
	}
	f.busiest = append(f.busiest, l)
	slices.SortStableFunc(f.busiest, func(a, b *line) int { return cmp.Compare(b.waiting(), a.waiting()) })
	f.busiest = f.busiest[:min(n+1, busiestLines)]
}
