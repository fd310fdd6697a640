package deadletter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

func open(t testing.TB, limits Limits, changes ...func(*server.Options)) *Store {
	_, js := natstest.Start(t, changes...).Connect()
	s, err := Open(t.Context(), store.NewSpace(js, "", 0), limits)
	natstest.Must(t, err)
	return s
}

// letters alternate between two routes, and go round three reasons and five keys.
func letters(count, size int) []Letter {
	list := make([]Letter, count)
	for i := range list {
		route := []string{"sms", "mail"}[i%2]
		list[i] = Letter{Route: route, RouteID: route + "-id", Reason: message.Reasons[i%3], Detail: []string{"why", "100% Bad Number"}[i/45%2], Message: &message.Message{
			Subject: fmt.Sprint("jobs.", i), Key: fmt.Sprint("k", i%5), Body: bytes.Repeat([]byte{byte(i)}, size),
			Sequence: uint64(i), Published: time.Now().UTC().Round(0), Attempts: 2,
		}}
	}
	return list
}

func choose(t testing.TB, s *Store, filter Filter) *Selection {
	t.Helper()
	sel, err := s.Select(t.Context(), filter)
	natstest.Must(t, err)
	return sel
}

func sequences(t *testing.T, sel *Selection) (found []uint64) {
	t.Helper()
	natstest.Must(t, sel.Each(t.Context(), func(k *Kept) error {
		found = append(found, k.Sequence)
		return nil
	}))
	return found
}

func config(t *testing.T, s *Store) jetstream.StreamConfig {
	t.Helper()
	stream, err := s.letters.JS.Stream(t.Context(), "SHAPER_DEAD")
	natstest.Must(t, err)
	return stream.CachedInfo().Config
}

func TestALetterHasItsHeadersAndIsStoredOnce(t *testing.T) {
	t.Parallel()
	s, list := open(t, Limits{}), letters(1, 3)
	m := list[0].Message
	m.Header = map[string][]string{"Trace": {"kept"}, "Nats-Expected-Stream": {"JOBS"}}
	natstest.Must(t, s.Put(t.Context(), list)...)
	natstest.Must(t, s.Put(t.Context(), list)...)
	got, err := s.letters.Last(t.Context(), "shaper.dead.sms")
	want := nats.Header{
		"Trace": {"kept"}, "Nats-Msg-Id": {m.Instance()},
		"Shaper-Reason": {"overflow"}, "Shaper-Detail": {"why"}, "Shaper-Route": {"sms"}, "Shaper-Route-Id": {"sms-id"},
		"Shaper-Subject": {"jobs.0"}, "Shaper-Key": {"k0"}, "Shaper-Attempts": {"2"}, "Shaper-Id": {m.ID()},
		"Shaper-Published": {m.Published.Format(time.RFC3339Nano)}, "Shaper-Keep-Id": {"false"},
	}
	maps.Copy(want, natsmsg.Header(m))
	if natstest.Must(t, err); got.Sequence != 1 || !bytes.Equal(got.Data, m.Body) || !reflect.DeepEqual(got.Header, want) {
		t.Fatalf("got %+v", got)
	}
	if _, err := s.letters.JS.Stream(t.Context(), "SHAPER_DEAD_REST"); !errors.Is(err, jetstream.ErrStreamNotFound) {
		t.Fatalf("the second stream was made with no need: %v", err)
	}
}

func TestAnyKeyIsBoundedAndMatchedExactly(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("é", 100000)
	keys := []string{"", " ", "a", "A", " a", "a\r\nNats-Rollup: all", "%61", "\xff", long, long + "x", long[:1024] + "…", strings.Repeat("\x00", 900)}
	s, list := open(t, Limits{}), letters(len(keys), 1)
	for i, key := range keys {
		list[i].Message.Key, list[i].Detail = key, key
	}
	natstest.Must(t, s.Put(t.Context(), list)...)
	for i, key := range keys {
		if got := sequences(t, choose(t, s, Filter{Key: &key})); !slices.Equal(got, []uint64{uint64(i + 1)}) {
			t.Errorf("key %d matched %v", i, got)
		}
	}
	if rests := choose(t, s, Filter{}).rests.Subjects; len(rests) > 0 {
		t.Errorf("a key or detail made a letter too large: %v", rests)
	}
}

