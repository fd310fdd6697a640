package test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
)

const (
	logReloaded = `"msg":"reloaded"`
	logRefused  = "the file was refused"
)

func TestReloadHoweverTheFileIsReplaced(t *testing.T) {
	t.Parallel()
	for name, replace := range map[string]func(w *worker, text string){
		"rename": func(w *worker, text string) { w.write("shaper.toml", text) },
		"truncate and write": func(w *worker, text string) {
			must(w.t, os.WriteFile(w.path, []byte(text), 0o600))
		},
		"delete and recreate": func(w *worker, text string) {
			must(w.t, os.Remove(w.path))
			w.awaitLog(logRefused, 1)
			must(w.t, os.WriteFile(w.path, []byte(text), 0o600))
		},
		"swap a folder's link, as Kubernetes does": func(w *worker, text string) {
			w.write("v2/shaper.toml", text)
			must(w.t, os.Symlink("v2", filepath.Join(w.dir, "..data_tmp")))
			must(w.t, os.Rename(filepath.Join(w.dir, "..data_tmp"), filepath.Join(w.dir, "..data")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.publish("jobs.a", 5)
			w := newWorker(t, r.file(""))
			w.write("v1/shaper.toml", r.file(jobsRoute("1/h")))
			must(t, os.Remove(w.path))
			must(t, os.Symlink("v1", filepath.Join(w.dir, "..data")))
			must(t, os.Symlink("..data/shaper.toml", w.path))
			w.start()
			r.api.await(1)
			replace(w, r.file(jobsRoute("100/s")))
			r.api.await(5)
			w.awaitMetric(1, "shaper_config_valid")
		})
	}
}

func TestHangupReloadsAnUnchangedFile(t *testing.T) {
	t.Parallel()
	w := newRig(t).start(jobsRoute("10/s"))
	w.signal(syscall.SIGHUP)
	w.awaitLog(logReloaded, 1)
	w.stop()
}

func TestBadFileLeavesTheLastGoodOne(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(jobsRoute("100/s"))
	w.write("shaper.toml", r.file(jobsRoute("0/s")))
	w.awaitMetric(0, "shaper_config_valid")
	r.publish("jobs.a", 3)
	r.api.await(3)
	w.awaitReady(true)
	time.Sleep(6 * time.Second) // long enough for it to be tried again
	if n := strings.Count(w.log(), logRefused); n != 1 {
		t.Errorf("the bad file was logged %d times", n)
	}
	w.write("shaper.toml", r.file(jobsRoute("100/s")))
	w.awaitMetric(1, "shaper_config_valid")
}

func TestReloadFollowsASecret(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := newWorker(t, r.file(jobsRoute("100/s")+"headers = { Authorization = 'Bearer ${file:token}' }\n"))
	w.write("token", "first-secret\n")
	w.start()
	w.write("token", "second-secret\n")
	w.awaitLog(logReloaded, 1)
	r.publish("jobs.a", 1)
	if got := r.api.await(1)[0].Header.Get("Authorization"); got != "Bearer second-secret" {
		t.Errorf("Authorization is %q", got)
	}
	if strings.Contains(w.log(), "-secret") {
		t.Error("a secret was logged")
	}
}

func TestReloadIsTriedAgainWhenNATSReturns(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(jobsRoute("100/s"))
	r.nats.Stop()
	w.awaitReady(false)
	w.write("shaper.toml", r.file(strings.NewReplacer(`name = "jobs"`, "name = 'other'\nid = 'jobs'", "jobs.>", "jobs.a").Replace(jobsRoute("100/s"))))
	w.awaitLog("the reload is put off", 1)
	w.awaitMetric(1, "shaper_config_valid")
	r.nats.Resume()
	w.awaitLog(logReloaded, 1)
	_, status := w.get("/api/status")
	wantContains(t, status, `"other"`)
}

func TestANewRateDoesNotWaitForNATS(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", limits("leaky_bucket 100/s")))
	r.nats.Stop()
	r.reload(w, routeOn("r", limits("leaky_bucket 1/h")))
	r.nats.Resume()
	w.awaitReady(true)
	natstest.Until(t, "the reconnection", r.nc.IsConnected)
	r.publish("jobs.r.a", 5)
	r.api.settleAt("/r/", 1)
}

func TestReloadChangesTheLevelAndNamesWhatNeedsARestart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(jobsRoute("100/s"))
	w.write("shaper.toml", r.file("namespace = 'other'\n[log]\nlevel = 'warn'\n"+jobsRoute("100/s")))
	w.awaitLog("a change to [nats] takes effect only after a restart", 1)
	w.stop()
	if strings.Contains(w.log(), `"msg":"stopped"`) {
		t.Error("info was still logged at level warn")
	}
}
