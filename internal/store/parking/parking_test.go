package parking

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// tagger gives messages a key that starts with its own text.
type tagger string

const bySubject tagger = ""

func (g tagger) Signature() uint64 { return uint64(len(g) + 1) }

func (g tagger) Tag(m *message.Message) stored.Tag {
	return stored.Tag{Sequence: m.Sequence, Published: m.Published.UnixNano(), Size: m.Size(), Key: string(g) + m.Subject}
}

func open(t testing.TB, srv *natstest.Server) *Store {
	_, js := srv.Connect()
	var s *Store
	natstest.Until(t, "the store to open", func() bool {
		s, _ = Open(t.Context(), store.NewSpace(js, "", 0))
		return s != nil
	})
	return s
}

func messages(count, size int) []*message.Message {
	msgs := make([]*message.Message, count)
	for i := range msgs {
		msgs[i] = &message.Message{
			Subject: fmt.Sprint("sms.", i), Sequence: uint64(i + 1), Published: time.Unix(1e9, int64(i)),
			Body: bytes.Repeat([]byte{byte(i)}, size),
		}
	}
	return msgs
}

// wantParked checks that Scan finds exactly the messages whose Ref is not 0, and that Read agrees.
func wantParked(t *testing.T, s *Store, refs []stored.Ref, msgs []*message.Message) {
	t.Helper()
	wantTagged(t, s, bySubject, refs, msgs)
}

func wantTagged(t *testing.T, s *Store, g tagger, refs []stored.Ref, msgs []*message.Message) {
	t.Helper()
	found := map[stored.Ref]stored.Tag{}
	natstest.Must(t, s.Scan(t.Context(), "sms", g, func(rec stored.Record) {
		for index, tag := range rec.All() {
			found[stored.NewRef(rec.Sequence, index)] = *tag
		}
	}))
	read, err := s.Read(t.Context(), "sms", refs)
	natstest.Must(t, err)
	for i, ref := range refs {
		if ref != 0 && (!reflect.DeepEqual(&read[i], msgs[i]) || found[ref] != g.Tag(msgs[i])) {
			t.Fatalf("message %d was read back as %q, and scanned as %+v", i, read[i].Subject, found[ref])
		}
		delete(found, ref)
	}
	if len(found) > 0 {
		t.Fatalf("Scan found %d unknown messages", len(found))
	}
}

func storedRecords(t *testing.T, s *Store) map[string]uint64 {
	census, err := s.stream.Census(t.Context(), ">")
	natstest.Must(t, err)
	return census.Subjects
}

func TestMessagesOfAnySizeComeBackAndLeaveNothing(t *testing.T) {
	t.Parallel()
	for _, maxPayload := range []int{1024, 1 << 20} {
		srv := natstest.Start(t, func(o *server.Options) { o.MaxPayload = int32(maxPayload) })
		s, ctx := open(t, srv), t.Context()
		msgs := slices.Concat(messages(200, 10), messages(2, maxPayload), messages(5, maxPayload/20), messages(1, 0))
		msgs[3].Header, msgs[4].Replay = map[string][]string{"Nats-Rollup": {"all", "\r\n"}}, &message.Replay{}
		refs, err := s.Write(ctx, "sms", bySubject, msgs)
		if natstest.Must(t, err); slices.Contains(refs, 0) || !slices.IsSorted(refs) {
			t.Fatalf("refs: %v", refs)
		}
		slices.Reverse(refs)
		slices.Reverse(msgs)
		next := open(t, srv)
		wantParked(t, next, refs, msgs)

		var records []uint64
		for _, ref := range refs {
			records = append(records, ref.Record())
		}
		natstest.Must(t, next.Delete(ctx, records))
		gone, err := s.Read(ctx, "sms", refs)
		if natstest.Must(t, err); !reflect.DeepEqual(gone, make([]message.Message, len(refs))) || len(storedRecords(t, s)) > 0 {
			t.Fatalf("left over: %v", storedRecords(t, s))
		}
	}
}

