package schedule

import (
	"time"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

const (
	longestPause = 24 * time.Hour
	// longestGuess bounds a pause that the receiver gave no length for.
	longestGuess = time.Minute
	// throttledLines different lines throttled with no success between pause the route.
	throttledLines = 3
)

// suspect is the last message that was throttled. If it alone keeps being so, the fault is its own.
type suspect struct {
	identity   uint64
	times      int
	othersPass bool
}

// throttleScope returns the health that a receiver's limits are taken to apply to.
func (r *Route) throttleScope(l *line, wholeRoute bool) (*health, *tally) {
	if wholeRoute || r.policy.ThrottleRoute || l == r.only {
		return &r.health, &r.tally
	}
	return r.healthOf(l), &l.tally
}

func (r *Route) throttled(l *line, c Call, a *message.Answer, now Instant) {
	r.tally.refused()
	l.tally.refused()
	wait := min(a.Wait, longestPause)
	h, t := r.throttleScope(l, a.WholeRoute)
	s := &h.suspect
	if s.identity != c.First.identity() {
		*s = suspect{identity: c.First.identity()}
	}
	s.times++
	if s.othersPass && s.times > 3 || s.times > 20 && (r.classifier.shape.Ordered || l.waiting() == 0) {
		r.useAttempt(c, a.Detail, wait, now)
		return
	}
	r.strike(h, t, c, wait, now)
	h.detail = a.Detail
	r.keepPause(l, h, h.pausedUntil, now)
	if whole := &r.health; h != whole {
		if len(whole.struckLines) == 0 || whole.shortest <= now {
			whole.shortest = Never
		}
		whole.struckLines = addDistinct(whole.struckLines, l.key, throttledLines)
		whole.shortest = min(whole.shortest, h.pausedUntil)
		if len(whole.struckLines) == throttledLines {
			// The shortest of the pauses is enough to find out whether the limit is the route's.
			r.strike(whole, &r.tally, c, min(wait, time.Duration(whole.shortest-now)), now)
			whole.detail = a.Detail
			r.keepPause(l, whole, whole.pausedUntil, now)
		} else if wait == 0 && h.strikes == 1 && whole.pace.settled {
			// The route is known to have a limit, and this may be it. But it may be the line's own,
			// so it only takes back some of the climb.
			whole.pace.backOff(whole.pace.floor * 0.9)
		}
	}
	if s.times >= 3 && !r.classifier.shape.Ordered {
		// Letting the next message try first shows whether this one is at fault.
		for it := c.First; it != nil; it = it.next {
			it.retryAt = h.pausedUntil + Instant(r.policy.Backoff)
		}
	}
	r.returnCall(c)
}

// strike pauses a line or route. With no wait to go by, it also lowers the rate.
func (r *Route) strike(h *health, t *tally, c Call, wait time.Duration, now Instant) {
	news := c.serial > h.struck
	if news {
		h.strikes++
		h.struck = r.s.turn
	}
	pause := Instant(wait)
	guess := r.backoff(h.strikes, min(r.policy.MaxBackoff, longestGuess))
	switch {
	case wait > 0 && h.strikes > 3:
		// A hint that is too short must not make a tight loop.
		pause = max(pause, r.backoff(h.strikes-3, min(r.policy.MaxBackoff, longestGuess))/8)
	case wait > 0:
	case !news:
		pause = 0
	case h.pace.settled && h.strikes == 1:
		// The rate is about right, and has only crept too high.
		pause = guess / 8
	case h.pace.settled:
		pause = r.backoff(h.strikes-1, min(r.policy.MaxBackoff, longestGuess)) / 2
	default:
		// Jitter must not cut it short of a receiver's window that is as long as the backoff.
		pause = guess * 4 / 3
	}
	h.pausedUntil = max(h.pausedUntil, now+pause)
	if wait == 0 {
		h.blind = true
		h.pace.lower(t, news && h.strikes == 1, now, max(h.pausedUntil, now))
	}
}

// keepPause has a long pause outlast a restart.
func (r *Route) keepPause(l *line, h *health, until, now Instant) {
	if until-now < Instant(time.Second) {
		return
	}
	key := checkpoint.RoutePauseKey
	if h != &r.health {
		key = checkpoint.PausePrefix + l.key
	}
	r.state.Values.Set(key, string(stored.AppendInts(nil, int64(max(until, h.pausedUntil)))))
}

// tally counts the calls that the receiver has lately accepted.
type tally struct {
	since, last Instant
	count       int32
}

func (t *tally) sent(now Instant) {
	switch {
	case now-t.last > Instant(2*time.Second) && t.count > 0 && now-t.last > t.last-t.since:
		// A quiet spell says nothing about what the receiver would have taken.
		*t = tally{since: now}
	case t.since == 0:
		t.since = now
	case now-t.since > Instant(2*time.Minute) || t.count > 1<<14:
		t.since, t.count = now-(now-t.since)/2, t.count/2
	}
	t.count, t.last = t.count+1, now
}

func (t *tally) refused() { t.count = max(t.count-1, 0) }

// pace is the rate found by being refused: it drops to about what was accepted, and climbs back, at
// first slowly. The zero pace is no limit.
type pace struct {
	rate float64 // calls a second
	next Instant
	// floor is the rate that the last refusal left.
	floor float64
	// settled is set once calls have been accepted at this rate.
	settled bool

	cycle   Instant // how often it climbs: about the period of the receiver's limit
	struck  Instant // when the present run of refusals began
	climbAt Instant
	step    float64
	climbs  int
}

func (p *pace) charge(now Instant) {
	if p.rate > 0 {
		const catchUp = Instant(2 * time.Millisecond)
		p.next = max(p.next, now-catchUp) + Instant(float64(time.Second)/p.rate)
	}
}

// lower takes a refusal. first says that it follows a success. Calls go on at resume.
func (p *pace) lower(t *tally, first bool, now, resume Instant) {
	if first {
		p.struck = now
	}
	switch {
	case first && p.settled:
		p.backOff(0)
	case t.count > 0 && resume > t.since && (!p.settled || resume-p.struck > p.cycle):
		accepted := float64(t.count) / time.Duration(resume-t.since).Seconds()
		if p.rate == 0 || accepted < p.rate {
			p.rate = accepted
		}
		// This is only an estimate, and a low one.
		p.step = 0.08
	}
	p.floor = p.rate
	p.cycle = min(max(p.cycle, resume-p.struck, Instant(time.Second)), Instant(time.Minute))
	p.climbAt, p.climbs = resume+p.cycle, 0
}

// backOff steps back from a rate that has crept too high. The limit lies within the last step.
func (p *pace) backOff(floor float64) {
	p.rate = max(p.rate*0.96/(1+p.step/2), floor)
	p.step, p.climbs = max(p.step/4, 0.004), 0
}

func (p *pace) climb(now Instant) {
	if p.rate == 0 {
		return
	}
	if p.settled = true; now < p.climbAt {
		return
	}
	p.rate *= 1 + p.step
	p.step, p.climbAt = min(p.step*1.2, 0.25), now+p.cycle
	if p.climbs++; p.climbs == 60 {
		// It has grown ten thousandfold with no refusal.
		*p = pace{}
	}
}
