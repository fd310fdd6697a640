package config

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/shaper/shaper/internal/config/recipes"
	"github.com/shaper/shaper/sinks"
)

func TestOtherToolsSpellingsArePointedOut(t *testing.T) {
	t.Parallel()
	header := func(value string) string { return "headers.A = '" + value + "'" }
	matching := func(keys string) string { return rule + "outcome = 'retry'\n" + keys }
	var cases []change
	add := func(old, want string, spell func(string) string, texts ...string) {
		for _, text := range texts {
			cases = append(cases, change{old, spell(text), want})
		}
	}
	same := func(text string) string { return text }
	add(timeout, `write \$\{NAME\}`, header, "Bearer $API_TOKEN", "$(cat token)", "%API_TOKEN%", "env:API_TOKEN", "Bearer <your token>")
	add(timeout, `single braces`, header, "{{ json.depot }}", "{{.x}}", "a {{name}}", `{{ index . "x" }}`, "{json.a} {{ .b }}", "$.user.id")
	add(timeout, `named exactly`, header, "{json.a.*}", "{json.a[-1]}", "{json.a | upper}", "{header.X-*}")
	add(timeout, `no filters`, header, "{json.a|upper}", "{json.a||x}")
	add(timeout, ``, header, "$5", "{json.a[0]}", `{json."a.b"|x}`, `{{"a":{json.a}}}`, "{{{json.a}}}", "mutation($id: ID) {{ job {{ id }} }}", "Ann <ann@example.com>")
	add("/v1", `plain text|not sent`, same, "/users/:id", "/bot<token>/send", "/post?channel=#general")
	add("/v1", ``, same, "/a?$filter=x", "/caf%C3%A9TE%20x", "/model:generate", "/{json.a|#}")
	add("jobs.>", `matched exactly`, same, "jobs.#", "jobs/+/x", "jobs.(a|b)", "jobs.[ab]", "!jobs.x", "jobs.{a}")
	add("jobs.>", ``, same, "$KV.orders.>", "sms.+15550100")
	add(timeout, `not a pattern`, same, "forward_headers = ['X-*']", "forward_headers = ['*']")
	add(timeout, `not a template`, same, "batch = { size = 2, wrap = '{subject.2}' }")
	add(timeout, `only values`, same, "json = { '{json.k}' = 1 }", "form = { '${NAME}' = 'a' }")
	add("burst = 5", `matched exactly`, func(key string) string { return override + "key = '" + key + "'\nburst = 1" }, "^vip", "vip.+", "a|b", "t[0-9]", "eu.>", "/vip/")
	add("burst = 5", ``, func(key string) string { return override + "key = '" + key + "'\nburst = 1" }, "ann@example.com", "+15550100", "eu.acme")
	add(timeout, `exactly`, matching, "body_contains = 'rate.*limit'", "json = 'code'\nequals = '>= 400'", "json = 'errors.*.code'\nequals = 1", "json = '/code'\nequals = 1")
	add(timeout, ``, matching, "body_contains = '\"errors\":[{'", "json = '$.errors[*].code'\nequals = 1")
	add(httpSink, `one fixed file`, same, "type = 'file'\npath = 'out-%Y.jsonl'")
	for _, c := range cases {
		got := load(t, edit(t, c.old, c.new), NeedAll).Warnings
		if len(got) != min(len(c.want), 1) || c.want != "" && !regexp.MustCompile(c.want).MatchString(got[0].Cause) {
			t.Errorf("%s: want only /%s/, got %v", c.new, c.want, got)
		}
	}
}

func TestAWarningQuotesNoPassword(t *testing.T) {
	t.Parallel()
	got := load(t, edit(t, timeout, "basic_auth = { user = 'me', password = 'pa$SWORD' }"), NeedAll).Warnings
	if len(got) != 1 || strings.Contains(got[0].Cause, "SWORD") {
		t.Errorf("got %v", got)
	}
}

func TestRecipesHaveNoWarnings(t *testing.T) {
	t.Parallel()
	for _, name := range recipes.Names() {
		text, _ := recipes.Text(name)
		equal(t, name, load(t, string(text), NeedNothing).Warnings, nil)
	}
}

func TestStatusClassesAndRanges(t *testing.T) {
	t.Parallel()
	file := load(t, edit(t, timeout, rule+"outcome = 'retry'\nstatus = [404, '409', '42X', '301 - 302', '5xx']"), NeedAll)
	got := file.Worker.Routes[0].Sink.(sinks.HTTP).Rules[0].Status
	equal(t, "the first", got[:15], []int{404, 409, 420, 421, 422, 423, 424, 425, 426, 427, 428, 429, 301, 302, 500})
	equal(t, "the last", got[113:], []int{599})
}

func TestSyntaxErrorInAValueHidesNoOthers(t *testing.T) {
	t.Parallel()
	lines := func(text string) (lines []int) {
		for _, p := range problems(t, text, NeedAll) {
			lines = append(lines, p.Line)
		}
		return lines
	}
	equal(t, "three kinds", lines(edit(t, `"api"`, `"api`, `"10/s"`, "10/s", "burst", "brust", `"5s"`, "5")), []int{2, 7, 8, 12})
	equal(t, "in a list of several lines", lines(edit(t, `["jobs.>"]`, "[jobs,\n'b',\n]", "burst", "brust")), []int{4})
	equal(t, "a list that is not closed", lines(edit(t, `["jobs.>"]`, "['a'\nstream = 'B'")), []int{5})
}

func TestUTF16(t *testing.T) {
	t.Parallel()
	text, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(small, "\n", "\r\n"))
	equal(t, "encoding", err, nil)
	equal(t, "worker", load(t, text, NeedAll).Worker, load(t, small, NeedAll).Worker)
}

func TestRoutesOfOneStream(t *testing.T) {
	t.Parallel()
	var routes strings.Builder
	for i := range maxRoutesPerStream {
		routes.WriteString(edit(t, `"api"`, fmt.Sprintf(`"r%d"`, i)))
	}
	equal(t, "at the limit", load(t, routes.String(), NeedAll).Warnings, nil)
	_, err := Load(write(t, filepath.Join(t.TempDir(), "my.toml"), routes.String()+small), Options{})
	if err == nil || !strings.Contains(err.Error(), "at most 1000 routes") {
		t.Errorf("past the limit: got %v", err)
	}
	load(t, routes.String()+edit(t, subjects, "stream = 'MORE'\nsubjects = ['more.>']"), NeedAll)
}
