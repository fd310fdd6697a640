package history

import (
	"encoding/binary"
	"math/bits"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

// version is that of the stream, and the first byte of each record, index and gap.
const version = 1

// The fields of an event. Their numbers are stored, so a new field goes last and takes a new version.
// The first seven change most often, and so share one byte of an event's mask.
const (
	sequence  = iota
	published // in Unix nanoseconds
	ended     // when the event happened, in Unix milliseconds
	took      // the length of a call, in milliseconds
	key
	subject
	messageID
	status
	origin
	routeID
	keptID // the ID that a replay keeps from its dead letter
	answer // empty unless the event is a call
	detail
	outcome // empty unless the event settles the message
	reason
	fieldCount
)

const (
	numberFields = 1<<sequence | 1<<published | 1<<ended | 1<<took | 1<<status | 1<<origin
	// indexedFields are the texts that a search can ask for.
	indexedFields = 1<<key | 1<<messageID | 1<<routeID | 1<<keptID | 1<<outcome | 1<<reason
)

// event is a call, an outcome, or both. Each field is in the one array that suits its kind.
type event struct {
	number [origin + 1]int64
	text   [fieldCount]string
}

// record is packed events. After the version, each event is a mask of the fields in which it differs from the
// event before, and then those fields. A number is stored as its difference from the number before. A text is
// stored as the length of the prefix that it shares with the text before, and then the rest.
type record struct {
	data []byte
	// terms is what the segment's index must have for these events.
	terms []term
	// first and last are the times of the first and last events, in Unix milliseconds.
	first, last int64
	events      int
}

// add appends e, and makes previous equal to it. previous starts as the zero event in each record.
func (r *record) add(e, previous *event) {
	if r.events == 0 {
		r.data, r.first = append(r.data, version), e.number[ended]
	}
	r.events++
	r.last = e.number[ended]
	if own := e.ownTerm(); r.events == 1 || own != previous.ownTerm() {
		r.terms = append(r.terms, own)
	}
	var mask uint64
	for f := range e.number {
		if e.number[f] != previous.number[f] {
			mask |= 1 << f
		}
	}
	for f := key; f < fieldCount; f++ {
		if e.text[f] != previous.text[f] {
			mask |= 1 << f
		}
	}
	data := binary.AppendUvarint(r.data, mask)
	for ; mask != 0; mask &= mask - 1 {
		f := bits.TrailingZeros64(mask)
		if numberFields&(1<<f) != 0 {
			data = binary.AppendVarint(data, e.number[f]-previous.number[f])
			previous.number[f] = e.number[f]
			continue
		}
		text, before, shared := e.text[f], previous.text[f], 0
		for shared < len(text) && shared < len(before) && text[shared] == before[shared] {
			shared++
		}
		data = store.AppendField(binary.AppendUvarint(data, uint64(shared)), text[shared:])
		previous.text[f] = text
		if indexedFields&(1<<f) != 0 && text != "" {
			r.terms = append(r.terms, textTerm(f, text))
		}
	}
	r.data = data
}

func (r *record) gap(why string) Gap {
	return Gap{From: time.UnixMilli(r.first), To: time.UnixMilli(r.last), Events: r.events, Why: why}
}

// readRecord visits a record's events. The event is valid only during visit.
func readRecord(data []byte, visit func(*event)) error {
	var e event
	r := store.ReadFields(data, version)
	for r.More() {
		for mask := r.Uint(); mask != 0; mask &= mask - 1 {
			f, n := bits.TrailingZeros64(mask), r.Uint()
			switch {
			case numberFields&(1<<f) != 0:
				e.number[f] += int64(n>>1) ^ -int64(n&1) // The lowest bit is the sign.
			case f >= fieldCount || n > uint64(len(e.text[f])):
				return store.ErrDamaged
			default:
				e.text[f] = e.text[f][:n] + string(r.Bytes())
			}
		}
		if r.Err() == nil {
			visit(&e)
		}
	}
	return r.Err()
}

// instance returns the ID that shaper made for the event's message.
func (e *event) instance() instanceID {
	return instanceID{uint64(e.number[origin] ^ e.number[sequence]), e.number[published]}
}

func (e *event) ownTerm() term { return e.instance().term() }

// message returns the event's message, with no calls and no outcome.
func (e *event) message() Message {
	m := message.Message{
		Sequence: uint64(e.number[sequence]), Published: time.Unix(0, e.number[published]), Replay: &message.Replay{ID: e.text[keptID]},
	}
	binary.BigEndian.PutUint64(m.Origin[:], uint64(e.number[origin]))
	return Message{
		Identity: IdentityOf(&m), RouteID: e.text[routeID], ID: m.ID(), MessageID: e.text[messageID],
		Key: e.text[key], Subject: e.text[subject], Time: m.Published, Calls: []Call{},
	}
}

// applyTo adds the event to its message.
func (e *event) applyTo(m *Message) {
	at, length := time.UnixMilli(e.number[ended]), time.Duration(e.number[took])*time.Millisecond
	if e.text[answer] != "" {
		m.Calls = append(m.Calls, Call{
			At: at.Add(-length), Seconds: length.Seconds(), Status: int(e.number[status]), Answer: e.text[answer], Detail: e.text[detail],
		})
	}
	if e.text[outcome] != "" && !at.Before(m.Settled) {
		m.Outcome, m.Reason, m.Settled = e.text[outcome], e.text[reason], at
	}
}
