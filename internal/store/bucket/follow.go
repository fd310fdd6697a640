package bucket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

const (
	pollEvery      = 200 * time.Millisecond
	requestTimeout = 2 * time.Second
	// staleAfter is how long a table may go unconfirmed before its values are withdrawn.
	staleAfter = 3 * time.Second
	// applyStep bounds the rows that change under the reader's lock at once.
	applyStep = 256
)

// Follower copies a bucket into a table. It is the table's only writer.
type Follower struct {
	Bucket
	Table *lookup.Table
	// Apply must run update under the lock that the table's readers hold. update may also set or clear
	// the table's Problem.
	Apply func(update func() []lookup.Change)

	// The table has the bucket's messages of this epoch, up to and including the sequence last, which was stored
	// at lastTime.
	epoch    epoch
	last     uint64
	lastTime time.Time
	// failure is why the last poll failed, or nil.
	failure atomic.Pointer[error]
}

// epoch differs whenever a bucket may have lost messages and reused their sequences.
type epoch struct {
	created    int64
	leader     string
	reconnects uint64
}

func (f *Follower) epochOf(info *jetstream.StreamInfo) epoch {
	e := epoch{created: info.Created.UnixNano(), reconnects: f.Space.Conn().Stats().Reconnects}
	if info.Cluster != nil {
		e.leader = info.Cluster.Leader
	}
	return e
}

// Run polls until ctx ends. Call Poll first, to have the values before they are needed.
func (f *Follower) Run(ctx context.Context) {
	var confirmedAt atomic.Pointer[time.Time]
	confirmedAt.Store(new(time.Now()))
	// A separate timer sets the Problem, so that stale values go out of use even while a poll hangs.
	stale := time.AfterFunc(staleAfter, func() {
		f.Apply(func() []lookup.Change {
			if time.Since(*confirmedAt.Load()) >= staleAfter {
				f.Table.Problem = f.staleProblem()
			}
			return nil
		})
	})
	defer stale.Stop()
	for timer.Sleep(ctx, pollEvery) {
		exists, err := f.refresh(ctx)
		if err != nil {
			f.failure.Store(new(f.wrap(err)))
			stale.Reset(staleAfter - time.Since(*confirmedAt.Load()))
			continue
		}
		f.failure.Store(nil)
		confirmedAt.Store(new(time.Now()))
		stale.Reset(staleAfter)
		f.confirm(exists)
	}
}

func (f *Follower) staleProblem() error {
	if failure := f.failure.Load(); failure != nil {
		return fmt.Errorf("cannot read %w", *failure)
	}
	return fmt.Errorf("the lookup bucket %s is being read again", f.Name)
}

// Poll brings the table up to date once. A bucket that does not exist is no error, but a Problem.
func (f *Follower) Poll(ctx context.Context) error {
	exists, err := f.refresh(ctx)
	if err != nil {
		return fmt.Errorf("cannot read %w", f.wrap(err))
	}
	f.confirm(exists)
	return nil
}

// confirm records that the table is up to date: it clears the table's Problem, unless the bucket does not exist.
func (f *Follower) confirm(exists bool) {
	var problem error
	if !exists {
		problem = fmt.Errorf(`the lookup bucket %s does not exist: "shaper lookup put" creates it`, f.Name)
	}
	f.Apply(func() []lookup.Change {
		f.Table.Problem = problem
		return nil
	})
}

// refresh reads what is new in the bucket. It reads the whole bucket if that may have been replaced, rolled back
// or purged since the last read.
func (f *Follower) refresh(ctx context.Context) (exists bool, err error) {
	info, err := f.info(ctx)
	if err != nil {
		return false, err
	}
	if info == nil {
		f.confirm(false)
		f.epoch = epoch{}
		f.dropWhere(func(*lookup.Row) bool { return true })
		return false, nil
	}
	state := info.State
	if f.epochOf(info) != f.epoch || state.LastSeq < f.last || state.LastSeq == f.last && state.LastTime.After(f.lastTime) {
		return true, f.readAll(ctx, info)
	}
	if err := f.read(ctx, f.last+1, state.LastSeq, f.put); err != nil {
		return true, err
	}
	f.last, f.lastTime = state.LastSeq, state.LastTime
	// Expiry and purges of the stream leave no markers. They show only as fewer keys.
	if uint64(f.Table.Len()) > state.NumSubjects {
		f.dropWhere(func(row *lookup.Row) bool { return row.Revision < state.FirstSeq })
	}
	if uint64(f.Table.Len()) > state.NumSubjects {
		return true, f.readAll(ctx, info)
	}
	return true, nil
}

// readAll reads the bucket into a new table first, so that no old value from a key's history comes into
// force, and a key that has not changed is not disturbed.
func (f *Follower) readAll(ctx context.Context, info *jetstream.StreamInfo) error {
	f.epoch = epoch{}
	epoch := f.epochOf(info)
	var fresh lookup.Table
	var ignored []lookup.Change
	add := func(rows []*lookup.Row) {
		for _, row := range rows {
			ignored = fresh.Put(ignored[:0], row)
		}
	}
	if err := f.read(ctx, 1, info.State.LastSeq, add); err != nil {
		return err
	}
	// A key that was written during the read may have been missed, since its value now has a later sequence.
	after, err := f.info(ctx)
	if err != nil {
		return err
	}
	if after == nil || f.epochOf(after) != epoch {
		return errors.New("it was replaced while it was being read")
	}
	if err := f.read(ctx, info.State.LastSeq+1, after.State.LastSeq, add); err != nil {
		return err
	}
	f.dropWhere(func(row *lookup.Row) bool { return fresh.Get(row.Key()) == nil })
	f.put(fresh.All())
	f.epoch, f.last, f.lastTime = epoch, after.State.LastSeq, after.State.LastTime
	return nil
}

// read gives visit the rows from one sequence up to and including another. It fails if NATS falls silent.
func (f *Follower) read(ctx context.Context, from, last uint64, visit func([]*lookup.Row)) error {
	const silence = 5 * requestTimeout
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	giveUp := time.AfterFunc(silence, cancel)
	defer giveUp.Stop()
	var rows []*lookup.Row
	err := f.scan(ctx, from, last, func(batch []*store.Stored) {
		rows = rows[:0]
		for _, m := range batch {
			row := lookup.NewRow(keyOf(m), m.Data, m.Sequence)
			row.Deleted = isMarker(m)
			rows = append(rows, row)
		}
		visit(rows)
		giveUp.Reset(silence)
	})
	if errors.Is(err, context.Canceled) {
		return errors.New("NATS does not answer")
	}
	return err
}

func (f *Follower) put(rows []*lookup.Row) { f.applyEach(rows, f.Table.Put) }

func (f *Follower) dropWhere(gone func(*lookup.Row) bool) {
	var rows []*lookup.Row
	for _, row := range f.Table.All() {
		if gone(row) {
			rows = append(rows, row)
		}
	}
	f.applyEach(rows, f.Table.Drop)
}

func (f *Follower) applyEach(rows []*lookup.Row, change func([]lookup.Change, *lookup.Row) []lookup.Change) {
	var changes []lookup.Change
	for step := range slices.Chunk(rows, applyStep) {
		f.Apply(func() []lookup.Change {
			changes = changes[:0]
			for _, row := range step {
				changes = change(changes, row)
			}
			return changes
		})
	}
}
