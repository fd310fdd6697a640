package main

import (
	"bufio"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/shaper/shaper/internal/testkit"
)

//go:embed testdata/profiler.go
var profilerSource []byte

// buildWithProfiler builds a shaper into dir that has testdata/profiler.go added to its command.
func buildWithProfiler(ctx context.Context, dir string) (string, error) {
	command, err := testkit.Output(exec.CommandContext(ctx, "go", "list", "-f", "{{.Dir}}", testkit.Shaper.Package))
	if err != nil {
		return "", err
	}
	source, overlay := filepath.Join(dir, "profiler.go"), filepath.Join(dir, "overlay.json")
	text, err := json.Marshal(map[string]map[string]string{"Replace": {filepath.Join(command, "bench_profiler.go"): source}})
	if err := errors.Join(err, os.WriteFile(source, profilerSource, 0o600), os.WriteFile(overlay, text, 0o600)); err != nil {
		return "", err
	}
	return testkit.Shaper.BuildInto(dir, "-overlay", overlay)
}

// profiler starts and stops the profiles of a worker from buildWithProfiler.
type profiler struct {
	stdin  io.Writer
	stdout *bufio.Reader
}

// attachProfiler makes a worker that is yet to start write its profiles to files that begin with prefix.
func attachProfiler(cmd *exec.Cmd, prefix string) (*profiler, error) {
	cmd.Env = append(cmd.Env, "BENCH_PROFILE="+prefix)
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	return &profiler{stdin, bufio.NewReader(stdout)}, errors.Join(inErr, outErr)
}

// tell sends "start" or "stop", and waits until the worker has done so. A nil profiler does nothing.
func (p *profiler) tell(order string) error {
	if p == nil {
		return nil
	}
	if _, err := fmt.Fprintln(p.stdin, order); err != nil {
		return err
	}
	_, err := p.stdout.ReadString('\n')
	return err
}
