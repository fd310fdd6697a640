// Package template fills text with values from a message. A value stays data: it is escaped for the
// place where it lands, or refused. Errors name the placeholder, and never quote a value or the
// text around it, which may hold a secret.
//
// Start at [Parse], whose [Use] chooses the escaping, and then [Template.Render].
package template

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/shaper/shaper/message"
)

// Use is where a template's text goes.
type Use uint8

// The uses of a template. ParseForm and ParseJSON build bodies.
const (
	// Text is for keys, costs and priorities. Nothing is escaped.
	Text Use = iota
	// URL is an absolute http or https URL.
	URL
	// Header is the value of an HTTP header.
	Header
	// Subject is a NATS subject to publish to.
	Subject
)

// Template is parsed text. It is immutable, so any goroutine may render it.
type Template struct {
	parts []part
	use   Use
}

// part is literal text, or a placeholder and the place where its value lands.
type part struct {
	literal string
	field   *field
	place   place
}

// Parse reads text with placeholders such as {subject.2} and {header.Tenant|free}. {{ and }} are
// single braces, and so is a } on its own.
func Parse(text string, use Use) (*Template, error) {
	t := &Template{use: use}
	var err error
	switch use {
	case URL:
		if err = t.add(text, inPath, verbatim); err == nil {
			err = t.placeInURL()
		}
	case Header:
		if err = t.add(text, inHeader, verbatim); err == nil && !ValidHeaderValue(t.outline("x")) {
			err = errLineBreak
		}
	case Subject:
		if err = t.add(text, inSubject, verbatim); err == nil {
			err = checkSubject(t.outline("x"))
		}
	default:
		err = t.add(text, inText, verbatim)
	}
	if err != nil {
		return nil, err
	}
	for _, p := range t.parts {
		if p.field == nil || !p.field.hasDefault {
			continue
		}
		if _, err := p.escape(p.field.fallback); err != nil {
			return nil, fmt.Errorf("the default of %s %w", p.field, err)
		}
	}
	return t, nil
}

var doubleBraces = strings.NewReplacer("{", "{{", "}", "}}")

// Quote returns a template that renders as text.
func Quote(text string) string { return doubleBraces.Replace(text) }

func verbatim(text string) string { return text }

// add parses text onto the end of t. Its literal parts go through encode.
func (t *Template) add(text string, at place, encode func(string) string) error {
	for {
		i := strings.IndexAny(text, "{}")
		if i < 0 {
			t.addLiteral(encode(text))
			return nil
		}
		brace, rest := text[i:i+1], text[i+1:]
		if brace == "}" || strings.HasPrefix(rest, brace) {
			t.addLiteral(encode(text[:i+1]))
			text = strings.TrimPrefix(rest, brace)
			continue
		}
		t.addLiteral(encode(text[:i]))
		f, after, err := cutField(rest)
		if err != nil {
			return err
		}
		t.parts = append(t.parts, part{field: f, place: at})
		text = after
	}
}

func (t *Template) addLiteral(text string) {
	if last := len(t.parts) - 1; last >= 0 && t.parts[last].field == nil {
		t.parts[last].literal += text
	} else if text != "" {
		t.parts = append(t.parts, part{literal: text})
	}
}

// outline returns the text with mark for each placeholder.
func (t *Template) outline(mark string) string {
	var text strings.Builder
	for _, p := range t.parts {
		text.WriteString(p.literal)
		if p.place == asURL || p.place == asBaseURL {
			text.WriteString("https://")
		}
		if p.field != nil {
			text.WriteString(mark)
		}
	}
	return text.String()
}

// Constant returns the text, if it is the same for every message.
func (t *Template) Constant() (string, bool) {
	switch {
	case len(t.parts) == 0:
		return "", true
	case len(t.parts) == 1 && t.parts[0].field == nil:
		return t.parts[0].literal, true
	}
	return "", false
}

// UsesKey reports whether the template has {key}, which is Message.Key.
func (t *Template) UsesKey() bool {
	return slices.ContainsFunc(t.parts, func(p part) bool { return p.field != nil && p.field.kind == key })
}

// Render returns the text for m. It allocates nothing for a constant, or for one placeholder from
// the subject, a header or the key. The result may then share memory with m's strings.
func (t *Template) Render(m *message.Message) (string, error) {
	if text, ok := t.Constant(); ok {
		return text, nil
	}
	if len(t.parts) > 1 {
		var buf [256]byte
		text, err := t.Append(buf[:0], m)
		return string(text), err
	}
	text, err := t.parts[0].value(&reading{Message: m})
	if err == nil && t.use == Subject {
		err = t.checkRenderedSubject(text)
	}
	return text, err
}

// Append appends the text for m to dst. On an error it returns dst as it was.
func (t *Template) Append(dst []byte, m *message.Message) ([]byte, error) {
	out, from := dst, reading{Message: m}
	for i := range t.parts {
		p := &t.parts[i]
		if p.field == nil {
			out = append(out, p.literal...)
			if i == 1 && t.parts[0].place == asURL && bytes.IndexByte(out[len(dst):], '?') < len(out)-len(dst)-len(p.literal) {
				out[len(out)-len(p.literal)] = '&' // The looked-up URL has begun the query already.
			}
			continue
		}
		value, err := p.value(&from)
		if err != nil {
			return dst, err
		}
		out = append(out, value...)
	}
	var err error
	switch t.use {
	case URL:
		err = t.checkRenderedURL(out[len(dst):])
	case Subject:
		err = t.checkRenderedSubject(string(out[len(dst):]))
	}
	if err != nil {
		return dst, err
	}
	return out, nil
}

// value returns a placeholder's value, ready for its place.
func (p *part) value(from *reading) (string, error) {
	if p.field.kind == lookupField && from.Entry == AnyEntry {
		return p.place.standIn(), nil
	}
	value, err := p.field.read(from, p.place == asJSON)
	if err != nil {
		if !p.field.hasDefault {
			return "", fmt.Errorf("%s has no value: %w", p.field, err)
		}
		value = p.field.fallback
	}
	if value, err = p.escape(value); err != nil {
		return "", fmt.Errorf("the value of %s %w", p.field, err)
	}
	return value, nil
}

// names lists the placeholders that land in a place, for an error that one of them caused.
func (t *Template) names(at place) string {
	var names []string
	for _, p := range t.parts {
		if p.field != nil && p.place == at {
			names = append(names, p.field.String())
		}
	}
	return strings.Join(names, " or ")
}
