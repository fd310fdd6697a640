package jsonpath

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

func TestSpellingsOfOneField(t *testing.T) {
	t.Parallel()
	const document = `{"tags":[{"shop":{"example/team":"nested"},"shop.example/team":"blue"}]}`
	for _, text := range []string{
		`tags.0.shop\.example/team`, `tags[0]."shop.example/team"`, `tags.0.'shop.example/team'`, `tags.[0]["shop.example/team"]`,
		`$.tags[0]['shop.example/team']`, `$["tags"][0].["shop.example/team"]`, `.tags.0."shop.example/team"`, `"tags".0.shop\.example/team`,
	} {
		path, err := Parse(text)
		if got := gjson.Get(document, strings.Join(path.Escaped(), ".")).Str; got != "blue" || err != nil || path.Suspect != "" || path.EachElement {
			t.Errorf("%s: got %q by %+v, %v", text, got, path, err)
		}
	}
}

func TestPatternsAreNoticed(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"a.*.b": "*", "a.#": "#", "a[-1]": "a[-1]", "a[b].c": "a[b]", "a[?(@.b)]": "a[?(@", "/a/b": "/a/b", "tags.example.com/team": "com/team", "a?.b": "a?", "a.trim()": "trim()",
		"a + b": "a + b", "a ": "a ", `a."*"`: "", "First Name": "", "dc:title": "", "@type": "", "+1": "", "$ref": "", "it's": "",
	} {
		if path, err := Parse(text); err != nil || path.Suspect != want {
			t.Errorf("%s: got %+v, %v; want the suspect %q", text, path, err, want)
		}
	}
	for _, text := range []string{"a[].b", "a[*].b", "$[*].a.b"} {
		if path, err := Parse(text); err != nil || !path.EachElement || strings.Join(path.Names, " ") != "a b" {
			t.Errorf("%s: got %+v, %v", text, path, err)
		}
	}
	for _, text := range []string{"", ".", "a.", "a..b", "$..a", "[]"} {
		if path, err := Parse(text); err == nil {
			t.Errorf("%q was read as %+v", text, path)
		}
	}
}

func FuzzAPathReachesTheFieldThatItNames(f *testing.F) {
	for _, text := range []string{`order.items.0.id`, `$.a[0]["b.c"]`, `tags.a\.b`, `a.#.@this|b*`} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		path, err := Parse(text)
		if err != nil || !utf8.ValidString(text) {
			return
		}
		document := "7"
		for _, name := range slices.Backward(path.Names) {
			quoted, _ := json.Marshal(name)
			document = `{"decoy":0,` + string(quoted) + ":" + document + "}"
		}
		if got := gjson.Get(document, strings.Join(path.Escaped(), ".")).Raw; got != "7" && !slices.Contains(path.Names, "decoy") {
			t.Errorf("in %s it finds %q", document, got)
		}
	})
}
