package simulate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/shaper"
)

var midnight = time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// route returns a route on NAME.>, with a file sink unless keys gives another.
func route(name, keys string) string {
	if !strings.Contains(keys, "sink =") {
		keys += "\nsink = { type = 'file' }"
	}
	if !strings.Contains(keys, "source =") {
		keys += "\nsource = { subjects = ['" + name + ".>'] }"
	}
	return "[[route]]\nname = '" + name + "'\n" + keys + "\n"
}

func limited(limit string) string { return route("r", "limit = [{ "+limit+" }]") }

func load(t testing.TB, file string) []shaper.Route {
	t.Helper()
	f, err := config.Parse("shaper.toml", []byte(file), config.Options{Need: config.NeedLimits})
	must(t, err)
	return f.Worker.Routes
}

// pattern reads flows with commas between them. Those that start with a rate are steady.
func pattern(t testing.TB, flows string, keys int) Pattern {
	t.Helper()
	p := Pattern{Start: midnight, Keys: keys}
	for text := range strings.SplitSeq(flows, ", ") {
		parse := ParseBurst
		if strings.Contains(text, "/") {
			parse = ParseSteady
		}
		flow, err := parse(text, time.Minute)
		must(t, err)
		p.Flows = append(p.Flows, flow)
	}
	return p
}

func run(t testing.TB, file string, p Pattern, callTime time.Duration, each func(Outcome)) *Report {
	t.Helper()
	traffic, err := p.Generate(load(t, file))
	must(t, err)
	report, err := traffic.Run(t.Context(), callTime, each)
	must(t, err)
	return report
}

func TestReports(t *testing.T) {
	t.Parallel()
	const api = "sink = { type = 'http', url = 'https://api.invalid/'"
	const shared = "[[shared_limit]]\nname = 's'\nalgorithm = 'leaky_bucket'\nrate = '10/s'\n"
	for _, c := range []struct {
		name, file, flows string
		keys              int
		callTime          time.Duration
		// want has for each route: delivered, dropped, dead-lettered, median and longest wait, peak
		// backlog, and time to drain.
		want string
	}{
		{name: "leaky bucket", file: limited("algorithm = 'leaky_bucket', rate = '10/s'"), flows: "101",
			want: "101 map[] map[] 5s 10s 100 10s"},
		{name: "capacity", file: limited("algorithm = 'leaky_bucket', rate = '10/s', capacity = 21"), flows: "100",
			want: "21 map[] map[overflow:79] 1s 2s 20 2s"},
		{name: "token bucket", file: limited("algorithm = 'token_bucket', rate = '10/s', burst = 60"), flows: "100",
			want: "100 map[] map[] 0s 4s 40 4s"},
		{name: "fixed window", file: limited("algorithm = 'fixed_window', rate = '40/m'"), flows: "100 at 50s",
			want: "100 map[] map[] 10s 1m10s 60 1m10s"},
		{name: "sliding window", file: limited("algorithm = 'sliding_window', rate = '40/m'"), flows: "100 at 50s",
			want: "100 map[] map[] 1m0s 2m0s 60 2m0s"},
		{name: "exactly the rate", file: limited("algorithm = 'leaky_bucket', rate = '4/s', capacity = 1"), flows: "4/s for 1h",
			want: "14400 map[] map[] 0s 0s 0 0s"},
		{name: "a quota for each key", file: limited("algorithm = 'fixed_window', rate = '1000/day', key = '{subject.2}', overflow = 'drop'"),
			flows: "1/s for 2d, 1500 key hot", keys: 3,
			want: "7000 map[overflow:167300] map[] 0s 0s 0 0s"},
		{name: "max_wait", file: route("r", "max_wait = '950ms'\nlimit = [{ algorithm = 'leaky_bucket', rate = '10/s' }]"), flows: "30 every 10s for 20s",
			want: "20 map[] map[expired:40] 400ms 900ms 29 950ms"},
		{name: "cost", file: limited("algorithm = 'token_bucket', rate = '1/s', burst = 5, cost = '{header.N|6}'"), flows: "3",
			want: "0 map[] map[cost_too_high:3] 0s 0s 0 0s"},
		{name: "concurrency", file: route("r", api+", concurrency = 10 }"), flows: "100", callTime: time.Second,
			want: "100 map[] map[] 4s 9s 100 10s"},
		{name: "ordered", file: route("r", "ordered = true\nkey = '{json.user}'"), flows: "12", keys: 4, callTime: time.Second,
			want: "12 map[] map[] 1s 2s 12 3s"},
		{name: "collapse", file: route("r", "collapse = { key = '{json.doc}', wait = '2s' }"), flows: "12", keys: 4,
			want: "4 map[superseded:8] map[] 2s 2s 4 2s"},
		{name: "batches", file: route("r", "limit = [{ algorithm = 'leaky_bucket', rate = '1/s', margin = '0s' }]\n"+api+", batch = { size = 10, wait = '5s' } }"), flows: "35",
			want: "35 map[] map[] 1s 5s 25 5s"},
		{name: "shared limit", file: shared + route("a", "priority = 1\nshared_limits = ['s']") + route("b", "shared_limits = ['s']"), flows: "11",
			want: "11 map[] map[] 500ms 1s 10 1s; 11 map[] map[] 1.6s 2.1s 11 2.1s"},
		{name: "core max_bytes", file: route("r", "source = { type = 'core', subjects = ['r'], max_bytes = '1MiB' }"), flows: "10000",
			want: "2319 map[overflow:7681] map[] 0s 0s 0 0s"}, // Each of these takes 452 bytes.
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			var got []string
			for _, r := range run(t, c.file, pattern(t, c.flows, c.keys), c.callTime, nil).Routes {
				round := func(s Seconds) time.Duration { return time.Duration(s).Round(10 * time.Millisecond) }
				got = append(got, fmt.Sprint(r.Delivered, r.DroppedBy, r.DeadLetteredBy, round(r.Wait.P50), round(r.Wait.Max), r.PeakBacklog, round(r.Drain)))
				if sum(r.Timeline.Published) != r.Delivered+r.Dropped+r.DeadLettered || sum(r.Timeline.Sent) != r.Delivered {
					t.Errorf("the counts do not add up: %+v", r)
				}
			}
			if got := strings.Join(got, "; "); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
		})
	}
}

