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
	// fixedURL is set if the URL is constant, and fixedHost if at least its host is.
	fixedURL  *url.URL
	fixedHost host

	headers headerBuilder
	body    bodyBuilder
}

func newRequestBuilder(s Sink) (*requestBuilder, error) {
	b := &requestBuilder{method: strings.ToUpper(cmp.Or(s.Method, http.MethodPost))}
	var methodErr, headersErr, bodyErr error
	if !natsmsg.ValidName(b.method) || b.method == http.MethodConnect {
		methodErr = errors.New("method: write one such as POST, PUT or GET")
	}
	urlErr := b.setURL(s.URL)
	b.body, bodyErr = newBodyBuilder(s, b.method)
	b.headers, headersErr = newHeaderBuilder(s, cmp.Or(s.BasicAuth, b.authInURL()), &b.body)
	return b, errors.Join(methodErr, urlErr, headersErr, bodyErr)
}

func (b *requestBuilder) setURL(text string) error {
	parsed, err := template.Parse(text, template.URL)
	if err != nil {
		return fmt.Errorf("url: %w", err)
	}
	b.url = parsed
	if parsed.FixedHost() {
		b.fixedHost = hostOf(parsed.URL())
	}
	if _, constant := parsed.Constant(); constant {
		b.fixedURL = parsed.URL()
	}
	return nil
}

// authInURL returns the user and password before the URL's host, or nil.
func (b *requestBuilder) authInURL() *BasicAuth {
	if b.url == nil || b.url.URL().User == nil {
		return nil
	}
	user := b.url.URL().User
	password, _ := user.Password()
	return &BasicAuth{user.Username(), password}
}

func (b *requestBuilder) hostFor(m *shaper.Message) (host, error) {
	if b.url.FixedHost() {
		return b.fixedHost, nil
	}
	u, err := b.urlFor(m)
	if err != nil {
		return host{}, err
	}
	return hostOf(u), nil
}

func (b *requestBuilder) urlFor(m *shaper.Message) (*url.URL, error) {
	if b.fixedURL != nil {
		return b.fixedURL, nil
	}
	text, err := b.url.Render(m)
	if err != nil {
		return nil, err
	}
	u, err := url.Parse(text)
	if err != nil {
		return nil, errors.New("its values do not make a valid URL") // The parser's error quotes the URL.
	}
	return u, nil
}

// Check implements shaper.Sender.
func (b *requestBuilder) Check(m *shaper.Message) error {
	if b.fixedURL == nil {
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

// build makes req the request for messages. token is the value of OAuth2's header, or nil.
func (b *requestBuilder) build(req *http.Request, messages []*shaper.Message, token []string) error {
	u, err := b.urlFor(messages[0])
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
	return b.headers.build(req, messages, token)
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
