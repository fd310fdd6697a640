package httpsink

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"strings"
	"sync"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/shaper/shaper/internal/template"
)

const (
	tokenTimeout = 30 * time.Second
	// tokenRetry spaces the tries to replace a token that has not expired.
	tokenRetry = 5 * time.Second
)

func (o *OAuth2) validate() error {
	if o == nil {
		return nil
	}
	if o.ClientID == "" {
		return errors.New("oauth2: it needs a client_id")
	}
	if _, ok := o.Params["scope"]; ok && len(o.Scopes) > 0 {
		return errors.New("oauth2: give scopes or params.scope, not both")
	}
	return nil
}

func (o *OAuth2) headerName() string { return cmp.Or(o.Header, "Authorization") }

// tokenSource keeps an OAuth2 token fresh. A nil *tokenSource is always ready, with an empty token.
type tokenSource struct {
	tokens        *tokens
	config        *clientcredentials.Config
	tenantSecrets func() secrets
	madeAt        time.Time

	mu    sync.Mutex
	token token
	// The token is replaced in the background from renewAt on, and is not used from expiresAt on.
	renewAt, expiresAt time.Time
	fetching           *tokenFetch
	// discardedAt is when a token was last given up because the API refused it.
	discardedAt time.Time
}

type token struct {
	value   []string // of its header
	secrets secrets
	serial  int // tells one token from the next
}

// tokenFetch is one request for a token, which any number of goroutines may wait for.
type tokenFetch struct {
	done chan struct{}
	err  error
}

func (g grant) config() *clientcredentials.Config {
	params, _ := url.ParseQuery(g.params) // render has encoded them.
	return &clientcredentials.Config{
		TokenURL: g.tokenURL, ClientID: g.id, ClientSecret: g.secret, Scopes: strings.Fields(g.scopes), EndpointParams: params,
	}
}

// unused reports whether forgetting t would lose nothing.
func (t *tokenSource) unused(now time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.fetching == nil && now.After(t.expiresAt) && now.Sub(t.madeAt) > tokenTimeout
}

// ready reports whether there is a token to use, and starts to replace one that is near its end.
func (t *tokenSource) ready(ctx context.Context) bool {
	if t == nil {
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	valid := now.Before(t.expiresAt)
	if valid && now.After(t.renewAt) {
		t.startFetchLocked(ctx)
	}
	return valid
}

// await waits for a token until ctx ends. The request is shared, so only fetchCtx can cancel it.
// The error holds no secret.
func (t *tokenSource) await(ctx, fetchCtx context.Context) error {
	if t.ready(fetchCtx) {
		return nil
	}
	t.mu.Lock()
	f := t.startFetchLocked(fetchCtx)
	t.mu.Unlock()
	select {
	case <-f.done:
		return f.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *tokenSource) startFetchLocked(ctx context.Context) *tokenFetch {
	if t.fetching == nil {
		t.fetching = &tokenFetch{done: make(chan struct{})}
		go t.fetch(ctx, t.fetching)
	}
	return t.fetching
}

func (t *tokenSource) fetch(ctx context.Context, f *tokenFetch) {
	got, err := t.config.Token(context.WithValue(withProxyNote(ctx), oauth2.HTTPClient, t.tokens.client))
	t.mu.Lock()
	defer t.mu.Unlock()
	defer close(f.done)
	t.fetching = nil
	now := time.Now()
	if err != nil || !template.ValidHeaderValue(got.AccessToken) {
		f.err, t.renewAt = t.explain(err), now.Add(tokenRetry)
		return
	}
	life := 24 * time.Hour // A token with no stated end is replaced daily, or when it gets a 401.
	if !got.Expiry.IsZero() {
		life = max(got.Expiry.Sub(now), time.Second)
	}
	t.token = token{[]string{t.tokens.prefix + got.AccessToken}, newSecrets(got.AccessToken), t.token.serial + 1}
	t.renewAt, t.expiresAt = now.Add(life-min(life/3, 5*time.Minute)), now.Add(life-min(life/10, 10*time.Second))
}

func (t *tokenSource) explain(err error) error {
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		// Only the error's own fields are quoted: the rest of the body might hold a token.
		text := t.tokens.hidden.blank(t.tenantSecrets().blank([]byte(refusal.ErrorCode+" "+refusal.ErrorDescription), 1), 1)
		return errors.New("the token URL answered " + summary(refusal.Response.StatusCode, text))
	}
	if _, ok := errors.AsType[*url.Error](err); ok {
		return errors.New(describe(err))
	}
	return errors.New("the token URL's answer has no usable access_token")
}

func (t *tokenSource) current() token {
	if t == nil {
		return token{}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.token
}

// discard gives up a token that the API has refused, unless it has been replaced already. An API that
// refuses every token causes one new request each tokenRetry, since issuers ration their tokens.
//
// One tenant's refusal says little about a token that all share, so that token is used until the next has come.
func (t *tokenSource) discard(refused token, by *tenant) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.token.serial != refused.serial || t.expiresAt.IsZero() {
		return
	}
	if next := t.discardedAt.Add(tokenRetry); time.Now().Before(next) {
		t.renewAt = next
		return
	}
	t.discardedAt = time.Now()
	if by.entry != nil && !t.tokens.perTenant {
		t.renewAt = time.Time{}
	} else {
		t.expiresAt = time.Time{}
	}
}
