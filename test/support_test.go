package test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/support"
)

// report runs a command that lists messages.
func (w *worker) report(args ...string) (report support.Report) {
	w.t.Helper()
	must(w.t, json.Unmarshal([]byte(w.run(append(args, "--json")...)), &report))
	return report
}

func (w *worker) keyStatus(route, key string) (status support.KeyStatus) {
	w.t.Helper()
	must(w.t, json.Unmarshal([]byte(w.run("status", route, "--key", key, "--json")), &status))
	return status
}

// fails runs a command that must exit with 1, and say something.
func (w *worker) fails(says string, args ...string) {
	w.t.Helper()
	cmd := w.command(args...)
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(out), says) {
		w.t.Fatalf("shaper %v exited with %d, and should have said %q:\n%s", args, cmd.ProcessState.ExitCode(), says, out)
	}
}

// stories describes messages in lines such as "order-1 503 200 delivered".
func stories(report support.Report) (got []string) {
	for _, m := range report.Messages {
		story := m.MessageID
		for _, c := range m.Calls {
			story += fmt.Sprint(" ", c.Status)
		}
		got = append(got, strings.Join(strings.Fields(story+" "+m.Outcome+" "+m.Reason+" "+m.Where), " "))
	}
	return got
}

func wantStories(t *testing.T, report support.Report, want ...string) {
	t.Helper()
	if got := stories(report); !slices.Equal(got, want) {
		t.Fatalf("got %q, want %q; notes: %q", got, want, report.Notes)
	}
}

// awaitStories repeats a command that reads the history, which a busy worker stores late.
func (w *worker) awaitStories(command string, want ...string) {
	w.t.Helper()
	natstest.Until(w.t, fmt.Sprintf("%s to say %q", command, want), func() bool {
		var report support.Report
		out, err := w.command(append(strings.Fields(command), "--json")...).Output()
		return err == nil && json.Unmarshal(out, &report) == nil && slices.Equal(stories(report), want)
	})
}

func TestTraceTellsWhatBecameOfAMessage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.answerByTry(func(c call, try int) int {
		switch {
		case c.Body == "flaky" && try == 1:
			return http.StatusServiceUnavailable
		case c.Body == "bad" && try == 1:
			return http.StatusBadRequest
		}
		return http.StatusOK
	})
	w := r.start(routeOn("r", perKey, `retry.backoff = "10ms"`))
	r.put("jobs.r.a", "flaky", jetstream.MsgIDHeader, "order-1")
	r.put("jobs.r.b", "bad", jetstream.MsgIDHeader, "order-2")
	w.run("wait", "r", "--timeout", "30s")
	w.awaitStories("trace order-1", "order-1 503 200 delivered")
	wantStories(t, w.report("trace", r.api.to("/r/a")[0].Header.Get("Idempotency-Key")), "order-1 503 200 delivered")
	w.awaitStories("history r --outcome dead-lettered", "order-2 400 dead_lettered rejected")
	w.fails("too late: order-1 was delivered", "purge", "r", "--id", "order-1", "--yes")

	w.run("dlq", "replay", "--route", "r")
	w.run("wait", "r", "--timeout", "30s")
	w.stop()
	wantStories(t, w.report("trace", "order-2"), "order-2 400 dead_lettered rejected", "order-2 200 delivered")
	wantContains(t, w.run("history", "r", "--key", "a", "--since", "1h"), "503 200")
	w.fails("no message with the ID", "trace", "order-3")
}

// permissions returns the manual's permissions for a worker and for the commands.
func permissions(t *testing.T) string {
	t.Helper()
	page, err := os.ReadFile("../docs/guarantees.md")
	must(t, err)
	_, block, _ := strings.Cut(string(page), "```conf")
	block, _, _ = strings.Cut(block, "```")
	return block
}

