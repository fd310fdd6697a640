package schedule

import (
	"cmp"
	"strings"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// A note keeps what has been decided about one message that is not yet settled: its attempts, the
// time of its next one, the size of its halved batch, and its fate. It holds wherever the message
// is: in memory, parked, or handed back to its source.

// noteKey is small enough to be inlined, so that a lookup allocates nothing.
func noteKey(m *message.Message) []byte {
	return stored.AppendInts(append(make([]byte, 0, 24), checkpoint.NotePrefix...), int64(m.Sequence), m.Published.UnixNano())
}

func (r *Route) note(it *Item) {
	value := stored.AppendInts(nil, int64(it.Attempts), int64(it.retryAt), int64(it.batchCap))
	if f := it.Fate; f != nil && !f.Drop {
		value = append(value, f.text()...)
	}
	it.noted = true
	r.state.Values.Set(string(noteKey(&it.Message)), string(value))
}

// recall applies the note on it, if there is one.
func (r *Route) recall(it *Item) {
	key := noteKey(&it.Message)
	value := r.state.Values.Lookup(key)
	if value == "" {
		return
	}
	delete(r.unclaimed, string(key))
	f := stored.Reader{Rest: []byte(value)}
	it.Attempts, it.retryAt, it.batchCap = int(f.Int()), Instant(f.Int()), int32(f.Int())
	it.noted, it.called, it.failures = true, it.Attempts > 0, uint8(min(it.Attempts, 255))
	it.Fate = cmp.Or(parseFate(string(f.Rest)), it.Fate)
}

// text is how a fate that ends in a dead letter is stored.
func (f *Fate) text() string { return string(f.Reason) + " " + f.Detail }

// parseFate returns nil if text is none.
func parseFate(text string) *Fate {
	reason, detail, ok := strings.Cut(text, " ")
	if !ok {
		return nil
	}
	return &Fate{Reason: message.Reason(reason), Detail: detail}
}

func (r *Route) forgetNote(it *Item) {
	if it.noted {
		it.noted = false
		r.state.Values.Set(string(noteKey(&it.Message)), "")
	}
}
