// Package stored declares what the code that decides and the code that stores have in common: a
// journal's entry, the errors for bytes that cannot be read, and the encoding of an entry's numbers.
// It imports nothing, so that the deciding side needs no NATS.
//
// Start at [Entry] for the journal, and at [Record] for parked messages.
package stored

import (
	"cmp"
	"encoding/binary"
	"errors"
)

var (
	// ErrNewerFormat is returned for anything that a later release has stored.
	ErrNewerFormat = errors.New("it was written by a newer shaper: upgrade this one")
	// ErrDamaged is returned for stored bytes that no release can have written.
	ErrDamaged = errors.New("it is damaged")
)

// Entry is a key's new value. Both may be any bytes, and an empty Value deletes the key.
type Entry struct {
	Key   string
	Value []byte
}

// AppendInts appends each value as a signed varint.
func AppendInts(buf []byte, values ...int64) []byte {
	for _, v := range values {
		buf = binary.AppendVarint(buf, v)
	}
	return buf
}

// Reader reads what AppendInts wrote. After a fault every read gives zero, so a caller checks Err
// once, at the end.
type Reader struct {
	// Rest is what has not been read yet.
	Rest []byte
	Err  error
}

// Fail marks the bytes as damaged, unless there has been a fault already.
func (r *Reader) Fail() { r.Rest, r.Err = nil, cmp.Or(r.Err, ErrDamaged) }

// Int reads one signed number.
func (r *Reader) Int() int64 {
	u := r.Uint()
	return int64(u>>1) ^ -int64(u&1) // The lowest bit is the sign, as in binary.AppendVarint.
}

// Uint reads one unsigned number, as binary.AppendUvarint writes it.
func (r *Reader) Uint() uint64 {
	v, n := binary.Uvarint(r.Rest)
	if n <= 0 {
		r.Fail()
		return 0
	}
	r.Rest = r.Rest[n:]
	return v
}

// Text reads a length, and then that many bytes.
func (r *Reader) Text() string {
	n := r.Int()
	if n < 0 || n > int64(len(r.Rest)) {
		r.Fail()
		return ""
	}
	text := string(r.Rest[:n])
	r.Rest = r.Rest[n:]
	return text
}
