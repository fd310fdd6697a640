package template

import (
	"strings"
	"testing"

	"github.com/shaper/shaper/message"
)

func TestLookedUpValuesInURLs(t *testing.T) {
	t.Parallel()
	const badTemplate, badEntry = "bad template", "bad entry"
	for _, c := range [][3]string{
		{"{lookup.v}", " https://a.test:8443/x y?q=1#f ", "https://a.test:8443/x%20y?q=1"},
		{"{lookup.v}/jobs/{key}", "https://a.test/v1/", "https://a.test/v1/jobs/k%2F1"},
		{"{lookup.v}?k={key}", "https://a.test/", "https://a.test/?k=k%2F1"},
		{"{lookup.v}?k={key}", "https://a.test/?q=1", "https://a.test/?q=1&k=k%2F1"},
		{"{lookup.other|https://d.test}/x", "", "https://d.test/x"},
		{"https://{lookup.v}/x", "a.test:8443", "https://a.test:8443/x"},
		{"https://{subject.1}.{lookup.v}:81/x", "eu.a.test", "https://s.eu.a.test:81/x"},
		{"https://a.test/{lookup.v}", "a/b", "https://a.test/a%2Fb"},

		{"{lookup.v}", "file:///etc/passwd", badEntry},
		{"{lookup.v}", "a.test/x", badEntry},
		{"{lookup.v}", "https://a.test/../x", badEntry},
		{"{lookup.v}/x", "https://a.test/?q=1", badEntry},
		{"https://{lookup.v}/x", "u@a.test", badEntry},
		{"https://{lookup.v}.a.test/x", "b.test/", badEntry},
		{"https://a.test/{lookup.v}", "..", badEntry},
		{"{lookup.other}", "", badEntry},

		{"{header.Url}", "", badTemplate},
		{"{lookup.v}{key}", "", badTemplate},
		{"{lookup.v}.{key}/x", "", badTemplate},
		{"https://{lookup.v}.{key}/x", "", badTemplate},
		{"https://{lookup.v}{key}/x", "", badTemplate},
		{"https://{lookup.v}@a.test/x", "", badTemplate},
	} {
		m := &message.Message{Subject: "s", Key: "k/1", Entry: message.NewEntry("k", []byte(`{"v":"`+c[1]+`"}`))}
		got := badTemplate
		if parsed, err := Parse(c[0], URL); err == nil {
			got, _ = parsed.Render(m)
			if _, err := parsed.ReadEntry(nil, m.Entry); err != nil {
				got = badEntry
				if c[1] != "" && c[1] != ".." && strings.Contains(err.Error(), c[1]) {
					t.Errorf("%s: the error quotes the value: %v", c[0], err)
				}
			}
		}
		if got != c[2] {
			t.Errorf("%s with %q gives %q, want %q", c[0], c[1], got, c[2])
		}
	}
}

func TestOnlyLookupsArePlaceholdersInACredential(t *testing.T) {
	t.Parallel()
	parsed, err := ParseLookups("{key}{{a}}{{lookup.v}}{", Text)
	if err != nil {
		t.Fatal(err)
	}
	if got, _ := parsed.RenderEntry(message.NewEntry("k", []byte(`{"v":"V"}`))); got != "{key}{{a}}{V}{" {
		t.Errorf("got %q", got)
	}
}

func TestALookedUpValueKeepsItsJSONType(t *testing.T) {
	t.Parallel()
	parsed, err := ParseJSON(map[string]any{"a": "{lookup.n}", "b": "n={lookup.s}", "c": "{lookup.none|false}"})
	if err != nil {
		t.Fatal(err)
	}
	if got, _ := parsed.RenderEntry(message.NewEntry("k", []byte(`{"n":7,"s":"\""}`))); got != `{"a":7,"b":"n=\"","c":false}` {
		t.Errorf("got %s", got)
	}
}
