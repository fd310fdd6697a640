package natstest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/testkit"
)

// BinaryVariable names the environment variable that holds the path of a nats-server to test
// against, in place of the one that is linked in. Tests that need the linked one are then skipped.
const BinaryVariable = "SHAPER_TEST_NATS_SERVER"

// StartWithFile starts a server on a free port, with more lines for its configuration file.
func StartWithFile(t testing.TB, lines string) *Server {
	t.Helper()
	dir := t.TempDir()
	path := filepath.Join(dir, "nats.conf")
	text := fmt.Appendf(nil, "listen: 127.0.0.1:%d\njetstream { store_dir: %q }\n%s\n", testkit.Port(t), dir, lines)
	if err := os.WriteFile(path, text, 0o600); err != nil {
		t.Fatal(err)
	}
	options, err := server.ProcessConfigFile(path)
	if err != nil {
		t.Fatal(err)
	}
	options.NoSigs = true
	s := &Server{t: t, options: options, binary: os.Getenv(BinaryVariable)}
	t.Cleanup(s.Stop)
	s.Resume()
	return s
}

// ClientURL returns the URL to connect to.
func (s *Server) ClientURL() string {
	if s.binary == "" {
		return s.Server.ClientURL()
	}
	return fmt.Sprint("nats://127.0.0.1:", s.options.Port)
}

func (s *Server) startProcess() {
	s.t.Helper()
	var err error
	s.process, err = testkit.StartProcess(testkit.Command(s.binary, "-c", s.options.ConfigFile), s.options.ConfigFile+".log")
	Must(s.t, err)
	Until(s.t, s.binary+" to start", func() bool {
		nc, err := nats.Connect(s.ClientURL())
		nc.Close()
		return err == nil
	})
}

func (s *Server) stopProcess() {
	if s.process != nil {
		if s.process.Signal(os.Interrupt) == nil { // Windows has no such signal.
			_, _ = s.process.Wait()
		}
		s.process.Kill()
		s.process = nil
	}
}
