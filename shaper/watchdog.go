package shaper

import (
	"context"
	"errors"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// The seconds for which the worker's locks may be held before it is unhealthy, and before it gives up.
// Nothing that waits runs under them, so only a bug, or a Sender that blocks, holds one for so long.
const (
	unhealthyAfter = 3
	stuckAfter     = 10
)

var errStuck = errors.New("the worker's engine is stuck")

// watchdog finds out when a worker's locks stay out of reach.
type watchdog struct {
	// stalledSeconds is how long the watchdog has waited for the locks.
	stalledSeconds atomic.Int32
}

// Healthy returns nil, or a fault that restarting the process would mend. It never blocks, and does
// not depend on NATS, so it suits a liveness probe.
func (w *Worker) Healthy() error {
	if w.watchdog.stalledSeconds.Load() >= unhealthyAfter {
		return errStuck
	}
	return nil
}

// watch takes the worker's locks once a second. It returns true if they stay out of reach, and
// false when ctx ends. It counts ticks, not time, so a process that was frozen whole is not stuck.
func (d *watchdog) watch(ctx context.Context, w *Worker) (stuck bool) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return false
		case <-tick.C:
		}
		switch d.stalledSeconds.Add(1) - 1 {
		case 0:
			go d.probe(w)
		case stuckAfter:
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // A Builder takes every write.
			w.log.Error("the engine has not moved for 10 s, so the worker gives up its routes", zap.String("goroutines", stacks.String()))
			return true
		}
	}
}

func (d *watchdog) probe(w *Worker) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.engine.mu.Lock()
	defer w.engine.mu.Unlock()
	if n := d.stalledSeconds.Load(); n <= stuckAfter {
		d.stalledSeconds.CompareAndSwap(n, 0)
	}
}
