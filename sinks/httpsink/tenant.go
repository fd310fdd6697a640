package httpsink

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
)

// tenant is all that the calls with one lookup entry have in common. A sink with no {lookup.…} has a
// single tenant. It is immutable.
type tenant struct {
	entry *shaper.Entry
	// url is set if the URL is the same for every message, and host if at least its host is.
	url  *url.URL
	host host
	// basic is the value of an Authorization header with a user and password, or nil.
	basic []string
	sign  signer // nil if calls are not signed
	// grant is how OAuth2 tokens are asked for. It is zero without OAuth2.
	grant grant
	// secrets returns what must be blanked out of answers, beyond the sink's own secrets.
	secrets func() secrets
}

// tenants makes the tenant of each entry, and keeps those that were used lately.
type tenants struct {
	url                    *template.Template
	user, password, secret *template.Template // each may be nil
	sign                   *Sign
	grant                  *grantTemplate // nil without OAuth2

	// lookingUp has every template of the sink that has {lookup.…}.
	lookingUp []*template.Template
	// only is set if lookingUp is empty.
	only *tenant
	// recent has one place for each hash of a key. A tenant that has lost its place is made again, so the
	// memory is bounded and no call takes a lock.
	recent []atomic.Pointer[tenant]
	seed   maphash.Seed
}

const recentTenants = 1 << 14

// newTenants takes the sink's parsed URL, and its other templates that are not credentials.
func newTenants(s Sink, target *template.Template, others []*template.Template) (*tenants, error) {
	ts := &tenants{url: target, sign: s.Sign}
	var errs []error
	all := append([]*template.Template{target}, others...)
	parse := func(key, text string, use template.Use) *template.Template {
		parsed, err := template.ParseLookups(text, use)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", key, err))
		}
		all = append(all, parsed)
		return parsed
	}
	if a := s.BasicAuth; a != nil {
		ts.user, ts.password = parse("basic_auth: user", a.User, template.Text), parse("basic_auth: password", a.Password, template.Text)
	}
	if s.Sign != nil {
		ts.secret = parse("sign: secret", s.Sign.Secret, template.Text)
	}
	if o := s.OAuth2; o != nil {
		ts.grant = &grantTemplate{
			tokenURL: parse("oauth2: token_url", o.TokenURL, template.URL),
			id:       parse("oauth2: client_id", o.ClientID, template.Text),
			secret:   parse("oauth2: client_secret", o.ClientSecret, template.Text),
			scopes:   parse("oauth2: scopes", strings.Join(o.Scopes, " "), template.Text),
			params:   map[string]*template.Template{},
		}
		for _, name := range slices.Sorted(maps.Keys(o.Params)) {
			ts.grant.params[name] = parse("oauth2: params: "+name, o.Params[name], template.Text)
		}
	}
	if len(errs) > 0 {
		return nil, errors.Join(errs...)
	}
	ts.lookingUp = slices.DeleteFunc(all, func(t *template.Template) bool { return t == nil || !t.UsesLookup() })
	var err error
	if len(ts.lookingUp) == 0 {
		ts.only, err = ts.newTenant(nil)
		return ts, err
	}
	if ts.secret != nil && !ts.secret.UsesLookup() {
		_, err = ts.signer(nil)
	}
	ts.recent, ts.seed = make([]atomic.Pointer[tenant], recentTenants), maphash.MakeSeed()
	return ts, err
}

// of returns the tenant of an entry. It fails only for an entry that ReadEntry refuses.
func (ts *tenants) of(e *shaper.Entry) (*tenant, error) {
	if ts.only != nil {
		return ts.only, nil
	}
	e = cmp.Or(e, template.EmptyEntry)
	place := &ts.recent[maphash.String(ts.seed, e.Key())%recentTenants]
	if t := place.Load(); t != nil && t.entry == e {
		return t, nil
	}
	t, err := ts.newTenant(e)
	if err == nil {
		place.Store(t)
	}
	return t, err
}

// ReadEntry implements shaper.EntryReader.
func (ts *tenants) ReadEntry(e *shaper.Entry) ([]string, error) {
	values, err := ts.values(e)
	if err == nil {
		_, err = ts.of(e)
	}
	return values, err
}

func (ts *tenants) values(e *shaper.Entry) (values []string, err error) {
	for _, t := range ts.lookingUp {
		if values, err = t.ReadEntry(values, e); err != nil {
			return nil, err
		}
	}
	return values, nil
}

func (ts *tenants) newTenant(e *shaper.Entry) (*tenant, error) {
	t := &tenant{entry: e}
	u, err := ts.url.URLFor(e)
	if err != nil {
		return nil, err
	}
	if !ts.url.MessageGivesHost() {
		t.host = hostOf(u)
	}
	if !ts.url.UsesMessage() {
		t.url = u
	}
	auth, authErr := ts.basicAuth(e, u)
	if auth != nil {
		t.basic = []string{"Basic " + auth.encoded()}
	}
	var signErr, grantErr error
	t.sign, signErr = ts.signer(e)
	t.grant, grantErr = ts.grant.render(e)
	t.secrets = func() secrets { return nil }
	if e != nil {
		t.secrets = sync.OnceValue(func() secrets { return ts.secretsOf(t, auth) })
	}
	return t, cmp.Or(authErr, signErr, grantErr)
}

// basicAuth returns the sink's user and password, or else those before the host of u, or else nil.
func (ts *tenants) basicAuth(e *shaper.Entry, u *url.URL) (*BasicAuth, error) {
	if ts.user == nil {
		return authIn(u), nil
	}
	user, userErr := ts.user.RenderEntry(e)
	password, passwordErr := ts.password.RenderEntry(e)
	if ts.user.UsesLookup() && strings.Contains(user, ":") {
		userErr = errors.New("basic_auth: the user cannot have a colon")
	}
	return &BasicAuth{user, password}, cmp.Or(userErr, passwordErr)
}

// authIn returns the user and password before a URL's host, or nil.
func authIn(u *url.URL) *BasicAuth {
	if u.User == nil {
		return nil
	}
	password, _ := u.User.Password()
	return &BasicAuth{u.User.Username(), password}
}

func (ts *tenants) signer(e *shaper.Entry) (signer, error) {
	if ts.secret == nil {
		return nil, nil
	}
	secret, err := ts.secret.RenderEntry(e)
	if err != nil {
		return nil, err
	}
	return ts.sign.withSecret(secret)
}

// secretsOf returns every value that was looked up for t, and what calls make of those values.
func (ts *tenants) secretsOf(t *tenant, auth *BasicAuth) secrets {
	texts, _ := ts.values(t.entry) // ReadEntry has passed the entry.
	if ts.secret != nil {
		secret, _ := ts.secret.RenderEntry(t.entry)
		texts = append(texts, signingSecrets(secret)...)
	}
	if auth != nil {
		texts = append(texts, auth.Password, auth.encoded())
	}
	if ts.grant != nil {
		texts = append(texts, t.grant.secrets()...)
	}
	if ts.url.LooksUpHost() && t.host.address != "" {
		texts = append(texts, (&url.URL{Host: t.host.address}).Hostname())
	}
	return newSecrets(texts...)
}

// signingSecrets returns each of the secrets in a Sign's Secret, without its prefix.
func signingSecrets(secret string) []string {
	return strings.Fields(strings.ReplaceAll(secret, "whsec_", ""))
}