func sum(counts []int) (total int) {
	for _, n := range counts {
		total += n
	}
	return total
}

func TestTrafficAtAnUnevenRateNeverOverflowsIt(t *testing.T) {
	t.Parallel()
	for _, limit := range []string{"'leaky_bucket', capacity = 1", "'token_bucket', burst = 1", "'fixed_window'", "'sliding_window'"} {
		for _, rate := range []string{"3/s", "7/3s", "11/m"} {
			file := limited("overflow = 'drop', rate = '" + rate + "', algorithm = " + limit)
			if r := run(t, file, pattern(t, rate+" for 10m", 1), 0, nil).Routes[0]; r.Dropped > 0 || r.Delivered == 0 {
				t.Errorf("%s at %s: %d delivered, %d dropped", limit, rate, r.Delivered, r.Dropped)
			}
		}
	}
}

func TestPatternsFitTheTemplates(t *testing.T) {
	t.Parallel()
	for _, keys := range []string{
		"key = '{subject}'",
		"key = '{subject.4}'",
		"key = '{subject.2+}'",
		"key = '{subject.2}'\nsource = { subjects = ['r.a', 'r.b', 'r.c'] }",
		"key = '{subject.1+}'\nsource = { subjects = ['x.*.y'] }",
		"key = '{subject.3}'\nsource = { stream = 'S' }",
		"key = '{header.Tenant|free}'\npriority = '{json.p}'\nsink = { type = 'nats', subject = 'out.{header.tenant}.{subject.5}' }",
		"key = '{json.a.0.b}'\nsink = { type = 'jetstream', subject = 'out.{key}.{json.a.c}' }",
		"limit = [{ algorithm = 'leaky_bucket', rate = '1/s', key = '{json.u}-{header.V}', cost = '{json.n}' }]",
		"key = '{subject.2}'\nsink = { type = 'http', url = 'https://{subject.3}.api.invalid/{json.id}', headers = { A = '${UNSET} {header.B}' }, json = { to = ['{json.x.y}'] } }",
		"key = '{subject.2}'\nsink = { type = 'http', url = '${UNSET}', form = { to = '{json.to}' } }",
	} {
		seen := map[string]int{}
		run(t, route("r", keys), pattern(t, "6", 3), 0, func(o Outcome) {
			if seen[o.Key]++; o.Outcome != delivered {
				t.Errorf("%s\n%+v", keys, o)
			}
		})
		if !slices.Equal(slices.Collect(maps.Values(seen)), []int{2, 2, 2}) {
			t.Errorf("%s\nthe keys were %v", keys, seen)
		}
	}
}

func TestGivenValues(t *testing.T) {
	t.Parallel()
	for name, cost := range map[string]string{"header.tokens": "header.Tokens|1", "json.a.n": "json.a.n", "subject.3": "subject.3", "size": "size"} {
		p := pattern(t, "2", 1)
		p.Values = map[string]string{name: "500"}
		r := run(t, limited("algorithm = 'leaky_bucket', rate = '100/s', cost = '{"+cost+"}'"), p, 0, nil).Routes[0]
		if got := time.Duration(r.Drain).Round(10 * time.Millisecond); got != 5*time.Second {
			t.Errorf("%s: drained in %s", name, got)
		}
	}
}

