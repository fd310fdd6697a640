package config

import (
	"cmp"
	"slices"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/subject"
)

// checkSubjects finds routes that would take in shaper's own traffic, or their own output.
func (b *builder) checkSubjects(doc *document) {
	own, dead := store.OwnSubjects(doc.NATS.Namespace.v), deadLetters{doc.NATS.Namespace.v}
	b.narrowDeadLetters(doc.Routes.items, dead)
	requests := []string{"$JS.API.INFO", "$JS.API.STREAM.INFO.x", cmp.Or(doc.NATS.InboxPrefix.v, "_INBOX") + ".x.x"}
	for _, t := range doc.Routes.items {
		if t.Source.Subjects.state == bad {
			continue
		}
		for _, s := range t.Source.Subjects.items {
			// With a stream named, a wildcard only chooses among what that stream has.
			filters := t.Source.Stream.written() && (s.v == ">" || s.v != "" && s.v[0] == '*')
			switch {
			case !s.usable() || filters || dead.holds(s.v):
			case subject.Overlap(s.v, requests...):
				b.report.fail(s, "%q would take in shaper's own requests to the server: start it with a fixed word, as in \"jobs.>\"", s.v)
			case subject.Overlap(s.v, own...):
				b.report.fail(s, "%q would take in shaper's own subjects, under %q: choose others, or another namespace in [nats]", s.v, doc.NATS.Namespace.v)
			}
		}
		for _, out := range t.outputs() {
			b.checkOutput(t, out, own)
		}
	}
	b.checkCycles(doc.Routes.items)
}

// inputs returns the subjects that the route is known to take.
func (t *routeTable) inputs() (subjects []string) {
	for _, s := range t.Source.Subjects.items {
		if s.usable() {
			subjects = append(subjects, s.v)
		}
	}
	return subjects
}

// outputs returns the templates of the subjects that the route publishes to.
func (t *routeTable) outputs() []*templateValue {
	return slices.DeleteFunc([]*templateValue{&t.Sink.Subject, &t.Sink.Results}, func(p *templateValue) bool { return !p.usable() })
}

func (b *builder) checkOutput(t *routeTable, out *templateValue, own []string) {
	inputs := t.inputs()
	if subject.Within([]string{out.parsed.Pattern(">")}, own) {
		b.report.fail(out, "%q is among shaper's own subjects", out.v)
		return
	}
	for _, in := range inputs {
		if subject.Within([]string{out.parsed.Pattern(in)}, inputs) {
			b.report.fail(out, "%q feeds the route's own subjects (%s), so each message would go round without end", out.v, in)
			return
		}
	}
	if i := slices.IndexFunc(inputs, func(in string) bool { return subject.Overlap(out.parsed.Pattern(in), inputs...) }); i >= 0 {
		b.report.warn(out, "for some messages %q may feed the route's own subjects (%s): start it with a word that they do not have", out.v, inputs[i])
	}
}

// checkCycles follows what each route publishes through the other routes, and reports a route whose
// whole output comes back to it. It gives up after a bounded number of steps.
func (b *builder) checkCycles(routes []*routeTable) {
	inputs := make([][]string, len(routes))
	for i, t := range routes {
		inputs[i] = t.inputs()
	}
	steps := 2_000_000
	onPath := make([]bool, len(routes))
	// leadsBack reports whether the messages that route at takes under filter come round to route start.
	var leadsBack func(start, at int, filter string) bool
	leadsBack = func(start, at int, filter string) bool {
		onPath[at] = true
		defer func() { onPath[at] = false }()
		for _, out := range routes[at].outputs() {
			published := out.parsed.Pattern(filter)
			for next := range routes {
				if steps -= 1 + len(inputs[next]); steps < 0 {
					return false
				}
				if !subject.Within([]string{published}, inputs[next]) {
					continue
				}
				if next == start {
					b.report.fail(out, "%q feeds route %q, whose messages lead back here, so each would go round without end", out.v, routes[start].Name.v)
					return true
				}
				if !onPath[next] && leadsBack(start, next, published) {
					return true
				}
			}
		}
		return false
	}
	for start := range routes {
		for _, in := range inputs[start] {
			leadsBack(start, start, in)
		}
	}
}
