// Package demo shows a real worker shaping traffic, with nothing installed.
//
// It uses only a temporary folder and free loopback ports, and removes all that it made. Start at Tour and
// Watch; withSandbox sets up what both need.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/daemon"
	"github.com/shaper/shaper/internal/embedded"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

// sandbox is a NATS server, a worker and an API, all on free loopback ports.
type sandbox struct {
	file      string
	api       string
	dashboard string
	space     store.Space
}

// preamble starts the worker's file. Its dead letters are bounded, so that it can run for ever.
const preamble = `nats = { url = %q }
admin = { listen = "127.0.0.1:0" }
log = { level = "error" }
shutdown = { timeout = "2s" }
dead_letter = { max_age = "10m", max_bytes = "64MiB" }

`

// withSandbox calls play once a worker is running. routes is the TOML of its routes, in which
// $API stands for the address of api. It leaves nothing behind.
func withSandbox(ctx context.Context, routes string, api http.Handler, logTo io.Writer, play func(context.Context, sandbox) error) error {
	dir, err := os.MkdirTemp("", "shaper-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	server, err := embedded.Start(config.Embedded{Listen: "127.0.0.1:0", DataDir: filepath.Join(dir, "data")}, "", zap.NewNop())
	if err != nil {
		return err
	}
	defer server.Stop()

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	apiServer := &http.Server{Handler: api, ReadHeaderTimeout: 10 * time.Second}
	defer apiServer.Close()
	go func() { _ = apiServer.Serve(listener) }()

	s := sandbox{file: filepath.Join(dir, "shaper.toml"), api: "http://" + listener.Addr().String()}
	text := fmt.Sprintf(preamble, server.URL()) + strings.ReplaceAll(routes, "$API", s.api)
	if err := os.WriteFile(s.file, []byte(text), 0o600); err != nil {
		return err
	}
	worker, err := daemon.New(s.file, logTo)
	if err != nil {
		return err
	}
	s.dashboard = worker.AdminURL()

	ctx, stop := context.WithCancel(ctx)
	stopped := make(chan error, 1)
	go func() {
		stopped <- worker.Run(ctx, nil)
		stop()
	}()
	for err == nil && worker.Ready() != nil {
		timer.Sleep(ctx, 10*time.Millisecond)
		err = ctx.Err()
	}
	if err == nil {
		s.space, _ = worker.Space()
		err = play(ctx, s)
	}
	stop()
	if failure := <-stopped; failure != nil {
		return failure
	}
	return err
}

// ForgetEnvironment unsets the variables that would point the worker at the user's own NATS.
func ForgetEnvironment() error {
	var errs []error
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "NATS_") || strings.HasPrefix(name, "SHAPER_") {
			errs = append(errs, os.Unsetenv(name))
		}
	}
	return errors.Join(errs...)
}
