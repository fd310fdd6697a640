package send

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/shaper/shaper/internal/term"
)

// A manifest file is manifestHeader and then an entry for each item: the first 8 bytes of the item's
// SHA-256, and the time when it was first read, as big-endian Unix nanoseconds. An entry of zeros says
// that the input ends there.
const (
	manifestHeader = "shaper send v1\n\x00"
	entrySize      = 16
)

var errChanged = errors.New("the input has changed since the job began")

// manifest remembers each item that a job has read. The time when an item was first read is its
// publication time, and its idempotency key is made from that, so the key is the same in every run.
type manifest struct {
	file *os.File
	// length is the number of items that have an entry, and complete says that the input has no more.
	length   int64
	complete bool

	// position is the number of items that this pass over the input has read.
	position int64
	earlier  *bufio.Reader
	added    *bufio.Writer
}

// readManifest starts a pass over the input. An empty file becomes an empty manifest.
func readManifest(file *os.File) (*manifest, error) {
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	if size < entrySize {
		size = entrySize
		if _, err := file.WriteAt([]byte(manifestHeader), 0); err != nil {
			return nil, err
		}
	}
	size -= size % entrySize // A crash can leave part of an entry.
	var header, last [entrySize]byte
	_, headerErr := file.ReadAt(header[:], 0)
	_, lastErr := file.ReadAt(last[:], size-entrySize)
	if err := errors.Join(headerErr, lastErr); err != nil {
		return nil, err
	}
	if string(header[:]) != manifestHeader {
		return nil, refuse("%s is damaged, or was written by a newer shaper", file.Name())
	}
	m := &manifest{
		file: file, length: size/entrySize - 1, complete: last == [entrySize]byte{},
		earlier: bufio.NewReader(io.NewSectionReader(file, entrySize, size-entrySize)),
		added:   bufio.NewWriter(io.NewOffsetWriter(file, size)),
	}
	if m.complete {
		m.length--
	}
	return m, nil
}

// next compares the next item with its entry, or adds one if the item is new. It returns the item's
// publication time. A new entry is stored by flush.
func (m *manifest) next(item []byte) (time.Time, error) {
	m.position++
	digest := sha256.Sum256(item)
	var entry [entrySize]byte
	switch {
	case m.position <= m.length:
		if _, err := io.ReadFull(m.earlier, entry[:]); err != nil {
			return time.Time{}, err
		}
		if !bytes.Equal(entry[:8], digest[:8]) {
			return time.Time{}, fmt.Errorf("%w: item %s is different", errChanged, term.Count(m.position))
		}
	case m.complete:
		return time.Time{}, fmt.Errorf("%w: it had only %s", errChanged, term.Plural(m.length, "item"))
	default:
		copy(entry[:8], digest[:])
		binary.BigEndian.PutUint64(entry[8:], uint64(time.Now().UnixNano()))
		if _, err := m.added.Write(entry[:]); err != nil {
			return time.Time{}, err
		}
	}
	return time.Unix(0, int64(binary.BigEndian.Uint64(entry[8:]))), nil
}

// atEnd checks that the input, which has ended, is no shorter than it was.
func (m *manifest) atEnd() error {
	if m.position < m.length {
		return fmt.Errorf("%w: it had %s, and has %s", errChanged, term.Plural(m.length, "item"), term.Count(m.position))
	}
	return nil
}

// seal records that the input has no more items than this pass has read.
func (m *manifest) seal() error {
	if m.complete {
		return nil
	}
	_, err := m.added.Write(make([]byte, entrySize))
	return errors.Join(err, m.flush(), m.file.Sync())
}

func (m *manifest) flush() error { return m.added.Flush() }
