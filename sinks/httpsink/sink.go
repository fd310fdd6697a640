package httpsink

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/shaper/shaper/shaper"
)

// Sink calls an API. Only URL is required. It uses the proxy that the environment names.
type Sink struct {
	// URL and the values of Headers are templates. Header names are sent as they are spelled.
	URL     string
	Headers map[string]string
	// Method defaults to POST.
	Method string
	// Timeout bounds a call, to the last byte of its answer. The default is 60 s.
	Timeout time.Duration
	// Concurrency is a hard cap on the calls in flight. By default there are as many as the route's
	// limits need, up to 4,096.
	Concurrency int
	// ConcurrencyPerKey is a hard cap for one line. By default a line leaves room for the others.
	ConcurrencyPerKey int

	// ForwardHeaders names the message's headers that are passed on. Nil means Content-Type,
	// traceparent and tracestate; an empty list means none.
	ForwardHeaders []string
	// IdempotencyHeader carries the message's ID. The default is Idempotency-Key.
	IdempotencyHeader string
	// NoIdempotencyHeader leaves that header out.
	NoIdempotencyHeader bool

	// The texts of BasicAuth, OAuth2 and Sign.Secret may have {lookup.…}. Any other brace in them is plain text.
	BasicAuth *BasicAuth
	OAuth2    *OAuth2
	Sign      *Sign
	TLS       TLS
	// AllowNetworks has the networks, besides the public ones, that a host from a lookup may be in.
	AllowNetworks []netip.Prefix

	// A request has the message's own body, except that GET and HEAD have none. At most one of the
	// next five fields changes that.

	// Body is a template of the body, in which {body} is the message's own.
	Body string
	// NoBody leaves the body out.
	NoBody bool
	// Form builds a URL-encoded body from templates, in place of the message's own.
	Form map[string]string
	// JSON builds a JSON object instead. Its values are templates, numbers, booleans, []any and
	// map[string]any.
	JSON map[string]any
	// JSONDefaults is like JSON, but its fields are added to the message's own object, where it lacks them.
	JSONDefaults map[string]any

	Batch Batch

	// Rules give answers another meaning than the usual one. The first that matches wins.
	Rules []Rule
	// ThrottleRoute applies throttling and announced quotas to the route, not to one line.
	ThrottleRoute bool
	// Secrets are blanked out of whatever the API answers. The credentials above need not be listed.
	Secrets []string
	// Private is blanked out of logs and dead letters only. Results keep it, since an API's answer
	// often repeats an ordinary part of the request, such as a model's name.
	Private []string
}

// BasicAuth is a user and password for the Authorization header.
type BasicAuth struct{ User, Password string }

// OAuth2 gets a bearer token with the client credentials grant.
type OAuth2 struct {
	TokenURL     string
	ClientID     string
	ClientSecret string
	Scopes       []string
	// Params are more fields for the token request, such as audience or resource.
	Params map[string]string
	// Header carries the token. The default is Authorization, where "Bearer " goes before it.
	Header string
}

// TLS holds certificates as PEM.
type TLS struct {
	// CA is trusted as well as the system's authorities.
	CA []byte
	// Cert and Key are a client certificate.
	Cert, Key []byte
}

// Batch sends a line's messages as one JSON array. The zero Batch sends each on its own.
type Batch struct {
	// Size is the most messages in a call.
	Size int
	// Wait is how long the first of them waits for the rest. The default is 1 s.
	Wait time.Duration
	// Wrap, if given, puts the array in an object, under this name.
	Wrap string
}

// maxConcurrency is the most calls in flight where Concurrency is not set.
const maxConcurrency = 4096

// Validate reports the mistakes that can be found offline.
func (s Sink) Validate() error {
	_, err := s.newSender()
	return err
}

// Open implements shaper.Sink.
func (s Sink) Open(ctx context.Context, env shaper.Env, done func(...*shaper.Call)) (shaper.Sender, error) {
	sender, err := s.newSender()
	if err != nil {
		return nil, err
	}
	sender.ctx, sender.cancel = context.WithCancel(ctx)
	sender.pools.ctx, sender.jobAdded.L = sender.ctx, &sender.mu
	sender.done, sender.log = done, cmp.Or(env.Log, zap.NewNop())
	if env.Conn != nil { // A result can carry as much of an answer as one NATS message holds.
		sender.maxBody = max(sender.maxBody, int(env.Conn.MaxPayload()))
	}
	return sender, nil
}

// newSender checks s and applies its defaults.
func (s Sink) newSender() (*sender, error) {
	requests, requestErr := newRequestBuilder(s)
	rules, ruleErr := compileRules(s.Rules)
	transport, tlsErr := newTransport(s.TLS)
	errs := []error{requestErr, ruleErr, tlsErr, s.OAuth2.validate()}
	if s.Timeout < 0 || s.Concurrency < 0 || s.ConcurrencyPerKey < 0 || s.Batch.Size < 0 || s.Batch.Wait < 0 {
		errs = append(errs, errors.New("timeout, concurrency, concurrency_per_key and batch cannot be negative"))
	}
	if s.BasicAuth != nil && s.OAuth2 != nil && strings.EqualFold(s.OAuth2.headerName(), "Authorization") {
		errs = append(errs, errors.New("give basic_auth or oauth2, not both"))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	traits := shaper.Traits{
		Concurrency:       s.Concurrency,
		MaxConcurrency:    min(maxConcurrency, processLimit().shared()),
		ConcurrencyPerKey: s.ConcurrencyPerKey,
		SeparateReceivers: !requests.url.FixedHost() || requests.headers.credentialsVary() || len(requests.lookingUp) > 0,
		ThrottleRoute:     s.ThrottleRoute,
	}
	if s.Batch.Size > 1 {
		traits.BatchSize, traits.BatchWait = s.Batch.Size, cmp.Or(s.Batch.Wait, time.Second)
	}
	secrets := s.allSecrets(authIn(requests.url.URL()))
	hidden := newSecrets(slices.Concat(secrets, s.Private)...)
	if !requests.url.FixedHost() {
		// Calls to many hosts seldom find a connection open, and a resumed handshake checks no certificate chain.
		transport.TLSClientConfig.ClientSessionCache = tls.NewLRUClientSessionCache(recentTenants)
	}
	tokens := newTokens(s, requests.grant, transport, hidden)
	if requests.url.LooksUpHost() {
		transport = guard(s.AllowNetworks).protect(transport)
	}
	return &sender{
		requestBuilder: requests,
		forwarder:      s.newForwarder(requests),
		judge:          judge{rules: rules, inDetail: hidden, inBody: newSecrets(secrets...)},
		traits:         traits,
		timeout:        cmp.Or(s.Timeout, time.Minute),
		pools:          &pools{transport: transport, limit: processLimit(), maxPerHost: cmp.Or(s.Concurrency, maxConcurrency), hosts: map[host]*pool{}},
		tokens:         tokens,
		maxBody:        minMaxBody,
		warnPartial:    rate.Sometimes{Interval: time.Minute},
	}, nil
}
