package config

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const (
	name     = `name = "api"`
	subjects = `subjects = ["jobs.>"]`
	bucket   = "algorithm = \"token_bucket\"\nrate = \"10/s\"\nburst = 5"
	leaky    = "algorithm = \"leaky_bucket\"\nrate = \"10/s\""
	httpSink = "type = \"http\"\nurl = \"https://api.example.com/v1\"\ntimeout = \"5s\""
	timeout  = `timeout = "5s"`
	top      = "[[route]]"
	rule     = timeout + "\n[[route.sink.rule]]\n"
	override = "burst = 5\nkey = '{size}'\n[[route.limit.override]]\n"
	vendor   = "[[shared_limit]]\nname = 'vendor'\n" + leaky + "\n"
)

type change struct{ old, new, want string }

// Each mistake in small must give exactly one error, which want matches from its line on.
var mistakes = []change{
	// Syntax.
	{name, `name = "api`, `2: basic strings`},
	{name, `name = “api”`, `2: .*curly quotes`},
	{name, `name = "api”`, `2: .*curly quotes`},
	{name, "name\u00a0= 'api'", `2: .*no-break space`},
	{name, `name: api`, `2: .*not YAML`},
	{top, "```toml", `1: .*Markdown`},
	{name, `// name`, `2: .*starts with #`},
	{name, "name = 'caf\xe9'", `2: .*UTF-8`},
	{name, name + "\nordered = True", `3: .*true or false`},
	{name, name + "\n" + name, `3: "name" is already set on line 2`},
	{`"5s"`, `5s`, `12: .*need quotes`},
	{`"10/s"`, `10/s`, `7: .*need quotes`},
	{"burst = 5", "burst = 5,000", `8: .*without commas`},
	{"burst = 5", "burst =", `8: .*give the key a value`},
	{timeout, `tls_ca = "C:\Users\me"`, `12: .*backslash`},
	{timeout, `headers = { "A": "b" }`, `12: .*not a colon`},
	{top, "[\x00[\x00", `1: .*UTF-16`},
	{top, "[route]", `1: .*write \[\[route\]\]`},
	{"[[route.limit]]", "[route.limit]", `5: .*write \[\[route.limit\]\]`},
	{"burst = 5", "burst = 5\n[route.limit]", `9: .*two brackets`},
	{"[route.sink]", "[[route.sink]]", `9: .*single brackets`},
	{timeout, timeout + "\n[route.source]", `13: .*each route starts with`},

	// Keys and types.
	{"burst", "brust", `8: .*"brust".*did you mean "burst"`},
	{"burst", "Burst", `8: .*did you mean "burst"`},
	{"algorithm", "algoritm", `6: .*did you mean "algorithm"`}, //nolint:misspell // The slip is what is tested.
	{"subjects", "subject", `4: .*did you mean "subjects"`},
	{top, "[[routes]]", `1: .*did you mean "route"`},
	{"[route.sink]", "[sink]", `9: .*belongs in \[\[route\]\]`},
	{subjects, subjects + "\nordered = true", `5: .*belongs in \[\[route\]\]`},
	{timeout, "colour = 1", `12: .*the keys here are type, `},
	{name, "", `1: \[\[route\]\] needs name`},
	{"burst = 5", "", `5: .*needs burst`},
	{`type = "http"`, "", `9: .*needs type: http, nats, jetstream or file`},
	{"[route.sink]\n" + httpSink, "", `1: .*needs \[route.sink\]`},
	{subjects, "", `3: .*needs subjects`},
	{subjects, "subjects = []", `3: .*needs subjects`},
	{small, "# nothing", ` the file has no \[\[route\]\]`},
	{"token_bucket", "token_buckt", `6: .*did you mean "token_bucket"`},
	{"token_bucket", "sliding_window", `8: burst: does not apply to algorithm "sliding_window"`},
	{subjects, subjects + "\nmax_bytes = '1MB'", `5: max_bytes: .*type = "core"`},
	{"burst = 5", "burst = 2.5", `8: burst: .*whole number, not 2.5`},
	{"burst = 5", `burst = "5"`, `8: burst: .*no quotes`},
	{"burst = 5", "burst = 99999999999999999999", `8: burst: .*out of range`},
	{`"10/s"`, `10`, `7: rate: .*"10/s"`},
	{`"5s"`, `5`, `12: timeout: .*"5s"`},
	{`"5s"`, `"5"`, `12: timeout: .*unit`},
	{`["jobs.>"]`, `"jobs.>"`, `4: subjects: .*write subjects = \["jobs.>"\]`},
	{`["jobs.>"]`, "[\n'a',\n'jobs.>.x',\n]", `6: subjects: "jobs.>.x" is not valid`},
	{`"api"`, `"my api"`, `2: name: .*1 to 64`},
	{top, "nats = 'nats://localhost'\n" + top, `1: nats: must be a table`},

	// Zero never means unlimited.
	{"10/s", "0/s", `7: rate: .*zero`},
	{"burst = 5", "burst = 0", `8: burst: .*at least 1`},
	{"burst = 5", "burst = 5\ncost = 0", `9: cost: .*at least 1`},
	{bucket, leaky + "\ncapacity = 0", `8: capacity: .*at least 1`},
	{name, name + "\nmax_wait = '0s'", `3: max_wait: .*above zero`},
	{timeout, `body = '{{"a":{{"b":{body}}}'`, `12: body: .*not be valid JSON`},
	{timeout, `rule = [{ items = "errors", outcome = "drop" }]`, `12: items: .*item_index`},
	{timeout, "concurrency = 0", `12: concurrency: .*at least 1`},
	{top, "dead_letter.max_bytes = 0\n" + top, `1: max_bytes: .*above zero`},

	// Variables and templates.
	{"/v1", "/${NOT_SET}", `11: url: .*NOT_SET is not set`},
	{"/v1", "/${json.id}", `11: url: .*\$\$\{`},
	{"/v1", "/${file:no/such}", `11: url: cannot read .*such`},
	{"/v1", "/{subjet}", `11: url: .*did you mean \{subject\}`},
	{"api.example.com", "{header.Host}", `11: url: .*choose the host`},
	{timeout, "[route.sink.json]\na.b = ['{jsn.x}']", `13: json.a.b: .*\{json.x\}`},
	{timeout, "json = { a = nan }", `12: json.a: JSON has no number`},
	{name, name + "\nkey = 'a{key}'", `3: key: .*\{key\}`},
	{name, name + "\npriority = 'high'", `3: priority: .*neither`},

	// Limits.
	{"10/s", "10/month", `7: rate: .*fixed_window`},
	{"burst = 5", "burst = 5\ncost = '2*3'", `9: cost: 6 can never leave`},
	{"burst = 5", "burst = 5\ncost = '{size} - 1'", `9: cost: .*each term is a number`},
	{"burst = 5", "burst = 5\ncost = '{answer.n}'", `9: cost: .*only actual_cost`},
	{"burst = 5", "burst = 5\nactual_cost = '{json.n}'", `9: actual_cost: .*the answer's body`},
	{"burst = 5", "burst = 5\ncost = 6", `9: cost: 6 can never leave`},
	{bucket, "algorithm = 'fixed_window'\nrate = '1/day'\ntimezone = 'Berlin'", `8: timezone: "Berlin"`},
	{bucket, "algorithm = 'fixed_window'\nrate = '1/s'\nmargin = '1s'", `8: margin: .*half`},
	{bucket, leaky + "\noverflow = 'drop'", `8: overflow: .*capacity`},
	{"burst = 5\n[route.sink]", "burst = 5\noverflow = 'drop'\n[route.sink]\nbatch.size = 5", `9: overflow: .*batch can only`},
	{bucket + "\n[route.sink]", leaky + "\ncapacity = 9\n[route.sink]\nbatch.size = 5", `8: capacity: .*batch can only wait`},
	{"burst = 5", "burst = 5\n[[route.limit.override]]\nkey = 'a'\nburst = 1", `9: .*the limit has none`},
	{"burst = 5", override + "key = 'a'", `10: .*needs a rate`},
	{"burst = 5", override + "key = 'a'\ncapacity = 1", `12: capacity: does not apply`},
	{"burst = 5", override + "key = 'a'\nrate = '1/month'", `12: rate: .*fixed_window`},
	{"burst = 5", override + "key = 'a'\nburst = 1\n[[route.limit.override]]\nkey = 'a'\nburst = 2", `14: key: .*on line 11`},
	{"burst = 5", "burst = 5\nname = 'a'\n[[route.limit]]\nname = 'a'\n" + leaky, `11: name: .*on line 9`},
	{top, vendor + top + "\nshared_limits = ['vendr']", `6: .*did you mean "vendor"`},
	{top, vendor + top + "\nshared_limits = ['vendor', 'vendor']", `6: shared_limits: .*already`},
	{top, vendor + vendor + top, `6: name: .*on line 2`},
	{top, vendor + "capacity = 5\noverflow = 'drop'\n" + top, `6: overflow: a shared limit can only`},
	{top, "[[shared_limit]]\n" + leaky + "\n" + top + "\nshared_limits = ['vendor']", `1: .*needs a name`},

	// Routes and subjects.
	{"[route.source]", "[route.source]\nstream = '" + strings.Repeat("a", 256) + "'", `4: stream: .*at most 255`},
	{small, small + small, `14: name: "api" is already the route on line 2`},
	{small, small + strings.Replace(small, name, "name = 'b'\nid = 'api'", 1), `15: id: .*on line 2`},
	{name, name + "\nretry = { backoff = '2s', max_backoff = '1s' }", `3: max_backoff: .*shorter`},
	{"jobs.>", ">", `4: subjects: .*shaper's own`},
	{"jobs.>", "shaper.>", `4: subjects: .*shaper's own`},
	{"jobs.>", "shaper.dead.*", `4: subjects: .*go round without end`},
	{"jobs.>", "shaper.dead.api", `4: subjects: .*go round without end`},
	{httpSink, "type = 'nats'\nsubject = 'shaper.dead.{subject.2}'", `11: subject: .*shaper's own`},
	{httpSink, "type = 'nats'\nsubject = 'jobs.done'", `11: subject: .*feeds the route's own`},
	{httpSink, "type = 'jetstream'\nsubject = '{subject}'", `11: subject: .*feeds the route's own`},
	{httpSink, "type = 'nats'\nsubject = '{subject.1}.{header.To}'", `11: subject: .*feeds the route's own`},
	{timeout, "results = '{subject}.done'", `12: results: .*feeds the route's own`},
	{timeout, "results = 'b.{subject.2}'\n" + top + "\nname = 'b'\nsource.subjects = ['b.*']\nsink = { type = 'nats', subject = 'jobs.x' }", `16: subject: .*feeds route "api"`},

	// Sinks.
	{timeout, "form.a = 'b'\njson.a = 'b'", `13: json: form and json cannot both`},
	{timeout, "headers.authorization = 'x'\nbasic_auth.user = 'me'", `13: basic_auth: .*cannot both`},
	{timeout, "headers.A = 'x'\nheaders.a = 'y'", `13: headers.a: is already set on line 12`},
	{timeout, "headers.'A b' = 'x'", `12: headers."A b": .*not valid`},
	{timeout, "headers.Content-Length = '1'", `12: .*not a header that can be set`},
	{timeout, "oauth2 = { token_url = 'id.example.com', client_id = 'a', client_secret = 'b' }", `12: token_url: .*https://`},
	{timeout, "tls_ca = 'testdata/full.toml'", `12: tls_ca: .*no certificate`},
	{timeout, "tls_cert = 'testdata/full.toml'", `12: tls_cert: needs tls_key`},
	{timeout, "tls_key = '-----BEGIN PRIVATE KEY-----'", `12: tls_key: .*not its content`},
	{timeout, rule + "outcome = 'retry'", `13: rule: needs something to match`},
	{timeout, rule + "outcome = 'retry'\nstatus = 500", `15: status: .*status = \[500\]`},
	{timeout, rule + "outcome = 'retry'\nstatus = [5]", `15: status: .*at least 100`},
	{timeout, rule + "outcome = 'retry'\nstatus = ['5*']", `15: status: .*"5xx"`},
	{timeout, rule + "outcome = 'retry'\nstatus = ['504-500']", `15: status: .*a range`},
	{timeout, rule + "outcome = 'retry'\njson = '$..code'\nequals = 1", `15: json: .*empty name`},
	{httpSink, "type = 'file'\npath = 'out/'", `11: path: names a folder`},
	{"jobs.>", "*.jobs", `4: subjects: no stream can be created`},
	{timeout, rule + "outcome = 'retry'\njson = 'ok'", `15: json: needs equals`},
	{timeout, rule + "outcome = 'retry'\nstatus = [500]\nerror = 'timeout'", `16: error: .*never match`},

	// The single tables.
	{top, "embedded.listen = ':4222'\n" + top, `1: listen: .*needs a token`},
	{top, "admin.listen = 8480\n" + top, `1: listen: .*"127.0.0.1:8480"`},
	{top, "admin.listen = '127.0.0.1:4222'\n" + top, `1: listen: .*cannot both`},
	{top, "nats.replicas = 3\n" + top, `1: replicas: the embedded server`},
	{top, "nats.url = 'http://localhost'\n" + top, `1: url: .*nats://`},
	{top, "nats = { url = 'a', user = 'b', token = 'c' }\n" + top, `1: token: .*one way to log in`},
}

