package test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/stats"
)

// lateness is how much later than the calls after it a busy machine may make a call arrive. Every
// bound on a stretch of receive times allows for it once.
const lateness = 250 * time.Millisecond

// skipIfShort leaves out a test that is long, above all under the race detector.
func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("too long for -short")
	}
}

// routeOn is a route from jobs.NAME.> to $API/NAME/ and the rest of the subject, with more keys. A
// key that starts with "sink." or "source." goes into that table.
func routeOn(name string, keys ...string) string {
	return fmt.Sprintf(`
[[route]]
name = "%[1]s"
source.subjects = ["jobs.%[1]s.>"]
sink.type = "http"
sink.url = "$API/%[1]s/{subject.3+}"
%s
`, name, strings.Join(keys, "\n"))
}

// limits is a route's key for limits, each given as its algorithm, its rate and any other keys:
// "token_bucket 10/s burst = 5".
func limits(each ...string) string {
	var tables []string
	for _, limit := range each {
		parts := strings.SplitN(limit, " ", 3)
		tables = append(tables, fmt.Sprintf("{ algorithm = %q, rate = %q%s }", parts[0], parts[1], strings.Join(append([]string{""}, parts[2:]...), ", ")))
	}
	return "limit = [" + strings.Join(tables, ", ") + "]"
}

// perKey gives a limit or a route the key that routeOn puts into the URL.
const perKey = `key = "{subject.3}"`

// put stores one message. The headers are names and values in turn.
func (r *rig) put(subject, body string, headers ...string) {
	r.t.Helper()
	m := nats.NewMsg(subject)
	m.Data = []byte(body)
	for pair := range slices.Chunk(headers, 2) {
		m.Header.Add(pair[0], pair[1])
	}
	_, err := r.js.PublishMsg(r.t.Context(), m)
	must(r.t, err)
}

// flood stores count messages as fast as it can, numbered as by publish. With several subjects it
// takes them in turn, and count is for each.
func (r *rig) flood(count int, subjects ...string) {
	r.t.Helper()
	sent := 0
	for n := range count {
		for _, subject := range subjects {
			body := fmt.Appendf(nil, `{"n":%d}`, n+1)
			// Waiting for an ack now and then keeps the server's queue short.
			if sent++; sent%500 == 0 || sent == count*len(subjects) {
				_, err := r.nc.Request(subject, body, natstest.Timeout)
				must(r.t, err)
			} else {
				must(r.t, r.nc.Publish(subject, body))
			}
		}
	}
}

// numbered returns prefix+"0", prefix+"1" and so on.
func numbered(prefix string, count int) (names []string) {
	for n := range count {
		names = append(names, fmt.Sprint(prefix, n))
	}
	return names
}

// held returns the state of a stream, which is empty if there is no such stream.
func (r *rig) held(name string) jetstream.StreamState {
	r.t.Helper()
	stream, err := r.js.Stream(r.t.Context(), name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return jetstream.StreamState{}
	}
	must(r.t, err)
	return stream.CachedInfo().State
}

// awaitLetters returns the dead letters once there are exactly count, and requires their reason.
func (r *rig) awaitLetters(count int, reason string) (letters []*jetstream.RawStreamMsg) {
	r.t.Helper()
	natstest.Until(r.t, fmt.Sprint(count, " dead letters"), func() bool { return r.held("SHAPER_DEAD").Msgs == uint64(count) })
	stream, err := r.js.Stream(r.t.Context(), "SHAPER_DEAD")
	must(r.t, err)
	for next := uint64(1); len(letters) < count; {
		letter, err := stream.GetMsg(r.t.Context(), next, jetstream.WithGetMsgSubject(">"))
		must(r.t, err)
		if got := letter.Header.Get("Shaper-Reason"); got != reason {
			r.t.Fatalf("a dead letter is %s (%s), not %s", got, letter.Header.Get("Shaper-Detail"), reason)
		}
		letters, next = append(letters, letter), letter.Sequence+1
	}
	return letters
}

// awaitAcked waits until no consumer of JOBS has anything left.
func (r *rig) awaitAcked() {
	r.t.Helper()
	stream, err := r.js.Stream(r.t.Context(), "JOBS")
	must(r.t, err)
	natstest.Until(r.t, "the source is acked", func() bool {
		consumers, left := 0, 0
		for info := range stream.ListConsumers(r.t.Context()).Info() {
			consumers, left = consumers+1, left+int(info.NumPending)+info.NumAckPending
			// The server counts a new message as pending only a moment after it has stored it.
			filters := info.Config.FilterSubjects
			if len(filters) == 0 {
				filters = []string{cmp.Or(info.Config.FilterSubject, ">")}
			}
			for _, filter := range filters {
				if _, err := stream.GetMsg(r.t.Context(), info.Delivered.Stream+1, jetstream.WithGetMsgSubject(filter)); err == nil {
					left++
				}
			}
		}
		return consumers > 0 && left == 0
	})
}

// reload gives a worker new routes, and waits until they are in force.
func (r *rig) reload(w *worker, routes string) {
	r.t.Helper()
	before := strings.Count(w.log(), logReloaded)
	w.write("shaper.toml", r.file(routes))
	w.awaitLog(logReloaded, before+1)
}

