package main

import (
	"encoding/json"
	"io"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/message"
)

func TestParseSince(t *testing.T) {
	t.Parallel()
	now := time.Date(2026, 5, 2, 12, 0, 0, 0, time.FixedZone("", 2*60*60))
	for text, want := range map[string]string{
		"90m":                  "2026-05-02T08:30:00Z",
		"1d":                   "2026-05-01T10:00:00Z",
		"2026-05-01":           "2026-04-30T22:00:00Z",
		"2026-05-01 09:30":     "2026-05-01T07:30:00Z",
		"2026-05-01 09:30:15":  "2026-05-01T07:30:15Z",
		"2026-05-01T09:30:00Z": "2026-05-01T09:30:00Z",
	} {
		if got, err := parseSince(text, now); err != nil || got.UTC().Format(time.RFC3339) != want {
			t.Errorf("%q is %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "5", "-1h", "yesterday", "2026-13-01"} {
		if got, err := parseSince(text, now); err == nil {
			t.Errorf("%q is %v", text, got)
		}
	}
}

func TestExactTextKeepsBytesThatAreNotUTF8(t *testing.T) {
	t.Parallel()
	got, err := json.Marshal([]exactText{"é\x1b", "\xff\x00"})
	if err != nil || string(got) != `["é\u001b",{"base64":"/wA="}]` {
		t.Fatalf("got %s, %v", got, err)
	}
}

func TestMendBody(t *testing.T) {
	t.Parallel()
	if runtime.GOOS == "windows" {
		t.Skip("the commands are for a POSIX shell")
	}
	for _, c := range []struct{ command, body, fault string }{
		{command: "tr a-z A-Z", body: "OLD"},
		{command: `printf %s "$SHAPER_LETTER $SHAPER_LETTER_KEY"`, body: "7 $(exit 1)\uFFFD"},
		{command: "echo half; exit 3", body: "old", fault: "exit status 3"},
		{command: "true", body: "old", fault: "wrote nothing"},
		{command: "no-such-program", body: "old", fault: errCannotExec.Error()},
	} {
		k := &deadletter.Kept{Sequence: 7, Letter: deadletter.Letter{Message: &message.Message{Key: "$(exit 1)\x00", Body: []byte("old")}}}
		err := mendBody(t.Context(), c.command, io.Discard, k)
		if string(k.Message.Body) != c.body || (err == nil) != (c.fault == "") || err != nil && !strings.Contains(err.Error(), c.fault) {
			t.Errorf("%s gave %q, %v", c.command, k.Message.Body, err)
		}
	}
}