func TestOneMistakeGivesOneError(t *testing.T) {
	t.Parallel()
	for _, c := range mistakes {
		got := problems(t, edit(t, c.old, c.new), NeedAll)
		if len(got) != 1 || !regexp.MustCompile(`^my\.toml:`+c.want).MatchString(got[0].String()) {
			t.Errorf("%q: want only /%s/, got:\n%v", c.new, c.want, &Error{Problems: got})
		}
	}
}

func TestAllErrorsComeAtOnceInLineOrder(t *testing.T) {
	t.Parallel()
	var lines []int
	for _, p := range problems(t, edit(t, name, "", "jobs.>", ">", "10/s", "0/s", "burst", "brust", `"5s"`, "5")+"[log]\nlevel = 'loud'", NeedAll) {
		lines = append(lines, p.Line)
	}
	equal(t, "lines", lines, []int{1, 4, 7, 8, 12, 14})
	twoRoutes := edit(t, "burst", "brust") + edit(t, `"api"`, `"other"`, "burst = 5", "")
	equal(t, "a slip in one route and a gap in another", len(problems(t, twoRoutes, NeedAll)), 2)
}

func TestWarnings(t *testing.T) {
	t.Parallel()
	for _, c := range []change{
		{"burst = 5", "burst = 5\nkey = 'customer'", `9: key: .*same for every message`},
		{name + "\n[route.source]\n" + subjects + "\n[[route.limit]]", name + "\nordered = true\nsource." + subjects + "\n[[route.limit]]\nkey = '{size}'", `3: ordered: .*one line`},
		{name, name + "\nexpired = 'drop'", `3: expired: .*max_wait`},
		{"[[route.limit]]\n" + bucket, "", `1: route: has no limit`},
		{top, vendor + top, `1: shared_limit: no route lists`},
		{"burst = 5", override + "key = 'a*'\nburst = 1", `11: key: .*exactly`},
		{httpSink, "type = 'nats'\nsubject = '{header.To}.x'", `11: subject: for some messages`},
		{subjects, subjects + "\nconsumer = 'c'\ndeliver = 'new'", `6: deliver: has no effect`},
		{timeout, "concurrency_per_key = 65\nconcurrency = 64", `12: concurrency_per_key: .*no effect`},
		{timeout, "form = {}", `12: form: .*no effect`},
		{top, "nats.token = 'secret'\n" + top, `1: token: is not used`},
		{top, "nats.url = 'a'\nembedded.sync = 'always'\n" + top, `2: embedded: is not used`},
		{"jobs.>\"]", ">\"]\nstream = 'JOBS'", `4: subjects: no stream can be created`},
		{small, "nats.url = 'a'\n" + strings.Replace(small, "jobs.>\"]", ">\"]\nstream = 'JOBS'", 1), ``},
		{small, strings.Replace(small, name, name+"\nmax_wait = '1s'", 1) + "batch.size = 5", `3: max_wait: .*batch`},
		{"jobs.>", "a,b", `4: subjects: .*one subject`},
		{timeout, "headers.A = 'Bearer ${file:testdata/empty}'", `12: headers.A: .*is empty`},
		{"jobs.>", "shaper.jobs.>", ``},
		{timeout, "results = 'done.{subject}'", ``},
	} {
		got := load(t, edit(t, c.old, c.new), NeedAll).Warnings
		if len(got) != min(len(c.want), 1) || c.want != "" && !regexp.MustCompile(`^my\.toml:`+c.want).MatchString(got[0].String()) {
			t.Errorf("%q: want only /%s/, got %v", c.new, c.want, got)
		}
	}
}

