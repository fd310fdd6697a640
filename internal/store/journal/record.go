package journal

import (
	"encoding/binary"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
)

const (
	version = 1
	// recordOverhead is more than a record adds to its piece.
	recordOverhead = 48
)

// Entry is a key's new value. Both may be any bytes, and an empty Value deletes the key.
type Entry = stored.Entry

// record is one stored message: a piece of a group of entries. A group has several pieces only if it
// is one entry that is too large for a message. A group counts once all of its pieces are stored.
type record struct {
	// writer and serial let a Journal recognise a write that was never answered.
	writer, serial uint64
	// piece counts from 0 to pieces.
	piece, pieces uint64
	data          []byte
}

func (r record) encode() []byte {
	b := make([]byte, 0, len(r.data)+recordOverhead)
	for _, n := range []uint64{version, r.writer, r.serial, r.piece, r.pieces} {
		b = binary.AppendUvarint(b, n)
	}
	return store.AppendField(b, r.data)
}

func decodeRecord(data []byte) (record, error) {
	f := store.ReadFields(data, version)
	r := record{writer: f.Uint(), serial: f.Uint(), piece: f.Uint(), pieces: f.Uint(), data: f.Bytes()}
	return r, f.Err()
}

// encodeGroup encodes as many entries as fit in room, and at least one. It returns the entries that are left.
func encodeGroup(entries []Entry, room int) (group []byte, rest []Entry) {
	group = []byte{version}
	for i, entry := range entries {
		longer := store.AppendField(store.AppendField(group, entry.Key), entry.Value)
		if len(longer) > room && i > 0 {
			return group, entries[i:]
		}
		group = longer
	}
	return group, nil
}

// assembler puts groups together from records, and drops those whose writer stopped part way.
type assembler struct {
	group []byte
	next  uint64
}

func (a *assembler) add(data []byte, visit func(Entry)) error {
	r, err := decodeRecord(data)
	if err != nil {
		return err
	}
	if r.piece == 0 {
		a.group, a.next = a.group[:0], 0
	}
	if r.piece != a.next {
		return nil
	}
	a.group = append(a.group, r.data...)
	a.next++
	if a.next < r.pieces {
		return nil
	}
	f := store.ReadFields(a.group, version)
	for f.More() {
		if entry := (Entry{Key: f.Text(), Value: f.Bytes()}); f.Err() == nil {
			visit(entry)
		}
	}
	return f.Err()
}