// route returns one route of /api/status.
func (w *worker) route(name string) stats.Route {
	w.t.Helper()
	_, page := w.get("/api/status")
	var report struct{ Routes []stats.Route }
	must(w.t, json.Unmarshal([]byte(page), &report))
	for _, route := range report.Routes {
		if route.Name == name {
			return route
		}
	}
	return stats.Route{}
}

// awaitOutcomes waits until the worker has counted exactly these, and has nothing left.
func (w *worker) awaitOutcomes(delivered, dropped, deadLettered int) {
	w.t.Helper()
	all := float64(delivered + dropped + deadLettered)
	w.until(fmt.Sprint(all, " outcomes"), func() bool { return w.metric("shaper_messages_total") >= all })
	w.awaitMetric(0, "shaper_backlog")
	for outcome, want := range map[string]int{"delivered": delivered, "dropped": dropped, "dead_lettered": deadLettered} {
		if got := w.metric("shaper_messages_total", `outcome="`+outcome+`"`); got != float64(want) {
			w.t.Errorf("%.0f were counted as %s, not %d", got, outcome, want)
		}
	}
}

func (w *worker) awaitParked() {
	w.t.Helper()
	w.until("messages are parked", func() bool { return w.metric("shaper_parked_messages") > 0 })
}

// numberOf returns the number that publish and flood put into a body.
func numberOf(c call) (n int) {
	_, _ = fmt.Sscanf(c.Body, `{"n":%d`, &n)
	return n
}

// to returns the calls whose path starts with prefix, by the time of their arrival.
func (a *api) to(prefix string) []call {
	return slices.DeleteFunc(a.Calls(), func(c call) bool { return !strings.HasPrefix(c.Path, prefix) })
}

// awaitTo is to, once there are at least count.
func (a *api) awaitTo(prefix string, count int) []call {
	a.t.Helper()
	natstest.Until(a.t, fmt.Sprint(count, " calls to ", prefix), func() bool { return len(a.to(prefix)) >= count })
	return a.to(prefix)
}

// settleAt requires that the calls to prefix reach count, and then stay there for a while.
func (a *api) settleAt(prefix string, count int) []call {
	a.t.Helper()
	a.awaitTo(prefix, count)
	time.Sleep(500 * time.Millisecond)
	calls := a.to(prefix)
	if len(calls) != count {
		a.t.Fatalf("%d calls to %s, not %d", len(calls), prefix, count)
	}
	return calls
}

// answerByTry answers with a status that can depend on which call this is for its path and body, from 1.
func (a *api) answerByTry(status func(c call, try int) int) {
	var mu sync.Mutex
	tries := map[string]int{}
	a.Answer(func(w http.ResponseWriter, c call) {
		mu.Lock()
		tries[c.Path+c.Body]++
		try := tries[c.Path+c.Body]
		mu.Unlock()
		w.WriteHeader(status(c, try))
	})
}

// wantBucket requires that no stretch of calls holds more than burst, and one more for each gap.
func wantBucket(t testing.TB, calls []call, burst int, gap time.Duration) {
	t.Helper()
	for i := range calls {
		for j := i + burst; j < len(calls); j++ {
			if took := calls[j].At.Sub(calls[i].At); took < time.Duration(j-i+1-burst)*gap-lateness {
				t.Fatalf("calls %d to %d came within %v: more than %d and one every %v", i+1, j+1, took, burst, gap)
			}
		}
	}
}

// wantWindow requires that no period holds more than count calls.
func wantWindow(t testing.TB, calls []call, count int, period time.Duration) {
	t.Helper()
	for i := count; i < len(calls); i++ {
		if took := calls[i].At.Sub(calls[i-count].At); took < period-lateness {
			t.Fatalf("calls %d to %d came within %v: more than %d in %v", i-count+1, i+1, took, count, period)
		}
	}
}

// wantEachOnce requires count calls, no two with the same path and body.
func wantEachOnce(t testing.TB, calls []call, count int) {
	t.Helper()
	if messages := byMessage(calls); len(calls) != count || len(messages) != count {
		t.Fatalf("%d calls for %d messages, not one each for %d", len(calls), len(messages), count)
	}
}

func byMessage(calls []call) map[string][]call {
	messages := map[string][]call{}
	for _, c := range calls {
		messages[c.Path+" "+c.Body] = append(messages[c.Path+" "+c.Body], c)
	}
	return messages
}

// wantStableKeys requires one idempotency key for each message, and no key for two.
func wantStableKeys(t testing.TB, calls []call) {
	t.Helper()
	owners := map[string]string{}
	for message, calls := range byMessage(calls) {
		key := calls[0].IdempotencyKey()
		if key == "" || owners[key] != "" || slices.ContainsFunc(calls, func(c call) bool { return c.IdempotencyKey() != key }) {
			t.Fatalf("%s has the idempotency key %q, which is empty, changes, or is that of %q", message, key, owners[key])
		}
		owners[key] = message
	}
}

func wantNumbers(t testing.TB, calls []call, want ...int) {
	t.Helper()
	var got []int
	for _, c := range calls {
		got = append(got, numberOf(c))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("the calls were for %v, not %v", got, want)
	}
}