func TestReplaysAreCountedAndScannedApart(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, natstest.Start(t)), t.Context()
	_, err := s.Write(ctx, "sms", bySubject, messages(1, 1))
	natstest.Must(t, err)
	_, err = s.WriteReplay(ctx, "sms", messages(stored.PerRecord+1, 1))
	natstest.Must(t, err)
	_, err = s.Write(ctx, "mail", bySubject, messages(1, 1<<20))
	natstest.Must(t, err)
	replays, _ := s.Replays(ctx)
	routes, _ := s.Routes(ctx)
	if !maps.Equal(replays, map[string]uint64{"sms": 2}) || !maps.Equal(routes, map[string]uint64{"sms": 3, "mail": 1}) {
		t.Fatalf("replays %v, routes %v", replays, routes)
	}
	var records []uint64
	var sizes []int
	note := func(record uint64, msgs []message.Message) {
		records, sizes = append(records, record), append(sizes, len(msgs))
	}
	natstest.Must(t, s.ScanReplays(ctx, "sms", 0, note))
	natstest.Must(t, s.ScanReplays(ctx, "sms", records[0], note))
	natstest.Must(t, s.ScanReplays(ctx, "sms", records[1], note))
	if !slices.Equal(sizes, []int{stored.PerRecord, 1, 1}) {
		t.Fatalf("scanned records of %v", sizes)
	}
	if natstest.Must(t, s.Remove(ctx, "mail")); len(storedRecords(t, s)) != 3 {
		t.Fatalf("left: %v", storedRecords(t, s))
	}
}

func TestOnlyOldOrphansAreSwept(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, natstest.Start(t)), t.Context()
	_, err := s.stream.PutParts(ctx, s.partSubject("sms", "orphan"), []byte("x"))
	natstest.Must(t, err)
	wantParked(t, s, nil, nil)
	orphans, err := s.stream.Census(ctx, s.partSubject("sms", "*"))
	if natstest.Must(t, err); len(orphans.Subjects) != 1 {
		t.Fatal("parts were removed while their record could still be on its way")
	}
	orphans.Now = orphans.Now.Add(store.OrphanAge + time.Second)
	if natstest.Must(t, s.stream.Sweep(ctx, orphans)); len(storedRecords(t, s)) > 0 {
		t.Fatal("an old orphan was kept")
	}
}

func TestARecreatedStreamDoesNotReuseRefs(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, natstest.Start(t)), t.Context()
	old, err := s.Write(ctx, "sms", bySubject, messages(1, 1))
	natstest.Must(t, err)
	natstest.Must(t, s.stream.JS.DeleteStream(ctx, "SHAPER_PARKED"))
	time.Sleep(10 * time.Millisecond) // The new stream starts from the time.
	msgs := messages(1, 2)
	refs, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	if natstest.Must(t, s.Delete(ctx, []uint64{old[0].Record()})); refs[0] >= 1<<44 {
		t.Fatalf("%d is too large for the index", refs[0])
	}
	wantParked(t, s, refs, msgs)
}

func TestWritesThroughARestartAreStoredOnce(t *testing.T) {
	t.Parallel()
	srv := natstest.Start(t)
	s, msgs := open(t, srv), messages(20000, 100)
	var refs []stored.Ref
	begun, done := make(chan bool, len(msgs)), make(chan error)
	go func() {
		var errs error
		for batch := range slices.Chunk(msgs, 1000) {
			begun <- true
			written, err := s.Write(t.Context(), "sms", bySubject, batch)
			refs, errs = append(refs, written...), errors.Join(errs, err)
		}
		done <- errs
	}()
	<-begun
	<-begun
	srv.Stop()
	srv.Resume()
	natstest.Must(t, <-done)
	wantParked(t, s, refs, msgs)
}

// A mirror answers direct gets too, and never follows a delete, so it is a replica that lags.
func TestAReplicaThatLagsBringsNothingBack(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, natstest.Start(t)), t.Context()
	msgs := messages(5*stored.PerRecord, 100)
	refs, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	mirror, err := s.stream.JS.CreateStream(ctx, jetstream.StreamConfig{
		Name: "BEHIND", AllowDirect: true, MirrorDirect: true, Mirror: &jetstream.StreamSource{Name: "SHAPER_PARKED"},
	})
	natstest.Must(t, err)
	natstest.Until(t, "the mirror to fill", func() bool {
		info, err := mirror.Info(ctx)
		return err == nil && info.State.Msgs == 10 // an index and a body for each record
	})
	deleted := refs[2*stored.PerRecord].Record()
	natstest.Must(t, s.Delete(ctx, []uint64{deleted}))
	clear(refs[2*stored.PerRecord : 3*stored.PerRecord])
	natstest.Until(t, "the mirror to answer", func() bool {
		read, err := s.Read(ctx, "sms", []stored.Ref{stored.NewRef(deleted, 0)})
		return err == nil && read[0].Subject != ""
	})
	s.stream.Replicas = 3
	for range 20 {
		wantParked(t, s, refs, msgs)
	}
}

