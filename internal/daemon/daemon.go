// Package daemon is the process around a Worker: its log, admin listener, connection and reloads.
//
// A bad file never replaces a good one, and a stop always ends: [Daemon.Run] returns soon after the
// shutdown timeout, even if the worker is stuck. Start at [New].
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/admin"
	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/connect"
	"github.com/shaper/shaper/internal/embedded"
	"github.com/shaper/shaper/internal/logging"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/stats"
)

// Daemon runs one file. It is the admin listener's admin.Source.
type Daemon struct {
	// Version is what the metrics give as shaper's. It may be set before Run.
	Version string

	// first is the file as it was at the start. Some of its settings last until a restart.
	first    *config.File
	log      *logging.Log
	listener net.Listener
	watch    *watch

	mu      sync.Mutex
	file    *config.File // the last good file
	refused bool         // the file on disk has a mistake, so file is an earlier version
	waiting error        // why there is no worker yet
	link    *connect.Link
	worker  *shaper.Worker
}

// New loads the file at path and opens its admin listener. Run must follow.
func New(path string, logTo io.Writer) (*Daemon, error) {
	watch, file, err := newWatch(path)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", file.Admin.Listen)
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			err = op.Err
		}
		return nil, fmt.Errorf("the admin listener cannot use %s (%w): choose another admin.listen", file.Admin.Listen, err)
	}
	return &Daemon{
		first: file, file: file, log: logging.New(logTo, file), listener: listener, watch: watch,
		waiting: errors.New("the worker is starting"),
	}, nil
}

// AdminURL is the address of the dashboard.
func (d *Daemon) AdminURL() string { return "http://" + d.listener.Addr().String() }

// Run runs the worker until ctx ends, and returns nil after a clean stop. It reloads when the file
// changes, and at each value from hangups, which may be nil.
func (d *Daemon) Run(ctx context.Context, hangups <-chan os.Signal) error {
	defer d.log.Flush()
	d.log.Info("starting", zap.String("file", d.first.Path), zap.Int("routes", len(d.first.Worker.Routes)), zap.String("admin", d.AdminURL()))
	d.logWarnings(d.first)

	server := &http.Server{
		Handler:           d.adminHandler(),
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		ErrorLog:          zap.NewStdLog(d.log.Logger),
	}
	defer func() { _ = server.Close() }()
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go func() { fail(fmt.Errorf("the admin listener failed: %w", server.Serve(d.listener))) }()
	go d.followFile(running, hangups)
	defer context.AfterFunc(ctx, func() { d.log.Info("stopping; a second signal ends the process at once") })()

	err := d.workUntilStopped(running, fail)
	switch {
	case ctx.Err() == nil && running.Err() != nil:
		if errors.Is(err, context.Canceled) {
			err = nil
		}
		err = errors.Join(context.Cause(running), err)
	case err == nil || ctx.Err() != nil && errors.Is(err, context.Canceled):
		d.log.Info("stopped")
		return nil
	}
	return d.log.Mask().Error(err)
}

// adminHandler checks the Host of requests to a loopback listener, which its user takes for private.
// Any other listener is reached under names that only the user knows, so it checks only if given them.
func (d *Daemon) adminHandler() http.Handler {
	handler, hosts := admin.Handler(d, d.Version), d.first.Admin.Hosts
	if len(hosts) > 0 || d.listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
		return admin.RequireHost(hosts, handler)
	}
	return handler
}

// stopGrace is the time that a stop gets beyond the shutdown timeout, for its last writes to NATS.
// The manual tells supervisors to allow 15 s.
const stopGrace = 13 * time.Second

