package store

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/timer"
)

// A full store refuses every write, also the leases, budgets and orders that are needed to drain it.
// So workers keep a reserve of filler messages, and a writer that is refused deletes some of them.
//
// This works at an account's limit, and at a single server's. When the servers of a cluster reach
// their own limit they stop replicating, and so cannot delete messages either.

const (
	// The reserve has at most reserveBlocks messages, and at most a sixteenth of the free room.
	reserveBlocks = 256
	blockBytes    = 16 << 10
	// fillAtOnce keeps the filling from delaying a heartbeat on a slow link.
	fillAtOnce = 8
	// fillUpTo is the percentage of the storage above which the reserve is not refilled.
	fillUpTo = 95
	// fillEvery is how often a worker looks whether the reserve is whole.
	fillEvery = 30 * time.Second
	// firstReleaseWait is the least time between a process's first two releases.
	firstReleaseWait = 250 * time.Millisecond
)

// releases is what one process has given up of the reserve. Publishers that are still running take
// any room that is freed, so the wait doubles after each release.
type releases struct {
	mu   sync.Mutex
	wait time.Duration // 0 until the first release
	next time.Time
	// floor is the number of blocks that the process leaves to commands and to workers that join.
	floor uint64
}

func (s Space) reserveSubject() string { return s.Subject("parked", "reserve") }

// MakeRoom gives up a part of the reserve if err says that the store is full, and a release is due.
// It reports whether it freed anything. The caller tries its write again in either case.
func (s Space) MakeRoom(ctx context.Context, err error) bool {
	r := s.releases
	if r == nil || !IsFull(err) || !r.mu.TryLock() {
		return false
	}
	defer r.mu.Unlock()
	if time.Now().Before(r.next) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	parked := s.ParkedStream()
	census, err := parked.Census(ctx, s.reserveSubject())
	blocks := census.Subjects[s.reserveSubject()]
	if err != nil || blocks <= r.floor {
		return false
	}
	if _, err := parked.call(ctx, "STREAM.PURGE", query{Filter: s.reserveSubject(), Keep: blocks - (blocks+5)/6}); err != nil {
		return false
	}
	if r.wait == 0 {
		r.floor = blocks / 16
	}
	r.wait = max(2*r.wait, firstReleaseWait)
	r.next = time.Now().Add(r.wait)
	return true
}

// KeepReserve fills the reserve, and refills it whenever there is room again, until ctx ends.
func (s Space) KeepReserve(ctx context.Context) {
	for {
		s.fillReserve(ctx)
		if !timer.Sleep(ctx, fillEvery) {
			return
		}
	}
}

// fillReserve gives up at any error, since the next call tries again.
func (s Space) fillReserve(ctx context.Context) {
	parked := s.ParkedStream()
	census, err := parked.Census(ctx, s.reserveSubject())
	if err != nil || census.Replicas == 0 {
		return
	}
	parked.Replicas = census.Replicas
	have := int64(census.Subjects[s.reserveSubject()])
	want := int64(reserveBlocks)
	if have < want {
		free := Gauge{Stream: parked, Percent: fillUpTo, AskCluster: true}.Free(ctx, 0, 16*reserveBlocks*blockBytes)
		want = min(want, free/16/blockBytes)
	}
	filler := make([]byte, min(blockBytes, s.Room()))
	for ; have < want; have += fillAtOnce {
		blocks := make([]*nats.Msg, min(fillAtOnce, want-have))
		for i := range blocks {
			blocks[i] = NewMsg(s.reserveSubject(), filler)
		}
		if parked.Publish(ctx, blocks)[0].Err != nil {
			return
		}
	}
	if want == 0 {
		return
	}
	// Workers that start together have each filled it.
	_, _ = parked.call(ctx, "STREAM.PURGE", query{Filter: s.reserveSubject(), Keep: reserveBlocks})
	s.releases.mu.Lock()
	defer s.releases.mu.Unlock()
	s.releases.wait, s.releases.next, s.releases.floor = 0, time.Time{}, 0
}
