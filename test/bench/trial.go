package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/stats"
)

const (
	// patience is how long a trial may go without progress.
	patience  = time.Minute
	pollEvery = 5 * time.Millisecond
)

// trial is one run of a row, with a server, a receiver and a folder of its own.
type trial struct {
	row
	ctx      context.Context
	programs programs
	profile  string
	dir      string
	cleanups []func()

	server, worker *process
	nc             *nats.Conn
	js             jetstream.JetStream
	admin          string

	target  string
	tally   *tally
	arrived counter
}

func runTrial(ctx context.Context, r row, p programs, profile string) ([]figure, error) {
	dir, err := os.MkdirTemp(filepath.Dir(p.server), "trial")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	t := &trial{row: r, ctx: ctx, programs: p, profile: profile, dir: dir}
	defer func() {
		for _, cleanup := range slices.Backward(t.cleanups) {
			cleanup()
		}
	}()
	if err := t.startServer(); err != nil {
		return nil, err
	}
	if err := t.startReceiver(); err != nil {
		return nil, err
	}
	figures, err := t.measure()
	if err != nil && t.worker != nil {
		err = fmt.Errorf("%w\nThe worker's log ends:\n%s", err, t.worker.lastWords())
	}
	return figures, err
}

func (t *trial) measure() ([]figure, error) {
	if t.figures != nil {
		return t.figures(t)
	}
	if t.speed == nil {
		t.speed = drain
	}
	u, err := t.speed(t)
	return u.figures(), err
}

func (t *trial) startServer() error {
	address, err := freeAddress()
	if err != nil {
		return err
	}
	host, port, _ := net.SplitHostPort(address)
	cmd := command(t.ctx, t.programs.server, "--addr", host, "--port", port, "--jetstream", "--store_dir", t.dir)
	if t.server, err = start(cmd, filepath.Join(t.dir, "server.log")); err != nil {
		return err
	}
	t.cleanups = append(t.cleanups, t.server.kill)
	if err := t.await("the server", func() bool {
		t.nc, err = nats.Connect(address, nats.NoReconnect())
		return err == nil
	}); err != nil {
		return fmt.Errorf("%w\n%s", err, t.server.lastWords())
	}
	t.cleanups = append(t.cleanups, t.nc.Close)
	if t.js, err = jetstream.New(t.nc, jetstream.WithDefaultTimeout(patience)); err == nil && !t.core {
		_, err = t.js.CreateStream(t.ctx, jetstream.StreamConfig{Name: "IN", Subjects: []string{"in.>"}})
	}
	return err
}

func (t *trial) filePath() string { return filepath.Join(t.dir, "shaper.toml") }
func (t *trial) caPath() string   { return filepath.Join(t.dir, "ca.pem") }

// startWorker does not wait for it to be ready.
func (t *trial) startWorker() (err error) {
	if t.admin, err = freeAddress(); err != nil {
		return err
	}
	cmd := command(t.ctx, t.programs.shaper, "run", "-c", t.filePath())
	if t.reference {
		cmd = command(t.ctx, t.programs.reference, t.referenceFlags(t.nc.ConnectedUrl(), t.admin, t.target, t.caPath())...)
	} else if err := os.WriteFile(t.filePath(), []byte(t.file(t.nc.ConnectedUrl(), t.admin, t.target)), 0o600); err != nil {
		return err
	}
	cmd.Env = append(cmd.Env, "BENCH_PROFILE="+t.profile)
	if t.worker, err = start(cmd, filepath.Join(t.dir, "worker.log")); err == nil {
		t.cleanups = append(t.cleanups, t.worker.kill)
	}
	return err
}

func (t *trial) startReadyWorker() error {
	if err := t.startWorker(); err != nil {
		return err
	}
	client := http.Client{Timeout: patience}
	return t.await("the worker to be ready", func() bool {
		answer, err := client.Get("http://" + t.admin + "/readyz")
		if err != nil {
			return false
		}
		defer answer.Body.Close()
		return answer.StatusCode == http.StatusOK
	})
}

