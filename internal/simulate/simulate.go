// Package simulate makes traffic for shaper.Simulate, and sums up what becomes of it.
//
// Traffic comes from a Pattern, a capture or a stream. Nothing is sent, stored or consumed, and the same
// traffic always gives the same Report. Start at Pattern.Generate, ReadCapture or ReadStream, and then
// call Traffic.Run.
package simulate

import (
	"context"
	"fmt"
	"iter"
	"runtime/debug"
	"time"

	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
	"github.com/shaper/shaper/sources"
)

// maxMessages bounds the traffic, and so the memory. A message counts once for each of its routes.
const maxMessages = 10_000_000

// ErrTooMuch is returned for traffic past the limits.
var ErrTooMuch = fmt.Errorf("a simulation takes at most %s messages, of %s in all", term.Count(maxMessages), term.Bytes(maxBytes))

// TuneGC trades the process's memory for speed, up to what the largest simulation needs anyway. Most
// of the heap is messages that still wait, so a collection frees little.
func TuneGC() {
	debug.SetGCPercent(400)
	debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), 4<<30))
}

// Traffic is messages for some routes.
type Traffic struct {
	routes []shaper.Route
	// start is what the report's times count from.
	start    time.Time
	messages iter.Seq2[int, *shaper.Message]
	// counts has the number of messages for each route. unmatched counts the messages that no route takes.
	counts    []int
	unmatched int
}

// Run simulates the traffic. each, unless it is nil, is told of every message as it ends.
func (t *Traffic) Run(ctx context.Context, callTime time.Duration, each func(Outcome)) (*Report, error) {
	routes, tallies := make([]shaper.Route, len(t.routes)), make([]tally, len(t.routes))
	for i, route := range t.routes {
		route.Sink = offlineSink(route.Sink)
		routes[i], tallies[i] = route, newTally(t.counts[i])
	}
	start := t.start.UnixNano()
	counted := func(yield func(int, *shaper.Message) bool) {
		for i, m := range t.messages {
			tallies[i].published = append(tallies[i].published, time.Duration(m.Published.UnixNano()-start))
			if !yield(i, m) {
				return
			}
		}
	}
	err := shaper.Simulate(ctx, routes, callTime, counted, func(e shaper.Ending) {
		at := time.Duration(e.At.UnixNano() - start)
		wait := time.Duration(e.At.UnixNano() - e.Message.Published.UnixNano())
		if e.Outcome == delivered {
			wait -= callTime
		}
		tallies[e.Route].add(e, at, wait, callTime)
		if m := e.Message; each != nil {
			each(Outcome{
				Route: routes[e.Route].Name, Number: m.Sequence, Subject: m.Subject, Key: m.Key, Published: m.Published.UTC(),
				Outcome: e.Outcome, Reason: e.Reason, Detail: e.Detail, WaitSeconds: Seconds(wait),
			})
		}
	})
	if err != nil {
		return nil, err
	}
	report := &Report{Start: t.start.UTC(), Unmatched: t.unmatched}
	for i := range tallies {
		report.Routes = append(report.Routes, tallies[i].report(routes[i].Name))
	}
	return report, nil
}

// offlineSink returns a sink that refuses the same messages, and opens with no secret.
func offlineSink(sink shaper.Sink) shaper.Sink {
	if s, ok := sink.(sinks.HTTP); ok {
		s.TLS, s.OAuth2, s.Sign = sinks.TLS{}, nil, nil
		return s
	}
	return sink
}

// subjectsOf returns the subjects that a route takes. A route that names only a stream takes all subjects.
func subjectsOf(route shaper.Route) []string {
	switch s := route.Source.(type) {
	case sources.Core:
		return s.Subjects
	case sources.JetStream:
		if len(s.Subjects) > 0 {
			return s.Subjects
		}
	}
	return []string{">"}
}
