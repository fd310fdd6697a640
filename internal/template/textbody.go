package template

import (
	"encoding/xml"
	"errors"
	"strings"
	"unicode/utf8"
)

// ParseBody returns the template of a request body that is written out as text. Values are escaped
// for JSON, XML or a URL-encoded form if contentType names one of them, and otherwise go as they are.
// An empty contentType is taken from the text, as ContentType reports it.
//
// {body} is the message's own body. It is not escaped where it can stand as a part of the document:
// outside a JSON string, anywhere in XML, and at the very start of a form.
func ParseBody(text, contentType string) (*Template, error) {
	t := new(Template)
	if err := t.add(text, inText, verbatim); err != nil {
		return nil, err
	}
	if contentType == "" {
		contentType = t.ContentType()
	}
	mediaType, _, _ := strings.Cut(strings.ToLower(contentType), ";")
	switch mediaType = strings.TrimSpace(mediaType); {
	case text == "{body}":
	case strings.Contains(mediaType, "json"):
		single := mediaType == "application/json" || strings.HasSuffix(mediaType, "+json") // not JSON Lines
		if single && CheckJSON([]byte(t.outline("0"))) != nil {
			return nil, errors.New("it would not be valid JSON: write {{ and }} for each brace, or set another Content-Type")
		}
		t.placeInJSON()
	case strings.HasSuffix(mediaType, "xml"), mediaType == "text/html":
		for i, p := range t.parts {
			if p.field != nil && p.field.kind != wholeBody {
				t.parts[i].place = inXML
			}
		}
	case mediaType == "application/x-www-form-urlencoded":
		for i, p := range t.parts {
			if p.field != nil && (i > 0 || p.field.kind != wholeBody) {
				t.parts[i].place = inQuery
			}
		}
	}
	return t, nil
}

// ContentType returns the type that the text of a body template shows. It is empty if the text starts
// with {body}, since the type is then the message's own.
func (t *Template) ContentType() string {
	if len(t.parts) > 0 && t.parts[0].field != nil && t.parts[0].field.kind == wholeBody {
		return ""
	}
	switch text := strings.TrimSpace(t.outline("0")); {
	case strings.HasPrefix(text, "{"), strings.HasPrefix(text, "[") && CheckJSON([]byte(text)) == nil:
		return "application/json"
	case strings.HasPrefix(text, "<"):
		return "application/xml"
	}
	return "text/plain; charset=utf-8"
}

// placeInJSON finds out for each placeholder whether it stands inside a JSON string.
func (t *Template) placeInJSON() {
	quoted := false
	for i := range t.parts {
		p := &t.parts[i]
		switch {
		case p.field == nil:
			for j := 0; j < len(p.literal); j++ {
				switch p.literal[j] {
				case '\\':
					j++
				case '"':
					quoted = !quoted
				}
			}
		case quoted:
			p.place = inJSONString
		case p.field.readsJSON():
			p.place = asJSON
			if CheckJSON([]byte(p.field.fallback)) != nil {
				p.field.fallback = `"` + escapeJSON(p.field.fallback) + `"`
			}
		default:
			p.place = asJSONValue
		}
	}
}

// jsonValue returns text as exactly one JSON value. The body must be one already. Any other text
// becomes a string, unless it is a number.
func (f *field) jsonValue(text string) (string, error) {
	valid := CheckJSON([]byte(text)) == nil
	switch {
	case !utf8.ValidString(text):
		return "", errors.New("is not UTF-8, so JSON cannot carry it")
	case f.kind == wholeBody && !valid:
		return "", errors.New("is not valid JSON")
	case f.kind == wholeBody, valid && f.kind != messageID && strings.ContainsAny(text[:1], "-0123456789"):
		return text, nil
	}
	return `"` + escapeJSON(text) + `"`, nil
}

func escapeXML(text string) string {
	var escaped strings.Builder
	_ = xml.EscapeText(&escaped, []byte(text)) // A strings.Builder cannot fail.
	return escaped.String()
}
