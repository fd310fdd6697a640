package httpsink

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
)

const jsonType = "application/json"

// bodyBuilder makes a request's body from its messages.
type bodyBuilder struct {
	// none says that requests have no body, and unchanged that they have the message's own.
	none, unchanged bool
	// template, if set, stands in for each message's body.
	template *template.Template
	// defaults, if set, renders an object whose fields are added to each body that lacks them.
	defaults *template.Template
	// prefix and suffix go around the messages of a batch. They are empty if there are no batches.
	prefix, suffix string

	// contentType is the default. keepsType says that a message's own Content-Type still holds.
	contentType string
	keepsType   bool
}

func newBodyBuilder(s Sink, method string) (b bodyBuilder, err error) {
	b.contentType = jsonType
	batched := s.Batch.Size > 0
	if batched {
		b.prefix, b.suffix = "[", "]"
		if s.Batch.Wrap != "" {
			b.prefix, b.suffix = "{"+string(gjson.AppendJSONString(nil, s.Batch.Wrap))+":[", "]}"
		}
	}
	kinds := 0
	for _, given := range []bool{s.Form != nil, s.JSON != nil, s.JSONDefaults != nil, s.Body != "", s.NoBody} {
		if given {
			kinds++
		}
	}
	var key string
	switch {
	case kinds > 1:
		return b, errors.New("give only one of body, form, json and json_defaults")
	case batched && (s.Form != nil || s.NoBody):
		return b, errors.New("batch: it sends JSON, so it cannot go with form or an empty body")
	case s.Form != nil:
		key, b.contentType = "form", "application/x-www-form-urlencoded"
		b.template, err = template.ParseForm(s.Form)
	case s.JSON != nil:
		key = "json"
		b.template, err = template.ParseJSON(s.JSON)
	case s.JSONDefaults != nil:
		key = "json_defaults"
		b.defaults, err = template.ParseJSON(s.JSONDefaults)
	case s.Body != "" && s.Body != "{body}":
		key, err = "body", b.setText(s)
	case batched:
	case s.NoBody, s.Body == "" && (method == http.MethodGet || method == http.MethodHead || method == http.MethodTrace):
		b.none = true
	default:
		b.unchanged, b.keepsType = true, true
	}
	if err != nil {
		return b, fmt.Errorf("%s: %w", key, err)
	}
	return b, nil
}

// setText parses Sink.Body, whose values are escaped for the type that it is sent as.
func (b *bodyBuilder) setText(s Sink) error {
	var contentType string
	for name, value := range s.Headers {
		if strings.EqualFold(name, "Content-Type") {
			contentType = value
		}
	}
	batched := b.prefix != ""
	if batched {
		contentType = jsonType
	}
	parsed, err := template.ParseBody(s.Body, contentType)
	if err != nil {
		return err
	}
	b.template = parsed
	if !batched {
		b.contentType, b.keepsType = cmp.Or(parsed.ContentType(), jsonType), parsed.ContentType() == ""
	}
	return nil
}

func (b *bodyBuilder) check(m *shaper.Message) error {
	if b.none || b.unchanged {
		return nil
	}
	if b.template == nil && b.defaults == nil {
		return template.CheckJSON(m.Body)
	}
	var buf [512]byte
	_, err := b.appendOne(buf[:0], m)
	return err
}

func (b *bodyBuilder) build(messages []*shaper.Message) (body []byte, err error) {
	switch {
	case b.none:
		return nil, nil
	case b.unchanged:
		return messages[0].Body, nil
	}
	body = append(make([]byte, 0, 256), b.prefix...)
	for i, m := range messages {
		if i > 0 {
			body = append(body, ',')
		}
		if body, err = b.appendOne(body, m); err != nil {
			return nil, err
		}
	}
	return append(body, b.suffix...), nil
}

func (b *bodyBuilder) appendOne(dst []byte, m *shaper.Message) ([]byte, error) {
	switch {
	case b.template != nil:
		return b.template.Append(dst, m)
	case b.defaults != nil:
		return b.appendWithDefaults(dst, m)
	}
	return append(dst, m.Body...), nil
}

func (b *bodyBuilder) appendWithDefaults(dst []byte, m *shaper.Message) ([]byte, error) {
	object := bytes.TrimSpace(m.Body)
	if template.CheckJSON(object) != nil || object[0] != '{' {
		return nil, errors.New("json_defaults needs a body that is a JSON object")
	}
	defaults, err := b.defaults.Render(m)
	if err != nil {
		return nil, err
	}
	dst = append(dst, bytes.TrimSpace(object[:len(object)-1])...)
	for name, value := range gjson.Parse(defaults).ForEach {
		if gjson.GetBytes(object, gjson.Escape(name.Str)).Exists() {
			continue
		}
		if dst[len(dst)-1] != '{' {
			dst = append(dst, ',')
		}
		dst = append(append(append(dst, name.Raw...), ':'), value.Raw...)
	}
	return append(dst, '}'), nil
}
