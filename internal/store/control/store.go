package control

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

// format is the version of the bucket, and of most values. A value with Resets takes resetFormat, and one
// with Cancels takes cancelFormat, so that an earlier release does not pass over them unawares.
const (
	format       = 1
	resetFormat  = 2
	cancelFormat = 3
)

type record struct {
	Version int `json:"version"`
	Orders
}

// RouteOwner names the owner of a route's orders.
func RouteOwner(id string) string { return "route." + id }

// SharedOwner names the owner of a shared limit's orders.
func SharedOwner(name string) string { return "shared." + name }

// Store is the bucket that holds one Orders for each owner.
type Store struct{ space store.Space }

// Open creates the bucket if it is missing.
func Open(ctx context.Context, space store.Space) (*Store, error) {
	s := &Store{space}
	if _, err := s.bucket(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

// bucket creates the bucket if it is missing.
func (s *Store) bucket(ctx context.Context) (jetstream.KeyValue, error) {
	if _, err := stream(s.space).Ensure(ctx); err != nil {
		return nil, err
	}
	return s.space.JS.KeyValue(ctx, s.space.Name("control"))
}

// stream describes the stream behind the bucket.
func stream(space store.Space) store.Stream {
	return store.Stream{Space: space, Format: format, Config: jetstream.StreamConfig{
		Name: streamName(space), Description: "shaper: pauses, purges and rates that operators have ordered",
		Subjects: []string{subjectPrefix(space) + ">"}, MaxMsgsPerSubject: 1,
		Discard: jetstream.DiscardNew, AllowRollup: true, DenyDelete: true, AllowDirect: true,
	}}
}

func streamName(space store.Space) string { return "KV_" + space.Name("control") }

func subjectPrefix(space store.Space) string { return "$KV." + space.Name("control") + "." }

// Now returns the time on the server's clock, which is the one that stamps messages.
func (s *Store) Now(ctx context.Context) (time.Time, error) {
	bucket, err := s.space.JS.Stream(ctx, streamName(s.space))
	if err != nil {
		return time.Time{}, fmt.Errorf("reading the server's clock: %w", err)
	}
	return bucket.CachedInfo().TimeStamp, nil
}

// fullTimeout is how long Change goes on making room in a full store.
const fullTimeout = 5 * time.Second

// Change edits an owner's orders, and loses no other writer's edit. It calls edit again whenever
// another writer got there first, or NATS did not answer, so edit must be safe to repeat. Rates that
// have lapsed are dropped, and the key is deleted when no order is left.
func (s *Store) Change(ctx context.Context, owner string, edit func(*Orders)) error {
	for began := time.Now(); ; {
		err := store.Retry(ctx, func() error { return s.tryChange(ctx, owner, edit) })
		s.space.MakeRoom(ctx, err)
		switch {
		case err == nil:
			s.space.Announce()
			return nil
		case store.IsConflict(err):
		case store.IsFull(err) && time.Since(began) < fullTimeout && timer.Sleep(ctx, 100*time.Millisecond):
		default:
			return fmt.Errorf("orders for %s: %w", owner, err)
		}
	}
}

func (s *Store) tryChange(ctx context.Context, owner string, edit func(*Orders)) error {
	kv, err := s.bucket(ctx)
	if err != nil {
		return err
	}
	now, err := s.Now(ctx)
	if err != nil {
		return err
	}
	old, err := stream(s.space).Last(ctx, subjectPrefix(s.space)+owner)
	if err != nil {
		return err
	}
	old = cmp.Or(old, &store.Stored{})
	orders, err := decode(old.Data)
	if err != nil {
		return err
	}
	orders.dropLapsed(now)
	edit(&orders)
	if orders.Empty() {
		if len(old.Data) == 0 {
			return nil
		}
		return kv.Delete(ctx, owner, jetstream.LastRevision(old.Sequence))
	}
	version := format
	if len(orders.Resets) > 0 {
		version = resetFormat
	}
	if len(orders.Cancels) > 0 {
		version = cancelFormat
	}
	value, err := json.Marshal(record{version, orders})
	if err != nil || bytes.Equal(value, old.Data) {
		return err
	}
	// The leader gives the value in base64, and an answer over max_payload would cut a leaf link.
	if len(value) > s.space.MaxSize()*3/4-128 && len(value) > len(old.Data) {
		return fmt.Errorf("there are more than one NATS message holds: lift some first: %w", nats.ErrMaxPayload)
	}
	_, err = kv.Update(ctx, owner, value, old.Sequence)
	return err
}

// Read returns the orders of every owner that has some, and creates nothing. An owner whose value
// cannot be understood is returned as paused, since any order might be in it, along with an error.
// After any other error the map is nil.
func Read(ctx context.Context, space store.Space) (map[string]Orders, error) {
	values, err := readValues(ctx, space)
	if err != nil {
		return nil, err
	}
	return values.orders()
}

// values has the stored message of each owner, including the markers of deleted keys.
type values map[string]*store.Stored

func readValues(ctx context.Context, space store.Space) (values, error) {
	all, prefix := values{}, subjectPrefix(space)
	for after := uint64(0); ; {
		m, err := stream(space).Next(ctx, prefix+">", after+1)
		if err != nil {
			return nil, fmt.Errorf("reading operators' orders: %w", err)
		}
		if m == nil {
			return all, nil
		}
		all[strings.TrimPrefix(m.Subject, prefix)], after = m, m.Sequence
	}
}

func (v values) orders() (map[string]Orders, error) {
	all := map[string]Orders{}
	var unreadable []error
	for owner, m := range v {
		if orders, err := decode(m.Data); err != nil {
			all[owner] = Orders{Paused: true}
			unreadable = append(unreadable, fmt.Errorf("orders for %s: %w", owner, err))
		} else if !orders.Empty() {
			all[owner] = orders
		}
	}
	return all, errors.Join(unreadable...)
}

// decode reads a stored value. A deleted key has an empty one.
func decode(value []byte) (Orders, error) {
	if len(value) == 0 {
		return Orders{}, nil
	}
	var r record
	err := json.Unmarshal(value, &r)
	if r.Version > cancelFormat {
		return Orders{}, store.ErrNewerFormat
	}
	return r.Orders, err
}
