package sources

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"sort"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
)

const (
	markVersion = 1
	// maxSpans bounds the size of a mark. A mark with more spans is cut short, and so claims less.
	// The bound fits a worker's usual window of 4,096 in which every other message is finished, as under overflow.
	maxSpans = 8192
)

var errDamagedMark = errors.New("malformed mark")

// span is a range of stream sequences, both ends included.
type span struct{ first, last uint64 }

// mark says which of a stream's messages are finished: those up to high, and stored by time, that
// are in no open span. The time tells them from later messages that were given the same sequences.
type mark struct {
	stream          uint64 // a checksum of its name
	streamCreated   int64
	consumerCreated int64
	delivery        uint64 // the number of the last delivery that the Reader had received
	high            uint64
	time            int64
	open            []span // in order
}

func checksum(name string) uint64 { return uint64(crc32.ChecksumIEEE([]byte(name))) }

// sameName reports whether the mark is of a stream with this name, which may have been recreated since.
func (m mark) sameName(info *jetstream.StreamInfo) bool {
	return m.streamCreated != 0 && m.stream == checksum(info.Config.Name)
}

// sameStream is sameName for a stream that has not been recreated or restored from a backup.
func (m mark) sameStream(info *jetstream.StreamInfo) bool {
	return m.sameName(info) && m.streamCreated == info.Created.UnixNano()
}

// floor is the sequence up to which everything is finished.
func (m mark) floor() uint64 {
	if len(m.open) > 0 {
		return m.open[0].first - 1
	}
	return m.high
}

// covers reports whether the mark knows of a message, finished or not.
func (m mark) covers(seq uint64, storedAt int64) bool { return seq <= m.high && storedAt <= m.time }

func (m mark) isOpen(seq uint64) bool {
	i := sort.Search(len(m.open), func(i int) bool { return m.open[i].last >= seq })
	return i < len(m.open) && m.open[i].first <= seq
}

func (m mark) encode() []byte {
	if len(m.open) > maxSpans {
		m.delivery, m.high, m.open = 0, m.open[maxSpans].first-1, m.open[:maxSpans]
	}
	data := []byte{markVersion}
	for _, n := range []uint64{m.stream, uint64(m.streamCreated), uint64(m.consumerCreated), m.delivery, m.high, uint64(m.time), uint64(len(m.open))} {
		data = binary.AppendUvarint(data, n)
	}
	var at uint64
	for _, s := range m.open {
		data = binary.AppendUvarint(data, s.first-at)
		data = binary.AppendUvarint(data, s.last-s.first)
		at = s.last
	}
	return data
}

func decodeMark(data []byte) (mark, error) {
	if len(data) == 0 {
		return mark{}, nil
	}
	if data[0] > markVersion {
		return mark{}, store.ErrNewerFormat
	}
	r := stored.Reader{Rest: data[1:]}
	m := mark{
		stream: r.Uint(), streamCreated: int64(r.Uint()), consumerCreated: int64(r.Uint()),
		delivery: r.Uint(), high: r.Uint(), time: int64(r.Uint()),
	}
	spans := r.Uint()
	if spans > maxSpans {
		return mark{}, errDamagedMark
	}
	var at uint64
	for range spans {
		first := at + r.Uint()
		s := span{first, first + r.Uint()}
		if s.first <= at || s.last < s.first || s.last > m.high {
			return mark{}, errDamagedMark
		}
		m.open, at = append(m.open, s), s.last
	}
	if r.Err != nil || len(r.Rest) > 0 {
		return mark{}, errDamagedMark
	}
	return m, nil
}
