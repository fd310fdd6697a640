package config

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
	"github.com/shaper/shaper/sources"
)

// TestMain keeps the developer's own variables from changing what the files mean.
func TestMain(m *testing.M) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "NATS_") || strings.HasPrefix(name, "SHAPER_") {
			_ = os.Unsetenv(name)
		}
	}
	m.Run()
}

const small = `[[route]]
name = "api"
[route.source]
subjects = ["jobs.>"]
[[route.limit]]
algorithm = "token_bucket"
rate = "10/s"
burst = 5
[route.sink]
type = "http"
url = "https://api.example.com/v1"
timeout = "5s"
`

// edit returns small with each old text, which must be there, replaced by the one after it.
func edit(t *testing.T, pairs ...string) string {
	t.Helper()
	text := small
	for pair := range slices.Chunk(pairs, 2) {
		if !strings.Contains(text, pair[0]) {
			t.Fatalf("the file has no %q", pair[0])
		}
		text = strings.Replace(text, pair[0], pair[1], 1)
	}
	return text
}

func load(t *testing.T, text string, need Need) *File {
	t.Helper()
	file, err := Parse("my.toml", []byte(text), Options{Need: need})
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, text)
	}
	return file
}

func problems(t *testing.T, text string, need Need) []Problem {
	t.Helper()
	_, err := Parse("my.toml", []byte(text), Options{Need: need})
	bad, ok := errors.AsType[*Error](err)
	if !ok {
		t.Fatalf("got %v, want an *Error, for:\n%.2000s", err, text)
	}
	return bad.Problems
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

func TestDefaults(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	file, err := Load(write(t, filepath.Join(dir, "my.toml"), small), Options{})
	if err != nil {
		t.Fatal(err)
	}
	equal(t, "embedded", file.Embedded, Embedded{Listen: "127.0.0.1:4222", DataDir: filepath.Join(dir, "shaper-data"), Sync: time.Second})
	equal(t, "uses it", file.UsesEmbedded(), true)
	equal(t, "admin", file.Admin, Admin{Listen: "127.0.0.1:8480"})
	equal(t, "log", file.Log, Log{Level: "info"})
	equal(t, "warnings", file.Warnings, nil)
	equal(t, "worker", file.Worker, shaper.Config{
		Namespace: "shaper", DeadLetterMaxBytes: 1 << 30, ShutdownTimeout: 25 * time.Second,
		History: shaper.History{MaxAge: 72 * time.Hour},
		Routes: []shaper.Route{{
			Name: "api", ID: "api",
			Source: sources.JetStream{Subjects: []string{"jobs.>"}, AckWait: 30 * time.Second, CreateStream: true},
			Limits: []shaper.Limit{{
				Config:   algorithms.Config{Kind: algorithms.TokenBucket, Rate: algorithms.Rate{Count: 10, Period: time.Second}, Burst: 5, Margin: algorithms.AutoMargin},
				Overflow: shaper.Wait,
			}},
			Retry: shaper.Retry{Attempts: 12, Backoff: time.Second, MaxBackoff: 5 * time.Minute},
			Sink:  sinks.HTTP{URL: "https://api.example.com/v1", Method: "POST", Timeout: 5 * time.Second, IdempotencyHeader: "Idempotency-Key"},
		}},
	})
}

func TestEveryKindOfKey(t *testing.T) {
	t.Parallel()
	file, err := Load("testdata/full.toml", Options{})
	if err != nil {
		t.Fatal(err)
	}
	rate := func(count int64, period time.Duration) algorithms.Rate {
		return algorithms.Rate{Count: count, Period: period}
	}
	vendor := shaper.Limit{
		Name: "vendor", Shared: true, Overflow: shaper.Wait,
		Config: algorithms.Config{Kind: algorithms.SlidingWindow, Rate: rate(600, time.Minute), Slots: 60, Margin: algorithms.AutoMargin},
	}
	usual := shaper.Retry{Attempts: 12, Backoff: time.Second, MaxBackoff: 5 * time.Minute}
	equal(t, "nats", file.NATS, NATS{URL: "nats://a:4222,nats://b:4222", User: "worker", Password: "open sesame", JSDomain: "hub", InboxPrefix: "_IN.shaper"})
	equal(t, "log", file.Log, Log{Level: "warn", Format: "json"})
	equal(t, "secrets", file.Secrets, []string{"client secret", "open sesame", "pass phrase"})
	equal(t, "warnings", file.Warnings, nil)
	routes := file.Worker.Routes
	file.Worker.Routes = nil
	equal(t, "worker", file.Worker, shaper.Config{
		Namespace: "edge", Domain: "hub", Replicas: 3, DeadLetterMaxAge: 7 * 24 * time.Hour, DeadLetterMaxBytes: 1_500_000_000, ShutdownTimeout: time.Minute,
		History: shaper.History{MaxAge: 72 * time.Hour},
	})
	want := []shaper.Route{{
		Name: "sms", ID: "texts", Key: "{json.to}", Ordered: true, Priority: "-2", MaxWait: time.Hour, DropExpired: true, Results: "done.{subject.2}",
		Source: sources.JetStream{Subjects: []string{"mms.*", "sms.>"}, Stream: "TEXTS", Deliver: sources.DeliverNew, AckWait: time.Minute},
		Limits: []shaper.Limit{{
			Name: "smooth", Key: "{subject.2}", Cost: "{header.Parts|1}", Overflow: shaper.DeadLetter,
			Config:    algorithms.Config{Kind: algorithms.LeakyBucket, Rate: rate(10, time.Second), Capacity: 1000, Warmup: 4 * time.Second},
			Overrides: map[string]shaper.Override{"Acme": {Rate: rate(50, time.Second)}, "42": {Capacity: 7}},
		}, {
			Cost: "2", Overflow: shaper.Drop,
			Config: algorithms.Config{Kind: algorithms.FixedWindow, Rate: algorithms.Rate{Count: 10_000, Months: 1}, Timezone: "Europe/Berlin", Margin: time.Second},
		}, vendor},
		Retry: shaper.Retry{Attempts: 3, Backoff: 10 * time.Minute, MaxBackoff: 10 * time.Minute},
		Sink: sinks.HTTP{
			URL: "https://{subject.2}.example.com/send", Method: "PUT", Timeout: time.Minute, Concurrency: 8, ConcurrencyPerKey: 2,
			Headers: map[string]string{"X-API.Version": "2"}, ForwardHeaders: []string{}, NoIdempotencyHeader: true, ThrottleRoute: true,
			BasicAuth: &sinks.BasicAuth{User: "me", Password: "pass phrase"}, Secrets: []string{"pass phrase"},
			Form: map[string]string{"To": "{json.to}", "Body.Text": "{json.text}", "Media.URL": ""},
			Rules: []sinks.Rule{
				{Status: []int{200}, JSON: "ok", Equals: false, Outcome: shaper.Rejected},
				{BodyContains: "slow down", Outcome: shaper.Throttled},
				{Error: sinks.Timeout, Outcome: shaper.Dropped},
			},
		},
	}, {
		Name: "embed", ID: "embed", Retry: usual,
		Source: sources.JetStream{Stream: "DOCS", Consumer: "mine", AckWait: 30 * time.Second},
		Limits: []shaper.Limit{{
			Overflow: shaper.Wait,
			Config:   algorithms.Config{Kind: algorithms.FixedWindow, Rate: rate(20, 10*time.Second), FromFirstMessage: true, Margin: algorithms.AutoMargin},
		}},
		Sink: sinks.HTTP{
			URL: "https://api.example.com/embed", Method: "POST", Timeout: time.Minute, IdempotencyHeader: "Idempotency-Key",
			OAuth2:  &sinks.OAuth2{TokenURL: "https://id.example.com/token", ClientID: "shaper", ClientSecret: "client secret", Scopes: []string{"write"}},
			Secrets: []string{"client secret"},
			JSON:    map[string]any{"Text": "{json.text}", "a.b": int64(1000), "c": map[string]any{"d": []any{true, 0.5, "{size}"}}},
			Batch:   sinks.Batch{Size: 100, Wait: time.Second, Wrap: "inputs"},
		},
	}, {
		Name: "events", ID: "events", Retry: usual, Limits: []shaper.Limit{vendor},
		Source: sources.Core{Subjects: []string{"events.>"}, MaxBytes: 64 << 20},
		Sink:   sinks.NATS{Subject: "smooth.{subject}"},
	}, {
		Name: "copy", ID: "copy", Retry: usual,
		Source: sources.JetStream{Subjects: []string{"in.>"}, AckWait: 30 * time.Second},
		Limits: []shaper.Limit{{Overflow: shaper.Wait, Config: algorithms.Config{Kind: algorithms.LeakyBucket, Rate: rate(1, 2*time.Second)}}},
		Sink:   sinks.JetStream{Subject: "out.{subject.2+}"},
	}}
	equal(t, "routes", len(routes), len(want))
	for i := range want {
		equal(t, want[i].Name, routes[i], want[i])
	}
}

func TestSpellingsMeanTheSame(t *testing.T) {
	t.Parallel()
	want := load(t, small, NeedAll)
	for name, text := range map[string]string{
		"byte order mark": "\uFEFF" + small,
		"CRLF":            strings.ReplaceAll(small, "\n", "\r\n"),
		"no last newline": strings.TrimSpace(small),
		"words":           edit(t, "token_bucket", "Token-Bucket", `"http"`, `"HTTP"`, "10/s", "10 per Second", `"5s"`, `"5000ms"`),
		"variables":       edit(t, "10/s", "${NOT_SET:-10}/s", "= 5", `= "${NOT_SET:-5}"`),
		"hexadecimal":     edit(t, "= 5", "= 0x5"),
		"stated defaults": edit(t, `"api"`, "'api'\nid = 'api'\npriority = 0\nordered = false\nkey = ''", "burst", "overflow = 'WAIT'\nburst", "timeout", "method = 'post'\ntimeout"),
		"inline": `route = [{ name = "api", source = { subjects = ["jobs.>"] }, limit = [{ algorithm = "token_bucket", rate = "10/s", burst = 5 }],
			sink = { type = "http", url = "https://api.example.com/v1", timeout = "5s" } }]`,
		"dotted": `[[route]]
			sink.timeout = "5s"
			sink.type = "http"
			name = "api"
			"sink".url = "https://api.example.com/v1"
			source.subjects = ["jobs.>", "jobs.a"]
			limit = [{ algorithm = "token_bucket", rate = "10/s", burst = 5 }]`,
	} {
		got := load(t, text, NeedAll)
		equal(t, name, got.Worker, want.Worker)
		equal(t, name, got.Summaries, want.Summaries)
		equal(t, name, got.Warnings, nil)
	}
}

func TestSizes(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]int64{
		"1": 1, "512 b": 512, "256MiB": 256 << 20, "1 GB": 1e9, "1.5gib": 3 << 29, "64Mi": 64 << 20, "2k": 2000, "1TiB": 1 << 40,
		"": 0, "0": 0, "0.1": 0, "-1MB": 0, "1,5 GB": 0, "MB": 0, "1 PB": 0, "9999999TiB": 0, "1iB": 0,
	} {
		got, err := parseSize(text)
		if got != want || (err != nil) != (want == 0) {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
		if back, _ := parseSize(strings.TrimSuffix(formatSize(want), "ytes")); back != want {
			t.Errorf("%d is written as %q", want, formatSize(want))
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(small)
	for _, path := range []string{"testdata/full.toml", "../../config.example.toml"} {
		text, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(string(text))
	}
	for _, c := range mistakes {
		f.Add(strings.Replace(small, c.old, c.new, 1))
	}
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(text, "file:") || strings.Contains(text, "tls_") || strings.Contains(text, "creds") || strings.Contains(text, "nkey") {
			t.Skip("it could name any file on this machine")
		}
		checkAnyText(t, filepath.Join(dir, "my.toml"), text)
	})
}

// checkAnyText requires that text is either refused with its lines, or gives routes that can run.
func checkAnyText(t *testing.T, path, text string) {
	t.Helper()
	_, _ = Parse(path, []byte(text), Options{Need: NeedNothing})
	file, err := Parse(path, []byte(text), Options{})
	if bad, ok := errors.AsType[*Error](err); ok {
		for _, p := range bad.Problems {
			if p.Cause == "" || strings.Contains(p.Cause, "%!") && !strings.Contains(text, "%") || p.Line > strings.Count(text, "\n")+1 {
				t.Fatalf("malformed problem %q, for:\n%s", p, text)
			}
		}
		return
	}
	again, _ := Parse(path, []byte(text), Options{})
	equal(t, "a second load", again, file)
	for _, route := range file.Worker.Routes {
		err := route.Sink.(interface{ Validate() error }).Validate()
		for _, limit := range route.Limits {
			_, refused := algorithms.New(limit.Config)
			err = errors.Join(err, refused)
		}
		if err != nil {
			t.Fatalf("accepted a route that cannot run: %v, in:\n%s", err, text)
		}
	}
}

// Each key in turn gets each type of value, or is left out.
func TestAnyValueAnywhere(t *testing.T) {
	t.Parallel()
	text, err := os.ReadFile("testdata/full.toml")
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(string(text), "\n")
	for i, line := range lines {
		name, _, ok := strings.Cut(line, " = ")
		checkAnyText(t, "my.toml", strings.Join(slices.Delete(slices.Clone(lines), i, i+1), "\n"))
		if !ok {
			continue
		}
		for _, value := range []string{`""`, `"${NOT_SET}"`, `0`, `2.5`, `[[], 1]`, `{}`, `[{}]`} {
			checkAnyText(t, "my.toml", strings.Join(slices.Replace(slices.Clone(lines), i, i+1, name+" = "+value), "\n"))
		}
	}
}
