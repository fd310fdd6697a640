package receiver

import "github.com/shaper/shaper/message"

// quota is the receiver's own count of the calls that it will still take. Calls in flight may not be
// in that count yet, so they are taken off it.
type quota struct {
	known     bool
	remaining int64
	// resetAt is zero once it has passed, at rolledAt. remaining is then a guess, until the next answer.
	resetAt  Instant
	rolledAt Instant
	// afterReset is how many calls are expected to be allowed after resetAt.
	afterReset int64
	// setSerial is the route's serial when remaining was last set. The answer to a call that had started
	// by then may have an older count, although it comes later.
	setSerial int64
}

func (q *quota) hold(now Instant, calls int) Hold {
	if q.resetAt != 0 && now >= q.resetAt {
		q.remaining, q.resetAt, q.rolledAt = q.afterReset, 0, now
	}
	switch {
	case q.remaining > int64(calls):
		return Hold{}
	case q.resetAt != 0:
		return Hold{Reason: Quota, Until: q.resetAt}
	case calls > 0:
		return Hold{Reason: Quota, Until: Never}
	}
	return Hold{}
}

func (r *Route) updateQuota(l *Line, c Call, a *message.Answer, v *Verdict, now Instant) {
	said := a.Quota
	if said.Reset <= 0 {
		r.throttle.quota.countUnannounced()
		if l.trouble != nil {
			l.trouble.throttle.quota.countUnannounced()
		}
		return
	}
	t := r.throttleOf(l, a.WholeRoute)
	q := &t.quota
	q.afterReset = max(q.afterReset, said.Remaining+1)
	if said.Then > 0 {
		q.afterReset = said.Then
	}
	switch {
	case q.known && c.Started < q.rolledAt:
		// The answer describes the window before, but the call may have counted in this one.
		q.remaining--
	case !q.known || q.resetAt == 0 || c.serial > q.setSerial || said.Remaining <= q.remaining:
		q.known, q.remaining, q.setSerial = true, said.Remaining, r.serial
		q.resetAt = now + Instant(min(said.Reset, longestPause))
		v.keepPause(t, t == &r.throttle, now)
	}
}

// countUnannounced counts a call whose answer named no quota.
func (q *quota) countUnannounced() {
	if q.known {
		q.remaining--
		q.known = q.resetAt != 0
	}
}
