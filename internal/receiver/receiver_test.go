package receiver

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/shaper/shaper/message"
)

// These are timelines of single rules. Package schedule tests them together, on whole populations.

var (
	delivered = message.Answer{Outcome: message.Delivered}
	failed    = message.Answer{Outcome: message.Failed}
)

// timeline is a route on virtual time.
type timeline struct {
	*Route
	t   *testing.T
	now Instant
}

func newTimeline(t *testing.T, change func(*Policy)) *timeline {
	p := Policy{Keyed: true, Limited: true, Attempts: 12, Backoff: time.Second, MaxBackoff: time.Minute}
	if change != nil {
		change(&p)
	}
	r := &timeline{New(1), t, Instant(time.Hour)}
	r.SetPolicy(p)
	return r
}

func (r *timeline) pass(d time.Duration) { r.now += Instant(d) }

// call waits until the line may send, and makes a call that is answered at once.
func (r *timeline) call(l *Line, m *History, a message.Answer) Verdict {
	r.t.Helper()
	for h := r.Check(l, r.now); h.Reason != None; h = r.Check(l, r.now) {
		if h.Until == Never {
			r.t.Fatalf("the line is held for ever: %+v", h)
		}
		r.now = h.Until
	}
	return r.Answered(l, r.Start(l, r.now), &a, m, false, r.now)
}

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestEachTestThatPassesDoublesTheFailuresBeforeTheNext(t *testing.T) {
	r := newTimeline(t, nil)
	l := r.NewLine()
	failuresUntilTest := func() (n int) {
		for ; r.Pick(&l) != NewestUntried; n++ {
			r.call(&l, &History{}, failed)
		}
		return n
	}
	for _, failures := range []int{5, 10, 20} {
		want(t, "failures", failuresUntilTest(), failures)
		r.call(&l, &History{}, delivered)
	}
	r.call(&l, &History{}, delivered)
	want(t, "failures after a message has passed in its turn", failuresUntilTest(), 5)
	r.call(&l, &History{}, failed)
	want(t, "state after a test that fails", l.State(r.now), Down)
}

func TestRepeatFailuresUseAttemptsAndAreNoOutage(t *testing.T) {
	r := newTimeline(t, nil)
	l, m := r.NewLine(), &History{}
	for attempt := 1; attempt <= 12; attempt++ {
		want(t, "exhausted", r.call(&l, m, failed).Exhausted, attempt == 12)
	}
	want(t, "state", l.State(r.now), Sound)
}

func TestTrialsThatAreToldToWaitComeEverMoreSeldom(t *testing.T) {
	r := newTimeline(t, nil)
	var gaps []time.Duration
	for range suspectLines + 18 {
		l, before := r.NewLine(), r.now
		r.call(&l, &History{}, message.Answer{Outcome: message.Throttled, Wait: time.Hour})
		gaps = append(gaps, time.Duration(r.now-before))
	}
	for trial, gap := range map[int]time.Duration{2: trialGap, 11: trialGap, 12: time.Second, 13: 2 * time.Second, 17: 30 * time.Second, 18: 30 * time.Second} {
		want(t, "a trial's gap", gaps[suspectLines+trial-1], gap)
	}
	sound := r.NewLine()
	r.call(&sound, &History{}, delivered)
	want(t, "cautious after a success", r.Cautious(), false)
}

func TestHungCallsDoNotCountAgainstALineWithNothingInFlight(t *testing.T) {
	r := newTimeline(t, func(p *Policy) { p.MaxConcurrency = 200 })
	for _, calls := range []int{64, 128, 192, 200, 200} {
		for l := new(r.NewLine()); r.Check(l, r.now).Reason == None; l = new(r.NewLine()) {
			r.Start(l, r.now)
		}
		want(t, "calls in flight", r.Calls(), calls)
		r.pass(hungAfter)
	}
}

func TestRecentCallsAgreeWithAList(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	var recent recentCalls
	var started []Instant
	for now := Instant(time.Hour); now < Instant(time.Hour+time.Minute); now += Instant(random.Int64N(int64(20 * time.Millisecond))) {
		if i := random.IntN(2*len(started) + 1); i < len(started) {
			recent.add(started[i], -1)
			started[i], started = started[len(started)-1], started[:len(started)-1]
		} else {
			recent.add(now, 1)
			started = append(started, now)
		}
		within := func(d time.Duration) (n int) {
			for _, at := range started {
				if now-at < Instant(d) {
					n++
				}
			}
			return n
		}
		if got := recent.count(now); got < within(hungAfter*9/10) || got > within(hungAfter) {
			t.Fatalf("%d calls are recent, of %v at %d", got, started, now)
		}
	}
}
