package testkit

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/gofrs/flock"
)

// Program is a main package that tests run.
type Program struct{ Name, Package string }

// The programs that most tests need. The server is the version that go.mod names.
var (
	Shaper     = Program{"shaper", "github.com/shaper/shaper/cmd/shaper"}
	NATSServer = Program{"nats-server", "github.com/nats-io/nats-server/v2"}
)

// Build returns the path of an up-to-date binary. Linking takes seconds of CPU, so all tests of one
// checkout share a binary in the user's cache folder, and "go build" leaves that binary alone while
// its sources are unchanged. A long run that must not see later changes should take a copy.
func (p Program) Build(flags ...string) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	goMod, err := Output(exec.Command("go", "env", "GOMOD"))
	if err != nil {
		return "", err
	}
	variant := sha256.Sum256(fmt.Append(nil, goMod, flags))
	dir := filepath.Join(cache, "shaper-test", fmt.Sprintf("%x", variant[:8]))
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	// "go test" runs packages side by side, and only the first of them should link.
	lock := flock.New(filepath.Join(dir, p.Name+".lock"))
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer lock.Close()
	return p.BuildInto(dir, flags...)
}

// BuildInto builds a binary that is not shared, and returns its path.
func (p Program) BuildInto(dir string, flags ...string) (string, error) {
	binary := filepath.Join(dir, p.Name)
	if runtime.GOOS == "windows" {
		binary += ".exe"
	}
	args := append([]string{"build", "-o", binary}, flags...)
	_, err := Output(exec.Command("go", append(args, p.Package)...))
	return binary, err
}

// Output runs cmd, and returns its stdout without the space around it. An error includes its stderr.
func Output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}
