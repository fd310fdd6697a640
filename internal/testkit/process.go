package testkit

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// exitTimeout bounds the wait for a process to end. It is long, because a slow machine is no fault.
const exitTimeout = time.Minute

// Command prepares a program, with none of the environment variables that could point it at a real
// server. On Linux the program dies with its parent, since a test that times out runs no cleanup.
func Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "NATS_") || strings.HasPrefix(variable, "SHAPER_")
	})
	cmd.SysProcAttr = dieWithParent()
	return cmd
}

// Process is one run of a program. Whoever starts it must see that it ends, for example with Kill.
type Process struct {
	cmd     *exec.Cmd
	logPath string
	exited  chan struct{}
}

// StartProcess starts cmd. Its stdout and stderr are appended to the file at logPath, unless cmd
// already sends them elsewhere.
func StartProcess(cmd *exec.Cmd, logPath string) (*Process, error) {
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = cmp.Or[io.Writer](cmd.Stdout, log), cmp.Or[io.Writer](cmd.Stderr, log)
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{cmd: cmd, logPath: logPath, exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Process.Wait reports the exit status.
		close(p.exited)
	}()
	return p, nil
}

// PID returns the system's number for the process.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// String returns the program's name and the PID.
func (p *Process) String() string { return fmt.Sprint(filepath.Base(p.cmd.Path), " ", p.PID()) }

// Exited returns a channel that is closed once the process has ended.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Running reports whether the process has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Signal sends a signal. It fails if the process has already ended, and says how it ended.
func (p *Process) Signal(signal os.Signal) error {
	err := p.cmd.Process.Signal(signal)
	if errors.Is(err, os.ErrProcessDone) {
		<-p.exited
		return fmt.Errorf("%v ended by itself: %v", p, p.cmd.ProcessState)
	}
	return err
}

// Wait returns the exit status, which is -1 if a signal ended the process.
func (p *Process) Wait() (int, error) {
	select {
	case <-p.exited:
		return p.cmd.ProcessState.ExitCode(), nil
	case <-time.After(exitTimeout):
		return 0, fmt.Errorf("%v did not end within %v", p, exitTimeout)
	}
}

// Stop sends SIGTERM, and fails unless the process then exits with 0.
func (p *Process) Stop() error {
	if err := p.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	status, err := p.Wait()
	if status != 0 {
		return fmt.Errorf("%v did not stop cleanly after SIGTERM: %v", p, p.cmd.ProcessState)
	}
	return err
}

// Kill ends the process if it is still running, and waits until it is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// Log returns all that is in the log file.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.logPath) // A log that is gone reads as empty.
	return string(text)
}

// LogTail returns the end of the log, for an error message.
func (p *Process) LogTail() string {
	text := p.Log()
	return text[max(len(text)-6000, 0):]
}
