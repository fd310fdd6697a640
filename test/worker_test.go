package test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// worker is a file in a folder of its own, and the process that runs it. It can be started again
// after it has ended.
type worker struct {
	t    *testing.T
	dir  string
	path string
	// env is added to the environment of the worker and its commands. The variables that it starts
	// with keep both listeners on free ports, whatever the file says.
	env []string

	process *testkit.Process // the latest run
}

// newWorker writes the file, and starts nothing.
func newWorker(t *testing.T, file string) *worker {
	t.Helper()
	dir := t.TempDir()
	w := &worker{t: t, dir: dir, path: filepath.Join(dir, "shaper.toml"), env: []string{"SHAPER_ADMIN_LISTEN=127.0.0.1:0"}}
	if !strings.Contains(file, "[nats]") {
		w.env = append(w.env, "SHAPER_EMBEDDED_LISTEN=127.0.0.1:0")
	}
	w.write("shaper.toml", file)
	return w
}

// write replaces a file in the worker's folder, whole and at once.
func (w *worker) write(name, text string) {
	w.t.Helper()
	path := filepath.Join(w.dir, name)
	must(w.t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(w.t, os.WriteFile(path+".tmp", []byte(text), 0o600))
	must(w.t, os.Rename(path+".tmp", path))
}

func (w *worker) command(args ...string) *exec.Cmd {
	cmd := command(append(args, "-c", w.path)...)
	cmd.Dir, cmd.Env = w.dir, append(cmd.Env, w.env...)
	return cmd
}

// run runs a command against the worker's file, requires success, and returns its stdout.
func (w *worker) run(args ...string) string {
	w.t.Helper()
	out, err := w.command(args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		w.t.Fatalf("shaper %v: %v\n%s", args, err, exit.Stderr)
	}
	must(w.t, err)
	return string(out)
}

// launch starts the process, with a new log.
func (w *worker) launch() *worker {
	w.t.Helper()
	w.process = startProcess(w.t, w.command("run"))
	return w
}

// startProcess runs cmd until the test ends, and shows the end of its log if the test fails.
func startProcess(t *testing.T, cmd *exec.Cmd) *testkit.Process {
	t.Helper()
	process, err := testkit.StartProcess(cmd, filepath.Join(t.TempDir(), "log"))
	must(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() || strings.Contains(process.Log(), "DATA RACE") {
			t.Errorf("the log of %v ends:\n%s", process, process.LogTail())
		}
	})
	return process
}

// start launches the process and waits until it is ready.
func (w *worker) start() *worker {
	w.t.Helper()
	w.launch().awaitReady(true)
	return w
}

// until waits for ok, and fails at once if the process ends first.
func (w *worker) until(what string, ok func() bool) {
	w.t.Helper()
	natstest.Until(w.t, what, func() bool {
		running := w.running()
		if ok() {
			return true
		}
		if !running {
			w.t.Fatalf("the worker exited with %d before %s", w.wait(), what)
		}
		return false
	})
}

func (w *worker) running() bool { return w.process.Running() }

func (w *worker) awaitReady(ready bool) {
	w.t.Helper()
	want := map[bool]int{true: http.StatusOK, false: http.StatusServiceUnavailable}[ready]
	w.until(fmt.Sprint("/readyz is ", want), func() bool {
		status, _ := w.get("/readyz")
		return status == want
	})
}

var adminURL = regexp.MustCompile(`"admin": ?"(http://[^"]+)"`)

// get asks the admin listener, which it finds in the log at level info. The status is 0 if there is
// no answer.
func (w *worker) get(path string) (status int, body string) {
	match := adminURL.FindStringSubmatch(w.log())
	if match == nil {
		return 0, ""
	}
	response, err := (&http.Client{Timeout: natstest.Timeout}).Get(match[1] + path)
	if err != nil {
		return 0, ""
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

// metric sums the series of a name that have all the labels, such as `outcome="dropped"`.
func (w *worker) metric(name string, labels ...string) float64 {
	w.t.Helper()
	status, page := w.get("/metrics")
	if status != http.StatusOK {
		w.t.Fatalf("/metrics answered %d: %s", status, page)
	}
	sum := 0.0
series:
	for _, match := range regexp.MustCompile(`(?m)^`+name+`(\{.*\})? (\S+)$`).FindAllStringSubmatch(page, -1) {
		for _, label := range labels {
			if !strings.Contains(match[1], label) {
				continue series
			}
		}
		value, err := strconv.ParseFloat(match[2], 64)
		must(w.t, err)
		sum += value
	}
	return sum
}

func (w *worker) awaitMetric(want float64, name string, labels ...string) {
	w.t.Helper()
	w.until(fmt.Sprint(name, labels, " is ", want), func() bool { return w.metric(name, labels...) == want })
}

// log returns all that the process has written, to stderr and stdout.
func (w *worker) log() string { return w.process.Log() }

// awaitLog waits until the log holds text at least so many times.
func (w *worker) awaitLog(text string, times int) {
	w.t.Helper()
	w.until(fmt.Sprintf("%q is logged %d times", text, times), func() bool { return strings.Count(w.log(), text) >= times })
}

func (w *worker) signal(signal os.Signal) {
	w.t.Helper()
	must(w.t, w.process.Signal(signal))
}

// wait returns the exit status, which is -1 if a signal ended the process.
func (w *worker) wait() int {
	w.t.Helper()
	status, err := w.process.Wait()
	must(w.t, err)
	return status
}

// stop requires a clean stop.
func (w *worker) stop() {
	w.t.Helper()
	must(w.t, w.process.Stop())
}

func (w *worker) kill() {
	w.t.Helper()
	w.signal(os.Kill)
	w.wait()
}
