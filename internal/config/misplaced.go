package config

import (
	"slices"
	"strings"
)

// A key that is misspelt, or written in the wrong table, is also missing where it belongs. That is one
// mistake, so errors about missing keys are held back until all misplaced keys are known.

// missingKey is a required key that the file does not have.
type missingKey struct {
	name    string
	problem Problem
}

// lacks reports that a table lacks a key, unless a misplaced key turns out to explain it.
func (r *report) lacks(table field, name, format string, args ...any) {
	r.missing = append(r.missing, missingKey{name, r.problem(table.at(), format, args...)})
}

// wasMisplaced reports whether any of the keys was found in a wrong place or spelling.
func (r *report) wasMisplaced(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return len(r.misplaced[name]) > 0 })
}

// unexplainedMissing returns the errors for missing keys, except where a key of that name is misplaced
// in the same route or at the top of the file.
func (r *report) unexplainedMissing(doc *document) (problems []Problem) {
	if len(r.problems) > maxProblems {
		return nil // Decoding was cut short, so what seems left out may only be unread.
	}
	var starts []int
	for _, route := range doc.Routes.items {
		starts = append(starts, route.line)
	}
	routeOf := func(line int) int {
		i, _ := slices.BinarySearch(starts, line+1)
		return i
	}
	for _, g := range r.missing {
		if !slices.ContainsFunc(r.misplaced[g.name], func(line int) bool { return line == 0 || routeOf(line) == routeOf(g.problem.Line) }) {
			problems = append(problems, g.problem)
		}
	}
	return problems
}

// reportUnknown reports the entries of a table that are none of its keys.
func (r *report) reportUnknown(n *node, k keySpec) {
	names := k.names()
	for _, entry := range n.items {
		if slices.Contains(names, entry.name) || len(r.problems) > maxProblems {
			continue
		}
		line, where := entry.line, " in "+k.header()
		if k.path == "" {
			line, where = 0, ""
		}
		hint := "; the keys here are " + strings.Join(names, ", ")
		if near := nearest(entry.name, names); near != "" {
			hint = didYouMean(entry.name, names)
			r.misplaced[near] = append(r.misplaced[near], line)
		} else if homes := tablesWithKey(entry.name, k); len(homes) > 0 {
			hint = "; it belongs in " + either(homes)
		}
		r.noteMisplaced(entry, line)
		r.problems = append(r.problems, r.problem(&position{line: entry.line}, "unknown key %.80q%s%s", entry.name, where, hint))
	}
}

func (r *report) noteMisplaced(n *node, line int) {
	if !slices.Contains(r.misplaced[n.name], line) {
		r.misplaced[n.name] = append(r.misplaced[n.name], line)
	}
	for _, item := range n.items {
		r.noteMisplaced(item, line)
	}
}

// tablesWithKey lists the tables that have a key of this name. It prefers the tables that share a
// top-level table with found, which is where the key was written.
func tablesWithKey(name string, found keySpec) []string {
	var all, related []string
	family, _, _ := strings.Cut(found.path, ".")
	for _, table := range tableKeys() {
		if slices.Contains(table.names(), name) {
			all = append(all, table.header())
			if strings.HasPrefix(table.path, family) {
				related = append(related, table.header())
			}
		}
	}
	if len(related) > 0 {
		return related
	}
	return all
}