func TestHistoryIsKeptOnlyWithItsPermissions(t *testing.T) {
	t.Parallel()
	withoutHistory := regexp.MustCompile(`(?i).*history.*`).ReplaceAllString(strings.Replace(permissions(t), "WORKER", "EARLIER", 1), "")
	r := newRigWithFile(t, withoutHistory+permissions(t)+`
no_auth_user: admin
authorization { users: [
  { user: admin, password: p }
  { user: earlier, password: p, permissions: $EARLIER }
  { user: worker, password: p, permissions: $WORKER }
  { user: commands, password: p, permissions: $COMMANDS }
] }`)
	as := func(user string) *worker {
		return newWorker(t, r.file(fmt.Sprintf("user = %q\npassword = 'p'\n", user)+routeOn("r", limits("sliding_window 1/h "+perKey))))
	}
	earlier, operator := as("earlier").start(), as("commands")
	earlier.awaitLog("history is not being kept", 1)
	r.put("jobs.r.a", "x", jetstream.MsgIDHeader, "unrecorded")
	operator.run("wait", "r", "--timeout", "30s")
	earlier.stop()
	if log := earlier.log(); strings.Contains(log, `"error","time"`) || !strings.Contains(log, "STREAM.CREATE.SHAPER_HISTORY") {
		t.Errorf("want a warning that names the permission, and no error:\n%s", log)
	}
	operator.fails("No history is stored", "trace", "unrecorded")

	as("worker").start()
	r.put("jobs.r.b", "x", jetstream.MsgIDHeader, "sent")
	r.put("jobs.r.a", "x", jetstream.MsgIDHeader, "cancelled")
	r.api.awaitTo("/r/b", 1)
	wantStories(t, operator.report("queue", "list", "r", "--key", "a"), "cancelled waiting source")
	operator.run("purge", "r", "--id", "cancelled", "--yes")
	operator.run("wait", "r", "--timeout", "30s")
	operator.awaitStories("history r", "sent 200 delivered", "cancelled dropped purged")
}

func TestWhatWaitsIsSeenAndCancelledWhereverItIs(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("sliding_window 3/h "+perKey)))
	r.flood(3, "jobs.r.a")
	r.put("jobs.r.a", "early", jetstream.MsgIDHeader, "early")
	r.flood(overWindow/2, "jobs.r.a")
	r.put("jobs.r.a", "parked body", jetstream.MsgIDHeader, "parked")
	r.parkAll(w)
	const waiting = overWindow + overWindow/2 + 2

	w.run("wait", "r", "--key", "z", "--timeout", "30s")
	w.fails("after 2s", "wait", "r", "--key", "a", "--timeout", "2s")
	if s := w.keyStatus("r", "a"); s.Waiting != waiting || !s.WaitingExact || s.Budgets[0].Remaining != 0 || !strings.Contains(s.HeldBy, "3/h") {
		t.Errorf("key a: %+v", s)
	}
	wantContains(t, w.run("queue", "show", "r", "parked"), "parked body")
	wantContains(t, w.run("purge", "r", "--id", "early", "--yes"), "Cancelled")
	w.awaitStories("trace early", "early dropped purged")

	// With no worker, NATS has the answers, and the order waits for the next one.
	w.stop()
	r.put("jobs.r.b", "unread", jetstream.MsgIDHeader, "unread")
	wantStories(t, w.report("queue", "list", "r", "--key", "b"), "unread waiting source")
	parked := w.report("trace", "parked")
	wantStories(t, parked, "parked waiting parked")
	if all := w.report("queue", "list", "r", "--limit", "0"); len(all.Messages) != waiting || all.More {
		t.Errorf("%d are listed, not %d", len(all.Messages), waiting)
	}
	if s := w.keyStatus("r", "z"); s.Running || s.Waiting != 0 || s.Budgets[0].Remaining != 2 || s.Budgets[0].FreshAt.IsZero() {
		t.Errorf("key z: %+v", s)
	}
	w.run("purge", "r", "--id", parked.Messages[0].ID, "--yes")
	w.run("purge", "r", "--id", "unread", "--yes")
	w.run("rate", "set", "r", "1000000/h")
	w.start()
	w.run("wait", "r", "--timeout", "60s")
	calls := r.api.to("/r/")
	if len(calls) != 3+waiting-2+1 || slices.ContainsFunc(calls, func(c call) bool { return c.Body == "parked body" || c.Body == "unread" }) {
		t.Errorf("there were %d calls, or one for a cancelled message", len(calls))
	}
}

