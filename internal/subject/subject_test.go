package subject

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/proptest"
)

// matches is an independent reading of a pattern.
func matches(pattern string) func(string) bool {
	return regexp.MustCompile("^" + strings.NewReplacer(".", `\.`, "*", `[^.]+`, ">", ".+").Replace(pattern) + "$").MatchString
}

func TestAgainstEverySubject(t *testing.T) {
	t.Parallel()
	subjects := []string{"a", "b", "c"}
	for i := 0; len(subjects[i]) < len("a.b.c.d"); i++ {
		subjects = append(subjects, subjects[i]+".a", subjects[i]+".b", subjects[i]+".c")
	}
	matched := func(patterns []string) map[string]int {
		count := map[string]int{}
		for _, p := range patterns {
			match := matches(p)
			for _, s := range subjects {
				if match(s) {
					count[s]++
				}
			}
		}
		return count
	}
	proptest.Check(t, func(t *rapid.T) {
		patterns := rapid.SliceOfN(rapid.StringMatching(`([ab*]\.){0,2}[ab*>]`), 2, 5).Draw(t, "patterns")
		a, b := matches(patterns[0]), matches(patterns[1])
		both, overlap := Intersect(patterns[0], patterns[1])
		inBoth := matches(both)
		given, reduced, disjoint := matched(patterns), matched(Reduce(patterns)), matched(Disjoint(patterns))
		for _, s := range subjects {
			if (overlap && inBoth(s)) != (a(s) && b(s)) {
				t.Fatalf("Intersect gave %q, which is wrong for %s", both, s)
			}
			if (given[s] > 0) != (reduced[s] > 0) || disjoint[s] > 1 || disjoint[s] < min(given[s], 1) {
				t.Fatalf("%s is in %d given, %d reduced and %d disjoint", s, given[s], reduced[s], disjoint[s])
			}
		}
		outside := slices.ContainsFunc(subjects, func(s string) bool { return a(s) && !b(s) })
		if Within(patterns[:1], patterns[1:2]) == outside {
			t.Fatal("Within is wrong")
		}
	})
}
