package store_test

import (
	"errors"
	"slices"
	"strconv"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
)

// fill publishes numbers, the even ones on one subject and the odd ones on another.
func fill(t *testing.T, stream store.Stream, count int) (even []uint64) {
	t.Helper()
	msgs := make([]*nats.Msg, count)
	for i := range msgs {
		msgs[i] = store.NewMsg(stream.Subject("test", strconv.Itoa(i%2)), []byte(strconv.Itoa(i)))
	}
	for i, ack := range stream.Publish(t.Context(), msgs) {
		if ack.Err != nil {
			t.Fatal(ack.Err)
		}
		if i%2 == 0 {
			even = append(even, ack.Sequence)
		}
	}
	slices.Sort(even)
	return even
}

func wantEven(t *testing.T, stream store.Stream, want []uint64) {
	t.Helper()
	var got []uint64
	err := stream.Scan(t.Context(), stream.Subject("test", "0"), 0, 0, func(batch []*store.Stored) error {
		for _, m := range batch {
			got = append(got, m.Sequence)
		}
		return nil
	})
	if err != nil || !slices.Equal(got, want) {
		t.Fatalf("scanned %d messages, want %d: %v", len(got), len(want), err)
	}
	got = make([]uint64, len(want))
	err = stream.Get(t.Context(), want, func(i int, m *store.Stored) error {
		got[i] = m.Sequence
		return nil
	})
	if err != nil || !slices.Equal(got, want) {
		t.Fatalf("got other messages than were asked for: %v", err)
	}
}

func TestAStreamInADomainWithAnInboxPrefix(t *testing.T) {
	t.Parallel()
	nc, _ := natstest.Start(t, func(o *server.Options) { o.JetStreamDomain = "hub" }).Connect(nats.CustomInboxPrefix("mine"))
	js, err := jetstream.NewWithDomain(nc, "hub")
	if err != nil {
		t.Fatal(err)
	}
	stream := store.NewSpace(js, "", 0).Stream("test", "", 1)
	wantEven(t, stream, nil)
	if _, err := js.Stream(t.Context(), stream.Config.Name); !errors.Is(err, jetstream.ErrStreamNotFound) {
		t.Fatalf("reading made the stream: %v", err)
	}
	even := fill(t, stream, 9000)
	wantEven(t, stream, even)

	for range 2 {
		if err := stream.Delete(t.Context(), append([]uint64{1 << 40}, even[10:20]...)); err != nil {
			t.Fatal(err)
		}
	}
	if purged, err := stream.Purge(t.Context(), stream.Subject("test", "0"), even[4]); purged != 5 || err != nil {
		t.Fatalf("purged %d: %v", purged, err)
	}
	wantEven(t, stream, slices.Concat(even[5:10], even[20:]))

	stream.Format = 0
	if _, err := stream.Census(t.Context(), ""); !errors.Is(err, store.ErrNewerFormat) {
		t.Fatalf("a later format gave %v", err)
	}
}

// A mirror answers direct gets too, so one that copies only the odd messages is a replica that is
// always behind on the even ones.
func TestReadsDoNotBelieveAReplicaThatLacksMessages(t *testing.T) {
	t.Parallel()
	_, js := natstest.Start(t).Connect()
	stream := store.NewSpace(js, "", 0).Stream("test", "", 1)
	even := fill(t, stream, 200)
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{
		Name: "BEHIND", AllowDirect: true, MirrorDirect: true,
		Mirror: &jetstream.StreamSource{Name: stream.Config.Name, FilterSubject: stream.Subject("test", "1")},
	})
	if err != nil {
		t.Fatal(err)
	}
	natstest.Until(t, "the mirror to answer", func() bool {
		answer, err := js.Conn().Request(stream.API("DIRECT.GET."+stream.Config.Name), []byte(`{"seq":1}`), natstest.Timeout)
		return err == nil && answer.Header.Get("Status") == "404"
	})
	for range 20 {
		wantEven(t, stream, even)
	}
}

func TestAStreamOutlastsItsLeader(t *testing.T) {
	t.Parallel()
	servers := natstest.StartCluster(t)
	_, js := servers[0].Connect()
	stream := store.NewSpace(js, "", 0).Stream("test", "", 1)
	stream.Unique = true
	natstest.Until(t, "the stream", func() bool {
		_, err := stream.Ensure(t.Context())
		return err == nil
	})
	even := fill(t, stream, 500)
	if _, err := js.Conn().Request(stream.API("STREAM.LEADER.STEPDOWN."+stream.Config.Name), nil, natstest.Timeout); err != nil {
		t.Fatal(err)
	}
	even = append(even, fill(t, stream, 500)...)
	wantEven(t, stream, even)
	for range 2 {
		if err := stream.Delete(t.Context(), append([]uint64{1}, even[:10]...)); err != nil {
			t.Fatal(err)
		}
	}
	wantEven(t, stream, even[10:])
}
