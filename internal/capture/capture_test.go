package capture_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/capture"
	"github.com/shaper/shaper/message"
)

var published = time.Date(2026, 3, 1, 10, 15, 0, 0, time.UTC)

func readAll(text string) (lines []capture.Record, err error) {
	for r := capture.NewReader(strings.NewReader(text)); ; {
		line, err := r.Read()
		if errors.Is(err, io.EOF) {
			return lines, nil
		} else if err != nil {
			return lines, err
		}
		lines = append(lines, line)
	}
}

func TestVersion1AsPeopleSaveIt(t *testing.T) {
	t.Parallel()
	file, err := os.ReadFile("testdata/v1.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	byHand := `{"time":"2026-03-01T10:15:00Z","subject":"a","headers":{"H":"v"},"body":{"n": 1}}`
	got, err := readAll("\ufeff" + strings.ReplaceAll(string(file), "\n", "\r\n \r\n") + byHand)
	want := []capture.Record{
		{published.Add(1500 * time.Millisecond), message.Message{Subject: "sms.acme", Header: map[string][]string{"Trace": {"a", "b"}}, Body: []byte(`{"to": 1}`), Published: published}},
		{published.Add(2 * time.Second), message.Message{Subject: "sms.acme", Body: []byte("\xff\x00"), Published: published}},
		{published, message.Message{Subject: "a", Header: map[string][]string{"H": {"v"}}, Body: []byte(`{"n": 1}`), Published: published}},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestTimesAsOtherToolsWriteThem(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"2026-03-01 10:15:00Z", "2026-03-01T11:15:00+0100", "2026-03-01 11:15:00.000+01:00", "2026-03-01 08:15:00-02"} {
		if lines, err := readAll(`{"subject":"a","time":"` + text + `"}`); err != nil || !lines[0].Time.Equal(published) {
			t.Errorf("%s: %v, %v", text, lines, err)
		}
	}
}

func TestErrorsGiveTheLine(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		`{"subject":"a"`:                     "not JSON",
		`{"subject":"a"}`:                    `no "time"`,
		`{"time":"2026-03-01T10:15:00Z"}`:    `no "subject"`,
		`{"time":17,"subject":"a"}`:          "not a time",
		`{"time":"2026-03-01 10:15:00"}`:     "with a zone",
		`{"time":17,"v":2}`:                  "newer shaper",
		`{"body_base64":"?"}`:                "not base64",
		`7`:                                  "not a JSON object",
		`{"a":` + strings.Repeat("[", 1<<20): "max depth",
		`"` + strings.Repeat("x", capture.MaxRecord) + `"`: "limit of 64 MiB",
	} {
		if _, err := readAll("\n\n" + text); err == nil || !strings.HasPrefix(err.Error(), "line 3: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func FuzzBodiesAreExact(f *testing.F) {
	for _, body := range []string{"", "{ \"a\" : 1 }\n", "\xff\xfe", "\x00<\u2028\ufffd😀", `{"time":"x","headers":[]}`} {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		_, _ = readAll(string(body)) // It must not panic.
		text := capture.Append(nil, published, &message.Message{Subject: "a", Header: map[string][]string{"A": {"1", "2"}, "B": nil}, Body: body})
		lines, err := readAll(string(text))
		if err != nil || !json.Valid(text) || len(lines) != 1 || !bytes.Equal(lines[0].Message.Body, body) {
			t.Errorf("%s: %v", text, err)
		}
	})
}
