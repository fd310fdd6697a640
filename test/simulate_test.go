package test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Every algorithm overflows here. The route "copy" has no limit, and makes the capture.
const overflowingRoutes = `
[[route]]
name = "copy"
source = { subjects = ["jobs.>"] }
sink = { type = "file", path = "capture.jsonl" }

[[route]]
name = "leaky"
source = { subjects = ["jobs.>"] }
limit = [{ algorithm = "leaky_bucket", rate = "100/s", capacity = 15 }]
sink = { type = "http", url = "$API/leaky" }

[[route]]
name = "token"
source = { subjects = ["jobs.>"] }
limit = [{ algorithm = "token_bucket", rate = "60/s", burst = 8, key = "{subject.2}", cost = "{json.cost}", overflow = "dead_letter" }]
sink = { type = "http", url = "$API/token" }

[[route]]
name = "windows"
source = { subjects = ["jobs.>"] }
limit = [
  { algorithm = "fixed_window", rate = "25/250ms", overflow = "dead_letter" },
  { algorithm = "sliding_window", rate = "6/100ms", key = "{subject.2}", overflow = "dead_letter" },
]
sink = { type = "jetstream", subject = "out.{subject.2}" }
`

func TestSimulateAndTheWorkerAgreeOnWhatOverflows(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	_, err := r.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "OUT", Subjects: []string{"out.>"}})
	must(t, err)
	w := r.start(overflowingRoutes)
	const count = 400
	for n := 1; n <= count; n++ {
		// Subjects end in a number, which tells the messages apart.
		_, err := r.js.PublishAsync(fmt.Sprintf("jobs.k%d.%d", n*n%5, n), fmt.Appendf(nil, `{"cost":%d}`, 1+n%3))
		must(t, err)
		if n%40 == 0 {
			time.Sleep(time.Duration(n%150) * time.Millisecond)
		}
	}
	for _, route := range []string{"copy", "leaky", "token", "windows"} {
		w.until(route+" has settled every message", func() bool {
			return w.metric("shaper_messages_total", `route="`+route+`"`) == count
		})
	}
	w.stop()

	dead, err := r.js.Stream(t.Context(), "SHAPER_DEAD")
	must(t, err)
	var want []string
	for state, i := dead.CachedInfo().State, uint64(0); i < state.Msgs; i++ {
		letter, err := dead.GetMsg(t.Context(), state.FirstSeq+i)
		must(t, err)
		want = append(want, fmt.Sprintln(letter.Header.Get("Shaper-Route"), letter.Header.Get("Shaper-Subject"), letter.Header.Get("Shaper-Reason")))
	}
	slices.Sort(want)
	wantContains(t, strings.Join(want, ""), "leaky ", "token ", "windows ", " overflow")

	captured, err := os.ReadFile(filepath.Join(w.dir, "capture.jsonl"))
	must(t, err)
	for _, traffic := range []string{"--capture=capture.jsonl", "--stream=JOBS"} {
		var got []string
		for line := range strings.Lines(w.run("simulate", traffic, "--list", "--json")) {
			var o struct{ Route, Subject, Reason string }
			if must(t, json.Unmarshal([]byte(line), &o)); o.Reason != "" {
				got = append(got, fmt.Sprintln(o.Route, o.Subject, o.Reason))
			}
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("with %s, simulate dead-letters:\n%s\nand the worker:\n%s", traffic, got, want)
		}
	}
	if after, _ := os.ReadFile(filepath.Join(w.dir, "capture.jsonl")); !slices.Equal(after, captured) {
		t.Error("simulate wrote to a file sink")
	}
	t.Logf("they agree on %d dead letters", len(want))
}

func TestSimulateLeavesAStreamAsItWas(t *testing.T) {
	t.Parallel()
	for _, cfg := range []jetstream.StreamConfig{
		{Name: "Q", Subjects: []string{"q.>"}, Retention: jetstream.WorkQueuePolicy},
		{Name: "Q", Subjects: []string{"q.>"}, AllowDirect: true},
	} {
		r := newRig(t)
		stream, err := r.js.CreateStream(t.Context(), cfg)
		must(t, err)
		r.publish("q.a", 100)
		r.publish("q.b", 7)
		for _, sequence := range []uint64{1, 2, 50, 51, 52, 53, 54, 107} {
			must(t, stream.DeleteMsg(t.Context(), sequence))
		}
		w := newWorker(t, r.file(strings.ReplaceAll(jobsRoute("10/s"), "jobs.>", "q.a")))
		wantContains(t, w.run("simulate", "--stream", "Q", "--since", "1d", "--json"), `"published":93,"delivered":93,`, `"unmatched":6`)

		info, err := stream.Info(t.Context())
		must(t, err)
		account, err := r.js.AccountInfo(t.Context())
		must(t, err)
		if info.State.Msgs != 99 || account.Streams != 2 || account.Consumers != 0 || len(r.api.Calls()) > 0 {
			t.Errorf("there are %d messages, %d streams, %d consumers and %d calls", info.State.Msgs, account.Streams, account.Consumers, len(r.api.Calls()))
		}
	}
}
