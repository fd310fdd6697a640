// Package logging builds the worker's log from its file.
//
// Writing to the log never blocks, even if nobody reads it, and no line shows one of the file's
// secrets. Start at [New]. A [Mask] hides the same secrets in text that goes elsewhere.
package logging

import (
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/logqueue"
	"github.com/shaper/shaper/internal/term"
)

// Log is a logger whose level and secrets follow reloads.
type Log struct {
	*zap.Logger

	level zap.AtomicLevel
	mask  atomic.Pointer[Mask]
	queue *logqueue.Queue
	// unwritten counts the lines that the writer refused, as a closed pipe or a full disk does.
	unwritten atomic.Uint64
}

// New returns a Log that writes to w as the file says. Call Flush before the process exits.
func New(w io.Writer, file *config.File) *Log {
	l := &Log{level: zap.NewAtomicLevel()}
	l.SetLevel(file.Log.Level)
	l.Hide(file.Secrets)

	layout := zap.NewProductionEncoderConfig()
	layout.TimeKey, layout.EncodeTime = "time", zapcore.ISO8601TimeEncoder
	layout.EncodeDuration = zapcore.StringDurationEncoder
	encoder := zapcore.NewJSONEncoder(layout)
	clean := func(text string) string { return l.Mask().Text(text) }
	if file.Log.Format == "console" || file.Log.Format == "" && term.IsTerminal(w) {
		layout.EncodeTime, layout.EncodeLevel = zapcore.TimeEncoderOfLayout("15:04:05.000"), zapcore.CapitalLevelEncoder
		if term.StyleFor(w).On() {
			layout.EncodeLevel = zapcore.CapitalColorLevelEncoder
		}
		layout.ConsoleSeparator = "  "
		encoder = zapcore.NewConsoleEncoder(layout)
		clean = func(text string) string { return term.Safe(l.Mask().Text(text)) }
	}
	queued, queue := logqueue.New(zap.New(zapcore.NewCore(encoder, zapcore.AddSync(countingWriter{w, &l.unwritten}), l.level)))
	// Lines are cleaned before they are queued, while the secrets that they may hold are still known.
	l.Logger, l.queue = zap.New(cleanCore{queued.Core(), clean}), queue
	return l
}

// Flush waits until all lines are written, or for a second at most.
func (l *Log) Flush() { l.queue.Flush() }

// Dropped counts the lines that were lost because the log was unread, closed or full.
func (l *Log) Dropped() uint64 { return l.queue.Dropped() + l.unwritten.Load() }

// countingWriter counts the writes that fail.
type countingWriter struct {
	out    io.Writer
	failed *atomic.Uint64
}

func (w countingWriter) Write(line []byte) (int, error) {
	n, err := w.out.Write(line)
	if err != nil {
		w.failed.Add(1)
	}
	return n, err
}

// SetLevel takes a level that config has checked.
func (l *Log) SetLevel(level string) { _ = l.level.UnmarshalText([]byte(level)) }

// Hide replaces the secrets that are blanked.
func (l *Log) Hide(secrets ...[]string) {
	mask := NewMask(slices.Concat(secrets...))
	l.mask.Store(&mask)
}

// Mask returns the mask in force, for text that does not pass through the log.
func (l *Log) Mask() Mask { return *l.mask.Load() }

// cleanCore passes all text through clean before it is encoded, so that the encoding stays valid.
type cleanCore struct {
	zapcore.Core

	clean func(string) string
}

func (c cleanCore) With(fields []zap.Field) zapcore.Core {
	return cleanCore{c.Core.With(c.cleanFields(fields)), c.clean}
}

func (c cleanCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

func (c cleanCore) Write(entry zapcore.Entry, fields []zap.Field) error {
	entry.Message = c.clean(entry.Message)
	return c.Core.Write(entry, c.cleanFields(fields))
}

// cleanFields turns each field that needs cleaning, of whatever type, into a string.
func (c cleanCore) cleanFields(fields []zap.Field) []zap.Field {
	fields = slices.Clone(fields)
	for i, field := range fields {
		values := zapcore.NewMapObjectEncoder()
		field.AddTo(values)
		text := fmt.Sprintf("%+v", values.Fields[field.Key])
		if cleaned := c.clean(text); cleaned != text {
			fields[i] = zap.String(field.Key, cleaned)
		}
	}
	return fields
}
