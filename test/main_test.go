package test

import (
	"flag"
	"log"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/testkit"
)

// binary is the shaper under test.
var binary string

func TestMain(m *testing.M) {
	// These tests mostly wait, so more can run at once than there are cores. -parallel overrides it.
	_ = flag.Set("test.parallel", "8")
	var flags []string
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		flags = append(flags, "-race", "-pgo=off")
	}
	var err error
	if binary, err = testkit.Shaper.Build(flags...); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

// raceOptions make a race end the process, and spare it a second's sleep at each exit.
const raceOptions = "GORACE=halt_on_error=1 atexit_sleep_ms=0"

// command prepares a run of the binary.
func command(args ...string) *exec.Cmd {
	cmd := testkit.Command(binary, args...)
	cmd.Env = append(cmd.Env, raceOptions)
	return cmd
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantContains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("missing %q in:\n%s", part, text)
		}
	}
}
