package config

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shaper/shaper/internal/jsonpath"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
)

// outcomes gives the meaning of a rule's words.
var outcomes = map[string]shaper.Outcome{
	"delivered": shaper.Delivered, "retry": shaper.Failed, "throttled": shaper.Throttled,
	"outage": shaper.Outage, "dead_letter": shaper.Rejected, "drop": shaper.Dropped,
}

// sinkBuilder makes a route's sink of its table, and reports the values that do not go together.
type sinkBuilder struct {
	report *report
	// dir is the file's folder, as an absolute path.
	dir string
}

func (b *sinkBuilder) build(t *sinkTable) shaper.Sink {
	switch t.Type.v {
	case "nats":
		return sinks.NATS{Subject: t.Subject.v}
	case "jetstream":
		return sinks.JetStream{Subject: t.Subject.v}
	case "http":
		return b.http(t)
	default: // "file", or a type that is bad or unknown
		return b.file(t)
	}
}

func (b *sinkBuilder) file(t *sinkTable) sinks.File {
	if t.Path.usable() && t.Path.v == filepath.Join(b.dir, filepath.Base(b.report.path)) {
		b.report.fail(&t.Path, "is this file itself")
	}
	if info, err := os.Stat(t.Path.v); t.Path.usable() && t.Path.v != "-" && (err == nil && info.IsDir() || strings.HasSuffix(t.Path.shown, "/")) {
		b.report.fail(&t.Path, "names a folder, and must name a file")
	}
	if t.Path.usable() && datePattern.MatchString(t.Path.shown) {
		b.report.warn(&t.Path, "is one fixed file: %%Y and the like are not filled in")
	}
	return sinks.File{Path: t.Path.v}
}

func (b *sinkBuilder) http(t *sinkTable) sinks.HTTP {
	sink := sinks.HTTP{
		URL:                 t.URL.v,
		Headers:             t.Headers.byKey(),
		Method:              t.Method.v,
		Timeout:             t.Timeout.d,
		Concurrency:         int(t.Concurrency.n),
		ConcurrencyPerKey:   int(t.ConcurrencyPerKey.n),
		IdempotencyHeader:   t.IdempotencyHeader.v,
		NoIdempotencyHeader: t.IdempotencyHeader.v == "",
		TLS:                 sinks.TLS{CA: t.TLSCA.data, Cert: t.TLSCert.data, Key: t.TLSKey.data},
		Body:                t.Body.v,
		NoBody:              t.Body.usable() && t.Body.v == "",
		JSONDefaults:        t.JSONDefaults.json,
		Form:                t.Form.byKey(),
		JSON:                t.JSON.json,
		Sign:                b.sign(&t.Sign),
		AllowNetworks:       b.allowNetworks(t),
		ThrottleRoute:       t.ThrottleScope.v == "route",
		// These are only the sink's own secrets: another route's new secret must not make this sink differ.
		Secrets: distinct(slices.Concat(t.URL.secrets, t.Headers.secrets, t.BasicAuth.secrets, t.OAuth2.secrets, t.Sign.secrets)),
		Private: distinct(slices.Concat(t.Body.secrets, t.Form.secrets, t.JSON.secrets, t.JSONDefaults.secrets)),
	}
	if t.ForwardHeaders.written() {
		sink.ForwardHeaders = append([]string{}, values(t.ForwardHeaders)...)
	}
	if a := &t.BasicAuth; a.written() {
		sink.BasicAuth = &sinks.BasicAuth{User: a.User.v, Password: a.Password.v}
	}
	if o := &t.OAuth2; o.written() {
		sink.OAuth2 = b.oauth2(o)
	}
	if batch := &t.Batch; batch.written() {
		sink.Batch = sinks.Batch{Size: int(batch.Size.n), Wait: batch.Wait.d, Wrap: batch.Wrap.v}
	}
	for _, rule := range t.Rules.items {
		sink.Rules = append(sink.Rules, b.rule(rule))
	}
	b.checkHTTP(t)
	b.checkBody(t)
	b.checkHeaders(t)
	return sink
}

