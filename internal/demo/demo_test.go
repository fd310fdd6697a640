package demo

import (
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/term"
)

func TestAPIRefusesWhatIsOverItsLimit(t *testing.T) {
	t.Parallel()
	api, start := newLimitedAPI(2), time.Now()
	for _, c := range []struct {
		path string
		ms   int
		want bool
	}{{"a", 0, true}, {"a", 500, true}, {"a", 999, false}, {"b", 999, true}, {"a", 1000, true}, {"a", 1499, false}, {"a", 1500, true}} {
		if got := api.admit(c.path, func() time.Time { return start.Add(time.Duration(c.ms) * time.Millisecond) }); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
	if seen := api.seen("a"); len(seen.accepted) != 4 || len(seen.refused) != 2 {
		t.Errorf("saw %v", seen)
	}
}

func TestDrawShowsWhatWasSeen(t *testing.T) {
	t.Parallel()
	start := time.Now()
	var seen calls
	for range 10 {
		seen.accepted, seen.refused = append(seen.accepted, start), append(seen.refused, start)
	}
	seen.accepted = append(seen.accepted, start.Add(time.Second))
	want := strings.Join([]string{
		"name  keys",
		"About.",
		"  ░                                     11 delivered",
		"  █         ▁                           10 refused",
		"  └0s       └1s       └2s       └3s      3 dead-lettered",
		"", "",
	}, "\n")
	if got := (scenario{"name", "keys", "About."}).draw(seen, 3, term.Style{}); got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}
