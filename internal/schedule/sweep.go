package schedule

import (
	"math"
	"slices"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/table"
)

// task is something to do to each line of a route. Tasks can be combined.
type task uint8

const (
	taskWake      task = 1 << iota // consider the line again
	taskRetime                     // bring the line's waits forward, if a new policy says so
	taskPurge                      // find what a purge covers
	taskRejudge                    // have the line's waits judged again
	taskEndOutage                  // forget the line's failures, and end its backoffs
	taskReset                      // also forget its pauses, learned rate and quota
)

// sweep is a visit to every line of a route. It is made a few lines at a time, so that a million lines
// delay no call.
type sweep struct {
	tasks task
	// left is the number of lines still to visit. They are visited from the last, so that a removal,
	// which moves the table's last line, hides none.
	left int
	// lastWait is the number of the last wait from before the sweep.
	lastWait uint64
}

const sweepStep = 256

// startSweep starts a sweep, or has the one under way begin again with more tasks. A route with few
// lines is swept at once.
func (r *Route) startSweep(tasks task, now Instant) {
	if r.sweep.tasks == 0 {
		r.s.sweeping = append(r.s.sweeping, r)
	}
	r.sweep = sweep{r.sweep.tasks | tasks, r.lines.Len(), r.waits.lastNumber}
	r.s.advanceSweep(r, now)
}

// advanceSweeps takes one route's sweep a step further.
func (s *Scheduler) advanceSweeps(now Instant) {
	if len(s.sweeping) > 0 {
		s.advanceSweep(s.sweeping[0], now)
	}
}

func (s *Scheduler) advanceSweep(r *Route, now Instant) {
	w := &r.sweep
	w.left = min(w.left, r.lines.Len())
	for work := sweepStep; w.left > 0; {
		work -= r.lines.All()[w.left-1].visit(w.tasks, w.lastWait, work, now)
		if work <= 0 {
			return
		}
		w.left--
	}
	rejudge := func(t *wait) { r.waits.rejudge(t, now) }
	if w.tasks&taskRejudge != 0 && r.waits.visit(&r.waits.scheduled, w.lastWait, sweepStep, rejudge) == sweepStep {
		return
	}
	w.tasks = 0
	s.sweeping = slices.DeleteFunc(s.sweeping, func(other *Route) bool { return other == r })
}

// visit carries out tasks for one line, and returns the work that took. If that is most or more, some
// of the line's waits may be left.
func (l *line) visit(tasks task, lastWait uint64, most int, now Instant) (work int) {
	r := l.route
	forgive := tasks&(taskEndOutage|taskReset) != 0
	if tasks&taskReset != 0 {
		r.receiver.Reset(&l.receiver, now)
		r.state.Values.Set(checkpoint.PausePrefix+l.key, "")
	} else if forgive {
		r.receiver.EndOutage(&l.receiver, now)
	}
	if first := l.front.first; forgive && first != nil {
		// An ordered line's first message, or its first batch, waits out its backoff in the line.
		for it := first; it != nil && it.retryAt() > 0; it = l.front.after(it) {
			it.progress.retryAt = 0
		}
	}
	if tasks&taskRetime != 0 {
		l.openedAt = min(l.openedAt, now)
	}
	if forgive || tasks&(taskRejudge|taskRetime) != 0 {
		work = r.waits.visit(&l.waits, lastWait, most, func(t *wait) {
			if tasks&taskRetime != 0 {
				r.waits.retime(t)
			}
			if forgive {
				r.waits.endBackoff(t)
			}
			if tasks&taskRejudge != 0 {
				r.waits.rejudge(t, now)
			}
		})
	}
	purged := tasks&taskPurge != 0 && r.purges.mayCover(l)
	r.purges.found = r.purges.found || purged
	if purged || forgive || tasks&taskWake != 0 {
		r.s.wake(l)
	}
	return work + 1
}

// SinkChanged ends every outage and backoff, since the new sink may work.
func (r *Route) SinkChanged(now Instant) {
	r.receiver.EndOutage(nil, now)
	r.startSweep(taskEndOutage, now)
}

// Reset ends the pauses that the receiver asked for, its outages, the rates that were learned from it
// and the backoffs of failed messages: for one key or, if key is nil, for the route and all its keys.
func (r *Route) Reset(key *string, now Instant) {
	if key == nil {
		r.receiver.Reset(nil, now)
		r.state.Values.Set(checkpoint.RoutePauseKey, "")
		r.startSweep(taskReset, now)
	} else if l := r.lines.Get(table.ShortKey(*key)); l != nil {
		l.visit(taskReset, r.waits.lastNumber, math.MaxInt, now)
	}
}