func (b *sinkBuilder) oauth2(t *oauth2Table) *sinks.OAuth2 {
	grant := &sinks.OAuth2{
		TokenURL: t.TokenURL.v, ClientID: t.ClientID.v, ClientSecret: t.ClientSecret.v,
		Scopes: values(t.Scopes), Params: t.Params.byKey(), Header: t.Header.v,
	}
	for _, param := range t.Params.items {
		if param.constant() {
			grant.Params[param.key], _ = param.parsed.Constant()
		} else if param.usable() && param.parsed.UsesMessage() {
			b.report.fail(param, "cannot depend on a message, since all calls share one token: write {{ for a brace")
		}
		if param.key == "scope" {
			b.report.exclusive("both give the scope", &t.Scopes, param)
		}
	}
	return grant
}

func (b *sinkBuilder) checkBody(t *sinkTable) {
	b.report.exclusive("a call has one body", &t.Form, &t.JSON, &t.JSONDefaults, &t.Body)
	b.report.exclusive("a batch is a JSON array", &t.Form, &t.Batch)
	if t.Form.usable() && len(t.Form.items) == 0 {
		b.report.warn(&t.Form, `is empty, so it has no effect and the message's own body is sent: to send none, write body = ""`)
	}
	if t.Body.usable() {
		alone := sinks.HTTP{URL: "http://localhost", Body: t.Body.v, NoBody: t.Body.v == "", Batch: sinks.Batch{Size: int(t.Batch.Size.n)}}
		if contentType := t.header("Content-Type"); contentType != nil {
			alone.Headers = map[string]string{"Content-Type": contentType.v}
		}
		if err := alone.Validate(); err != nil {
			b.report.fail(&t.Body, "%s", strings.TrimPrefix(err.Error(), "body: "))
		}
	}
	if t.Method.v == http.MethodGet && (len(t.Form.items) > 0 || t.JSON.written() || t.JSONDefaults.written() || t.Batch.written()) {
		b.report.warn(&t.Method, "most APIs ignore the body of a GET: put the values in the url")
	}
}

// header returns the entry of headers with this name in any letter case, or nil.
func (t *sinkTable) header(name string) *templateEntry {
	for _, entry := range t.Headers.items {
		if strings.EqualFold(entry.key, name) {
			return entry
		}
	}
	return nil
}

// checkHeaders has the sink judge each header on its own, so that a fault gets its line.
func (b *sinkBuilder) checkHeaders(t *sinkTable) {
	check := func(at field, name string) {
		if at.at().state != given || name == "" || len(b.report.problems) > maxProblems {
			return
		}
		if alone := (sinks.HTTP{URL: "http://localhost", Headers: map[string]string{name: ""}}); alone.Validate() != nil {
			b.report.fail(at, "%q is not a header that can be set", name)
		}
	}
	for _, header := range t.Headers.items {
		check(header, header.key)
	}
	for _, name := range append(t.ForwardHeaders.items, &t.IdempotencyHeader, &t.OAuth2.Header, &t.Sign.Header) {
		check(name, name.v)
	}
}

