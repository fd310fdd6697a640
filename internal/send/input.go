package send

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/shaper/shaper/internal/jsonstream"
)

// input is one pass over a job's items, each of which is checked against the manifest.
type input struct {
	values   *jsonstream.Reader
	manifest *manifest
	// total is the number of items in a file, and -1 for a pipe or a terminal.
	total int64
}

// item is one value of the input.
type item struct {
	// number counts from 1.
	number    int64
	body      []byte
	published time.Time
}

// openInput checks all that can be checked before anything is sent: the whole of a file, or as much of a
// pipe as an earlier run has read. With mayRestart, an input that differs starts the manifest afresh.
func openInput(ctx context.Context, from io.Reader, manifestFile, spool *os.File, mayRestart bool) (*input, error) {
	if err := spool.Truncate(0); err != nil {
		return nil, err
	}
	text := newRereader(from, spool)
	checked := make(chan error, 1)
	go func() { // A read from a pipe cannot be interrupted, but the job can.
		err := check(text, manifestFile)
		if errors.Is(err, errChanged) && mayRestart {
			if err = manifestFile.Truncate(0); err == nil {
				err = check(text, manifestFile)
			}
		}
		checked <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err := <-checked:
		if _, invalid := errors.AsType[*jsonstream.Error](err); invalid {
			return nil, &RefusedError{err}
		} else if err != nil {
			return nil, err
		}
	}
	in, err := newInput(text.fromStart(false), manifestFile)
	if err == nil && text.file != nil {
		in.total = in.manifest.length
	}
	return in, err
}

func newInput(text io.Reader, manifestFile *os.File) (*input, error) {
	m, err := readManifest(manifestFile)
	return &input{values: jsonstream.NewReader(text, MaxItem), manifest: m, total: -1}, err
}

// check reads the input once without sending anything. Only a file's manifest is sealed, because a pipe also ends
// when the program that feeds it is interrupted.
func check(text *rereader, manifestFile *os.File) error {
	in, err := newInput(text.fromStart(true), manifestFile)
	if err != nil {
		return err
	}
	for m := in.manifest; text.file != nil || m.complete || m.position < m.length; {
		if _, err := in.next(); errors.Is(err, io.EOF) {
			return m.seal()
		} else if err != nil {
			return err
		}
	}
	return nil
}

// next returns the next item, or io.EOF after the last.
func (in *input) next() (item, error) {
	body, err := in.values.Next()
	if errors.Is(err, io.EOF) {
		if shorter := in.manifest.atEnd(); shorter != nil {
			return item{}, shorter
		}
	}
	if err != nil {
		return item{}, err
	}
	published, err := in.manifest.next(body)
	return item{in.manifest.position, body, published}, err
}

// cutShort returns ctx's error if the input is a pipe, whose end an interruption may have caused.
func (in *input) cutShort(ctx context.Context) error {
	if in.total < 0 {
		return ctx.Err()
	}
	return nil
}

// rereader reads an input from its start more than once. What is read from a pipe is kept in a spool file
// for that.
type rereader struct {
	// file is set if the input is a regular file, and start is then where reading began.
	file  *os.File
	start int64

	pipe  io.Reader
	spool *os.File
}

func newRereader(from io.Reader, spool *os.File) *rereader {
	if file, ok := from.(*os.File); ok {
		info, statErr := file.Stat()
		start, seekErr := file.Seek(0, io.SeekCurrent)
		if statErr == nil && seekErr == nil && info.Mode().IsRegular() {
			return &rereader{file: file, start: start}
		}
	}
	return &rereader{pipe: from, spool: spool}
}

// fromStart returns a reader of the whole input. again says that another such reader will follow.
func (r *rereader) fromStart(again bool) io.Reader {
	const toEnd = 1 << 62
	switch {
	case r.file != nil:
		return io.NewSectionReader(r.file, r.start, toEnd)
	case again:
		return io.MultiReader(io.NewSectionReader(r.spool, 0, toEnd), io.TeeReader(r.pipe, r.spool))
	}
	return io.MultiReader(io.NewSectionReader(r.spool, 0, toEnd), r.pipe)
}
