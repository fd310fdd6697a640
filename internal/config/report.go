package config

import (
	"cmp"
	"fmt"
	"slices"
)

// report gathers all that is wrong with one file, so that the user sees every mistake at once.
type report struct {
	path string

	problems, warnings []Problem
	missing            []missingKey
	// misplaced holds the lines of each misplaced key, with 0 for one outside all tables.
	misplaced map[string][]int
}

func (r *report) problem(p *position, format string, args ...any) Problem {
	cause := fmt.Sprintf(format, args...)
	if p.env != "" {
		cause += " (set by " + p.env + ")"
	}
	return Problem{Path: r.path, Line: p.line, Cause: cause}
}

// fail reports a mistake in a key, and keeps later checks away from it.
func (r *report) fail(s field, format string, args ...any) {
	p := s.at()
	p.state = bad
	r.problems = append(r.problems, r.problem(p, "%s: %s", p.name, fmt.Sprintf(format, args...)))
}

func (r *report) warn(s field, format string, args ...any) {
	r.warnings = append(r.warnings, r.problem(s.at(), "%s: %s", s.at().name, fmt.Sprintf(format, args...)))
}

func (r *report) allProblems(doc *document) []Problem {
	problems := inLineOrder(append(r.problems, r.unexplainedMissing(doc)...))
	if len(problems) > maxProblems {
		return append(problems[:maxProblems], Problem{Path: r.path, Cause: fmt.Sprintf("only the first %d errors are shown", maxProblems)})
	}
	return problems
}

func inLineOrder(problems []Problem) []Problem {
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return problems
}
