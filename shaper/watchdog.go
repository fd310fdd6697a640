package shaper

import (
	"context"
	"errors"
	"runtime/pprof"
	"strings"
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

// Healthy returns nil, or a fault that restarting the process would mend. It never blocks, and does
// not depend on NATS, so it suits a liveness probe.
func (w *Worker) Healthy() error {
	if w.stalledSeconds.Load() >= unhealthyAfter {
		return errStuck
	}
	return nil
}

// watchForStall takes the worker's locks once a second. It returns true if they stay out of reach, and
// false when ctx ends. It counts ticks, not time, so a process that was frozen whole is not stuck.
func (w *Worker) watchForStall(ctx context.Context) (stuck bool) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return false
		case <-tick.C:
		}
		switch w.stalledSeconds.Add(1) - 1 {
		case 0:
			go w.probeLocks()
		case stuckAfter:
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // A Builder takes every write.
			w.log.Error("the engine has not moved for 10 s, so the worker gives up its routes", zap.String("goroutines", stacks.String()))
			return true
		}
	}
}

func (w *Worker) probeLocks() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.engine.mu.Lock()
	defer w.engine.mu.Unlock()
	if n := w.stalledSeconds.Load(); n <= stuckAfter {
		w.stalledSeconds.CompareAndSwap(n, 0)
	}
}
