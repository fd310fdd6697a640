package parking

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

// Replaying a dead letter is two writes: its copy is parked, and then the letter is deleted. Three
// rules make that happen once, although a replay may be killed between the two:
//
//   - One replay runs at a time, under a lock that says up to which record the letters are deleted.
//   - A worker that deletes a later replay record first leaves a receipt that lists its letters.
//   - A replay that takes over an abandoned lock deletes the letters of those records and receipts.

const (
	// lockFormat is the version of a stored lock or receipt.
	lockFormat = 1
	// A lock is renewed every lockRenewal. Its holder stops when it has gone unrenewed for lockTerm,
	// and another replay may take it after lockExpiry.
	lockRenewal = time.Second
	lockTerm    = 5 * time.Second
	lockExpiry  = 6 * time.Second
)

// ErrLockLapsed is the cause with which a replay's context ends when its lock could not be renewed.
var ErrLockLapsed = errors.New("NATS did not answer for several seconds")

type lockRecord struct {
	Format int    `json:"format"`
	Holder string `json:"holder"`
	// Settled is a sequence up to which the letters of all replay records have been deleted.
	Settled uint64 `json:"settled"`
}

type receipt struct {
	Format  int      `json:"format"`
	Letters []uint64 `json:"letters"`
}

func (s *Store) lockSubject() string    { return s.stream.Subject("parked", "replaying") }
func (s *Store) receiptSubject() string { return s.stream.Subject("parked", "replayed") }

// readLock returns the stored lock, or a nil message if there is none.
func (s *Store) readLock(ctx context.Context) (lock lockRecord, m *store.Stored, err error) {
	m, err = s.stream.Last(ctx, s.lockSubject())
	if m == nil || err != nil {
		return lock, nil, err
	}
	if json.Unmarshal(m.Data, &lock) == nil && lock.Format > lockFormat {
		err = fmt.Errorf("%s: %w", m.Subject, store.ErrNewerFormat)
	}
	return lock, m, err
}

// ReplayLock is the sole right to replay dead letters in a namespace.
type ReplayLock struct {
	store    *Store
	holder   string
	settled  atomic.Uint64
	sequence uint64 // of the stored lock
	// inherited says that the lock was abandoned by a replay that may have left letters undeleted.
	inherited bool

	stop    context.CancelCauseFunc
	stopped chan struct{}
}

// LockReplays waits until no other replay is running, and calls waiting once if one is. The context
// that it returns ends when the lock lapses or is unlocked, and not with ctx.
func (s *Store) LockReplays(ctx context.Context, waiting func()) (*ReplayLock, context.Context, error) {
	l := &ReplayLock{store: s, holder: rand.Text(), stopped: make(chan struct{})}
	for told := false; ; told = true {
		began := time.Now()
		taken, err := l.tryTake(ctx)
		if err != nil {
			return nil, nil, fmt.Errorf("starting the replay: %w", err)
		}
		if taken {
			var held context.Context
			held, l.stop = context.WithCancelCause(context.WithoutCancel(ctx))
			go l.renew(held, began)
			return l, held, nil
		}
		if !told {
			waiting()
		}
		if !timer.Sleep(ctx, 100*time.Millisecond) {
			return nil, nil, ctx.Err()
		}
	}
}

func (l *ReplayLock) tryTake(ctx context.Context) (bool, error) {
	s := l.store
	census, err := s.stream.Census(ctx, s.lockSubject())
	if err != nil {
		return false, err
	}
	s.sawSequence(census.Last)
	l.settled.Store(census.Last)
	l.sequence, l.inherited = 0, false
	if len(census.Subjects) > 0 {
		old, m, err := s.readLock(ctx)
		if m == nil || err != nil || census.Now.Sub(m.Time) < lockExpiry {
			return false, err
		}
		l.settled.Store(old.Settled)
		l.sequence, l.inherited = m.Sequence, true
	}
	err = l.write(ctx)
	if store.IsConflict(err) {
		return false, nil
	}
	return err == nil, err
}

// write stores the lock by compare-and-set, and removes its earlier versions.
func (l *ReplayLock) write(ctx context.Context) error {
	s := l.store
	data, _ := json.Marshal(lockRecord{lockFormat, l.holder, l.settled.Load()}) // Text and numbers always encode.
	expect := nats.Header{jetstream.ExpectedLastSubjSeqHeader: {strconv.FormatUint(l.sequence, 10)}}
	ack := s.stream.Publish(ctx, []*nats.Msg{{Subject: s.lockSubject(), Header: expect, Data: data}})[0]
	if store.IsConflict(ack.Err) && ack.Unsure {
		// The conflict may be with a try of this same write that got no answer.
		if stored, m, err := s.readLock(ctx); err == nil && stored.Holder == l.holder {
			ack = store.Ack{Sequence: m.Sequence}
		}
	}
	if ack.Err != nil {
		return ack.Err
	}
	if l.sequence != 0 {
		_, _ = s.stream.Purge(ctx, s.lockSubject(), ack.Sequence-1) // Unlock removes any that are left.
	}
	l.sequence = ack.Sequence
	return nil
}

