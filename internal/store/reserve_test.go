package store

import (
	"errors"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

func ensure(t *testing.T, streams ...Stream) {
	t.Helper()
	for _, stream := range streams {
		natstest.Until(t, stream.Config.Name, func() bool {
			_, err := stream.Ensure(t.Context())
			return err == nil
		})
	}
}

func TestTheReserveMakesRoomAndOutlastsPublishers(t *testing.T) {
	t.Parallel()
	_, js := natstest.Start(t, func(o *server.Options) { o.JetStreamMaxStore, o.JetStreamMaxMemory = 16<<20, 1<<20 }).Connect()
	worker, ctx := NewSpace(js, "", 0), t.Context()
	ensure(t, worker.ParkedStream(), worker.Stream("jobs", "", 1))
	worker.fillReserve(ctx)
	write := func(size int) error {
		_, err := js.Publish(ctx, "shaper.jobs.a", make([]byte, size), jetstream.WithRetryAttempts(0))
		return err
	}
	fill := func() (err error) {
		for err == nil {
			err = write(8 << 10)
		}
		return err
	}
	full := fill()
	if !IsFull(full) || worker.MakeRoom(ctx, errors.New("another fault")) {
		t.Fatalf("got %v", full)
	}
	releases := 0
	for ; worker.MakeRoom(ctx, full); releases++ {
		natstest.Must(t, write(1))
		_ = fill()
		worker.releases.next = time.Time{}
	}
	if releases < 8 || worker.releases.wait < 30*time.Second {
		t.Fatalf("the reserve lasted for %d releases, the last after %v", releases, worker.releases.wait)
	}
	if command := NewSpace(js, "", 0); !command.MakeRoom(ctx, full) {
		t.Fatal("the worker left nothing for a command")
	}
	natstest.Must(t, write(1), js.DeleteStream(ctx, "SHAPER_JOBS"))
	worker.fillReserve(ctx)
	if census, err := worker.ParkedStream().Census(ctx, ">"); err != nil || census.Subjects[worker.reserveSubject()] < 16 || worker.releases.wait != 0 {
		t.Fatalf("the reserve was not refilled: %v, %v", census.Subjects, err)
	}
}

func TestTwoDomainsCannotShareANamespace(t *testing.T) {
	t.Parallel()
	hubServer, leafServer := natstest.StartHubAndLeaf(t)
	_, hubJS := hubServer.Connect()
	_, leafJS := leafServer.Connect()
	hub, leaf, other := NewSpace(hubJS, "", 0), NewSpace(leafJS, "", 0), NewSpace(leafJS, "edge", 0)
	check := func(s Space) error { return s.CheckSubjects(t.Context(), 200*time.Millisecond) }
	natstest.Must(t, check(hub), check(leaf))
	ensure(t, hub.StateStream(), other.StateStream())
	natstest.Must(t, check(hub), check(other))
	natstest.Until(t, "a leaf with no stream to be refused", func() bool { return errors.Is(check(leaf), ErrSharedSubjects) })
	ensure(t, leaf.StateStream())
	natstest.Until(t, "a hub with a stream to be refused", func() bool { return errors.Is(check(hub), ErrSharedSubjects) })
	if census, err := hub.StateStream().Census(t.Context(), ""); err != nil || census.Last != 0 {
		t.Fatalf("a check stored something: %v", err)
	}
}
