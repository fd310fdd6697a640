package test

import (
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/message"
)

// leaveBehind stores one of everything that a route can leave in NATS.
func (r *rig) leaveBehind(id string) {
	t, ctx, space := r.t, r.t.Context(), store.NewSpace(r.js, "", 0)
	m := &message.Message{Subject: "jobs.a", Sequence: 1, Published: time.Now()}
	_, err := r.js.CreateConsumer(ctx, "JOBS", jetstream.ConsumerConfig{Durable: consumer.Name("shaper", id), Metadata: consumer.Metadata("shaper", id)})
	must(t, err)
	parked, err := parking.Open(ctx, space)
	must(t, err)
	_, err = parked.WriteReplay(ctx, id, []*message.Message{m})
	must(t, err)
	journals, err := journal.Open(ctx, space)
	must(t, err)
	log, err := journals.Load(ctx, control.RouteOwner(id), func(journal.Entry) {})
	must(t, err)
	must(t, log.Append(ctx, []journal.Entry{{Key: "k", Value: []byte("v")}}))
	orders, err := control.Open(ctx, space)
	must(t, err)
	must(t, orders.Change(ctx, control.RouteOwner(id), func(o *control.Orders) { o.Pause(nil) }))
	letters, err := deadletter.Open(ctx, space, deadletter.Limits{})
	must(t, err)
	if errs := letters.Put(ctx, []deadletter.Letter{{Message: m, Route: id, RouteID: id, Reason: message.ReasonRejected}}); errs != nil {
		t.Fatal(errs)
	}
}

func TestRouteDeleteRemovesOnlyWhatIsTheRoutes(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.publish("jobs.a", 3)
	_, err := r.js.CreateConsumer(t.Context(), "JOBS", jetstream.ConsumerConfig{Durable: "users"})
	must(t, err)
	r.leaveBehind("old")
	r.leaveBehind("older")
	w := newWorker(t, r.file(strings.Replace(jobsRoute("1/s"), "[route.source]", "[route.source]\nconsumer = \"users\"", 1)))
	whole := func(id string) string {
		return `{"id":"` + id + `","in_file":false,"streams":["JOBS"],"backlog":3,"parked_records":1,"journal":true,"orders":["the route is paused"]}`
	}
	if w.command("route", "delete", "old").Run() == nil {
		t.Error("it did not ask first")
	}
	wantContains(t, w.run("route", "list", "--json"), whole("old"), whole("older"), `"id":"jobs"`)

	wantContains(t, w.run("route", "delete", "old", "--yes"), "3 waiting messages")
	wantContains(t, w.run("route", "delete", "jobs", "--yes"), "holds nothing")
	left := w.run("route", "list", "--json")
	wantContains(t, left, whole("older"))
	if strings.Contains(left, `"old"`) {
		t.Errorf("something is left: %s", left)
	}
	wantContains(t, w.run("dlq", "list", "--route", "old"), "rejected")
	wantContains(t, w.run("status", "--json"), `"backlog":3,`, `"backlog_known":true`)
}
