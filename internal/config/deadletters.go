package config

import (
	"slices"
	"strings"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/subject"
)

// maxForwarders bounds the routes that dead letters pass through, and so the work of finding them.
const maxForwarders = 32

// deadLetters names the dead letters of a namespace.
type deadLetters struct{ namespace string }

func (dead deadLetters) of(route string) string { return dead.namespace + ".dead." + route }

// holds reports whether a pattern matches only dead letters.
func (dead deadLetters) holds(pattern string) bool { return strings.HasPrefix(pattern, dead.of("")) }

// isStreamOf reports whether a route names the dead letters' stream as its source.
func (dead deadLetters) isStreamOf(t *routeTable) bool {
	return t.Source.Stream.v == store.Space{Namespace: dead.namespace}.Name("dead")
}

// forwarders returns the routes that take dead letters, and every route that they may publish to.
func (dead deadLetters) forwarders(routes []*routeTable) (found []*routeTable) {
	for _, t := range routes {
		if dead.isStreamOf(t) || slices.ContainsFunc(t.inputs(), dead.holds) {
			found = append(found, t)
		}
	}
	for i := 0; i < len(found) && len(found) <= maxForwarders; i++ {
		for _, out := range found[i].outputs() {
			published := out.parsed.Pattern(">")
			for _, t := range routes {
				// A source with a stream and no subjects may hold anything.
				takes := t.inputs() == nil || subject.Overlap(published, t.inputs()...)
				if takes && len(found) <= maxForwarders && !slices.Contains(found, t) {
					found = append(found, t)
				}
			}
		}
	}
	return found
}

// narrowDeadLetters lets routes take dead letters with no loop. A forwarding route must not take the
// dead letters of a forwarding route, so naming them is an error, and a wildcard is replaced by the
// dead-letter subjects of the other routes.
func (b *builder) narrowDeadLetters(routes []*routeTable, dead deadLetters) {
	forwarders := dead.forwarders(routes)
	if len(forwarders) > maxForwarders {
		b.report.fail(&forwarders[0].Source, "dead letters may pass through at most %d routes", maxForwarders)
		return
	}
	var safe, looping []string
	for _, t := range routes {
		if slices.Contains(forwarders, t) {
			looping = append(looping, dead.of(t.Name.v))
		} else {
			safe = append(safe, dead.of(t.Name.v))
		}
	}
	for _, t := range forwarders {
		written := t.Source.Subjects.items
		if dead.isStreamOf(t) && written == nil {
			written = []*text{{position: t.Source.Stream.position, v: dead.of("*")}}
		}
		var narrowed []*text
		for _, s := range written {
			switch {
			case !s.usable() || !dead.holds(s.v) && !dead.isStreamOf(t) || !subject.Overlap(s.v, looping...):
				narrowed = append(narrowed, s)
			case !subject.Overlap(s.v, safe...) || t.Source.Consumer.written(): // The user's own consumer cannot be narrowed.
				b.report.fail(s, "%q takes the dead letters of a route that forwards them, so each could go round without end: name another route's, as in %q", s.v, dead.of("ROUTE"))
				narrowed = append(narrowed, s)
			default:
				for _, name := range safe {
					if subject.Overlap(s.v, name) {
						narrowed = append(narrowed, &text{position: s.position, v: name, shown: name})
					}
				}
			}
		}
		t.Source.Subjects.items = narrowed
	}
}
