package config

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// state is how much is known of a value.
type state uint8

const (
	absent state = iota
	defaulted
	given
	// unknown is a value with a ${…} that is unset, where the command can do without it.
	unknown
	// bad is a value that has had its error. Checks pass over it, so one mistake gives one error.
	bad
)

// place is where a value or a table was written. Every field of a table embeds one.
type place struct {
	name  string
	line  int
	env   string
	state state
	// secrets are those in the value, or anywhere in the table.
	secrets []string
}

func (p *place) at() *place { return p }

// written reports whether the user gave the key at all, and usable whether its value can be relied on.
func (p *place) written() bool { return p.state >= given }
func (p *place) usable() bool  { return p.state == given || p.state == defaulted }

// slot is any field of a table: a value, a list, or a struct that is a table itself.
type slot interface{ at() *place }

// value is a field that reads itself from one node.
type value interface {
	slot
	read(d *decoder, n *node, k key) error
	schema(k key) *schema
}

// list is an array of values or of tables.
type list[T any] struct {
	place
	items []*T
}

type lister interface{ add() slot }

func (l *list[T]) add() slot {
	l.items = append(l.items, new(T))
	return any(l.items[len(l.items)-1]).(slot)
}

// decoder fills a document from nodes, and gathers all that is wrong with them.
type decoder struct {
	path string
	// dir is the file's folder, as an absolute path.
	dir  string
	opts Options

	problems, warnings []Problem
	gaps               []gap
	// strays holds the lines of each misplaced key, with 0 for one outside all tables.
	strays map[string][]int

	outside
}

func (d *decoder) problem(p *place, format string, args ...any) Problem {
	cause := fmt.Sprintf(format, args...)
	if p.env != "" {
		cause += " (set by " + p.env + ")"
	}
	return Problem{Path: d.path, Line: p.line, Cause: cause}
}

// fail reports a mistake in a key, and keeps later checks away from it.
func (d *decoder) fail(s slot, format string, args ...any) {
	p := s.at()
	p.state = bad
	d.problems = append(d.problems, d.problem(p, "%s: %s", p.name, fmt.Sprintf(format, args...)))
}

func (d *decoder) warn(s slot, format string, args ...any) {
	d.warnings = append(d.warnings, d.problem(s.at(), "%s: %s", s.at().name, fmt.Sprintf(format, args...)))
}

// decode reads n into s. selected is the word that the nearest selector has, if that is known.
func (d *decoder) decode(s slot, n *node, k key, selected *word) {
	*s.at() = place{name: k.name, line: n.line, env: n.env, state: given}
	if len(d.problems) > maxProblems {
		s.at().state = bad
		return
	}
	earlier := len(d.secrets)
	defer func() { s.at().secrets = d.secrets[earlier:] }()
	switch s := s.(type) {
	case value:
		if err := s.read(d, n, k); err != nil && s.at().state != unknown {
			d.fail(s, "%v", err)
		}
	case lister:
		d.decodeList(s, n, k, selected)
	default:
		if n.kind == unstable.Array && !n.sealed {
			d.fail(s, "there can be only one: write [%s], with single brackets", k.path)
			n = n.items[0]
		}
		if n.kind != unstable.Table {
			d.fail(s, "must be a table, not %s: write [%s] and then its keys (%s)", n.what(), k.path, strings.Join(k.names(), ", "))
			return
		}
		d.decodeTable(s, n, k, selected)
	}
}

func (d *decoder) decodeList(l lister, n *node, k key, selected *word) {
	s, items := l.(slot), n.items
	switch most, bounded := bound(k.most); {
	case n.kind == unstable.Table && k.keys != nil:
		if n.declared || !d.strayed(k.name) {
			d.fail(s, "there can be several: write %s, with two brackets, before each one", k.header())
		}
		items = []*node{n}
	case n.kind != unstable.Array && k.keys != nil:
		d.fail(s, "must be a table, not %s: write %s and then its keys (%s)", n.what(), k.header(), strings.Join(k.names(), ", "))
	case n.env != "": // A variable lists its values with commas between them.
		for item := range strings.FieldsFuncSeq(n.text, func(r rune) bool { return r == ',' || r == ' ' }) {
			items = append(items, fromVariable(k, n.env, item))
		}
	case n.kind != unstable.Array:
		d.fail(s, "must be a list, not %s: write %s = [%s]", n.what(), k.name, n.example())
		return
	case bounded && int64(len(items)) > most:
		d.fail(s, "there can be at most %d, not %d", most, len(items))
		return
	}
	k.required = true // so that no item can be empty
	for _, item := range items {
		d.decode(l.add(), item, k, selected)
	}
}

// decodeTable reads a table's keys. With no node, it only fills in their defaults.
func (d *decoder) decodeTable(table slot, n *node, k key, selected *word) {
	var entries map[string]*node
	if n != nil {
		entries = n.byName
		d.reportUnknown(n, k)
	}
	fields := reflect.ValueOf(table).Elem()
	for _, child := range k.keys {
		s, entry := fields.Field(child.index).Addr().Interface().(slot), entries[child.name]
		// While the selector is in doubt, its keys are neither refused nor required.
		doubt := len(child.only) > 0 && !selected.usable()
		applies := len(child.only) == 0 || !doubt && slices.Contains(child.only, selected.v)
		if child.selector {
			selected = s.(*word)
		}
		*s.at() = place{name: child.name, line: table.at().line}
		switch {
		case entry != nil && (applies || doubt):
			d.decode(s, entry, child, selected)
		case entry != nil && selected.state == defaulted:
			s.at().line = entry.line
			d.fail(s, "applies only with %s = %q", selected.name, child.only[0])
		case entry != nil:
			s.at().line = entry.line
			d.fail(s, "does not apply to %s %q, only to %s", selected.name, selected.v, either(child.only))
		}
		if s.at().state == absent && applies {
			d.leftOut(table, s, child, k, n != nil)
		}
	}
}

// leftOut gives a key its default, or reports it if its table is there and cannot do without it.
func (d *decoder) leftOut(table, s slot, k, parent key, tableWritten bool) {
	switch {
	case k.fallback != "" && d.strayed(k.name) && k.selector:
		s.at().state = bad
	case k.fallback != "":
		d.decode(s, &node{kind: unstable.String, text: k.fallback, line: table.at().line, verbatim: true}, k, nil)
		if s.at().state == given {
			s.at().state = defaulted
		}
	case k.required && tableWritten:
		s.at().state = bad
		what, hint := k.name, strings.ToLower(k.doc[:1])+strings.TrimSuffix(k.doc[1:], ".")
		if k.keys != nil {
			what = k.header()
		}
		d.miss(table, k.name, "%s needs %s: %s", parent.header(), what, cmp.Or(either(k.words), hint))
	case k.keys != nil && !k.many():
		d.decodeTable(s, nil, k, nil)
	}
}

// what names a node's type, for an error. It leaves text out, since that may be a secret.
func (n *node) what() string {
	switch n.kind {
	case unstable.String:
		return "text"
	case unstable.Table:
		return "a table"
	case unstable.Array:
		return "a list"
	case unstable.Integer, unstable.Float:
		return "a number"
	case unstable.Bool:
		return n.text
	}
	return "a date or time"
}

// example returns a single value as TOML, to show it in its right form.
func (n *node) example() string {
	switch n.kind {
	case unstable.String:
		return fmt.Sprintf("%.80q", n.text)
	case unstable.Table, unstable.Array:
		return "…"
	}
	return n.text
}
