package sources

import (
	"testing"

	"github.com/nats-io/nats.go"
	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/proptest"
)

// Readers take all that they are allowed, and give some back, in any order.
func TestPoolIsBoundedAndStarvesNoReader(t *testing.T) {
	t.Parallel()
	proptest.Check(t, func(t *rapid.T) {
		conn := new(nats.Conn)
		shares := make([]memoryShare, rapid.IntRange(1, 80).Draw(t, "readers"))
		for i := range shares {
			shares[i] = joinPool(conn)
		}
		for range 300 {
			s := &shares[rapid.IntRange(0, len(shares)-1).Draw(t, "reader")]
			held := s.held / rapid.IntRange(1, 3).Draw(t, "finished")
			window, _ := s.report(usage{held: held})
			if window < reservedWindowBytes/len(shares) {
				t.Fatalf("a window of %d", window)
			}
			s.report(usage{held: max(held, window)})
			total := 0
			for _, s := range shares {
				total += s.held
			}
			if total > sharedWindowBytes+reservedWindowBytes {
				t.Fatalf("%d readers hold %d bytes", len(shares), total)
			}
		}
		for i := range shares {
			shares[i].leave()
		}
		pools.mu.Lock()
		defer pools.mu.Unlock()
		if pools.byConn[conn] != nil {
			t.Fatal("the pool outlasts its readers")
		}
	})
}

func TestIdleReadersTakeNothingFromABusyOne(t *testing.T) {
	t.Parallel()
	conn := new(nats.Conn)
	shares := make([]memoryShare, 1000)
	for i := range shares {
		shares[i] = joinPool(conn)
		t.Cleanup(shares[i].leave)
	}
	window, pull := shares[0].report(usage{})
	equal(t, "window", window, maxWindowBytes)
	equal(t, "pull", pull, maxPullBytes)

	// When all pull at once, they ask for less than a server lets wait for one client.
	asked := 0
	for i := range shares {
		_, pull := shares[i].report(usage{})
		shares[i].report(usage{inTransit: pull})
		asked += pull
	}
	equal(t, "under max_pending", asked < 64<<20, true)
}
