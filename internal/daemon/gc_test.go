package daemon

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
)

func TestGCFollowsTheHeap(t *testing.T) {
	t.Setenv("GOGC", "")
	t.Setenv("GOMEMLIMIT", "")
	TuneGC()
	awaitPercent := func(least, most uint64) {
		natstest.Until(t, "the collector to be tuned", func() bool {
			runtime.GC()
			percent := []metrics.Sample{{Name: "/gc/gogc:percent"}}
			metrics.Read(percent)
			return percent[0].Value.Uint64() >= least && percent[0].Value.Uint64() <= most
		})
	}
	large := make([]byte, 100<<20)
	awaitPercent(60, 60)
	runtime.KeepAlive(large)
	awaitPercent(200, 1200)
}

func TestOnlyAWorkerThatCollectsOftenGetsMoreRoom(t *testing.T) {
	const live = 12 << 20
	if calm, busy := gcPercent(live, time.Second), gcPercent(live, 100*time.Millisecond); calm != 200 || busy != 400 {
		t.Errorf("%d%% when calm and %d%% when busy, want 200%% and 400%%", calm, busy)
	}
}
