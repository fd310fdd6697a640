package template_test

import (
	"encoding/json"
	"net/url"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
)

func sample() *message.Message {
	return &message.Message{
		Subject: "sms.eu.acme",
		Key:     "k1",
		Header:  map[string][]string{"Tenant": {"t1"}, "Empty": {""}},
		Body:    []byte(`{"n":1.50,"big":12345678901234567890,"s":"a\"b","no":null,"ok":true,"list":[{"id":7}],"*":"star","#":"hash","@this":"at"}`),
	}
}

// render returns the text, or the error after "!".
func render(text string, use template.Use, m *message.Message) string {
	t, err := template.Parse(text, use)
	if err == nil {
		text, err = t.Render(m)
	}
	if err != nil {
		return "!" + err.Error()
	}
	return text
}

func expect(t *testing.T, what, got, want string) {
	t.Helper()
	if cause, isErr := strings.CutPrefix(want, "!"); got != want && (!isErr || !strings.HasPrefix(got, "!") || !strings.Contains(got, cause)) {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func TestPlaceholders(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"":                                "",
		"{subject}":                       "sms.eu.acme",
		"{subject.2}/{subject.2+}":        "eu/eu.acme",
		"{subject.4}":                     "!{subject.4} has no value",
		"{subject.4+|none}":               "none",
		"{header.tENANT}{header.Empty|x}": "t1",
		"{header.Plan|a|b}":               "a|b",
		"{header.Plan}":                   "!{header.Plan} has no value",
		"{json.n} {json.big} {json.ok}":   "1.50 12345678901234567890 true",
		"{json.s}{json.list.0.id}":        `a"b7`,
		"{json.list}":                     `[{"id":7}]`,
		"{json.list[0].id}{json['n']}":    "71.50",
		"{json.list[*].id}":               "!many values",
		"{$.n}":                           "!did you mean {json.n}?",
		"{.n}":                            "!did you mean {json.n}?",
		"{json.no}":                       "!null",
		"{json.*}{json.#}{json.@this}":    "starhashat",
		"{json.list.#}":                   "!no value",
		"{json.o?}":                       "!no value",
		"{key}:{size}":                    "k1:121",
		"{{key} {{key}} {{{key}}}":        "{key} {key} {k1}",
		"{subjet.2}":                      "!did you mean {subject.2}?",
		"{Header.X}":                      "!did you mean {header.X}?",
		"{body.to}":                       "!did you mean {json.to}?",
		"{kye}":                           "!did you mean {key}?",
		"{tenant}":                        "!unknown placeholder {tenant}: use",
		"{subject.0}":                     "!counted from 1",
		"{json}":                          "!{json.path.to.field}",
		"{size.1}":                        "!write {size}",
		"{key":                            "!not closed",
		`{"a":1}`:                         "!write {{",
	} {
		expect(t, text, render(text, template.Text, sample()), want)
	}
}

func TestOnlyValidJSONHasValues(t *testing.T) {
	t.Parallel()
	for body, want := range map[string]string{
		`{"a":1`:   "!not valid JSON",
		`{"a":1}x`: "!not valid JSON",
		``:         "!not valid JSON",
		`{"a":1,"b":` + strings.Repeat("[", 1<<20):          "!nested more than",
		`{"a":1,"b":"\"` + strings.Repeat("[", 9999) + `"}`: "1",
	} {
		expect(t, body[:min(len(body), 20)], render("{json.a}", template.Text, &message.Message{Body: []byte(body)}), want)
	}
}

func TestValuesStayData(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		use             template.Use
		text, key, want string
	}{
		{template.URL, "https://h/{key}?q={key}", "a/b?c&d #", "https://h/a%2Fb%3Fc&d%20%23?q=a%2Fb%3Fc%26d+%23"},
		{template.URL, "https://h/{key}/x", "..", "!{key} would become"},
		{template.URL, "https://h/.{key}", ".", "!would become"},
		{template.URL, "https://h/{key}.{key}", "", "!would become"},
		{template.URL, "https://h/{key}.json?p={key}", "..", "https://h/...json?p=.."},
		{template.URL, "https://h/../{key}", "a", "https://h/../a"},
		{template.URL, "https://h/{key}", "%2e%2e", "https://h/%252e%252e"},
		{template.URL, "https://h/?a=b c", "", "https://h/?a=b%20c"},
		{template.URL, "https://{key}.example.com:8443/", "shop-1", "https://shop-1.example.com:8443/"},
		{template.URL, "http://api-{key}.localhost", "a", "http://api-a.localhost"},
		{template.URL, "https://{key}.example.com", "evil.org/", "!one DNS label"},
		{template.URL, "https://{key}.example.com", "-a", "!one DNS label"},
		{template.URL, "https://{key}.example.com", "", "!one DNS label"},
		{template.URL, "https://{key}.example.com", strings.Repeat("a", 64), "!one DNS label"},
		{template.URL, "https://{key}/", "a", "!fixed domain"},
		{template.URL, "https://{key}.com/", "a", "!fixed domain"},
		{template.URL, "https://example.com{key}", "a", "!fixed domain"},
		{template.URL, "http://{key}.0.0.1/", "1", "!fixed domain"},
		{template.URL, "https://h:{key}/", "1", "!port"},
		{template.URL, "https://{key}@a.example.com/", "a", "!user or password"},
		{template.URL, "{key}", "https://h", "!must start with"},
		{template.Header, "Bearer {key}", "a\tb", "Bearer a\tb"},
		{template.Header, "{key}", "a\r\nX: y", "!break a header line"},
		{template.Header, "a\n", "", "!line break"},
		{template.Subject, "out.{subject.2+}.{key}", "a", "out.eu.acme.a"},
		{template.Subject, "out.{key}", "a.b", "!wildcard, space or dot"},
		{template.Subject, "out.{key}", "*", "!wildcard, space or dot"},
		{template.Subject, "out.{key}", "a b", "!wildcard, space or dot"},
		{template.Subject, "out.{key}", "", "!empty token"},
		{template.Subject, "{key}", strings.Repeat("a", 4000), "!longer than"},
		{template.Subject, "{key}.API.INFO", "$JS", "!instruct the server"},
		{template.Subject, "out.{header.X|a.b}", "", "!the default of {header.X}"},
		{template.Subject, "out.>", "", "!wildcard"},
	} {
		m := sample()
		m.Key = c.key
		expect(t, c.text, render(c.text, c.use, m), c.want)
	}
}

