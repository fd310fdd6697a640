package sinks

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/capture"
	"github.com/shaper/shaper/shaper"
)

// File appends a line of JSON for each message. A message is delivered once it is written and, in a
// regular file, synced. Routes may share a path, and the file may be rotated at any time.
//
// A write that fails is an outage. To survive a closed standard output, a program must ignore SIGPIPE.
type File struct {
	// Path is created if it is missing. "-", the default, is standard output.
	Path string
}

// writeSize is how many bytes of lines are collected before they are written.
const writeSize = 1 << 20

// pathLocks holds a *sync.Mutex for each path, since a pipe tears long writes that overlap.
var pathLocks sync.Map

// Validate reports the mistakes that can be found offline.
func (s File) Validate() error {
	if strings.HasSuffix(filepath.ToSlash(s.Path), "/") {
		return errors.New("path: it names a folder, and must name a file")
	}
	return nil
}

// Open implements shaper.Sink.
func (s File) Open(ctx context.Context, _ shaper.Env, done func(...*shaper.Call)) (shaper.Sender, error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	sender := &fileSender{ctx: ctx, done: done, entries: newQueue[fileEntry]()}
	if s.Path == "" || s.Path == "-" {
		sender.out.stream = os.Stdout
	} else {
		sender.out.path = filepath.Clean(s.Path)
	}
	sender.running.Go(func() { sender.entries.each(sender.write) })
	return sender, nil
}

// fileSender writes on a goroutine of its own, so a file that blocks holds up only the routes that use it.
type fileSender struct {
	ctx     context.Context
	done    func(...*shaper.Call)
	entries *queue[fileEntry]
	running sync.WaitGroup
	out     output
	lines   []byte
}

// fileEntry is a call, and the time for its line: when the limits released it, however slow the disk is.
type fileEntry struct {
	call *shaper.Call
	at   time.Time
}

func (s *fileSender) Traits() shaper.Traits { return shaper.Traits{Concurrency: 4096} }

func (s *fileSender) Check(*shaper.Message) error { return nil }

func (s *fileSender) Send(calls []*shaper.Call) {
	now := time.Now()
	for _, call := range calls {
		s.entries.put(fileEntry{call, now})
	}
}

func (s *fileSender) write(entries []fileEntry) {
	var calls []*shaper.Call
	for i, e := range entries {
		calls, s.lines = append(calls, e.call), capture.Append(s.lines, e.at, e.call.Messages[0])
		if len(s.lines) >= writeSize || i == len(entries)-1 {
			answerAll(calls, s.flush(calls[0]))
			s.done(calls...)
			calls = calls[:0]
		}
	}
}

// flush writes the collected lines, and returns the answer for all of their calls.
func (s *fileSender) flush(first *shaper.Call) shaper.Answer {
	lines := s.lines
	s.lines = nil
	if s.ctx.Err() != nil || !first.Allowed() {
		return unsent
	}
	// A pipe that nobody reads blocks for ever, and must not hold up a shutdown.
	written := make(chan error, 1)
	go func() { written <- s.out.append(lines) }()
	select {
	case <-s.ctx.Done():
		return unsent
	case err := <-written:
		s.lines = lines[:0]
		if err != nil {
			return shaper.Answer{Outcome: shaper.Outage, WholeRoute: true, Detail: err.Error()}
		}
		return shaper.Answer{Outcome: shaper.Delivered}
	}
}

func (s *fileSender) Close() error {
	s.entries.close()
	s.running.Wait()
	if !s.out.mu.TryLock() {
		return nil // An abandoned write still has the file.
	}
	defer s.out.mu.Unlock()
	return s.out.closeLocked()
}

// output is where lines go. An empty path means standard output.
type output struct {
	path string
	// mu is held for a whole write, which may never end.
	mu sync.Mutex
	// stream is a pipe or a device, which stays open. A regular file is opened for each write, which
	// follows its rotation and costs little beside the sync.
	stream *os.File
}

func (o *output) append(lines []byte) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	lock, _ := pathLocks.LoadOrStore(o.path, new(sync.Mutex))
	lock.(*sync.Mutex).Lock()
	defer lock.(*sync.Mutex).Unlock()

	if o.stream == nil {
		file, err := os.OpenFile(o.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			return errors.Join(appendAndSync(file, info.Size(), lines), file.Close())
		}
		o.stream = file
	}
	_, err := o.stream.Write(lines)
	if err != nil {
		return errors.Join(err, o.closeLocked())
	}
	return nil
}

func (o *output) closeLocked() error {
	if o.path == "" || o.stream == nil {
		return nil
	}
	file := o.stream
	o.stream = nil
	return file.Close()
}

func appendAndSync(file *os.File, size int64, lines []byte) error {
	if endsMidLine(file.Name(), size) { // A crash or a full disk must not spoil the next line too.
		lines = append([]byte("\n"), lines...)
	}
	if _, err := file.Write(lines); err != nil {
		return err
	}
	return file.Sync()
}

func endsMidLine(path string, size int64) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var last [1]byte
	_, err = file.ReadAt(last[:], size-1)
	return err == nil && last[0] != '\n'
}