// workUntilStopped is work, except that it does not wait for a stop that takes too long.
func (d *Daemon) workUntilStopped(ctx context.Context, fail func(error)) error {
	done := make(chan error, 1)
	go func() { done <- d.work(ctx, fail) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	d.mu.Lock()
	limit := d.file.Worker.ShutdownTimeout + stopGrace
	d.mu.Unlock()
	select {
	case err := <-done:
		return err
	case <-time.After(limit):
		return fmt.Errorf("the worker did not stop within %s, so its next start is as after a crash", limit)
	}
}

// work connects and runs the worker. The link, and with it the embedded server, outlasts the worker.
func (d *Daemon) work(ctx context.Context, fail func(error)) error {
	link, err := connect.ForWorker(ctx, d.first, connect.Events{Log: d.log.Logger, Waiting: d.setWaiting, Ended: fail})
	if err != nil {
		return err
	}
	defer link.Close()
	if server := link.Embedded(); server != nil {
		repairing, stop := context.WithCancel(context.WithoutCancel(ctx)) // A stop writes too.
		var repairs sync.WaitGroup
		defer repairs.Wait()
		defer stop()
		repairs.Go(func() {
			if err := server.KeepWritable(repairing); err != nil {
				fail(err)
			}
		})
	}
	worker, err := d.newWorker(link)
	if err != nil {
		return err
	}
	moving, stopMoving := context.WithCancel(ctx)
	defer stopMoving()
	go link.MoveWhileCutOff(moving, worker.CutOff, d.log.Logger) // It is not waited for, since a stuck worker blocks it.
	return worker.Run(ctx)
}

func (d *Daemon) newWorker(link *connect.Link) (*shaper.Worker, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	worker, err := shaper.NewWorker(link.Space.Conn(), d.workerConfig(d.file, link))
	if err == nil {
		d.link, d.worker = link, worker
	}
	return worker, err
}

// workerConfig keeps the first file's settings of [nats].
func (d *Daemon) workerConfig(file *config.File, link *connect.Link) shaper.Config {
	cfg := file.Worker
	cfg.Namespace, cfg.Replicas, cfg.Domain = d.first.Worker.Namespace, d.first.Worker.Replicas, link.Domain()
	cfg.Log = d.log.Logger
	return cfg
}

func (d *Daemon) logWarnings(file *config.File) {
	for _, warning := range file.Warnings {
		d.log.Warn(warning.String())
	}
}

func (d *Daemon) setWaiting(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waiting = err
}

// current returns the worker, or why there is none yet.
func (d *Daemon) current() (*shaper.Worker, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.worker == nil {
		return nil, d.waiting
	}
	return d.worker, nil
}

// storeProblem returns why the embedded server, if there is one, cannot write.
func (d *Daemon) storeProblem() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.link == nil || d.link.Embedded() == nil {
		return nil
	}
	return d.link.Embedded().Problem()
}

// Healthy returns nil, or a fault that a restart would mend. A restart mends neither a full disk nor
// a NATS server that is away.
func (d *Daemon) Healthy() error {
	if err := d.storeProblem(); err != nil && !errors.Is(err, embedded.ErrDiskFull) {
		return d.log.Mask().Error(err)
	}
	if worker, err := d.current(); err == nil {
		return worker.Healthy()
	}
	return nil
}

// Ready returns nil, or why the worker is not ready.
func (d *Daemon) Ready() error {
	worker, err := d.current()
	if err == nil {
		err = cmp.Or(d.storeProblem(), worker.Ready())
	}
	return d.log.Mask().Error(err)
}

// DroppedLogLines counts the lines that the log could not take.
func (d *Daemon) DroppedLogLines() uint64 { return d.log.Dropped() }

// Status returns the worker's report.
func (d *Daemon) Status() stats.Worker {
	worker, err := d.current()
	if err != nil {
		return stats.Worker{Problem: d.log.Mask().Text(err.Error()), Routes: []stats.Route{}}
	}
	return worker.Status()
}

// Trend returns the worker's part of a route's last hour.
func (d *Daemon) Trend(routeID string) stats.Trend {
	worker, err := d.current()
	if err != nil {
		return stats.Trend{}
	}
	return worker.Trend(routeID)
}

// Routes returns those of the last good file.
func (d *Daemon) Routes() []shaper.Route {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.file.Worker.Routes
}

// ConfigValid is false while the file on disk is one that was refused.
func (d *Daemon) ConfigValid() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !d.refused
}

// Space returns false while there is no connection to NATS.
func (d *Daemon) Space() (store.Space, bool) {
	d.mu.Lock()
	link := d.link
	d.mu.Unlock()
	if link == nil {
		return store.Space{}, false
	}
	return link.Space, link.Space.Conn().IsConnected()
}
