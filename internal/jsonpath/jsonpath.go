// Package jsonpath reads the paths by which templates and rules name a field of a JSON value.
//
// A path is names with dots between them: order.items.0.id. The usual spellings of other tools mean
// the same: $.order.items[0]["id"]. A name that has a dot is quoted or escaped, as in tags."a.b",
// tags["a.b"] or tags.a\.b. A path has no wildcards, filters or functions; Path.Suspect finds a name
// that looks like one. Start at Parse.
package jsonpath

import (
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// Path leads from a JSON value to a value inside it.
type Path struct {
	// Names are the names of fields and the indexes of elements, outermost first.
	Names []string
	// EachElement is set if the path has [] or [*], which stand for every element of an array. They
	// add nothing to Names.
	EachElement bool
	// Suspect is the first unquoted name that reads like a pattern or an expression, if there is one.
	Suspect string
}

var (
	// special matches a step in brackets or quotes at the start of the text. Group 1 is the whole step,
	// and one of the later groups is its name.
	special = regexp.MustCompile(`^(\.?\[(?:(\d+)|"([^"]+)"|'([^']+)'|\*?)\]|\."([^"]+)"|\.'([^']+)')(?:$|[.\[])`)
	// expression matches what JSONPath, JSON Pointer, jq, gjson and template languages would evaluate.
	// A slash also marks the end of a label such as example.com/team, whose dots were taken for steps.
	expression = regexp.MustCompile(`[*/()\[\]]|^\s|[\s?]$|^#$|^-\d+$|:-|\s[-+/=!<>&|?]+\s`)
)

// Parse reads a path. It may start with "$." or ".".
func Parse(text string) (Path, error) {
	if strings.HasPrefix(text, "$.") || strings.HasPrefix(text, "$[") {
		text = text[1:]
	}
	if !strings.HasPrefix(text, ".") {
		text = "." + text
	}
	var path Path
	for text != "" {
		if match := special.FindStringSubmatch(text); match != nil {
			if step := strings.TrimPrefix(match[1], "."); step == "[]" || step == "[*]" {
				path.EachElement = true
			} else {
				path.Names = append(path.Names, strings.Join(match[2:], ""))
			}
			text = text[len(match[1]):]
			continue
		}
		name, rest := cutName(strings.TrimPrefix(text, "."))
		if name == "" {
			return Path{}, errors.New("a path cannot have an empty name: write one such as order.items.0.id")
		}
		escaped := strings.Contains(name, ".")
		if path.Suspect == "" && !escaped && expression.MatchString(name) {
			path.Suspect = name
		}
		path.Names, text = append(path.Names, name), rest
	}
	if len(path.Names) == 0 {
		return Path{}, errors.New("a path needs the name of a field")
	}
	return path, nil
}

// cutName reads a plain name, up to the next step.
func cutName(text string) (name, rest string) {
	end := 0
	for ; end < len(text) && text[end] != '.'; end++ {
		if strings.HasPrefix(text[end:], `\.`) {
			end++
		} else if end > 0 && text[end] == '[' && special.MatchString(text[end:]) {
			break
		}
	}
	return strings.ReplaceAll(text[:end], `\.`, "."), text[end:]
}

// Escaped returns the names in the form in which gjson takes each of them literally.
func (p Path) Escaped() []string {
	names := slices.Clone(p.Names)
	for i, name := range names {
		names[i] = gjson.Escape(name)
	}
	return names
}
