package store

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// What is too large for one message is stored in parts, on a subject of their own, before the
// message that lists their sequences. A crash between the two leaves orphans, which Sweep removes.

// OrphanAge is how long parts are kept for a message that is yet to list them.
const OrphanAge = time.Hour

// NewMsg returns a message with a new Nats-Msg-Id.
func NewMsg(subject string, data []byte) *nats.Msg {
	return &nats.Msg{Subject: subject, Data: data, Header: nats.Header{jetstream.MsgIDHeader: {rand.Text()}}}
}

// PutParts stores data in parts, and returns their sequences.
func (s Stream) PutParts(ctx context.Context, subject string, data []byte) ([]uint64, error) {
	var msgs []*nats.Msg
	for part := range slices.Chunk(data, s.Room()) {
		msgs = append(msgs, NewMsg(subject, part))
	}
	var sequences []uint64
	var err error
	for _, ack := range s.Publish(ctx, msgs) {
		err = cmp.Or(err, ack.Err)
		if ack.Err == nil {
			sequences = append(sequences, ack.Sequence)
		}
	}
	if err != nil {
		_ = s.Delete(ctx, sequences) // If this fails, Sweep removes them.
		return nil, err
	}
	return sequences, nil
}

// GetParts returns what PutParts stored, or nil if a part is gone.
func (s Stream) GetParts(ctx context.Context, sequences []uint64) ([]byte, error) {
	parts := make([][]byte, len(sequences))
	err := s.Get(ctx, sequences, func(i int, m *Stored) error {
		parts[i] = m.Data
		return nil
	})
	if err != nil || slices.ContainsFunc(parts, func(part []byte) bool { return part == nil }) {
		return nil, err
	}
	return bytes.Join(parts, nil), nil
}

// Sweep removes orphans. unlisted is a census of the subjects of parts that no message lists. Parts
// that were younger than OrphanAge at the census are kept.
func (s Stream) Sweep(ctx context.Context, unlisted Census) error {
	for subject := range unlisted.Subjects {
		m, err := s.Last(ctx, subject)
		if err == nil && m != nil && unlisted.Now.Sub(m.Time) > OrphanAge {
			err = s.Remove(ctx, subject)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
