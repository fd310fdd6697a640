package config

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/shaper/shaper/internal/template"
)

// uses are the places where a template's text can go. With no tag, it is template.Text.
var uses = map[string]template.Use{"url": template.URL, "header": template.Header, "subject": template.Subject}

// templateValue is a template. What ${…} brings into it is never taken for a placeholder.
type templateValue struct {
	text
	parsed *template.Template
}

func (p *templateValue) read(d *decoder, n *node, k keySpec) (err error) {
	earlier := len(d.externals.secrets)
	if err = p.expand(d, n, k, true); err != nil || p.state == absent {
		return err
	}
	p.parsed, err = template.Parse(p.v, uses[k.use])
	if err == nil {
		for _, warning := range p.parsed.Warnings() {
			d.report.warn(p, "%s", warning)
		}
		return d.noteLookup(p, p.parsed, k)
	}
	// A stand-in fits anywhere, so the fault counts even while a value is unknown.
	p.state = bad
	if slices.ContainsFunc(d.externals.secrets[earlier:], func(s string) bool { return s != "" && strings.Contains(err.Error(), s) }) {
		err = errors.New("it is not valid")
	}
	if p.v != p.shown {
		return fmt.Errorf("with its ${…} filled in, %w", err)
	}
	return err
}

// constant reports whether the template is known to give all messages the same text.
func (p *templateValue) constant() bool {
	if !p.usable() {
		return false
	}
	_, constant := p.parsed.Constant()
	return constant
}

// numberOrTemplate is a whole number, or a template or a sum that gives one.
type numberOrTemplate struct {
	templateValue
	// n is the number, if it is not a template's to give.
	n int64
}

func (a *numberOrTemplate) read(d *decoder, n *node, k keySpec) (err error) {
	if n.kind == unstable.Integer {
		n = &node{kind: unstable.String, text: n.plain(), verbatim: true}
	} else if n.kind != unstable.String {
		return fmt.Errorf("must be a whole number or a template, not %s", n.example())
	}
	if strings.Contains(n.text, "{answer.") {
		_, err = template.ParseNumber(n.text, 0)
		return err
	}
	if err = a.templateValue.read(d, n, k); err != nil || !a.usable() {
		return err
	}
	if !a.constant() || strings.ContainsAny(strings.TrimPrefix(a.v, "+"), "+*/(") {
		number, err := template.ParseNumber(a.v, 0)
		if err != nil || number.Varies() {
			return err
		}
		a.v = strconv.FormatInt(number.Constant(), 10)
	}
	a.n, err = parseWhole(a.v, k)
	if err != nil && strings.ContainsFunc(a.v, unicode.IsLetter) {
		return fmt.Errorf("%.80q is neither a whole number nor a template such as {header.Name}", a.v)
	}
	a.v = strconv.FormatInt(a.n, 10)
	return err
}

// actualCost is a sum of fields of the answer.
type actualCost struct{ text }

func (a *actualCost) read(d *decoder, n *node, k keySpec) error {
	if err := a.expand(d, n, k, true); err != nil || !a.usable() {
		return err
	}
	_, err := template.ParseActualCost(a.v)
	return err
}

// templateTable is a user's own table of templates. Its names keep their case and dots.
type templateTable struct {
	position
	items []*templateEntry
}

type templateEntry struct {
	templateValue
	key string
}

func (p *templateTable) read(d *decoder, n *node, k keySpec) error {
	if n.kind != unstable.Table {
		return fmt.Errorf(`must be a table, not %s: write %s = { Name = "value" }`, n.typeName(), k.name)
	}
	k.emptiable = true
	p.add(d, n, k, "")
	seen := map[string]*templateEntry{}
	for _, item := range p.items {
		name := item.key
		if k.use == "header" {
			name = http.CanonicalHeaderKey(name)
			if err := checkForm("header", item.key); err != nil {
				d.report.fail(item, "%v", err)
			}
		}
		if first := seen[name]; first != nil {
			d.report.fail(item, "is already set on line %d", first.line)
		}
		seen[name] = item
	}
	return nil
}

// add reads a table's entries. TOML takes an unquoted dot in a name for a nested table, so those
// are joined again.
func (p *templateTable) add(d *decoder, table *node, k keySpec, prefix string) {
	for _, n := range table.items {
		item := &templateEntry{key: prefix + n.name}
		switch n.kind {
		case unstable.Table:
			if !n.sealed {
				p.add(d, n, k, item.key+".")
				continue
			}
		case unstable.Integer, unstable.Float, unstable.Bool:
			n = &node{kind: unstable.String, line: n.line, text: n.plain()}
		}
		d.decode(&item.templateValue, n, k.entry(item.key), nil)
		d.warnOfTemplateInName(item, item.key)
		p.items = append(p.items, item)
	}
}

// entry returns the key of one entry in a user's own table.
func (k keySpec) entry(name string) keySpec {
	if checkForm("name", name) != nil {
		name = fmt.Sprintf("%.80q", name)
	}
	k.name += "." + name
	return k
}

func (p *templateTable) byKey() map[string]string {
	if len(p.items) == 0 {
		return nil
	}
	templates := make(map[string]string, len(p.items))
	for _, item := range p.items {
		templates[item.key] = item.v
	}
	return templates
}

// jsonTable is a user's own table that becomes JSON. Its strings are templates.
type jsonTable struct {
	position
	json map[string]any
}

func (o *jsonTable) read(d *decoder, n *node, k keySpec) error {
	if n.kind != unstable.Table {
		return errors.New(`must be a table, such as json = { text = "{json.message}" }`)
	}
	k.emptiable = true
	o.json = d.jsonOf(n, k).(map[string]any)
	return nil
}

func (d *decoder) jsonOf(n *node, k keySpec) any {
	switch n.kind {
	case unstable.Table:
		members := make(map[string]any, len(n.items))
		for _, item := range n.items {
			d.warnOfTemplateInName(&position{name: k.entry(item.name).name, line: item.line}, item.name)
			members[item.name] = d.jsonOf(item, k.entry(item.name))
		}
		return members
	case unstable.Array:
		elements := make([]any, len(n.items))
		for i, item := range n.items {
			elements[i] = d.jsonOf(item, k)
		}
		return elements
	case unstable.String:
		var p templateValue
		d.decode(&p, n, k, nil)
		return p.v
	}
	var s scalar
	d.decode(&s, n, k, nil)
	return s.json
}
