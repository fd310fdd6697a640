package template

import (
	"errors"
	"net/url"
	"slices"
	"strings"
)

var (
	errNoRequest = errors.New("the message is not an HTTP request")
	errNoSegment = errors.New("the path is too short")
)

// readRequest returns {method} or {path…} from the subject of a waiting caller, which is its method, a
// space and its escaped path. No NATS subject has a space.
//
// Empty segments are passed over and escapes are undone, so that a caller cannot get a second budget by
// spelling a path in another way.
func (f *field) readRequest(subject string) (string, error) {
	verb, escaped, ok := strings.Cut(subject, " ")
	if !ok {
		return "", errNoRequest
	}
	if f.kind == method {
		return strings.ToUpper(verb), nil
	}
	var segments []string
	for segment := range strings.SplitSeq(escaped, "/") {
		if plain, err := url.PathUnescape(segment); err == nil {
			segment = plain
		}
		if segment != "" && segment != "." {
			segments = append(segments, segment)
		}
	}
	switch {
	case f.name == "path":
		return "/" + strings.Join(segments, "/"), nil
	case f.skip >= len(segments):
		return "", errNoSegment
	case f.onward:
		return strings.Join(segments[f.skip:], "/"), nil
	}
	return segments[f.skip], nil
}

// UsesRequest reports whether t has {method} or {path…}, which only a waiting caller has values for.
func (t *Template) UsesRequest() bool { return t.usesKind(method, requestPath) }

// UsesSubject reports whether t has {subject…}.
func (t *Template) UsesSubject() bool { return t.usesKind(subject) }

func (t *Template) usesKind(kinds ...kind) bool {
	return slices.ContainsFunc(t.parts, func(p part) bool { return p.field != nil && slices.Contains(kinds, p.field.kind) })
}
