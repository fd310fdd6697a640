package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/config"
)

func TestEachRowHasAValidFileAndAPlainPath(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "shaper.toml")
	seen := map[string]bool{}
	for _, r := range rows {
		if seen[r.name] {
			t.Errorf("two rows are named %q", r.name)
		}
		seen[r.name] = true
		if plain := r.plain(); r.tables != noHistory && (plain.limits != "" || plain.route != "") {
			t.Errorf("%s is compared with %s, which has features", r.name, plain.name)
		}
		target := "out"
		if r.sink.sinkType() == toHTTP {
			target = "https://127.0.0.1:1"
		}
		if err := os.WriteFile(path, []byte(r.scaled(1).file("nats://127.0.0.1:2", "127.0.0.1:3", target)), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := config.Load(path, config.Options{Need: config.NeedNothing}); err != nil {
			t.Errorf("%s: %v", r.name, err)
		}
	}
}

func TestBodiesAreJSONOfTheRowsSize(t *testing.T) {
	t.Parallel()
	var m nats.Msg
	for _, r := range rows {
		r = r.scaled(1)
		r.compose(&m, r.messages, r.keys)
		var body struct{ ID int }
		if err := json.Unmarshal(m.Data, &body); err != nil || body.ID != r.messages || len(m.Data) != r.size {
			t.Errorf("%s: %d bytes with the id %d: %v", r.name, len(m.Data), body.ID, err)
		}
	}
}

func TestTallyTellsArrivalsFromRefusalsAndRepeats(t *testing.T) {
	t.Parallel()
	tally := newTally(10, 5)
	for _, c := range []struct {
		body string
		want string // whether it is accepted, and the counts of accepted, refused and unexpected
	}{
		{`{"id":1,"pad":""}`, "true 1 0 0"},
		{`{"id":5,"pad":""}`, "false 1 1 0"},
		{`{"id":5,"pad":""}`, "true 2 1 0"},
		{`[{"id":2,"pad":""},{"id":3,"pad":""}]`, "true 4 1 0"},
		{`{"id":2,"pad":""}`, "true 4 1 1"},
		{`{"id":10,"pad":""}`, "true 4 1 2"},
		{``, "true 4 1 3"},
	} {
		if got := fmt.Sprint(tally.take([]byte(c.body)), tally.accepted.Load(), tally.refused.Load(), tally.unexpected.Load()); got != c.want {
			t.Errorf("after %s: %s, want %s", c.body, got, c.want)
		}
	}
}

func TestReportGivesRatiosInWhichMoreIsBetter(t *testing.T) {
	t.Parallel()
	var text strings.Builder
	out := report{w: &text}
	usages := map[string]usage{
		"stream/nats false": {messages: 2000, elapsed: 1e9, workerCPU: 8e6},
		"b false":           {3000, 2e9, 6e6, 9e6, 40},
		"b true":            {messages: 1000, elapsed: 1e9, workerCPU: 8e6},
	}
	for _, hasReference := range []bool{true, false} {
		r := row{name: "b", messages: 3000, sink: toNATS, hasReference: hasReference}
		figures, err := compare(r, true, func(r row) ([]figure, error) { return usages[fmt.Sprint(r.name, " ", r.reference)].figures(), nil })
		if err != nil {
			t.Fatal(err)
		}
		out.add(r, figures)
	}
	if want := "| b | 3,000 | 1,500 | 2 | 3 | 40 | 0.75 | 1.5 | 4 |\n| b | 3,000 | 1,500 | 2 | 3 | 40 | 0.75 |  |  |\n"; !strings.HasSuffix(text.String(), want) {
		t.Errorf("no lines\n%sin:\n%s", want, &text)
	}
}
