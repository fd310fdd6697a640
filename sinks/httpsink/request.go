package httpsink

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
)

// requestBuilder turns messages into HTTP requests. It is immutable.
type requestBuilder struct {
	method string
	url    *template.Template

	headers headerBuilder
	body    bodyBuilder
	*tenants
}

func newRequestBuilder(s Sink) (*requestBuilder, error) {
	b := &requestBuilder{method: strings.ToUpper(cmp.Or(s.Method, http.MethodPost))}
	var methodErr, urlErr, headersErr, bodyErr error
	if !natsmsg.ValidName(b.method) || b.method == http.MethodConnect {
		methodErr = errors.New("method: write one such as POST, PUT or GET")
	}
	b.url, urlErr = template.Parse(s.URL, template.URL)
	if urlErr != nil {
		urlErr = fmt.Errorf("url: %w", urlErr)
	}
	b.body, bodyErr = newBodyBuilder(s, b.method)
	b.headers, headersErr = newHeaderBuilder(s, b.url, &b.body)
	err := errors.Join(methodErr, urlErr, headersErr, bodyErr, s.Sign.validate())
	if err == nil {
		b.tenants, err = newTenants(s, b.url, append(b.headers.templates(), b.body.template, b.body.defaults))
	}
	return b, err
}

// target returns the tenant of a message, and the host that its call goes to.
func (b *requestBuilder) target(m *shaper.Message) (*tenant, host, error) {
	t, err := b.of(m.Entry)
	if err != nil {
		return nil, host{}, err
	}
	if t.host.address != "" {
		return t, t.host, nil
	}
	u, err := b.urlFor(t, m, new(lastURL))
	if err != nil {
		return nil, host{}, err
	}
	return t, hostOf(u), nil
}

// lastURL saves parsing a URL again for calls that follow each other to it.
type lastURL struct {
	text   string
	parsed *url.URL
}

// urlFor returns a URL that other calls may share, so it must not be changed.
func (b *requestBuilder) urlFor(t *tenant, m *shaper.Message, last *lastURL) (*url.URL, error) {
	if t.url != nil {
		return t.url, nil
	}
	var buf [512]byte
	text, err := b.url.Append(buf[:0], m)
	if err != nil {
		return nil, err
	}
	if last.parsed == nil || last.text != string(text) {
		last.text = string(text)
		last.parsed, err = template.ParseURL(last.text)
	}
	return last.parsed, err
}

// Check implements shaper.Sender.
func (b *requestBuilder) Check(m *shaper.Message) error {
	if b.url.UsesMessage() {
		var buf [512]byte
		if _, err := b.url.Append(buf[:0], m); err != nil {
			return err
		}
	}
	if err := b.headers.check(m); err != nil {
		return err
	}
	return b.body.check(m)
}

// SameCall implements shaper.Batcher.
func (b *requestBuilder) SameCall(first, next *shaper.Message) bool {
	return rendersAlike(b.url, first, next) && b.headers.same(first, next)
}

func rendersAlike(t *template.Template, a, b *shaper.Message) bool {
	var bufA, bufB [256]byte
	textA, errA := t.Append(bufA[:0], a)
	textB, errB := t.Append(bufB[:0], b)
	return errA == nil && errB == nil && bytes.Equal(textA, textB)
}

// build makes req the signed request for messages. token is the value of OAuth2's header, or nil.
func (b *requestBuilder) build(req *http.Request, t *tenant, messages []*shaper.Message, token []string, last *lastURL) error {
	u, err := b.urlFor(t, messages[0], last)
	if err != nil {
		return err
	}
	body, err := b.body.build(messages)
	if err != nil {
		return err
	}
	req.Method, req.URL, req.ContentLength = b.method, u, int64(len(body))
	if len(body) > 0 {
		// net/http knows this pair of types, and sends such a body in the same write as the headers.
		req.Body = io.NopCloser(bytes.NewReader(body))
	}
	err = b.headers.build(req, messages, t.basic, token)
	if err == nil && t.sign != nil {
		t.sign(req.Header, idempotencyKey(messages), body)
	}
	return err
}

// idempotencyKey is the same whenever the same messages are sent together, and differs otherwise.
func idempotencyKey(messages []*shaper.Message) string {
	if len(messages) == 1 {
		return messages[0].ID()
	}
	sum := sha256.New()
	for _, m := range messages {
		sum.Write([]byte(m.ID()))
	}
	return hex.EncodeToString(sum.Sum(nil)[:16])
}
