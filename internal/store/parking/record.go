package parking

import (
	"encoding/binary"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// A record is its version, a count of parts with their sequences, and then messages to its end. A
// record with parts has no messages: the parts together are a record that has them.
const (
	version     = 1
	recordBytes = 128 << 10
	// messageOverhead is about what packing adds to a message.
	messageOverhead = 24
)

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
	data = append(make([]byte, 0, min(size, 2*room)), version, 0)
	for i, m := range msgs[:count] {
		longer := store.AppendMessage(data, m)
		if len(longer) > room && i > 0 {
			return data, i
		}
		data = longer
	}
	return data, count
}

// listParts encodes a record that stands for a larger one.
func listParts(parts []uint64) []byte {
	data := binary.AppendUvarint([]byte{version}, uint64(len(parts)))
	for _, part := range parts {
		data = binary.AppendUvarint(data, part)
	}
	return data
}

// unpack returns a record's messages, in the memory of buffer, or else its parts. The bodies share
// the memory of data.
func unpack(data []byte, buffer []message.Message) (msgs []message.Message, parts []uint64, err error) {
	f := store.ReadFields(data, version)
	for range f.Count() {
		parts = append(parts, f.Uint())
	}
	msgs = buffer[:0]
	for f.More() {
		if len(msgs) == stored.PerRecord {
			return nil, nil, store.ErrDamaged
		}
		msgs = append(msgs, f.Message())
	}
	return msgs, parts, f.Err()
}
