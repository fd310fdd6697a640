package template

import (
	"fmt"
	"regexp"
)

// Placeholder is one value that a template reads from a message.
type Placeholder struct {
	// Name is as written, less the braces and the default: "header.Tenant".
	Name       string
	HasDefault bool
}

// Placeholders lists the template's placeholders, in order.
func (t *Template) Placeholders() []Placeholder {
	var all []Placeholder
	for _, p := range t.parts {
		if p.field != nil {
			all = append(all, Placeholder{p.field.name, p.field.hasDefault})
		}
	}
	return all
}

// filter matches what other template languages write after a |, where ours has the default.
var filter = regexp.MustCompile(`(?i)^\||^\s*(default\s*[:(" ]|(upper|lower|(up|down|upper|lower)case|trim|escape|quote|url_?(en|de)code|urlquery|to_?json|b64enc|base64)\s*$)`)

// Warnings describes the placeholders that are valid, but probably do not mean what they seem to.
func (t *Template) Warnings() []string {
	var warnings []string
	for _, p := range t.parts {
		switch f := p.field; {
		case f == nil:
		case f.suspect != "" && f.kind == jsonField:
			warnings = append(warnings, fmt.Sprintf("%s reads a field that is named exactly %q, since a path has no patterns and splits at each dot; put the whole name in quotes if it has such characters", f, f.suspect))
		case f.suspect != "":
			warnings = append(warnings, fmt.Sprintf("%s reads a header that is named exactly %q: write one plain name", f, f.suspect))
		case filter.MatchString(f.fallback):
			warnings = append(warnings, fmt.Sprintf("all that follows the first | in %s is its default, as plain text: there are no filters", f))
		}
	}
	return warnings
}
