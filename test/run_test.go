package test

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/shaper/shaper/internal/natstest"
)

// wantRefusal requires that the worker exits with 1, and ends its log with one sentence.
func wantRefusal(w *worker, parts ...string) {
	w.t.Helper()
	if status := w.launch().wait(); status != 1 {
		w.t.Errorf("exit status %d, want 1", status)
	}
	_, sentence, _ := strings.Cut("\n"+w.log(), "\nshaper: ")
	if strings.Count(sentence, "\n") != 1 {
		w.t.Errorf("want one line, got %q", sentence)
	}
	wantContains(w.t, sentence, parts...)
}

func busyAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener.Addr().String()
}

func TestRunRefusesABusyPort(t *testing.T) {
	t.Parallel()
	for variable, key := range map[string]string{"SHAPER_ADMIN_LISTEN": "admin.listen", "SHAPER_EMBEDDED_LISTEN": "embedded.listen"} {
		address := busyAddress(t)
		w := newWorker(t, newAPI(t).fill(jobsRoute("10/s")))
		w.env = append(w.env, variable+"="+address)
		wantRefusal(w, address, "choose another "+key)
	}
}

func TestRunRefusesALockedFolder(t *testing.T) {
	t.Parallel()
	first := newWorker(t, newAPI(t).fill(jobsRoute("10/s"))).start()
	second := *first
	wantRefusal(&second, "shaper-data is locked by a running worker")
	first.awaitReady(true)
}

func TestRunRefusesAWrongPassword(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t, func(o *server.Options) { o.Username, o.Password = "ann", "right" })
	w := newWorker(t, fmt.Sprintf("[nats]\nurl = 'nats://ann:hunter2@%s'\n%s", s.Addr(), newAPI(t).fill(jobsRoute("10/s"))))
	wantRefusal(w, "refused the login", "password")
	if strings.Contains(w.log(), "hunter2") {
		t.Error("the password was shown")
	}
}

func TestRunEndsOnASetupError(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := newWorker(t, r.file(strings.Replace(jobsRoute("10/s"), `subjects = ["jobs.>"]`, "stream = 'JOBS'\nconsumer = 'absent'", 1)))
	wantRefusal(w, "absent")
}

func TestRunWaitsForNATS(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.publish("jobs.a", 3)
	r.nats.Stop()
	w := newWorker(t, r.file(jobsRoute("100/s"))).launch()
	w.awaitLog("waiting for NATS", 1)
	w.awaitReady(false)
	if status, _ := w.get("/healthz"); status != http.StatusOK {
		t.Errorf("/healthz is %d while waiting", status)
	}
	time.Sleep(time.Second) // several more tries
	r.nats.Resume()
	r.api.await(3)
	w.awaitReady(true)
	r.nats.Stop()
	w.awaitReady(false)
	r.nats.Resume()
	w.awaitReady(true)
	if n := strings.Count(w.log(), `"waiting for NATS"`); n != 1 {
		t.Errorf("the wait was logged %d times", n)
	}
	w.stop()
}

func TestRunStopsCleanlyWhileWaitingForNATS(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.nats.Stop()
	w := newWorker(t, r.file(jobsRoute("100/s"))).launch()
	w.awaitLog("waiting for NATS", 1)
	w.stop()
}

// holdCalls makes the API answer nothing until release is called, or the test ends.
func holdCalls(a *api) (release func()) {
	released := make(chan struct{})
	a.Answer(func(http.ResponseWriter, call) {
		select {
		case <-released:
		case <-a.t.Context().Done():
		}
	})
	return func() { close(released) }
}

func TestSecondSignalEndsAtOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	holdCalls(r.api)
	r.publish("jobs.a", 1)
	w := r.start("[shutdown]\ntimeout = '10m'\n" + jobsRoute("100/s") + "timeout = '10m'\n")
	r.api.await(1)
	w.signal(syscall.SIGTERM)
	w.awaitLog("a second signal", 1)
	natstest.Until(t, "the process to end", func() bool {
		_ = w.process.Signal(syscall.SIGTERM)
		return !w.running()
	})
	if status := w.wait(); status == 0 {
		t.Error("a stop that was cut short reported success")
	}
}

func TestEmbeddedServerOutlastsTheWorker(t *testing.T) {
	t.Parallel()
	api := newAPI(t)
	release := holdCalls(api)
	w := newWorker(t, api.fill(jobsRoute("100/s"))).start()
	w.run("publish", "jobs.a", "first")
	api.await(1)
	w.signal(syscall.SIGINT)
	w.awaitLog("a second signal", 1)
	release()
	if status := w.wait(); status != 0 {
		t.Fatalf("exit status %d", status)
	}

	// Had the server stopped before the ack, the first message would come again, ahead of this one.
	w.run("publish", "jobs.a", "second")
	w.start()
	if calls := api.await(2); calls[1].Body != "second" {
		t.Errorf("the second call was %q", calls[1].Body)
	}
}

func TestCommandsWorkAfterTheEmbeddedWorkerIsKilled(t *testing.T) {
	t.Parallel()
	api := newAPI(t)
	w := newWorker(t, api.fill(jobsRoute("100/s"))).start()
	w.kill()
	wantContains(t, w.run("publish", "jobs.a", "{}", "--count", "3"), "3 messages", "stored")
	w.start()
	api.await(3)
}

func TestWorkerStartsWhilePublishReadsStdin(t *testing.T) {
	t.Parallel()
	api := newAPI(t)
	w := newWorker(t, api.fill(jobsRoute("100/s")))
	publish := w.command("publish", "jobs.a")
	stdin, err := publish.StdinPipe()
	must(t, err)
	defer stdin.Close()
	must(t, publish.Start())
	_, err = fmt.Fprintln(stdin, "1")
	must(t, err)
	natstest.Until(t, "publish to use the data folder", func() bool {
		_, err := os.Stat(filepath.Join(w.dir, "shaper-data", "jetstream"))
		return err == nil
	})
	w.start()
	api.await(1)
	_, err = fmt.Fprintln(stdin, "2")
	must(t, err)
	api.await(2)
	must(t, stdin.Close())
	must(t, publish.Wait())
}

func TestCommandNamesAMissingPermission(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *server.Options) {
		o.NoAuthUser = "admin"
		o.Users = []*server.User{{Username: "admin"}, {Username: "ann", Password: "right", Permissions: &server.Permissions{
			Publish: &server.SubjectPermission{Allow: []string{"$JS.API.>"}},
		}}}
	})
	w := newWorker(t, r.file("user = 'ann'\npassword = 'right'\n"))
	for _, subject := range []string{"jobs.a", "core.a"} {
		out, err := w.command("publish", subject, "x").CombinedOutput()
		want := fmt.Sprintf("shaper: NATS does not let this user publish to %q: add that subject to the user's publish permissions\n", subject)
		if err == nil || string(out) != want {
			t.Errorf("%v: %s", err, out)
		}
	}
}
