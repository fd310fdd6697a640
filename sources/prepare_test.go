package sources

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/journal"
)

func on(subjects ...string) JetStream { return JetStream{Subjects: subjects, AckWait: time.Hour} }

func embedded(subjects ...string) JetStream { return JetStream{Subjects: subjects, CreateStream: true} }

func TestRouteMayUseTheRestOfTheNamespace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	if err := embedded("shaper.jobs.>").Prepare(t.Context(), r.env); err != nil {
		t.Fatal(err)
	}
	must(r.js.Publish(t.Context(), "shaper.jobs.a", nil))
}

func TestPrepareRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.refused(jobs, "no stream", "jobs.>")
	r.refused(embedded(">"), "reserved")
	r.refused(embedded("shaper.status"), "reserved")
	r.refused(embedded("shaper.history.x"), "reserved")
	r.refused(embedded("shaper.state.parked.x"), "reserved")
	r.refused(JetStream{Stream: "NONE", Consumer: "c"}, "NONE")

	stream := r.stream(jetstream.StreamConfig{Retention: jetstream.WorkQueuePolicy})
	must(r.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "MAIL", Subjects: []string{"mail.>"}, MaxConsumers: 1}))
	r.refused(on("jobs.a", "mail.a"), "JOBS, MAIL")
	r.refused(on("jobs.a", "other"), "does not hold other")
	r.refused(JetStream{Subjects: jobs.Subjects, Stream: "SECOND", Deliver: DeliverAll}, "another stream")
	r.refused(JetStream{Subjects: jobs.Subjects, Deliver: DeliverNew}, "work-queue", "deliver")

	must(stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "theirs", FilterSubject: "jobs.a"}))
	r.refused(jobs, "work-queue")
	must(r.js.CreateConsumer(t.Context(), "MAIL", jetstream.ConsumerConfig{Durable: "theirs"}))
	r.refused(on("mail.>"), "no more consumers")

	r.env.JS = nil
	r.refused(jobs, "no JetStream")
}

func TestSubjectsThatAStreamNeverStoresAreRefused(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{SubjectTransform: &jetstream.SubjectTransformConfig{Source: "jobs.in.*", Destination: "out.{{wildcard(1)}}"}})
	must(r.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "COPY", Mirror: &jetstream.StreamSource{Name: "JOBS", FilterSubject: "out.a"}}))
	must(r.js.CreateStream(t.Context(), jetstream.StreamConfig{
		Name: "ALL", Subjects: []string{"in.>"}, SubjectTransform: &jetstream.SubjectTransformConfig{Source: "in.>", Destination: "stored.>"},
	}))
	r.refused(on("in.a"), "subject_transform", "stored.>")
	r.refused(on("jobs.in.a"), "subject_transform", "out.>")
	r.refused(JetStream{Stream: "COPY", Subjects: []string{"out.b"}}, "only out.a")

	r.publish("jobs.in.a", 1)
	r.open(JetStream{Stream: "JOBS", Subjects: []string{"out.a", "jobs.other"}}, nil).expect(1)
	r.open(JetStream{Stream: "COPY", Subjects: []string{"out.*"}}, nil).expect(1)
}

func TestSurprisingSettingsAreNamed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stream := r.stream(jetstream.StreamConfig{AllowMsgCounter: true})
	must(stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{
		Durable: "theirs", FilterSubject: "jobs.b", ReplayPolicy: jetstream.ReplayOriginalPolicy, InactiveThreshold: time.Hour,
	}))
	cfg := stream.CachedInfo().Config
	cfg.Sealed = true
	must(r.js.UpdateStream(t.Context(), cfg))
	for range 2 {
		check(JetStream{Subjects: []string{"jobs.a"}, Consumer: "theirs"}.Prepare(t.Context(), r.env))
	}
	for _, word := range []string{"sealed", "counters", "replay_policy", "inactive_threshold", "consumer's filter"} {
		equal(t, word, r.logs.FilterMessageSnippet(word).Len(), 1)
	}
}

