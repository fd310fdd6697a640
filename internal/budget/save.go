package budget

import (
	"time"

	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
)

// creditLife is how long a block that was written ahead may be spent. After a crash it counts as
// spent when it lapsed, so a short life keeps that close to the truth. The time that the last write
// took is added, or a slow store would only ever bring credit that had lapsed.
const creditLife = Instant(2 * time.Second)

// changes is what a set has not yet handed out in a Batch.
type changes struct {
	budgets []change
	header  bool // the limits have changed
	asked   bool // a call is waiting for credit
	meters  bool // one of the budgets has a meter
}

type change struct {
	budget *Budget
	// asked is the cost that a call is waiting to be able to charge, if any.
	asked int64
}

// snapshot is the progress of writing every live budget again, in steps, after which the older part
// of the journal can go.
type snapshot struct {
	starting bool // the next batch begins a snapshot
	walking  bool
	limiter  int // the index of the limiter that is being walked
	// left is how many of that limiter's budgets are still to be written. They are taken from the end,
	// so forgetting a budget, which moves the last one into its place, makes the walk miss none.
	left int
}

// Batch is the budgets' part of one write to the journal. A Set has one out at a time.
type Batch struct {
	// Once the batch that ends a snapshot is stored, all before the batch that started it can go.
	StartsSnapshot, EndsSnapshot bool
	// Entries go before anything else that shares the write, and Last after it.
	Entries, Last []stored.Entry

	made      Instant
	hasHeader bool
	credits   []pendingCredit
}

// pendingCredit is credit that becomes usable once its batch is stored.
type pendingCredit struct {
	budget         *Budget
	before, credit int64 // the budget's credit when the batch was made, and as the batch has it
	lapse          Instant
}

// touch puts b in the next batch.
func (s *Set) touch(b *Budget) {
	if b.change == 0 {
		s.pending.budgets = append(s.pending.budgets, change{budget: b})
		b.change = int32(len(s.pending.budgets))
	}
	s.pending.meters = s.pending.meters || b.meter != nil
}

// ask has credit for at least cost written ahead, unless a write for b is already under way.
func (s *Set) ask(b *Budget, cost int64) {
	if b.saving {
		return
	}
	s.touch(b)
	c := &s.pending.budgets[b.change-1]
	c.asked, s.pending.asked = max(c.asked, cost), true
}

func (s *Set) isAsked(b *Budget) bool {
	return b.change != 0 && s.pending.budgets[b.change-1].asked > 0
}

// forget takes a budget that no longer matters out of the next batch.
func (s *Set) forget(b *Budget) {
	if b.stored {
		s.storedBudgets--
	}
	if b.change == 0 {
		return
	}
	last := s.pending.budgets[len(s.pending.budgets)-1]
	s.pending.budgets[b.change-1], last.budget.change = last, b.change
	s.pending.budgets, b.change = table.Shrink(s.pending.budgets), 0
}

// Urgent reports whether calls, or a stop, are waiting for the next Batch.
func (s *Set) Urgent() bool {
	return s.pending.asked || s.pending.header || s.closing && s.snapshot.walking
}

// Dirty reports whether there is anything for a Batch.
func (s *Set) Dirty() bool { return s.Urgent() || len(s.pending.budgets) > 0 || s.snapshot.walking }

// Snapshot has the next batches write all that is live, so that older entries can go.
func (s *Set) Snapshot() {
	s.snapshot.starting, s.snapshot.walking, s.pending.header = true, true, true
}

// Snapshotting reports whether a snapshot is under way.
func (s *Set) Snapshotting() bool { return s.snapshot.walking }

// Stored returns the number of live budgets that the journal holds.
func (s *Set) Stored() int { return s.storedBudgets }

// Close has the exact state written, so that the next holder wastes nothing. Nothing may be charged
// after it. The caller writes batches until the set is no longer Dirty.
func (s *Set) Close() {
	s.closing = true
	s.Snapshot()
}

