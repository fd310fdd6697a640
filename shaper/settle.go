package shaper

import (
	"errors"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/message"
)

// A message that has ended goes through three steps, each only once the one before is done: its
// dead letter is stored, its result is published, and its source is acked.

// stage is the messages that wait for one of those steps. One group is under way at a time.
type stage struct {
	waiting []*schedule.Item
	busy    bool
}

// take returns the next group, or nil.
func (s *stage) take() []*schedule.Item {
	if s.busy || len(s.waiting) == 0 {
		return nil
	}
	group := s.waiting
	s.waiting, s.busy = nil, true
	return group
}

func (r *runner) ended(it *schedule.Item) {
	switch {
	case it.Disposition == nil || it.Disposition.Drop:
		r.announce(it)
	case r.stores.deadLetters == nil:
		r.lose(it, errNoJetStream)
	default:
		r.letters.waiting = append(r.letters.waiting, it)
	}
	r.markDirty()
}

var errNoJetStream = errors.New("the server has no JetStream")

// lose drops a core message whose dead letter has nowhere to go.
func (r *runner) lose(it *schedule.Item, why error) {
	r.logRarely("lost", "dropping messages, since their dead letters cannot be stored",
		zap.String("reason", string(it.Disposition.Reason)), zap.Error(why))
	it.Disposition = &schedule.Disposition{Reason: it.Disposition.Reason, Detail: it.Disposition.Detail, Drop: true}
	r.announce(it)
}

func (r *runner) storeLetters() {
	group := r.letters.take()
	if group == nil {
		return
	}
	letters := make([]deadletter.Letter, len(group))
	for i, it := range group {
		letters[i] = deadletter.Letter{
			Message: &it.Message, Route: r.plan.Name, RouteID: r.plan.ID, Reason: it.Disposition.Reason, Detail: it.Disposition.Detail,
			KeepID: it.MayHaveActed(),
		}
	}
	var errs []error
	r.background(func() { errs = r.stores.deadLetters.Put(r.writes, letters) }, func(now schedule.Instant) {
		r.letters.busy, r.letterProblem = false, nil
		for i, it := range group {
			switch {
			case errs == nil || errs[i] == nil:
				r.announce(it)
			case r.abandoning && it.Ref == 0:
				r.lose(it, errs[i])
			default:
				r.letterProblem = errs[i]
				it.DeadLetterBlocked(now)
			}
		}
	})
}

func (r *runner) announce(it *schedule.Item) {
	if !r.wantsResults() {
		r.settle(it)
	} else {
		r.results.waiting = append(r.results.waiting, it)
	}
}

func (r *runner) publishResults() {
	group, subject := r.results.take(), r.plan.results
	if group == nil {
		return
	}
	var err error
	r.background(func() {
		r.tellReader(group)
		if subject == nil {
			return
		}
		var msgs []*nats.Msg
		for _, it := range group {
			m := result(it)
			var bad error
			if m.Subject, bad = subject.Render(&it.Message); bad != nil {
				err = bad
				continue
			}
			msgs = append(msgs, m)
		}
		err = errors.Join(err, r.stores.publish(r.writes, msgs))
	}, func(schedule.Instant) {
		// The messages are settled even so. Otherwise their calls would be repeated.
		if r.results.busy = false; err != nil {
			r.logRarely("results", "some results could not be published", zap.Error(err))
		}
		for _, it := range group {
			r.settle(it)
		}
	})
}

func result(it *schedule.Item) *nats.Msg {
	const id, outcome, status, reason = "Shaper-Id", "Shaper-Outcome", "Shaper-Status", "Shaper-Reason"
	m := &nats.Msg{Header: natsmsg.Header(&it.Message, id, outcome, status, reason)}
	m.Header.Set(jetstream.MsgIDHeader, "result-"+it.Instance())
	m.Header.Set(id, it.ID())
	m.Header.Set(outcome, outcomeOf(it))
	if it.Disposition != nil {
		m.Header.Set(reason, string(it.Disposition.Reason))
	}
	if it.Answer != nil {
		m.Header.Set(status, strconv.Itoa(it.Answer.Status))
		m.Data = it.Answer.Body
		if it.Answer.Truncated {
			m.Header.Set("Shaper-Truncated", "true")
		}
	}
	return m
}

func outcomeOf(it *schedule.Item) string {
	switch {
	case it.Disposition == nil:
		return "delivered"
	case it.Disposition.Drop:
		return "dropped"
	}
	return "dead_lettered"
}

func (r *runner) settle(it *schedule.Item) {
	switch d := it.Disposition; {
	case d == nil:
		r.totals.Delivered++
	case d.Drop:
		r.totals.Dropped++
		r.logDisposition("dropping messages", d)
	default:
		r.totals.DeadLettered++
		r.totals.DeadLetteredBy[string(d.Reason)]++
		r.logDisposition("dead-lettering messages", d)
	}
	r.settled++
	r.markDue = r.markDue || it.Disposition != nil && it.Disposition.Reason == message.ReasonOverflow
	if it.Settled() {
		r.acks = append(r.acks, it.Sequence)
	}
	if it.Reusable() {
		r.engine.spareItems.keep(it)
	}
}

func (r *runner) logDisposition(what string, d *schedule.Disposition) {
	if d != r.lastLogged {
		r.lastLogged = d
		r.logRarely(string(d.Reason), what, zap.String("reason", string(d.Reason)), zap.String("detail", d.Detail))
	}
}

// logRarely logs the start of a run of like events, and none of the rest of it.
func (r *runner) logRarely(kind, message string, fields ...zap.Field) {
	now := time.Now()
	if now.Sub(r.logged[kind]) > 5*time.Minute {
		r.log.Warn(message, fields...)
	}
	r.logged[kind] = now
}

var shutdown = &schedule.Disposition{Reason: message.ReasonShutdown, Detail: "the worker stopped before its turn came"}

// explainFull adds what to do to an error from a store that is full.
func explainFull(err error, advice string) string {
	if store.IsFull(err) {
		return err.Error() + ": " + advice
	}
	return err.Error()
}