func TestCoreMessagesAreSeenInTheWorker(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	release := make(chan struct{})
	defer close(release)
	r.api.Answer(func(_ http.ResponseWriter, c call) {
		if c.Body == "1" {
			<-release
		}
	})
	w := r.start(`
[[route]]
name = "r"
key = "{subject.3}"
not_before = "{header.Send-At|0s}"
source = { type = "core", subjects = ["live.>"] }
limit = [{ algorithm = "sliding_window", rate = "1/h", key = "{subject.2}" }]
sink = { type = "http", url = "$API/r/{subject.2}", timeout = "5m" }
`)
	for n := 1; n <= 5000; n++ {
		m := &nats.Msg{Subject: "live.acme.ann", Data: fmt.Append(nil, n), Header: nats.Header{jetstream.MsgIDHeader: {fmt.Sprint("m", n)}}}
		if n == 5000 {
			m.Header.Set("Send-At", "24h")
		}
		must(t, r.nc.PublishMsg(m))
	}
	w.awaitMetric(5000, "shaper_received_messages_total")
	r.api.await(1)
	wantStories(t, w.report("queue", "list", "r", "--key", "ann", "-n", "2"), "m1 in_flight memory", "m2 waiting memory")
	if body := w.run("queue", "show", "r", "m4999", "--raw"); body != "4999" {
		t.Errorf("the body is %q", body)
	}
	// The first is a limit's key, and the second a line's.
	for _, key := range []string{"acme", "ann"} {
		if s := w.keyStatus("r", key); s.Waiting != 4999 || s.InFlight != 1 || s.Budgets[0].Key != "acme" || s.Budgets[0].Remaining != 0 {
			t.Errorf("key %s: %+v", key, s)
		}
	}
	w.fails("in flight", "purge", "r", "--id", "m1", "--yes")
	if late := w.report("trace", "m5000").Messages; len(late) != 1 || late[0].Due.IsZero() {
		t.Errorf("the delayed message: %+v", late)
	}
	w.run("purge", "r", "--id", "m5000", "--yes")
	w.run("purge", "r", "--id", "m2", "--yes")
	w.until("both are dropped", func() bool { return w.route("r").Totals.Dropped == 2 })
	w.fails("after 2s", "wait", "r", "--timeout", "2s")
}

func TestWhatWaitsIsFoundInARecordThatHasBeenShrunk(t *testing.T) {
	t.Parallel()
	skipIfShort(t)
	r := newRig(t)
	w := r.start(routeOn("r", `not_before = "{header.At}"`))
	for i := range 10 {
		r.put("jobs.r.a", "later", "At", "1h", jetstream.MsgIDHeader, fmt.Sprint("m", i))
	}
	r.awaitAcked()
	for i := range 8 {
		w.run("purge", "r", "--id", fmt.Sprint("m", i), "--yes")
	}
	w.until("the record to be shrunk", func() bool {
		parked, err := r.js.Stream(t.Context(), "SHAPER_PARKED")
		must(t, err)
		_, err = parked.GetLastMsgForSubject(t.Context(), "shaper.parked.r.shrunk")
		return err == nil
	})
	wantStories(t, w.report("queue", "list", "r"), "m8 waiting parked", "m9 waiting parked")
	w.fails("after 1s", "wait", "r", "--timeout", "1s")
}
