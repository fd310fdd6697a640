//go:build unix

package test

import (
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
)

func TestDemoWatchServesWhatItPrintsAndCleansUp(t *testing.T) {
	t.Parallel()
	temp := t.TempDir()
	demo := command("demo", "--watch")
	demo.Env = append(demo.Env, "TMPDIR="+temp)
	process := startProcess(t, demo)
	natstest.Until(t, "the demo to start", func() bool { return strings.Contains(process.Log(), "Ctrl-C") || !process.Running() })
	printed := process.Log()
	found := regexp.MustCompile(`(?s)Dashboard +(\S+).*shaper status -c (\S+)`).FindStringSubmatch(printed)
	if found == nil {
		t.Fatalf("it printed:\n%s", printed)
	}

	page, err := http.Get(found[1])
	must(t, err)
	if must(t, page.Body.Close()); page.StatusCode != http.StatusOK {
		t.Errorf("the dashboard answered %s", page.Status)
	}
	natstest.Until(t, "all three routes have delivered", func() bool {
		status, _ := command("status", "-c", found[2], "--json").Output()
		return len(regexp.MustCompile(`"delivered":[1-9]`).FindAll(status, -1)) == 3
	})

	must(t, process.Signal(syscall.SIGINT))
	if status, err := process.Wait(); status != 0 || err != nil {
		t.Fatalf("the demo exited with %d: %v", status, err)
	}
	if left, _ := os.ReadDir(temp); len(left) > 0 {
		t.Errorf("it left %v", left)
	}
}