func TestAFullStreamRefusesAndALowerLimitDeletesNothing(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, Limits{MaxBytes: 100 << 10}), t.Context()
	errs := s.Put(ctx, letters(200, 1000))
	kept := slices.IndexFunc(errs, store.IsFull)
	if kept < 50 || errors.Join(errs[:kept]...) != nil || slices.Contains(errs[kept:], nil) {
		t.Fatalf("got %v", errs)
	}
	s, err := Open(ctx, s.letters.Space, Limits{MaxBytes: 10 << 10, MaxAge: time.Minute})
	natstest.Must(t, err)
	if errs := s.Put(ctx, letters(1, 1000)); errs == nil || !store.IsFull(errs[0]) {
		t.Fatalf("got %v", errs)
	}
	if got := sequences(t, choose(t, s, Filter{})); len(got) != kept || config(t, s).MaxAge != time.Minute {
		t.Fatalf("%d of %d letters are left", len(got), kept)
	}
	s, err = Open(ctx, s.letters.Space, Limits{})
	natstest.Must(t, err)
	natstest.Must(t, s.Put(ctx, letters(200, 1000))...)
	if got := config(t, s); got.MaxBytes != 1<<30 || got.MaxAge != 0 {
		t.Fatalf("got %+v", got)
	}
}

func TestASmallServerKeepsRoomForOtherStreams(t *testing.T) {
	t.Parallel()
	for _, room := range []int64{1 << 20, 1 << 30} {
		s := open(t, Limits{}, func(o *server.Options) { o.JetStreamMaxStore, o.JetStreamMaxMemory = room, room })
		_, err := s.letters.Stream("other", "", 1).Ensure(t.Context())
		natstest.Must(t, err, s.letters.JS.DeleteStream(t.Context(), "SHAPER_DEAD"))
		natstest.Must(t, s.Put(t.Context(), letters(2, 1))...)
		counts, err := s.Counts(t.Context())
		if natstest.Must(t, err); config(t, s).MaxBytes != room/2 || !maps.Equal(counts, map[string]uint64{"sms": 1, "mail": 1}) {
			t.Fatalf("in %d: %v, %+v", room, counts, config(t, s))
		}
	}
}

func TestMaxAgeCoversTheRests(t *testing.T) {
	t.Parallel()
	s := open(t, Limits{})
	natstest.Must(t, s.Put(t.Context(), letters(1, 1<<20))...)
	s, err := Open(t.Context(), s.letters.Space, Limits{MaxAge: 100 * time.Millisecond})
	natstest.Must(t, err)
	natstest.Until(t, "both streams to empty", func() bool {
		sel := choose(t, s, Filter{})
		return sel.Most() == 0 && len(sel.rests.Subjects) == 0
	})
}

func TestStoredFormat(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, Limits{}), t.Context()
	headers, headersErr := os.ReadFile("testdata/letter.v1.json")
	rest, restErr := os.ReadFile("testdata/rest.v1")
	m := &store.Stored{Data: []byte("he")}
	natstest.Must(t, headersErr, restErr, json.Unmarshal(headers, &m.Header))
	read := func() (*Kept, error) {
		parts, err := s.putRest(ctx, "sms", rest)
		natstest.Must(t, err)
		m.Header.Set("Shaper-Rest", formatParts(parts))
		k := decode(m)
		return k, s.Complete(ctx, k)
	}
	got, err := read()
	want := &Kept{ID: "0123456789abcdef0123456789abcdef", Letter: Letter{
		Route: "sms", RouteID: "texts", Reason: message.ReasonRejected, Detail: "400\nbad number", KeepID: true,
		Message: &message.Message{
			Subject: "sms.a", Header: map[string][]string{"Tenant": {"acme"}}, Body: []byte("hello"), Key: "100%",
			Attempts: 3, Published: time.Date(2026, 5, 1, 9, 30, 0, 5e8, time.UTC),
		},
	}}
	if natstest.Must(t, err); !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v with %+v", got, got.Message)
	}
	rest[0]++
	if _, err := read(); !errors.Is(err, store.ErrNewerFormat) {
		t.Fatalf("a later version gave %v", err)
	}
}

func TestAReplayKeepsTheIDWheneverTheCallMayHaveActed(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		format                   int
		reason, detail, attempts string
		keep                     bool
	}{
		{1, "rejected", "HTTP 400 Bad Request: no", "0", false},
		{1, "rejected", "HTTP 422", "0", false},
		{1, "rejected", "HTTP 400 Bad Request", "1", true},
		{1, "rejected", "HTTP 409 Conflict", "0", true},
		{1, "rejected", "HTTP 500 Internal Server Error", "0", true},
		{1, "rejected", "it timed out", "0", true},
		{1, "expired", "HTTP 404 Not Found", "0", true},
		{2, "rejected", "HTTP 400 Bad Request", "0", true}, // The fixture says to keep it.
	} {
		headers, err := os.ReadFile(fmt.Sprintf("testdata/letter.v%d.json", c.format))
		m := &store.Stored{}
		natstest.Must(t, err, json.Unmarshal(headers, &m.Header))
		m.Header.Set(reasonHeader, c.reason)
		m.Header.Set(detailHeader, c.detail)
		m.Header.Set(attemptsHeader, c.attempts)
		if kept := decode(m).replayed(time.Now()).Replay.ID != ""; kept != c.keep {
			t.Errorf("%+v: the key was kept: %v", c, kept)
		}
	}
}

