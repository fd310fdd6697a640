package embedded

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/timer"
)

const (
	checkEvery = 250 * time.Millisecond
	// restartGap keeps a disk that is always nearly full from restarting the server without pause.
	restartGap = 5 * time.Second
	// repairTimeout is how long a fault other than a full disk may last before KeepWritable gives up.
	repairTimeout = time.Minute

	// The server is restarted only once this many bytes can be written, and this many files opened.
	probeBytes, probeFiles = 1 << 20, 32
)

// ErrDiskFull marks a Problem that only freeing disk space can mend: restarting the process cannot.
var ErrDiskFull = errors.New("the disk is full")

// Problem returns why the server cannot store anything just now, or nil.
func (s *Server) Problem() error {
	if problem := s.problem.Load(); problem != nil {
		return *problem
	}
	return nil
}

// KeepWritable repairs the server until ctx ends, which must be before Stop. After one failed write,
// nats-server refuses all writes to that stream until it is restarted, so KeepWritable restarts it as
// soon as the data folder can be written again. Clients reconnect to the same address.
//
// It waits for a full disk however long that takes. If another fault lasts a minute, it returns it.
func (s *Server) KeepWritable(ctx context.Context) error {
	for timer.Sleep(ctx, checkEvery) {
		fault := s.current.Load().writeFault()
		if fault == nil {
			continue
		}
		s.log.Error("the embedded server cannot write, and will be restarted once it can", zap.Error(fault))
		if err := s.repair(ctx, fault); err != nil || ctx.Err() != nil {
			return err
		}
		s.log.Info("the embedded server was restarted, and can write again")
		timer.Sleep(ctx, restartGap)
	}
	return nil
}

// repair returns nil once the server has been restarted, or ctx has ended.
func (s *Server) repair(ctx context.Context, fault error) error {
	for deadline := time.Now().Add(repairTimeout); ; {
		if errors.Is(fault, syscall.ENOSPC) || errors.Is(fault, syscall.EDQUOT) {
			fault, deadline = ErrDiskFull, time.Now().Add(repairTimeout)
		}
		problem := fmt.Errorf("the embedded server cannot write to %s: %w", s.folder.dir, fault)
		s.problem.Store(&problem)
		if time.Now().After(deadline) {
			return problem
		}
		if !timer.Sleep(ctx, checkEvery) {
			return nil
		}
		if fault = probe(s.folder.dir); fault == nil {
			fault = s.restart()
		}
		if fault == nil {
			s.problem.Store(nil)
			return nil
		}
	}
}

func (s *Server) restart() error {
	s.current.Load().stop()
	next, err := startInstance(s.config, s.options, s.log)
	if err != nil {
		return err
	}
	// A worker would take a stream that did not open for one that was deleted, and make it afresh.
	if unopened := next.unopenedStreams(); unopened > s.unopenedAtStart {
		next.stop()
		return fmt.Errorf("%d of its streams did not open", unopened)
	}
	s.current.Store(next)
	return s.announce()
}

// probe returns why a server could not work in dir: no room, no descriptors, or a failing disk.
func probe(dir string) error {
	path := filepath.Join(dir, probeFile)
	defer func() { _ = os.Remove(path) }()
	if err := os.WriteFile(path, make([]byte, probeBytes), 0o600); err != nil {
		return err
	}
	for range probeFiles {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close() // All must be open at once.
	}
	return nil
}
