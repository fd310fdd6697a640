package parking

import (
	"errors"
	"math"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
)

func storedBytes(t *testing.T, s *Store) uint64 {
	stream, err := s.stream.JS.Stream(t.Context(), "SHAPER_PARKED")
	natstest.Must(t, err)
	return stream.CachedInfo().State.Bytes
}

func TestATakeoverReadsBodiesOnlyIfTheTagsHaveChanged(t *testing.T) {
	t.Parallel()
	srv, msgs := natstest.Start(t), messages(500, 10_000)
	refs, err := open(t, srv).Write(t.Context(), "sms", bySubject, msgs)
	natstest.Must(t, err)
	next := open(t, srv)
	natstest.Must(t, next.Scan(t.Context(), "sms", bySubject, func(stored.Record) {}))
	if read := next.stream.Conn().Stats().InBytes; read > 100_000 {
		t.Errorf("the scan read %d bytes, of 5 MB parked", read)
	}
	wantTagged(t, next, "another key", refs, msgs)
}

func TestKeysThatDoNotFitInTheIndexAreReadFromTheMessages(t *testing.T) {
	t.Parallel()
	srv := natstest.Start(t, func(o *server.Options) { o.MaxPayload = 1024 })
	g, msgs := tagger(strings.Repeat("k", 2000)), messages(100, 1)
	refs, err := open(t, srv).Write(t.Context(), "sms", g, msgs)
	natstest.Must(t, err)
	wantTagged(t, open(t, srv), g, refs, msgs)
}

// keep returns the record of refs with only some of its messages, and zeroes the Refs of the others.
func keep(refs []stored.Ref, bits uint64) []stored.Record {
	rec := stored.Record{Sequence: refs[63].Record(), Stored: bits}
	for i := range refs {
		if bits&(1<<i) == 0 {
			refs[i] = 0
		}
	}
	return []stored.Record{rec}
}

func TestAShrunkRecordKeepsItsRefsAndFreesTheRest(t *testing.T) {
	t.Parallel()
	for name, format1 := range map[string]bool{"format 2": false, "format 1": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			srv, ctx, msgs := natstest.Start(t), t.Context(), messages(stored.PerRecord, 1000)
			s := open(t, srv)
			refs := make([]stored.Ref, len(msgs))
			if format1 {
				data, _ := pack(msgs, recordBytes)
				ack := s.stream.Publish(ctx, []*nats.Msg{store.NewMsg(s.subject("sms", held), data)})[0]
				natstest.Must(t, s.fillRefs(ctx, refs, []*draft{{Ack: ack, count: len(msgs)}}))
			} else {
				written, err := s.Write(ctx, "sms", bySubject, msgs)
				natstest.Must(t, err)
				refs = written
			}
			wantParked(t, s, refs, msgs)
			for _, bits := range []uint64{1<<63 | 0b10110, 1<<63 | 0b100} {
				natstest.Must(t, s.Shrink(ctx, "sms", bySubject, keep(refs, bits)))
				if read, err := s.Read(ctx, "sms", refs); err != nil || !reflect.DeepEqual(&read[63], msgs[63]) {
					t.Fatalf("the last message was read back as %q: %v", read[63].Subject, err)
				}
				s = open(t, srv)
				wantParked(t, s, refs, msgs)
			}
			if size := storedBytes(t, s); size > 3000 {
				t.Errorf("two messages of 1,000 bytes take %d", size)
			}
			natstest.Must(t, s.Delete(ctx, []uint64{refs[63].Record()}))
			if left := storedRecords(t, s); len(left) > 0 {
				t.Errorf("left over: %v", left)
			}
		})
	}
}

func TestACrashWhileShrinkingLeavesEachMessageOnce(t *testing.T) {
	t.Parallel()
	srv, ctx, msgs := natstest.Start(t), t.Context(), messages(stored.PerRecord, 100)
	s := open(t, srv)
	refs, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	// The new record is stored, and the old one is not deleted.
	data, _ := pack(msgs[63:], recordBytes)
	x := index{keep(refs, 1<<63)[0], bySubject.Signature()}
	x.Tags = []stored.Tag{bySubject.Tag(msgs[63])}
	_, err = s.writeIndexed(ctx, "sms", shrunk, [][]byte{data}, []index{x})
	natstest.Must(t, err)
	wantParked(t, open(t, srv), refs, msgs)
	if left := storedRecords(t, s); left[s.subject("sms", held)] != 0 || left[s.bodySubject("sms")] != 1 {
		t.Errorf("left: %v", left)
	}
}

func TestBodiesWithNoIndexAreRemoved(t *testing.T) {
	t.Parallel()
	s, ctx, msgs := open(t, natstest.Start(t)), t.Context(), messages(1, 1)
	orphan := func() {
		natstest.Must(t, s.stream.Publish(ctx, []*nats.Msg{store.NewMsg(s.bodySubject("sms"), []byte{packVersion, 0})})[0].Err)
	}
	bodies := func() uint64 { return storedRecords(t, s)[s.bodySubject("sms")] }
	orphan()
	refs, err := s.Write(ctx, "sms", bySubject, msgs)
	natstest.Must(t, err)
	orphan()
	wantParked(t, s, refs, msgs)
	if bodies() != 2 {
		t.Fatalf("%d bodies are left, and only the one before the record should have gone", bodies())
	}
	c, err := s.scan(ctx, "sms", bySubject, func(stored.Record) error { return nil })
	natstest.Must(t, err, c.removeOrphanBodies(ctx, time.Now().Add(time.Hour)))
	wantParked(t, s, refs, msgs)
	if bodies() != 1 {
		t.Fatalf("%d bodies are left an hour later", bodies())
	}
}

var fixtureIndex = index{stored.Record{Sequence: 9, Stamp: 1e9, Stored: 0b101, Tags: []stored.Tag{
	{Sequence: 7, Published: 1e9, Size: 30, Key: "acme", CollapseKey: "acme/doc", Priority: -2, Due: 5e9},
	{Sequence: 3, Published: 2e9, Replay: true, Size: 5, Key: "acorn"},
}}, 77}

func TestAnIndexOfFormat2Opens(t *testing.T) {
	t.Parallel()
	data, err := os.ReadFile("testdata/record.v2")
	natstest.Must(t, err)
	got, parts, err := decodeIndex(data, nil)
	if err != nil || !reflect.DeepEqual(got, fixtureIndex) || !reflect.DeepEqual(parts, []uint64{5}) {
		t.Fatalf("got %+v in %v: %v", got, parts, err)
	}
	if written := fixtureIndex.encode(parts, math.MaxInt); string(written) != string(data) {
		t.Errorf("it is now written as %q", written)
	}
	data[0]++
	if _, _, err := decodeIndex(data, nil); !errors.Is(err, store.ErrNewerFormat) {
		t.Fatalf("a later version gave %v", err)
	}
}