func TestErrorsQuoteNoText(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"ftp://hunter2", "https://h/hunter2%zz", "https://h/{hunter2", "https://h/{oops|hunter2}", "https://hunter2{key}"} {
		if got := render(text, template.URL, sample()); got[0] != '!' || strings.Contains(got, "hunter2") {
			t.Errorf("%s: %s", text, got)
		}
	}
}

func TestJSONBody(t *testing.T) {
	t.Parallel()
	body, err := template.ParseJSON(map[string]any{
		"a": "{json.n}", "b": "{json.s}", "c": "n={json.n} {json.s}", "d": "{size}", "e": "{json.no|0}", "f": "{json.no|free}",
		"g.H": []any{int64(1), 2.5, true, map[string]any{"list": "{json.list}"}},
	})
	if err != nil {
		t.Fatal(err)
	}
	got, _ := body.Render(sample())
	expect(t, "body", got, `{"a":1.50,"b":"a\"b","c":"n=1.50 a\"b","d":"121","e":0,"f":"free","g.H":[1,2.5,true,{"list":[{"id":7}]}]}`)

	if _, err := template.ParseJSON(map[string]any{"a": map[string]any{"b": "{oops}"}}); err == nil || !strings.HasPrefix(err.Error(), "a: b: ") {
		t.Errorf("the error does not say where: %v", err)
	}
}

