// Package logqueue keeps a slow or unread log from holding up the code that writes to it.
//
// A logger from [New] never blocks: it queues each line, and a goroutine writes the lines in order.
// While the queue is full, lines are dropped and counted, and the log says how many once it moves again.
package logqueue

import (
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const (
	// capacity is the most lines that wait.
	capacity = 4096
	// flushTimeout is the longest that Flush waits for a log that does not move.
	flushTimeout = time.Second
)

// Queue holds the lines that have not been written yet. It has a goroutine only while it holds some.
type Queue struct {
	out     zapcore.Core
	dropped atomic.Uint64

	mu         sync.Mutex
	lines      []line
	unreported uint64        // lines dropped since the log last said so
	drained    chan struct{} // closed when the writing goroutine ends; nil while there is none
}

type line struct {
	out    zapcore.Core
	entry  zapcore.Entry
	fields []zap.Field
}

// New returns a logger that writes to log through a Queue. Fields are encoded later, so a caller must
// not change a slice or struct after logging it.
func New(log *zap.Logger) (*zap.Logger, *Queue) {
	q := &Queue{out: log.Core()}
	return log.WithOptions(zap.WrapCore(func(out zapcore.Core) zapcore.Core { return core{out, q} })), q
}

// Dropped counts the lines for which the queue had no room.
func (q *Queue) Dropped() uint64 { return q.dropped.Load() }

// Flush waits until the queued lines are written, or for a second at most.
func (q *Queue) Flush() {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained == nil {
		return
	}
	select {
	case <-drained:
	case <-time.After(flushTimeout):
	}
}

func (q *Queue) add(l line) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) >= capacity {
		q.unreported++
		q.dropped.Add(1)
		return
	}
	q.lines = append(q.lines, l)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
}

func (q *Queue) drain() {
	for lines := q.take(); len(lines) > 0; lines = q.take() {
		for _, l := range lines {
			l.out.Check(l.entry, nil).Write(l.fields...)
		}
	}
}

// take empties the queue. If it returns nothing, the writing goroutine must end.
func (q *Queue) take() []line {
	q.mu.Lock()
	defer q.mu.Unlock()
	lines := q.lines
	if q.unreported > 0 {
		notice := zapcore.Entry{Level: zap.ErrorLevel, Time: time.Now(), Message: "log lines were dropped, since the log was not being read"}
		lines = append(lines, line{q.out, notice, []zap.Field{zap.Uint64("lines", q.unreported)}})
	}
	q.lines, q.unreported = nil, 0
	if len(lines) == 0 {
		close(q.drained)
		q.drained = nil
	}
	return lines
}

// core puts in the queue what the embedded Core is to write.
type core struct {
	zapcore.Core

	queue *Queue
}

func (c core) With(fields []zap.Field) zapcore.Core { return core{c.Core.With(fields), c.queue} }

func (c core) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

func (c core) Write(entry zapcore.Entry, fields []zap.Field) error {
	c.queue.add(line{c.Core, entry, fields})
	return nil
}

func (c core) Sync() error {
	c.queue.Flush()
	return nil
}
