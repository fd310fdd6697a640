package store

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natsmsg"
)

// Reads are direct gets, which any replica may answer. A follower holds a prefix of the leader's
// history, so the messages that it gives are right, but only the leader knows which ones exist.

const (
	batchMessages = 4096
	batchBytes    = 2 << 20
)

// Stored is a message read from a stream.
type Stored = jetstream.RawStreamMsg

// Next returns the leader's first message under filter from a sequence on, or nil. In a Large stream
// it may be a message that a follower has not yet deleted.
func (s Stream) Next(ctx context.Context, filter string, from uint64) (*Stored, error) {
	q := query{Next: filter, Sequence: max(from, 1)}
	if s.Large {
		if batch := s.collect(ctx, s.request("DIRECT.GET", query{Next: q.Next, Sequence: q.Sequence, Batch: 2, MaxBytes: 1})); len(batch) > 0 {
			return batch[0], nil
		}
	}
	return s.fromLeader(ctx, q)
}

// Last returns the leader's last message under filter, or nil.
func (s Stream) Last(ctx context.Context, filter string) (*Stored, error) {
	return s.fromLeader(ctx, query{Last: filter})
}

func (s Stream) fromLeader(ctx context.Context, q query) (*Stored, error) {
	r, err := s.call(ctx, "STREAM.MSG.GET", q)
	if isMissing(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	m, err := r.stored()
	return m, s.wrap(err)
}

// stored returns the message in the leader's answer to a get.
func (r *response) stored() (m *Stored, err error) {
	m = &Stored{Subject: r.Message.Subject, Sequence: r.Message.Sequence, Data: r.Message.Data, Time: r.Message.Time}
	if len(r.Message.Header) > 0 {
		m.Header, err = nats.DecodeHeadersMsg(r.Message.Header)
	}
	return m, err
}

// fromDirect returns the message in the answer to a direct get, or nil.
func fromDirect(answer *nats.Msg) *Stored {
	h := answer.Header
	sequence, err := strconv.ParseUint(h.Get(jetstream.SequenceHeader), 10, 64)
	if err != nil {
		return nil
	}
	m := &Stored{Subject: h.Get(jetstream.SubjectHeader), Sequence: sequence, Header: h, Data: answer.Data}
	m.Time, _ = time.Parse(time.RFC3339Nano, h.Get(jetstream.TimeStampHeaer))
	for _, added := range []string{
		jetstream.StreamHeader, jetstream.SubjectHeader, jetstream.SequenceHeader, jetstream.TimeStampHeaer,
		jetstream.LastSequenceHeader, "Nats-Num-Pending",
	} {
		delete(h, added)
	}
	return m
}

// Get fetches messages, pipelined, and visits each with its index in sequences, in any order. It
// leaves out only those that the leader does not have.
func (s Stream) Get(ctx context.Context, sequences []uint64, visit func(int, *Stored) error) error {
	requests := make([]*nats.Msg, len(sequences))
	for i, sequence := range sequences {
		requests[i] = s.request("DIRECT.GET", query{Sequence: sequence})
	}
	found := make([]bool, len(sequences))
	errs := s.exchange(ctx, requests, GetWindow, func(i int, answer *nats.Msg) error {
		m := fromDirect(answer)
		found[i] = m != nil
		if m == nil {
			return nil
		}
		return visit(i, m)
	})
	for i, err := range errs {
		if !found[i] {
			var m *Stored
			m, err = s.fromLeader(ctx, query{Sequence: sequences[i]})
			if m != nil && err == nil {
				err = visit(i, m)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Scan visits in order, a batch at a time, the messages under filter from one sequence up to and
// including another. A last of 0 is the leader's last at the call. No message is missed, but a
// follower that lags may give one that the leader has deleted: see Confirm.
func (s Stream) Scan(ctx context.Context, filter string, from, last uint64, visit func([]*Stored) error) error {
	// The leader gives the first, so that no follower brings back what was purged.
	first, err := s.Next(ctx, filter, from)
	if first == nil || err != nil {
		return err
	}
	if last == 0 {
		m, err := s.Last(ctx, filter)
		if m == nil || err != nil {
			return err
		}
		last = m.Sequence
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type fetched struct {
		batch []*Stored
		err   error
	}
	for batch := []*Stored{first}; len(batch) > 0; {
		end := batch[len(batch)-1].Sequence
		next := make(chan fetched, 1)
		if end < last {
			go func() { // The next batch travels while this one is visited.
				batch, err := s.nextBatch(ctx, filter, end+1, last-end)
				next <- fetched{batch, err}
			}()
		} else {
			close(next)
			batch = slices.DeleteFunc(batch, func(m *Stored) bool { return m.Sequence > last })
		}
		if len(batch) > 0 {
			if err := visit(batch); err != nil {
				return err
			}
		}
		got := <-next
		if err := cmp.Or(got.err, ctx.Err()); err != nil {
			return err
		}
		batch = got.batch
	}
	return nil
}

// Confirm returns the messages of a batch that the leader still has. It makes no request where there
// is no follower. A message that is too large for the leader's answer is taken to exist.
func (s Stream) Confirm(ctx context.Context, batch []*Stored) ([]*Stored, error) {
	if s.Replicas <= 1 {
		return batch, nil
	}
	var asked []uint64
	var requests []*nats.Msg
	for _, m := range batch {
		if !s.Large || natsmsg.Size(m.Header, m.Data) <= s.Room() {
			asked, requests = append(asked, m.Sequence), append(requests, s.request("STREAM.MSG.GET", query{Sequence: m.Sequence}))
		}
	}
	var r response
	errs := s.exchangeWithRetry(ctx, requests, GetWindow, func(_ int, answer *nats.Msg) error {
		// A long answer is the message itself, and decoding it would take most of the time.
		if len(answer.Data) > 1024 {
			return nil
		}
		return r.decode(answer)
	}, func([]int) {})
	gone := map[uint64]bool{}
	for i, err := range errs {
		if isMissing(err) {
			gone[asked[i]] = true
		} else if err != nil {
			return nil, s.wrap(err)
		}
	}
	return slices.DeleteFunc(slices.Clone(batch), func(m *Stored) bool { return gone[m.Sequence] }), nil
}

// nextBatch returns the next messages from a sequence on. It is empty only if the leader has none.
func (s Stream) nextBatch(ctx context.Context, filter string, from, most uint64) ([]*Stored, error) {
	request := s.request("DIRECT.GET", query{
		Next: filter, Sequence: from, Batch: int(min(most, batchMessages)), MaxBytes: batchBytes,
	})
	if batch := s.collect(ctx, request); len(batch) > 0 {
		return batch, nil
	}
	m, err := s.Next(ctx, filter, from)
	if m == nil || err != nil {
		return nil, err
	}
	return []*Stored{m}, nil
}

// collect returns the answers to a batched direct get, up to the first gap or fault. It reports no
// error, because a caller that gets nothing asks the leader.
func (s Stream) collect(ctx context.Context, request *nats.Msg) (batch []*Stored) {
	request.Reply = s.Conn().NewInbox()
	answers := make(chan *nats.Msg, batchMessages+1)
	sub, err := s.Conn().ChanSubscribe(request.Reply, answers)
	if err != nil {
		return nil
	}
	defer sub.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if s.Conn().PublishMsg(request) != nil {
		return nil
	}
	await := s.awaiter(answers)
	for previous := uint64(0); ; {
		answer, err := await(ctx)
		if err != nil || answer.Header.Get(jetstream.LastSequenceHeader) != strconv.FormatUint(previous, 10) {
			return batch
		}
		m := fromDirect(answer)
		if m == nil {
			return batch
		}
		batch, previous = append(batch, m), m.Sequence
	}
}