func TestAGivenAnswerCorrectsTheCost(t *testing.T) {
	t.Parallel()
	file := limited("algorithm = 'token_bucket', rate = '100/s', burst = 500, cost = '{json.n}*500', actual_cost = '{answer.used}'")
	for used, want := range map[string]time.Duration{"": 5 * time.Second, "100": time.Second, "800": 8 * time.Second} {
		p := pattern(t, "2", 1)
		if used != "" {
			p.Values = map[string]string{"answer.used": used}
		}
		if got := time.Duration(run(t, file, p, 0, nil).Routes[0].Drain).Round(200 * time.Millisecond); got != want {
			t.Errorf("with %q used, it drained in %s, want %s", used, got, want)
		}
	}
}

func TestCapture(t *testing.T) {
	t.Parallel()
	const lines = `{"published":"2026-03-01T00:00:02Z","subject":"a.late"}
{"published":"2026-03-01T00:00:00Z","subject":"a.first"}
{"published":"2026-03-01T00:00:00Z","subject":"a.second"}
{"published":"2026-03-01T00:00:01Z","subject":"elsewhere"}`
	routes := load(t, route("a", "limit = [{ algorithm = 'fixed_window', rate = '1/s', overflow = 'drop' }]")+
		route("b", "source = { subjects = ['*.late'] }\nsink = { type = 'nats', subject = 'out.x.{header.To}' }"))
	traffic, err := ReadCapture(t.Context(), strings.NewReader(lines), routes)
	must(t, err)
	var got []string
	report, err := traffic.Run(t.Context(), 0, func(o Outcome) { got = append(got, fmt.Sprint(o.Route, o.Number, " ", cmp.Or(o.Reason, o.Outcome))) })
	must(t, err)
	slices.Sort(got)
	if want := []string{"a1 delivered", "a2 delivered", "a3 overflow", "b1 bad_message"}; !slices.Equal(got, want) || report.Unmatched != 1 || !report.Start.Equal(midnight) {
		t.Errorf("got %q, %d unmatched, from %s", got, report.Unmatched, report.Start)
	}
}

func TestInterrupt(t *testing.T) {
	t.Parallel()
	traffic, err := pattern(t, "1000/s", 1).Generate(load(t, route("r", "")))
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	if _, err := traffic.Run(ctx, 0, func(Outcome) { cancel() }); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func FuzzFlow(f *testing.F) {
	for _, text := range []string{"600 per minute for 1h at 0s key a", "5,000 every 1 minute FOR 2m", "1/month", "0", "9999999999999999999999"} {
		f.Add(text)
	}
	routes := load(f, route("r", ""))
	f.Fuzz(func(t *testing.T, text string) {
		for _, parse := range []func(string, time.Duration) (Flow, error){ParseSteady, ParseBurst} {
			flow, err := parse(text, time.Minute)
			if err != nil {
				continue
			}
			if _, err := (Pattern{Flows: []Flow{flow}}).Generate(routes); err != nil {
				continue
			}
			if n := flow.messages(); n < 1 || flow.time(0) < 0 || flow.time(int64(n)-1) < flow.time(0) || flow.time(int64(n)-1) > flow.at+flow.duration+time.Second {
				t.Errorf("%q gives %+v", text, flow)
			}
		}
	})
}

// BenchmarkMillion simulates a million messages, which come twice as fast as they can leave.
func BenchmarkMillion(b *testing.B) {
	TuneGC()
	const keyed, flood = ", key = '{subject.2}'", "2000/s for 500s"
	for _, c := range []struct {
		name, limit, flows string
		keys               int
	}{
		{"leaky_bucket", "'leaky_bucket', rate = '1000/s'", flood, 1},
		{"token_bucket", "'token_bucket', rate = '1000/s', burst = 100", flood, 1},
		{"fixed_window", "'fixed_window', rate = '1000/s'", flood, 1},
		{"sliding_window", "'sliding_window', rate = '1000/s'", flood, 1},
		{"one_burst", "'leaky_bucket', rate = '1000/s'", "1000000", 1},
		{"overflow", "'leaky_bucket', rate = '1000/s', capacity = 1000", flood, 1},
		{"1000_keys", "'leaky_bucket', rate = '1/s'" + keyed, flood, 1000},
		{"1000_keys_in_json", "'token_bucket', rate = '1/s', burst = 5, key = '{json.user}'", flood, 1000},
		{"1000_daily_quotas", "'fixed_window', rate = '500/day', overflow = 'dead_letter'" + keyed, flood, 1000},
		{"100000_keys", "'leaky_bucket', rate = '1/100s'" + keyed, flood, 100_000},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if r := run(b, limited("algorithm = "+c.limit), pattern(b, c.flows, c.keys), 0, nil); r.Routes[0].Published != 1_000_000 {
					b.Fatalf("%d were published", r.Routes[0].Published)
				}
			}
		})
	}
}
