package deadletter

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/message"
)

const (
	// batchTime bounds a batch that is finished although its caller has been interrupted.
	batchTime = time.Minute
	// largePerBatch bounds the memory that the rests of a batch take.
	largePerBatch = 8
)

// Purge deletes the letters, and returns how many it deleted.
func (sel *Selection) Purge(ctx context.Context) (uint64, error) {
	if !sel.WholeRoutes() || len(sel.rests.Subjects) > 0 {
		return sel.drain(ctx, func(_ context.Context, batch []*store.Stored) ([]*store.Stored, error) { return batch, nil })
	}
	filter := sel.subject
	if sel.filter.Route == "" {
		filter = "" // With none, the server drops whole files.
	}
	return sel.store.letters.Purge(ctx, filter, sel.letters.Last)
}

// Replay moves letters to their routes' parked messages, and returns how many it moved. A letter is
// deleted only once its copy is stored. routeID says which route takes a letter; one that it gives
// an error for stays, as does one that is no longer whole, and left is told why.
func (sel *Selection) Replay(ctx context.Context, to *parking.Store, routeID func(*Kept) (string, error), left func(error)) (uint64, error) {
	return sel.drain(ctx, func(ctx context.Context, batch []*store.Stored) (moved []*store.Stored, err error) {
		if batch, err = sel.store.letters.Confirm(ctx, batch); err != nil {
			return nil, err
		}
		letters, msgs := map[string][]*store.Stored{}, map[string][]*message.Message{}
		// Publish times are on the server's clock.
		now := sel.letters.Now.Add(time.Since(sel.made))
		for _, m := range batch {
			k := decode(m)
			id, err := routeID(k)
			if err == nil {
				if err = sel.store.Complete(ctx, k); err != nil && !errors.Is(err, ErrRestGone) {
					return nil, err
				}
			}
			if err != nil {
				left(err)
				continue
			}
			letters[id], msgs[id] = append(letters[id], m), append(msgs[id], k.again(now))
		}
		defer sel.store.letters.Announce()
		for id := range msgs {
			refs, err := to.WriteReplay(ctx, id, msgs[id])
			for i, m := range letters[id] {
				if refs[i] != 0 {
					moved = append(moved, m)
				}
			}
			if err != nil {
				return moved, err
			}
		}
		return moved, nil
	})
}

// again returns the letter as a message that is new to its route.
func (k *Kept) again(now time.Time) *message.Message {
	m := k.Message
	replay := &message.Replay{ID: k.ID}
	if k.Reason == message.ReasonRejected && !k.KeepID {
		// An API that remembers the key would give the same answer again.
		replay.ID = ""
	}
	return &message.Message{Subject: m.Subject, Header: m.Header, Body: m.Body, Published: now, Sequence: k.Sequence, Replay: replay}
}

// drain gives batches of the letters to take, and deletes those that it returns, even with an error.
// When ctx ends, the batch in hand is finished first.
func (sel *Selection) drain(ctx context.Context, take func(context.Context, []*store.Stored) ([]*store.Stored, error)) (uint64, error) {
	var total uint64
	passed := map[string]bool{}
	step := func(batch []*store.Stored) error {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), batchTime)
		defer cancel()
		taken, err := take(ctx, slices.DeleteFunc(slices.Clone(batch), func(m *store.Stored) bool { return !sel.matches(m) }))
		if err := sel.remove(ctx, batch, taken, passed); err != nil {
			return err
		}
		total += uint64(len(taken))
		return err
	}
	err := sel.walk(ctx, func(batch []*store.Stored) error {
		start, large := 0, 0
		for i, m := range batch {
			if m.Header.Get(restHeader) != "" {
				large++
			}
			if large == largePerBatch || i == len(batch)-1 {
				if err := step(batch[start : i+1]); err != nil {
					return err
				}
				start, large = i+1, 0
			}
		}
		return nil
	})
	if err == nil && sel.WholeRoutes() && len(passed) == 0 {
		// No older letter is left, so no older rest belongs to one.
		err = sel.store.rests.Sweep(ctx, sel.rests)
	}
	return total, err
}

// remove deletes the letters that were taken from a batch, and then their rests. passed has the
// subjects on which a letter has been left; on the others one purge does for the whole batch.
func (sel *Selection) remove(ctx context.Context, batch, taken []*store.Stored, passed map[string]bool) error {
	isTaken := make(map[uint64]bool, len(taken))
	var singles, rests []uint64
	for _, m := range taken {
		isTaken[m.Sequence], rests = true, append(rests, parts(m)...)
	}
	upTo := map[string]uint64{}
	for _, m := range batch {
		switch {
		case !isTaken[m.Sequence]:
			passed[m.Subject] = true
		case passed[m.Subject] || !sel.fromStart():
			singles = append(singles, m.Sequence)
		default:
			upTo[m.Subject] = m.Sequence
		}
	}
	err := sel.store.letters.Delete(ctx, singles)
	for subject, last := range upTo {
		if err == nil {
			_, err = sel.store.letters.Purge(ctx, subject, last)
		}
	}
	if err != nil {
		return err
	}
	return sel.store.rests.Delete(ctx, rests)
}