// shaper runs another of the binary's commands, and returns the CPU time that it took.
func (t *trial) shaper(args ...string) (time.Duration, error) {
	cmd := command(t.ctx, t.programs.shaper, append(args, "-c", t.filePath())...)
	if _, err := output(cmd); err != nil {
		return 0, err
	}
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime(), nil
}

// inStatus counts what the worker reports of its first route: nothing, while it is starting.
func (t *trial) inStatus(pick func(stats.Route) int) counter {
	return func() (int, error) {
		answer, err := t.nc.Request("shaper.status", nil, patience)
		if errors.Is(err, nats.ErrNoResponders) {
			return 0, nil
		} else if err != nil {
			return 0, err
		}
		var status stats.Worker
		if err := json.Unmarshal(answer.Data, &status); err != nil || len(status.Routes) == 0 {
			return 0, err
		}
		return pick(status.Routes[0]), nil
	}
}

// fill stores the row's messages in the source's stream, and starts a worker on them.
func (t *trial) fill() error {
	if err := t.store(); err != nil {
		return err
	}
	return t.startWorker()
}

// store waits for an ack only now and then, which is quicker and keeps within the server's queue.
func (t *trial) store() error {
	var m nats.Msg
	group := min(2000, 8<<20/t.size)
	for id := range t.messages {
		t.compose(&m, id, id%t.keys)
		var err error
		if left := t.messages - 1 - id; left%group == 0 {
			_, err = t.js.PublishMsg(t.ctx, &m)
		} else {
			err = t.nc.PublishMsg(&m)
		}
		if err != nil {
			return err
		}
	}
	return expect("messages stored", t.inStream("IN"), t.messages)
}

// reach waits until count gives at least want, and returns what it gave.
func (t *trial) reach(what string, count counter, want int) (int, error) {
	var exited <-chan struct{}
	if t.worker != nil {
		exited = t.worker.exited
	}
	for last, since := 0, time.Now(); ; {
		n, err := count()
		switch {
		case err != nil || n >= want:
			return n, err
		case n > last:
			last, since = n, time.Now()
		case time.Since(since) > patience:
			return n, fmt.Errorf("waiting for %s: stuck at %d of %d for %v", what, n, want, patience)
		}
		select {
		case <-time.After(pollEvery):
		case <-exited:
			return n, fmt.Errorf("waiting for %s: the worker exited", what)
		case <-t.ctx.Done():
			return n, t.ctx.Err()
		}
	}
}

func (t *trial) await(what string, ok func() bool) error {
	_, err := t.reach(what, func() (int, error) {
		if ok() {
			return 1, nil
		}
		return 0, nil
	}, 1)
	return err
}

// finish stops the worker, and checks that exactly want messages arrived, each once.
func (t *trial) finish(want int) error {
	if _, err := t.reach("arrivals", t.arrived, want); err != nil {
		return err
	}
	if err := t.stopWorker(); err != nil {
		return err
	}
	return expect("arrivals", t.arrived, want)
}

// stopWorker lets all that the worker sent arrive, and checks that none of it was a repeat.
func (t *trial) stopWorker() error {
	if err := t.worker.stop(); err != nil {
		return fmt.Errorf("stopping the worker: %w", err)
	}
	taken := make(chan struct{})
	if err := errors.Join(t.nc.Flush(), t.nc.Barrier(func() { close(taken) })); err != nil {
		return err
	}
	<-taken
	if strays := t.tally.strays.Load(); strays > 0 {
		return fmt.Errorf("%d arrivals were repeats, or were never published", strays)
	}
	return nil
}

func expect(what string, count counter, want int) error {
	n, err := count()
	if err == nil && n != want {
		err = fmt.Errorf("%s: %d, and there should be %d", what, n, want)
	}
	return err
}
