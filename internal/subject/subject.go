// Package subject compares NATS subject patterns as sets of subjects.
//
// In a pattern, "*" stands for one token and a final ">" for one or more. Patterns must be valid, and a
// plain subject is a pattern too. Everything here is built on [Intersect].
package subject

import (
	"slices"
	"strings"
)

// Intersect returns the pattern of the subjects that both a and b match, if there are any.
func Intersect(a, b string) (string, bool) {
	// Most pairs differ before either has a wildcard, and a stream's subjects are compared pair by pair.
	for i := 0; i < min(len(a), len(b)) && !isWildcard(a[i]) && !isWildcard(b[i]); i++ {
		if a[i] != b[i] {
			return "", false
		}
	}
	both := make([]string, 0, 8)
	for {
		x, restA, moreA := strings.Cut(a, ".")
		y, restB, moreB := strings.Cut(b, ".")
		switch {
		case x == ">":
			return strings.Join(append(both, b), "."), true
		case y == ">":
			return strings.Join(append(both, a), "."), true
		case moreA != moreB, x != y && x != "*" && y != "*":
			return "", false
		case x == "*":
			x = y
		}
		both = append(both, x)
		if !moreA {
			return strings.Join(both, "."), true
		}
		a, b = restA, restB
	}
}

func isWildcard(c byte) bool { return c == '*' || c == '>' }

// Overlap reports whether a subject can match both pattern and one of the others.
func Overlap(pattern string, others ...string) bool {
	return slices.ContainsFunc(others, func(other string) bool {
		_, ok := Intersect(pattern, other)
		return ok
	})
}

// Within reports whether each of the patterns lies wholly inside one of outer.
func Within(patterns, outer []string) bool {
	for _, pattern := range patterns {
		if !slices.ContainsFunc(outer, func(o string) bool { return contains(o, pattern) }) {
			return false
		}
	}
	return true
}

func contains(outer, inner string) bool {
	both, _ := Intersect(outer, inner)
	return both == inner
}

// Reduce returns the patterns sorted, without those that lie inside another.
func Reduce(patterns []string) []string {
	patterns = slices.Compact(slices.Sorted(slices.Values(patterns)))
	return slices.DeleteFunc(slices.Clone(patterns), func(p string) bool {
		return slices.ContainsFunc(patterns, func(o string) bool { return o != p && contains(o, p) })
	})
}

// Disjoint returns sorted patterns that match all that the given ones do, and of which no two
// overlap, as a stream's must not. Two patterns that partly overlap are replaced by a wider pattern.
func Disjoint(patterns []string) []string {
	var out []string
	for _, p := range Reduce(patterns) {
		for {
			i := slices.IndexFunc(out, func(o string) bool { return Overlap(p, o) })
			if i < 0 {
				break
			}
			p = widen(p, out[i])
			out = slices.Delete(out, i, i+1)
		}
		out = append(out, p)
	}
	slices.Sort(out)
	return out
}

// widen returns the narrowest pattern that contains two that overlap.
func widen(a, b string) string {
	x, y := strings.Split(a, "."), strings.Split(b, ".")
	for i := range x {
		if x[i] == ">" || y[i] == ">" {
			return strings.Join(append(x[:i], ">"), ".")
		}
		if x[i] != y[i] {
			x[i] = "*"
		}
	}
	return strings.Join(x, ".")
}
