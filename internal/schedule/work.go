package schedule

import (
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/receiver"
)

// Work is all that the scheduler has decided since it last returned a Work. The engine carries each
// piece out, and reports the result to the method that its field names.
type Work struct {
	// Calls have been charged, and must start now. See Call.Done.
	Calls []Call
	// Connects need a connection before they can be charged. See Connect.Done.
	Connects []Connect
	// Ended have been delivered, or have a Disposition. See Item.Settled and Item.DeadLetterBlocked.
	Ended []*Item
	// Parks are to be written to the parking store, Loads read from it, and Deletes removed from it.
	// See the Done method of each.
	Parks   []*Park
	Loads   []*Load
	Deletes []*Delete
	// Saves have a batch for their journal. One whose last batch is still being written is skipped,
	// and comes again. See Scheduler.Saved.
	Saves []Save
}

// Call is one message, or a batch from one line.
type Call struct {
	First *Item

	receiver  receiver.Call
	estimates []estimate
}

// Started is when the call was charged.
func (c *Call) Started() Instant { return c.receiver.Started }

// Connect is a line that waits for a connection, on behalf of its first message.
type Connect struct {
	First *Item

	line     *line
	receiver receiver.Call
	kept     *keptTurn
}

// Save is a journal that a route spends from.
type Save struct {
	Route *Route
	State *checkpoint.State
}

// Reset empties w for the next Step, and keeps its memory.
func (w *Work) Reset() {
	empty(&w.Calls)
	empty(&w.Connects)
	empty(&w.Ended)
	empty(&w.Parks)
	empty(&w.Loads)
	empty(&w.Deletes)
	empty(&w.Saves)
}

// take moves all of from to the end of w.
func (w *Work) take(from *Work) {
	move(&w.Calls, &from.Calls)
	move(&w.Connects, &from.Connects)
	move(&w.Ended, &from.Ended)
	move(&w.Parks, &from.Parks)
	move(&w.Loads, &from.Loads)
	move(&w.Deletes, &from.Deletes)
	move(&w.Saves, &from.Saves)
}

func empty[T any](s *[]T) {
	if len(*s) > 0 {
		clear(*s)
		*s = (*s)[:0]
	}
}

func move[T any](to, from *[]T) {
	switch {
	case len(*from) == 0:
	case len(*to) == 0:
		*to, *from = *from, *to
	default:
		*to = append(*to, *from...)
		empty(from)
	}
}
