package config

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shaper/shaper/internal/rules"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

// routes checks and builds the routes. After a mistake it goes on, to find the others.
func (b *builder) routes(doc *document, file *File) []shaper.Route {
	if len(doc.Routes.items) == 0 && doc.Routes.state != bad && b.opts.Need != NeedServer {
		b.report.lacks(doc, "route", `the file has no [[route]]; "shaper init" writes one to start from`)
	}
	subjects := 0
	for _, t := range doc.Routes.items {
		if subjects += len(t.Source.Subjects.items); subjects > maxSubjects {
			b.report.fail(&t.Source.Subjects, "all routes together may have at most %d: use wildcards", maxSubjects)
			return nil
		}
	}
	b.checkSubjects(doc)
	b.checkStreams(doc)
	shared := b.sharedLimits(doc)
	names, ids, consumers := nameLines{}, nameLines{}, nameLines{}
	var routes []shaper.Route
	for _, t := range doc.Routes.items {
		if t.state == bad {
			continue
		}
		b.checkUnique(names, &t.Name, "route")
		if t.ID.written() {
			b.checkUnique(ids, &t.ID, "route's id or name")
		} else {
			b.checkUnique(ids, &t.Name, "route's id")
		}
		if consumer := t.Source.Consumer; t.Source.Stream.usable() && consumer.usable() {
			consumer.v = t.Source.Stream.v + "/" + consumer.v
			b.checkUnique(consumers, &consumer, "route's consumer")
		}
		route := b.route(t, shared)
		route.Source = b.source(&t.Source, file.UsesEmbedded())
		b.checkAsWorker(t, route)
		routes = append(routes, route)
	}
	b.checkCallers(doc)
	return routes
}

// checkAsWorker lets the sink validate itself, as it will when the worker starts. The checks in this
// package come first because they can name a key's line; this finds whatever they have missed.
func (b *builder) checkAsWorker(t *routeTable, route shaper.Route) {
	sink, ok := route.Sink.(interface{ Validate() error })
	if !ok || b.opts.Need != NeedAll || len(b.report.problems)+len(b.report.missing) > 0 {
		return
	}
	for _, err := range unjoin(sink.Validate()) {
		b.report.fail(&t.Sink, "%v", err)
	}
}

// nameLines holds the line on which each name was first used.
type nameLines map[string]int

// checkUnique reports a name that is already taken.
func (b *builder) checkUnique(names nameLines, name *text, owner string) {
	if !name.usable() {
		return
	}
	if line, ok := names[name.v]; ok {
		b.report.fail(name, "%.80q is already the %s on line %d", name.v, owner, line)
	} else {
		names[name.v] = name.line
	}
}

func (b *builder) route(t *routeTable, shared map[string]sharedLimit) shaper.Route {
	route := shaper.Route{
		Name:        t.Name.v,
		ID:          cmp.Or(t.ID.v, t.Name.v),
		Key:         t.Key.v,
		Ordered:     t.Ordered.on,
		MaxWait:     t.MaxWait.d,
		DropExpired: t.Expired.v == "drop",
		Retry:       b.retry(&t.Retry),
		Sink:        b.sinks.build(&t.Sink),
		Results:     t.Sink.Results.v,
	}
	if t.Priority.v != "0" && t.Priority.state != unknown {
		route.Priority = t.Priority.v
	}
	b.checkKey(&t.Key)
	b.timing(t, &route)
	if t.Expired.state == given && !t.MaxWait.written() {
		b.report.warn(&t.Expired, "has no effect without max_wait")
	}
	if wait := &t.Sink.Batch.Wait; t.Sink.Batch.written() && t.MaxWait.usable() && t.MaxWait.d <= wait.d {
		b.report.warn(&t.MaxWait, "messages can expire while their batch gathers for %s: make this longer", wait)
	}

	// onlyWait names the kind of limit that may not overflow, if this route's are of such a kind.
	var onlyWait string
	if t.Sink.Batch.written() {
		onlyWait = rules.BatchLimits
	} else if t.NotBefore.written() || t.Collapse.written() {
		onlyWait = rules.TimedLimits
	}
	names := nameLines{}
	for _, l := range t.Limits.items {
		b.checkUnique(names, &l.Name, "limit")
		route.Limits = append(route.Limits, b.limit(l, t.Sink.Type.v == "http", onlyWait))
	}
	for _, name := range t.SharedLimits.items {
		b.checkUnique(names, name, "limit")
		if l, ok := shared[name.v]; ok {
			route.Limits = append(route.Limits, l.limit)
			t.shared = append(t.shared, l.table)
		} else if name.usable() && shared != nil {
			b.report.lacks(name, "shared_limit", "shared_limits: no [[shared_limit]] is named %q%s", name.v, b.suggest(name.v, shared))
		}
	}

	route.Lookup = b.lookup(t, route)

	keyed := slices.IndexFunc(t.limits(), func(l *limitTable) bool { return l.Key.written() })
	switch {
	case t.Ordered.on && !t.Key.written() && keyed >= 0:
		b.report.warn(&t.Ordered, "with no key, the whole route is one line and each key waits for the others: add key = %q to [[route]]", t.limits()[keyed].Key.shown)
	case len(t.Limits.items)+len(t.SharedLimits.items) == 0:
		b.report.warn(t, "has no limit, so messages leave as fast as the sink takes them")
	}
	return route
}

