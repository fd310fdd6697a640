package control

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
)

// pollEvery bounds how late a watcher learns of a change whose announcement it missed.
const pollEvery = time.Second

// Watch calls changed with all current orders before it returns, and then from one goroutine at
// each change, until ctx ends. Each call gets a map of its own. While NATS cannot be read the last
// orders stay in force. Orders that NATS has lost stay in force too, and are stored again.
//
// Change announces itself, so orders arrive at once. Watch also polls, and so needs no consumer,
// which a restart or a change of leader could lose.
func (s *Store) Watch(ctx context.Context, changed func(all map[string]Orders)) error {
	announced := make(chan *nats.Msg, 256)
	sub, err := s.space.Conn().ChanSubscribe(s.space.Subject("control"), announced)
	if err != nil {
		return fmt.Errorf("watching operators' orders: %w", err)
	}
	seen, err := s.revision(ctx)
	var known values
	var all map[string]Orders
	if err == nil {
		known, err = readValues(ctx, s.space)
	}
	if err == nil {
		all, err = known.orders()
	}
	if err != nil {
		_ = sub.Unsubscribe()
		return err
	}
	changed(all)

	go func() {
		defer sub.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
		poll := time.NewTicker(pollEvery)
		defer poll.Stop()
		for {
			var announcement *nats.Msg
			select {
			case <-ctx.Done():
				return
			case <-poll.C:
			case announcement = <-announced:
			}
			current, err := s.revision(ctx)
			if err != nil {
				continue
			}
			if current != seen {
				stored, err := readValues(ctx, s.space)
				if err != nil {
					continue
				}
				if s.restore(ctx, known, stored) {
					seen = current
				}
				known = stored
				all, _ := known.orders() // Orders that cannot be read come as a pause.
				changed(all)
			}
			if announcement != nil && announcement.Reply != "" {
				_ = announcement.Respond(nil) // Confirm reports a missing answer.
			}
		}
	}()
	return nil
}

// restore finds the known values that NATS has lost, because the bucket was deleted or went back to an
// older copy. It puts them in stored, writes them to the bucket, and reports whether none is left to
// write. A command that lifts an order leaves a marker, so that is never taken for a loss.
func (s *Store) restore(ctx context.Context, known, stored values) (done bool) {
	done = true
	for owner, was := range known {
		now := cmp.Or(stored[owner], &store.Stored{})
		if now.Sequence >= was.Sequence || !now.Time.Before(was.Time) {
			continue
		}
		// A marker is remembered although it needs no write. A server that is stopping or starting says
		// that the bucket is missing, and may then come back with the order that the marker lifted.
		stored[owner] = was
		if !bytes.Equal(now.Data, was.Data) && s.overwrite(ctx, owner, was.Data, now.Sequence) != nil {
			done = false
		}
	}
	return done
}

// overwrite sets an owner's value, or deletes it if value is empty, if the key is at the given revision.
func (s *Store) overwrite(ctx context.Context, owner string, value []byte, revision uint64) error {
	ctx, cancel := context.WithTimeout(ctx, 2*pollEvery)
	defer cancel()
	s.space.AwaitDeletion(ctx, streamName(s.space))
	kv, err := s.bucket(ctx)
	if err != nil {
		return err
	}
	if len(value) == 0 {
		return kv.Delete(ctx, owner, jetstream.LastRevision(revision))
	}
	_, err = kv.Update(ctx, owner, value, revision)
	return err
}

// Confirm waits until the given number of watchers have been handed all orders that were stored before the
// call, or until ctx ends.
func (s *Store) Confirm(ctx context.Context, watchers int) error {
	nc := s.space.Conn()
	answers, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return err
	}
	defer answers.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if err := nc.PublishRequest(s.space.Subject("control"), answers.Subject, nil); err != nil {
		return err
	}
	for range watchers {
		if _, err := answers.NextMsgWithContext(ctx); err != nil {
			return err
		}
	}
	return nil
}

// revision differs whenever the bucket's content does, also if it is purged or made anew.
type revision struct {
	written     int64
	last, count uint64
}

func (s *Store) revision(ctx context.Context) (revision, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*pollEvery)
	defer cancel()
	stream, err := s.space.JS.Stream(ctx, streamName(s.space))
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return revision{}, nil
	}
	if err != nil {
		return revision{}, fmt.Errorf("reading operators' orders: %w", err)
	}
	state := stream.CachedInfo().State
	return revision{state.LastTime.UnixNano(), state.LastSeq, state.Msgs}, nil
}
