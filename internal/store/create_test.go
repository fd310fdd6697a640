package store_test

import (
	"errors"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/store/parking"
)

// createAll creates what a worker does, in its order, and returns the streams.
func createAll(t *testing.T, space store.Space) (streams []jetstream.StreamConfig) {
	t.Helper()
	ctx := t.Context()
	must := func(_ any, err error) {
		t.Helper()
		natstest.Must(t, err)
	}
	must(journal.Open(ctx, space))
	must(parking.Open(ctx, space))
	must(deadletter.Open(ctx, space, deadletter.Limits{}))
	must(control.Open(ctx, space))
	must(consumer.CreateStream(ctx, space, "INPUT"))
	var member *lease.Member
	var err error
	// On a busy cluster a new bucket may not answer at first, and a worker then tries again.
	natstest.Until(t, "the new bucket to answer", func() bool {
		member, err = lease.Join(ctx, space, "w", zap.NewNop())
		return !errors.Is(err, jetstream.ErrNoStreamResponse)
	})
	natstest.Must(t, err)
	_ = member.Close(ctx) // It only has to stop.
	for info := range space.JS.ListStreams(ctx).Info() {
		streams = append(streams, info.Config)
	}
	if len(streams) != 6 {
		t.Fatalf("there are %d streams", len(streams))
	}
	return streams
}

func TestAnAccountThatDemandsBoundsGetsThem(t *testing.T) {
	t.Parallel()
	for _, limits := range []string{"max_file: 64MB", "max_file: 1GB, disk_max_stream_bytes: 10MB", "max_file: -1"} {
		t.Run(limits, func(t *testing.T) {
			t.Parallel()
			s := natstest.StartWithFile(t, "no_auth_user: a\naccounts { A { users: [{user: a, password: a}], jetstream { max_bytes_required: true, "+limits+" } } }")
			_, js := s.Connect()
			for _, stream := range createAll(t, store.NewSpace(js, "", 0)) {
				if stream.MaxBytes < 256<<10 || stream.Discard != jetstream.DiscardNew {
					t.Errorf("%s holds %d bytes, and discards %v", stream.Name, stream.MaxBytes, stream.Discard)
				}
			}
		})
	}
}

func TestOnlyTheDefaultReplicasGiveWay(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		start func(*testing.T) *natstest.Server
		want  int
	}{
		"one server with a cluster name": {func(t *testing.T) *natstest.Server {
			return natstest.Start(t, func(o *server.Options) { o.Cluster.Name = "edge" })
		}, 1},
		"two servers": {func(t *testing.T) *natstest.Server { return natstest.StartClusterOf(t, 2)[0] }, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, js := c.start(t).Connect()
			if _, err := journal.Open(t.Context(), store.NewSpace(js, "", 3)); err == nil {
				t.Fatal("three replicas were asked for, and fewer were taken")
			}
			space := store.NewSpace(js, "", 0)
			if space.Replicas != 3 {
				t.Fatal("the server does not look like a cluster's")
			}
			for _, stream := range createAll(t, space) {
				if stream.Replicas != c.want {
					t.Errorf("%s has %d replicas", stream.Name, stream.Replicas)
				}
			}
		})
	}
}
