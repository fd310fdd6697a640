package store

import (
	"encoding/binary"
	"time"

	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// AppendField appends a field: its length as a varint, then its bytes.
func AppendField[T string | []byte](b []byte, field T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(field))), field...)
}

// Fields reads unsigned varints and fields. After a fault every read gives zero, so a caller checks
// Err once, at the end.
type Fields struct{ r stored.Reader }

// ReadFields starts on data, whose first varint is its version. It refuses a later version than given.
func ReadFields(data []byte, version uint64) Fields {
	f := Fields{stored.Reader{Rest: data}}
	switch have := f.Uint(); {
	case have == 0:
		f.r.Fail()
	case have > version:
		f.r = stored.Reader{Err: ErrNewerFormat}
	}
	return f
}

// Err returns the first fault.
func (f *Fields) Err() error { return f.r.Err }

// More reports whether anything is left to read.
func (f *Fields) More() bool { return len(f.r.Rest) > 0 }

// Uint reads a varint.
func (f *Fields) Uint() uint64 { return f.r.Uint() }

// Count reads the number of things that follow. It is never more than the bytes that are left.
func (f *Fields) Count() int {
	count := f.Uint()
	if count > uint64(len(f.r.Rest)) {
		f.r.Fail()
		return 0
	}
	return int(count)
}

// Bytes reads a field, without copying it.
func (f *Fields) Bytes() []byte {
	size := f.Count()
	field := f.r.Rest[:size:size]
	f.r.Rest = f.r.Rest[size:]
	return field
}

// Text reads a field as a string.
func (f *Fields) Text() string { return string(f.Bytes()) }

// Tags reads what stored.AppendTags wrote, into the memory of buffer.
func (f *Fields) Tags(buffer []stored.Tag) []stored.Tag { return f.r.Tags(buffer) }

// AppendMessage appends a message, without the fields that the worker sets.
func AppendMessage(b []byte, m *message.Message) []byte {
	b = AppendField(b, m.Subject)
	b = binary.AppendUvarint(b, m.Sequence)
	b = binary.AppendUvarint(b, uint64(m.Published.UnixNano()))
	if m.Replay == nil {
		b = append(b, 0)
	} else {
		b = AppendField(append(b, 1), m.Replay.ID)
	}
	b = binary.AppendUvarint(b, uint64(len(m.Header)))
	for name, values := range m.Header {
		b = binary.AppendUvarint(AppendField(b, name), uint64(len(values)))
		for _, value := range values {
			b = AppendField(b, value)
		}
	}
	return AppendField(b, m.Body)
}

// Message reads what AppendMessage wrote. Only the body shares the memory that is read.
func (f *Fields) Message() message.Message {
	m := message.Message{Subject: f.Text(), Sequence: f.Uint(), Published: time.Unix(0, int64(f.Uint()))}
	if f.Uint() != 0 {
		m.Replay = &message.Replay{ID: f.Text()}
	}
	if names := f.Count(); names > 0 {
		m.Header = map[string][]string{}
		for range names {
			name, values := f.Text(), make([]string, f.Count())
			for i := range values {
				values[i] = f.Text()
			}
			m.Header[name] = values
		}
	}
	m.Body = f.Bytes()
	return m
}
