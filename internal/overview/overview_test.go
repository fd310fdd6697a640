package overview_test

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/stats"
)

func start(t *testing.T, changes ...func(*server.Options)) store.Space {
	t.Helper()
	_, js := natstest.Start(t, changes...).Connect()
	return store.NewSpace(js, "", 0)
}

// hold gives a worker a heartbeat and the lease of a route.
func hold(t *testing.T, space store.Space, worker, routeID string) {
	t.Helper()
	member, err := lease.Join(t.Context(), space, worker, zap.NewNop())
	natstest.Must(t, err)
	t.Cleanup(func() { _ = member.Close(context.Background()) })
	name := control.RouteOwner(routeID)
	member.Want([]lease.Unit{{Names: []string{name}, Weight: 1}})
	natstest.Until(t, "the lease", func() bool { return member.Lease(name).Role == lease.Run })
}

// answer has a worker give its report, late if it is slow.
func answer(t *testing.T, space store.Space, slow time.Duration, report stats.Worker) {
	t.Helper()
	data, err := json.Marshal(report)
	natstest.Must(t, err)
	_, err = space.Conn().Subscribe(space.Subject("status"), func(m *nats.Msg) {
		time.Sleep(slow)
		_ = m.Respond(data)
	})
	natstest.Must(t, err)
}

func view(id, worker string, state stats.State, backlog int64, delivered uint64) stats.Route {
	return stats.Route{Name: id, ID: id, Worker: worker, State: state, Backlog: backlog, Totals: stats.Totals{Delivered: delivered}}
}

func TestEachRouteIsAsItsWorkerSeesIt(t *testing.T) {
	t.Parallel()
	space := start(t)
	hold(t, space, "a", "sms")
	hold(t, space, "b", "mail")
	answer(t, space, 0, stats.Worker{Worker: "a", Routes: []stats.Route{
		view("sms", "a", stats.StatePacing, 10, 1), view("mail", "b", stats.StateStandby, 0, 20),
	}})
	answer(t, space, 100*time.Millisecond, stats.Worker{Worker: "b", Routes: []stats.Route{
		view("sms", "a", stats.StateStarting, 0, 0), view("mail", "b", stats.StateOutage, 30, 2),
	}})
	o := overview.Gather(t.Context(), space, overview.Expect([]shaper.Route{{Name: "mail"}}))
	if want := []overview.Worker{{Name: "a", Answered: true, Routes: 1}, {Name: "b", Answered: true, Routes: 1}}; !slices.Equal(o.Workers, want) || len(o.Problems) > 0 || len(o.Routes) != 2 {
		t.Fatalf("got %+v", o)
	}
	if r := o.Routes[0]; r.Name != "mail" || r.State != stats.StateOutage || r.Backlog != 30 || r.Totals.Delivered != 22 || !r.Running {
		t.Errorf("got %+v", r)
	}
	if r := o.Routes[1]; r.State != stats.StatePacing || r.Backlog != 10 || r.Worker != "a" {
		t.Errorf("got %+v", r)
	}
}

func TestAWorkerThatDoesNotAnswerIsNamed(t *testing.T) {
	t.Parallel()
	space := start(t)
	hold(t, space, "frozen", "sms")
	own := stats.Worker{Worker: "a", Routes: []stats.Route{view("sms", "frozen", stats.StateStandby, 0, 0)}}
	answer(t, space, 0, own)
	o := overview.Gather(t.Context(), space, own)
	if want := []overview.Worker{{Name: "a", Answered: true}, {Name: "frozen", Routes: 1, Problem: "it does not answer"}}; !slices.Equal(o.Workers, want) {
		t.Errorf("got %+v", o.Workers)
	}
	if r := o.Routes[0]; r.State != overview.StateUnknown || r.Running || r.BacklogKnown {
		t.Errorf("got %+v", r)
	}
}

