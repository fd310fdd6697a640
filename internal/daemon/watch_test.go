package daemon

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"
)

const (
	routeText = "[[route]]\nname = 'a'\nsource = { subjects = ['a'] }\nsink = { type = 'file', path = '-' }\n"
	limitText = "[[route.limit]]\nalgorithm = 'leaky_bucket'\nrate = '1/s'\n"
)

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func watchNewFile(t *testing.T) (*watch, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "shaper.toml")
	write(t, path, routeText+limitText)
	w, _, err := newWatch(path)
	if err != nil {
		t.Fatal(err)
	}
	return w, path
}

func TestWatchWaitsUntilTheFileIsStill(t *testing.T) {
	t.Parallel()
	w, path := watchNewFile(t)
	start := time.Now()
	for _, step := range []struct {
		ms   int
		text string
		want bool
	}{
		{0, routeText + limitText, false},
		{5000, routeText + limitText, false}, // written again, and no different
		{5200, "", false},
		{5400, routeText, false}, // valid, and has no limit
		{6200, routeText, false},
		{6400, routeText + limitText + "cost = 2\n", false},
		{7200, routeText + limitText + "cost = 2\n", false},
		{7400, routeText + limitText + "cost = 2\n", true},
	} {
		write(t, path, step.text)
		changed, still := w.poll(start.Add(time.Duration(step.ms) * time.Millisecond))
		if got := changed && still; got != step.want {
			t.Errorf("at %d ms: reload is %v", step.ms, got)
		}
	}
	if _, err := w.load(); err != nil {
		t.Fatal(err)
	}
	if changed, _ := w.poll(start.Add(time.Hour)); changed {
		t.Error("a loaded file is still reported as changed")
	}
}

func TestWatchDiscardsALoadOfWhatItHasNotSeenStill(t *testing.T) {
	t.Parallel()
	w, path := watchNewFile(t)
	rate := filepath.Join(filepath.Dir(path), "rate")
	write(t, rate, "1/s")
	now := time.Now()
	w.poll(now)
	write(t, path, routeText+"[[route.limit]]\nalgorithm = 'leaky_bucket'\nrate = '${file:rate}'\n")
	if _, err := w.load(); !errors.Is(err, errChanging) {
		t.Fatalf("a file written after the poll gave %v", err)
	}
	w.poll(now)
	if changed, still := w.poll(now.Add(stillFor)); !changed || !still {
		t.Fatal("the change was forgotten")
	}
	if _, err := w.load(); err != nil {
		t.Fatal(err)
	}
	write(t, rate, "2/s")
	if changed, _ := w.poll(now); !changed {
		t.Error("the file that it now reads is not watched")
	}
}

func TestWatchReloadsWhileFilesThatItReadsKeepChanging(t *testing.T) {
	t.Parallel()
	for _, polls := range []int{1, 3} { // between changes
		path := filepath.Join(t.TempDir(), "shaper.toml")
		rate := filepath.Join(filepath.Dir(path), "rate")
		text := routeText + "[[route.limit]]\nalgorithm = 'leaky_bucket'\nrate = '${file:rate}'\n"
		write(t, rate, "1/s")
		write(t, path, text)
		w, _, err := newWatch(path)
		if err != nil {
			t.Fatal(err)
		}
		now := time.Now()
		reloadsIn20s := func(alsoMain bool) (reloads int) {
			for i := range 100 {
				if i%polls == 0 {
					write(t, rate, strconv.Itoa(i+2)+"/s")
				}
				if alsoMain {
					write(t, path, text+strings.Repeat("#", i+1))
				}
				now = now.Add(pollEvery)
				if changed, whole := w.poll(now); changed && whole {
					if _, err := w.load(); err != nil {
						t.Fatal(err)
					}
					reloads++
				}
			}
			return reloads
		}
		if n := reloadsIn20s(false); n < 4 || n > 10 {
			t.Errorf("%d reloads with a change every %d polls", n, polls)
		}
		if n := reloadsIn20s(true); n > 0 {
			t.Errorf("%d reloads of a main file that is still being written", n)
		}
	}
}
