package deadletter

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// mendBatch is the most letters in a batch when they are mended. Mending is slow, and what has been
// mended is lost if the replay is interrupted before its batch is complete.
const mendBatch = stored.PerRecord

// Replay says how letters are replayed. Only RouteID and Left must be set.
type Replay struct {
	// RouteID returns the ID of the route that takes a letter. After an error the letter stays.
	RouteID func(*Kept) (string, error)
	// Mend may change the message of a whole letter. After an error the letter stays as it was.
	Mend func(context.Context, *Kept) error
	// Left is told why each letter stays.
	Left func(error)
	// Waiting is called if the replay has to wait for another one.
	Waiting func()
}

// Replay moves the letters to their routes' parked messages, and returns how many it moved. Each
// letter is moved once, also if a replay is killed or two run at once. When ctx ends, the batch in
// hand is finished first.
func (sel *Selection) Replay(ctx context.Context, how Replay) (uint64, error) {
	if sel.Most() == 0 {
		return 0, nil
	}
	to := parking.Look(sel.store.letters.Space)
	lock, held, err := to.LockReplays(ctx, func() {
		if how.Waiting != nil {
			how.Waiting()
		}
	})
	if err != nil {
		return 0, err
	}
	r := &replayer{Replay: how, remover: sel.newRemover(), to: to, lock: lock, held: held}
	err = r.run(ctx)
	err = cmp.Or(context.Cause(held), err)
	unlocking, cancel := context.WithTimeout(context.WithoutCancel(ctx), batchTime)
	defer cancel()
	return r.removed, cmp.Or(err, lock.Unlock(unlocking, r.settled))
}

// DryRun visits the letters that Replay would move, as they would be moved, and changes nothing.
func (sel *Selection) DryRun(ctx context.Context, how Replay, visit func(*Kept)) error {
	return sel.Each(ctx, func(k *Kept) error {
		id, err := sel.prepare(ctx, how, k)
		if id != "" {
			visit(k)
		}
		return err
	})
}

// prepare makes a letter whole, mends it, and returns its route's ID, or "" if the letter stays.
func (sel *Selection) prepare(ctx context.Context, how Replay, k *Kept) (routeID string, err error) {
	routeID, stays := how.RouteID(k)
	if stays == nil {
		stays = sel.store.Complete(ctx, k)
		if stays != nil && !errors.Is(stays, ErrRestGone) {
			return "", stays
		}
	}
	if stays == nil && how.Mend != nil {
		stays = how.Mend(ctx, k)
	}
	switch {
	case stays == nil:
		return routeID, nil
	case ctx.Err() != nil:
		return "", context.Cause(ctx)
	}
	how.Left(stays)
	return "", nil
}

// replayer is one replay, from when it has the lock.
type replayer struct {
	Replay
	*remover

	to   *parking.Store
	lock *parking.ReplayLock
	// held ends when the lock lapses.
	held context.Context
	// settled says that every letter that has been parked is known to have been deleted.
	settled bool
}

func (r *replayer) run(ctx context.Context) error {
	if err := r.finishEarlierReplay(ctx); err != nil {
		return err
	}
	letters := r.sel.store.letters
	census, err := letters.Census(ctx, "")
	if err != nil {
		return err
	}
	letters.Replicas = census.Replicas
	size := 0
	if r.Mend != nil {
		size = mendBatch
	}
	err = r.sel.eachBatch(ctx, size, func(batch []*store.Stored) (err error) {
		// A follower that lags may give letters that an earlier replay has deleted. The leader has to be
		// asked about each only if some were deleted from amid the others.
		batch = slices.DeleteFunc(slices.Clone(batch), func(m *store.Stored) bool { return m.Sequence < census.First })
		chosen := r.sel.matching(batch)
		if census.Gaps > 0 {
			chosen, err = letters.Confirm(ctx, chosen)
		}
		if err != nil {
			return err
		}
		return r.replayBatch(ctx, batch, chosen)
	})
	if err != nil {
		return err
	}
	return r.sweep(ctx)
}

// finishEarlierReplay deletes the letters that a killed replay has already given to their routes.
func (r *replayer) finishEarlierReplay(ctx context.Context) error {
	parked, err := r.lock.Unfinished(ctx)
	if err != nil {
		return err
	}
	s := r.sel.store
	var letters, rests []uint64
	err = s.letters.Get(ctx, slices.Collect(maps.Keys(parked)), func(_ int, m *store.Stored) error {
		// A later letter has the same sequence only if the stream has been created again.
		if m.Time.Before(parked[m.Sequence]) {
			letters, rests = append(letters, m.Sequence), append(rests, parts(m)...)
		}
		return nil
	})
	if err == nil {
		err = s.letters.Delete(ctx, letters)
	}
	if err != nil {
		return err
	}
	r.settle()
	return s.rests.Delete(ctx, rests)
}

func (r *replayer) settle() {
	r.lock.Settle()
	r.settled = true
}

// replayBatch parks the chosen letters of a batch, and deletes those that were parked.
func (r *replayer) replayBatch(ctx context.Context, batch, chosen []*store.Stored) error {
	letters, msgs := map[string][]*store.Stored{}, map[string][]*message.Message{}
	var kept []*Kept
	var routeIDs []string
	for _, m := range chosen {
		k := decode(m)
		id, err := r.sel.prepare(ctx, r.Replay, k)
		if err != nil {
			return err
		}
		if id != "" {
			letters[id], kept, routeIDs = append(letters[id], m), append(kept, k), append(routeIDs, id)
		}
	}
	// Publish times are on the server's clock.
	now := r.sel.letters.Now.Add(time.Since(r.sel.made))
	for i, id := range routeIDs {
		msgs[id] = append(msgs[id], kept[i].replayed(now))
	}

	ctx, cancel := context.WithTimeout(r.held, batchTime)
	defer cancel()
	defer r.sel.store.letters.Announce()
	r.settled = false
	var parked []*store.Stored
	var parkErr error
	for id := range msgs {
		var refs []stored.Ref
		refs, parkErr = r.to.WriteReplay(ctx, id, msgs[id])
		for i, m := range letters[id] {
			if refs[i] != 0 {
				parked = append(parked, m)
			}
		}
		if parkErr != nil {
			break
		}
	}
	if err := r.remove(ctx, batch, parked); err != nil {
		return cmp.Or(parkErr, err)
	}
	// After any other error, a record may have been stored without an answer.
	if parkErr == nil || store.IsFull(parkErr) {
		r.settle()
	}
	return parkErr
}

// GetsNewID reports whether a replay gives the letter a new idempotency key. It does only for a call
// that was refused without acting, since an API that remembers keys would refuse it again.
func (l Letter) GetsNewID() bool { return l.Reason == message.ReasonRejected && !l.KeepID }

// replayed returns the letter as a message that is new to its route.
func (k *Kept) replayed(now time.Time) *message.Message {
	m := k.Message
	replay := &message.Replay{ID: k.ID}
	if k.GetsNewID() {
		replay.ID = ""
	}
	return &message.Message{Subject: m.Subject, Header: m.Header, Body: m.Body, Published: now, Sequence: k.Sequence, Replay: replay}
}
