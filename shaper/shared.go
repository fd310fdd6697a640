package shaper

import (
	"context"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/store/control"
)

// sharedLimit is the stored state of a shared limit, which is open while any of its routes runs. The
// worker's mutex guards it.
type sharedLimit struct {
	limit budget.Limit
	// opened is closed once writer or err is set.
	opened chan struct{}
	writer *stateWriter
	err    error

	users     int
	leaseLost bool
}

// accepts reports whether a route with the limit l can start now. If not, s must close first. s may be nil.
func (s *sharedLimit) accepts(l Limit) bool {
	return s == nil || s.users > 0 && !s.leaseLost && s.limit.Key == l.Key && s.limit.Cost == l.Cost
}

// joinSharedLocked returns the shared ones among a route's limits, and opens those that no route uses yet.
func (w *Worker) joinSharedLocked(limits []budget.Limit) (joined []*sharedLimit) {
	for _, l := range limits {
		if !l.Shared {
			continue
		}
		owner := control.SharedOwner(l.Name)
		if w.shared[owner] == nil {
			s := &sharedLimit{limit: l, opened: make(chan struct{})}
			w.shared[owner] = s
			go func() {
				defer close(s.opened)
				ctx, cancel := context.WithTimeout(w.outOfTime, 3*requestTimeout)
				defer cancel()
				s.writer, s.err = openStateWriter(ctx, w.engine, w.backend.stores, owner, []budget.Limit{l})
			}()
		}
		w.shared[owner].users++
		joined = append(joined, w.shared[owner])
	}
	return joined
}

// leaveSharedLocked undoes joinSharedLocked. The last route to leave a limit has it saved and closed.
func (w *Worker) leaveSharedLocked(joined []*sharedLimit, leaseLost bool) {
	for _, s := range joined {
		s.leaseLost = s.leaseLost || leaseLost
		s.users--
		if s.users > 0 {
			continue
		}
		go func() {
			<-s.opened
			if s.err == nil {
				if err := s.writer.close(!s.leaseLost); err != nil {
					w.log.Warn("a shared limit's budgets were not saved, so its next start is as after a crash", zap.String("limit", s.limit.Name), zap.Error(err))
				}
			}
			w.mu.Lock()
			defer w.mu.Unlock()
			delete(w.shared, control.SharedOwner(s.limit.Name))
			signal(w.changed)
		}()
	}
}
