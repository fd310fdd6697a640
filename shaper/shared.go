package shaper

import (
	"context"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/store/control"
)

// sharedAccount is the account of a shared limit, which is open while any of its routes runs. It
// belongs to the worker's mutex.
type sharedAccount struct {
	limit budget.Limit
	// opened is closed once account or err is set.
	opened  chan struct{}
	account *account
	err     error

	users int
	lost  bool
}

// takes reports whether a route with this shared limit can start. If not, the account must close
// first.
func (s *sharedAccount) takes(l Limit) bool {
	return s == nil || s.users > 0 && !s.lost && s.limit.Key == l.Key && s.limit.Cost == l.Cost
}

func (w *Worker) useShared(limits []budget.Limit) (accounts []*sharedAccount) {
	for _, l := range limits {
		if !l.Shared {
			continue
		}
		owner := control.SharedOwner(l.Name)
		if w.shared[owner] == nil {
			s := &sharedAccount{limit: l, opened: make(chan struct{})}
			w.shared[owner] = s
			go func() {
				defer close(s.opened)
				ctx, cancel := context.WithTimeout(context.Background(), 3*requestTimeout)
				defer cancel()
				s.account, s.err = openAccount(ctx, w.engine, w.site.stores, owner, []budget.Limit{l})
			}()
		}
		w.shared[owner].users++
		accounts = append(accounts, w.shared[owner])
	}
	return accounts
}

func (w *Worker) leaveShared(accounts []*sharedAccount, lost bool) {
	for _, s := range accounts {
		s.lost = s.lost || lost
		if s.users--; s.users > 0 {
			continue
		}
		go func() {
			<-s.opened
			ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
			defer cancel()
			if s.err == nil {
				if err := s.account.close(ctx, !s.lost); err != nil {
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
