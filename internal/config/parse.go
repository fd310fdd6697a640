package config

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// node is a TOML value that knows its line. All spellings of a table give the same nodes.
type node struct {
	// kind is Table, Array, or that of a single value.
	kind unstable.Kind
	// name is the key that it stands under.
	name string
	line int
	// env is the variable that gave it, if the file did not.
	env string
	// verbatim is set on a variable's text or a default: it has no ${…}, and may spell a number.
	verbatim bool
	// text is a string's content, or any other single value as it was written.
	text string
	// items are a table's entries or an array's elements, in the file's order.
	items  []*node
	byName map[string]*node

	// declared is set once a table may get no [header], and sealed once it may get no more keys.
	declared, sealed bool
}

func newTable(name string, line int) *node {
	return &node{kind: unstable.Table, name: name, line: line, byName: map[string]*node{}}
}

// put adds an entry to a table, in place of any of the same name.
func (n *node) put(entry *node) *node {
	if old := n.byName[entry.name]; old != nil {
		n.items[slices.Index(n.items, old)] = entry
	} else {
		n.items = append(n.items, entry)
	}
	n.byName[entry.name] = entry
	return entry
}

// syntaxError stops the parser.
type syntaxError struct {
	line  int
	cause string
}

func (e *syntaxError) Error() string { return e.cause }

// parser builds nodes from go-toml's expressions.
type parser struct {
	toml unstable.Parser
	// newlines holds the offset of each line's end.
	newlines []int
	values   int
	invalid  map[int]bool
}

// normalise returns a file as UTF-8 with no byte order mark and with LF line ends. Replacing CRLF before
// parsing keeps it out of multi-line strings.
func normalise(data []byte) []byte {
	// The decoder replaces what it cannot read, and so does not fail.
	data, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
}

// parse returns the top table of a normalised file, or a *syntaxError. The values on the invalid lines
// get the kind Invalid.
func parse(data []byte, invalid map[int]bool) (*node, error) {
	if bytes.IndexByte(data[:min(2, len(data))], 0) >= 0 {
		return nil, &syntaxError{1, "the file is not text, or is UTF-16 with no byte order mark: save it as UTF-8"}
	}
	p := parser{invalid: invalid}
	for i, c := range data {
		if c == '\n' {
			p.newlines = append(p.newlines, i)
		}
	}
	p.toml.Reset(data)
	root := newTable("", 0)
	current := root
	for p.toml.NextExpression() {
		var err error
		if expr := p.toml.Expression(); expr.Kind == unstable.KeyValue {
			err = p.assign(current, expr, 0)
		} else {
			current, err = p.header(root, expr)
		}
		if err != nil {
			return nil, err
		}
	}
	if fault, ok := errors.AsType[*unstable.ParserError](p.toml.Error()); ok {
		// A highlight is a slice of data, so their capacities tell where it starts.
		offset := min(cap(data)-cap(fault.Highlight), len(data))
		return nil, &syntaxError{p.line(offset), explainSyntax(data, offset, fault.Message)}
	}
	return root, nil
}

func (p *parser) line(offset int) int {
	before, _ := slices.BinarySearch(p.newlines, offset)
	return before + 1
}

// keyOf returns the parts of an expression's dotted key, and its line.
func (p *parser) keyOf(expr *unstable.Node) (parts []string, line int) {
	for it := expr.Key(); it.Next(); {
		parts = append(parts, string(it.Node().Data))
		line = p.line(int(it.Node().Raw.Offset))
	}
	return parts, line
}

// descend returns the table that holds the last of parts, and creates those on the way.
func descend(table *node, parts []string, line, depth int) (*node, error) {
	if depth+len(parts) > maxDepth {
		return nil, tooDeep(line)
	}
	for _, name := range parts[:len(parts)-1] {
		next := table.byName[name]
		if next == nil {
			next = table.put(newTable(name, line))
		}
		if next.sealed {
			return nil, alreadySet(next, line)
		}
		if table = next; next.kind == unstable.Array {
			table = next.items[len(next.items)-1]
		}
	}
	return table, nil
}

// header returns the table that a [header] or [[header]] opens.
func (p *parser) header(root *node, expr *unstable.Node) (*node, error) {
	parts, line := p.keyOf(expr)
	parent, err := descend(root, parts, line, 0)
	if err != nil {
		return nil, err
	}
	name, path := parts[len(parts)-1], strings.Join(parts, ".")
	table, old := newTable(name, line), parent.byName[name]
	table.declared = true
	switch many := expr.Kind == unstable.ArrayTable; {
	case old == nil && many:
		parent.put(&node{kind: unstable.Array, name: name, line: line, items: []*node{table}})
	case old == nil:
		parent.put(table)
	case old.sealed:
		return nil, alreadySet(old, line)
	case many && old.kind == unstable.Array:
		old.items = append(old.items, table)
	case !many && old.kind == unstable.Table && !old.declared:
		old.declared, table = true, old
	default:
		return nil, &syntaxError{line, explainRepeat(path, old.line)}
	}
	return table, nil
}

// assign adds a key = value to a table.
func (p *parser) assign(table *node, expr *unstable.Node, depth int) error {
	parts, line := p.keyOf(expr)
	parent, err := descend(table, parts, line, depth)
	if err != nil {
		return err
	}
	name := parts[len(parts)-1]
	if old := parent.byName[name]; old != nil {
		return alreadySet(old, line)
	}
	value, err := p.value(expr.Value(), name, line, depth+len(parts))
	if err == nil {
		parent.put(value)
	}
	return err
}

func (p *parser) value(v *unstable.Node, name string, line, depth int) (*node, error) {
	if depth > maxDepth {
		return nil, tooDeep(line)
	}
	p.values++
	if p.values > maxValues {
		return nil, &syntaxError{line, fmt.Sprintf("the file may have at most %d values", maxValues)}
	}
	if v.Raw.Length > 0 {
		line = p.line(int(v.Raw.Offset))
	}
	n := &node{kind: v.Kind, name: name, line: line, text: string(v.Data)}
	if v.Kind == unstable.InlineTable {
		n = newTable(name, line)
	}
	if p.invalid[line] {
		n.kind = unstable.Invalid
	}
	n.sealed = true
	for it := v.Children(); it.Next(); {
		if v.Kind == unstable.InlineTable {
			if err := p.assign(n, it.Node(), depth); err != nil {
				return nil, err
			}
			continue
		}
		item, err := p.value(it.Node(), name, line, depth+1)
		if err != nil {
			return nil, err
		}
		n.items = append(n.items, item)
	}
	return n, nil
}

func tooDeep(line int) error {
	return &syntaxError{line, fmt.Sprintf("tables and lists may be nested at most %d deep", maxDepth)}
}

func alreadySet(old *node, line int) error {
	return &syntaxError{line, fmt.Sprintf("%q is already set on line %d", old.name, old.line)}
}