func TestAServerMayCapTheDuplicateWindow(t *testing.T) {
	t.Parallel()
	s := open(t, Limits{}, func(o *server.Options) { o.JetStreamLimits.Duplicates = time.Minute })
	natstest.Must(t, s.Put(t.Context(), letters(1, 1<<20))...)
	s, err := Open(t.Context(), s.letters.Space, Limits{MaxAge: 30 * time.Second})
	if natstest.Must(t, err); config(t, s).Duplicates != 30*time.Second {
		t.Fatalf("got %+v", config(t, s))
	}
}

func TestLargeLettersAreReadThroughALeafLink(t *testing.T) {
	t.Parallel()
	hub, leaf := natstest.StartHubAndLeaf(t)
	_, js := hub.Connect()
	s, err := Open(t.Context(), store.NewSpace(js, "", 0), Limits{})
	natstest.Must(t, err)
	natstest.Must(t, s.Put(t.Context(), letters(3, 850_000))...)
	nc, _ := leaf.Connect()
	js, err = store.JetStream(nc, "hub")
	natstest.Must(t, err)
	natstest.Until(t, "the hub to answer", func() bool {
		_, err := js.AccountInfo(t.Context())
		return err == nil
	})
	far := Look(store.NewSpace(js, "", 0))
	newest := choose(t, far, Filter{Since: time.Now().Add(-time.Hour)})
	natstest.Must(t, newest.Newest(t.Context(), 2))
	if got := sequences(t, newest); !slices.Equal(got, []uint64{2, 3}) {
		t.Fatalf("listed %v", got)
	}
	if moved, err := replay(t.Context(), t, choose(t, far, Filter{})); err != nil || moved != 3 || len(replayed(t, far)) != 3 {
		t.Fatalf("moved %d: %v", moved, err)
	}
}

func TestACauseQuotesNoMessageAndNoAnswer(t *testing.T) {
	t.Parallel()
	for detail, want := range map[string]string{
		`HTTP 400 Bad Request: {"error": "+15550100 is no number"}`: "HTTP 400 Bad Request",
		"attempt 5: HTTP 503 Service Unavailable: try later":        "HTTP 503 Service Unavailable",
		"attempt 5: no connection: it timed out":                    "no connection: it timed out",
		`cost: {header.Tokens}: "private" is not a number`:          "cost: {header.Tokens}",
		"it costs 900, and the limit allows at most 100":            "the limit allows at most 100",
		"": "",
	} {
		msg, _ := Letter{Message: &message.Message{}, Reason: message.ReasonRejected, Detail: detail}.encode(1 << 20)
		if got := causeOf(&store.Stored{Header: msg.Header}); got != (Cause{message.ReasonRejected, want}) {
			t.Errorf("%s: got %+v", detail, got)
		}
	}
}

func TestATallyFollowsWhatIsStored(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, Limits{}), t.Context()
	tally := s.NewTally()
	purge := func(filter Filter) func() {
		return func() {
			_, err := choose(t, s, filter).Purge(ctx)
			natstest.Must(t, err)
		}
	}
	put := func() { natstest.Must(t, s.Put(ctx, letters(30, 1))...) }
	put()
	if got, err := tally.Update(ctx, 0); err != nil || got["sms"].Total != 15 || got["sms"].Uncounted != 15 {
		t.Fatalf("with no time to read: %+v, %v", got, err)
	}
	for step, changes := range [][]func(){
		{}, {put}, {purge(Filter{Sequences: []uint64{1, 2}})}, {purge(Filter{Reason: message.Reasons[1]}), put},
		{purge(Filter{Route: "mail"})}, {func() { natstest.Must(t, s.letters.JS.DeleteStream(ctx, "SHAPER_DEAD")) }, put}, {purge(Filter{})},
	} {
		for _, change := range changes {
			change()
		}
		want := map[string]Count{}
		natstest.Must(t, choose(t, s, Filter{}).Each(ctx, func(k *Kept) error {
			count := want[k.Route]
			count.Total++
			if count.ByCause == nil {
				count.ByCause = map[Cause]uint64{}
			}
			count.ByCause[Cause{k.Reason, k.Detail}]++
			want[k.Route] = count
			return nil
		}))
		if got, err := tally.Update(ctx, natstest.Timeout); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("step %d: got %+v, want %+v: %v", step, got, want, err)
		}
	}
}
