package history

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/message"
)

const (
	// mostBuffered bounds the memory of the records that wait to be stored.
	mostBuffered = 16 << 20
	// longestEvent is more than an event can take, since each of its texts is cut short.
	longestEvent = 1 << 10
)

// Recorder packs events in memory, for its Writer to store. Its methods need the lock that the Writer
// was given, and do nothing on a nil Recorder.
type Recorder struct {
	off bool
	// recordSize is the size at which a record is full.
	recordSize int
	// filled gets a token when there is something new to store.
	filled chan struct{}

	full     []record
	buffered int // the bytes in full
	open     record
	// next is the event that is being added, and previous is the last one in open.
	next, previous event
	// skipped has the events that there was no memory for.
	skipped record
}

// answers has the word for each outcome of a call.
var answers = map[message.Outcome]string{
	message.Failed: "failed", message.Throttled: "throttled", message.Outage: "unreachable",
	message.Rejected: "rejected", message.Unusable: "unusable", message.Dropped: "rejected",
}

// Called records a call that has ended, and the outcome of the messages that it delivered. Times are in
// Unix nanoseconds.
func (r *Recorder) Called(route string, msgs []*message.Message, a *message.Answer, start, end int64) {
	if r == nil || r.off || a.Outcome == message.Unsent {
		return
	}
	e := &r.next
	e.number[ended], e.number[status] = end/int64(time.Millisecond), int64(a.Status)
	e.number[took] = e.number[ended] - start/int64(time.Millisecond)
	for i, m := range msgs {
		e.text[answer], e.text[detail], e.text[outcome], e.text[reason] = "accepted", "", Delivered, ""
		if a.Outcome != message.Delivered && (a.Only == nil || slices.Contains(a.Only, i)) {
			e.text[answer], e.text[outcome] = answers[a.Outcome], ""
			// Any other detail may quote the message, or the receiver's answer.
			if a.Status == 0 && (a.Outcome == message.Failed || a.Outcome == message.Outage) {
				e.text[detail] = a.Detail[:min(len(a.Detail), 200)]
			}
		}
		r.add(route, m)
	}
}

// Ended records the outcome of a message that no call has recorded as Delivered.
func (r *Recorder) Ended(route string, m *message.Message, how string, why message.Reason, now int64) {
	if r == nil || r.off {
		return
	}
	e := &r.next
	e.number[ended], e.number[status], e.number[took] = now/int64(time.Millisecond), 0, 0
	e.text[answer], e.text[detail], e.text[outcome], e.text[reason] = "", "", how, string(why)
	r.add(route, m)
}

// MessageID returns the ID that a message's publisher gave it, if any.
func MessageID(m *message.Message) string {
	if ids := m.Header[jetstream.MsgIDHeader]; len(ids) > 0 {
		return ids[0]
	}
	return ""
}

// add completes the next event with its message, and packs it.
func (r *Recorder) add(route string, m *message.Message) {
	e := &r.next
	if r.buffered > mostBuffered {
		if r.skipped.events == 0 {
			r.skipped.first = e.number[ended]
		}
		r.skipped.events, r.skipped.last = r.skipped.events+1, e.number[ended]
		return
	}
	if r.open.events == 0 {
		r.signal()
	}
	e.number[sequence], e.number[published] = int64(m.Sequence), m.Published.UnixNano()
	e.number[origin] = int64(binary.BigEndian.Uint64(m.Origin[:]))
	e.text[routeID], e.text[key], e.text[subject] = route, table.ShortKey(m.Key), table.ShortKey(m.Subject)
	e.text[messageID], e.text[keptID] = table.ShortKey(MessageID(m)), ""
	if m.Replay != nil {
		e.text[keptID] = table.ShortKey(m.Replay.ID)
	}
	r.open.add(e, &r.previous)
	if len(r.open.data) >= r.recordSize {
		r.seal()
	}
}

// signal wakes the Writer.
func (r *Recorder) signal() {
	select {
	case r.filled <- struct{}{}:
	default:
	}
}

// seal ends the open record. The next is likely to be of the same size, so it starts with that room.
func (r *Recorder) seal() {
	sealed := r.open
	r.full, r.buffered = append(r.full, sealed), r.buffered+cap(sealed.data)+8*cap(sealed.terms)
	r.open = record{data: make([]byte, 0, len(sealed.data)*9/8), terms: make([]term, 0, len(sealed.terms)*9/8)}
	r.previous = event{}
}

// take returns all that has been recorded since the last call, and what had to be left out.
func (r *Recorder) take() (records []record, skipped record) {
	if r.open.events > 0 {
		r.seal()
	}
	records, skipped = r.full, r.skipped
	r.full, r.buffered, r.skipped = nil, 0, record{}
	return records, skipped
}
