package daemon

import (
	"context"
	"errors"
	"os"
	"reflect"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/shaper"
)

const (
	reloadTimeout = 30 * time.Second
	// A failed reload is tried again, since what mends it may be in NATS, where no poll sees it.
	retryWhenAway    = time.Second
	retryWhenRefused = 5 * time.Second
)

// followFile reloads until ctx ends. A hangup says that the file is complete, so it reloads at once.
func (d *Daemon) followFile(ctx context.Context, hangups <-chan os.Signal) {
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	var (
		failure string // what was last logged, while reloads fail
		retryAt time.Time
	)
	for {
		hangup := false
		select {
		case <-ctx.Done():
			return
		case <-hangups:
			hangup, failure = true, ""
		case <-ticker.C:
		}
		changed, whole := d.watch.poll(time.Now())
		due := changed || failure != "" && time.Now().After(retryAt)
		if !hangup && (!due || !whole) {
			continue
		}
		err := d.reload(ctx)
		if hangup && errors.Is(err, errChanging) { // perhaps the file only names new files to watch
			d.watch.poll(time.Now())
			err = d.reload(ctx)
		}
		switch {
		case ctx.Err() != nil || errors.Is(err, errChanging):
		case err == nil:
			failure = ""
		case isRefusal(err):
			d.setRefused(true)
			if failure != err.Error() {
				d.log.Error("the file was refused, and the last good one stays in force", zap.Error(err))
			}
			failure, retryAt = err.Error(), time.Now().Add(retryWhenRefused)
		default:
			if changed || hangup { // a retry of an unchanged file is not logged again
				d.setRefused(false)
				d.log.Warn("the reload is put off, and will be tried again", zap.Error(err))
				failure = err.Error()
			}
			retryAt = time.Now().Add(retryWhenAway)
		}
	}
}

// isRefusal reports whether err is the file's fault, and not a passing one such as NATS being away.
func isRefusal(err error) bool {
	_, badFile := errors.AsType[*config.Error](err)
	_, badSetup := errors.AsType[*shaper.SetupError](err)
	return badFile || badSetup
}

func (d *Daemon) setRefused(refused bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.refused = refused
	if d.worker != nil {
		d.worker.SetConfigRefused(refused)
	}
}

func (d *Daemon) reload(ctx context.Context) error {
	file, err := d.watch.load()
	if err != nil {
		return err
	}
	d.mu.Lock()
	last, link, worker := d.file, d.link, d.worker
	if worker == nil {
		d.file = file // the worker will start with this file
	}
	d.mu.Unlock()
	// The connection still uses the first file's secrets, and calls in flight use the previous file's.
	d.log.Hide(d.first.Secrets, last.Secrets, file.Secrets)
	if worker != nil {
		ctx, cancel := context.WithTimeout(ctx, reloadTimeout)
		defer cancel()
		if err := worker.Reload(ctx, d.workerConfig(file, link)); err != nil {
			return err
		}
	}
	d.mu.Lock()
	d.file = file
	d.mu.Unlock()
	d.setRefused(false)

	d.log.SetLevel(file.Log.Level)
	d.logWarnings(file)
	for _, setting := range needingRestart(d.first, file) {
		d.log.Warn("a change to " + setting + " takes effect only after a restart")
	}
	d.log.Info("reloaded", zap.Int("routes", len(file.Worker.Routes)))
	return nil
}

func needingRestart(old, file *config.File) []string {
	var settings []string
	if old.NATS != file.NATS || old.Worker.Namespace != file.Worker.Namespace || old.Worker.Replicas != file.Worker.Replicas {
		settings = append(settings, "[nats]")
	}
	if old.Embedded != file.Embedded {
		settings = append(settings, "[embedded]")
	}
	if !reflect.DeepEqual(old.Admin, file.Admin) {
		settings = append(settings, "[admin]")
	}
	if old.Log.Format != file.Log.Format {
		settings = append(settings, "log.format")
	}
	return settings
}
