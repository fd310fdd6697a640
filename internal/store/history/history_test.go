package history

import (
	"context"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

var epoch = time.Date(2026, 5, 1, 9, 0, 0, 0, time.UTC)

func at(ms int) int64 { return epoch.Add(time.Duration(ms) * time.Millisecond).UnixNano() }

func job(route string, n int, key, id string) *message.Message {
	m := &message.Message{
		Subject: "jobs." + key, Key: key, Sequence: uint64(n), Published: time.Unix(0, at(n)+7),
		Origin: message.OriginOf("shaper", route), Body: []byte("secret body"),
	}
	if id != "" {
		m.Header = map[string][]string{jetstream.MsgIDHeader: {id}, "Authorization": {"secret header"}}
	}
	return m
}

var accepted = &message.Answer{Outcome: message.Delivered, Status: 200}

// rig is a Writer whose flushes the test makes itself.
type rig struct {
	*Writer

	t    testing.TB
	logs *observer.ObservedLogs
}

func newRig(t testing.TB, nats *natstest.Server, limits Limits) *rig {
	t.Helper()
	_, js := nats.Connect()
	space := store.NewSpace(js, "", 0)
	_, err := space.ParkedStream().Ensure(t.Context())
	natstest.Must(t, err)
	core, logs := observer.New(zap.InfoLevel)
	return &rig{NewWriter(space, limits, new(sync.Mutex), zap.New(core)), t, logs}
}

func (r *rig) deliver(route string, m *message.Message, ms int) {
	r.recorder.Called(route, []*message.Message{m}, accepted, at(ms-1), at(ms))
}

func (r *rig) search(f Filter) Result {
	r.t.Helper()
	result, err := Search(r.t.Context(), r.space, f)
	natstest.Must(r.t, err)
	return result
}

func describe(m Message) string {
	text := fmt.Sprintf("%s %d %s %s:", m.RouteID, m.Sequence, m.Key, m.MessageID)
	for _, c := range m.Calls {
		text += fmt.Sprintf(" %s/%d/%s@%v+%v", c.Answer, c.Status, c.Detail, c.At.Sub(epoch), c.Seconds)
	}
	return text + " " + m.Outcome + "/" + m.Reason
}

// recordStory gives a recorder one event of each kind.
func recordStory(r *Recorder) {
	a, b, replay := job("sms", 1, "acme", "order-77"), job("sms", 2, "acorn", ""), job("mail", 3, "", "order-78")
	replay.Replay = &message.Replay{ID: "00112233445566778899aabbccddeeff"}
	r.Called("sms", []*message.Message{a}, &message.Answer{Outcome: message.Failed, Detail: "no answer in 30s"}, at(10), at(30_010))
	r.Called("sms", []*message.Message{a}, &message.Answer{Outcome: message.Unsent}, at(30_011), at(30_012))
	r.Called("sms", []*message.Message{a, b}, &message.Answer{Outcome: message.Rejected, Status: 207, Only: []int{1}, Detail: "secret answer"}, at(31_000), at(31_250))
	r.Ended("sms", b, DeadLettered, message.ReasonRejected, at(31_260))
	r.Ended("mail", replay, Dropped, message.ReasonPurged, at(32_000))
}

// The fixture has a record, its index and a gap, in hexadecimal.
func TestFormat1(t *testing.T) {
	t.Parallel()
	recorder := Recorder{recordSize: largestRecord}
	recordStory(&recorder)
	records, _ := recorder.take()
	var s segment
	s.add(&records[0])
	gap := Gap{time.UnixMilli(1000), time.UnixMilli(3000), 12, "no room"}
	written := fmt.Sprintf("%x\n%x\n%x\n", records[0].data, s.encodeIndex(1000), gap.encode())
	if strings.Contains(string(records[0].data), "secret") {
		t.Errorf("a record holds a body, a header or an answer: %q", records[0].data)
	}
	fixture, err := os.ReadFile("testdata/format1.hex")
	if err != nil || !slices.Equal(strings.Fields(string(fixture)), strings.Fields(written)) {
		t.Fatalf("the format has changed, so it needs a new version and a new fixture (%v):\n%s", err, written)
	}

	r := newRig(t, natstest.Start(t), Limits{})
	r.flush(t.Context())
	for i, tokens := range [][]string{{recordsToken, "S"}, {indexToken, "S"}, {gapToken}} {
		data, err := hex.DecodeString(strings.Fields(string(fixture))[i])
		natstest.Must(t, err, r.publish(t.Context(), data, tokens...))
	}
	first := "sms 1 acme order-77: failed/0/no answer in 30s@10ms+30 accepted/207/@31s+0.25 delivered/"
	second, third := "sms 2 acorn : rejected/207/@31s+0.25 dead_lettered/rejected", "mail 3  order-78: dropped/purged"
	for _, c := range []struct {
		filter Filter
		want   []string
	}{
		{Filter{}, []string{first, second, third}},
		{Filter{ID: "order-77"}, []string{first}},
		{Filter{ID: job("sms", 2, "", "").ID()}, []string{second}},
		{Filter{ID: "00112233445566778899aabbccddeeff"}, []string{third}},
		{Filter{RouteID: "sms", Outcome: "rejected"}, []string{second}},
		{Filter{Key: new("")}, []string{third}},
		{Filter{ID: "order-7"}, nil},
	} {
		result := r.search(c.filter)
		var got []string
		for _, m := range result.Messages {
			got = append(got, describe(m))
		}
		if !slices.Equal(got, c.want) || !reflect.DeepEqual(result.Gaps, []Gap{gap}) {
			t.Errorf("%+v gave %q and gaps %v, want %q", c.filter, got, result.Gaps, c.want)
		}
	}
	natstest.Must(t, r.publish(t.Context(), []byte{version + 1}, recordsToken, "T"))
	if _, err := Search(t.Context(), r.space, Filter{}); err == nil || !strings.Contains(err.Error(), "newer shaper") {
		t.Errorf("a later format gave %v", err)
	}
}

func TestSearchAgreesWithAList(t *testing.T) {
	t.Parallel()
	// A small max_payload makes many segments.
	r := newRig(t, natstest.Start(t, func(o *server.Options) { o.MaxPayload = 4096 }), Limits{})
	type entry struct {
		route, key, id, outcome string
		calls, last             int
		m                       *message.Message
	}
	random := rand.New(rand.NewPCG(1, 2))
	var all, open []*entry
	for now := 1; now <= 8000; now++ {
		if len(open) < 300 {
			e := &entry{route: fmt.Sprint("r", random.IntN(2)), key: fmt.Sprint("k", random.IntN(400)), id: fmt.Sprint("id-", now)}
			e.m = job(e.route, now, e.key, e.id)
			open = append(open, e)
		}
		i := random.IntN(len(open))
		e := open[i]
		if e.last == 0 {
			all = append(all, e)
		}
		e.last = now
		switch n := random.IntN(100); {
		case n < 40:
			e.calls++
			r.recorder.Called(e.route, []*message.Message{e.m}, &message.Answer{Status: 503}, at(now), at(now))
			continue
		case n < 42:
			e.outcome = Dropped
			r.recorder.Ended(e.route, e.m, Dropped, message.ReasonExpired, at(now))
		default:
			e.calls, e.outcome = e.calls+1, Delivered
			r.deliver(e.route, e.m, now)
		}
		open = slices.Delete(open, i, i+1)
	}
	r.flush(t.Context())
	slices.SortFunc(all, func(a, b *entry) int { return a.last - b.last })

	for n := range 60 {
		pick, since := all[random.IntN(len(all))], random.IntN(8000)
		f := []Filter{
			{ID: pick.id}, {ID: pick.m.ID()}, {RouteID: pick.route, Key: &pick.key, Limit: 3},
			{RouteID: pick.route, Outcome: Dropped, Limit: 20}, {RouteID: pick.route, Limit: 500, Since: time.Unix(0, at(since))},
		}[n%5]
		var want, got []string
		for _, e := range all {
			if (f.ID == "" || e == pick) && (f.RouteID == "" || e.route == f.RouteID) && (f.Key == nil || e.key == *f.Key) &&
				(f.Outcome == "" || e.outcome == f.Outcome) && (f.Since.IsZero() || e.last >= since) {
				want = append(want, fmt.Sprint(e.m.ID(), e.id, e.calls, e.outcome))
			}
		}
		more := f.Limit > 0 && len(want) > f.Limit
		if more {
			want = want[len(want)-f.Limit:]
		}
		before := r.space.Conn().Stats().InBytes
		result := r.search(f)
		for _, m := range result.Messages {
			got = append(got, fmt.Sprint(m.ID, m.MessageID, len(m.Calls), m.Outcome))
		}
		if !slices.Equal(got, want) || result.More != more {
			t.Fatalf("%+v gave %q (more: %v), want %q (%v)", f, got, result.More, want, more)
		}
		stream, err := r.space.JS.Stream(t.Context(), "SHAPER_HISTORY")
		natstest.Must(t, err)
		if read, stored := r.space.Conn().Stats().InBytes-before, stream.CachedInfo().State.Bytes; f.ID != "" && read > stored*3/4 {
			t.Errorf("a search for one ID read %d bytes of %d", read, stored)
		}
	}
}

func TestWhatCannotBeKeptIsAGap(t *testing.T) {
	t.Parallel()
	r := newRig(t, natstest.Start(t), Limits{})
	r.deliver("sms", job("sms", 1, "a", ""), 1)
	r.recorder.buffered = mostBuffered + 1
	for n := 2; n <= 9; n++ {
		r.deliver("sms", job("sms", n, "a", ""), n)
	}
	r.flush(t.Context())
	r.deliver("sms", job("sms", 10, "a", ""), 10)
	r.flush(t.Context())
	result := r.search(Filter{})
	if g := result.Gaps; len(result.Messages) != 2 || len(g) != 1 || g[0].Events != 8 || g[0].From.UnixNano() != at(2) || g[0].To.UnixNano() != at(9) {
		t.Errorf("got %+v", result)
	}
}

func TestASmallStoreKeepsItsRoom(t *testing.T) {
	t.Parallel()
	const room = 8 << 20
	r := newRig(t, natstest.Start(t, func(o *server.Options) { o.JetStreamMaxStore = room }), Limits{})
	ctx, js := t.Context(), r.space.JS
	r.flush(ctx)
	if size := r.stream.Config.MaxBytes; r.problem != nil || size > room/defaultShare {
		t.Fatalf("history has %d bytes of %d: %v", size, room, r.problem)
	}
	jobs, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "JOBS"})
	natstest.Must(t, err)
	for range 14 {
		_, err := js.Publish(ctx, "JOBS", make([]byte, room/16))
		natstest.Must(t, err)
	}
	for n := 1; n <= 3; n++ {
		if n == 3 {
			natstest.Must(t, jobs.Purge(ctx))
		}
		r.deliver("sms", job("sms", n, "a", ""), n)
		r.checkAt = time.Time{}
		r.flush(ctx)
	}
	result := r.search(Filter{})
	if len(result.Messages) != 1 || len(result.Gaps) != 1 || result.Gaps[0].Events != 2 || !strings.Contains(result.Gaps[0].Why, "storage") {
		t.Errorf("got %+v", result)
	}
	if r.logs.Len() != 2 {
		t.Errorf("want one line when it stops and one when it goes on, got %v", r.logs.All())
	}
}

