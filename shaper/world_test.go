package shaper

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/handover"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
)

// world is what outlasts a worker in these tests: sources and stores, in memory and on virtual time.
type world struct {
	mu       sync.Mutex
	streams  map[string]*stream
	journals map[string]*memoryJournal
	callLogs func(routeID string) handover.Log
	records  map[uint64]record
	last     uint64
	letters  []deadletter.Letter
	results  []*nats.Msg
	full     bool // parking is refused
	// noLetters refuses dead letters.
	noLetters atomic.Bool
	// noCallLog refuses to list calls for the next run.
	noCallLog atomic.Bool

	life *life
}

// holdings counts what the world holds, and can be asked while a worker runs.
type holdings struct{ written, records, unacked int }

func (w *world) holdings() holdings {
	w.mu.Lock()
	defer w.mu.Unlock()
	return holdings{int(w.last), len(w.records), len(w.streams["in"].unacked)}
}

type record struct {
	route  string
	replay bool
	msgs   []Message
}

// life is one worker's access to the world. Once it has crashed, nothing that it does has effect.
type life struct {
	*world
	// writesLeft counts down to a crash, if it is above zero.
	writesLeft int
	crashed    chan struct{}
	crashedAt  time.Time
}

var errCrashed = errors.New("crashed")

// write takes a moment, as NATS would, and then runs change unless the worker crashes first.
func (l *life) write(change func()) error {
	time.Sleep(300 * time.Microsecond)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.writesLeft--; l.writesLeft == 0 {
		l.crashedAt = time.Now()
		close(l.crashed)
	}
	if !l.alive() {
		return errCrashed
	}
	change()
	return nil
}

func (l *life) alive() bool {
	select {
	case <-l.crashed:
		return false
	default:
		return true
	}
}

func (l *life) stores() *stores {
	return &stores{
		parking: l, deadLetters: l,
		callLog: func(routeID string) handover.Log { return lifeCallLog{l.callLogs(routeID), l} },
		loadJournal: func(_ context.Context, owner string, visit func(journal.Entry)) (w journalWriter, err error) {
			return w, l.write(func() {
				if l.journals[owner] == nil {
					l.journals[owner] = &memoryJournal{}
				}
				for _, e := range l.journals[owner].entries {
					visit(e)
				}
				w = lifeJournal{l, l.journals[owner]}
			})
		},
		publish: func(_ context.Context, msgs []*nats.Msg) error {
			return l.write(func() { l.results = append(l.results, msgs...) })
		},
	}
}

type lifeCallLog struct {
	handover.Log
	life *life
}

func (c lifeCallLog) Append(ctx context.Context, record []byte) error {
	if c.life.noCallLog.Load() {
		return errors.New("no room")
	}
	return c.life.write(func() { _ = c.Log.Append(ctx, record) })
}

func (c lifeCallLog) Trim(ctx context.Context, last uint64) error {
	return c.life.write(func() { _ = c.Log.Trim(ctx, last) })
}

type lifeJournal struct {
	life *life
	*memoryJournal
}

// Append stores half at a time, so that a crash can come between.
func (j lifeJournal) Append(ctx context.Context, entries []journal.Entry) (err error) {
	for _, half := range [][]journal.Entry{entries[:len(entries)/2], entries[len(entries)/2:]} {
		err = j.life.write(func() { _ = j.memoryJournal.Append(ctx, half) })
	}
	return err
}

func (j lifeJournal) Cut() { _ = j.life.write(j.memoryJournal.Cut) }

func (j lifeJournal) Trim(ctx context.Context) error {
	return j.life.write(func() { _ = j.memoryJournal.Trim(ctx) })
}

func (l *life) Put(_ context.Context, letters []deadletter.Letter) []error {
	if l.noLetters.Load() {
		time.Sleep(ms)
		return slices.Repeat([]error{errors.New("no room")}, len(letters))
	}
	if err := l.write(func() { l.letters = append(l.letters, letters...) }); err != nil {
		return slices.Repeat([]error{err}, len(letters))
	}
	return nil
}

func (l *life) Write(_ context.Context, route string, _ parking.Tagger, msgs []*Message) ([]stored.Ref, error) {
	return l.park(record{route: route}, msgs)
}

func (l *life) WriteReplay(_ context.Context, route string, msgs []*Message) ([]stored.Ref, error) {
	return l.park(record{route: route, replay: true}, msgs)
}

func (l *life) park(kind record, msgs []*Message) ([]stored.Ref, error) {
	refs := make([]stored.Ref, len(msgs))
	if l.full {
		return refs, errors.New("no room")
	}
	const perRecord = 16
	for from := 0; from < len(msgs); from += perRecord {
		err := l.write(func() {
			l.last++
			r := kind
			for i, m := range msgs[from:min(from+perRecord, len(msgs))] {
				r.msgs = append(r.msgs, Message{Subject: m.Subject, Header: m.Header, Body: m.Body, Published: m.Published, Sequence: m.Sequence})
				refs[from+i] = stored.NewRef(l.last, i)
			}
			l.records[l.last] = r
		})
		if err != nil {
			return refs, err
		}
	}
	return refs, nil
}

func (l *life) Read(_ context.Context, _ string, refs []stored.Ref) (msgs []Message, err error) {
	err = l.write(func() {
		for _, ref := range refs {
			msgs = append(msgs, l.records[ref.Record()].msgs[ref.Index()])
		}
	})
	return msgs, err
}

