package shaper

import (
	"cmp"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/schedule"
)

const (
	// fullWindow is enough un-acked messages to keep the fastest sink busy.
	fullWindow = 4096
	// spareWindow is what a slow line has beyond a second of its rate, for messages that wait for a retry.
	spareWindow = 16
)

// window is how many messages a source may have out. Each message costs memory, in-progress acks and time at
// a takeover, so a single slow line gets few, and more only while it is using them up.
type window struct {
	size, least, most int

	// outflow is the number of messages settled each second, lately.
	outflow     float64
	measuredAt  schedule.Instant
	settledThen uint64
}

// setBounds works out the smallest and the largest window for a policy.
func (w *window) setBounds(policy schedule.Policy, keyed bool) {
	batch := max(policy.BatchSize, 1)
	w.most = min(max(fullWindow, 2*cmp.Or(policy.Concurrency, policy.MaxConcurrency)*batch), 1<<16)
	least := float64(min(512*batch, w.most))
	for _, l := range policy.Limits {
		// Keys and overflow need to see the messages that lie behind a backlog.
		keyed = keyed || l.Overflows
		if c := l.Config; l.Key == "" && l.Cost == "" {
			burst := c.Burst
			if c.Kind == algorithms.FixedWindow || c.Kind == algorithms.SlidingWindow {
				burst = c.Rate.Count
			}
			least = min(least, (c.Rate.PerSecond()+float64(burst)+spareWindow)*float64(batch))
		}
	}
	w.least = int(least)
	if keyed {
		w.least = min(w.most, max(fullWindow, 2*batch))
	}
}

// resizeWindowLocked leaves room for the calls in flight, and for half a second of what is being settled,
// which expiry or a purge can make far more than the limit.
func (r *runner) resizeWindowLocked(now schedule.Instant) {
	w := &r.window
	if elapsed := time.Duration(now - w.measuredAt); elapsed >= 100*time.Millisecond {
		w.outflow = float64(r.settler.settled-w.settledThen) / elapsed.Seconds()
		w.measuredAt, w.settledThen = now, r.settler.settled
	}
	size := min(max(w.least, 2*len(r.inFlight)*max(r.policy.BatchSize, 1), int(w.outflow/2)), w.most)
	if r.route.Probing() {
		size = max(size, fullWindow)
	}
	if size != w.size {
		w.size = size
		r.reader.SetWindow(size)
	}
}
