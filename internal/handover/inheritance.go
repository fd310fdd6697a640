package handover

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

const (
	pollEvery = 100 * time.Millisecond
	// keepAnswers is how long an answer is kept for messages that this run has not seen yet. The messages may
	// never come, if they were purged or were settled just before the handover.
	keepAnswers = 10 * time.Minute
)

// Inheritance is the calls that earlier runs of a route left in flight. Its methods are safe for
// concurrent use, and only Follow and Close block.
type Inheritance struct {
	log      Log
	position uint64 // of the last record that was read

	mu        sync.Mutex
	byID      map[callID]*call
	byMessage map[messageID]*call
	// silence is the time since each run last wrote. Time in which the log could not be read does not count.
	silence map[string]time.Duration
	waiting []waiter
	used    []event // not yet written
}

// call is a call that an earlier run left in flight.
type call struct {
	id       callID
	tag      uint32
	messages []messageID
	answer   *message.Answer // nil while it is in flight
}

// waiter is a use of Await that has no answer yet.
type waiter struct {
	call     *call
	messages []messageID
	done     func(message.Answer)
}

var unsent = message.Answer{Outcome: message.Unsent}

// Inherit reads a route's log. It returns nil if the log is empty, as it nearly always is.
func Inherit(ctx context.Context, log Log) (*Inheritance, error) {
	in := &Inheritance{log: log, byID: map[callID]*call{}, byMessage: map[messageID]*call{}, silence: map[string]time.Duration{}}
	if err := in.read(ctx); err != nil || in.position == 0 {
		return nil, err
	}
	return in, nil
}

func (in *Inheritance) read(ctx context.Context) error {
	return in.log.Read(ctx, in.position, func(position uint64, data []byte) error {
		r, err := decode(data)
		if err != nil {
			return fmt.Errorf("record %d of the calls that were handed over: %w", position, err)
		}
		in.position = position
		in.mu.Lock()
		defer in.mu.Unlock()
		in.silence[r.Run] = 0
		for _, e := range r.Events {
			in.applyLocked(e)
		}
		return nil
	})
}

func (in *Inheritance) applyLocked(e event) {
	c := in.byID[e.Call]
	switch {
	case c == nil && e.Messages != nil:
		c = &call{id: e.Call, tag: uint32(len(in.byID) + 1), messages: e.Messages}
		in.byID[c.id] = c
		for _, id := range c.messages {
			in.byMessage[id] = c
		}
	case c == nil:
	case e.Answer != nil:
		c.answer = new(e.Answer.restore())
	default:
		in.forgetLocked(c, e.Used)
	}
}

func (in *Inheritance) forgetLocked(c *call, ids []messageID) {
	for _, id := range ids {
		if in.byMessage[id] == c {
			delete(in.byMessage, id)
		}
	}
}

// Tag returns a number that is the same for the messages of one inherited call, and 0 for a message
// that is in none.
func (in *Inheritance) Tag(m *message.Message) uint32 {
	in.mu.Lock()
	defer in.mu.Unlock()
	if c := in.byMessage[idOf(m)]; c != nil {
		return c.tag
	}
	return 0
}

// Await has done called once with the answer for messages that share a Tag: at once if it is known, or
// else from Follow or Close. The answer is Unsent if there will be none. done must not block.
func (in *Inheritance) Await(msgs []*message.Message, done func(message.Answer)) {
	w := waiter{done: done}
	for _, m := range msgs {
		w.messages = append(w.messages, idOf(m))
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	w.call = in.byMessage[w.messages[0]]
	if w.call == nil {
		done(unsent)
	} else if !in.answerLocked(w) {
		in.waiting = append(in.waiting, w)
	}
}

// answerLocked gives w its answer if that has come, and reports whether it has.
func (in *Inheritance) answerLocked(w waiter) bool {
	if w.call.answer == nil {
		return false
	}
	in.forgetLocked(w.call, w.messages)
	in.used = append(in.used, event{Call: w.call.id, Used: w.messages})
	w.done(w.call.answerFor(w.messages))
	return true
}

// answerFor fits the answer to a part of the call's batch, since a new key may have split it.
func (c *call) answerFor(part []messageID) message.Answer {
	a := *c.answer
	switch {
	case a.Only != nil:
		a.Only = nil
		for i, id := range part {
			if slices.Contains(c.answer.Only, slices.Index(c.messages, id)) {
				a.Only = append(a.Only, i)
			}
		}
		if a.Only == nil {
			a.Outcome = message.Delivered
		}
	case len(part) < len(c.messages) && (a.Outcome == message.Rejected || a.Outcome == message.Unusable):
		return unsent // The message that was at fault may be in another part.
	}
	return a
}

// Follow reads answers as they are written. It returns when ctx ends, or when there is nothing left to
// inherit. Close must follow.
func (in *Inheritance) Follow(ctx context.Context) {
	inFlight := true
	for idle := time.Duration(0); timer.Sleep(ctx, pollEvery); {
		if !inFlight {
			idle += pollEvery
		} else if in.read(ctx) == nil {
			inFlight = in.deliver()
		}
		in.mu.Lock()
		if idle >= keepAnswers {
			clear(in.byMessage)
		}
		empty := len(in.byMessage) == 0
		in.mu.Unlock()
		if empty && !inFlight {
			return
		}
	}
}

// deliver passes on the answers that have come, and reports whether any call is still in flight.
func (in *Inheritance) deliver() (inFlight bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for run := range in.silence {
		in.silence[run] += pollEvery
	}
	for _, c := range in.byID {
		if c.answer == nil && in.silence[c.id.Run] > crashedAfter {
			c.answer = &unsent
		}
		inFlight = inFlight || c.answer == nil
	}
	in.waiting = slices.DeleteFunc(in.waiting, in.answerLocked)
	return inFlight
}

// Close answers Unsent to all that still wait, and leaves in the log only what the next run needs. No
// Await may come later unless Follow has returned by itself. If Close fails, the next run may count a
// failed call twice.
func (in *Inheritance) Close(ctx context.Context) error {
	in.mu.Lock()
	for _, w := range in.waiting {
		w.done(unsent)
	}
	used, empty := in.used, len(in.byMessage) == 0
	in.waiting, in.used = nil, nil
	in.mu.Unlock()
	switch {
	case empty:
		return in.log.Trim(ctx, in.position)
	case len(used) > 0:
		return write(ctx, in.log, "", used)
	}
	return nil
}
