package algorithms

import (
	"encoding/binary"
	"errors"
	"slices"
)

// State is what one key has spent. The zero value is fresh. Assigning a State moves it; to have two
// that change apart, use Clone.
type State struct {
	// last is the latest instant charged.
	last Instant
	// until is when a bucket's debt is paid, a fixed window ends, or a sliding window's newest
	// slot closes.
	until Instant
	// n is the part of a nanosecond that a bucket adds to until, or the cost in a fixed window or
	// in the newest slot.
	n int64
	// more holds a sliding window's older slots, or the one entry of a warm-up.
	more *slotLog
}

// entry is an amount at an instant.
type entry struct {
	at Instant
	n  int64
}

func (s *State) unused() bool { return s.until == 0 && s.n == 0 }

// Clone returns a copy that shares nothing with s.
func (s State) Clone() State {
	if live := s.more.live(); len(live) > 0 {
		s.more = &slotLog{entries: slices.Clone(live), base: s.more.base}
	} else {
		s.more = nil
	}
	return s
}

// Append adds the encoding of s to dst. It has no version: that belongs to the record around it.
func (s State) Append(dst []byte) []byte {
	dst = binary.AppendVarint(dst, int64(s.last))
	dst = binary.AppendVarint(dst, int64(s.until-s.last))
	dst = binary.AppendVarint(dst, s.n)
	dst = binary.AppendVarint(dst, int64(len(s.more.live())))
	previous := s.last
	for e := range s.more.all {
		dst = binary.AppendVarint(dst, int64(e.at-previous))
		dst = binary.AppendVarint(dst, e.n)
		previous = e.at
	}
	return dst
}

var errDamaged = errors.New("the state of a limit is cut short or damaged")

// DecodeState reads what Append wrote from the start of src, and returns the bytes that follow it.
func DecodeState(src []byte) (s State, rest []byte, err error) {
	// read returns base plus the next number, which must come to between 0 and most.
	read := func(base, most int64) int64 {
		v, size := binary.Varint(src)
		if size <= 0 || v < -base || v > most-base {
			err = errDamaged
			return 0
		}
		src = src[size:]
		return base + v
	}
	s.last = Instant(read(0, int64(Never)))
	s.until = Instant(read(int64(s.last), int64(Never)))
	s.n = read(0, maxCount)
	previous := s.last
	for left := read(0, maxSlots); left > 0 && err == nil; left-- {
		if s.more == nil {
			s.more = &slotLog{}
		}
		previous = Instant(read(int64(previous), int64(Never)))
		s.more.push(entry{previous, read(0, int64(maxPeriod))})
	}
	if err != nil {
		return State{}, nil, err
	}
	return s, src, nil
}