func TestBounds(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	write(t, filepath.Join(dir, "large"), strings.Repeat("x", maxNamedFile))
	write(t, filepath.Join(dir, "larger"), strings.Repeat("x", maxNamedFile+1))
	var unknown strings.Builder
	for i := range 10_000 {
		fmt.Fprintf(&unknown, "key%d = 1\n", i)
	}
	for _, c := range []struct{ text, want string }{
		{small + strings.Repeat("#", maxFile), "larger than the limit of 4 MiB"},
		{"a = " + strings.Repeat("[", 33) + strings.Repeat("]", 33), "at most 32 deep"},
		{"a = " + strings.Repeat("[", 100_000), "nested"},
		{"a = " + strings.Repeat("{a=", 40) + "1" + strings.Repeat("}", 40), "at most 32 deep"},
		{"[" + strings.Repeat("a.", 100_000) + "a]", "at most 32 deep"},
		{strings.Repeat("[[route]]\n", 10_001), "at most 10000"},
		{"a = [" + strings.Repeat("1,", maxValues) + "]", "at most 500000 values"},
		{strings.Repeat(edit(t, `"jobs.>"`, strings.Repeat("'a',", 250)), 81), "at most 20000"},
		{small + unknown.String(), "only the first 100 errors"},
		{edit(t, "/v1", "/${file:larger}"), "larger than the limit of 1 MiB"},
		{edit(t, "/v1", strings.Repeat("/${file:large}", 1000)), "at most 16 MiB"},
	} {
		if _, err := Load(write(t, filepath.Join(dir, "my.toml"), c.text), Options{}); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.40q: want %q, got %.300v", c.text, c.want, err)
		}
	}
}
