package template

import (
	"strings"
	"testing"

	"github.com/shaper/shaper/message"
)

func TestBodyValuesStayData(t *testing.T) {
	t.Parallel()
	const body = `{"a":"x\"<&","n":1}`
	m := &message.Message{Subject: "jobs.7", Body: []byte(body), Header: map[string][]string{"H": {`1,"admin":true`}}}
	for _, c := range []struct{ text, contentType, want string }{
		{`{body}`, "application/x-www-form-urlencoded", body},
		{"{body}\n", "", body + "\n"},
		{`{{"data":{body}}}`, "", `{"data":` + body + `}`},
		{`{{"q\"":"{json.a}","v":{json.a},"d":{json.b|none}}}`, "", `{"q\"":"x\"\u003c\u0026","v":"x\"<&","d":"none"}`},
		{`[{subject.2},{header.H}]`, "", `[7,"1,\"admin\":true"]`},
		{`[{subject.2}] {json.a}`, "", `[7] x"<&`},
		{`<a>{json.a}</a>`, "", `<a>x&#34;&lt;&amp;</a>`},
		{`a={json.a}&id={id}`, "application/x-www-form-urlencoded; charset=utf-8", `a=x%22%3C%26&id=` + m.ID()},
	} {
		parsed, err := ParseBody(c.text, c.contentType)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := parsed.Render(m); got != c.want || err != nil {
			t.Errorf("%s: got %s, %v; want %s", c.text, got, err, c.want)
		}
	}
	if _, err := ParseBody(`{{"a":{{"b":1}}`, ""); err == nil {
		t.Error("a body that lacks a brace is accepted")
	}
	wrapped, _ := ParseBody(`[{body}]`, "")
	if _, err := wrapped.Render(&message.Message{Body: []byte("1,2")}); err == nil || !strings.Contains(err.Error(), "not valid JSON") {
		t.Errorf("a body that would add two elements: %v", err)
	}
}

func TestShortIDFitsANonce(t *testing.T) {
	t.Parallel()
	short, _ := Parse("{id.short}", Text)
	first, _ := short.Render(&message.Message{Sequence: 1})
	second, _ := short.Render(&message.Message{Sequence: 2})
	if len(first) != 24 || first == second {
		t.Errorf("got %q and %q", first, second)
	}
}
