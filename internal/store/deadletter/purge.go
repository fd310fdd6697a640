package deadletter

import (
	"context"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/store"
)

const (
	// batchTime bounds a batch that is finished although its caller has been interrupted.
	batchTime = time.Minute
	// largePerBatch is the most letters with a rest in one batch, which bounds the batch's memory.
	largePerBatch = 8
)

// Purge deletes the letters, and returns how many it deleted. When ctx ends, the batch in hand is
// finished first.
func (sel *Selection) Purge(ctx context.Context) (uint64, error) {
	if sel.WholeRoutes() && len(sel.rests.Subjects) == 0 {
		filter := sel.subject
		if sel.filter.Route == "" {
			filter = "" // With no filter, the server drops whole files.
		}
		return sel.store.letters.Purge(ctx, filter, sel.letters.Last)
	}
	r := sel.newRemover()
	err := sel.eachBatch(ctx, 0, func(batch []*store.Stored) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), batchTime)
		defer cancel()
		return r.remove(ctx, batch, sel.matching(batch))
	})
	if err == nil {
		err = r.sweep(ctx)
	}
	return r.removed, err
}

// eachBatch is walk, with batches of at most size letters unless size is 0, and with few large ones.
func (sel *Selection) eachBatch(ctx context.Context, size int, visit func([]*store.Stored) error) error {
	return sel.walk(ctx, func(batch []*store.Stored) error {
		start, large := 0, 0
		for i, m := range batch {
			if m.Header.Get(restHeader) != "" {
				large++
			}
			if large < largePerBatch && i+1-start != size && i < len(batch)-1 {
				continue
			}
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if err := visit(batch[start : i+1]); err != nil {
				return err
			}
			start, large = i+1, 0
		}
		return nil
	})
}

// matching returns the letters of a batch that meet the filter.
func (sel *Selection) matching(batch []*store.Stored) []*store.Stored {
	return slices.DeleteFunc(slices.Clone(batch), func(m *store.Stored) bool { return !sel.matches(m) })
}

// remover deletes letters as a walk passes them. NATS deletes all of a subject's messages up to a
// sequence in one request, but any other message takes a request of its own. So a subject is purged
// until the walk has left a letter on it, and only then are letters deleted one by one.
type remover struct {
	sel *Selection
	// hasLeft has the subjects on which the walk has left a letter.
	hasLeft map[string]bool
	removed uint64
}

func (sel *Selection) newRemover() *remover { return &remover{sel: sel, hasLeft: map[string]bool{}} }

// remove deletes the letters that were taken from the walk's next batch, and then their rests.
func (r *remover) remove(ctx context.Context, batch, taken []*store.Stored) error {
	isTaken := make(map[uint64]bool, len(taken))
	var singles, rests []uint64
	for _, m := range taken {
		isTaken[m.Sequence], rests = true, append(rests, parts(m)...)
	}
	upTo := map[string]uint64{}
	for _, m := range batch {
		switch {
		case !isTaken[m.Sequence]:
			r.hasLeft[m.Subject] = true
		case r.hasLeft[m.Subject] || !r.sel.fromStart():
			singles = append(singles, m.Sequence)
		default:
			upTo[m.Subject] = m.Sequence
		}
	}
	s := r.sel.store
	if err := s.letters.Delete(ctx, singles); err != nil {
		return err
	}
	for subject, last := range upTo {
		if _, err := s.letters.Purge(ctx, subject, last); err != nil {
			return err
		}
	}
	r.removed += uint64(len(taken))
	return s.rests.Delete(ctx, rests)
}

// sweep is called after a complete walk. If that left no letter, the old rests of its routes belong
// to no letter, and are removed.
func (r *remover) sweep(ctx context.Context) error {
	if !r.sel.WholeRoutes() || len(r.hasLeft) > 0 {
		return nil
	}
	return r.sel.store.rests.Sweep(ctx, r.sel.rests)
}
