package schedule

import (
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/message"
)

// Item is a message in memory, with what the scheduler knows of it.
type Item struct {
	message.Message
	// Ref is where the message is parked. While it is zero, the source still holds the message.
	Ref parking.Ref
	// Fate is nil until it is decided that the message will not be delivered.
	Fate *Fate
	// Reply is the receiver's last answer, which the scheduler only carries.
	Reply *Reply

	route      *Route
	line       *line
	prev, next *Item

	needs    []need // one for each of the classifier's demands
	priority int32
	size     int32
	born     Instant // Published, on the scheduler's clock
	arrived  Instant
	retryAt  Instant

	batchCap int32 // the most that may travel with it, once a batch of its has been rejected
	failures uint8 // failed calls, with or without an attempt; it stops at its maximum
	called   bool
	noted    bool // the state has a note on it
	returned bool // it left its line and came back, so it stands ahead of those that never left
	departed bool // it counts in its line's unsettled
	parking  bool // it is being written to a record
	lent     bool // a Connect has pointed to it
	settled  bool
}

// Fate is the end of a message that is not delivered.
type Fate struct {
	Reason message.Reason
	Detail string
	// Drop discards the message. Otherwise it becomes a dead letter.
	Drop bool
}

// Reply is what a receiver answered.
type Reply struct {
	Status int
	Body   []byte
}

// need is what a message asks of one limit.
type need struct {
	key  string
	cost int64
}

// Reusable reports whether nothing but the caller can still point to a settled item.
func (it *Item) Reusable() bool { return it.Fate == nil && !it.parking && !it.lent }

// older orders messages as their source did.
func (it *Item) older(than *Item) bool {
	if c := it.Published.Compare(than.Published); c != 0 {
		return c < 0
	}
	return it.Sequence < than.Sequence
}

// list is a ring of items, so that one pointer reaches both ends.
type list struct {
	first *Item
	len   int32
}

func (l *list) last() *Item {
	if l.first == nil {
		return nil
	}
	return l.first.prev
}

// after returns the item that follows it, or nil at the end.
func (l *list) after(it *Item) *Item {
	if it.next == l.first {
		return nil
	}
	return it.next
}

// insert puts it ahead of before, or at the end if before is nil.
func (l *list) insert(it, before *Item) {
	l.len++
	if l.first == nil {
		l.first, it.prev, it.next = it, it, it
		return
	}
	next := before
	if next == nil {
		next = l.first
	}
	it.prev, it.next = next.prev, next
	it.prev.next, next.prev = it, it
	if before == l.first {
		l.first = it
	}
}

func (l *list) remove(it *Item) {
	if l.len--; l.len == 0 {
		l.first = nil
	} else if it.prev.next, it.next.prev = it.next, it.prev; l.first == it {
		l.first = it.next
	}
	it.prev, it.next, it.returned = nil, nil, false
}

// moveTo moves every item to the end of another list.
func (l *list) moveTo(other *list) {
	for l.first != nil {
		it := l.first
		l.remove(it)
		other.insert(it, nil)
	}
}
