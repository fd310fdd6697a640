package relay

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/schedule"
)

func TestAFrameThatWasHeldUpDoesNotMoveTheClocks(t *testing.T) {
	t.Parallel()
	const ms, holderAhead = schedule.Instant(time.Millisecond), schedule.Instant(time.Hour)
	var c clockComparison
	for i, heldUp := range []schedule.Instant{0, 300, 7, 0, 90, 0} {
		sent := schedule.Instant(i+1) * 2000 * ms
		shift, delay := c.add(Stamp{Sent: sent + holderAhead, Echo: sent - 40*ms}, sent+(40+heldUp)*ms)
		if shift != -holderAhead || delay != 40*time.Millisecond {
			t.Errorf("frame %d: the shift is %v and the delay %v", i, time.Duration(shift), delay)
		}
	}
}

func TestASessionCarriesAnySizeAndEndsAtAGap(t *testing.T) {
	t.Parallel()
	nc, _ := natstest.Start(t).Connect()
	now := func() schedule.Instant { return schedule.Instant(time.Now().UnixNano()) }
	_, err := Serve(nc, "route", Rules{Shape: schedule.Shape{Key: "{path.1}"}}, now, func(s *Session) {
		s.Run(func(_ Stamp, requests []Request) {
			for _, r := range requests {
				s.Send(Reply{ID: r.ID, Detail: r.Subject})
			}
		})
	})
	natstest.Must(t, err)
	client, err := Dial(t.Context(), nc, "route", now)
	natstest.Must(t, err)
	subjects := []string{"a", strings.Repeat("x", 2*int(nc.MaxPayload())), ""}
	client.Send(Request{Subject: subjects[0]})
	heard := 0
	err = client.Run(func() int { return 0 }, func(r *Reply) {
		if r.ID != uint64(heard) || r.Detail != subjects[heard] {
			t.Errorf("reply %d has the ID %d and %d bytes", heard, r.ID, len(r.Detail))
		}
		heard++
		if heard < len(subjects) {
			client.Send(Request{ID: uint64(heard), Subject: subjects[heard]})
		} else {
			client.pipe.read-- // The next message now seems to have skipped one.
		}
	})
	if !errors.Is(err, errGap) || heard != len(subjects) || client.Rules.Shape.Key != "{path.1}" {
		t.Errorf("after %d replies under %v: %v", heard, client.Rules, err)
	}
}