func TestGoesWithout(t *testing.T) {
	t.Parallel()
	for want, file := range map[string]string{
		"max_streams": `accounts { A { jetstream { max_streams: 2 }, users: [{user: u, password: p}] } }, no_auth_user: u`,
		"STREAM.CREATE.SHAPER_HISTORY": `no_auth_user: u, authorization { users: [
			{user: u, password: p, permissions: {publish: {deny: "$JS.API.STREAM.CREATE.SHAPER_HISTORY"}}} ] }`,
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, natstest.StartWithFile(t, file), Limits{})
			r.deliver("sms", job("sms", 1, "a", ""), 1)
			r.flush(t.Context())
			r.flush(t.Context())
			if lines := r.logs.All(); len(lines) != 1 || !strings.Contains(fmt.Sprint(lines[0].ContextMap()), want) {
				t.Errorf("logged %v", lines)
			}
			if denial := store.LastDenial(r.space.Conn()); denial != nil {
				t.Errorf("other requests would be blamed for: %v", denial)
			}
			if result := r.search(Filter{}); !result.From.IsZero() {
				t.Errorf("got %+v", result)
			}
		})
	}
}

func TestLimitsChangeAndAStopStoresTheRest(t *testing.T) {
	t.Parallel()
	r := newRig(t, natstest.Start(t), Limits{})
	r.flush(t.Context())
	r.SetLimits(Limits{MaxAge: time.Minute, MaxBytes: 1 << 20})
	r.deliver("sms", job("sms", 1, "a", ""), 1)
	stopped, stop := context.WithCancel(t.Context())
	stop()
	r.Run(stopped)
	stream, err := r.space.JS.Stream(t.Context(), "SHAPER_HISTORY")
	natstest.Must(t, err)
	if info := stream.CachedInfo(); info.Config.MaxAge != time.Minute || info.Config.MaxBytes != 1<<20 || info.State.Msgs != 2 {
		t.Errorf("want the new limits, a record and its index; got %+v", info)
	}
	r.SetLimits(Limits{Off: true})
	r.deliver("sms", job("sms", 2, "a", ""), 2)
	r.flush(t.Context())
	if found := r.search(Filter{}).Messages; len(found) != 1 {
		t.Errorf("got %+v", found)
	}
}

