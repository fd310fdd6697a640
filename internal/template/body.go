package template

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// maxDepth bounds the nesting of JSON, so that no body can exhaust the stack.
const maxDepth = 512

var (
	errNotJSON = errors.New("the body is not valid JSON")
	errTooDeep = fmt.Errorf("the JSON is nested more than %d levels deep", maxDepth)
)

// CheckJSON reports why body is not one JSON value of bounded depth.
func CheckJSON(body []byte) error {
	if len(body) > maxDepth && bytes.Count(body, []byte("["))+bytes.Count(body, []byte("{")) > maxDepth && tooDeep(body) {
		return errTooDeep
	}
	if !gjson.ValidBytes(body) {
		return errNotJSON
	}
	return nil
}

func tooDeep(body []byte) bool {
	depth, quoted := 0, false
	for i := 0; i < len(body) && depth <= maxDepth; i++ {
		switch c := body[i]; {
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
		case quoted:
		case c == '[' || c == '{':
			depth++
		case c == ']' || c == '}':
			depth--
		}
	}
	return depth > maxDepth
}

// ParseForm returns the template of a URL-encoded form whose values are templates.
func ParseForm(fields map[string]string) (*Template, error) {
	t := new(Template)
	for i, name := range slices.Sorted(maps.Keys(fields)) {
		if i > 0 {
			t.addLiteral("&")
		}
		t.addLiteral(url.QueryEscape(name) + "=")
		if err := t.add(fields[name], inQuery, url.QueryEscape); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	return t, nil
}

// ParseJSON returns the template of a JSON object. Its values are templates, numbers, booleans,
// []any and map[string]any. A template renders as a string, unless it is exactly one {json.…}
// or {lookup.…} placeholder, which keeps the type of its value.
func ParseJSON(object map[string]any) (*Template, error) {
	t := new(Template)
	if err := t.addJSON(object, 0); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Template) addJSON(value any, depth int) error {
	if depth > maxDepth {
		return errTooDeep
	}
	switch value := value.(type) {
	case string:
		return t.addJSONString(value)
	case map[string]any:
		t.addLiteral("{")
		for i, name := range slices.Sorted(maps.Keys(value)) {
			if i > 0 {
				t.addLiteral(",")
			}
			t.addLiteral(`"` + escapeJSON(name) + `":`)
			if err := t.addJSON(value[name], depth+1); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
		t.addLiteral("}")
	case []any:
		t.addLiteral("[")
		for i, element := range value {
			if i > 0 {
				t.addLiteral(",")
			}
			if err := t.addJSON(element, depth+1); err != nil {
				return err
			}
		}
		t.addLiteral("]")
	default:
		text, err := json.Marshal(value)
		if err != nil {
			return err
		}
		t.addLiteral(string(text))
	}
	return nil
}

func (t *Template) addJSONString(text string) error {
	if alone, err := Parse(text, Text); err == nil && len(alone.parts) == 1 {
		if f := alone.parts[0].field; f != nil && f.readsJSON() {
			// A default such as 0, false or [] has a type too.
			if CheckJSON([]byte(f.fallback)) != nil {
				f.fallback = `"` + escapeJSON(f.fallback) + `"`
			}
			t.parts = append(t.parts, part{field: f, place: asJSON})
			return nil
		}
	}
	t.addLiteral(`"`)
	err := t.add(text, inJSONString, escapeJSON)
	t.addLiteral(`"`)
	return err
}

// escapeJSON returns text as it is written between the quotes of a JSON string.
func escapeJSON(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == '"' || r == '\\' }) {
		return text
	}
	quoted := gjson.AppendJSONString(nil, text)
	return string(quoted[1 : len(quoted)-1])
}
