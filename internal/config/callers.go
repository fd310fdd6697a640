package config

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strings"
)

// takesCallers reports whether the route's source is http.
func (t *routeTable) takesCallers() bool { return t.Source.Type.v == "http" }

// checkCallers checks what depends on whether a route's source is http.
func (b *builder) checkCallers(doc *document) {
	listeners := []*address{&doc.Admin.Listen}
	if !doc.NATS.URL.written() && !doc.NATS.Context.written() {
		listeners = append(listeners, &doc.Embedded.Listen)
	}
	for _, t := range doc.Routes.items {
		if t.state == bad || !t.Source.Type.usable() {
			continue
		}
		b.checkPlaceholders(t)
		if !t.takesCallers() {
			continue
		}
		b.checkCallerKeys(t)
		listen := &t.Source.Listen
		if !listen.usable() {
			continue
		}
		if !listen.loopback() && !t.Source.Token.written() {
			b.report.fail(listen, "other machines can reach %q, and could spend the sink's credentials, so the source needs a token", listen.v)
		}
		if i := slices.IndexFunc(listeners, listen.clashes); i >= 0 {
			b.report.fail(listen, "%q is taken by another listener of this worker, at %q", listen.v, listeners[i].v)
		}
		listeners = append(listeners, listen)
		if t.Sink.URL.usable() && strings.HasPrefix(strings.TrimSuffix(t.Sink.URL.v, "/")+"/", "http://"+listen.v+"/") {
			b.report.fail(&t.Sink.URL, "is the route's own listener, so each request would go round without end")
		}
	}
}

// clashes reports whether one process cannot listen at both addresses.
func (a *address) clashes(other *address) bool {
	host, port, _ := net.SplitHostPort(a.v)
	otherHost, otherPort, _ := net.SplitHostPort(other.v)
	everywhere := func(host string) bool { return host == "" || net.ParseIP(host).IsUnspecified() }
	return other.usable() && port == otherPort && (a.v == other.v || port != "0" && (everywhere(host) || everywhere(otherHost)))
}

// checkCallerKeys says why each key that cannot go with an http source cannot.
func (b *builder) checkCallerKeys(t *routeTable) {
	const (
		ownBody = "the caller's body is passed on as it is"
		waiting = "a caller waits for its answer now, and is not stored for later"
	)
	sink := &t.Sink
	for _, c := range []struct {
		key field
		why string
	}{
		{&t.Retry, "each request makes one call, and its caller decides whether to try again"},
		{&t.Expired, "a caller that cannot start within max_wait gets 429, and nothing is stored"},
		{&t.NotBefore, waiting},
		{&t.Collapse, "each caller needs its own answer, so none can stand in for another"},
		{&sink.Batch, "each caller needs its own answer, so each makes its own call"},
		{&sink.Results, "the answer goes to the caller"},
		{&sink.Method, "the caller's method is passed on"},
		{&sink.ForwardHeaders, "all of the caller's headers are passed on"},
		{&sink.IdempotencyHeader, "the caller's own idempotency key is passed on, and none is added"},
		{&sink.Body, ownBody}, {&sink.Form, ownBody}, {&sink.JSON, ownBody}, {&sink.JSONDefaults, ownBody},
	} {
		if c.key.at().state == given {
			b.report.fail(c.key, "cannot go with an http source: %s", c.why)
		}
	}
	if sink.Type.usable() && sink.Type.v != "http" {
		b.report.fail(&sink.Type, `must be "http", since the callers of an http source wait for an API's answer`)
	}
	if sink.URL.usable() && sink.URL.parsed.MessageGivesHost() {
		b.report.fail(&sink.URL, "a caller cannot choose the host: write a fixed one, or take it from a lookup")
	}
}

// checkPlaceholders finds those that the route's source has no value for.
func (b *builder) checkPlaceholders(t *routeTable) {
	sink := &t.Sink
	all := []*templateValue{&t.Key, &t.Priority.templateValue, &t.Lookup.Key, &t.NotBefore, &t.Timezone, &t.Collapse.Key, &sink.URL, &sink.Subject, &sink.Results, &sink.Body}
	for _, l := range t.limits() {
		all = append(all, &l.Key, &l.Cost.templateValue)
	}
	for _, entry := range slices.Concat(sink.Headers.items, sink.Form.items) {
		all = append(all, &entry.templateValue)
	}
	for _, value := range all {
		switch {
		case !value.usable() || value.parsed == nil:
		case t.takesCallers() && value.parsed.UsesSubject():
			b.report.fail(value, "the callers of route %q have no subject: use {path.2}, {header.Name} or {json.field}", t.Name.v)
		case !t.takesCallers() && value.parsed.UsesRequest():
			b.report.fail(value, "only an http source has {method} and {path}, and route %q has another", t.Name.v)
		}
	}
}

// describeCallers rewords the summary of a route whose source is http.
func (t *routeTable) describeCallers(s *Summary) {
	source, sink := &t.Source, &t.Sink
	s.Source = fmt.Sprintf("callers at http://%s%s; up to %s of bodies wait, in memory", &source.Listen, when(source.Token.written(), ", with a token"), &source.MaxBytes)
	s.Lines, _, _ = strings.Cut(s.Lines, "; a message older")
	s.Lines += fmt.Sprintf("; a caller that cannot start within %s gets 429", cmp.Or(when(t.MaxWait.written(), "%s", &t.MaxWait), "30s"))
	s.Sink = fmt.Sprintf("each request is passed on to %s%s, and may be silent for %s", origin(&sink.URL.text),
		when(sink.Concurrency.written(), ", up to %s at once", &sink.Concurrency), &sink.Timeout)
	s.Retry = "none: the caller gets the API's answer"
	for i := range s.Limits {
		s.Limits[i].Allows = strings.NewReplacer("the excess is dropped", "the excess gets 429", "the excess is dead-lettered", "the excess gets 429").Replace(s.Limits[i].Allows)
	}
}
