package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

var (
	// ErrFenced means that another writer has appended since this journal was loaded.
	ErrFenced = errors.New("another worker has written to the journal")
	// ErrReset means that NATS has lost entries: the journal was deleted, or NATS went back to an older
	// copy. The journal can be appended to, and the caller must append all its live entries again.
	ErrReset = errors.New("NATS has lost what was written to the journal")

	errUnfinished = errors.New("the last append failed, so the journal is not trimmed")
)

// Journal is the writing end of one owner's log. Only Size may be called concurrently.
type Journal struct {
	stream  store.Stream
	subject string

	// writer is a random ID, and serial numbers this writer's records. confirmed is the serial of the
	// last record that is known to have been stored.
	writer, serial, confirmed uint64
	// loadedSequence and loadedTime are those of the last record that Load read.
	loadedSequence uint64
	loadedTime     time.Time

	last   uint64 // the sequence of the last record, or 0
	size   atomic.Int64
	failed bool // the last Append failed, and may yet have left records
	fenced bool
	cut    *cut
}

// cut is the place in the log at which Cut was called. Its sequence is learned from the first record
// after it, because an unanswered write may have landed before it.
type cut struct {
	next  uint64 // the sequence of the first record after the cut, or 0
	size  int64  // the bytes before the cut
	tried bool   // Append has been called since the cut
}

// Size returns the bytes that are stored. It may be called at any time.
func (j *Journal) Size() int64 { return j.size.Load() }

func (j *Journal) advance(sequence uint64, data []byte) {
	j.last = sequence
	j.size.Add(int64(len(data)))
}

// Append stores entries in order. After an error, any number of the first ones may be stored, each
// whole; they come before whatever is appended next.
//
// With no entries, Append only checks for ErrReset and ErrFenced. An idle writer does that now and
// then, so that what NATS has lost is stored again before a crash can lose it for good.
func (j *Journal) Append(ctx context.Context, entries []Entry) error {
	if j.fenced {
		return ErrFenced
	}
	if len(entries) == 0 {
		_, err := j.catchUp(ctx)
		return err
	}
	room := j.stream.Room() - recordOverhead
	for len(entries) > 0 {
		var group []byte
		group, entries = encodeGroup(entries, room)
		pieces := slices.Collect(slices.Chunk(group, room))
		for i, piece := range pieces {
			j.serial++
			err := j.write(ctx, record{j.writer, j.serial, uint64(i), uint64(len(pieces)), piece})
			j.failed = err != nil
			if j.cut != nil {
				j.cut.tried = true
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// write stores a record by compare-and-set on the subject's last sequence.
func (j *Journal) write(ctx context.Context, r record) error {
	data := r.encode()
	err := store.Retry(ctx, func() error {
		expect := nats.Header{jetstream.ExpectedLastSubjSeqHeader: {strconv.FormatUint(j.last, 10)}}
		ack := j.stream.Publish(ctx, []*nats.Msg{{Subject: j.subject, Header: expect, Data: data}})[0]
		if ack.Err == nil {
			j.advance(ack.Sequence, data)
		}
		if !store.IsConflict(ack.Err) {
			return ack.Err
		}
		if serial, err := j.catchUp(ctx); err != nil || serial == r.serial {
			return err
		}
		return fmt.Errorf("an earlier write to %s was in the way: %w", j.subject, nats.ErrTimeout)
	})
	if err != nil {
		j.stream.MakeRoom(ctx, err)
		return err
	}
	j.confirmed = r.serial
	if j.cut != nil && j.cut.next == 0 {
		j.cut.next, j.cut.size = j.last, j.Size()-int64(len(data))
	}
	return nil
}

// catchUp asks the leader for the log's last record, and goes on from there unless it is a later
// writer's. If that record is an unanswered write of this journal's, catchUp returns its serial.
func (j *Journal) catchUp(ctx context.Context) (uint64, error) {
	m, err := j.stream.Last(ctx, j.subject)
	switch {
	case err != nil:
		return 0, err
	case m == nil && j.last != 0:
		return 0, j.reset(0)
	case m == nil || m.Sequence == j.last:
		return 0, nil
	}
	r, err := decodeRecord(m.Data)
	own := err == nil && r.writer == j.writer
	switch {
	case own && r.serial > j.confirmed:
		j.advance(m.Sequence, m.Data)
		j.confirmed = r.serial
		return r.serial, nil
	case own, m.Sequence <= j.loadedSequence && !m.Time.After(j.loadedTime):
		return 0, j.reset(m.Sequence) // The log ends earlier than it did, so NATS has gone back.
	}
	j.fenced = true
	return 0, ErrFenced
}

// reset goes on from a log that has lost its end, and now ends at the sequence last.
func (j *Journal) reset(last uint64) error {
	j.last, j.cut = last, nil
	j.size.Store(0)
	return ErrReset
}

// Cut notes the end of the log, for Trim.
func (j *Journal) Cut() { j.cut = &cut{} }

// Trim removes all that came before the last Cut: everything, if nothing was appended since.
func (j *Journal) Trim(ctx context.Context) error {
	if j.fenced {
		return ErrFenced
	}
	if j.cut == nil {
		return nil
	}
	if j.failed && j.cut.tried {
		return errUnfinished
	}
	if j.failed {
		if _, err := j.catchUp(ctx); err != nil {
			return err
		}
	}
	last, size := j.last, j.Size()
	if j.cut.next != 0 {
		last, size = j.cut.next-1, j.cut.size
	}
	if _, err := j.stream.Purge(ctx, j.subject, last); err != nil {
		return err
	}
	if last == j.last {
		j.last = 0
	}
	j.size.Add(-size)
	j.cut = nil
	return nil
}
