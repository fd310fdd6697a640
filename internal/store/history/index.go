package history

import (
	"encoding/binary"
	"encoding/hex"
	"math"
	"math/bits"

	"github.com/cespare/xxhash/v2"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// term is a hash of something that a search can ask for. Indexes store terms, so the hashes cannot change.
type term uint64

// golden spreads small numbers over all 64 bits.
const golden = 0x9e3779b97f4a7c15

func textTerm(field int, text string) term {
	return term(xxhash.Sum64String(text) + uint64(field)*golden)
}

// instanceID is the ID that shaper made for a message, as two numbers. See message.Message.Instance.
type instanceID struct {
	// mixed is the message's sequence, XORed with its route's origin.
	mixed     uint64
	published int64
}

func parseInstanceID(id string) (n instanceID, ok bool) {
	raw, err := hex.DecodeString(id)
	if err != nil || len(raw) != 16 {
		return n, false
	}
	return instanceID{binary.BigEndian.Uint64(raw), int64(binary.BigEndian.Uint64(raw[8:]))}, true
}

// ParseID decodes an ID that shaper made. The Identity is right only if the ID belongs to a route of this origin.
func ParseID(id string, origin message.Origin) (stored.Identity, bool) {
	n, ok := parseInstanceID(id)
	return stored.Identity{Sequence: n.mixed ^ binary.BigEndian.Uint64(origin[:]), Published: n.published}, ok
}

// term returns the ID's term. Up to 16 messages with neighbouring sequences that were published within a second
// share a term, which keeps indexes small.
func (n instanceID) term() term {
	high, low := bits.Mul64(n.mixed>>4+uint64(n.published>>30)*golden, golden)
	return term(high ^ low)
}

// With a Bloom filter of this shape, about 1 in 300 of the segments that lack a term is read in vain.
const (
	bitsPerTerm   = 12
	probesPerTerm = 7
)

// index says when a segment's events happened, in Unix milliseconds, and has a Bloom filter of their terms.
// It is stored as the version and these three fields.
type index struct {
	first, last int64
	filter      []byte
}

// noIndex stands for the index of a segment that is still being written, or whose worker was killed.
var noIndex = index{last: math.MaxInt64}

// probe returns the place of one of a term's bits.
func (x *index) probe(t term, n int) (at uint64, bit byte) {
	place, _ := bits.Mul64(uint64(t)+uint64(n)*bits.RotateLeft64(uint64(t), 32), uint64(len(x.filter))*8)
	return place / 8, 1 << (place % 8)
}

// mayHave reports false only if the segment lacks one of the terms.
func (x *index) mayHave(terms ...term) bool {
	for _, t := range terms {
		for n := 0; n < probesPerTerm && len(x.filter) > 0; n++ {
			if at, bit := x.probe(t, n); x.filter[at]&bit == 0 {
				return false
			}
		}
	}
	return true
}

func decodeIndex(data []byte) (index, error) {
	f := store.ReadFields(data, version)
	x := index{int64(f.Uint()), int64(f.Uint()), f.Bytes()}
	return x, f.Err()
}

// segment is the records that a worker has stored since its last index.
type segment struct {
	id             string
	records, bytes int
	first, last    int64
	terms          []term
	// recent keeps most repeats out of terms, which would make the filter larger than it needs to be.
	recent [1 << 13]term
}

func (s *segment) add(r *record) {
	if s.records == 0 {
		s.first = r.first
	}
	s.records, s.bytes, s.last = s.records+1, s.bytes+len(r.data), r.last
	for _, t := range r.terms {
		if seen := &s.recent[t%term(len(s.recent))]; *seen != t || t == 0 {
			*seen, s.terms = t, append(s.terms, t)
		}
	}
}

// encodeIndex returns an index of at most room bytes.
func (s *segment) encodeIndex(room int) []byte {
	const overhead = 32
	x := index{filter: make([]byte, min(len(s.terms)*bitsPerTerm/8+overhead, room-overhead))}
	for _, t := range s.terms {
		for n := range probesPerTerm {
			at, bit := x.probe(t, n)
			x.filter[at] |= bit
		}
	}
	data := binary.AppendUvarint(binary.AppendUvarint([]byte{version}, uint64(s.first)), uint64(s.last))
	return store.AppendField(data, x.filter)
}