func TestConsumerKeepsToTheServersLimits(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *server.Options) {
		o.JetStreamLimits = server.JSLimitOpts{MaxAckPending: 3000, MaxRequestBatch: 7}
	})
	r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", 20)
	r.open(jobs, nil).expect(run(1, 20)...)
	equal(t, "max_ack_pending", r.info(ownConsumer).Config.MaxAckPending, 3000)
}

func TestPrepareRefusesUnsafeConsumers(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stream := r.stream(jetstream.StreamConfig{})
	for name, cfg := range map[string]jetstream.ConsumerConfig{
		"explicit":    {AckPolicy: jetstream.AckNonePolicy},
		"max_deliver": {MaxDeliver: 3},
		"backoff":     {BackOff: []time.Duration{time.Second}},
		"headers":     {HeadersOnly: true},
	} {
		cfg.Durable = "c" + fmt.Sprint(len(name))
		must(stream.CreateOrUpdateConsumer(t.Context(), cfg))
		r.refused(JetStream{Stream: "JOBS", Consumer: cfg.Durable}, name)
		check(stream.DeleteConsumer(t.Context(), cfg.Durable))
	}
	must(stream.CreatePushConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "p", DeliverSubject: "out"}))
	r.refused(JetStream{Stream: "JOBS", Consumer: "p"}, "push")
	r.refused(JetStream{Stream: "JOBS", Consumer: "missing"}, "no consumer missing")
}

func TestMissingPermissionIsNamed(t *testing.T) {
	t.Parallel()
	deny := func(name, subject string) *server.User {
		rule := &server.SubjectPermission{Deny: []string{subject}}
		return &server.User{Username: name, Password: "x", Permissions: &server.Permissions{Publish: rule, Subscribe: rule}}
	}
	r := newRig(t, func(o *server.Options) {
		o.NoAuthUser = "admin"
		o.Users = []*server.User{{Username: "admin"}, deny("list", "$JS.API.STREAM.NAMES"), deny("pull", "$JS.API.CONSUMER.MSG.>"), deny("core", "live.>")}
	})
	r.stream(jetstream.StreamConfig{})
	login := func(name string) {
		r.env.Conn, r.env.JS = r.server.Connect(nats.UserInfo(name, "x"), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	}

	login("list")
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	wantSetup(t, jobs.Prepare(ctx, r.env), "permission", "STREAM.NAMES")

	login("pull")
	_, err := jobs.Open(t.Context(), r.env, nil)
	wantSetup(t, err, "permission", "MSG.NEXT")

	login("core")
	r.refused(Core{Subjects: []string{"live.a"}}, "permission", "live.a")
	_, err = Core{Subjects: []string{"fine", "live.a"}}.Open(t.Context(), r.env, nil)
	wantSetup(t, err, "permission", "live.a")
	equal(t, "it is the client's error too", errors.Is(err, nats.ErrPermissionViolation), true)
}

func TestRenamedRouteMustSayWhereToStart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", 3)
	check(on("jobs.a").Prepare(t.Context(), r.env))

	r.env.RouteID, r.env.RouteIDs = "renamed", []string{"renamed"}
	r.refused(jobs, "`deliver`", `id = "api"`)
	p := r.open(JetStream{Subjects: jobs.Subjects, Deliver: DeliverNew}, nil)
	r.publish("jobs.a", 1)
	p.expect(4)

	r.env.RouteID, r.env.RouteIDs = "apart", []string{"apart", "renamed"}
	check(on("jobs.b").Prepare(t.Context(), r.env))

	// A route that has run before is not new, although its consumer is missing.
	r.env.RouteID, r.env.RouteIDs = "old", []string{"old"}
	r.refused(jobs, "`deliver`")
	journals := must(journal.Open(t.Context(), store.NewSpace(r.js, "", 1)))
	check(must(journals.Load(t.Context(), "route.old", func(journal.Entry) {})).Append(t.Context(), []journal.Entry{{Key: "k", Value: []byte("v")}}))
	check(jobs.Prepare(t.Context(), r.env))
}

