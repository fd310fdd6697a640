package httpsink

import (
	"cmp"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
)

// grant is one request for an OAuth2 token. Tenants with the same grant share a token.
type grant struct {
	tokenURL, id, secret string
	// scopes has spaces between its elements, and params is a URL-encoded form.
	scopes, params string
}

// secrets returns the client's secret in the forms in which it is sent.
func (g grant) secrets() []string {
	return []string{g.secret, BasicAuth{url.QueryEscape(g.id), url.QueryEscape(g.secret)}.encoded()}
}

// grantTemplate is an OAuth2, parsed.
type grantTemplate struct {
	tokenURL, id, secret, scopes *template.Template
	params                       map[string]*template.Template
}

func (t *grantTemplate) all() []*template.Template {
	return slices.AppendSeq([]*template.Template{t.tokenURL, t.id, t.secret, t.scopes}, maps.Values(t.params))
}

// render returns the zero grant if t is nil.
func (t *grantTemplate) render(e *shaper.Entry) (g grant, err error) {
	if t == nil {
		return g, nil
	}
	text := func(part *template.Template) string {
		value, bad := part.RenderEntry(e)
		err = cmp.Or(err, bad)
		return value
	}
	params := url.Values{}
	for name, param := range t.params {
		params.Set(name, text(param))
	}
	g = grant{text(t.tokenURL), text(t.id), text(t.secret), text(t.scopes), params.Encode()}
	return g, err
}

// tokens has a tokenSource for each grant in use. A nil *tokens gives nil sources.
type tokens struct {
	client *http.Client
	// prefix goes before a token in its header.
	prefix string
	// hidden is what the sink blanks out of any error.
	hidden secrets
	// perTenant says that entries give a part of the grant.
	perTenant bool
	// only is the one source of a sink that is not perTenant, which is found with no lock.
	only *tokenSource

	mu      sync.Mutex
	sources map[grant]*tokenSource
	// pruneAt is the number of sources at which those with no token are next removed.
	pruneAt int
}

func newTokens(s Sink, t *grantTemplate, transport *http.Transport, hidden secrets) *tokens {
	if t == nil {
		return nil
	}
	// The next token is needed long after an idle connection would have been closed.
	transport = transport.Clone()
	transport.DisableKeepAlives, transport.DisableCompression = true, false
	if t.tokenURL.LooksUpHost() {
		transport = guard(s.AllowNetworks).protect(transport)
	}
	ts := &tokens{
		client: &http.Client{
			Transport:     transport,
			Timeout:       tokenTimeout,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		hidden:    hidden,
		perTenant: slices.ContainsFunc(t.all(), (*template.Template).UsesLookup),
		sources:   map[grant]*tokenSource{},
	}
	// Issuers give token_type as "bearer", "BearerToken" or "JWT", while their APIs all want this word.
	if strings.EqualFold(s.OAuth2.headerName(), "Authorization") {
		ts.prefix = "Bearer "
	}
	if !ts.perTenant {
		fixed, _ := t.render(nil) // Only an entry's values can fail.
		ts.only = &tokenSource{tokens: ts, config: fixed.config(), tenantSecrets: func() secrets { return nil }}
	}
	return ts
}

// of returns the source of a tenant's tokens.
func (ts *tokens) of(t *tenant) *tokenSource {
	if ts == nil {
		return nil
	}
	if ts.only != nil {
		return ts.only
	}
	ts.mu.Lock()
	defer ts.mu.Unlock()
	source := ts.sources[t.grant]
	if source != nil {
		return source
	}
	if len(ts.sources) >= ts.pruneAt {
		now := time.Now()
		maps.DeleteFunc(ts.sources, func(_ grant, source *tokenSource) bool { return source.unused(now) })
		ts.pruneAt = max(2*len(ts.sources), 64)
	}
	source = &tokenSource{tokens: ts, config: t.grant.config(), tenantSecrets: t.secrets, madeAt: time.Now()}
	ts.sources[t.grant] = source
	return source
}
