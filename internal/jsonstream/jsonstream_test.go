package jsonstream

import (
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"
)

// readAll returns the values with spaces between them, and then the error if it is not the end.
func readAll(r io.Reader, limit int) string {
	var got []string
	for reader := NewReader(r, limit); ; {
		value, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(got, " ")
		} else if err != nil {
			return strings.Join(append(got, err.Error()), " ")
		}
		got = append(got, string(value))
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	const want = `{"a":1.50} {"b":["é"]}`
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("[{\"a\":1.50},\r\n{\"b\":[\"é\"]}]\r\n")
	for _, text := range []string{
		"{\"a\":1.50}\n{\"b\":[\"é\"]}", "\uFEFF\r\n{\"a\":1.50} \r\n\r\n\uFEFF{\"b\":[\"é\"]}\r\n\uFEFF", `{"a":1.50}{"b":["é"]}`,
		"{\n \"a\": 1.50\n}\n{\n \"b\": [\n  \"é\"\n ]\n}\n", `[{"a":1.50}, {"b":["é"]}]`, "\uFEFF\n[\n {\n  \"a\": 1.50\n },\n {\"b\":[\"é\"]}\n]\n", utf16,
	} {
		for _, r := range []io.Reader{strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))} {
			if got := readAll(r, 100); got != want {
				t.Errorf("%q: got %s", text, got)
			}
		}
	}
}

func TestValuesAndErrors(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"":                         "",
		"[]":                       "",
		"[1,2]\n[3]\n":             "[1,2] [3]",
		"\"a\" \n7\nnull":          `"a" 7 null`,
		`{"a": 1}`:                 `{"a": 1}`,
		"to,text\n1,hi":            "line 1: it is not JSON: invalid character 'o' in literal true (expecting 'r')\nIt looks like CSV",
		"\"to\";\"text\"\n":        "line 1: it is not JSON: more follows the value on its line\nIt looks like CSV",
		"\n1\thi\n":                "line 2: it is not JSON: more follows the value on its line\nIt looks like TSV",
		"007\n":                    "line 1: it is not JSON",
		"{},\n{}":                  "{} line 1: it is not JSON: invalid character ',' looking for beginning of value\nTake out",
		"{}\n\n{\"a\":1\n{}\n":     "{} line 4: the value that starts on line 3 is not JSON",
		"{}\n{\"a\":":              "{} line 2: it is not JSON: the input ends",
		"[\n1,\n{a},\n]":           "1 line 3: it is not JSON",
		"[\n1,\n2\n3]":             "1 2 line 4: it is not JSON",
		"[\n1,\n2":                 "1 2 line 3: it is not JSON: the input ends",
		"[1,]":                     "1 line 1: it is not JSON",
		"{}\n\"caf\xe9\"":          "{} line 2: it is not UTF-8",
		"1\n" + quoted(101):        "1 line 2: the value is larger than the limit of 100 B",
		"1\n" + quoted(1<<20):      "1 line 2: the value is larger than the limit of 100 B",
		strings.Repeat("[", 1<<20): "line 1: it is not JSON",
	} {
		if got := readAll(strings.NewReader(text), 100); got != want && (!strings.Contains(want, "line") || !strings.HasPrefix(got, want)) {
			t.Errorf("%.40q: got %.200q, want %q", text, got, want)
		}
	}
}

func quoted(size int) string { return `"` + strings.Repeat("x", size-2) + `"` }

func TestArrayLargerThanTheLimit(t *testing.T) {
	t.Parallel()
	got := readAll(strings.NewReader("[\n"+strings.Repeat("12,\n", 100_000)+"x]"), 10)
	if rest := strings.TrimPrefix(got, strings.Repeat("12 ", 100_000)); !strings.HasPrefix(rest, "line 100002: ") {
		t.Errorf("got %.100q", rest)
	}
}

func FuzzNext(f *testing.F) {
	for _, text := range []string{"[1,\n{}]", "{}\n\uFEFF[]", "a,b", "\xff\xfe1\x00"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		reader := NewReader(strings.NewReader(text), 50)
		for value, err := reader.Next(); err == nil; value, err = reader.Next() {
			if !json.Valid(value) || len(value) > 50 || strings.Contains(string(value), "\n") {
				t.Errorf("got %q", value)
			}
		}
	})
}
