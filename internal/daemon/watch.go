package daemon

import (
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/config"
)

const (
	pollEvery = 200 * time.Millisecond
	// stillFor is how long files must stay unchanged to be trusted. Half a file can be valid, and
	// lack a limit.
	stillFor = time.Second
	// overdueAfter is how long the files that the main file reads may put a reload off by changing.
	overdueAfter = 2 * time.Second
	// maxFileBytes is how much of each file is compared: more than package config accepts.
	maxFileBytes = 32 << 20
)

// errChanging says that a load may have seen half a change.
var errChanging = errors.New("the files are still changing")

type digest [sha256.Size]byte

var emptyDigest digest = sha256.Sum256(nil)

// watch notices changes to the main file and to the files that it reads. It compares contents, found by path,
// so it works however a file is replaced and on any file system.
type watch struct {
	paths  []string // the main file comes first
	seen   []digest // at the last poll
	loaded []digest // at the last load, good or bad

	mainChangedAt, anyChangedAt time.Time
	// pendingSince is the time of the first change that has not been loaded. It is zero if there is none.
	pendingSince time.Time
}

// newWatch loads the file for the first time.
func newWatch(path string) (*watch, *config.File, error) {
	before := digests([]string{path})
	file, err := config.Load(path, config.Options{})
	if err != nil {
		return nil, nil, err
	}
	seen := slices.Concat(before, digests(file.Files))
	return &watch{paths: append([]string{path}, file.Files...), seen: seen, loaded: seen}, file, nil
}

// poll reports whether the files differ from those last loaded, and whether they can be trusted to be
// whole.
func (w *watch) poll(now time.Time) (changed, whole bool) {
	if current := digests(w.paths); !slices.Equal(current, w.seen) {
		if current[0] != w.seen[0] {
			w.mainChangedAt = now
		}
		w.seen, w.anyChangedAt = current, now
	}
	changed = !slices.Equal(w.seen, w.loaded)
	if changed && w.pendingSince.IsZero() {
		w.pendingSince = now
	}
	if now.Sub(w.anyChangedAt) >= stillFor {
		if !changed {
			w.pendingSince = time.Time{}
		}
		return changed, true
	}
	return changed, changed && w.overdue(now)
}

// overdue reports whether to reload although a file has just changed. Among many tokens that rotate,
// there may never be a still second. The main file must be still even so, and a file that has just
// been emptied is about to be written. A poll that saw no change is preferred, for a while.
func (w *watch) overdue(now time.Time) bool {
	for i, sum := range w.seen {
		if sum == emptyDigest && (i >= len(w.loaded) || w.loaded[i] != sum) {
			return false
		}
	}
	waited := now.Sub(w.pendingSince)
	return now.Sub(w.mainChangedAt) >= stillFor && (waited >= 2*overdueAfter || waited >= overdueAfter && now.After(w.anyChangedAt))
}

// load returns the file as the last poll saw it. If it has changed since, or reads files that were
// not being watched, the error is errChanging, and a later poll reports a change.
func (w *watch) load() (*config.File, error) {
	file, err := config.Load(w.paths[0], config.Options{})
	if bad, ok := errors.AsType[*config.Error](err); ok {
		w.paths = append(w.paths[:1], bad.Files...)
	} else if err == nil {
		w.paths = append(w.paths[:1], file.Files...)
	}
	if !slices.Equal(digests(w.paths), w.seen) {
		w.loaded = nil
		return nil, errChanging
	}
	w.loaded, w.pendingSince = w.seen, time.Time{}
	return file, err
}

// digests gives the zero digest for what cannot be read, and for a pipe, which reading would drain.
func digests(paths []string) []digest {
	sums := make([]digest, len(paths))
	for i, path := range paths {
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			continue
		}
		if file, err := os.Open(path); err == nil {
			text, _ := io.ReadAll(io.LimitReader(file, maxFileBytes)) // a short read is a change like any other
			_ = file.Close()
			sums[i] = sha256.Sum256(text)
		}
	}
	return sums
}
