package budget

import (
	"slices"
	"time"

	"github.com/shaper/shaper/internal/stored"
)

// creditLife is how long a block that was written ahead may be spent. After a crash it counts as
// spent when it lapsed, so a short life keeps that close to the truth. The time that the last write
// took is added, or a slow store would only ever bring credit that had lapsed.
const creditLife = Instant(2 * time.Second)

// changes is what a set has not yet handed out in a Batch.
type changes struct {
	budgets []change
	asked   bool // a line is waiting for one of them
	meters  bool // one of them has a meter
}

type change struct {
	limit  *Limiter
	budget *Budget
	// asked is the cost that a line is waiting to be able to charge, if any.
	asked int64
}

// compaction keeps a journal in proportion to what is live. A snapshot writes all of that again, in
// steps, after which what came before is trimmed.
type compaction struct {
	starting bool // the next batch begins a snapshot
	walking  bool
	limit    int // the next budget to write
	budget   int
}

// Batch is the budgets' part of one write to the journal. A Set has one out at a time.
type Batch struct {
	// Once the batch that ends a snapshot is stored, all before the batch that started it can go.
	StartsSnapshot, EndsSnapshot bool
	// Entries go before anything else that shares the write, and Last after it.
	Entries, Last []stored.Entry

	made    Instant
	budgets []grant
}

// grant is credit that becomes usable once its batch is stored.
type grant struct {
	change
	before, credit int64 // the budget's credit when the batch was made, and as the batch has it
	lapse          Instant
}

// touch puts b in the next batch.
func (s *Set) touch(l *Limiter, b *Budget) {
	if b.change == 0 {
		s.pending.budgets = append(s.pending.budgets, change{limit: l, budget: b})
		b.change = int32(len(s.pending.budgets))
	}
	s.pending.meters = s.pending.meters || b.meter != nil
}

// ask has credit for at least cost written ahead, unless a write for b is already under way.
func (s *Set) ask(l *Limiter, b *Budget, cost int64) {
	if b.saving {
		return
	}
	s.touch(l, b)
	c := &s.pending.budgets[b.change-1]
	c.asked, s.pending.asked = max(c.asked, cost), true
}

// Urgent reports whether messages, or a stop, are waiting for the next Batch.
func (s *Set) Urgent() bool {
	return s.pending.asked || s.compaction.starting || s.closing && s.compaction.walking
}

// Dirty reports whether there is anything for a Batch.
func (s *Set) Dirty() bool {
	return s.Urgent() || len(s.pending.budgets) > 0 || s.compaction.walking
}

// Snapshotting reports whether a snapshot is under way.
func (s *Set) Snapshotting() bool { return s.compaction.walking }

// Stored returns the number of live budgets that the journal holds.
func (s *Set) Stored() int { return s.storedBudgets }

// Snapshot has the next batches write all that is live, so that older entries can go.
func (s *Set) Snapshot() {
	s.compaction.starting, s.compaction.walking = true, true
}

// Close has the exact state written, so that the next holder wastes nothing. Nothing may be charged
// after it. The caller writes batches until the set is no longer Dirty.
func (s *Set) Close() {
	s.closing = true
	s.Snapshot()
}

// Batch returns what has changed. The caller stores it, and then calls Saved.
func (s *Set) Batch(now Instant) *Batch {
	batch := &Batch{StartsSnapshot: s.compaction.starting, made: now}
	if batch.StartsSnapshot {
		s.compaction = compaction{walking: true}
		batch.Entries = append(batch.Entries, s.header(now))
	}
	if s.compaction.walking {
		batch.EndsSnapshot = s.walk(now)
	}
	// The watermark goes first: if only part of a batch is stored, too little is metered, not too much.
	if s.pending.meters || batch.StartsSnapshot {
		batch.Entries = append(batch.Entries, s.watermarkEntry())
	}
	buf := make([]byte, 0, 48*len(s.pending.budgets))
	batch.budgets = make([]grant, 0, len(s.pending.budgets))
	batch.Entries = slices.Grow(batch.Entries, len(s.pending.budgets))
	for _, c := range s.pending.budgets {
		gr := s.grant(c, now)
		batch.budgets = append(batch.budgets, gr)
		start := len(buf)
		buf = s.appendBudget(buf, gr)
		batch.Entries = append(batch.Entries, stored.Entry{Key: budgetKey(c), Value: buf[start:len(buf):len(buf)]})
	}
	if batch.EndsSnapshot && s.closing && !s.recovering(now) {
		batch.Last = append(batch.Last, stored.Entry{Key: closedKey, Value: []byte{1}})
	}
	s.pending = changes{}
	return batch
}

// walk puts the snapshot's next budgets in the batch, and reports whether they are its last.
func (s *Set) walk(now Instant) (done bool) {
	c := &s.compaction
	for n := 4 * tidyStep; c.limit < len(s.limits); c.limit, c.budget = c.limit+1, 0 {
		l := s.limits[c.limit]
		for ; c.budget < l.budgets.Len(); c.budget++ {
			if n--; n < 0 {
				return false
			}
			b := l.budgets.All()[c.budget]
			l.follow(b)
			if s.closing {
				b.credit = 0
			}
			if !b.fresh(now, s.metered()) {
				s.touch(l, b)
			}
		}
	}
	c.walking = false
	return true
}

func (s *Set) grant(c change, now Instant) grant {
	b := c.budget
	c.limit.follow(b)
	if !b.stored {
		s.storedBudgets++
	}
	b.change, b.saving, b.stored = 0, true, true
	gr := grant{change: c, before: b.credit, credit: b.credit, lapse: b.lapse}
	if c.asked > 0 && !s.closing {
		// The old credit is spent while this is written, so the new has no less and lapses no sooner.
		gr.credit, gr.lapse = max(c.asked, b.rule.block, b.credit), max(now+s.writeTime+creditLife, b.lapse)
	}
	return gr
}

// recovering reports whether an earlier crash still holds back keys that have no budget.
func (s *Set) recovering(now Instant) bool {
	for _, l := range s.limits {
		if l.crashed != nil && !l.recovered(now) {
			return true
		}
	}
	return false
}

// Saved takes the result of storing a batch. If it may not have been stored, everything is written
// again.
func (s *Set) Saved(batch *Batch, ok bool, now Instant) {
	for _, gr := range batch.budgets {
		b := gr.budget
		b.saving = false
		if ok {
			// What was spent meanwhile comes out of the new credit too.
			b.credit, b.lapse = max(gr.credit-(gr.before-b.credit), 0), gr.lapse
		}
	}
	if !ok {
		s.Snapshot()
		return
	}
	s.writeTime = now - batch.made
	s.announced = s.announced || batch.StartsSnapshot && !s.compaction.starting
}
