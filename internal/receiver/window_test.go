package receiver

import (
	"math/rand/v2"
	"testing"
	"time"
)

// keepFull keeps a window full for a while. answerAt says when a call that starts now is answered,
// never before an earlier call. It returns the size of the window at each answer.
func keepFull(lasts time.Duration, answerAt func(now Instant) Instant) (sizes []int) {
	type flight struct {
		call   Call
		filled bool
		ends   Instant
	}
	w := window{size: firstRouteWindow}
	var flights []flight
	for now := Instant(1); now < Instant(lasts); {
		for len(flights) < w.size {
			flights = append(flights, flight{Call{Started: now}, w.start(len(flights)+1, firstRouteWindow, now), answerAt(now)})
		}
		first := flights[0]
		flights, now = flights[1:], first.ends
		w.succeeded(first.call, first.filled, firstRouteWindow, 4096, now)
		sizes = append(sizes, w.size)
	}
	return sizes
}

func TestAWindowStaysSmallWhileAnUnevenProcessorIsTheBound(t *testing.T) {
	for seed := range uint64(5) {
		random := rand.New(rand.NewPCG(seed, 0))
		var free Instant
		sizes := keepFull(30*time.Second, func(now Instant) Instant {
			free = max(free, now) + Instant(25*time.Microsecond)
			if random.IntN(200) == 0 { // Something else has the processor for a while.
				free += Instant(random.Int64N(int64(4 * time.Millisecond)))
			}
			return free
		})
		total := 0
		for _, size := range sizes {
			total += size
		}
		if mean := total / len(sizes); mean > 2*firstRouteWindow {
			t.Errorf("seed %d: the window had a mean size of %d, though %d keep the processor busy", seed, mean, firstRouteWindow)
		}
	}
}

func TestAWindowSoonGrowsWhileAnswersAreNoSlower(t *testing.T) {
	for _, takes := range []time.Duration{5 * time.Millisecond, 100 * time.Millisecond} {
		const doublings = 6
		sizes := keepFull((doublings+1)*(2*takes+time.Duration(busyRound)), func(now Instant) Instant { return now + Instant(takes) })
		if last := sizes[len(sizes)-1]; last != firstRouteWindow<<doublings {
			t.Errorf("with calls of %v the window reached %d", takes, last)
		}
	}
}

func TestAWindowKeepsAQuickReceiverBusy(t *testing.T) {
	const workers, takes, lasts = 256, 8 * time.Millisecond, 30 * time.Second
	free := make([]Instant, workers)
	sizes := keepFull(lasts, func(now Instant) Instant {
		free = append(free[1:], max(free[0], now)+Instant(takes))
		return free[workers-1]
	})
	if used := float64(len(sizes)) / float64(workers*lasts/takes); used < 0.97 {
		t.Errorf("%.1f%% of the receiver's capacity was used", 100*used)
	}
}