// suggest is didYouMean among the shared limits, unless there are too many errors to be worth it.
func (b *builder) suggest(name string, shared map[string]sharedLimit) string {
	if len(b.report.missing) > maxProblems {
		return ""
	}
	return didYouMean(name, slices.Sorted(maps.Keys(shared)))
}

// limits returns the route's own limits, and then the shared ones.
func (t *routeTable) limits() []*limitTable { return slices.Concat(t.Limits.items, t.shared) }

// checkKey checks the key of a route or a limit.
func (b *builder) checkKey(key *templateValue) {
	switch {
	case key.usable() && key.parsed.UsesKey():
		b.report.fail(key, "a key cannot be made of {key}: use {subject.2}, {header.Name} or {json.field}")
	case key.constant():
		b.report.warn(key, "%q is the same for every message: a template such as {subject.2} or {json.%s} tells them apart", key.shown, key.shown)
	}
}

func (b *builder) retry(t *retryTable) shaper.Retry {
	// A default gives way to the value that was written.
	switch {
	case !t.Backoff.usable() || !t.MaxBackoff.usable() || t.Backoff.d <= t.MaxBackoff.d:
	case t.Backoff.state == defaulted:
		t.Backoff.d = t.MaxBackoff.d
	case t.MaxBackoff.state == defaulted:
		t.MaxBackoff.d = t.Backoff.d
	default:
		b.report.fail(&t.MaxBackoff, "%s is shorter than backoff, %s", t.MaxBackoff.v, t.Backoff.v)
	}
	return shaper.Retry{Attempts: int(t.Attempts.n), Backoff: t.Backoff.d, MaxBackoff: t.MaxBackoff.d}
}

func (b *builder) source(t *sourceTable, embedded bool) shaper.Source {
	if t.Type.v == "http" {
		return sources.HTTP{Listen: t.Listen.v, Token: t.Token.v, MaxBytes: t.MaxBytes.bytes}
	}
	if t.usable() && len(t.Subjects.items) == 0 && t.Subjects.state != bad && !t.Stream.written() {
		b.report.lacks(t, "subjects", `[route.source] needs subjects, such as ["jobs.>"]%s`, when(t.Type.v != "core", ", or a stream"))
	}
	for _, s := range t.Subjects.items {
		if s.usable() && strings.Contains(s.v, ",") {
			b.report.warn(s, `%.80q is one subject, comma and all: write several as ["a", "b"]`, s.v)
		}
	}
	subjects := subject.Reduce(values(t.Subjects))
	if t.Type.v == "core" {
		return sources.Core{Subjects: subjects, MaxBytes: t.MaxBytes.bytes}
	}
	for _, own := range []field{&t.Deliver, &t.AckWait} {
		if t.Consumer.written() && own.at().state == given {
			b.report.warn(own, "has no effect, since consumer %q has its own", t.Consumer.shown)
		}
	}
	return sources.JetStream{
		Subjects:     subjects,
		Stream:       t.Stream.v,
		Consumer:     t.Consumer.v,
		Deliver:      sources.Deliver(t.Deliver.v),
		AckWait:      t.AckWait.d,
		CreateStream: embedded,
	}
}

func values(l list[text]) (texts []string) {
	for _, item := range l.items {
		texts = append(texts, item.v)
	}
	return texts
}

// when formats a clause that is only there on a condition.
func when(condition bool, format string, args ...any) string {
	if !condition {
		return ""
	}
	return fmt.Sprintf(format, args...)
}