func TestARecordWhoseAnswerWasLostIsFound(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, natstest.Start(t)), t.Context()
	subject := s.subject("sms", held)
	drafts, err := s.draftReplays(ctx, "sms", subject, messages(stored.PerRecord+1, 1))
	natstest.Must(t, err)
	ack, err := s.stream.JS.PublishMsg(ctx, drafts[1].msg)
	natstest.Must(t, err)
	if natstest.Must(t, s.find(ctx, subject, s.newest, drafts)); drafts[0].Sequence != 0 || drafts[1].Sequence != ack.Sequence {
		t.Fatalf("found %d and %d, with only %d stored", drafts[0].Sequence, drafts[1].Sequence, ack.Sequence)
	}
}

func TestParkingLeavesRoom(t *testing.T) {
	t.Parallel()
	const limit = 4 << 20
	small := func(o *server.Options) { o.JetStreamMaxStore, o.JetStreamMaxMemory = limit, limit }
	withAccountLimit := func(t *testing.T, srv *natstest.Server, size int64) *natstest.Server {
		natstest.Must(t, srv.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{
			"": {MaxMemory: -1, MaxStore: size, MaxStreams: -1, MaxConsumers: -1},
		}))
		return srv
	}
	for name, start := range map[string]func(t *testing.T) *natstest.Server{
		"account": func(t *testing.T) *natstest.Server { return withAccountLimit(t, natstest.Start(t), limit) },
		"server":  func(t *testing.T) *natstest.Server { return natstest.Start(t, small) },
		"leaf": func(t *testing.T) *natstest.Server {
			_, leaf := natstest.StartHubAndLeaf(t, small)
			return leaf
		},
		"cluster": func(t *testing.T) *natstest.Server { return natstest.StartClusterOf(t, 3, small)[0] },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, ctx := open(t, start(t)), t.Context()
			dead := s.stream.Stream("dead", "", 1)
			dead.Config.MaxBytes = limit / 2
			_, err := dead.Ensure(ctx)
			natstest.Must(t, err)
			msgs := messages(5000, 1000)
			refs := make([]stored.Ref, len(msgs))
			for i := 0; i < len(msgs) && err == nil; i += 50 {
				var written []stored.Ref
				written, err = s.Write(ctx, "sms", bySubject, msgs[i:i+50])
				copy(refs[i:], written)
			}
			parked, parkedErr := s.stream.JS.Stream(ctx, "SHAPER_PARKED")
			letters, lettersErr := s.stream.JS.Stream(ctx, "SHAPER_DEAD")
			natstest.Must(t, parkedErr, lettersErr)
			if used := parked.CachedInfo().State.Bytes; !store.IsFull(err) || used < limit*80/100 || used > limit*92/100 {
				t.Fatalf("stopped at %d of %d bytes: %v", used, limit, err)
			}
			if cfg := letters.CachedInfo().Config; cfg.MaxBytes != limit/2 || cfg.Placement != nil {
				t.Fatalf("measuring changed a stream: %+v", cfg)
			}
			wantParked(t, s, refs, msgs)
		})
	}
}

func TestARecordThatLandsAfterATakeoverIsDiscarded(t *testing.T) {
	t.Parallel()
	srv, ctx := natstest.Start(t), t.Context()
	former, successor, msgs := open(t, srv), open(t, srv), messages(3, 1)
	write := func(s *Store, i int) stored.Ref {
		refs, err := s.Write(ctx, "sms", bySubject, msgs[i:i+1])
		natstest.Must(t, err)
		return refs[0]
	}
	wantParked(t, former, nil, nil)
	inTime := write(former, 0)
	wantParked(t, successor, []stored.Ref{inTime}, msgs)
	_, _ = former.Write(ctx, "sms", bySubject, msgs[1:2]) // It says that it is fenced only if it was slow.
	if !former.fences.isSuperseded(ctx, "sms", former.fences.term("sms")) || successor.fences.isSuperseded(ctx, "sms", successor.fences.term("sms")) {
		t.Fatal("the wrong holder is superseded")
	}
	refs := []stored.Ref{inTime, 0, write(successor, 2)}
	for range 2 {
		wantParked(t, open(t, srv), refs, msgs)
	}
	if left := storedRecords(t, former); left["shaper.parked.sms.held"] != 2 {
		t.Fatalf("left: %v", left)
	}
}

