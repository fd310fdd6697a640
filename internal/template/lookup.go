package template

import (
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/message"
)

// AnyEntry stands in for a message's Entry while the message alone is checked. Every {lookup.…} reads
// from it a value that fits its place. Nothing that is rendered with AnyEntry may be sent.
var AnyEntry = message.NewEntry("", []byte("{}"))

// EmptyEntry has no fields, so every {lookup.…} gives its default or an error.
var EmptyEntry = message.NewEntry("", []byte("{}"))

var (
	errNoLookup     = errors.New("the route has no lookup")
	errNoEntryField = errors.New("the entry has no such field, or it is null")
)

var lookupPlaceholder = regexp.MustCompile(`\{lookup[.\[][^{}]*\}`)

// ParseLookups reads text in which only {lookup.…} is a placeholder. Every other brace is plain text,
// as it must be in a password.
func ParseLookups(text string, use Use) (*Template, error) {
	var quoted strings.Builder
	end := 0
	for _, match := range lookupPlaceholder.FindAllStringIndex(text, -1) {
		quoted.WriteString(Quote(text[end:match[0]]) + text[match[0]:match[1]])
		end = match[1]
	}
	return Parse(quoted.String()+Quote(text[end:]), use)
}

func (p part) looksUp() bool { return p.field != nil && p.field.kind == lookupField }

// UsesLookup reports whether the template has a {lookup.…}, which reads Message.Entry.
func (t *Template) UsesLookup() bool { return slices.ContainsFunc(t.parts, part.looksUp) }

// UsesMessage reports whether the template has any other placeholder.
func (t *Template) UsesMessage() bool {
	return slices.ContainsFunc(t.parts, func(p part) bool { return p.field != nil && !p.looksUp() })
}

// LooksUpHost reports whether an entry gives a URL's host, or a part of it.
func (t *Template) LooksUpHost() bool {
	return slices.ContainsFunc(t.parts, func(p part) bool { return p.looksUp() && p.place.givesHost() })
}

// RenderEntry is Render for a template that does not use the message.
func (t *Template) RenderEntry(e *message.Entry) (string, error) {
	return t.Render(&message.Message{Entry: e})
}

// URLFor returns a URL template's text, parsed, with e's values and an x for each other placeholder.
func (t *Template) URLFor(e *message.Entry) (*url.URL, error) {
	filled := Template{parts: slices.Clone(t.parts)}
	for i, p := range t.parts {
		if p.field != nil && !p.looksUp() {
			filled.parts[i] = part{literal: "x"}
		}
	}
	text, err := filled.RenderEntry(e)
	if err != nil {
		return nil, err
	}
	return ParseURL(text)
}

// ParseURL parses what a URL template gave. Its error leaves out the text, which may hold a secret.
func ParseURL(text string) (*url.URL, error) {
	u, err := url.Parse(text)
	if err != nil {
		return nil, errors.New("its values do not make a valid URL")
	}
	return u, nil
}

// ReadEntry appends to values those that the template takes from e, unescaped and without defaults. It
// fails if a value is missing or does not fit its place, whatever the message.
func (t *Template) ReadEntry(values []string, e *message.Entry) ([]string, error) {
	from := reading{Message: &message.Message{Entry: e}}
	for i := range t.parts {
		p := &t.parts[i]
		if !p.looksUp() {
			continue
		}
		if _, err := p.value(&from); err != nil {
			return nil, err
		}
		if value, err := p.field.read(&from, false); err == nil {
			values = append(values, value)
		}
	}
	return values, nil
}

func (f *field) readEntry(e *message.Entry, raw bool) (string, error) {
	if e == nil {
		return "", errNoLookup
	}
	return textOf(gjson.Get(e.JSON(), f.path), raw, errNoEntryField)
}

// standIn returns a value that fits the place.
func (at place) standIn() string {
	switch at {
	case asURL, asBaseURL:
		return "https://x.invalid"
	case asJSON:
		return `"x"`
	}
	return "x"
}

// escapeLookedUp is escape for the places that only an entry can fill. It also refuses what would spoil
// the text around the value, so that a bad entry is found before any message is blamed for it.
func (p *part) escapeLookedUp(value string) (string, error) {
	switch p.place {
	case asURL, asBaseURL:
		return wholeURL(value, p.place == asBaseURL)
	case asHost:
		if u, err := url.Parse("https://" + value); err != nil || u.Host != value || u.Hostname() == "" {
			return "", errors.New("is not a host, such as api.example.com or api.example.com:8443")
		}
		return value, nil
	case inDomain:
		for label := range strings.SplitSeq(value, ".") {
			if label == "" || strings.ContainsFunc(label, notInLabel) {
				return "", errors.New("is not part of a host name: only letters, digits, - and dots can go into one")
			}
		}
		return value, nil
	case inPath:
		if value == "." || value == ".." {
			return "", errors.New("would become . or .. in the URL's path")
		}
	case inSubject:
		if value == "" || value[0] == '$' || len(value) > maxSubject/2 {
			return "", errors.New("is empty, is too long for a subject, or starts with $")
		}
	}
	if (p.place == inPath || p.place == inQuery) && len(value) > maxURL/4 {
		return "", errors.New("is too long for a URL or a form")
	}
	return p.escapeAny(value)
}

// wholeURL checks a URL that an entry gives. A base URL is one that a path will follow.
func wholeURL(value string, base bool) (string, error) {
	value, _, _ = strings.Cut(strings.TrimSpace(value), "#")
	u, err := url.Parse(value)
	switch {
	case err != nil || !hasScheme(value) || u.Hostname() == "" || len(value) > maxURL/4:
		return "", errors.New("is not a valid URL that starts with http:// or https://")
	case dotSegments([]byte(u.EscapedPath())) > 0:
		return "", errors.New("has . or .. in its path")
	case base && strings.Contains(value, "?"):
		return "", errors.New("has a query, so no path can follow it")
	case base:
		value = strings.TrimSuffix(value, "/")
	}
	return strings.ReplaceAll(value, " ", "%20"), nil
}
