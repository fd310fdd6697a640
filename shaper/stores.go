package shaper

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/handover"
	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/timer"
)

// stores is all that the engine keeps outside the process. On a server with no JetStream, there is
// no parking and no deadLetters, and journals are in memory.
type stores struct {
	loadJournal func(ctx context.Context, owner string, visit func(journal.Entry)) (journalWriter, error)
	callLog     func(routeID string) handover.Log
	parking     parkingStore
	deadLetters letterStore
	// publish sends results, and returns once the server has them.
	publish func(ctx context.Context, msgs []*nats.Msg) error
	// behind is how far the server's clock has fallen behind the engine's, in nanoseconds.
	behind atomic.Int64
}

func (s *stores) lag() schedule.Instant { return schedule.Instant(s.behind.Load()) }

type journalWriter interface {
	Append(ctx context.Context, entries []journal.Entry) error
	Cut()
	Trim(ctx context.Context) error
}

type parkingStore interface {
	Write(ctx context.Context, routeID string, tagger parking.Tagger, msgs []*Message) ([]stored.Ref, error)
	WriteReplay(ctx context.Context, routeID string, msgs []*Message) ([]stored.Ref, error)
	Read(ctx context.Context, routeID string, refs []stored.Ref) ([]Message, error)
	Scan(ctx context.Context, routeID string, tagger parking.Tagger, visit func(stored.Record)) error
	ScanReplays(ctx context.Context, routeID string, after uint64, visit func(record uint64, msgs []Message)) error
	Delete(ctx context.Context, records []uint64) error
	Shrink(ctx context.Context, routeID string, tagger parking.Tagger, records []stored.Record) error
}

type letterStore interface {
	Put(ctx context.Context, letters []deadletter.Letter) []error
}

// memoryJournals keeps budgets through reloads where NATS cannot.
func memoryJournals() func(context.Context, string, func(journal.Entry)) (journalWriter, error) {
	var mu sync.Mutex
	all := map[string]*memoryJournal{}
	return func(_ context.Context, owner string, visit func(journal.Entry)) (journalWriter, error) {
		mu.Lock()
		defer mu.Unlock()
		if all[owner] == nil {
			all[owner] = &memoryJournal{}
		}
		for _, e := range all[owner].entries {
			visit(e)
		}
		return all[owner], nil
	}
}

type memoryJournal struct {
	entries []journal.Entry
	cut     int
}

func (j *memoryJournal) Append(_ context.Context, entries []journal.Entry) error {
	j.entries = append(j.entries, entries...)
	return nil
}

func (j *memoryJournal) Cut() { j.cut = len(j.entries) }

func (j *memoryJournal) Trim(context.Context) error {
	j.entries, j.cut = slices.Clone(j.entries[j.cut:]), 0
	return nil
}

// publishTo publishes results, and waits out a lost connection until ctx ends. A body that the server
// would refuse is cut short, and marked.
func publishTo(nc *nats.Conn) func(context.Context, []*nats.Msg) error {
	try := func(ctx context.Context, msgs []*nats.Msg) (refused, broken error) {
		for _, m := range msgs {
			if natsmsg.Size(m.Header, m.Data) > int(nc.MaxPayload()) {
				m.Header.Set("Shaper-Truncated", "true")
				m.Data = m.Data[:max(int(nc.MaxPayload())-natsmsg.Size(m.Header, nil), 0)]
			}
			if err := nc.PublishMsg(m); err != nil && !nc.IsConnected() {
				return refused, err
			} else if err != nil {
				refused = fmt.Errorf("%s: %w", m.Subject, err)
			}
		}
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		return refused, nc.FlushWithContext(ctx)
	}
	return func(ctx context.Context, msgs []*nats.Msg) error {
		for {
			refused, broken := try(ctx, msgs)
			if broken == nil || nc.IsClosed() || !timer.Sleep(ctx, 100*time.Millisecond) {
				return errors.Join(refused, broken)
			}
		}
	}
}

// memoryCallLogs lets a route restart without waiting for its calls, where NATS can keep no log of them.
func memoryCallLogs() func(routeID string) handover.Log {
	var logs sync.Map
	return func(routeID string) handover.Log {
		log, _ := logs.LoadOrStore(routeID, new(handover.MemoryLog))
		return log.(handover.Log)
	}
}
