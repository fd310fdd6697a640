package shaper_test

import (
	"context"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

// blocking breaks the rule that Send must not block.
type blocking struct{ release <-chan struct{} }

func (s blocking) Open(context.Context, shaper.Env, func(...*shaper.Call)) (shaper.Sender, error) {
	return s, nil
}
func (blocking) Traits() shaper.Traits       { return shaper.Traits{Concurrency: 1} }
func (blocking) Check(*shaper.Message) error { return nil }
func (s blocking) Send([]*shaper.Call)       { <-s.release }
func (blocking) Close() error                { return nil }

func TestAStuckWorkerGivesUpItsRoutes(t *testing.T) {
	t.Parallel()
	nc, closeServer := serverWithJobs("jobs.a")
	defer closeServer()
	route := shaper.Route{Name: "jobs", Source: sources.JetStream{Subjects: []string{"jobs.>"}}, Sink: blocking{t.Context().Done()}}
	stuck := must(shaper.NewWorker(nc, shaper.Config{Routes: []shaper.Route{route}}))
	ended := make(chan error)
	go func() { ended <- stuck.Run(t.Context()) }()
	natstest.Until(t, "the worker to be unhealthy", func() bool { return stuck.Healthy() != nil })
	if problem := stuck.Status().Problem; !strings.Contains(problem, "stuck") {
		t.Errorf("its status says %q", problem)
	}
	if err := <-ended; err == nil || !strings.Contains(err.Error(), "stuck") {
		t.Fatalf("Run returned %v", err)
	}

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	route.Sink = shaper.SinkFunc(func(context.Context, *shaper.Message) error { stop(); return nil })
	go func() { ended <- shaper.Run(ctx, nc, route) }()
	natstest.Until(t, "another worker to send the message", func() bool { return ctx.Err() != nil })
	if err := <-ended; err != nil {
		t.Error(err)
	}
}