// BenchmarkRecord is all the work for one delivered message, apart from the write to NATS.
func BenchmarkRecord(b *testing.B) {
	for _, keys := range []int{1, 1000} {
		b.Run(fmt.Sprint("keys=", keys), func(b *testing.B) {
			var msgs []*message.Message
			for n := range keys {
				msgs = append(msgs, job("sms", n, fmt.Sprint("tenant", n), ""))
			}
			recorder, size := Recorder{recordSize: largestRecord}, 0
			for n := 0; b.Loop(); n++ {
				m := msgs[n%keys]
				m.Sequence, m.Published = uint64(n), time.Unix(0, int64(n)*2000)
				recorder.Called("sms", msgs[n%keys:][:1], accepted, int64(n)*2000, int64(n)*2000)
				if len(recorder.full) > 0 {
					records, _ := recorder.take()
					var s segment
					s.add(&records[0])
					size += len(records[0].data) + len(s.encodeIndex(1<<20))
				}
			}
			b.ReportMetric(float64(size)/float64(b.N), "stored-B/op")
		})
	}
}

// BenchmarkSearchFull finds one ID in a history of the default size.
func BenchmarkSearchFull(b *testing.B) {
	r := newRig(b, natstest.Start(b), Limits{MaxBytes: defaultMaxBytes})
	// Short IDs and many keys give the largest indexes.
	const messages = 12_000_000
	for n := 1; n <= messages; n++ {
		r.deliver("sms", job("sms", n, fmt.Sprint("tenant", n%100_000), fmt.Sprint("order-", n)), n)
		if n%100_000 == 0 {
			r.flush(b.Context())
		}
	}
	for b.Loop() {
		before := r.space.Conn().Stats().InBytes
		if found := r.search(Filter{ID: fmt.Sprint("order-", messages/2)}); len(found.Messages) != 1 {
			b.Fatalf("got %+v", found)
		}
		b.ReportMetric(float64(r.space.Conn().Stats().InBytes-before)/(1<<20), "MiB-read")
	}
	stream, err := r.space.JS.Stream(b.Context(), "SHAPER_HISTORY")
	natstest.Must(b, err)
	b.ReportMetric(float64(stream.CachedInfo().State.Bytes)/(1<<20), "MiB-stored")
}

func FuzzADamagedRecordIsRefusedOrRead(f *testing.F) {
	text, err := os.ReadFile("testdata/format1.hex")
	natstest.Must(f, err)
	for field := range strings.FieldsSeq(string(text)) {
		if data, err := hex.DecodeString(field); err == nil {
			f.Add(data)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		events := 0
		_ = readRecord(data, func(e *event) {
			m := e.message()
			e.applyTo(&m)
			events++
		})
		if events > len(data) {
			t.Errorf("%d bytes gave %d events", len(data), events)
		}
		if x, err := decodeIndex(data); err == nil {
			x.mayHave(term(len(data))) // It must not panic.
		}
	})
}
