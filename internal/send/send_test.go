package send

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/testkit"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
)

// rig is a job, its files and its API.
type rig struct {
	*testing.T
	Job
	api   *testkit.Receiver
	input string
}

func newRig(t *testing.T, items int) *rig {
	t.Parallel()
	r := &rig{T: t, api: testkit.StartReceiver(t), input: filepath.Join(t.TempDir(), "in.jsonl")}
	r.Job = Job{
		Route:   shaper.Route{Name: "send", Sink: sinks.HTTP{URL: r.api.URL}, Retry: shaper.Retry{Backoff: 10 * time.Millisecond}},
		Subject: "send", OutputPath: filepath.Join(t.TempDir(), "out.jsonl"),
	}
	r.write(r.input, numbered(items))
	return r
}

func numbered(items int) string {
	var text strings.Builder
	for i := range items {
		fmt.Fprintf(&text, "{\"n\":%d}\n", i+1)
	}
	return text.String()
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) write(path, text string) { r.must(os.WriteFile(path, []byte(text), 0o600)) }

func (r *rig) read(path string) string {
	text, err := os.ReadFile(path)
	r.must(err)
	return string(text)
}

// run runs the job on the input, as a file or as a pipe. It interrupts the job once stop returns true.
func (r *rig) run(piped bool, stop func(Progress) bool) (Progress, error) {
	file, err := os.Open(r.input)
	r.must(err)
	defer file.Close()
	ctx, cancel := context.WithTimeout(r.Context(), 2*time.Minute)
	defer cancel()
	job := r.Job
	job.Input = file
	if piped {
		job.Input = io.MultiReader(file)
	}
	job.Watch = func(p Progress) {
		if stop != nil && stop(p) {
			cancel()
		}
	}
	return job.Run(ctx)
}

// wantEachOnce checks that the output has one line for each item, with that item's request.
func (r *rig) wantEachOnce(items int) {
	r.Helper()
	seen := map[int64]bool{}
	for text := range strings.Lines(r.read(r.OutputPath)) {
		var l line
		r.must(json.Unmarshal([]byte(text), &l))
		if seen[l.Item] || !strings.HasPrefix(string(l.Request), fmt.Sprintf(`{"n":%d`, l.Item)) {
			r.Errorf("a repeated or wrong line: %.200s", text)
		}
		seen[l.Item] = true
	}
	if len(seen) != items {
		r.Errorf("%d items have a line, want %d", len(seen), items)
	}
}

func (r *rig) wantRefused(piped bool, cause string) {
	r.Helper()
	before := len(r.api.Calls())
	_, err := r.run(piped, nil)
	if _, refused := errors.AsType[*RefusedError](err); !refused || !strings.Contains(err.Error(), cause) || len(r.api.Calls()) != before {
		r.Errorf("want a refusal with %q and no calls, got %v and %d", cause, err, len(r.api.Calls())-before)
	}
}

func TestALineForEachOutcome(t *testing.T) {
	r := newRig(t, 4)
	r.api.Answer(func(w http.ResponseWriter, c testkit.Call) {
		answer := map[string]string{`{"n":1}`: "{\n\"a\": \"<b>\"\n}", `{"n":2}`: "no", `{"n":3}`: "\xff"}[c.Body]
		if answer == "no" {
			w.WriteHeader(http.StatusBadRequest)
		}
		_, _ = io.WriteString(w, answer)
	})
	var out strings.Builder
	r.OutputPath, r.Stdout = "", &out
	last, err := r.run(true, nil)
	r.must(err)
	want := []string{
		`{"item":1,"outcome":"delivered","status":200,"request":{"n":1},"answer":{"a":"<b>"}}`,
		`{"item":2,"outcome":"dead_lettered","status":400,"reason":"rejected","detail":"HTTP 400 Bad Request: no","request":{"n":2},"answer":"no"}`,
		`{"item":3,"outcome":"delivered","status":200,"request":{"n":3},"answer_base64":"/w=="}`,
		`{"item":4,"outcome":"delivered","status":200,"request":{"n":4},"answer":""}`,
	}
	if got := slices.Sorted(strings.SplitSeq(strings.TrimSpace(out.String()), "\n")); !slices.Equal(got, want) {
		t.Errorf("got:\n%s", &out)
	}
	if last.Total != 4 || last.Delivered != 3 || last.Failed != 1 {
		t.Errorf("got %+v", last)
	}
}

func TestResumeSendsOnlyWhatHasNoLine(t *testing.T) {
	for name, piped := range map[string]bool{"file": false, "pipe": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 20)
			_, err := r.run(piped, nil)
			r.must(err)
			keys := map[string]string{}
			for _, c := range r.api.Calls() {
				keys[c.Body] = c.IdempotencyKey()
			}
			// A crash leaves some calls with no line, and perhaps half of one.
			lines := strings.SplitAfter(r.read(r.OutputPath), "\n")
			r.write(r.OutputPath, strings.Join(lines[:15], "")+lines[15][:20])

			r.write(r.input, strings.Replace(numbered(20), "19", "91", 1))
			r.wantRefused(piped, "item 19 is different")
			r.write(r.input, numbered(19))
			r.wantRefused(piped, "it had 20 items, and has 19")
			if r.write(r.input, numbered(21)); !piped {
				r.wantRefused(piped, "it had only 20 items")
			}

			r.write(r.input, "\uFEFF"+strings.ReplaceAll(numbered(20), "\n", "\r\n"))
			_, err = r.run(piped, nil)
			r.must(err)
			r.wantEachOnce(20)
			calls := r.api.Calls()
			for _, c := range calls {
				if len(calls) != 25 || c.IdempotencyKey() != keys[c.Body] {
					t.Fatalf("of %d calls, %s had the key %s and then %s", len(calls), c.Body, keys[c.Body], c.IdempotencyKey())
				}
			}
		})
	}
}

