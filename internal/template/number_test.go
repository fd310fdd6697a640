package template

import (
	"slices"
	"strings"
	"testing"

	"github.com/shaper/shaper/message"
)

func TestNumbers(t *testing.T) {
	m := &message.Message{Body: []byte(`{"n":30,"neg":-1,"s":"x"} `), Header: map[string][]string{"Half": {"250"}}}
	for text, want := range map[string]int64{
		"7": 7, "2*3 + 1": 7, "{json.n}": 30, "-{json.n}": -30, "{json.n}000": 30_000,
		"{header.Half}*2": 500, "2 * {header.Half}": 500, "{json.n}*0.1": 3, "{json.n}*3/4": 23,
		"{size}/4 + {json.max_tokens|1000}": 1007, "{size}/4+{size}/4": 13, "{json.n} + 0.5": 31,
		"max({size}/4, {json.n}, 2)": 30, "MIN ( {json.n}, 20 ) * 2 + 1": 41, "min(max({size}, {json.n}), 28)": 28,
	} {
		n, err := ParseNumber(text, 1)
		if err != nil {
			t.Errorf("%s: %v", text, err)
		} else if got, err := n.Of(m); got != want || err != nil {
			t.Errorf("%s: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"{json.neg} + 5", "{json.s}*2", "{json.none}/2"} {
		if n, err := ParseNumber(text, 1); err != nil {
			t.Errorf("%s: %v", text, err)
		} else if got, err := n.Of(m); err == nil {
			t.Errorf("%s gave %d", text, got)
		}
	}
	for _, text := range []string{
		"many", "{size} +", "{size}/0", "{size}*{size}", "4/{size}", "{size} - 1", "({size}+1)/2", "{size} tokens", "max({size}", "{size} + #",
		"{json.n|none} + 1", "min({size}, 30,000)", "{answer.n}", strings.Repeat("max(", 1000) + "{size}",
	} {
		if _, err := ParseNumber(text, 1); err == nil {
			t.Errorf("%.40s was accepted", text)
		}
	}
}

func TestAnAnswersCostIsTheSameHoweverTheBodyIsCut(t *testing.T) {
	cost, err := ParseActualCost("{answer.usage.in} + {answer.usage.out|0}*2")
	if err != nil {
		t.Fatal(err)
	}
	const none = -1
	for body, want := range map[string]int64{
		`{"usage":{"in":5,"out":1}}`:                                7,
		"\ufeff\n{\r\n \"usage\":\n  {\"in\": \"5\"}\n}\n":          5,
		"{\"usage\":{\"in\":5,\"out\":1}}\n{\"usage\":{\"out\":9}}": 23,
		"event: a\ndata: {\"usage\":{\"in\":5,\"out\":1}}\n\n: ping\n\ndata:{\"usage\":{\"in\":null,\"out\":9}}\n\ndata: [DONE]\n\n": 23,
		"data: {\"usage\":\r\nid: 1\r\ndata: {\"in\":5}}\r\n\r\ndata: {\"usage\":{\"out\":2}}\r\r":                                   9,
		`{"usage":{"out":1}}`: none, `{"usage":{"in":-5}}`: none, `{"usage":{"in":true}}`: none, `{"usage":{"in":5`: none, "<html>": none, "": none,
	} {
		for _, size := range []int{1, 2, 7, 1000} {
			r := NewAnswerReader(cost)
			for piece := range slices.Chunk([]byte(body), size) {
				_, _ = r.Write(piece)
			}
			if got := r.Costs(); (got == nil) != (want == none) || got != nil && got[0].Value != want {
				t.Errorf("%q in pieces of %d: got %v, want %d", body, size, got, want)
			}
		}
	}
	for _, text := range []string{"5", "{size}", "{answer}", "{answer.a} + {json.b}", "{answer.a} {answer.b}"} {
		if _, err := ParseActualCost(text); err == nil {
			t.Errorf("%s was accepted", text)
		}
	}
}