func TestPattern(t *testing.T) {
	t.Parallel()
	for _, c := range [][3]string{
		{"out", ">", "out"},
		{"out.{key}.x", ">", "out.*.x"},
		{"out.{subject}", ">", "out.>"},
		{"{subject}.done", "jobs.*", "jobs.*.done"},
		{"paced_{subject}", "jobs.>", "paced_jobs.>"},
		{"{subject.1}.{subject.2}.{subject.3}", "jobs.>", "jobs.*.*"},
		{"out.{subject.3+}", "jobs.>", "out.>"},
	} {
		subject, err := template.Parse(c[0], template.Subject)
		if err != nil {
			t.Fatal(err)
		}
		expect(t, c[0], subject.Pattern(c[1]), c[2])
	}
}

func TestSimpleTemplatesAllocateNothing(t *testing.T) {
	m := sample()
	for _, use := range []template.Use{template.Text, template.Header, template.Subject} {
		for _, text := range []string{"out.a", "{subject.2}", "{header.tenant}", "{header.Plan|free}"} {
			parsed, _ := template.Parse(text, use)
			if n := testing.AllocsPerRun(100, func() { _, _ = parsed.Render(m) }); n != 0 {
				t.Errorf("%s for use %d: %v allocations", text, use, n)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range []string{"{{a}}", "out.{subject.2+}.{key|x}", "https://{key}.example.com/{json.a.0}?b={header.c}"} {
		f.Add(text, "v", []byte(`{"a":[1]}`))
	}
	f.Fuzz(func(t *testing.T, text, key string, body []byte) {
		m := &message.Message{Subject: "a.b.c", Key: key, Body: body}
		if got := render(template.Quote(text), template.Text, m); got != text {
			t.Errorf("quoted, it renders as %q", got)
		}
		for _, use := range []template.Use{template.Text, template.URL, template.Header, template.Subject} {
			parsed, err := template.Parse(text, use)
			if err != nil {
				continue
			}
			got, err := parsed.Render(m)
			if err != nil {
				continue
			}
			if use == template.Subject && (!server.IsValidLiteralSubject(got) || !server.SubjectsCollide(got, parsed.Pattern("a.>"))) {
				t.Errorf("subject %q, pattern %q", got, parsed.Pattern("a.>"))
			}
			if u, err := url.Parse(got); use == template.URL && err == nil && parsed.FixedHost() && u.Host != parsed.URL().Host {
				t.Errorf("a value changed the host: %q", got)
			}
		}
	})
}

func FuzzValuesArriveUnchanged(f *testing.F) {
	for _, value := range []string{"a&b=c é", `"\`, "../x", "\x00\n", "%zz+"} {
		f.Add(value)
	}
	address, _ := template.Parse("https://h/a/x{key}?q={key}", template.URL)
	form, _ := template.ParseForm(map[string]string{"a b": "& {key}"})
	object, _ := template.ParseJSON(map[string]any{"a": `"{key}`})
	f.Fuzz(func(t *testing.T, value string) {
		m := &message.Message{Key: value}
		text, err := address.Render(m)
		if u, _ := url.Parse(text); err == nil && (u == nil || u.Path != "/a/x"+value || u.Query().Get("q") != value || strings.Count(u.EscapedPath(), "/") != 2) {
			t.Errorf("URL %q", text)
		}
		text, _ = form.Render(m)
		if fields, _ := url.ParseQuery(text); len(fields) != 1 || fields.Get("a b") != "& "+value {
			t.Errorf("form %q", text)
		}
		text, err = object.Render(m)
		var got map[string]string
		if (err == nil) != utf8.ValidString(value) || err == nil && (json.Unmarshal([]byte(text), &got) != nil || got["a"] != `"`+value) {
			t.Errorf("JSON %q, %v", text, err)
		}
	})
}