func TestBudgetOutlastsAnInterruption(t *testing.T) {
	r := newRig(t, 10)
	r.Route.Limits = []shaper.Limit{{Config: algorithms.Config{Kind: algorithms.SlidingWindow, Rate: algorithms.Rate{Count: 4, Period: time.Hour}}}}
	for range 2 {
		last, err := r.run(false, func(p Progress) bool { return p.Settled() >= 4 && strings.Contains(p.Route.HeldBy, "no room") })
		if !errors.Is(err, context.Canceled) || last.Delivered != 4 || len(r.api.Calls()) != 4 {
			t.Fatalf("got %v after %d calls", err, len(r.api.Calls()))
		}
	}
}

func TestParkedItemsAreSentOnceAfterAnInterruption(t *testing.T) {
	const backlog = 5000
	r := newRig(t, 0)
	r.write(r.input, numbered(backlog)+fmt.Sprintf(`{"n":%d,"key":"other","large":%q}`, backlog+1, strings.Repeat("x", 2<<20)))
	r.Route.Limits = []shaper.Limit{{Key: "{json.key|busy}", Config: algorithms.Config{Kind: algorithms.LeakyBucket, Rate: algorithms.Rate{Count: 1, Period: time.Hour}}}}
	last, err := r.run(false, func(p Progress) bool { return p.Settled() == 2 && p.Route.Parked > 0 })
	if !errors.Is(err, context.Canceled) || last.Delivered != 2 {
		t.Fatalf("the last item waited for another key's backlog: %v, %+v", err, last.Counts)
	}
	r.Route.Limits = nil
	_, err = r.run(false, nil)
	r.must(err)
	r.wantEachOnce(backlog + 1)
	if calls := len(r.api.Calls()); calls != backlog+1 {
		t.Errorf("%d calls", calls)
	}
}

func TestGivesUpOnAFailingAPIAndLosesNothing(t *testing.T) {
	for status, cause := range map[int]string{401: "does not accept the credentials", 503: "has failed every call"} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			r := newRig(t, 30)
			r.GiveUp, r.Route.Retry.Attempts = 200*time.Millisecond, 1000
			r.api.Answer(func(w http.ResponseWriter, _ testkit.Call) { w.WriteHeader(status) })
			if last, err := r.run(false, nil); err == nil || !strings.Contains(err.Error(), cause) || last.Settled() != 0 {
				t.Fatalf("got %v, %+v", err, last.Counts)
			}
			r.api.Answer(func(http.ResponseWriter, testkit.Call) {})
			r.GiveUp = time.Minute
			_, err := r.run(false, nil)
			r.must(err)
			r.wantEachOnce(30)
		})
	}
}

func TestGivesUpWhenOnlyAKeyThatIsDownIsLeft(t *testing.T) {
	r := newRig(t, 0)
	r.write(r.input, strings.Repeat(`{"key":"up"} {"key":"down"}`, 20))
	r.GiveUp, r.Route.Key, r.Route.Retry.Attempts = time.Second, "{json.key}", 1000
	r.api.Answer(func(w http.ResponseWriter, c testkit.Call) {
		if strings.Contains(c.Body, "down") {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	if last, err := r.run(false, nil); err == nil || !strings.Contains(err.Error(), "503") || last.Delivered != 20 {
		t.Errorf("got %v, %+v", err, last)
	}
}

func TestBadInput(t *testing.T) {
	r := newRig(t, 0)
	r.write(r.input, numbered(3)+"oops\n")
	r.wantRefused(false, "line 4: ")
	if left, _ := filepath.Glob(r.OutputPath + "*"); left != nil {
		t.Errorf("a refused job left %v", left)
	}
	r.write(r.OutputPath, "precious")
	r.wantRefused(false, "exists")
	r.must(os.Remove(r.OutputPath))

	// From a pipe, what came before the fault is sent.
	if _, err := r.run(true, nil); err == nil || !strings.Contains(err.Error(), "line 4: ") {
		t.Errorf("got %v", err)
	}
	r.wantEachOnce(3)
}

func TestSecondJobOnOneOutputIsRefused(t *testing.T) {
	r := newRig(t, 1)
	var tried atomic.Bool
	r.api.Answer(func(_ http.ResponseWriter, c testkit.Call) { <-c.Done })
	r.ShutdownTimeout = time.Millisecond
	_, _ = r.run(false, func(Progress) bool {
		if len(r.api.Calls()) == 1 && !tried.Swap(true) {
			r.wantRefused(false, "another shaper send")
		}
		return tried.Load()
	})
	if !tried.Load() {
		t.Error("the first job made no call")
	}
}

func TestManifestOfFormat1(t *testing.T) {
	t.Parallel()
	file, err := os.Open("testdata/manifest.v1")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	m, err := readManifest(file)
	if err != nil {
		t.Fatal(err)
	}
	if published, err := m.next([]byte(`{"n":1}`)); err != nil || published.Unix() != 1_800_000_000 || m.length != 1 || !m.complete {
		t.Errorf("got %v, %v from %+v", published, err, m)
	}
}

func TestPace(t *testing.T) {
	t.Parallel()
	for _, gap := range []time.Duration{100 * time.Millisecond, time.Minute} {
		var m pace
		p, now := Progress{Total: 1000}, time.Unix(0, 0)
		for range 400 {
			p.Delivered, now = p.Delivered+1, now.Add(gap)
			m.estimate(&p, now)
		}
		if (p.Left-600*gap).Abs() > time.Second || len(m.samples) > 250 {
			t.Errorf("one each %v: %v a second and %v left, from %d samples", gap, p.PerSecond, p.Left, len(m.samples))
		}
	}
}
