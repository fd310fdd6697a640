package config

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// state is how much is known of a value. The order matters, since states are compared with >=.
type state uint8

const (
	absent state = iota
	defaulted
	given
	// unknown is a value with a ${…} that is unset, where the command can do without it.
	unknown
	// bad is a value whose error has been reported. Later checks skip it, so one mistake gives one error.
	bad
)

// position says where a value or a table was written, and how much is known of it. Every field embeds one.
type position struct {
	name  string
	line  int
	env   string
	state state
	// secrets are those in the value, or anywhere in the table.
	secrets []string
	// lookups are the values that have {lookup.…}: this one, or any in the table.
	lookups []field
}

func (p *position) at() *position { return p }

// written reports whether the user gave the key, even with a bad value. It is also true of a required key
// that is missing, since that has had its error.
func (p *position) written() bool { return p.state >= given }

// usable reports whether the value can be relied on.
func (p *position) usable() bool { return p.state == given || p.state == defaulted }

// field is any key of a table: a value, a list, or a struct that is a table itself.
type field interface{ at() *position }

// value is a field that reads itself from one node.
type value interface {
	field
	read(d *decoder, n *node, k keySpec) error
	schema(k keySpec) *schema
}

// list is an array of values or of tables.
type list[T any] struct {
	position
	items []*T
}

type appender interface{ add() field }

func (l *list[T]) add() field {
	l.items = append(l.items, new(T))
	return any(l.items[len(l.items)-1]).(field)
}

// decoder fills a document from nodes, and reports what is wrong with each value by itself.
type decoder struct {
	report    *report
	externals *externals
	// lookups holds the values so far that have {lookup.…}.
	lookups []field
}

// decode reads n into s. selector is the nearest selector above it, such as a limit's algorithm, or nil.
func (d *decoder) decode(s field, n *node, k keySpec, selector *enum) {
	*s.at() = position{name: k.name, line: n.line, env: n.env, state: given}
	if len(d.report.problems) > maxProblems || n.kind == unstable.Invalid { // The parser has reported an invalid value.
		s.at().state = bad
		return
	}
	// The secrets and lookups that are found from here on are those of s.
	earlierSecrets, earlierLookups := len(d.externals.secrets), len(d.lookups)
	defer func() {
		s.at().secrets, s.at().lookups = d.externals.secrets[earlierSecrets:], d.lookups[earlierLookups:]
	}()
	switch s := s.(type) {
	case value:
		if err := s.read(d, n, k); err != nil && s.at().state != unknown {
			d.report.fail(s, "%v", err)
		}
	case appender:
		d.decodeList(s, n, k, selector)
	default:
		if n.kind == unstable.Array && !n.sealed {
			d.report.fail(s, "there can be only one: write [%s], with single brackets", k.path)
			n = n.items[0]
		}
		if n.kind != unstable.Table {
			d.report.fail(s, "must be a table, not %s: write [%s] and then its keys (%s)", n.typeName(), k.path, strings.Join(k.names(), ", "))
			return
		}
		d.decodeTable(s, n, k, selector)
	}
}

func (d *decoder) decodeList(l appender, n *node, k keySpec, selector *enum) {
	s, items := l.(field), n.items
	switch most, bounded := bound(k.most); {
	case n.kind == unstable.Table && k.keys != nil:
		if n.declared || !d.report.wasMisplaced(k.name) {
			d.report.fail(s, "there can be several: write %s, with two brackets, before each one", k.header())
		}
		items = []*node{n}
	case n.kind != unstable.Array && k.keys != nil:
		d.report.fail(s, "must be a table, not %s: write %s and then its keys (%s)", n.typeName(), k.header(), strings.Join(k.names(), ", "))
	case n.env != "": // A variable lists its values with commas between them.
		for item := range strings.FieldsFuncSeq(n.text, func(r rune) bool { return r == ',' || r == ' ' }) {
			items = append(items, fromVariable(k, n.env, item))
		}
	case n.kind != unstable.Array:
		d.report.fail(s, "must be a list, not %s: write %s = [%s]", n.typeName(), k.name, n.example())
		return
	case bounded && int64(len(items)) > most:
		d.report.fail(s, "there can be at most %d, not %d", most, len(items))
		return
	}
	k.required = true // An empty item is an error, where an empty key counts as absent.
	for _, item := range items {
		d.decode(l.add(), item, k, selector)
	}
}

// decodeTable reads a table's keys. With no node, it only fills in their defaults.
func (d *decoder) decodeTable(table field, n *node, k keySpec, selector *enum) {
	var entries map[string]*node
	if n != nil {
		entries = n.byName
		d.report.reportUnknown(n, k)
	}
	fields := reflect.ValueOf(table).Elem()
	for _, child := range k.keys {
		s, entry := fields.Field(child.index).Addr().Interface().(field), entries[child.name]
		// While the selector's value is bad or unknown, the keys that depend on it are neither refused nor required.
		undecided := len(child.appliesTo) > 0 && !selector.usable()
		applies := len(child.appliesTo) == 0 || !undecided && slices.Contains(child.appliesTo, selector.v)
		if child.selector {
			selector = s.(*enum)
		}
		*s.at() = position{name: child.name, line: table.at().line}
		switch {
		case entry != nil && (applies || undecided):
			d.decode(s, entry, child, selector)
		case entry != nil && selector.state == defaulted:
			s.at().line = entry.line
			d.report.fail(s, "applies only with %s = %q", selector.name, child.appliesTo[0])
		case entry != nil:
			s.at().line = entry.line
			d.report.fail(s, "does not apply to %s %q, only to %s", selector.name, selector.v, either(child.appliesTo))
		}
		if s.at().state == absent && applies {
			d.fillAbsent(table, s, child, k, n != nil)
		}
	}
}

// fillAbsent gives an absent key its default, or reports the key as missing if its table requires it.
func (d *decoder) fillAbsent(table, s field, k, parent keySpec, tableWritten bool) {
	switch {
	case k.fallback != "" && d.report.wasMisplaced(k.name) && k.selector:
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
		d.report.lacks(table, k.name, "%s needs %s: %s", parent.header(), what, cmp.Or(either(k.words), hint))
	case k.keys != nil && !k.isList():
		d.decodeTable(s, nil, k, nil)
	}
}

// typeName names a node's type, for an error. It leaves text out, since that may be a secret.
func (n *node) typeName() string {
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
