package test

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

var soakLength = flag.Duration("soak", 0, "run TestSoak for this long: go test ./test -run Soak -v -soak 30m -timeout 0")

// soakQuota is what the route "quota" may send for each key in a minute of the clock.
const soakQuota = 100

// soakRoutes takes a rate, so that reloads have something to change.
func soakRoutes(rate int) string {
	return fmt.Sprintf(`
[history]
max_age = "1m"

[[shared_limit]]
name = "vendor"
algorithm = "sliding_window"
rate = "1000/s"

[[route]]
name = "keys"
shared_limits = ["vendor"]
source.subjects = ["jobs.keys.*"]
limit = [{ algorithm = "leaky_bucket", rate = "%d/s", key = "{subject.3}", override = [{ key = "bulk", rate = "250/s" }] }]
retry = { backoff = "200ms", max_backoff = "1s", attempts = 100 }
sink = { type = "http", url = "$API/keys/{key}" }

[[route]]
name = "batch"
shared_limits = ["vendor"]
source.subjects = ["jobs.batch.*"]
limit = [{ algorithm = "token_bucket", rate = "20/s", burst = 5 }]
retry = { backoff = "200ms", max_backoff = "1s", attempts = 100 }
sink = { type = "http", url = "$API/batch", batch = { size = 10, wait = "200ms" } }

[[route]]
name = "quota"
source.subjects = ["jobs.quota.*"]
limit = [{ algorithm = "fixed_window", rate = "%d/minute", key = "{subject.3}", overflow = "dead_letter" }]
retry = { backoff = "200ms", max_backoff = "1s", attempts = 100 }
sink = { type = "http", url = "$API/quota/{key}" }

[[route]]
name = "core"
source = { type = "core", subjects = ["live.*"] }
limit = [{ algorithm = "token_bucket", rate = "5/s", burst = 5, key = "{subject.2}", overflow = "drop" }]
retry = { backoff = "200ms", max_backoff = "1s", attempts = 100 }
sink = { type = "http", url = "$API/core" }

[[route]]
name = "later"
not_before = "{subject.3}"
source.subjects = ["jobs.later.*"]
limit = [{ algorithm = "leaky_bucket", rate = "50/s" }]
retry = { backoff = "200ms", max_backoff = "1s", attempts = 100 }
sink = { type = "http", url = "$API/later" }

[[route]]
name = "docs"
collapse = { key = "{subject.3}", wait = "500ms", longest = "2s" }
source.subjects = ["jobs.docs.*"]
limit = [{ algorithm = "leaky_bucket", rate = "5/s" }]
retry = { backoff = "200ms", max_backoff = "1s", attempts = 100 }
sink = { type = "http", url = "$API/docs" }

[[route]]
name = "tenants"
key = "{subject.3}"
lookup = { bucket = "tenants" }
hours = [%q]
timezone = "{lookup.zone}"
source.subjects = ["jobs.tenants.*"]
limit = [{ algorithm = "leaky_bucket", rate = "{lookup.rate}", key = "{subject.3}" }]
retry = { backoff = "200ms", max_backoff = "1s", attempts = 100 }
sink = { type = "http", url = "$API/tenants", sign = { secret = "{lookup.secret}" } }

[[route]]
name = "callers"
shared_limits = ["vendor"]
priority = 1
max_wait = "2s"
source = { type = "http", listen = "${CALLERS}" }
sink = { type = "http", url = "$API/callers" }
`, rate, soakQuota, soakHours)
}

// soakHours stay open in UTC, and closed on the other side of the world, for ten hours.
var soakHours = time.Now().UTC().Add(-time.Hour).Format("15:04-") + time.Now().UTC().Add(10*time.Hour).Format("15:04")

const openZone, closedZone = "UTC", "Etc/GMT-12"

// moveTenant gives the one tenant a zone, and a new secret.
func moveTenant(w *worker, zone string) {
	w.run("lookup", "put", "tenants", "acme", fmt.Sprintf(`{"zone":%q,"rate":"40/s","secret":"whsec_%032d"}`, zone, time.Now().UnixNano()))
}

