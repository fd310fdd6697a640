package schedule

import (
	"cmp"
	"slices"
	"time"
)

// survey looks at every line of a route for its Report, a few lines at a time, so that a report does not
// disturb pacing however many lines there are.
type survey struct {
	// next is the index of the next line to add to partial. complete is what the last whole survey found.
	next              int
	partial, complete findings
}

// findings is what a survey has found.
type findings struct {
	at                   Instant // when the survey started
	oldest, oldestUnheld Instant
	held                 int64
	// troubled has the longest of the lines that are in trouble, and busiest the longest of the others.
	troubled, busiest []*line
	troubledCount     int
	forecast          forecast
}

const (
	listedLines = 5
	// surveyLines bounds the work of one step of a survey.
	surveyLines = 1024
)

// advance takes a step of the survey of a route that is too large for Report to survey at once. Surveys
// start at least a second apart. It reports whether none is under way.
func (s *survey) advance(r *Route, now Instant) (done bool) {
	if s.next > 0 || r.lines.Len() > surveyLines && now-s.complete.at >= Instant(time.Second) {
		s.step(r, now)
	}
	return s.next == 0
}

func (s *survey) step(r *Route, now Instant) {
	if s.next == 0 {
		s.partial = findings{at: now, oldest: Never, oldestUnheld: Never}
	}
	if !slices.Equal(s.partial.forecast.limits, r.limits) || s.next == 0 {
		s.partial.forecast = newForecast(r, s.complete.forecast)
	}
	lines := r.lines.All()
	for end := min(s.next+surveyLines, len(lines)); s.next < end; {
		s.partial.add(lines[s.next], now)
		s.next++
	}
	if s.next >= len(lines) {
		s.next, s.complete, s.partial = 0, s.partial, findings{}
	} else if len(s.complete.busiest) == 0 && len(s.complete.troubled) == 0 {
		// Part of the truth is better than none, while a large backlog is surveyed for the first time.
		s.complete = s.partial
		s.complete.troubled, s.complete.busiest = slices.Clone(s.partial.troubled), slices.Clone(s.partial.busiest)
		s.complete.forecast = forecast{}
	}
}

func (f *findings) add(l *line, now Instant) {
	trouble := l.trouble(now)
	if trouble != "" {
		f.troubledCount++
		f.troubled = keepLongest(f.troubled, l)
	}
	if l.waiting() == 0 {
		return
	}
	if trouble == "" {
		f.busiest = keepLongest(f.busiest, l)
	}
	// A single failure is everyday work, and does not excuse a long wait.
	if failures, _ := l.receiver.Failures(); trouble != "" && (trouble != troubleFailing || failures > 1) {
		l.heldAt = now
	}
	if l.heldAt == now || l.openedAt > now {
		f.held += l.waiting()
	}
	f.oldest, f.oldestUnheld = min(f.oldest, l.lateSince()), min(f.oldestUnheld, max(l.lateSince(), l.heldAt))
	f.forecast.add(l, now)
}

// keepLongest adds l to a list of at most listedLines, which has the longest line first.
func keepLongest(lines []*line, l *line) []*line {
	if n := len(lines); n == listedLines && l.waiting() <= lines[n-1].waiting() {
		return lines
	}
	lines = append(lines, l)
	slices.SortStableFunc(lines, func(a, b *line) int { return cmp.Compare(b.waiting(), a.waiting()) })
	return lines[:min(len(lines), listedLines)]
}

const (
	troubleFailing = "failing"
	troubleHanging = "hanging"
)

var stateTroubles = [lineStates]string{
	LinePaused: "paused", LineThrottled: "throttled", LineDown: "outage", LineNoEntry: "no_entry", LineBlocked: "blocked",
}

// overdue is how long a call may last before it counts as hung. A caller's call lasts for as long as its
// answer streams, so it is given longer.
func (r *Route) overdue() time.Duration {
	if r.policy.Callers {
		return max(r.receiver.Overdue(), 30*time.Second)
	}
	return r.receiver.Overdue()
}

// trouble returns one word for what is wrong with the line itself. It is empty for the only line of a route
// without keys, whose trouble is the route's.
func (l *line) trouble(now Instant) string {
	failures, _ := l.receiver.Failures()
	switch {
	case l == l.route.lines.only:
		return ""
	case l.state != LineSound:
		return stateTroubles[l.state]
	case failures > 1 || failures == 1 && l.waiting() > 0:
		return troubleFailing
	case l.receiver.Silence(now) > l.route.overdue():
		return troubleHanging
	}
	return ""
}
