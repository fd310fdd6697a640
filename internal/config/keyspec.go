package config

import (
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// keySpec describes one key of the file. It is read from the struct tags in tables.go.
type keySpec struct {
	name, doc string
	// path is the dotted name from the top of the file.
	path string
	// index finds the field in its table.
	index int
	typ   reflect.Type

	// required, secret, credential, selector, emptiable and lookup are the words of the tag "is".
	required bool
	// secret keeps the value of each ${…} out of logs and reports. credential keeps the whole value out.
	secret, credential bool
	// selector marks the key, such as a sink's type, whose value decides which later keys of its table apply.
	selector bool
	// emptiable gives "" a meaning. Any other text that is empty counts as left out.
	emptiable bool
	// lookup lets {lookup.…} stand in a value that is otherwise no template.
	lookup bool

	// appliesTo, from the tag "for", lists the selector's words that the key applies to. Empty means all.
	appliesTo []string
	// words are the fixed words that the value is, or may be.
	words []string
	// fallback, from the tag "default", is read as if the file had given it.
	fallback string
	// min and max bound a number, and most the length of a list. Empty means no bound.
	min, max, most string
	// form names an entry of forms, and use one of uses.
	form, use string
	// env is the nats CLI's variable for the key.
	env string
	// need says which commands, besides run, need the value. It passes to the keys of a table.
	need Need

	// keys are those of a table, or of each table in a list.
	keys []keySpec
}

// rootKey describes the whole file.
var rootKey = sync.OnceValue(func() keySpec {
	root := keySpec{typ: reflect.TypeFor[document]()}
	root.keys = keysOf(root)
	return root
})

func keysOf(parent keySpec) []keySpec {
	table := parent.element()
	if reflect.PointerTo(table).Implements(reflect.TypeFor[value]()) {
		return nil
	}
	var keys []keySpec
	for field := range table.Fields() {
		name, ok := field.Tag.Lookup("toml")
		if !ok {
			continue
		}
		tag := field.Tag.Get
		is := func(word string) bool { return slices.Contains(strings.Fields(tag("is")), word) }
		k := keySpec{
			name: name, doc: tag("doc"), path: strings.TrimPrefix(parent.path+"."+name, "."),
			index: field.Index[0], typ: field.Type,
			required: is("required"), secret: is("secret"), credential: is("credential"),
			selector: is("selector"), emptiable: is("emptiable"), lookup: is("lookup"),
			appliesTo: strings.Fields(tag("for")), words: strings.Fields(tag("words")), fallback: tag("default"),
			min: tag("min"), max: tag("max"), most: tag("most"),
			form: tag("form"), use: tag("use"), env: tag("env"), need: parent.need,
		}
		if words, ok := field.Tag.Lookup("need"); ok {
			k.need = 0
			for word := range strings.FieldsSeq(words) {
				k.need |= map[string]Need{"server": NeedServer, "limits": NeedLimits}[word]
			}
		}
		k.keys = keysOf(k)
		keys = append(keys, k)
	}
	return keys
}

// element returns the type of a list's items, and for any other key its own.
func (k keySpec) element() reflect.Type {
	if l, ok := reflect.TypeAssert[appender](reflect.New(k.typ)); ok {
		return reflect.TypeOf(l.add()).Elem()
	}
	return k.typ
}

// isList reports whether the key is a list.
func (k keySpec) isList() bool { return k.element() != k.typ }

// header returns the line that opens a table.
func (k keySpec) header() string {
	switch {
	case k.path == "":
		return "the top of the file"
	case k.isList():
		return "[[" + k.path + "]]"
	}
	return "[" + k.path + "]"
}

// names returns the names of a table's keys.
func (k keySpec) names() []string {
	names := make([]string, len(k.keys))
	for i, child := range k.keys {
		names[i] = child.name
	}
	return names
}

// tableKeys lists every table, outer ones first.
var tableKeys = sync.OnceValue(func() []keySpec {
	tables := []keySpec{rootKey()}
	for i := 0; i < len(tables); i++ {
		for _, k := range tables[i].keys {
			if k.keys != nil {
				tables = append(tables, k)
			}
		}
	}
	return tables
})

// bound reads the tag min, max or most.
func bound(tag string) (n int64, ok bool) {
	n, err := strconv.ParseInt(tag, 10, 64)
	return n, err == nil
}
