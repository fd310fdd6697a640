package shaper

import (
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/stats"
)

// settler takes a message that the scheduler has ended through three stages, each only once the stage before is
// done: its dead letter is stored, its result is published, and it is settled, which counts it and acks its source.
// The engine's mutex guards the settler.
type settler struct {
	runner           *runner
	letters, results settleStage
	acks             []uint64

	letterProblem error
	// settled counts the messages that have been through all the stages.
	settled uint64
	// markDue says that the source's mark, its record of progress, should be saved soon. Since the last save, a
	// message was parked or dead-lettered, or was settled and would be judged wrongly if the source gave it again:
	// an overflowed message is not metered twice, and a superseded message may no longer have a successor.
	markDue    bool
	lastLogged *schedule.Disposition
}

// settleStage holds the messages that wait for one of a settler's stages. One group is under way at a time.
type settleStage struct {
	waiting  []*schedule.Item
	underWay []*schedule.Item
}

// take returns the next group, or nil if none can start. The settler clears underWay when the group is done.
func (s *settleStage) take() []*schedule.Item {
	if s.underWay != nil || len(s.waiting) == 0 {
		return nil
	}
	group := s.waiting
	s.waiting, s.underWay = nil, group
	return group
}

// waitingLocked counts the messages whose next stage has not started.
func (s *settler) waitingLocked() int { return len(s.letters.waiting) + len(s.results.waiting) }

// addLocked takes a message that the scheduler has ended.
func (s *settler) addLocked(it *schedule.Item) {
	r := s.runner
	if r.callers != nil {
		r.callers.endedLocked(it)
	}
	switch d := it.Disposition; {
	case d == nil || d.Drop:
		s.afterLetterLocked(it)
	case r.stores.deadLetters == nil:
		r.monitor.warnRarelyLocked("lost", "dropping messages, since their dead letters cannot be stored",
			zap.String("reason", string(d.Reason)), zap.Error(errNoJetStream))
		it.Disposition = &schedule.Disposition{Reason: d.Reason, Detail: d.Detail, Drop: true}
		s.afterLetterLocked(it)
	default:
		s.letters.waiting = append(s.letters.waiting, it)
	}
	r.markDirtyLocked()
}

// flushLocked starts each stage that has messages waiting.
func (s *settler) flushLocked() {
	s.ackLocked()
	s.storeLettersLocked()
	s.publishResultsLocked()
}

func (s *settler) storeLettersLocked() {
	group := s.letters.take()
	if group == nil {
		return
	}
	r := s.runner
	letters := lettersOf(r.plan, group)
	var errs []error
	r.startTaskLocked(func() { errs = r.stores.deadLetters.Put(r.writes, letters) }, func(now schedule.Instant) {
		s.letters.underWay, s.letterProblem = nil, nil
		for i, it := range group {
			if errs == nil || errs[i] == nil {
				s.afterLetterLocked(it)
			} else {
				s.letterProblem = errs[i]
				it.DeadLetterBlocked(now)
			}
		}
	})
}

func lettersOf(p *plan, items []*schedule.Item) []deadletter.Letter {
	letters := make([]deadletter.Letter, len(items))
	for i, it := range items {
		letters[i] = deadletter.Letter{
			Message: &it.Message, Route: p.Name, RouteID: p.ID, Reason: it.Disposition.Reason, Detail: it.Disposition.Detail,
			KeepID: it.MayHaveActed(),
		}
	}
	return letters
}

// afterLetterLocked moves on a message whose dead letter is stored, or that needs none.
func (s *settler) afterLetterLocked(it *schedule.Item) {
	if s.wantsResultsLocked() {
		s.runner.ensureEntryLocked(it)
		s.results.waiting = append(s.results.waiting, it)
	} else {
		s.settleLocked(it)
	}
}

// wantsResultsLocked reports whether outcomes and answers go anywhere: to the route's results subject, or to a
// Reader that takes results.
func (s *settler) wantsResultsLocked() bool {
	_, wants := s.runner.reader.(resultReader)
	return wants || s.runner.plan.results != nil
}

func (s *settler) publishResultsLocked() {
	group := s.results.take()
	if group == nil {
		return
	}
	r, p := s.runner, s.runner.plan
	var err error
	r.startTaskLocked(func() {
		tellReader(r.reader, group)
		err = publishResults(r.writes, r.stores, p, group)
	}, func(schedule.Instant) {
		s.results.underWay = nil
		if err != nil {
			r.monitor.warnRarelyLocked("results", "some results could not be published", zap.Error(err))
		}
		// The messages are settled even after an error. Otherwise their calls would be repeated.
		for _, it := range group {
			s.settleLocked(it)
		}
	})
}

// settleLocked counts a message's outcome, and queues its ack.
func (s *settler) settleLocked(it *schedule.Item) {
	r := s.runner
	countOutcome(r.totals, it)
	s.settled++
	r.orders.settledLocked(it)
	s.markDue = s.markDue || s.runner.route.Collapses()
	if d := it.Disposition; d != nil {
		// A delivery is recorded with its call.
		r.engine.history.Ended(r.env.RouteID, &it.Message, outcomeOf(it), d.Reason, int64(r.engine.now))
		s.markDue = s.markDue || !d.Drop || d.Reason == message.ReasonOverflow
		if d.Reason != message.ReasonSuperseded {
			s.logLocked(d)
		}
	}
	if it.Settled() {
		s.acks = append(s.acks, it.Sequence)
	}
	if it.Reusable() {
		r.engine.freeItems.keep(it)
	}
}

func countOutcome(totals *stats.Totals, it *schedule.Item) {
	switch d := it.Disposition; {
	case d == nil:
		totals.Delivered++
	case d.Drop:
		totals.Dropped++
	default:
		totals.DeadLettered++
		totals.DeadLetteredBy[string(d.Reason)]++
	}
}

func (s *settler) logLocked(d *schedule.Disposition) {
	if d == s.lastLogged {
		return
	}
	s.lastLogged = d
	what := "dead-lettering messages"
	if s.runner.callers != nil {
		what = "callers are going without an answer from the API"
	} else if d.Drop {
		what = "dropping messages"
	}
	s.runner.monitor.warnRarelyLocked(string(d.Reason), what, zap.String("reason", string(d.Reason)), zap.String("detail", d.Detail))
}

func (s *settler) ackLocked() {
	if len(s.acks) > 0 {
		s.runner.reader.Ack(s.acks)
		s.acks = s.acks[:0]
	}
}
