package send

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/embedded"
	"github.com/shaper/shaper/internal/store"
)

// StateDir returns the folder that belongs to an output file.
func StateDir(outputPath string) string { return outputPath + ".shaper" }

// Resumable reports whether a job can resume from this output: it is a regular file, or will be one.
func Resumable(outputPath string) bool {
	info, err := os.Stat(outputPath)
	return outputPath != "" && (err != nil || info.Mode().IsRegular())
}

// state is a job's folder, and the private server that keeps its data there. The server's lock keeps a second job
// out.
type state struct {
	dir        string
	outputPath string
	// discard says that the folder holds nothing that a later run needs.
	discard bool
	server  *embedded.Server
	files   []*os.File
}

func openState(outputPath string) (s *state, err error) {
	s = &state{dir: StateDir(outputPath), outputPath: outputPath, discard: true}
	if Resumable(outputPath) {
		err = s.makeDir()
	} else {
		s.dir, err = os.MkdirTemp("", "shaper-send-")
	}
	if err != nil {
		return nil, err
	}
	s.server, err = embedded.StartPrivate(config.Embedded{DataDir: filepath.Join(s.dir, "nats"), Sync: time.Second}, "")
	if _, locked := errors.AsType[*embedded.LockedError](err); locked {
		return nil, refuse("another shaper send is writing %s: wait for it to end, or stop it", outputPath)
	} else if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// makeDir creates the folder beside the output, unless an earlier run has.
func (s *state) makeDir() error {
	if _, err := os.Stat(s.dir); err == nil {
		s.discard = false
		return nil
	}
	if info, err := os.Stat(s.outputPath); err == nil && info.Size() > 0 {
		return refuse("%s exists, and there is no folder %s from which to resume it: remove the file, or name another with -o", s.outputPath, s.dir)
	}
	if err := os.Mkdir(s.dir, 0o700); err != nil {
		return refuse("cannot write beside %s: %w", s.outputPath, err)
	}
	return nil
}

// load compares the input with what an earlier run read, and opens the output.
func (s *state) load(ctx context.Context, from io.Reader, stdout io.Writer) (*input, *output, error) {
	manifestFile, err := s.open("manifest")
	if err != nil {
		return nil, nil, err
	}
	info, err := os.Stat(s.outputPath)
	if errors.Is(err, fs.ErrNotExist) { // Removing the output asks for a new job, with new idempotency keys.
		if err := manifestFile.Truncate(0); err != nil {
			return nil, nil, err
		}
	}
	spool, err := s.open("spool")
	if err != nil {
		return nil, nil, err
	}
	in, err := openInput(ctx, from, manifestFile, spool, info == nil || info.Size() == 0)
	if errors.Is(err, errChanged) {
		return nil, nil, refuse("%w, so the job cannot resume: restore the input, or start a new job with another -o", err)
	} else if err != nil {
		return nil, nil, err
	}
	out, err := openOutput(s.outputPath, stdout)
	s.discard = s.discard && (err != nil || !Resumable(s.outputPath))
	return in, out, err
}

// open opens a file of the folder for reading and writing, until the state is closed.
func (s *state) open(name string) (*os.File, error) {
	file, err := os.OpenFile(filepath.Join(s.dir, name), os.O_RDWR|os.O_CREATE, 0o600)
	if err == nil {
		s.files = append(s.files, file)
	}
	return file, err
}

// connect returns a new connection to the private server.
func (s *state) connect() (store.Space, error) {
	nc, err := nats.Connect("", append(s.server.ClientOptions(), nats.MaxReconnects(-1), nats.ReconnectBufSize(-1))...)
	if err != nil {
		return store.Space{}, fmt.Errorf("connecting to the job's own NATS server: %w", err)
	}
	js, err := store.JetStream(nc, "")
	if err != nil {
		nc.Close()
		return store.Space{}, err
	}
	return store.NewSpace(js, "", 1), nil
}

// close reports no errors, since all that a later run needs has been written by now.
func (s *state) close() {
	for _, file := range s.files {
		_ = file.Close()
	}
	_ = os.Remove(filepath.Join(s.dir, "spool"))
	if s.server != nil {
		s.server.Stop()
	}
	if s.discard {
		_ = os.RemoveAll(s.dir)
	}
}