// Batch returns what has changed. The caller stores it, and then calls Saved.
func (s *Set) Batch(now Instant) *Batch {
	batch := &Batch{StartsSnapshot: s.snapshot.starting, made: now, hasHeader: s.pending.header}
	if batch.StartsSnapshot {
		s.snapshot = snapshot{walking: true, limiter: -1}
	}
	if s.snapshot.walking {
		batch.EndsSnapshot = s.walk(now)
	}
	batch.Entries = make([]stored.Entry, 0, len(s.pending.budgets)+2)
	if batch.hasHeader {
		batch.Entries = append(batch.Entries, s.headerEntry(now))
	}
	// The watermark goes first: if only part of a batch is stored, too little is metered, not too much.
	if s.pending.meters || batch.StartsSnapshot {
		batch.Entries = append(batch.Entries, s.watermarkEntry())
	}
	buf := make([]byte, 0, 64*len(s.pending.budgets))
	batch.credits = make([]pendingCredit, 0, len(s.pending.budgets))
	for _, c := range s.pending.budgets {
		g := s.creditFor(c, now)
		batch.credits = append(batch.credits, g)
		start := len(buf)
		buf = s.appendBudget(buf, g)
		batch.Entries = append(batch.Entries, stored.Entry{Key: budgetKey(c.budget), Value: buf[start:len(buf):len(buf)]})
	}
	if batch.EndsSnapshot && s.closing {
		batch.Last = []stored.Entry{{Key: closedKey, Value: []byte{1}}}
	}
	s.pending = changes{}
	return batch
}

// walk puts the snapshot's next budgets in the batch, and reports whether they are its last.
func (s *Set) walk(now Instant) (done bool) {
	w := &s.snapshot
	for range 4 * tidyStep {
		for w.limiter < 0 || w.left == 0 || s.limiters[w.limiter].Len() == 0 {
			w.limiter++
			if w.limiter == len(s.limiters) {
				w.walking = false
				return true
			}
			w.left = s.limiters[w.limiter].Len()
		}
		l := s.limiters[w.limiter]
		w.left = min(w.left, l.Len()) - 1
		b := l.budgets.All()[w.left]
		l.follow(b)
		if s.closing {
			b.credit = 0
		}
		if !b.forgettable(now, s.watermark.metered()) {
			s.touch(b)
		}
	}
	return false
}

func (s *Set) creditFor(c change, now Instant) pendingCredit {
	b := c.budget
	b.rule.limiter.follow(b)
	if !b.stored {
		s.storedBudgets++
	}
	b.change, b.saving, b.stored = 0, true, true
	g := pendingCredit{budget: b, before: b.credit, credit: b.credit, lapse: b.lapse}
	if c.asked == 0 || s.closing {
		return g
	}
	if c.asked <= b.rule.covered {
		// A quick rule writes ahead for the sake of a slow one that may return. A share of its small
		// count would not keep up, so it gets a second of its rate, or less if the key is not that busy.
		lately := 2 * b.spendLog.since(now-Instant(time.Second))
		b.spendLog.extend().block = max(min(lately, int64(b.rule.perSecond())), min(lately, 2*c.asked))
	}
	// The old credit is spent while this is written, so the new has no less and lapses no sooner.
	g.credit, g.lapse = max(c.asked, b.block(), b.credit), max(now+s.writeTime+creditLife, b.lapse)
	return g
}

// Saved takes the result of storing a batch. If it may not have been stored, everything is written
// again.
func (s *Set) Saved(batch *Batch, ok bool, now Instant) {
	for _, g := range batch.credits {
		b := g.budget
		b.saving = false
		if ok {
			// What was spent meanwhile comes out of the new credit too.
			b.credit, b.lapse = max(g.credit-(g.before-b.credit), 0), g.lapse
		}
	}
	if !ok {
		s.Snapshot()
		return
	}
	s.writeTime = now - batch.made
	s.announced = s.announced || batch.hasHeader && !s.pending.header
}