func (l *life) Scan(_ context.Context, route string, tagger parking.Tagger, visit func(stored.Record)) error {
	var records map[uint64]record
	err := l.write(func() { records = maps.Clone(l.records) })
	for _, sequence := range slices.Sorted(maps.Keys(records)) {
		if records[sequence].route == route {
			visit(parking.RecordOf(sequence, slices.Clone(records[sequence].msgs), tagger))
		}
	}
	return err
}

func (l *life) ScanReplays(context.Context, string, uint64, func(uint64, []Message)) error {
	return errors.ErrUnsupported // only the worker's poll asks, and these tests have none
}

// Shrink only takes its time, since no test here measures space.
func (l *life) Shrink(context.Context, string, parking.Tagger, []stored.Record) error {
	return l.write(func() {})
}

func (l *life) Delete(_ context.Context, records []uint64) error {
	return l.write(func() {
		for _, sequence := range records {
			delete(l.records, sequence)
		}
	})
}

// stream is a Source. It keeps what has no ack, and gives that to the next reader first.
type stream struct {
	world    *world
	memory   int64
	ackDelay time.Duration

	msgs    []Message
	next    int // the first that was never read
	unacked map[uint64]bool
	news    chan struct{}
}

// smallWindow makes a few hundred messages enough to need parking.
const smallWindow = 64

func (w *world) stream(name string) *stream {
	if w.streams[name] == nil {
		w.streams[name] = &stream{world: w, unacked: map[uint64]bool{}, news: make(chan struct{}, 1)}
	}
	return w.streams[name]
}

func (s *stream) publish(subject string, n int) {
	s.world.mu.Lock()
	defer s.world.mu.Unlock()
	for range n {
		s.msgs = append(s.msgs, Message{Subject: subject, Sequence: uint64(len(s.msgs) + 1), Published: time.Now()})
	}
	signal(s.news)
}

func (s *stream) Prepare(context.Context, Env) error { return nil }
func (s *stream) MemoryLimit() int64                 { return s.memory }

func (s *stream) Open(_ context.Context, _ Env, mark []byte) (Reader, error) {
	s.world.mu.Lock()
	defer s.world.mu.Unlock()
	for acked := (stored.Reader{Rest: mark}); len(acked.Rest) > 0; {
		delete(s.unacked, uint64(acked.Int()))
	}
	return &streamReader{stream: s, life: s.world.life, stopped: make(chan struct{}), acked: map[uint64]bool{}}, nil
}

type streamReader struct {
	*stream
	life    *life
	begun   bool
	stop    sync.Once
	stopped chan struct{}
	acking  sync.WaitGroup
	acked   map[uint64]bool // the sequences that Ack has been given
}

func (r *streamReader) isFull() bool { return r.memory == 0 && len(r.unacked) >= smallWindow }

func (r *streamReader) Read(ctx context.Context, buf []Message) ([]Message, error) {
	for had := len(buf); ; {
		r.world.mu.Lock()
		first := !r.begun
		if r.begun = true; first && r.memory == 0 {
			for _, sequence := range slices.Sorted(maps.Keys(r.unacked)) {
				buf = append(buf, r.msgs[sequence-1])
			}
		}
		for ; !first && r.next < len(r.msgs) && !r.isFull() && r.life.alive(); r.next++ {
			buf = append(buf, r.msgs[r.next])
			r.unacked[r.msgs[r.next].Sequence] = true
		}
		r.world.mu.Unlock()
		if first || len(buf) > had {
			return buf, nil
		}
		select {
		case <-r.news:
		case <-r.stopped:
			return buf, io.EOF
		case <-ctx.Done():
			return buf, ctx.Err()
		}
	}
}

func (r *streamReader) Ack(sequences []uint64) {
	if len(sequences) == 0 {
		return
	}
	sequences = slices.Clone(sequences)
	r.world.mu.Lock()
	for _, sequence := range sequences {
		r.acked[sequence] = true
	}
	r.world.mu.Unlock()
	// Acks may be stored out of order, so a crash can lose an early one and keep a later one.
	delay := time.Duration(sequences[0]%3) * r.ackDelay
	r.acking.Go(func() {
		time.Sleep(delay)
		_ = r.life.write(func() {
			for _, sequence := range sequences {
				delete(r.unacked, sequence)
			}
			signal(r.news)
		})
	})
}

func (r *streamReader) State() SourceState {
	r.world.mu.Lock()
	defer r.world.mu.Unlock()
	return SourceState{Pending: int64(len(r.msgs) - r.next), Full: r.isFull()}
}

func (r *streamReader) SetWindow(int) {}
func (r *streamReader) Stop()         { r.stop.Do(func() { close(r.stopped) }) }

// Mark lists the acks that have not yet been stored, as the real source's does.
func (r *streamReader) Mark() (mark []byte) {
	r.world.mu.Lock()
	defer r.world.mu.Unlock()
	maps.DeleteFunc(r.acked, func(sequence uint64, _ bool) bool { return !r.unacked[sequence] })
	for _, sequence := range slices.Sorted(maps.Keys(r.acked)) {
		mark = stored.AppendInts(mark, int64(sequence))
	}
	return mark
}

func (r *streamReader) Close(context.Context) error {
	r.acking.Wait()
	return nil
}
