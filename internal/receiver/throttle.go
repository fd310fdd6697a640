package receiver

import (
	"time"

	"github.com/shaper/shaper/message"
)

const (
	longestPause = 24 * time.Hour
	// longestGuess bounds a pause that the receiver gave no length for. With the time that a learned
	// rate takes to climb, it has the full rate back within 30 s of the last refusal.
	longestGuess = 10 * time.Second
	// shortestKeptPause is the shortest pause that outlasts a restart.
	shortestKeptPause = time.Second

	// A refusal normally uses no attempt. It does from a message's ownFaultRefusals-th, if other calls
	// succeed meanwhile. It does after loneRefusals, if the line has no other message to try.
	ownFaultRefusals = 4
	loneRefusals     = 20
)

// throttle is what refusals and announced quotas say about a line, or about a route.
type throttle struct {
	pausedUntil Instant
	// strikes counts the refusals since the last success. Calls that were in flight together count as
	// one. lastThrottledCall is the route's serial at the last strike.
	strikes           int
	lastThrottledCall int64
	// noHint says that the last strike did not say how long to wait.
	noHint bool
	detail string

	pace  pace
	quota quota
}

func (t *throttle) hold(now Instant, calls int) Hold {
	switch {
	case t.pausedUntil > now:
		return Hold{Reason: Throttled, Until: t.pausedUntil}
	case t.noHint && calls > 0:
		// One call at a time finds out when the receiver has room again.
		return Hold{Reason: Throttled, Until: Never}
	case t.pace.next > now:
		return Hold{Reason: Learned, Until: t.pace.next}
	case t.quota.known:
		return t.quota.hold(now, calls)
	}
	return Hold{}
}

// lapsesAt returns when nothing that t knows can hold back a call any more.
func (t *throttle) lapsesAt() Instant { return max(t.pausedUntil, t.quota.resetAt, t.pace.endsAt) }

// throttlesRoute reports whether a receiver's limit is taken to be the route's and not one line's. A line with
// a host or credentials of its own cannot speak for the others.
func (r *Route) throttlesRoute(answerSaysSo bool) bool {
	return answerSaysSo && !r.policy.SeparateReceivers || r.policy.ThrottleRoute || !r.policy.Keyed
}

func (r *Route) throttleOf(l *Line, wholeRoute bool) *throttle {
	if r.throttlesRoute(wholeRoute) {
		return &r.throttle
	}
	return &l.ensureTrouble().throttle
}

// Pause restores a pause from before a restart: of l, or of the route if l is nil.
func (r *Route) Pause(l *Line, until Instant) {
	if l == nil {
		r.throttle.pausedUntil = until
	} else {
		l.ensureTrouble().throttle.pausedUntil = until
	}
}

// PausedUntil returns the end of the last pause of the whole route, or of the quota that it used up.
func (r *Route) PausedUntil() Instant { return r.throttle.pauseEnd() }

func (t *throttle) pauseEnd() Instant {
	if t.quota.known && t.quota.remaining <= 0 {
		return max(t.pausedUntil, t.quota.resetAt)
	}
	return t.pausedUntil
}

// throttled takes a call that was refused as too many.
func (r *Route) throttled(l *Line, c Call, a *message.Answer, m *History, alone bool, v *Verdict, now Instant) {
	wait, wholeRoute := min(a.Wait, longestPause), r.throttlesRoute(a.WholeRoute)
	t, accepted, lastOKCall := &r.throttle, &r.accepted, r.lastOKCall
	if wholeRoute {
		l.troubles++
		l.ensureTrouble()
	} else {
		t, accepted, lastOKCall = &r.countTrouble(l, c, a, m.Troubles == 0, now).throttle, &l.accepted, l.lastOKCall
	}
	m.singledOut = m.singledOut || m.refusals > 0 && lastOKCall > m.troubleSerial
	m.refusals++
	if m.singledOut && m.refusals >= ownFaultRefusals {
		r.useAttempt(m, wait, v, now)
		return
	}
	if alone && m.refusals > loneRefusals {
		r.useAttempt(m, wait, v, now)
	} else if wait == 0 {
		v.RetryAt = now + r.backoff(int(m.refusals), longestGuess)
	}
	// A refusal with no hint delays only its message, if no other is refused or refusals are rare.
	if wait == 0 && (m.singledOut || t.strikes == 0 && accepted.toleratesRefusal()) {
		return
	}
	r.strike(t, c, wait, now)
	t.noHint, t.detail = wait == 0, a.Detail
	v.keepPause(t, wholeRoute, now)
}

// strike pauses a line or a route: for as long as the receiver asked, or else for a growing guess.
func (r *Route) strike(t *throttle, c Call, wait time.Duration, now Instant) {
	newStrike := c.serial > t.lastThrottledCall
	if newStrike {
		t.strikes++
		t.lastThrottledCall = r.serial
	}
	// With a hint, the guess applies only from the fourth strike. It keeps a hint that is too short from
	// making a tight loop.
	doublings := t.strikes - 1
	if wait > 0 {
		doublings = t.strikes - 4
	}
	if newStrike && doublings >= 0 {
		wait = max(wait, doubled(r.policy.Backoff/8, doublings, min(r.policy.MaxBackoff, longestGuess)))
	}
	t.pausedUntil = max(t.pausedUntil, now+Instant(wait))
}

// succeeded ends a run of strikes. If they gave no hint, it lowers the rate to what was accepted.
func (t *throttle) succeeded(accepted *tally, c Call, now Instant) {
	if t.strikes == 0 || c.serial <= t.lastThrottledCall {
		return
	}
	if t.noHint {
		t.pace.lower(accepted.restart(now), now)
	}
	t.strikes, t.noHint = 0, false
}

func (v *Verdict) keepPause(t *throttle, wholeRoute bool, now Instant) {
	if until := t.pauseEnd(); until-now >= Instant(shortestKeptPause) {
		v.PausedUntil, v.RoutePaused = until, wholeRoute
	}
}
