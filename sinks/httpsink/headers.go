package httpsink

import (
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
)

// headerBuilder has one entry for each header that a request can have, whatever its letter case.
type headerBuilder []header

// header says where the value of one request header comes from.
type header struct {
	// name is sent as the user spelled it. net/http looks for some headers by their canonical name.
	name, canonical string
	source          headerSource
	constant        []string
	template        *template.Template
	// describesBody leaves the header out of a request that has no body.
	describesBody bool
}

type headerSource uint8

const (
	fromConstant headerSource = iota
	fromMessage               // the message's header of that name, or else the constant, if any
	fromTemplate
	fromID
	fromToken
	fromBasicAuth // the tenant's user and password, if it has any
	fromSigner
)

func newHeaderBuilder(s Sink, target *template.Template, body *bodyBuilder) (headerBuilder, error) {
	hb := headerBuilder{
		{name: "User-Agent", constant: []string{"shaper"}},
		// With no such header a server may use any coding, and compressing costs both sides time.
		{name: "Accept-Encoding", constant: []string{"identity"}},
		{name: "Content-Type", constant: []string{body.contentType}, describesBody: true},
	}
	var errs []error
	// set replaces any earlier source of the header.
	set := func(key, name string, source headerSource) *header {
		if canonical := http.CanonicalHeaderKey(name); !natsmsg.ValidName(name) || canonical == "Content-Length" || canonical == "Transfer-Encoding" {
			errs = append(errs, fmt.Errorf("%s: %q is not a header that can be set", key, name))
		}
		i := slices.IndexFunc(hb, func(h header) bool { return strings.EqualFold(h.name, name) })
		if i < 0 {
			i, hb = len(hb), append(hb, header{})
		}
		hb[i].name, hb[i].source = name, source
		return &hb[i]
	}

	if body.unchanged { // Nobody can read a compressed body without this header.
		set("", "Content-Encoding", fromMessage).describesBody = true
	}
	forward := s.ForwardHeaders
	if forward == nil {
		forward = []string{"Content-Type", "traceparent", "tracestate"}
	}
	for _, name := range forward {
		replaced := strings.EqualFold(name, "Content-Type") && !body.keepsType || strings.EqualFold(name, "Content-Encoding") && !body.unchanged
		if !replaced && !strings.EqualFold(name, "Host") {
			set("forward_headers", name, fromMessage)
		}
	}
	if !s.NoIdempotencyHeader {
		set("idempotency_header", cmp.Or(s.IdempotencyHeader, "Idempotency-Key"), fromID)
	}
	forwardsAuth := slices.ContainsFunc(forward, func(name string) bool { return strings.EqualFold(name, "Authorization") })
	if s.BasicAuth != nil || target != nil && (target.URL().User != nil || target.LooksUpHost() && !forwardsAuth) {
		set("basic_auth", "Authorization", fromBasicAuth)
	}
	if s.OAuth2 != nil {
		set("oauth2: header", s.OAuth2.headerName(), fromToken)
	}
	for _, name := range slices.Sorted(maps.Keys(s.Headers)) {
		h := set("headers", name, fromTemplate)
		value, err := template.Parse(s.Headers[name], template.Header)
		if err != nil {
			errs = append(errs, fmt.Errorf("headers: %s: %w", name, err))
			continue
		}
		h.template = value
		if text, constant := value.Constant(); constant {
			h.source, h.constant = fromConstant, []string{trimValue(text)}
		}
	}
	for _, name := range s.Sign.headerNames() {
		set("sign: header", name, fromSigner)
	}
	for i := range hb {
		hb[i].canonical = http.CanonicalHeaderKey(hb[i].name)
	}
	return hb, errors.Join(errs...)
}

func (a BasicAuth) encoded() string {
	return base64.StdEncoding.EncodeToString([]byte(a.User + ":" + a.Password))
}

// trimValue removes the space around a value, for which an HTTP/2 server must refuse the request.
func trimValue(value string) string { return strings.Trim(value, " \t") }

var credentialName = regexp.MustCompile(`(?i)auth|token|secret|cookie|(api|access|subscription|license)-?_?key`)

// credentialsVary reports whether a header that is named like a credential depends on the message.
func (hb headerBuilder) credentialsVary() bool {
	return slices.ContainsFunc(hb, func(h header) bool {
		return (h.source == fromTemplate || h.source == fromMessage) && credentialName.MatchString(h.name)
	})
}

// templates returns the templates of the headers' values.
func (hb headerBuilder) templates() (all []*template.Template) {
	for _, h := range hb {
		if h.source == fromTemplate {
			all = append(all, h.template)
		}
	}
	return all
}

func (hb headerBuilder) check(m *shaper.Message) error {
	var buf [512]byte
	for i := range hb {
		switch h := &hb[i]; h.source {
		case fromTemplate:
			if _, err := h.template.Append(buf[:0], m); err != nil {
				return err
			}
		case fromMessage:
			for _, value := range headerValues(m, h.name) {
				if !template.ValidHeaderValue(value) {
					return fmt.Errorf("the value of its %s header would break a header line", h.canonical)
				}
			}
		default:
		}
	}
	return nil
}

// same reports whether two messages can share a request's headers. Trace headers differ for every
// message, so a batch carries those of its first.
func (hb headerBuilder) same(first, next *shaper.Message) bool {
	return !slices.ContainsFunc(hb, func(h header) bool {
		traces := h.canonical == "Traceparent" || h.canonical == "Tracestate"
		return h.source == fromTemplate && !rendersAlike(h.template, first, next) ||
			h.source == fromMessage && !traces && !slices.Equal(headerValues(first, h.name), headerValues(next, h.name))
	})
}

// build sets the headers of a request that already has its body.
func (hb headerBuilder) build(req *http.Request, messages []*shaper.Message, basic, token []string) error {
	req.Header = make(http.Header, 8)
	for i := range hb {
		h := &hb[i]
		values := h.constant
		switch h.source {
		case fromConstant:
		case fromMessage:
			if own := headerValues(messages[0], h.name); len(own) > 0 {
				values = own
			}
		case fromTemplate:
			value, err := h.template.Render(messages[0])
			if err != nil {
				return err
			}
			values = []string{trimValue(value)}
		case fromID:
			values = []string{idempotencyKey(messages)}
		case fromToken:
			values = token
		case fromBasicAuth:
			values = basic
		case fromSigner:
			continue
		}
		switch {
		case len(values) == 0, h.describesBody && req.Body == nil:
		case h.canonical == "Host":
			req.Host = values[0]
		case h.canonical == "User-Agent":
			req.Header[h.canonical] = nil // keeps net/http from adding its own beside another spelling
			fallthrough
		default:
			req.Header[h.name] = values
		}
	}
	return nil
}

// headerValues returns the values of a message's header, whatever the letter case of its name.
func headerValues(m *shaper.Message, name string) []string {
	if len(m.Header) == 0 {
		return nil
	}
	if values, ok := m.Header[name]; ok {
		return values
	}
	var least string // The least name wins, so that the order of a map does not decide.
	for have := range m.Header {
		if strings.EqualFold(have, name) && (least == "" || have < least) {
			least = have
		}
	}
	return m.Header[least]
}
