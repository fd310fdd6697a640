package parking

import (
	"context"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
)

// A server that loses power, or is restored from a copy, goes back: it gives out sequences a second
// time, and records that were deleted return. Routes name records by sequence, so one route would
// read or delete another's new record. The store prevents that by spending the lost sequences on
// empty messages, and it repeats its latest deletions.

const (
	// mostSkipped bounds the sequences that are spent. A stream that is further back is a new one.
	mostSkipped = 1 << 20
	// keptDeletions is how many of the latest deletions are repeated after a reconnection.
	keptDeletions = 1 << 13
)

// skipLostSequences moves the stream past every sequence that the store has heard of.
func (s *Store) skipLostSequences(ctx context.Context) error {
	s.skipping.Lock()
	defer s.skipping.Unlock()
	newest := s.newestSequence()
	census, err := s.stream.Census(ctx, "")
	if err != nil || census.Last >= newest {
		return err
	}
	if newest-census.Last > mostSkipped {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.newest, s.deleted = census.Last, nil
		return nil
	}
	subject := s.stream.Subject("parked", "skipped")
	for last := census.Last; last < newest; {
		msgs := make([]*nats.Msg, min(newest-last, 1024))
		for i := range msgs {
			msgs[i] = &nats.Msg{Subject: subject}
		}
		acks := s.stream.Publish(ctx, msgs)
		if err := s.stream.Remove(ctx, subject); err != nil {
			return err
		}
		if i := slices.IndexFunc(acks, func(ack store.Ack) bool { return ack.Err != nil }); i >= 0 {
			return acks[i].Err
		}
		last = acks[len(acks)-1].Sequence
	}
	return nil
}

// repair skips lost sequences and repeats the latest deletions, if the stream may have gone back. last is
// the stream's last sequence, and newest is what newestSequence returned before last was asked for.
func (s *Store) repair(ctx context.Context, newest, last uint64) error {
	wentBack, reconnects := last != 0 && last < newest, s.stream.Conn().Stats().Reconnects
	if wentBack {
		if err := s.skipLostSequences(ctx); err != nil {
			return err
		}
	}
	s.mu.Lock()
	var again []uint64
	if wentBack || reconnects != s.reconnects || s.repairFailed {
		again = slices.DeleteFunc(slices.Clone(s.deleted), func(record uint64) bool { return record > last })
	}
	s.newest, s.reconnects = max(s.newest, last), reconnects
	s.mu.Unlock()
	err := s.stream.Delete(ctx, again)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.repairFailed = err != nil
	return err
}

// latestDeletions returns the sequences of the latest deletions, sorted. A scan that comes before the repair
// finds those records, and must not take them to be waiting.
func (s *Store) latestDeletions() []uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(slices.Values(s.deleted))
}

func (s *Store) newestSequence() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.newest
}
