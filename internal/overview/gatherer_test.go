package overview

import (
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/stats"
)

func TestLeasesAreKeptWhileTheAnswersBearThemOut(t *testing.T) {
	t.Parallel()
	_, js := natstest.Start(t).Connect()
	space := store.NewSpace(js, "", 0)
	own := stats.Worker{Worker: "w1", Routes: []stats.Route{{Name: "sms", ID: "sms", Worker: "w1", State: stats.StateIdle}}}
	var g Gatherer
	natstest.Until(t, "a gathering that reads no leases", func() bool {
		before := g.kept.Load()
		g.Gather(t.Context(), space, own)
		return before != nil && g.kept.Load() == before
	})

	g.kept.Store(&keptLeases{lease.Snapshot{Workers: []lease.Worker{{Name: "gone"}}}, time.Now()})
	if o := g.Gather(t.Context(), space, own); len(o.Workers) != 1 {
		t.Errorf("a worker that has left is still listed: %v", o.Workers)
	}
}
