package config

import (
	"cmp"

	"github.com/shaper/shaper/internal/subject"
)

// maxRoutesPerStream is how many consumers a stream takes, unless its server or account allows more.
const maxRoutesPerStream = 1000

// checkStreams finds what a server would refuse when the worker creates the routes' streams and
// consumers. On the embedded server, the routes that name no stream all read one that the worker creates.
// Any other stream may exist already with settings of its own, so a doubt about it is only a warning.
func (b *builder) checkStreams(doc *document) {
	if b.opts.Need != NeedAll && b.opts.Need != NeedNothing { // Only run and check are about creating streams.
		return
	}
	uncapturable := []string{"$JS.>", "$SYS.>", "_INBOX.>", cmp.Or(doc.NATS.InboxPrefix.v, "_INBOX") + ".>"}
	readers := map[string]int{}
	for _, t := range doc.Routes.items {
		source := &t.Source
		named := source.Stream.written()
		if source.Type.v != "jetstream" || source.Consumer.written() || !named && !doc.embedded() {
			continue
		}
		report := b.report.fail
		if named {
			report = b.report.warn
		}
		readers[source.Stream.v]++
		if readers[source.Stream.v] == maxRoutesPerStream+1 {
			report(source, "a stream takes at most %d routes by default, and this is one more: give some routes another stream, or use one route with a key", maxRoutesPerStream)
		}
		for _, s := range source.Subjects.items {
			if doc.embedded() && s.usable() && subject.Overlap(s.v, uncapturable...) {
				report(s, "no stream can be created for %q, which overlaps the server's own subjects: start it with a word of your own, or name a stream that exists", s.v)
			}
		}
	}
}
