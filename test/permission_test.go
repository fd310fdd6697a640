package test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// newRigWithFile is newRig on a server with more lines in its configuration file.
func newRigWithFile(t *testing.T, lines string) *rig {
	t.Helper()
	r := &rig{t: t, nats: natstest.StartWithFile(t, lines), api: newAPI(t)}
	r.nc, r.js = r.nats.Connect()
	r.createJobs()
	return r
}

func (r *rig) createJobs() {
	r.t.Helper()
	_, err := r.js.CreateStream(r.t.Context(), jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}})
	must(r.t, err)
}

func TestDocumentedPermissionsAreEnough(t *testing.T) {
	t.Parallel()
	r := newRigWithFile(t, docBlock(t, "guarantees.md", "conf")+`
max_payload: 8192
no_auth_user: admin
authorization { users: [
  { user: admin, password: p }
  { user: worker, password: p, permissions: $WORKER }
  { user: commands, password: p, permissions: $COMMANDS }
] }`)
	as := func(user string) *worker {
		return newWorker(t, r.file(fmt.Sprintf("user = %q\npassword = 'p'\n", user)+
			routeOn("slow", limits("sliding_window 3/h "+perKey))+routeOn("bad", perKey)))
	}
	first, second, operator := as("worker").start(), as("worker"), as("commands")
	run := func(args ...string) string {
		t.Helper()
		out, err := operator.command(args...).CombinedOutput()
		if err != nil || strings.Contains(strings.ToLower(string(out)), "permission") {
			t.Fatalf("shaper %v: %v\n%s", args, err, out)
		}
		return string(out)
	}

	// Parking, and dead letters of which one is too large to be stored whole.
	r.flood(6000, "jobs.slow.a")
	r.put("jobs.slow.b", "behind")
	r.api.awaitTo("/slow/b", 1)
	first.awaitParked()
	r.api.Answer(func(w http.ResponseWriter, _ call) { w.WriteHeader(http.StatusBadRequest) })
	r.put("jobs.bad.small", "x")
	r.put("jobs.bad.large", strings.Repeat("x", 8192))
	r.put("jobs.bad.purged", strings.Repeat("x", 8192))
	r.awaitLetters(3, "rejected")
	r.api.Answer(func(http.ResponseWriter, call) {})
	wantContains(t, run("status"), "slow")
	wantContains(t, run("dlq", "list"), "jobs.bad.small")
	wantContains(t, run("dlq", "show", "--key", "large"), "jobs.bad.large")
	run("dlq", "purge", "--key", "purged", "--yes")
	r.awaitLetters(2, "rejected")
	run("pause", "bad")
	run("dlq", "replay", "--route", "bad")

	// A crash, and a takeover that must read back budgets, parked messages and the pause.
	second.start()
	first.kill()
	second.awaitLog("the route is running here", 2)
	r.api.settleAt("/bad/", 3)
	run("resume", "bad")
	r.api.awaitTo("/bad/large", 2)
	r.api.awaitTo("/bad/small", 2)
	r.api.settleAt("/slow/a", 3)
	run("rate", "set", "slow", "200/h")
	r.api.awaitTo("/slow/a", 150)
	run("rate", "unset", "slow")
	run("purge", "slow", "--yes")
	second.awaitMetric(0, "shaper_backlog")
	second.until("the purge is off the books", func() bool { return !strings.Contains(run("route", "list", "--json"), "purge") })
	must(t, r.js.DeleteConsumer(t.Context(), "JOBS", "shaper~bad"))
	r.put("jobs.bad.after", "x")
	r.api.awaitTo("/bad/after", 1)
	second.stop()

	wantContains(t, run("status"), "slow")
	wantContains(t, run("route", "list"), "slow")
	run("dlq", "purge", "--yes")
	wantContains(t, run("route", "delete", "slow", "--yes"), "Deleted")
	for _, w := range []*worker{first, second} {
		if denied := regexp.MustCompile(`(?i).*permission.*`).FindAllString(strings.ReplaceAll(w.log(), t.Name(), ""), -1); denied != nil {
			t.Errorf("a worker was refused:\n%s", strings.Join(denied, "\n"))
		}
	}
}
