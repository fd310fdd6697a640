package parking

import (
	"encoding/binary"
	"math/bits"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// Messages are stored packed: the version 1, a count of parts with their sequences, and then messages to
// the end. A pack with parts has no messages: the parts together are a pack that has them. Replays are
// stored like that, and so was every record of format 1.
//
// A record of format 2 is an index, which is stored after the parts that make up its pack. It is the
// version 2, the parts, and then the fields of [index].
const (
	packVersion  = 1
	indexVersion = 2
	recordBytes  = 128 << 10
	// messageOverhead is about what packing adds to a message.
	messageOverhead = 24
)

// Tagger says what the scheduler needs to know of a message.
type Tagger interface {
	Tag(m *message.Message) stored.Tag
	// Signature is not zero, and changes whenever Tag may give another answer. Stored tags with another signature are
	// worked out again from their messages.
	Signature() uint64
}

// index is what a record of format 2 says of its messages. Its Sequence is zero, unless the record has
// been written again.
type index struct {
	stored.Record
	signature uint64
}

// indexOf returns the index of a record that is written for the first time.
func indexOf(msgs []*message.Message, tagger Tagger) index {
	x := index{stored.Record{Stamp: msgs[0].Published.UnixNano(), Stored: 1<<len(msgs) - 1}, tagger.Signature()}
	for _, m := range msgs {
		x.Tags = append(x.Tags, tagger.Tag(m))
	}
	return x
}

// encode leaves the keys out if they do not fit in room. They are then worked out from the messages.
func (x index) encode(parts []uint64, room int) []byte {
	data := listParts(indexVersion, parts)
	for _, number := range []uint64{x.Sequence, uint64(x.Stamp), x.Stored, x.signature} {
		data = binary.AppendUvarint(data, number)
	}
	data = stored.AppendTags(data, x.Tags)
	if len(data) <= room || x.signature == 0 {
		return data
	}
	x.signature = 0
	for i := range x.Tags {
		x.Tags[i].Key, x.Tags[i].CollapseKey = "", ""
	}
	return x.encode(parts, room)
}

// decodeIndex reads a record of format 2. Its tags use the memory of buffer.
func decodeIndex(data []byte, buffer []stored.Tag) (x index, parts []uint64, err error) {
	f := store.ReadFields(data, indexVersion)
	parts = readParts(&f)
	x.Sequence, x.Stamp, x.Stored, x.signature = f.Uint(), int64(f.Uint()), f.Uint(), f.Uint()
	x.Tags = f.Tags(buffer)
	if f.Err() == nil && (len(parts) == 0 || len(x.Tags) != bits.OnesCount64(x.Stored)) {
		return x, nil, store.ErrDamaged
	}
	return x, parts, f.Err()
}

// isIndex reports whether a stored record is not a pack.
func isIndex(data []byte) bool { return len(data) > 0 && data[0] != packVersion }

// pack encodes as many messages as fit in a record, and at least one. It says how many.
func pack(msgs []*message.Message, room int) (data []byte, count int) {
	room = min(room, recordBytes)
	size := 2
	for _, m := range msgs[:min(len(msgs), stored.PerRecord)] {
		if size += m.Size() + messageOverhead; size > room && count > 0 {
			break
		}
		count++
	}
	data = append(make([]byte, 0, min(size, 2*room)), packVersion, 0)
	for i, m := range msgs[:count] {
		longer := store.AppendMessage(data, m)
		if len(longer) > room && i > 0 {
			return data, i
		}
		data = longer
	}
	return data, count
}

// listParts starts a record whose messages are in parts.
func listParts(version byte, parts []uint64) []byte {
	data := binary.AppendUvarint([]byte{version}, uint64(len(parts)))
	for _, part := range parts {
		data = binary.AppendUvarint(data, part)
	}
	return data
}

func readParts(f *store.Fields) (parts []uint64) {
	for range f.Count() {
		parts = append(parts, f.Uint())
	}
	return parts
}

// unpack returns a pack's messages, in the memory of buffer, or else its parts. The bodies share
// the memory of data.
func unpack(data []byte, buffer []message.Message) (msgs []message.Message, parts []uint64, err error) {
	f := store.ReadFields(data, packVersion)
	parts = readParts(&f)
	msgs = buffer[:0]
	for f.More() {
		if len(msgs) == stored.PerRecord {
			return nil, nil, store.ErrDamaged
		}
		msgs = append(msgs, f.Message())
	}
	return msgs, parts, f.Err()
}
