// Package checkpoint holds all that must outlast the process for one route or one shared limit:
// its budgets, and small values such as a long pause. It turns their changes into batches for a
// journal, and keeps that journal in proportion to what is live. It has no clock and does no I/O.
//
// The owner of a [State] replays the journal into Restore, and calls Resume. From then on, whenever
// the State is Dirty, the owner appends its Batch to the journal and reports the result to Saved.
package checkpoint

import (
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/stored"
)

// State is the contents of one journal. It is not safe for concurrent use.
type State struct {
	Budgets *budget.Set
	Values  Values

	// written counts the entries since the last snapshot began, which was at snapshotAt.
	written    int
	snapshotAt budget.Instant
	// Batches are numbered from 1. These are the last to have been made, to have been answered, and to
	// have been asked for by Hurry.
	made, answered, hurried uint64
}

// Batch is one write to the journal. A State has one out at a time.
type Batch struct {
	// Cut asks for journal.Cut before the entries are appended, and Trim for journal.Trim after.
	Cut, Trim bool
	Entries   []stored.Entry

	budgets *budget.Batch
}

// New returns an empty State.
func New() *State {
	return &State{Budgets: budget.NewSet(), Values: Values{live: map[string]string{}, changed: map[string]bool{}}}
}

// Restore takes the journal's entries, in order, into a new State.
func (s *State) Restore(e stored.Entry) {
	if e.Key != "" && !s.Budgets.Restore(e) {
		s.Values.restore(e)
	}
}

// Resume ends restoring, and puts limits in force.
func (s *State) Resume(limits []budget.Limit, now budget.Instant) error {
	return s.Budgets.Resume(limits, now)
}

// Urgent reports whether messages, or a stop, are waiting for the next Batch.
func (s *State) Urgent() bool { return s.Budgets.Urgent() || s.hurried > s.made }

// NextBatch returns the number of the Batch that will have whatever has changed by now.
func (s *State) NextBatch() uint64 { return s.made + 1 }

// Hurry makes the State Urgent until the Batch with this number has been made.
func (s *State) Hurry(batch uint64) { s.hurried = max(s.hurried, batch) }

// Attempted reports whether the Batch with this number has been stored, or has failed to be.
func (s *State) Attempted(batch uint64) bool { return batch <= s.answered }

// Dirty reports whether there is anything for a Batch.
func (s *State) Dirty() bool { return s.Urgent() || s.Budgets.Dirty() || len(s.Values.changed) > 0 }

// Batch returns what has changed. The caller stores it, and then calls Saved.
func (s *State) Batch(now budget.Instant) *Batch {
	s.made++
	budgets := s.Budgets.Batch(now)
	if budgets.StartsSnapshot {
		s.written, s.snapshotAt = 0, now
		s.Values.touchAll()
	}
	entries := append(s.Values.appendChanges(budgets.Entries), budgets.Last...)
	s.written += len(entries)
	return &Batch{Cut: budgets.StartsSnapshot, Trim: budgets.EndsSnapshot, Entries: entries, budgets: budgets}
}

// Saved takes the result of storing a batch. If it may not have been stored, everything is written
// again.
func (s *State) Saved(batch *Batch, ok bool, now budget.Instant) {
	s.answered = s.made
	s.Budgets.Saved(batch.budgets, ok, now)
}

// Close has the exact state written, so that the next holder wastes nothing. Nothing may be charged
// after it. The caller writes batches until the State is no longer Dirty.
func (s *State) Close() { s.Budgets.Close() }

// Tidy forgets a bounded number of budgets that are fresh again, and starts a snapshot if much of
// the journal is out of date. It reports whether it should be called again soon.
func (s *State) Tidy(now budget.Instant) (more bool) {
	more = s.Budgets.Tidy(now)
	if s.Budgets.Snapshotting() {
		return true
	}
	waste := s.written - 2*(s.Budgets.Stored()+s.Values.Len()+2)
	since := time.Duration(now - s.snapshotAt)
	if waste > 10_000 || waste > 100 && since > 5*time.Second || waste > 0 && since > 30*time.Second {
		s.Budgets.Snapshot()
	}
	return more
}

// Mark returns the source's stored progress.
func (s *State) Mark() []byte { return []byte(s.Values.Get(markKey)) }

// SetMark stores the source's progress.
func (s *State) SetMark(mark []byte) {
	s.Values.Set(markKey, string(mark))
	s.Values.Set(doubtKey, "")
}

// DoubtMark notes that NATS has lost writes since the mark was set. The next SetMark ends the doubt.
func (s *State) DoubtMark() { s.Values.Set(doubtKey, "1") }

// MarkInDoubt reports whether DoubtMark came after the last SetMark.
func (s *State) MarkInDoubt() bool { return s.Values.Get(doubtKey) != "" }
