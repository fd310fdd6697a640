package history

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

const (
	// Delay is how long an event may wait before a Writer stores it.
	Delay = 250 * time.Millisecond
	// largestRecord keeps a record from delaying a heartbeat on a slow link.
	largestRecord = 256 << 10
	// A segment ends at this many records, or at the bytes of two full ones.
	segmentRecords = 512

	// checkEvery is how often a busy Writer measures the storage, tries again after a fault, and reports
	// a gap that goes on.
	checkEvery = 10 * time.Second
	// deniedRetry is longer, since the server logs each refusal.
	deniedRetry = 5 * time.Minute
	// stopTimeout is how long a stop waits for the last writes.
	stopTimeout = time.Second
)

// Writer stores what its Recorder is given.
type Writer struct {
	space store.Space
	log   *zap.Logger

	// mu guards the Recorder, and limits.
	mu       sync.Locker
	recorder Recorder
	limits   Limits

	// The rest belongs to the goroutine in Run.
	stream store.Stream
	// applied is the limits that the stream was last given. It is nil until the stream is known to exist.
	applied *Limits
	segment *segment
	// problem is why nothing is being stored. The next check is not before checkAt.
	problem error
	checkAt time.Time
	// gap covers the events that are being lost now. It had gapStored events when it was last stored. If it has
	// grown since, it is stored again at gapDueAt.
	gap       Gap
	gapStored int
	gapDueAt  time.Time
}

// NewWriter returns a Writer whose Recorder is used under mu. It makes no request.
func NewWriter(space store.Space, limits Limits, mu sync.Locker, log *zap.Logger) *Writer {
	stream := streamOf(space)
	store.MayBeDenied(space.Subject("history", ""), space.API("STREAM.CREATE."+stream.Config.Name), space.API("STREAM.UPDATE."+stream.Config.Name),
		space.API("STREAM.INFO."+stream.Config.Name))
	w := &Writer{space: space, log: log, mu: mu, stream: stream}
	w.recorder = Recorder{recordSize: min(space.Room()-longestEvent, largestRecord), filled: make(chan struct{}, 1)}
	w.SetLimits(limits)
	return w
}

// Recorder returns what takes the Writer's events.
func (w *Writer) Recorder() *Recorder { return &w.recorder }

// SetLimits takes effect soon. The caller must not hold the lock that NewWriter was given.
func (w *Writer) SetLimits(limits Limits) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.limits, w.recorder.off = limits, limits.Off
	w.recorder.signal()
}

// Run stores events until ctx ends, and then those that are left.
func (w *Writer) Run(ctx context.Context) {
	writes, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer abort()
	context.AfterFunc(ctx, func() { time.AfterFunc(stopTimeout, abort) })
	for ctx.Err() == nil {
		// A gap is reported, and a fault looked at again, also if no more events come.
		var recheck <-chan time.Time
		if w.gap.Events > 0 || w.problem != nil {
			recheck = time.After(checkEvery)
		}
		select {
		case <-ctx.Done():
		case <-recheck:
		case <-w.recorder.filled:
		}
		began := time.Now()
		w.flush(writes)
		timer.Sleep(ctx, Delay-time.Since(began))
	}
	w.gapDueAt = time.Time{}
	w.flush(writes)
	w.endSegment(writes)
}

// flush stores what has been recorded, or else adds it to the gap.
func (w *Writer) flush(ctx context.Context) {
	w.mu.Lock()
	limits := w.limits
	records, skipped := w.recorder.take()
	w.mu.Unlock()

	if !limits.Off && (w.applied != nil && *w.applied != limits || time.Now().After(w.checkAt)) {
		w.setProblem(w.check(ctx, limits))
	}
	missing := w.gap.Events
	for i := range records {
		if w.problem == nil {
			w.setProblem(w.put(ctx, &records[i]))
		}
		if w.problem != nil {
			w.gap.extend(records[i].gap(w.problem.Error()))
		}
	}
	if skipped.events > 0 {
		if w.gap.Events == 0 {
			w.log.Warn("history cannot keep up, so a stretch of it is missing; the routes are not held back")
		}
		w.gap.extend(skipped.gap("NATS did not take it fast enough"))
	}
	w.reportGap(ctx, w.problem == nil && w.gap.Events == missing)
}

