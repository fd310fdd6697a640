package store

import (
	"cmp"
	"context"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/subject"
)

// Browse is Scan for a user's own stream, which may not allow direct gets. It creates no consumer, so it
// takes nothing from a work queue and holds nothing in an interest stream.
func (s Space) Browse(ctx context.Context, info *jetstream.StreamInfo, filter string, from, last uint64, visit func([]*Stored) error) error {
	stream := Stream{Space: s, Config: info.Config, Large: info.Config.AllowDirect}
	if from > last {
		return nil
	}
	if info.Config.AllowDirect {
		return stream.Scan(ctx, filter, from, last, visit)
	}
	// The leader finds the next match. The sequences after it are then fetched blindly, and more of them
	// each time that this pays.
	window := int(min(max(windowBytes*info.State.Msgs/max(info.State.Bytes, 1), 4), apiWindow))
	for block := uint64(0); from <= last; {
		first, err := stream.Next(ctx, filter, from)
		if first == nil || err != nil || first.Sequence > last {
			return err
		}
		count := min(block, last-first.Sequence)
		batch, err := stream.fetchFromLeader(ctx, first.Sequence+1, count, window)
		if err != nil {
			return err
		}
		batch = slices.DeleteFunc(batch, func(m *Stored) bool { return m == nil || !subject.Overlap(filter, m.Subject) })
		if err := visit(append([]*Stored{first}, batch...)); err != nil {
			return err
		}
		if first.Sequence-from < 16 && uint64(len(batch)) >= count/16 {
			block = min(4*block+4, 4*uint64(window))
		} else {
			block /= 4
		}
		from = first.Sequence + count + 1
	}
	return nil
}

// fetchFromLeader returns count messages from a sequence on, with nil for each that is missing.
func (s Stream) fetchFromLeader(ctx context.Context, from, count uint64, window int) ([]*Stored, error) {
	batch, requests := make([]*Stored, count), make([]*nats.Msg, count)
	for i := range requests {
		requests[i] = s.request("STREAM.MSG.GET", query{Sequence: from + uint64(i)})
	}
	var r response
	errs := s.exchangeWithRetry(ctx, requests, window, func(i int, answer *nats.Msg) error {
		err := r.decode(answer)
		if err == nil {
			batch[i], err = r.stored()
		}
		if isMissing(err) {
			return nil
		}
		return err
	}, func([]int) {})
	return batch, s.wrap(cmp.Or(errs...))
}
