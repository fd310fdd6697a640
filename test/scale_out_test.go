package test

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// docBlock returns the first block of a language on a page of the manual.
func docBlock(t *testing.T, page, language string) string {
	t.Helper()
	text, err := os.ReadFile("../docs/" + page)
	must(t, err)
	block := regexp.MustCompile("(?s)```" + language + "\r?\n(.*?)```").FindSubmatch(text)
	if block == nil {
		t.Fatalf("%s has no %s block", page, language)
	}
	return string(block[1])
}

// The stream and the file are those of the how-to, with a quota that the test cannot outlast.
func TestPartsOfAJobRunOnThreeWorkersAndKeepKeyedLimits(t *testing.T) {
	t.Parallel()
	const page, tenants, quota = "how-to/scale-out.md", 12, 4
	r := newRig(t)
	var stream jetstream.StreamConfig
	must(t, json.Unmarshal([]byte(docBlock(t, page, "json")), &stream))
	_, err := r.js.CreateStream(t.Context(), stream)
	must(t, err)

	var workers []*worker
	for i := range 3 {
		w := newWorker(t, strings.NewReplacer(
			"${NATS_URL:-nats://127.0.0.1:4222}", r.nats.ClientURL(),
			"https://api.example.com", fmt.Sprint(r.api.URL, "/worker", i),
			"600/minute", fmt.Sprint(quota, "/day"),
		).Replace(docBlock(t, page, "toml")))
		workers = append(workers, w.start())
	}
	natstest.Until(t, "each worker to run one route", func() bool {
		return !slices.ContainsFunc(workers, func(w *worker) bool { return w.metric("shaper_route_state", `state="idle"`) != 1 })
	})
	publish := func(count int) {
		for tenant := range tenants {
			r.publish(fmt.Sprint("events.t", tenant), count)
		}
	}
	// count tallies the calls by one segment of their paths, /WORKER/tenants/TENANT/events.
	count := func(calls []call, segment int) map[string]int {
		counts := map[string]int{}
		for _, c := range calls {
			counts[strings.Split(c.Path, "/")[segment]]++
		}
		return counts
	}

	publish(quota - 1)
	if byWorker := count(r.api.await(tenants*(quota-1)), 1); len(byWorker) != 3 {
		t.Errorf("not every worker made calls: %v", byWorker)
	}

	// One part moves, and its tenants must still have only one call left.
	workers[0].stop()
	publish(quota)
	r.api.await(tenants * quota)
	natstest.Until(t, "the rest to wait for the quota", func() bool {
		return workers[1].metric("shaper_backlog")+workers[2].metric("shaper_backlog") == tenants*(quota-1)
	})
	for tenant, calls := range count(r.api.Calls(), 3) {
		if calls != quota {
			t.Errorf("%s had %d calls, and its quota is %d", tenant, calls, quota)
		}
	}
}