func (b *sinkBuilder) checkHTTP(t *sinkTable) {
	inHeaders := func(name string) field {
		if entry := t.header(name); entry != nil {
			return entry
		}
		return &position{}
	}
	if name := t.OAuth2.Header.v; name == "" || strings.EqualFold(name, "Authorization") {
		b.report.exclusive("each of them gives the Authorization header", inHeaders("Authorization"), &t.BasicAuth, &t.OAuth2)
	} else {
		b.report.exclusive("each of them gives the Authorization header", inHeaders("Authorization"), &t.BasicAuth)
		b.report.exclusive("they give the same header", inHeaders(name), &t.OAuth2.Header)
	}
	b.report.checkTLS(&t.TLSCA, &t.TLSCert, &t.TLSKey)

	for _, file := range []*namedFile{&t.TLSCA, &t.TLSCert} {
		if file.usable() && strings.HasPrefix(strings.ToLower(t.URL.v), "http://") && !t.OAuth2.written() {
			b.report.warn(file, "has no effect, since the url starts with http:// and not https://")
		}
	}
	if user := &t.BasicAuth.User; user.usable() && !user.lookedUp && strings.Contains(user.v, ":") {
		b.report.fail(user, "cannot have a colon: give what follows it as the password")
	}
	if tokenURL := &t.OAuth2.TokenURL; tokenURL.usable() {
		if _, err := template.ParseLookups(tokenURL.v, template.URL); err != nil {
			b.report.fail(tokenURL, "%v", err)
		}
	}
	if per := &t.ConcurrencyPerKey; per.usable() && t.Concurrency.usable() && per.n > t.Concurrency.n {
		b.report.warn(per, "%d has no effect above concurrency, which is %d", per.n, t.Concurrency.n)
	}
}

// checkPath checks a path into an answer.
func (b *sinkBuilder) checkPath(t *text) {
	if !t.usable() || t.v == "." {
		return
	}
	switch path, err := jsonpath.Parse(t.v); {
	case err != nil:
		b.report.fail(t, "%v", err)
	case path.Suspect != "":
		b.report.warn(t, "looks for a field that is named exactly %.80q, since a path has no patterns: a name after an array applies to each element, as in errors.code", path.Suspect)
	}
}

func (b *sinkBuilder) rule(t *ruleTable) sinks.Rule {
	rule := sinks.Rule{
		Status:       statuses(t.Status),
		BodyContains: t.BodyContains.v,
		JSON:         t.JSON.v,
		Equals:       t.Equals.json,
		Error:        sinks.Fault(t.Error.v),
		Items:        t.Items.v,
		ItemIndex:    t.ItemIndex.v,
		ItemID:       t.ItemID.v,
		MessageID:    t.MessageID.v,
		Outcome:      outcomes[t.Outcome.v],
	}
	b.report.warnOfPattern(&t.BodyContains, "write one rule for each text")
	b.report.warnOfPattern(&t.Equals.text, "write one rule for each value, or use body_contains")
	for _, path := range []*text{&t.JSON, &t.Items, &t.ItemIndex, &t.ItemID} {
		b.checkPath(path)
	}
	b.report.exclusive("an item names its message in one way", &t.ItemIndex, &t.ItemID)
	onAnswer := len(t.Status.items) > 0 || t.Status.state == bad || t.BodyContains.written() || t.JSON.written() || t.Items.written()
	namesMessages := t.ItemIndex.written() || t.ItemID.written()
	switch {
	case namesMessages && !t.Items.written():
		b.report.fail(t, "item_index and item_id need items, the path of the list in the answer")
	case t.ItemID.written() != t.MessageID.written():
		b.report.fail(t, `item_id and message_id go together, as in item_id = "id" and message_id = "{json.id}"`)
	case t.Items.written() && !namesMessages && !t.JSON.written() && !t.BodyContains.written():
		b.report.fail(&t.Items, "needs item_index or item_id to name the failed messages, or json or body_contains to pick them out")
	case t.JSON.written() && !t.Equals.written() && !t.Items.written():
		b.report.lacks(&t.JSON, "equals", "json: needs equals, the value that must be at that path")
	case t.Equals.written() && !t.JSON.written():
		b.report.lacks(&t.Equals, "json", "equals: needs json, the path of the value to compare")
	case onAnswer && t.Error.usable():
		b.report.fail(&t.Error, "a call that got no answer has no status or body, so this rule can never match: make it two")
	case !onAnswer && !t.Error.written() && t.usable() && len(b.report.misplaced) == 0:
		b.report.fail(t, "needs something to match: status, body_contains, json or error")
	}
	return rule
}
