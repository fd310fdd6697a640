package daemon

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// TuneGC lets the heap grow by a fixed amount between collections, or by a fraction once it is
// large. Go's default of doubling collects a small heap constantly, and wastes memory on a large
// one. It does nothing if the user has set GOGC or GOMEMLIMIT.
func TuneGC() {
	if os.Getenv("GOGC") == "" && os.Getenv("GOMEMLIMIT") == "" {
		retune(time.Time{})
	}
}

// retune sets the percentage for the next collection. It runs again after each collection, as the
// cleanup of an object that nothing points to.
func retune(last time.Time) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(gcPercent(live[0].Value.Uint64(), time.Since(last)))
	runtime.AddCleanup(new(*byte), retune, time.Now())
}

// gcPercent spends more memory only on a process that is collecting several times a second.
func gcPercent(live uint64, sinceLast time.Duration) int {
	const (
		leastPercent = 60
		// The runtime takes the heap to be at least this large when it applies the percentage.
		smallestHeap = 4 << 20
	)
	growth := uint64(24 << 20)
	if sinceLast < 250*time.Millisecond {
		growth *= 2
	}
	return max(int(100*growth/max(live, smallestHeap)), leastPercent)
}
