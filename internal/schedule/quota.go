package schedule

import "github.com/shaper/shaper/message"

// quota is the receiver's own count, as one more limit. Calls in flight may not be in that count
// yet, so they come off it.
type quota struct {
	known     bool
	remaining int64
	// resetAt is zero once it has passed. remaining is then a guess, until the next answer.
	resetAt  Instant
	rolledAt Instant
	then     int64
	// heard is the serial of calls when remaining was last set. Answers to calls that had already
	// started by then may be older news, though they come later.
	heard int64
}

func (q *quota) hold(now Instant, calls int) (Instant, hold) {
	if q.resetAt != 0 && now >= q.resetAt {
		q.remaining, q.resetAt, q.rolledAt = q.then, 0, now
	}
	switch {
	case q.remaining > int64(calls):
		return 0, holdNone
	case q.resetAt != 0:
		return q.resetAt, holdQuota
	case calls > 0:
		return Never, holdQuota
	}
	return 0, holdNone
}

func (r *Route) hearQuota(l *line, c Call, a *message.Answer, now Instant) {
	said := a.Quota
	if said.Reset <= 0 {
		r.health.quota.unannounced()
		if l.health != nil {
			l.health.quota.unannounced()
		}
		return
	}
	h, _ := r.throttleScope(l, a.WholeRoute)
	q := &h.quota
	if q.then = max(q.then, said.Remaining+1); said.Then > 0 {
		q.then = said.Then
	}
	switch {
	case q.known && c.Started < q.rolledAt:
		q.remaining--
	case !q.known || q.resetAt == 0 || c.serial > q.heard || said.Remaining <= q.remaining:
		q.known, q.remaining, q.heard = true, said.Remaining, r.s.turn
		q.resetAt = now + Instant(min(said.Reset, longestPause))
		if said.Remaining <= 0 {
			r.keepPause(l, h, q.resetAt, now)
		}
	}
}

// unannounced counts a call whose answer named no quota.
func (q *quota) unannounced() {
	if q.known {
		q.remaining--
		q.known = q.resetAt != 0
	}
}
