package config

import (
	"encoding/json"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// schema is the part of JSON Schema, draft 7, that describes the file. Editors support it best.
type schema struct {
	Dialect     string             `json:"$schema,omitempty"`
	Title       string             `json:"title,omitempty"`
	Description string             `json:"description,omitempty"`
	Type        string             `json:"type,omitempty"`
	Default     json.RawMessage    `json:"default,omitempty"`
	Enum        []string           `json:"enum,omitempty"`
	Pattern     string             `json:"pattern,omitempty"`
	Minimum     json.Number        `json:"minimum,omitempty"`
	Maximum     json.Number        `json:"maximum,omitempty"`
	AnyOf       []*schema          `json:"anyOf,omitempty"`
	Items       *schema            `json:"items,omitempty"`
	Required    []string           `json:"required,omitempty"`
	Properties  map[string]*schema `json:"properties,omitempty"`
	// Others is false, or the schema of the properties that are not listed.
	Others any       `json:"additionalProperties,omitempty"`
	AllOf  []*schema `json:"allOf,omitempty"`
	If     *schema   `json:"if,omitempty"`
	Then   *schema   `json:"then,omitempty"`
	Not    *schema   `json:"not,omitempty"`
}

// Schema returns the file's JSON Schema, for editors. It accepts every file that Load does, and
// refuses unknown keys, wrong types and keys that do not apply.
func Schema() ([]byte, error) {
	s := schemaOf(rootKey())
	s.Dialect, s.Title = "http://json-schema.org/draft-07/schema#", "shaper.toml"
	text, err := json.MarshalIndent(s, "", "  ")
	return append(text, '\n'), err
}

func schemaOf(k keySpec) *schema {
	var s *schema
	if v, ok := reflect.TypeAssert[value](reflect.New(k.element())); ok {
		s = v.schema(k)
	} else {
		s = tableSchema(k)
	}
	if k.isList() {
		s = &schema{Type: "array", Items: s}
	}
	s.Description = k.doc + when(len(k.appliesTo) > 0, " Only for %s.", either(k.appliesTo))
	s.Default = json.RawMessage(k.fallback)
	if k.fallback != "" && !json.Valid(s.Default) {
		s.Default = json.RawMessage(strconv.Quote(k.fallback))
	}
	return s
}

func tableSchema(table keySpec) *schema {
	s := &schema{Type: "object", Properties: map[string]*schema{}, Others: false}
	for _, k := range table.keys {
		s.Properties[k.name] = schemaOf(k)
		if k.required && len(k.appliesTo) == 0 {
			s.Required = append(s.Required, k.name)
		}
		if k.selector {
			for _, word := range k.words {
				s.AllOf = append(s.AllOf, selection(table, k, word))
			}
		}
	}
	return s
}

// selection says which of a table's keys are required or refused when its selector is word.
func selection(table, selector keySpec, word string) *schema {
	condition := &schema{Properties: map[string]*schema{selector.name: {Pattern: anyCase(word)}}}
	if word != selector.fallback {
		condition.Required = []string{selector.name}
	}
	then := &schema{Properties: map[string]*schema{}}
	for _, k := range table.keys {
		if len(k.appliesTo) > 0 && !slices.Contains(k.appliesTo, word) {
			then.Properties[k.name] = &schema{Not: &schema{}}
		} else if len(k.appliesTo) > 0 && k.required {
			then.Required = append(then.Required, k.name)
		}
	}
	return &schema{If: condition, Then: then}
}

// anyCase returns a pattern for all spellings of the words. JSON Schema has no flag for that.
func anyCase(words ...string) string {
	var pattern strings.Builder
	for _, c := range strings.Join(words, "|") {
		switch c {
		case '|':
			pattern.WriteRune(c)
		case '_':
			pattern.WriteString("[_-]")
		default:
			pattern.WriteString("[" + strings.ToLower(string(c)) + strings.ToUpper(string(c)) + "]")
		}
	}
	return "^ *(" + pattern.String() + ") *$"
}

func anyOf(choices ...*schema) *schema { return &schema{AnyOf: choices} }

func typed(name string) *schema { return &schema{Type: name} }

func integer(k keySpec) *schema {
	return &schema{Type: "integer", Minimum: json.Number(k.min), Maximum: json.Number(k.max)}
}

// variable is a string that stands for a value of another type.
var variable = &schema{Type: "string", Pattern: `\$\{`}

func (*text) schema(keySpec) *schema               { return typed("string") }
func (*boolean) schema(keySpec) *schema            { return anyOf(typed("boolean"), variable) }
func (*size) schema(keySpec) *schema               { return anyOf(typed("string"), typed("integer")) }
func (*limitKey) schema(keySpec) *schema           { return anyOf(typed("string"), typed("integer")) }
func (*numberOrTemplate) schema(k keySpec) *schema { return anyOf(integer(k), typed("string")) }
func (*scalar) schema(keySpec) *schema {
	return anyOf(typed("string"), typed("number"), typed("boolean"))
}
func (*wholeNumber) schema(k keySpec) *schema {
	if k.lookup {
		return anyOf(integer(k), variable, &schema{Type: "string", Pattern: `\{lookup`})
	}
	return anyOf(integer(k), variable)
}
func (*templateTable) schema(keySpec) *schema { return typed("object") }
func (*jsonTable) schema(keySpec) *schema     { return typed("object") }

// The list comes first for an editor's completions.
func (*enum) schema(k keySpec) *schema {
	return anyOf(&schema{Enum: k.words}, &schema{Type: "string", Pattern: anyCase(k.words...)}, variable)
}
