package schedule

import (
	"cmp"
	"time"

	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// Item is a message in memory, with what the scheduler knows of it.
type Item struct {
	message.Message
	// Ref is where the message is parked. While it is zero, the source still holds the message.
	Ref stored.Ref
	// Disposition is nil until it is decided that the message will not be delivered.
	Disposition *Disposition
	// Answer is for the engine to keep the receiver's last answer in.
	Answer *message.Answer
	// Inherited is set by the engine, before Admit or Load.Done, on a message that an earlier run of the
	// route still has in a call. When the message is first in its line, it becomes a Call at once, with no
	// charge, together with those behind it that have the same value. The engine does not send that Call:
	// it clears Inherited, and answers the Call when the earlier one ends.
	Inherited uint32

	route      *Route
	line       *line
	list       *list // nil while it is in none
	prev, next *Item
	// timing is nil unless the route has not_before, collapse, or a timezone that varies.
	timing *itemTiming
	// progress is nil until a call for the message has come back without settling it.
	progress *progress

	needs    []need // one for each of the classifier's demands
	priority int32
	size     int32
	born     Instant // Published, on the scheduler's clock, or when it was due if that is later
	arrived  Instant // when it came into memory

	called    bool // a call for it has started
	noted     bool // the journal has a note on it
	returned  bool // it left its line and came back, so it stands ahead of those that never left
	outOfTurn bool // it has been moved to the very front, to test the receiver
	departed  bool // it counts in its line's unsettled
	parking   bool // it is being written to a record
	pinned    bool // a Connect or a Walk may still point to it, so it is never reused
	settled   bool
}

// progress is what has to be remembered of a message that is to be called again.
type progress struct {
	history receiver.History
	retryAt Instant
	// batch is the batch that the message must travel in again, if any.
	batch        *batch
	mayHaveActed bool
}

// Disposition is the end of a message that is not delivered.
type Disposition struct {
	Reason message.Reason
	Detail string
	// Drop discards the message. Otherwise it becomes a dead letter.
	Drop bool
}

// need is what a message asks of one limit.
type need struct {
	key  string
	cost int64
}

// Next returns the item that follows it in its Call, or nil.
func (it *Item) Next() *Item { return it.next }

// Route returns the route of an item in a Work.
func (it *Item) Route() *Route { return it.route }

// MayHaveActed reports whether any call for the message may have been carried out by the receiver.
func (it *Item) MayHaveActed() bool { return it.progress != nil && it.progress.mayHaveActed }

// FirstCall reports, once, that this is the first call for a message, and how long it has waited.
func (it *Item) FirstCall(now Instant) (waited time.Duration, first bool) {
	first, it.called = !it.called, true
	return time.Duration(now - it.born), first
}

// Reusable reports whether nothing but the engine can still point to a settled item.
func (it *Item) Reusable() bool { return it.Disposition == nil && !it.parking && !it.pinned }

func (it *Item) ensureProgress() *progress {
	if it.progress == nil {
		it.progress = &progress{}
	}
	return it.progress
}

// retryAt is the earliest time for the message's next call.
func (it *Item) retryAt() Instant {
	if it.progress == nil {
		return 0
	}
	return it.progress.retryAt
}

// troubles counts the message's calls that did not succeed.
func (it *Item) troubles() int32 {
	if it.progress == nil {
		return 0
	}
	return it.progress.history.Troubles
}

// batch returns the batch that the message must travel in, or nil if it is free to join any.
func (it *Item) batch() *batch {
	if it.progress == nil {
		return nil
	}
	return it.progress.batch
}

// deadLetter reports whether the message is to become a dead letter.
func (it *Item) deadLetter() bool { return it.Disposition != nil && !it.Disposition.Drop }

// inSource reports whether only the source has the message.
func (it *Item) inSource() bool { return it.Ref == 0 && !it.parking }

// byAge orders messages as their source did.
func byAge(a, b *Item) int {
	return cmp.Or(a.Published.Compare(b.Published), cmp.Compare(a.Sequence, b.Sequence))
}