func TestNoSequenceIsReusedAfterNATSGoesBack(t *testing.T) {
	t.Parallel()
	srv, ctx := natstest.Start(t), t.Context()
	s, msgs := open(t, srv), messages(1, 1)
	finished, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	goBack := srv.Copy()
	lost, err := s.Write(ctx, "mail", bySubject, messages(3*stored.PerRecord, 1))
	natstest.Must(t, err, s.Delete(ctx, []uint64{finished[0].Record()}))
	goBack()
	refs, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	if refs[0] < slices.Max(lost) {
		t.Fatalf("%d was used before", refs[0].Record())
	}
	_, err = s.Replays(ctx)
	natstest.Must(t, err, s.Delete(ctx, []uint64{lost[0].Record()}))
	wantParked(t, s, refs, msgs)
}

func TestADeletedRecordStaysDeletedAfterNATSGoesBack(t *testing.T) {
	t.Parallel()
	srv, ctx := natstest.Start(t), t.Context()
	s, msgs := open(t, srv), messages(1, 1)
	finished, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	waiting, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	goBack := srv.Copy()
	natstest.Must(t, s.Delete(ctx, []uint64{finished[0].Record()}))
	goBack()
	natstest.Until(t, "the reconnection", s.stream.Conn().IsConnected)
	wantParked(t, s, waiting, msgs)
}

func TestAWriteEndsWithItsContext(t *testing.T) {
	t.Parallel()
	srv := natstest.Start(t)
	s := open(t, srv)
	srv.Stop()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if refs, err := s.Write(ctx, "sms", bySubject, messages(1, 1)); err == nil || refs[0] != 0 {
		t.Fatalf("got %v, %v", refs, err)
	}
}

func TestStoredFormat(t *testing.T) {
	t.Parallel()
	data, err := os.ReadFile("testdata/record.v1")
	natstest.Must(t, err)
	got, _, err := unpack(data, nil)
	want := []message.Message{
		{Subject: "sms.a", Sequence: 7, Published: time.Unix(1, 0), Header: map[string][]string{"Tenant": {"acme"}}, Body: []byte("hi")},
		{Subject: "sms.b", Sequence: 8, Published: time.Unix(0, 1), Replay: &message.Replay{ID: "id"}, Body: []byte{}},
	}
	if natstest.Must(t, err); !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v", got)
	}
	data[0]++
	if _, _, err := unpack(data, nil); !errors.Is(err, store.ErrNewerFormat) {
		t.Fatalf("a later version gave %v", err)
	}
}

func FuzzRecord(f *testing.F) {
	data, err := os.ReadFile("testdata/record.v1")
	natstest.Must(f, err)
	f.Add(data)
	f.Add(fixtureIndex.encode([]uint64{5}, math.MaxInt))
	f.Add(listParts(packVersion, []uint64{1, 2}))
	f.Fuzz(func(t *testing.T, data []byte) {
		if x, parts, err := decodeIndex(data, nil); err == nil {
			if again, _, err := decodeIndex(x.encode(parts, math.MaxInt), nil); err != nil || again.Stored != x.Stored || len(again.Tags) != len(x.Tags) {
				t.Fatalf("%+v came back as %+v: %v", x, again, err)
			}
		}
		msgs, _, err := unpack(data, nil)
		if err != nil {
			return
		}
		for _, m := range msgs {
			packed, _ := pack([]*message.Message{&m}, recordBytes)
			if again, _, err := unpack(packed, nil); err != nil || !reflect.DeepEqual(again[0], m) {
				t.Fatalf("%+v came back as %+v: %v", m, again, err)
			}
		}
	})
}
