package template

import (
	"encoding/json"
	"slices"
	"testing"
	"unicode/utf8"

	"github.com/shaper/shaper/message"
)

func FuzzASumIsNeverNegative(f *testing.F) {
	f.Add("{size}/4 + {json.max|1000}", []byte(`{"max":7}`))
	f.Add("max({json.a}, 2*{json.b|1}) + 3", []byte(`{"a":1e308,"b":1e308}`))
	f.Fuzz(func(t *testing.T, text string, body []byte) {
		n, err := ParseNumber(text, 1)
		if err != nil || n.sum == nil {
			return
		}
		if cost, err := n.Of(&message.Message{Subject: "a.1", Body: body}); err == nil && (cost < 0 || cost > largest) {
			t.Errorf("the cost is %d", cost)
		}
	})
}

func FuzzAnAnswerCostsTheSameInAnyPieces(f *testing.F) {
	f.Add("{answer.usage.total}", []byte("data: {\"usage\":{\"total\":1}}\r\n\r\ndata: {\"usage\":{\"total\":30}}\n\n"), uint8(3))
	f.Add("{answer.a} + {answer.b|2}/3", []byte("{\n\"a\": 5\n}"), uint8(0))
	f.Fuzz(func(t *testing.T, text string, body []byte, size uint8) {
		cost, err := ParseActualCost(text)
		if err != nil {
			return
		}
		whole, pieces := NewAnswerReader(cost), NewAnswerReader(cost)
		_, _ = whole.Write(body)
		for piece := range slices.Chunk(body, int(size)+1) {
			_, _ = pieces.Write(piece)
		}
		if a, b := whole.Costs(), pieces.Costs(); !slices.Equal(a, b) || len(a) > 0 && a[0].Value < 0 {
			t.Errorf("whole, it costs %v, and in pieces %v", a, b)
		}
	})
}

func FuzzAValueStaysTextInAJSONBody(f *testing.F) {
	f.Add(`{{"a":"x{key}","b":{key}}}`, `","admin":true,"c":"`)
	f.Fuzz(func(t *testing.T, text, key string) {
		if !utf8.ValidString(key) {
			return
		}
		m := &message.Message{Subject: "a.b", Key: key, Body: []byte(`{"a":1}`)}
		if parsed, err := ParseBody(text, "application/json"); err == nil {
			_, _ = parsed.Render(m) // It must not panic.
		}
		parsed, err := ParseBody(`{{"a":"x{key}"}}`, "")
		if err != nil {
			t.Fatal(err)
		}
		body, err := parsed.Render(m)
		var got map[string]string
		if err == nil && (json.Unmarshal([]byte(body), &got) != nil || len(got) != 1 || got["a"] != "x"+key) {
			t.Errorf("the body is %s", body)
		}
	})
}
