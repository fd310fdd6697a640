package template

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/internal/jsonpath"
	"github.com/shaper/shaper/internal/spelling"
	"github.com/shaper/shaper/message"
)

// kind is the part of a message that a placeholder reads.
type kind uint8

const (
	subject kind = iota
	header
	jsonField
	size
	key
	wholeBody
	messageID
	lookupField
	method
	requestPath
)

// kinds holds the first word of each kind's placeholders, and forms an example of what follows it.
var (
	kinds = []string{"subject", "header", "json", "size", "key", "body", "id", "lookup", "method", "path"}
	forms = []string{"{subject}, {subject.2} or {subject.2+}, with tokens counted from 1", "{header.Name}", "{json.path.to.field}", "{size}", "{key}", "{body}", "{id} or {id.short}", "{lookup.path.to.field}", "{method}", "{path}, {path.2} or {path.2+}, with segments counted from 1"}
)

// field is a parsed placeholder.
type field struct {
	kind kind
	// name is the placeholder as written, less its braces and default.
	name string
	// path is a header's name, or a gjson path in which every special character is escaped.
	path string
	// suspect is a part of the placeholder that reads like another tool's pattern or filter.
	suspect string
	// skip is how many of the subject's tokens are passed over, and onward takes all that follow them.
	skip   int
	onward bool

	fallback   string
	hasDefault bool
}

func (f *field) String() string { return "{" + f.name + "}" }

// readsJSON reports whether the field's value has a JSON type.
func (f *field) readsJSON() bool { return f.kind == jsonField || f.kind == lookupField }

// cutField parses the placeholder that text starts with, just after its opening brace.
func cutField(text string) (f *field, rest string, err error) {
	inside, rest, closed := strings.Cut(text, "}")
	if !closed || strings.Contains(inside, "{") {
		return nil, "", errors.New("a { is not closed: end the placeholder with }, or write {{ for a brace")
	}
	f = new(field)
	f.name, f.fallback, f.hasDefault = strings.Cut(inside, "|")
	word, path, dotted := strings.Cut(f.name, ".")
	if before, _, _ := strings.Cut(word, "["); before == "json" || before == "lookup" {
		word = before
	}
	index := slices.Index(kinds, word)
	if index < 0 || kind(index) == wholeBody && dotted {
		return nil, "", unknownField(word, f.name[len(word):])
	}
	var ok bool
	f.kind = kind(index)
	switch f.kind {
	case subject, requestPath:
		f.onward, ok = true, true
		if dotted {
			path, f.onward = strings.CutSuffix(path, "+")
			n, err := strconv.ParseUint(path, 10, 16)
			f.skip, ok = int(n)-1, err == nil && n > 0
		}
	case header:
		f.path, ok = path, path != "" && !strings.ContainsFunc(path, func(r rune) bool { return r <= ' ' || r == ':' })
		if strings.ContainsAny(path, `*?()[]"'`) {
			f.suspect = path
		}
	case jsonField, lookupField:
		steps, err := jsonpath.Parse(f.name[len(word):])
		if steps.EachElement {
			return nil, "", fmt.Errorf(`%s would have many values: name one element, as in {json.items.0.id}, or quote a name with brackets, as in {json."ids[]"}`, f)
		}
		f.path, f.suspect, ok = strings.Join(steps.Escaped(), "."), steps.Suspect, err == nil
	case messageID:
		f.path, ok = path, !dotted || path == "short"
	default:
		ok = !dotted
	}
	if !ok {
		return nil, "", fmt.Errorf("%s is not a placeholder: write %s", f, forms[f.kind])
	}
	return f, rest, nil
}

func unknownField(word, rest string) error {
	const known = "use {subject}, {subject.2}, {header.Name}, {json.field}, {body}, {id}, {size} or {key}, or write {{ for a brace"
	if len(word+rest) > 80 || strings.ContainsAny(word+rest, "\"\r\n") {
		return errors.New("a { starts no placeholder: " + known)
	}
	meant := strings.ToLower(strings.TrimSpace(word))
	if slices.Contains([]string{"", "$", "body", "data", "payload"}, meant) && rest != "" {
		meant = "json"
	}
	for _, kind := range kinds {
		if spelling.Distance(meant, kind) <= len(kind)/3 {
			return fmt.Errorf("unknown placeholder {%s%s}: did you mean {%s%s}?", word, rest, kind, strings.TrimSpace(rest))
		}
	}
	return fmt.Errorf("unknown placeholder {%s%s}: %s", word, rest, known)
}

// reading is a message during one rendering, which validates its body at most once.
type reading struct {
	*message.Message

	checked bool
	notJSON error
}

var (
	errNoToken  = errors.New("the subject is too short")
	errNoHeader = errors.New("the message has no such header")
	errNoField  = errors.New("the body has no such field, or it is null")
)

// read returns the field's value. With raw, a JSON string keeps its quotes and escapes.
func (f *field) read(m *reading, raw bool) (string, error) {
	switch f.kind {
	case subject:
		return f.tokens(m.Subject)
	case method, requestPath:
		return f.readRequest(m.Subject)
	case header:
		if value, ok := m.HeaderValue(f.path); ok {
			return value, nil
		}
		return "", errNoHeader
	case size:
		return strconv.Itoa(len(m.Body)), nil
	case key:
		return m.Key, nil
	case lookupField:
		return f.readEntry(m.Entry, raw)
	case wholeBody:
		return string(m.Body), nil
	case messageID:
		if f.path == "" {
			return m.ID(), nil
		}
		// A digest, because two IDs may differ at either end alone.
		sum := sha256.Sum256([]byte(m.ID()))
		return hex.EncodeToString(sum[:12]), nil
	}
	if !m.checked {
		m.checked, m.notJSON = true, CheckJSON(m.Body)
	}
	if m.notJSON != nil {
		return "", m.notJSON
	}
	return textOf(gjson.GetBytes(m.Body, f.path), raw, errNoField)
}

// textOf returns a JSON value as a placeholder gives it.
func textOf(value gjson.Result, raw bool, missing error) (string, error) {
	switch {
	case value.Type == gjson.Null:
		return "", missing
	case value.Type == gjson.String && !raw:
		return value.Str, nil
	default:
		return value.Raw, nil
	}
}

func (f *field) tokens(subject string) (string, error) {
	for range f.skip {
		var ok bool
		if _, subject, ok = strings.Cut(subject, "."); !ok {
			return "", errNoToken
		}
	}
	if !f.onward {
		subject, _, _ = strings.Cut(subject, ".")
	}
	return subject, nil
}