// check makes sure that there is a stream with these limits, and room for it.
func (w *Writer) check(ctx context.Context, limits Limits) (err error) {
	w.checkAt = time.Now().Add(checkEvery)
	if w.applied == nil || *w.applied != limits {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		w.applied = nil
		w.stream, err = ensureStream(ctx, w.space, limits)
		if err != nil {
			return err
		}
		w.applied = &limits
	}
	if freeRoom(ctx, w.stream, 1) == 0 {
		return errNoRoom
	}
	return nil
}

// setProblem logs when storing stops, and when it goes on.
func (w *Writer) setProblem(err error) {
	if err != nil {
		nc := w.space.Conn()
		if denial := store.ParseDenial(nc, nc.LastError()); denial != nil && denial.Expected && isUnanswered(err) {
			err, w.applied, w.checkAt = denial, nil, time.Now().Add(deniedRetry)
		} else if store.IsTransient(err) {
			w.checkAt = time.Now().Add(time.Second)
		}
	}
	if err != nil && w.problem == nil {
		w.log.Warn("history is not being kept; the routes are not held back", zap.Error(err))
	} else if err == nil && w.problem != nil {
		w.log.Info("history is being kept again")
	}
	w.problem = err
}

func isUnanswered(err error) bool {
	return errors.Is(err, nats.ErrTimeout) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

func (w *Writer) publish(ctx context.Context, data []byte, tokens ...string) error {
	subject := w.space.Subject(append([]string{"history"}, tokens...)...)
	return w.stream.Publish(ctx, []*nats.Msg{store.NewMsg(subject, data)})[0].Err
}

// put stores a record in the open segment.
func (w *Writer) put(ctx context.Context, r *record) error {
	if w.segment == nil {
		w.segment = &segment{id: rand.Text()[:12]}
	}
	// A record whose write fails may have been stored all the same, so the index covers it too.
	w.segment.add(r)
	err := w.publish(ctx, r.data, recordsToken, w.segment.id)
	if err == nil && (w.segment.records >= segmentRecords || w.segment.bytes >= 2*w.recorder.recordSize) {
		w.endSegment(ctx)
	}
	return err
}

func (w *Writer) endSegment(ctx context.Context) {
	if w.segment != nil && w.problem == nil {
		// A segment with no index is only slower to search.
		_ = w.publish(ctx, w.segment.encodeIndex(w.space.Room()), indexToken, w.segment.id)
	}
	w.segment = nil
}

// reportGap stores the gap when it begins, from time to time while it grows, and when it is over.
func (w *Writer) reportGap(ctx context.Context, over bool) {
	grown := w.gap.Events > w.gapStored && time.Now().After(w.gapDueAt)
	if w.gap.Events == 0 || w.applied == nil || !over && !grown {
		return
	}
	w.gapDueAt = time.Now().Add(checkEvery)
	if w.publish(ctx, w.gap.encode(), gapToken) != nil {
		return
	}
	w.gapStored = w.gap.Events
	if over {
		w.gap, w.gapStored, w.gapDueAt = Gap{}, 0, time.Time{}
	}
}

// encode writes the version, and then the fields in order, with times in Unix milliseconds.
func (g *Gap) encode() []byte {
	data := []byte{version}
	for _, n := range []int64{g.From.UnixMilli(), g.To.UnixMilli(), int64(g.Events)} {
		data = binary.AppendUvarint(data, uint64(n))
	}
	return store.AppendField(data, g.Why)
}

func decodeGap(data []byte) (Gap, error) {
	f := store.ReadFields(data, version)
	g := Gap{time.UnixMilli(int64(f.Uint())), time.UnixMilli(int64(f.Uint())), int(f.Uint()), f.Text()}
	return g, f.Err()
}
