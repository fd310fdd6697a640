package journal

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/proptest"
	"github.com/shaper/shaper/internal/store"
)

const owner = "route.sms"

type state = map[string]string

type failer interface {
	Helper()
	Fatalf(format string, args ...any)
	Context() context.Context
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func open(t *testing.T) *Store {
	_, js := natstest.Start(t, func(o *server.Options) { o.MaxPayload = 2048 }).Connect()
	s, err := Open(t.Context(), store.NewSpace(js, "", 0))
	must(t, err)
	return s
}

func apply(e Entry, to state) {
	if to[e.Key] = string(e.Value); len(e.Value) == 0 {
		delete(to, e.Key)
	}
}

func load(t failer, s *Store, want state) *Journal {
	t.Helper()
	got := state{}
	j, err := s.Load(t.Context(), owner, func(e Entry) { apply(e, got) })
	if must(t, err); !maps.Equal(got, want) {
		t.Fatalf("loaded %q, want %q", got, want)
	}
	return j
}

func set(key, value string) []Entry { return []Entry{{Key: key, Value: []byte(value)}} }

func TestAJournalAgreesWithAMap(t *testing.T) {
	t.Parallel()
	s := open(t)
	entry := rapid.Custom(func(t *rapid.T) Entry {
		return Entry{
			Key:   rapid.SampledFrom([]string{"", "a", "b", "\x00\xff", strings.Repeat("k", 3000)}).Draw(t, "key"),
			Value: bytes.Repeat([]byte{rapid.Byte().Draw(t, "byte")}, rapid.SampledFrom([]int{0, 1, 700, 1595, 5000}).Draw(t, "size")),
		}
	})
	proptest.Check(t, func(t *rapid.T) {
		must(t, s.Remove(t.Context(), owner))
		want := state{}
		j := load(t, s, want)
		for _, entries := range rapid.SliceOfN(rapid.SliceOfN(entry, 0, 4), 0, 4).Draw(t, "appends") {
			must(t, j.Append(t.Context(), entries))
			for _, e := range entries {
				apply(e, want)
			}
			if rapid.Bool().Draw(t, "compact") {
				j.Cut()
				for key, value := range want {
					must(t, j.Append(t.Context(), set(key, value)))
				}
				must(t, j.Trim(t.Context()))
			}
		}
		if stored := load(t, s, want).Size(); stored != j.Size() {
			t.Fatalf("Size is %d with %d stored", j.Size(), stored)
		}
	})
}

func TestTrimRemovesOnlyWhatCameBeforeTheCut(t *testing.T) {
	t.Parallel()
	s, ctx := open(t), t.Context()
	j := load(t, s, state{})
	must(t, j.Append(ctx, set("old", "1")))
	j.Cut()
	must(t, j.Append(ctx, set("new", "2")))
	must(t, j.Trim(ctx))
	load(t, s, state{"new": "2"})
	if owners, err := s.Owners(ctx); err != nil || !maps.Equal(owners, map[string]int64{owner: 1}) {
		t.Fatalf("owners: %v, %v", owners, err)
	}
	j.Cut()
	must(t, j.Trim(ctx))
	if owners, err := s.Owners(ctx); err != nil || len(owners) > 0 || j.Size() != 0 {
		t.Fatalf("owners: %v, %v; size %d", owners, err, j.Size())
	}
	must(t, j.Append(ctx, set("after", "3")))
	load(t, s, state{"after": "3"})
}

func TestAFormerHolderIsFenced(t *testing.T) {
	t.Parallel()
	s, ctx := open(t), t.Context()
	former := load(t, s, state{})
	must(t, former.Append(ctx, set("a", "1")))
	must(t, load(t, s, state{"a": "1"}).Append(ctx, set("a", "2")))
	former.Cut()
	for range 2 {
		if err := former.Append(ctx, set("a", "3")); !errors.Is(err, ErrFenced) {
			t.Fatalf("got %v", err)
		}
	}
	if err := former.Trim(ctx); !errors.Is(err, ErrFenced) {
		t.Fatalf("Trim gave %v", err)
	}
	load(t, s, state{"a": "2"})
}

func TestAWriteThatLandedUnseenIsSortedOut(t *testing.T) {
	t.Parallel()
	s, ctx := open(t), t.Context()
	j := load(t, s, state{})
	unseen := func(key string) {
		last, confirmed := j.last, j.confirmed
		must(t, j.Append(ctx, set(key, "1")))
		j.last, j.confirmed, j.failed = last, confirmed, true
	}
	unseen("a")
	must(t, j.Append(ctx, set("b", "2")))
	load(t, s, state{"a": "1", "b": "2"})

	unseen("c")
	j.Cut()
	must(t, j.Append(ctx, set("b", "2")))
	must(t, j.Trim(ctx))
	load(t, s, state{"b": "2"})

	unseen("d")
	j.Cut()
	must(t, j.Trim(ctx))
	load(t, s, state{})
}

func TestADeletedJournalIsReportedOnce(t *testing.T) {
	t.Parallel()
	s, ctx := open(t), t.Context()
	j := load(t, s, state{})
	must(t, j.Append(ctx, set("a", "1")))
	for _, destroy := range []func() error{
		func() error { return s.Remove(ctx, owner) },
		func() error { return s.stream.JS.DeleteStream(ctx, "SHAPER_STATE") },
	} {
		must(t, destroy())
		if err := j.Append(ctx, set("b", "2")); !errors.Is(err, ErrReset) || j.Size() != 0 {
			t.Fatalf("got %v, size %d", err, j.Size())
		}
		must(t, j.Append(ctx, set("c", "3")))
		load(t, s, state{"c": "3"})
	}
}

func TestACompactionThatFailedIsNotTrimmed(t *testing.T) {
	t.Parallel()
	s := open(t)
	j := load(t, s, state{})
	must(t, j.Append(t.Context(), set("a", "1")))
	j.Cut()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if j.Append(ended, set("a", "1")) == nil || j.Trim(t.Context()) == nil {
		t.Fatal("a failure was not reported")
	}
	load(t, s, state{"a": "1"})
}

func TestHalfOfALargeEntryIsIgnored(t *testing.T) {
	t.Parallel()
	s, ctx := open(t), t.Context()
	must(t, load(t, s, state{}).write(ctx, record{pieces: 2, data: []byte{version, 9}}))
	must(t, load(t, s, state{}).Append(ctx, set("a", "1")))
	load(t, s, state{"a": "1"})
}

func TestStoredFormat(t *testing.T) {
	t.Parallel()
	data, err := os.ReadFile("testdata/record.v1")
	must(t, err)
	var got []string
	must(t, new(assembler).add(data, func(e Entry) { got = append(got, e.Key, string(e.Value)) }))
	if fmt.Sprintf("%q", got) != `["acme" "42" "gone" ""]` {
		t.Fatalf("got %q", got)
	}
	data[0]++
	if _, err := decodeRecord(data); !errors.Is(err, store.ErrNewerFormat) {
		t.Fatalf("a later version gave %v", err)
	}
}

func FuzzRecord(f *testing.F) {
	group, _ := encodeGroup(set("a", "1"), 100)
	f.Add(record{pieces: 1, data: group}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		size := 0
		_ = new(assembler).add(data, func(e Entry) { size += len(e.Key) + len(e.Value) + 2 })
		if size > len(data) {
			t.Fatalf("%d bytes came out of %d", size, len(data))
		}
	})
}

func TestAJournalThatWentBackIsReportedAndGoesOn(t *testing.T) {
	t.Parallel()
	for _, lastWriter := range []string{"this", "earlier"} {
		srv, ctx := natstest.Start(t), t.Context()
		_, js := srv.Connect()
		s, err := Open(ctx, store.NewSpace(js, "", 0))
		must(t, err)
		j := load(t, s, state{})
		must(t, j.Append(ctx, set("a", "1")))
		if lastWriter == "earlier" {
			j = load(t, s, state{"a": "1"})
		}
		goBack := srv.Copy()
		must(t, j.Append(ctx, set("b", "2")))
		must(t, j.Append(ctx, nil))
		goBack()
		if err := j.Append(ctx, nil); !errors.Is(err, ErrReset) {
			t.Fatalf("after a record of the %s writer: got %v", lastWriter, err)
		}
		must(t, j.Append(ctx, set("c", "3")))
		load(t, s, state{"a": "1", "c": "3"})
	}
}