// renew keeps the lock, which was last written just after the given time, until held ends.
func (l *ReplayLock) renew(held context.Context, written time.Time) {
	defer close(l.stopped)
	for timer.Sleep(held, lockRenewal) {
		// The write outlives held, so that Unlock knows the lock's sequence.
		ctx, cancel := context.WithDeadline(context.WithoutCancel(held), written.Add(lockTerm))
		written = time.Now()
		err := l.write(ctx)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			err = ErrLockLapsed
		}
		if err != nil {
			l.stop(err)
		}
	}
}

// Unfinished returns the letters that an earlier replay has parked and may not have deleted. Each
// letter's sequence comes with a time before which that letter was stored.
func (l *ReplayLock) Unfinished(ctx context.Context) (map[uint64]time.Time, error) {
	letters := map[uint64]time.Time{}
	if !l.inherited {
		return letters, nil
	}
	// Records are read before receipts, because a receipt is stored before its record is deleted.
	s, after := l.store, l.settled.Load()
	err := s.scanReplays(ctx, "*", after, func(m *store.Stored, msgs []message.Message) {
		for _, letter := range lettersOf(msgs) {
			letters[letter] = m.Time
		}
	})
	if err != nil {
		return nil, err
	}
	return letters, s.stream.Scan(ctx, s.receiptSubject(), after+1, 0, func(batch []*store.Stored) error {
		for _, m := range batch {
			var r receipt
			if json.Unmarshal(m.Data, &r) == nil && r.Format > lockFormat {
				return fmt.Errorf("%s: %w", m.Subject, store.ErrNewerFormat)
			}
			for _, letter := range r.Letters {
				letters[letter] = m.Time
			}
		}
		return nil
	})
}

// Settle says that the letters of all replay records so far have been deleted.
func (l *ReplayLock) Settle() { l.settled.Store(l.store.newestSequence()) }

// Unlock ends the replay. If a letter may have been parked and not deleted, clean must be false: the
// lock then stays in NATS until it expires, so that the next replay finishes the work.
func (l *ReplayLock) Unlock(ctx context.Context, clean bool) error {
	l.stop(nil)
	<-l.stopped
	if !clean {
		return nil
	}
	s := l.store
	_, receiptsErr := s.stream.Purge(ctx, s.receiptSubject(), max(l.sequence, s.newestSequence()))
	_, err := s.stream.Purge(ctx, s.lockSubject(), l.sequence)
	return cmp.Or(err, receiptsErr)
}

// lettersOf returns the sequences of the dead letters among a record's messages.
func lettersOf(msgs []message.Message) (letters []uint64) {
	for i := range msgs {
		if msgs[i].Replay != nil {
			letters = append(letters, msgs[i].Sequence)
		}
	}
	return letters
}

// leaveReceipts lists the letters of those records that a replay has not yet settled.
func (s *Store) leaveReceipts(ctx context.Context, records []uint64) error {
	var replays []uint64
	s.mu.Lock()
	for _, record := range records {
		if s.replays[record] {
			replays = append(replays, record)
		}
	}
	s.mu.Unlock()
	if len(replays) == 0 {
		return nil
	}
	lock, m, err := s.readLock(ctx)
	if m == nil || err != nil {
		return err
	}
	var unsettled []uint64
	for _, record := range replays {
		if record > lock.Settled {
			unsettled = append(unsettled, record)
		}
	}
	var receipts []*nats.Msg
	err = s.stream.Get(ctx, unsettled, func(_ int, m *store.Stored) error {
		msgs, _, err := s.messagesOf(ctx, m, nil)
		if letters := lettersOf(msgs); len(letters) > 0 {
			data, _ := json.Marshal(receipt{lockFormat, letters}) // Numbers always encode.
			receipts = append(receipts, store.NewMsg(s.receiptSubject(), data))
		}
		return err
	})
	for _, ack := range s.stream.Publish(ctx, receipts) {
		// A full store must be allowed to drain, at the risk of a repeat.
		if !store.IsFull(ack.Err) {
			err = cmp.Or(err, ack.Err)
		}
	}
	return err
}