// soak is the traffic, the API and the books of TestSoak.
type soak struct {
	*rig
	down atomic.Bool
	// callers is the address at which the worker that stays alive takes requests.
	callers string

	mu       sync.Mutex
	messages []soakMessage
	// spent counts the calls for each key of the quota and each minute.
	spent map[string]int
	// newest has the last message of each subject of the route "docs".
	newest map[string]int
}

type soakMessage struct {
	// An optional message need not arrive: it is a core message or a request, or a newer one may supersede it.
	optional, overflowed bool
	due                  time.Time
	calls, accepted      int
	key                  string // the idempotency key of its first delivery
}

type soakBody struct {
	ID int `json:"id"`
}

// ServeHTTP fails every 50th message once, and rejects every 200th of the route "keys" until it is replayed.
func (s *soak) answer(w http.ResponseWriter, c call) {
	list := c.Body
	if c.Path != "/batch" {
		list = "[" + list + "]"
	}
	var bodies []soakBody
	if err := json.Unmarshal([]byte(list), &bodies); err != nil {
		s.t.Errorf("a call has the body %q: %v", c.Body, err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if strings.HasPrefix(c.Path, "/quota/") {
		s.spent[c.Path+c.At.Format(" at 2006-01-02 15:04")]++
	}
	if s.down.Load() {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	id := bodies[0].ID
	if due := s.messages[id].due; c.At.Before(due) {
		s.t.Errorf("message %d came %v before it was due", id, due.Sub(c.At))
	}
	s.messages[id].calls++
	switch first := s.messages[id].calls == 1; {
	case first && id%200 == 1 && strings.HasPrefix(c.Path, "/keys/"):
		w.WriteHeader(http.StatusBadRequest)
	case first && id%50 == 0 && c.Path != "/callers":
		w.WriteHeader(http.StatusInternalServerError)
	default:
		for _, body := range bodies {
			m, key := &s.messages[body.ID], c.Header.Get("Idempotency-Key")
			// A batch can be made up differently the second time, and a rejected message gets a new key.
			if m.accepted++; m.accepted > 1 && m.key != key && c.Path != "/batch" && id%200 != 1 {
				s.t.Errorf("message %d came to %s as %s, and again as %s", id, c.Path, m.key, key)
			}
			m.key = key
		}
	}
}

// book records a new message, and returns its ID and body.
func (s *soak) book(subject string) (id int, body []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	id, m := len(s.messages), soakMessage{optional: !strings.HasPrefix(subject, "jobs.")}
	if delay, err := time.ParseDuration(strings.TrimPrefix(subject, "jobs.later.")); err == nil {
		m.due = time.Now().Add(delay)
	}
	if strings.HasPrefix(subject, "jobs.docs.") {
		if older, ok := s.newest[subject]; ok {
			s.messages[older].optional = true
		}
		s.newest[subject] = id
	}
	s.messages = append(s.messages, m)
	return id, fmt.Appendf(nil, `{"id":%d,"text":"%0200d"}`, id, 0)
}

// request makes one call as a caller, which may be refused.
func (s *soak) request() {
	_, body := s.book("")
	if answer, err := http.Post("http://"+s.callers, "application/json", bytes.NewReader(body)); err == nil {
		_ = answer.Body.Close()
	}
}

// send publishes one message. One for a stream is tried until it is stored.
func (s *soak) send(subject string) {
	id, body := s.book(subject)
	if strings.HasPrefix(subject, "live.") {
		_ = s.nc.Publish(subject, body)
		return
	}
	for s.t.Context().Err() == nil {
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Second)
		_, err := s.js.Publish(ctx, subject, body, jetstream.WithMsgID(fmt.Sprint(id)))
		if cancel(); err == nil {
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// traffic publishes about 150 messages a second, for keys that come and go, until it is stopped.
func (s *soak) traffic() (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for tick := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-tick {
			second := time.Now().Unix()
			for n := range int64(5) {
				s.send(fmt.Sprint("jobs.keys.k", second*5+n))
			}
			for range 3 {
				s.send("jobs.batch.a")
			}
			s.send(fmt.Sprint("jobs.quota.q", second/15))
			s.send("jobs.later." + []string{"0s", "2s", "10s", "65s"}[second%4]) // The last is parked.
			s.send(fmt.Sprint("jobs.docs.d", second/3))
			s.send("jobs.tenants.acme")
			running.Go(s.request)
			s.send(fmt.Sprint("live.l", second/3))
			s.send(fmt.Sprint("live.l", second/3))
		}
	})
	return func() { cancel(); running.Wait() }
}

// collectOverflow books and deletes the letters of the quota.
func (s *soak) collectOverflow() {
	ctx := s.t.Context()
	stream, err := s.js.Stream(ctx, "SHAPER_DEAD")
	must(s.t, err)
	for next := uint64(1); ; {
		letter, err := stream.GetMsg(ctx, next, jetstream.WithGetMsgSubject("shaper.dead.quota"))
		if err != nil {
			must(s.t, stream.Purge(ctx, jetstream.WithPurgeSubject("shaper.dead.quota"), jetstream.WithPurgeSequence(max(next, 2))))
			return
		}
		var body soakBody
		must(s.t, json.Unmarshal(letter.Data, &body))
		s.mu.Lock()
		s.messages[body.ID].overflowed = true
		s.mu.Unlock()
		next = letter.Sequence + 1
	}
}

// soakBooks is what became of the messages. An optional message is never open.
type soakBooks struct{ published, delivered, overflowed, repeated, both, open int }

func (s *soak) books() (b soakBooks) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.messages {
		b.published++
		b.repeated += max(m.accepted-1, 0)
		switch {
		case m.accepted > 0 && m.overflowed:
			b.both++
		case m.accepted > 0:
			b.delivered++
		case m.overflowed:
			b.overflowed++
		case !m.optional:
			b.open++
		}
	}
	return b
}

// drain waits until every message of a stream is accounted for. The quota can take a minute or two.
func (s *soak) drain(w *worker) soakBooks {
	for end := time.Now().Add(3 * time.Minute); ; time.Sleep(time.Second) {
		w.run("dlq", "replay", "--reason", "rejected")
		s.collectOverflow()
		if b := s.books(); b.open == 0 && w.metric("shaper_backlog") == 0 {
			return s.books()
		} else if time.Now().After(end) {
			s.t.Fatalf("messages are missing or stuck: %+v\n%s", b, w.run("status"))
		}
	}
}

// gauge is something that must not grow by more than a quarter, and its slack, over the run.
type gauge struct {
	name    string
	slack   float64
	read    func() float64
	samples []float64
}

func (s *soak) gauges(w *worker) []*gauge {
	metric := func(name string, slack float64) *gauge {
		return &gauge{name: name, slack: slack, read: func() float64 { return w.metric(name) }}
	}
	return []*gauge{
		metric("process_resident_memory_bytes", 8<<20),
		metric("go_memstats_next_gc_bytes", 2<<20), // follows the live heap
		metric("go_goroutines", 20),
		metric("process_open_fds", 10),
		{name: "bytes in shaper's streams", slack: 512 << 10, read: func() (sum float64) {
			for info := range s.js.ListStreams(s.t.Context()).Info() {
				if info.Config.Name != "JOBS" {
					sum += float64(info.State.Bytes)
				}
			}
			return sum
		}},
		{name: "subscriptions on the server", slack: 10, read: func() float64 { return float64(s.nats.NumSubscriptions()) }},
	}
}

// wantFlat compares the medians of the first and last thirds, leaving out the first round.
func (g *gauge) wantFlat(t *testing.T) {
	third := (len(g.samples) - 1) / 3
	if third < 2 {
		t.Logf("%s: the run is too short to show a trend", g.name)
		return
	}
	median := func(samples []float64) float64 { return slices.Sorted(slices.Values(samples))[len(samples)/2] }
	early, late := median(g.samples[1:1+third]), median(g.samples[len(g.samples)-third:])
	t.Logf("%s: %.0f early, %.0f late", g.name, early, late)
	if late > early*1.25+g.slack {
		t.Errorf("%s grew: %.0f", g.name, g.samples)
	}
}

// TestSoak keeps one worker alive through rounds of a minute, each with every kind of disturbance.
func TestSoak(t *testing.T) {
	if *soakLength == 0 {
		t.Skip("it needs -soak")
	}
	s := &soak{rig: newRig(t), spent: map[string]int{}, newest: map[string]int{}, callers: testkit.Loopback(testkit.Port(t))}
	s.api.StopRecording()
	s.api.Answer(s.answer)
	rate := 20
	w, other := newWorker(t, s.file(soakRoutes(rate))), newWorker(t, s.file(soakRoutes(rate)))
	w.env, other.env = append(w.env, "CALLERS="+s.callers), append(other.env, "CALLERS="+testkit.Loopback(testkit.Port(t)))
	moveTenant(w, openZone)
	w.start()
	reload := func() {
		rate = 45 - rate
		w.write("shaper.toml", s.file(soakRoutes(rate)))
		other.write("shaper.toml", s.file(soakRoutes(rate)))
	}
	steps := []func(){
		func() { // more than a window for one key, so that it is parked
			for range 6000 {
				s.send("jobs.keys.bulk")
			}
		},
		func() { other.start() },
		reload,
		other.kill,
		func() {
			s.nats.Stop()
			time.Sleep(time.Second)
			s.nats.Resume()
			natstest.Until(t, "the client is back", s.nc.IsConnected)
			w.awaitReady(true)
		},
		func() { other.start() },
		func() { s.down.Store(true) },
		func() { s.down.Store(false) },
		other.stop,
		func() { moveTenant(w, closedZone) },
		func() { moveTenant(w, openZone) },
		func() {
			w.run("pause", "keys")
			w.run("resume", "keys")
			w.run("rate", "set", "batch", "30/s", "--limit", "1", "--for", "3s")
		},
		func() { w.run("dlq", "replay", "--reason", "rejected") },
		s.collectOverflow,
	}
	gauges, stop, rounds, parked := s.gauges(w), s.traffic(), 0, 0.0
	for end := time.Now().Add(*soakLength); time.Now().Before(end); rounds++ {
		for _, step := range steps {
			next := time.After(time.Minute / time.Duration(len(steps)))
			step()
			<-next
			parked = max(parked, w.metric("shaper_parked_messages"))
		}
		line := fmt.Sprintf("round %d: %+v", rounds+1, s.books())
		for _, g := range gauges {
			g.samples = append(g.samples, g.read())
			line += fmt.Sprintf(", %s %.0f", g.name, g.samples[rounds])
		}
		t.Log(line)
	}
	stop()
	books := s.drain(w)
	t.Logf("at the end: %+v, with at most %.0f parked", books, parked)
	for _, g := range gauges {
		g.wantFlat(t)
	}
	if parked == 0 || books.overflowed == 0 {
		t.Error("the traffic did not lead to both parking and overflow")
	}
	// Only the kill and the restart of NATS may repeat messages: those in flight or just finished.
	if books.repeated+books.both > 200*rounds {
		t.Errorf("too many messages were repeated: %+v", books)
	}
	s.mu.Lock()
	for minute, calls := range s.spent {
		if calls > soakQuota {
			t.Errorf("%d calls to %s", calls, minute)
		}
	}
	s.mu.Unlock()
	s.wantCountersToAddUp(w)
	w.stop()
}

// wantCountersToAddUp takes a calm spell, since a killed worker takes its counters with it.
func (s *soak) wantCountersToAddUp(w *worker) {
	count := func(b soakBooks) [2]float64 {
		ended := w.metric("shaper_messages_total") - w.metric("shaper_dead_lettered_messages_total", `reason="rejected"`)
		return [2]float64{ended - float64(b.published), w.metric("shaper_messages_total", `outcome="delivered"`) - float64(b.delivered)}
	}
	before := count(s.books())
	stop := s.traffic()
	time.Sleep(5 * time.Second)
	stop()
	if after := count(s.drain(w)); after != before {
		s.t.Errorf("the counters are off by %.0f for all outcomes, and by %.0f for delivered", after[0]-before[0], after[1]-before[1])
	}
	if lost := w.metric("shaper_lost_messages_total", `route="keys"`); lost > 0 {
		s.t.Errorf("%.0f messages were counted as lost", lost)
	}
}
