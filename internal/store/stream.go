package store

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Stream is one of shaper's own streams. Only Ensure and writes create it; to everything else a
// missing stream is an empty one. Calls ride out an election or a short disconnection.
type Stream struct {
	Space
	Config jetstream.StreamConfig
	Format int
	// Unique starts the sequences from the time in milliseconds. A recreated stream then uses none of
	// its old ones, which may be remembered elsewhere, unless it averaged over 1,000 messages a second.
	Unique bool
	// Large says that a message may be nearly as large as max_payload. The leader gives messages in
	// base64, and an answer over max_payload cuts a leaf link, so these are read from any replica.
	Large bool
}

// firstSequences bounds where a Unique stream starts, so that its sequences fit in 38 bits.
const firstSequences = 1 << 37

// Stream describes the stream of one kind of thing: SHAPER_DEAD on shaper.dead.> for "dead". When
// it is full it refuses new messages.
func (s Space) Stream(what, description string, format int) Stream {
	return Stream{Space: s, Format: format, Config: jetstream.StreamConfig{
		Name: s.Name(what), Description: description, Subjects: []string{s.Subject(what, ">")},
		Storage: jetstream.FileStorage, Discard: jetstream.DiscardNew, AllowDirect: true,
	}}
}

// StateStream describes the stream that holds the journals, and the fences of parking.
func (s Space) StateStream() Stream { return s.Stream("state", "shaper: budgets and progress", 1) }

// ParkedStream describes the stream that holds the parked messages, and the reserve.
func (s Space) ParkedStream() Stream {
	stream := s.Stream("parked", "shaper: waiting messages", 1)
	stream.Unique = true
	return stream
}

// Ensure creates the stream if it is missing.
func (s Stream) Ensure(ctx context.Context) (jetstream.Stream, error) {
	if s.Unique {
		s.Config.FirstSeq = 1 + uint64(time.Now().UnixMilli())%firstSequences
	}
	stream, err := s.EnsureStream(ctx, s.Config, s.Format)
	if err != nil {
		return nil, err
	}
	// When nats-server 2.11.0 starts, it empties a stream that still begins at its first_seq. So that
	// sequence is spent on a message that is removed at once.
	if info := stream.CachedInfo(); info.Config.FirstSeq > 0 && info.State.FirstSeq == info.Config.FirstSeq {
		subject := strings.TrimSuffix(s.Config.Subjects[0], ">") + "first"
		if _, err = s.JS.Publish(ctx, subject, nil, jetstream.WithRetryAttempts(20)); err == nil {
			return stream, s.Remove(ctx, subject)
		}
	}
	return stream, s.wrap(err)
}

func (s Stream) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("stream %s: %w", s.Config.Name, err)
}

// MaxSize is the most bytes of headers and data in a stored message. It leaves space for the
// headers that a direct get adds.
func (s Space) MaxSize() int { return max(int(s.Conn().MaxPayload())-320, 256) }

// Room is the most data in a message that shaper packs. With a few headers and in base64, such a
// message is still within max_payload, and a window of them is small.
func (s Space) Room() int { return min(max(s.MaxSize()*3/4-128, 128), 512<<10) }

// Ack is what became of a published message.
type Ack struct {
	// Sequence is where it was stored, or 0 with an Err.
	Sequence uint64
	Err      error
	// Unsure means that, in spite of Err, an unanswered try may have stored it.
	Unsure bool
}

