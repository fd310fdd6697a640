package shaper

import (
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// listen keeps the right subscription, or none, for a core route that is not running here: one if the
// route is about to start, with its present subjects.
func (w *Worker) listen(s *slot, p *plan) {
	role := lease.None
	if p != nil && !w.stopping {
		role = w.site.leases.Lease(p.leases[0]).Role
	}
	coming := role == lease.Next || role == lease.Run
	old, core := s.listening, coming && p.Source.MemoryLimit() > 0
	open := old == nil && core && role == lease.Next
	replace := old != nil && old.reader != nil && (!coming || old.pending(p))
	if !open && !replace {
		return
	}
	l, left := &listener{plan: p}, s.left
	s.listening, s.left = l, nil
	var env Env
	if core {
		env = w.env(w.site, p, w.plans)
	}
	go func() {
		// The new subscription comes before the old one goes, so that no message falls between.
		var reader Reader
		if core {
			ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
			defer cancel()
			if opened, err := p.Source.Open(ctx, env, nil); err == nil {
				reader = opened // or else the run will find the same fault, and report it
			}
		}
		if old != nil {
			if left = drain(old.reader, left); reader == nil {
				w.handOn(s, old.plan, left)
				left = nil
			} else {
				// While there were two subscriptions, the server dealt messages to both.
				left, _ = reader.Read(context.Background(), left)
				slices.SortStableFunc(left, func(a, b Message) int { return a.Published.Compare(b.Published) })
			}
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		if l.reader, s.left = reader, left; reader == nil {
			s.listening = nil
		}
		if reader != nil || old != nil {
			signal(w.changed)
		}
	}()
}

// drain closes a reader, and appends what it had taken in.
func drain(reader Reader, msgs []Message) []Message {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	reader.Stop()
	for err := error(nil); err == nil; {
		msgs, err = reader.Read(ctx, msgs)
	}
	_ = reader.Close(ctx) // a core source has nothing to hand back
	return msgs
}

// handOn parks core messages for whichever worker runs their route next.
func (w *Worker) handOn(s *slot, p *plan, left []Message) {
	msgs := make([]*message.Message, len(left))
	for i := range left {
		msgs[i] = &left[i]
	}
	dropped, err := len(msgs), errNoJetStream
	if w.site.parking != nil && len(msgs) > 0 {
		ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
		defer cancel()
		var refs []stored.Ref
		refs, err = w.site.parking.WriteReplay(ctx, p.ID, msgs)
		for _, ref := range refs {
			if ref != 0 {
				dropped--
			}
		}
	}
	if dropped > 0 {
		w.log.Warn("dropping core messages that cannot be stored", zap.String("route", p.Name), zap.Int("messages", dropped), zap.Error(err))
		w.engine.do(func(schedule.Instant) { s.totals.Dropped += uint64(dropped) })
	}
}
