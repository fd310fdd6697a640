// Package lookup holds a route's lookup bucket in memory, and reads limits from its entries. It does no
// I/O: package store/bucket fills a [Table] and keeps it up to date, and the scheduler reads it.
//
// It guarantees that a key gives either a JSON object or a reason in plain words, and that no reason
// quotes a secret. Start at [Table.Find].
package lookup

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
)

// Why a key has no usable entry.
var (
	ErrMissing   = errors.New("the lookup bucket has no entry for it")
	ErrNotObject = errors.New("its lookup entry is not a JSON object")
)

// maxKey leaves room for the bucket's name in a NATS subject.
const maxKey = 3072

// CheckKey reports why no bucket could hold a key.
func CheckKey(key string) error {
	notInKey := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("-/_=.", r)
	}
	if key == "" || len(key) > maxKey || key[0] == '.' || key[len(key)-1] == '.' || strings.Contains(key, "..") || strings.ContainsFunc(key, notInKey) {
		return fmt.Errorf("no bucket can hold the key %.80q: a key has 1 to %d letters, digits and - / _ =, with single dots between them", key, maxKey)
	}
	return nil
}

// Object returns a stored value without a byte order mark or outer space, and whether it is a JSON object.
func Object(value []byte) ([]byte, bool) {
	value = bytes.TrimSpace(bytes.TrimPrefix(value, []byte("\uFEFF")))
	return value, bytes.HasPrefix(value, []byte("{")) && template.CheckJSON(value) == nil
}

// Row is what a bucket holds for one key.
type Row struct {
	// Entry has the key, as [table.ShortKey] gives it. Its JSON is empty unless the value is an object.
	Entry *message.Entry
	// Revision is the value's sequence in the bucket.
	Revision uint64
	// Accepted is for the table's reader, to note under which of its settings it has found the entry usable.
	Accepted uint32
	// Deleted says that the bucket has only a marker for the key.
	Deleted bool
}

// NewRow returns the row of a stored value.
func NewRow(key string, value []byte, revision uint64) *Row {
	object, ok := Object(value)
	if !ok {
		object = nil
	}
	return &Row{Entry: message.NewEntry(table.ShortKey(key), object), Revision: revision}
}

// Key returns the row's key.
func (r *Row) Key() string { return r.Entry.Key() }

// Table is a copy of a bucket. It is not safe for concurrent use. Its keys have been through
// [table.ShortKey].
type Table struct {
	table.Table[*Row]
	// Problem is why the rows may not be used just now: the bucket is missing, or cannot be read.
	Problem error
}

// Find returns the row of a key whose value is a JSON object. It does not look at Problem.
func (t *Table) Find(key string) (*Row, error) {
	switch row := t.Get(key); {
	case row == nil || row.Deleted:
		return nil, ErrMissing
	case row.Entry.JSON() == "":
		return nil, ErrNotObject
	default:
		return row, nil
	}
}

// Change is a key whose value has changed.
type Change struct {
	Key string
	// Old is a copy of the row as it was. It is nil for a new key.
	Old *Row
}

// Put enters a row, and appends to changes unless the key had that value already.
func (t *Table) Put(changes []Change, row *Row) []Change {
	have := t.Get(row.Key())
	switch {
	case have == nil:
		t.Add(row)
		return append(changes, Change{Key: row.Key()})
	case have.Deleted == row.Deleted && have.Entry.JSON() == row.Entry.JSON():
		have.Revision = row.Revision
		return changes
	}
	changes = append(changes, Change{row.Key(), new(*have)})
	*have = *row
	return changes
}

// Drop removes a row that is in the table, and appends to changes.
func (t *Table) Drop(changes []Change, row *Row) []Change {
	t.Remove(row.Key())
	return append(changes, Change{row.Key(), row})
}
