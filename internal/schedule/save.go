package schedule

import (
	"slices"
	"time"

	"github.com/shaper/shaper/internal/store/journal"
)

// creditLife is how long a block that was written ahead may be spent. After a crash it counts as
// spent when it lapsed, so a short life keeps that close to the truth. The time that the last write
// took is added, or a slow store would only ever bring credit that had lapsed.
const creditLife = Instant(2 * time.Second)

// changes is what a ledger has not yet handed out in a Batch.
type changes struct {
	budgets []change
	asked   bool // a line is waiting for one of them
	meters  bool // one of them has a meter
	// facts has the keys that changed, each with whether the journal may hold a value for it.
	facts map[string]bool
}

type change struct {
	limit  *limit
	budget *budget
	// asked is the cost that a line is waiting to be able to charge, if any.
	asked int64
}

// compaction keeps a journal in proportion to what is live. A snapshot writes all of that again, in
// steps, after which what came before is trimmed.
type compaction struct {
	written int // entries in the journal
	last    Instant

	starting bool // the next batch begins a snapshot
	walking  bool
	limit    int // the next budget to write
	budget   int
}

// Batch is one write to a ledger's journal. A ledger has one out at a time.
type Batch struct {
	// Cut asks for journal.Cut before the entries are appended, and Trim for journal.Trim after.
	Cut, Trim bool
	Entries   []journal.Entry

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
func (g *Ledger) touch(l *limit, b *budget) {
	if b.change == 0 {
		g.pending.budgets = append(g.pending.budgets, change{limit: l, budget: b})
		b.change = position(len(g.pending.budgets))
	}
	g.pending.meters = g.pending.meters || b.meter != nil
}

// ask has credit for at least cost written ahead, unless a write for b is already under way.
func (g *Ledger) ask(l *limit, b *budget, cost int64) {
	if b.saving {
		return
	}
	g.touch(l, b)
	c := &g.pending.budgets[b.change-1]
	c.asked, g.pending.asked = max(c.asked, cost), true
}

// setFact stores a value. An empty one removes it.
func (g *Ledger) setFact(key, value string) {
	old, had := g.facts[key]
	if old == value {
		return
	}
	if _, changed := g.pending.facts[key]; !changed {
		g.pending.facts[key] = had
	}
	if value != "" {
		g.facts[key] = value
		return
	}
	delete(g.facts, key)
	if !g.pending.facts[key] {
		delete(g.pending.facts, key)
	}
}

// Urgent reports whether messages, or a stop, are waiting for the next Batch.
func (g *Ledger) Urgent() bool {
	return g.pending.asked || g.compaction.starting || g.closing && g.compaction.walking
}

// Dirty reports whether there is anything for a Batch.
func (g *Ledger) Dirty() bool {
	return g.Urgent() || len(g.pending.budgets) > 0 || len(g.pending.facts) > 0 || g.compaction.walking
}

func (g *Ledger) startSnapshot() {
	g.compaction.starting, g.compaction.walking = true, true
}

func (g *Ledger) planCompaction(now Instant) {
	c := &g.compaction
	waste := c.written - 2*(g.storedBudgets+len(g.facts)+2)
	since := time.Duration(now - c.last)
	if waste > 10_000 || waste > 100 && since > 5*time.Second || waste > 0 && since > 30*time.Second {
		g.startSnapshot()
	}
}

// Close has the exact state written, so that the next holder wastes nothing. Nothing may be charged
// after it. The caller writes batches until the ledger is no longer Dirty.
func (g *Ledger) Close() {
	g.closing = true
	g.startSnapshot()
}

// Batch returns what has changed. The caller stores it, and then calls Scheduler.Saved.
func (g *Ledger) Batch(now Instant) *Batch {
	batch := &Batch{Cut: g.compaction.starting, made: now}
	if batch.Cut {
		g.compaction = compaction{walking: true, last: now}
		batch.Entries = append(batch.Entries, g.header(now))
		for key := range g.facts {
			g.pending.facts[key] = true
		}
	}
	if g.compaction.walking {
		batch.Trim = g.walk(now)
	}
	// The watermark goes first: if only part of a batch is stored, too little is metered, not too much.
	if g.pending.meters || batch.Cut {
		batch.Entries = append(batch.Entries, g.watermarkEntry())
	}
	buf := make([]byte, 0, 48*len(g.pending.budgets))
	batch.budgets = make([]grant, 0, len(g.pending.budgets))
	batch.Entries = slices.Grow(batch.Entries, len(g.pending.budgets)+len(g.pending.facts))
	for _, c := range g.pending.budgets {
		gr := g.grant(c, now)
		batch.budgets = append(batch.budgets, gr)
		start := len(buf)
		buf = g.appendBudget(buf, gr)
		batch.Entries = append(batch.Entries, journal.Entry{Key: budgetKey(c), Value: buf[start:len(buf):len(buf)]})
	}
	// Removals go last, so that no fact is gone before the one that takes its place is stored.
	var removals []journal.Entry
	for key := range g.pending.facts {
		if value, kept := g.facts[key]; kept {
			batch.Entries = append(batch.Entries, journal.Entry{Key: key, Value: []byte(value)})
		} else {
			removals = append(removals, journal.Entry{Key: key})
		}
	}
	batch.Entries = append(batch.Entries, removals...)
	if batch.Trim && g.closing && !g.recovering(now) {
		batch.Entries = append(batch.Entries, journal.Entry{Key: closedKey, Value: []byte{1}})
	}
	if g.pending = (changes{facts: g.pending.facts}); len(g.pending.facts) > 0 {
		g.pending.facts = map[string]bool{}
	}
	g.compaction.written += len(batch.Entries)
	return batch
}

// walk puts the snapshot's next budgets in the batch, and reports whether they are its last.
func (g *Ledger) walk(now Instant) (done bool) {
	c := &g.compaction
	for n := 4 * tidyStep; c.limit < len(g.limits); c.limit, c.budget = c.limit+1, 0 {
		l := g.limits[c.limit]
		for ; c.budget < len(l.budgets.all); c.budget++ {
			if n--; n < 0 {
				return false
			}
			b := l.budgets.all[c.budget]
			l.follow(b)
			if g.closing {
				b.credit = 0
			}
			if !b.fresh(now, g.metered()) {
				g.touch(l, b)
			}
		}
	}
	c.walking = false
	return true
}

func (g *Ledger) grant(c change, now Instant) grant {
	b := c.budget
	c.limit.follow(b)
	if !b.stored {
		g.storedBudgets++
	}
	b.change, b.saving, b.stored = 0, true, true
	gr := grant{change: c, before: b.credit, credit: b.credit, lapse: b.lapse}
	if c.asked > 0 && !g.closing {
		// The old credit is spent while this is written, so the new has no less and lapses no sooner.
		gr.credit, gr.lapse = max(c.asked, b.rule.block, b.credit), max(now+g.writeTime+creditLife, b.lapse)
	}
	return gr
}

// recovering reports whether an earlier crash still holds back keys that have no budget.
func (g *Ledger) recovering(now Instant) bool {
	for _, l := range g.limits {
		if l.crashed != nil && !l.recovered(now) {
			return true
		}
	}
	return false
}

// Saved takes the result of storing a batch. If it may not have been stored, everything is written
// again.
func (s *Scheduler) Saved(g *Ledger, batch *Batch, stored bool, now Instant) {
	for _, gr := range batch.budgets {
		b := gr.budget
		if b.saving = false; stored {
			// What was spent meanwhile comes out of the new credit too.
			b.credit, b.lapse = max(gr.credit-(gr.before-b.credit), 0), gr.lapse
		}
	}
	if !stored {
		g.startSnapshot()
		return
	}
	g.writeTime = now - batch.made
	g.announced = g.announced || batch.Cut && !g.compaction.starting
	for _, r := range g.routes {
		s.openAll(&r.saving)
		s.open(&r.gate)
	}
}
