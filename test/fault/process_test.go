//go:build linux

package fault

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// node is a worker or a server, which can be started again and again. All its runs write to one log.
type node struct {
	*testkit.Process
	name    string
	logPath string
	command func() *exec.Cmd
}

func startNode(t *testing.T, dir, name string, command func() *exec.Cmd) *node {
	t.Helper()
	n := &node{name: name, logPath: filepath.Join(dir, name+".log"), command: command}
	natstest.Must(t, os.WriteFile(n.logPath, nil, 0o600), n.start())
	t.Cleanup(func() { n.Kill() })
	return n
}

func (n *node) start() error {
	process, err := testkit.StartProcess(n.command(), n.logPath)
	if err == nil {
		n.Process = process
	}
	return err
}

// end sends a signal and waits for the process, which must die of the signal or exit with 0. A
// process that has only just started may die of SIGTERM too.
func (n *node) end(signal syscall.Signal) error {
	if err := n.Signal(signal); err != nil {
		return fmt.Errorf("%w; its log ends:\n%s", err, n.LogTail())
	}
	status, err := n.Wait()
	if status > 0 {
		return fmt.Errorf("%s exited with %d after the signal %q; its log ends:\n%s", n.name, status, signal, n.LogTail())
	}
	return err
}

// freeze returns once every thread of the process has stopped.
func (n *node) freeze() error {
	if err := n.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	return unix.Waitid(unix.P_PID, n.PID(), new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
}

func (n *node) thaw() error { return n.Signal(syscall.SIGCONT) }

// ownCopy builds a program and copies it, so that a later build cannot change it in mid-run.
func ownCopy(t *testing.T, program testkit.Program) string {
	t.Helper()
	shared, err := program.Build()
	natstest.Must(t, err)
	binary, err := os.ReadFile(shared)
	path := filepath.Join(t.TempDir(), program.Name)
	natstest.Must(t, err, os.WriteFile(path, binary, 0o700))
	return path
}

func buildWorker(t *testing.T) string {
	t.Helper()
	if !*noLeaseCheck {
		return ownCopy(t, testkit.Shaper)
	}
	binary, err := testkit.Shaper.BuildInto(t.TempDir(), withoutLeaseCheck(t))
	natstest.Must(t, err)
	return binary
}

// withoutLeaseCheck returns the build flag that makes a worker believe its leases are always valid.
func withoutLeaseCheck(t *testing.T) string {
	t.Helper()
	const check = "func (m *Member) Valid() bool {"
	path, err := filepath.Abs("../../internal/store/lease/member.go")
	natstest.Must(t, err)
	source, err := os.ReadFile(path)
	natstest.Must(t, err)
	if !strings.Contains(string(source), check) {
		t.Fatalf("%s has no %q", path, check)
	}
	changed, overlay := filepath.Join(t.TempDir(), "member.go"), filepath.Join(t.TempDir(), "overlay.json")
	natstest.Must(t, os.WriteFile(changed, []byte(strings.Replace(string(source), check, check+" return true;", 1)), 0o600))
	replace, err := json.Marshal(map[string]map[string]string{"Replace": {path: changed}})
	natstest.Must(t, err)
	natstest.Must(t, os.WriteFile(overlay, replace, 0o600))
	return "-overlay=" + overlay
}
