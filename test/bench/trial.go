package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/testkit"
	"github.com/shaper/shaper/stats"
)

const (
	// stallTimeout is how long a trial may go without progress.
	stallTimeout = time.Minute
	pollEvery    = 5 * time.Millisecond
)

// trial is one run of a row, with a server, a receiver and a folder of its own.
type trial struct {
	row
	ctx      context.Context
	programs programs
	profile  string
	dir      string
	cleanups []func()

	server, worker *testkit.Process
	nc             *nats.Conn
	js             jetstream.JetStream
	natsURL        string // the worker's way to NATS
	admin          string
	profiler       *profiler // nil without -profile

	target    string
	tlsConfig *tls.Config // of a receiver that speaks TLS
	tally     *tally
	arrived   counter
}

func runTrial(ctx context.Context, r row, p programs, profile string) ([]figure, error) {
	dir, err := os.MkdirTemp("", "shaper-trial")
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
	if r.route == withLookup {
		if err := t.storeTenants(); err != nil {
			return nil, err
		}
	}
	figures, err := t.measure()
	if err != nil && t.worker != nil {
		err = fmt.Errorf("%w\nThe worker's log ends:\n%s", err, t.worker.LogTail())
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

// start runs a program until the trial ends.
func (t *trial) start(cmd *exec.Cmd, logName string) (*testkit.Process, error) {
	process, err := testkit.StartProcess(cmd, filepath.Join(t.dir, logName))
	if err == nil {
		t.cleanups = append(t.cleanups, process.Kill)
	}
	return process, err
}

// reserveAddress returns a loopback address that stays free until the trial ends.
func (t *trial) reserveAddress() (string, error) {
	port, reservation, err := testkit.ReservePort()
	if err == nil {
		t.cleanups = append(t.cleanups, func() { _ = reservation.Close() })
	}
	return testkit.Loopback(port), err
}

// startServer starts NATS, unless the worker has its own, and sets t.natsURL.
func (t *trial) startServer() error {
	address, err := t.reserveAddress()
	t.natsURL = "nats://" + address
	if err != nil || t.embedded {
		return err
	}
	host, port, _ := net.SplitHostPort(address)
	t.server, err = t.start(testkit.Command(t.programs.server, "--addr", host, "--port", port, "--jetstream", "--store_dir", t.dir), "server.log")
	if err != nil {
		return err
	}
	if err := t.connect(); err != nil {
		return fmt.Errorf("%w\n%s", err, t.server.LogTail())
	}
	if t.roundTrip > 0 || t.bytesPerSecond > 0 {
		link, err := testkit.NewProxy(address)
		if err != nil {
			return err
		}
		link.SetLatency(t.roundTrip)
		link.SetBandwidth(t.bytesPerSecond)
		t.natsURL, t.cleanups = "nats://"+link.Addr(), append(t.cleanups, link.Close)
	}
	if !t.core {
		_, err = t.js.CreateStream(t.ctx, jetstream.StreamConfig{Name: "IN", Subjects: []string{"in.>"}})
	}
	return err
}

// connect gives the trial its own connection to NATS.
func (t *trial) connect() (err error) {
	if err := t.await("the server", func() bool {
		t.nc, err = nats.Connect(t.natsURL, nats.NoReconnect())
		return err == nil
	}); err != nil {
		return err
	}
	t.cleanups = append(t.cleanups, t.nc.Close)
	t.js, err = jetstream.New(t.nc, jetstream.WithDefaultTimeout(stallTimeout))
	return err
}

func (t *trial) filePath() string { return filepath.Join(t.dir, "shaper.toml") }
func (t *trial) caPath() string   { return filepath.Join(t.dir, "ca.pem") }

// startWorker starts shaper or the reference worker, and does not wait until the worker is ready.
func (t *trial) startWorker() (err error) {
	t.admin, err = t.reserveAddress()
	if err != nil {
		return err
	}
	cmd := testkit.Command(t.programs.shaper, "run", "-c", t.filePath())
	if t.reference {
		cmd = testkit.Command(t.programs.reference, t.referenceFlags(t.natsURL, t.admin, t.target, t.caPath())...)
	} else if err := os.WriteFile(t.filePath(), []byte(t.file(t.natsURL, t.admin, t.target)), 0o600); err != nil {
		return err
	}
	if t.profile != "" {
		t.profiler, err = attachProfiler(cmd, t.profile)
		if err != nil {
			return err
		}
	}
	t.worker, err = t.start(cmd, "worker.log")
	return err
}

func (t *trial) startReadyWorker() error {
	if err := t.startWorker(); err != nil {
		return err
	}
	client := http.Client{Timeout: stallTimeout}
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
	cmd := testkit.Command(t.programs.shaper, append(args, "-c", t.filePath())...)
	if _, err := testkit.Output(cmd); err != nil {
		return 0, err
	}
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime(), nil
}

// inStatus counts what the worker reports of its first route: nothing, while it is starting.
func (t *trial) inStatus(pick func(stats.Route) int) counter {
	return func() (int, error) {
		answer, err := t.nc.Request("shaper.status", nil, stallTimeout)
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

// store publishes the row's messages to the source stream. Waiting for an ack only now and then is
// quick, and still keeps within the server's queue.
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

// reach waits until count is at least want, and returns the count. It fails if the count stalls.
func (t *trial) reach(what string, count counter, want int) (int, error) {
	var exited <-chan struct{}
	if t.worker != nil {
		exited = t.worker.Exited()
	}
	for last, since := 0, time.Now(); ; {
		n, err := count()
		switch {
		case err != nil || n >= want:
			return n, err
		case n > last:
			last, since = n, time.Now()
		case time.Since(since) > stallTimeout:
			return n, fmt.Errorf("waiting for %s: stuck at %d of %d for %v", what, n, want, stallTimeout)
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

// stopWorker stops the worker, waits for its last messages, and checks that no message was a repeat.
func (t *trial) stopWorker() error {
	if err := t.worker.Stop(); err != nil {
		return fmt.Errorf("stopping the worker: %w", err)
	}
	taken := make(chan struct{})
	if err := errors.Join(t.nc.Flush(), t.nc.Barrier(func() { close(taken) })); err != nil {
		return err
	}
	<-taken
	if unexpected := t.tally.unexpected.Load(); unexpected > 0 {
		return fmt.Errorf("%d arrivals were repeats, or were never published", unexpected)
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