// Publish stores messages, pipelined. A message that gets no answer is sent again, so each needs a
// Nats-Msg-Id or an expected sequence. Only such repeats can be stored out of order.
func (s Stream) Publish(ctx context.Context, msgs []*nats.Msg) []Ack {
	acks := make([]Ack, len(msgs))
	var r response
	take := func(i int, answer *nats.Msg) error {
		if err := r.decode(answer); err != nil {
			return err
		}
		// Some servers give sequence 0 for a duplicate whose original is still being replicated.
		if r.Sequence == 0 {
			return nats.ErrTimeout
		}
		acks[i].Sequence = r.Sequence
		return nil
	}
	var ensureErr error
	beforeRepeat := func(indexes []int) {
		for _, i := range indexes {
			acks[i].Unsure = true
		}
		bounded, cancel := context.WithTimeout(ctx, answerTimeout)
		defer cancel()
		s.AwaitDeletion(bounded, s.Config.Name)
		_, ensureErr = s.Ensure(bounded)
	}
	for i, err := range s.exchangeWithRetry(ctx, msgs, writeWindow, take, beforeRepeat) {
		acks[i].Unsure = err != nil && (acks[i].Unsure || ctx.Err() != nil)
		acks[i].Err = s.wrap(err)
		if IsTransient(err) && IsFull(ensureErr) {
			acks[i].Err = ensureErr
		}
	}
	return acks
}

// Delete removes messages, pipelined. A message that is already gone is no error.
func (s Stream) Delete(ctx context.Context, sequences []uint64) error {
	requests := make([]*nats.Msg, len(sequences))
	for i, sequence := range sequences {
		requests[i] = s.request("STREAM.MSG.DELETE", query{Sequence: sequence, NoErase: true})
	}
	var r response
	take := func(_ int, answer *nats.Msg) error {
		err := r.decode(answer)
		// Only the text tells "delete failed" for a missing message from a real failure.
		gone := HasCode(err, codeDeleteFailed) && slices.Contains([]string{"no message found", "stream store EOF"}, r.Error.Description)
		if gone || isMissing(err) {
			return nil
		}
		return err
	}
	return s.wrap(cmp.Or(s.exchangeWithRetry(ctx, requests, apiWindow, take, func([]int) {})...))
}

// Purge removes the messages under filter up to and including the sequence last, and counts them.
func (s Stream) Purge(ctx context.Context, filter string, last uint64) (uint64, error) {
	if last == 0 {
		return 0, nil
	}
	r, err := s.call(ctx, "STREAM.PURGE", query{Filter: filter, Sequence: last + 1})
	if isMissing(err) {
		return 0, nil
	}
	return r.Purged, err
}

// Remove removes all the messages under filter.
func (s Stream) Remove(ctx context.Context, filter string) error {
	if _, err := s.call(ctx, "STREAM.PURGE", query{Filter: filter}); !isMissing(err) {
		return err
	}
	return nil
}

// Census is what a stream's leader holds.
type Census struct {
	// Subjects has the number of messages on each subject that was asked for.
	Subjects map[string]uint64
	// First and Last are the sequences of the whole stream.
	First, Last uint64
	// Gaps is how many messages between First and Last have been deleted.
	Gaps int
	// Replicas is the number of copies that the stream has, or 0 if the stream is missing.
	Replicas int
	// Created is when the stream was created.
	Created time.Time
	// Now is the time on the leader's clock.
	Now time.Time
}

// Census counts the messages under filter, in one request for each 100,000 subjects.
func (s Stream) Census(ctx context.Context, filter string) (Census, error) {
	census := Census{Subjects: map[string]uint64{}}
	for {
		r, err := s.call(ctx, "STREAM.INFO", query{Subjects: filter, Offset: len(census.Subjects)})
		if isMissing(err) {
			return census, nil
		} else if err != nil {
			return census, err
		}
		if formatOf(r.Config.Metadata) > s.Format {
			return census, s.wrap(ErrNewerFormat)
		}
		before := len(census.Subjects)
		maps.Copy(census.Subjects, r.State.Subjects)
		census.First, census.Last, census.Now = r.State.FirstSeq, r.State.LastSeq, r.Now
		census.Gaps, census.Replicas, census.Created = r.State.NumDeleted, r.Config.Replicas, r.Created
		if len(census.Subjects) >= r.Total || len(census.Subjects) == before {
			return census, nil
		}
	}
}
