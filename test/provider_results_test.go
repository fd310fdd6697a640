package test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/natstest"
)

func TestResultsTellEveryOutcome(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	results, err := r.nc.SubscribeSync("results.*")
	must(t, err)
	answers := map[string]canned{"/ok": can(201, "made"), "/rejected": can(400, "no"), "/dropped": can(410, "gone"), "/failing": can(500, "oops")}
	r.api.Answer(func(w http.ResponseWriter, c call) { answers[c.Path].write(w, c) })
	want := map[string]string{
		"ok": "delivered,,201,made", "rejected": "dead_lettered,rejected,400,no", "dropped": "dropped,rejected,410,gone",
		"failing": "dead_lettered,retries_exhausted,500,oops", "unusable": "dead_lettered,bad_message,,",
		"costly": "dead_lettered,cost_too_high,,",
	}
	for key := range want {
		m := &nats.Msg{Subject: "jobs." + key, Header: nats.Header{"Trace": {key}}, Data: []byte(`{"n":1}`)}
		switch key {
		case "unusable":
			m.Data = nil
		case "costly":
			m.Header.Set("Cost", "101")
		}
		_, err := r.js.PublishMsg(t.Context(), m)
		must(t, err)
	}
	route := strings.Replace(tenantRoute("100/s"), "[route.sink]", "capacity = 100\ncost = '{header.Cost|1}'\n[route.sink]", 1)
	r.start(route + "json.n = '{json.n}'\nresults = 'results.{subject.2}'\nrule = [{ status = [410], outcome = 'drop' }]" + retryTable(2, "10ms"))
	for range len(want) {
		m, err := results.NextMsg(natstest.Timeout)
		must(t, err)
		key, get := strings.TrimPrefix(m.Subject, "results."), m.Header.Get
		if got := strings.Join([]string{get("Shaper-Outcome"), get("Shaper-Reason"), get("Shaper-Status"), string(m.Data)}, ","); got != want[key] || get("Trace") != key {
			t.Errorf("%s: got %q with %v, want %q", key, got, m.Header, want[key])
		}
		delete(want, key)
		if get("Shaper-Status") != "" && r.api.countWhere(func(c call) bool { return c.IdempotencyKey() == get("Shaper-Id") }) == 0 {
			t.Errorf("%s: Shaper-Id %q is no call's idempotency key", key, get("Shaper-Id"))
		}
	}
}

func TestResultThatCannotBePublishedRepeatsNoCall(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *server.Options) {
		o.NoAuthUser = "u"
		o.Users = []*server.User{{Username: "u", Permissions: &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{"results.>"}}}}}
	})
	r.publish("jobs.denied.a", 5)
	r.publish("jobs.short", 5) // has no third token
	w := r.start(jobsRoute("100/s") + "results = 'results.{subject.3}'\n")
	w.awaitOutcomes(10, 0, 0)
	w.awaitLog("some results could not be published", 1)
	w.stop()
	r.publish("jobs.last.a", 1)
	w.start().awaitOutcomes(1, 0, 0)
	if n := len(r.api.Calls()); n != 11 {
		t.Errorf("%d calls for 11 messages", n)
	}
}

func TestEchoedSecretsGoNoFurther(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	results, err := r.nc.SubscribeSync("results")
	must(t, err)
	letters, err := r.nc.SubscribeSync("shaper.dead.jobs")
	must(t, err)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		can(400, fmt.Sprint("echo ", c.Path, " ", c.Header.Get("Authorization"), " ", c.Body)).write(w, c)
	})
	w := newWorker(t, r.file("[log]\nlevel = 'debug'\n"+strings.Replace(jobsRoute("100/s"), "/jobs", "/${HOOK}", 1)+
		"headers.Authorization = 'Bearer ${TOKEN}'\njson.model = '${MODEL}'\nresults = 'results'\n"))
	w.env = append(w.env, "HOOK=hush-in-a-url", "TOKEN=hush-in-a-header", "MODEL=a-model-name")
	r.publish("jobs.a", 1)
	w.start().awaitOutcomes(0, 0, 1)

	result, err := results.NextMsg(natstest.Timeout)
	must(t, err)
	if got, want := string(result.Data), `echo /*** Bearer *** {"model":"a-model-name"}`; got != want {
		t.Errorf("the result is %s, want %s", got, want)
	}
	letter, err := letters.NextMsg(natstest.Timeout)
	must(t, err)
	wantContains(t, letter.Header.Get("Shaper-Detail"), "echo")
	for where, text := range map[string]string{
		"the log": w.log(), "the dead letter": fmt.Sprint(letter.Header), "status": w.run("status", "--json"), "check": w.run("check"),
	} {
		if strings.Contains(text, "hush") || strings.Contains(text, "a-model-name") {
			t.Errorf("%s has a secret: %s", where, text)
		}
	}
}

func TestDeadLettersAreForwardedWithNoLoop(t *testing.T) {
	t.Parallel()
	const alerts = `
[[route]]
name = "alerts"
source.subjects = ["shaper.dead.>"]
sink = { type = "http", url = "$API/alert", json = { text = "{header.Shaper-Route}: {header.Shaper-Reason}" } }
`
	r := newRig(t)
	r.api.inTurn(can(400, "")) // The alerts are rejected too.
	w := r.start(alerts + routeOn("first"))
	r.publish("jobs.first.a", 3)
	w.awaitOutcomes(0, 0, 6)
	r.reload(w, alerts+routeOn("first")+routeOn("added"))
	r.publish("jobs.added.a", 3)
	r.api.settleAt("/alert", 6)
	for _, route := range []string{"first", "added"} {
		if n := r.api.countWhere(withBody(`{"text":"` + route + `: rejected"}`)); n != 3 {
			t.Errorf("%d alerts for route %s, want 3", n, route)
		}
	}
}

func TestOnlyTheRefusedItemsOfABatchFail(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.inTurn(can(207, `{"failed":[{"at":2,"why":"no such mailbox"}]}`))
	r.publish("jobs.a", 5)
	w := r.start(jobsRoute("100/s") + "batch = { size = 5, wait = '1m' }\nrule = [{ items = 'failed', item_index = 'at', outcome = 'dead_letter' }]\n")
	w.awaitOutcomes(4, 0, 1)
	if letters := w.run("dlq", "list", "--json"); len(r.api.Calls()) != 1 || !strings.Contains(letters, "no such mailbox") {
		t.Errorf("%d calls, and the letters %s", len(r.api.Calls()), letters)
	}
}

func TestResultIsWholeUpToMaxPayloadOrMarked(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *server.Options) { o.MaxPayload = 2 << 20 })
	results, err := r.nc.SubscribeSync("results")
	must(t, err)
	r.start(jobsRoute("100/s") + "results = 'results'\n")
	for size, truncated := range map[int]string{3 << 19: "", 3 << 20: "true"} {
		r.api.inTurn(can(200, strings.Repeat("x", size)))
		r.publish("jobs.a", 1)
		m, err := results.NextMsg(natstest.Timeout)
		must(t, err)
		if m.Header.Get("Shaper-Truncated") != truncated || truncated == "" && len(m.Data) != size {
			t.Errorf("an answer of %d bytes gave %d, with %v", size, len(m.Data), m.Header)
		}
	}
}