func TestARouteThatNobodyRunsHasItsBacklogAndOrders(t *testing.T) {
	t.Parallel()
	space, ctx := start(t), t.Context()
	stream, err := space.JS.CreateStream(ctx, jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs"}})
	natstest.Must(t, err)
	_, err = stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: consumer.Name("shaper", "old"), Metadata: consumer.Metadata("shaper", "old")})
	natstest.Must(t, err)
	for range 3 {
		_, err = space.JS.Publish(ctx, "jobs", nil)
		natstest.Must(t, err)
	}
	parked, err := parking.Open(ctx, space)
	natstest.Must(t, err)
	_, err = parked.WriteReplay(ctx, "old", []*message.Message{{Subject: "jobs", Sequence: 1, Published: time.Now()}})
	natstest.Must(t, err)
	orders, err := control.Open(ctx, space)
	natstest.Must(t, err)
	rate := algorithms.Rate{Count: 5, Period: time.Second}
	natstest.Must(t, orders.Change(ctx, "route.old", func(o *control.Orders) {
		o.Pause(new([]byte("a\x1b\xff")))
		o.SetRate(control.Rate{Limit: "lapsed", Rate: rate, Until: time.Unix(1, 0)})
	}))
	natstest.Must(t, orders.Change(ctx, "shared.api", func(o *control.Orders) { o.SetRate(control.Rate{Limit: "api", Rate: rate}) }))

	expected := overview.Expect([]shaper.Route{{Name: "sms", ID: "old", Limits: []shaper.Limit{{Name: "api", Shared: true, Config: algorithms.Config{Rate: rate}}}}})
	var r overview.Route
	// The server tells a consumer of new messages a moment after it has stored them.
	natstest.Until(t, "the backlog", func() bool {
		r = overview.Gather(ctx, space, expected).Routes[0]
		return r.Backlog == 3
	})
	if r.State != overview.StateStopped || !r.BacklogKnown || r.ParkedRecords != 1 || !strings.Contains(r.HeldBy, "parked") {
		t.Errorf("got %+v", r)
	}
	if want := []string{`key "a\x1b\xff" is paused`, "limit api is set to 5/s"}; !slices.Equal(r.Orders, want) {
		t.Errorf("got %q", r.Orders)
	}
}

func TestWithNoNATSOtherWorkersRoutesAreUnknown(t *testing.T) {
	t.Parallel()
	o := overview.Alone(stats.Worker{Worker: "a", Routes: []stats.Route{view("sms", "b", stats.StateStandby, 0, 0)}})
	if r := o.Routes[0]; r.State != overview.StateUnknown || r.BacklogKnown || r.DeadLetters != nil {
		t.Errorf("got %+v", r)
	}
}

func TestDeadLettersFollowARename(t *testing.T) {
	t.Parallel()
	space := start(t)
	letters, err := deadletter.Open(t.Context(), space, deadletter.Limits{})
	natstest.Must(t, err)
	for i, name := range []string{"old", "old", "new", "removed"} {
		m := &message.Message{Subject: "a", Sequence: uint64(i + 1)}
		natstest.Must(t, letters.Put(t.Context(), []deadletter.Letter{{Message: m, Route: name}})...)
	}
	o := overview.Gather(t.Context(), space, overview.Expect([]shaper.Route{{Name: "new", ID: "old"}}))
	if got := o.Routes[0].DeadLetters; got == nil || *got != 3 || o.DeadLetters["removed"] != 1 {
		t.Errorf("got %+v", o)
	}
}

func TestAttentionHasTheUrgentFirstAndNothingThatIsWell(t *testing.T) {
	t.Parallel()
	space := start(t)
	own := stats.Worker{Worker: "a", ConfigRefused: true}
	for _, r := range []stats.Route{
		{Name: "well", State: stats.StatePacing, Backlog: 9000, OldestWaitSeconds: 9000, OldestUnheldWaitSeconds: 60},
		{Name: "slow", State: stats.StatePacing, OldestUnheldWaitSeconds: 9000},
		{Name: "tenants", State: stats.StatePacing, OldestWaitSeconds: 60, TroubledKeys: 2, BusiestKeys: []stats.Key{{Key: "k", Trouble: "failing"}}},
		{Name: "-paused", State: stats.StatePaused},
		{Name: "lossy", State: stats.StateIdle, Totals: stats.Totals{Lost: 1}},
	} {
		r.ID = r.Name
		own.Routes = append(own.Routes, r)
	}
	var got []string
	for _, concern := range overview.Gather(t.Context(), space, own).Attention {
		got = append(got, concern.Command)
	}
	if want := []string{"shaper status lossy", "shaper check", "shaper status slow", "shaper status tenants", "shaper resume -- -paused"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestLookingCreatesNothing(t *testing.T) {
	t.Parallel()
	space := start(t)
	o := overview.Gather(t.Context(), space, overview.Expect([]shaper.Route{{Name: "sms"}}))
	account, err := space.JS.AccountInfo(t.Context())
	natstest.Must(t, err)
	if account.Streams > 0 || len(o.Problems) > 0 || len(o.Workers) > 0 {
		t.Errorf("%d streams, and %+v", account.Streams, o)
	}
}

func TestWithNoJetStream(t *testing.T) {
	t.Parallel()
	space := start(t, func(o *server.Options) { o.JetStream = false })
	answer(t, space, 0, stats.Worker{Worker: "a", Routes: []stats.Route{view("sms", "a", stats.StateFlowing, 1, 9)}})
	o := overview.Gather(t.Context(), space, overview.Expect([]shaper.Route{{Name: "sms"}}))
	if len(o.Problems) > 0 || len(o.Workers) != 1 || o.Routes[0].State != stats.StateFlowing {
		t.Errorf("got %+v", o)
	}
}