func TestOldMessagesMustBeAskedFor(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stream := r.stream(jetstream.StreamConfig{})
	r.publish("jobs.a", 1)
	stored := must(stream.Info(t.Context())).State.FirstTime
	guard := func(subject string, age time.Duration) error {
		return must(bind(on(subject), r.env)).guardHistory(t.Context(), stream, stored.Add(age))
	}
	wantSetup(t, guard("jobs.>", 61*time.Minute), "`deliver`", "`id`")
	check(guard("jobs.>", 59*time.Minute))
	check(guard("jobs.b", 61*time.Minute))
}

func TestCreatedStreamServesOverlappingRoutes(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	routes := map[string]JetStream{"api": embedded("a.*.x"), "two": embedded("a.b.*"), "three": embedded("c")}
	var workers sync.WaitGroup
	for range 3 {
		for id, source := range routes {
			env := r.env
			env.RouteID = id
			workers.Go(func() { check(source.Prepare(t.Context(), env)) })
		}
	}
	workers.Wait()
	r.publish("a.b.x", 1)
	r.publish("a.b.y", 1)
	r.publish("c", 1)

	space := store.NewSpace(r.js, "", 1)
	// The server counts a new message as pending only a moment after it has stored it.
	const consumers = "[{api SHAPER_INPUT shaper~api [a.*.x] 1} {three SHAPER_INPUT shaper~three [c] 1} {two SHAPER_INPUT shaper~two [a.b.*] 2}]"
	natstest.Until(t, "the consumers to be "+consumers, func() bool { return fmt.Sprint(must(consumer.List(t.Context(), space))) == consumers })
	listed := must(consumer.List(t.Context(), space))
	for id, want := range map[string][]uint64{"api": {1}, "two": {1, 2}} {
		r.env.RouteID = id
		p := r.open(routes[id], nil)
		p.Ack(p.expect(want...))
		p.close()
	}
	stream := must(r.js.Stream(t.Context(), "SHAPER_INPUT"))
	equal(t, "messages kept", stream.CachedInfo().State.Msgs, 1)

	check(consumer.Delete(t.Context(), space, listed[1]))
	equal(t, "c is still taken in", slices.Contains(must(stream.Info(t.Context())).Config.Subjects, "c"), false)
}

func TestChangedSubjects(t *testing.T) {
	t.Parallel()
	t.Run("user's stream", func(t *testing.T) {
		t.Parallel()
		r := newRig(t)
		r.stream(jetstream.StreamConfig{})
		r.publish("jobs.c", 1)
		r.publish("jobs.a", 2)
		p := r.open(on("jobs.a", "jobs.b"), nil)
		p.Ack(p.expect(2, 3)[:1])
		changed := JetStream{Subjects: []string{"jobs.a", "jobs.c"}, Deliver: DeliverNew}
		check(changed.Prepare(t.Context(), r.env))
		equal(t, "subjects after Prepare", fmt.Sprint(r.info(ownConsumer).Config.FilterSubjects), "[jobs.a jobs.b]")
		mark := p.close()
		r.publish("jobs.b", 2)
		r.publish("jobs.c", 1)

		p = r.open(changed, mark)
		p.expect(3, 6)
		equal(t, "lost", p.State().Lost, 2)
		equal(t, "warnings", r.logs.FilterMessageSnippet("no longer has").Len(), 1)
		equal(t, "ack wait", r.info(ownConsumer).Config.AckWait, DefaultAckWait)
	})
	t.Run("created stream", func(t *testing.T) {
		t.Parallel()
		r := newRig(t)
		check(embedded("a", "b").Prepare(t.Context(), r.env))
		r.publish("a", 1)
		p := r.open(embedded("a", "c"), nil)
		r.publish("c", 1)
		p.expect(1, 2)
		if _, err := r.js.Publish(t.Context(), "b", nil); err == nil {
			t.Error("a message that no route reads was accepted")
		}
	})
}
