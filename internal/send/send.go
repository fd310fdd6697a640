// Package send runs one job for "shaper send": it passes each JSON value of an input through a route, and
// writes one line for each outcome.
//
// The route runs on an ordinary shaper.Worker, against a private NATS server that opens no port. The
// output file is the only record of which items are settled, and an item's line is written before the
// worker settles it. A job that is stopped in any way therefore resumes with exactly the items that have no
// line. A folder beside the output keeps the rest: the server's data, which has the budgets, and a manifest
// of the input, which keeps idempotency keys the same and shows whether the input has changed.
//
// Start at Job.Run.
package send

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/stats"
)

// MaxItem is the size of the largest item, in bytes.
const MaxItem = 8 << 20

// pollEvery is how often the worker is asked how it is doing.
const pollEvery = 100 * time.Millisecond

// Job is one input to send through one route.
type Job struct {
	// Route's source and results subject are not used.
	Route shaper.Route
	// Subject and Header are given to every message, for the route's templates.
	Subject string
	Header  map[string][]string

	// Input is checked whole before anything is sent, if it is a regular file.
	Input io.Reader
	// OutputPath is the file for the outcomes, which makes the job resumable. If it is empty, they go to
	// Stdout.
	OutputPath string
	Stdout     io.Writer

	// GiveUp is how long the API may fail every call before the job stops. If it is zero, the job waits for
	// minutes if the API has worked so far, and for seconds if not.
	GiveUp time.Duration
	// ShutdownTimeout is how long the calls in flight may take once the job stops.
	ShutdownTimeout time.Duration
	// Watch, if it is set, is told of the job's progress several times a second.
	Watch func(Progress)
}

// Progress is the state of a job at one moment.
type Progress struct {
	Counts
	// Total is the number of items, or -1 until an input that is not a file has ended.
	Total int64
	// PerSecond is how fast items are being settled, and Left how long the rest will take. Each is zero
	// while it is unknown.
	PerSecond float64
	Left      time.Duration
	// Route is the worker's own report.
	Route stats.Route
	// LastFailure describes the latest call, if it failed.
	LastFailure string
	// Stopping is set once the job only waits for its calls in flight.
	Stopping bool
}

// RefusedError says that a job cannot start as it was given. Nothing was sent.
type RefusedError struct{ Err error }

func (e *RefusedError) Error() string { return e.Err.Error() }
func (e *RefusedError) Unwrap() error { return e.Err }

func refuse(format string, args ...any) error { return &RefusedError{fmt.Errorf(format, args...)} }

// Run sends the items that are not yet settled. It returns nil once all are settled, whatever their
// outcomes. The Progress is the job's last, also with an error.
func (j *Job) Run(ctx context.Context) (Progress, error) {
	state, err := openState(j.OutputPath)
	if err != nil {
		return Progress{}, err
	}
	defer state.close()
	in, out, err := state.load(ctx, j.Input, j.Stdout)
	if err != nil {
		return Progress{}, err
	}
	progress, err := j.send(ctx, state, in, out)
	return progress, cmp.Or(out.close(), err)
}

// send runs the worker until the job is done, is interrupted or gives up.
func (j *Job) send(ctx context.Context, state *state, in *input, out *output) (Progress, error) {
	source := newSource(out, in.total)
	defer source.close()
	go source.fill(in, shaper.Message{Subject: j.Subject, Header: j.Header})
	api := &apiHealth{Sink: j.Route.Sink}
	worker, nc, err := j.newWorker(ctx, state, source, api)
	if err != nil {
		return Progress{}, err
	}
	defer nc.Close()

	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	stopped := make(chan error, 1)
	go func() { stopped <- worker.Run(running) }()
	var route stats.Route
	snapshot := func() Progress {
		// A worker that is stuck reports no routes, and the last report then stands.
		if routes := worker.Status().Routes; len(routes) > 0 {
			route = routes[0]
		}
		return Progress{
			Counts: out.counts(), Total: source.totalItems(), Route: route,
			LastFailure: api.lastFailure(), Stopping: running.Err() != nil,
		}
	}
	var pace pace
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	for finished := source.finished; ; {
		select {
		case <-finished:
			finished = nil
			stop(nil)
		case now := <-ticker.C:
			progress := snapshot()
			pace.estimate(&progress, now)
			if err := cmp.Or(out.err(), api.verdict(progress, j.GiveUp, now)); err != nil {
				stop(err)
			}
			if j.Watch != nil && finished != nil {
				j.Watch(progress)
			}
		case err := <-stopped:
			if done, inputErr := source.done(); done {
				// Ctrl-C also ends the program that feeds a pipe, so that input's end may not be its real one.
				return snapshot(), cmp.Or(in.cutShort(ctx), inputErr)
			}
			return snapshot(), cmp.Or(err, context.Cause(running))
		}
	}
}

// newWorker returns a worker for the job's route on the private server, and its connection.
func (j *Job) newWorker(ctx context.Context, state *state, source shaper.Source, sink shaper.Sink) (*shaper.Worker, *nats.Conn, error) {
	space, err := state.connect()
	if err != nil {
		return nil, nil, err
	}
	route := j.Route
	route.Source, route.Sink, route.Results = source, sink, ""
	worker, err := shaper.NewWorker(space.Conn(), shaper.Config{
		Routes: []shaper.Route{route}, ShutdownTimeout: j.ShutdownTimeout,
		// The output has every failed item, so the dead letters are kept only briefly.
		DeadLetterMaxAge: 2 * time.Minute, History: shaper.History{Off: true},
	})
	// What an earlier run parked has no line in the output, so it will be read from the input again.
	if err = errors.Join(err, parking.Look(space).Remove(ctx, cmp.Or(route.ID, route.Name))); err != nil {
		space.Conn().Close()
		return nil, nil, err
	}
	return worker, space.Conn(), nil
}
