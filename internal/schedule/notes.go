package schedule

import (
	"cmp"
	"maps"
	"strings"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// notes keeps in the journal what has been decided about messages that are not yet settled. A note
// holds wherever its message is: in memory, parked, or handed back to its source.
type notes struct {
	values  *checkpoint.Values
	batches map[int64]*batch
	// lastBatch is the highest id that a batch has had.
	lastBatch int64
	// unclaimed has the keys of the values from before a restart that no message has asked for yet.
	unclaimed map[string]bool
}

// note is one stored note: four numbers, and then the text of a Disposition if there is one.
type note struct {
	attempts     int
	retryAt      Instant
	batch        int64
	mayHaveActed bool
	disposition  *Disposition
}

// noteKey is small enough to be inlined, so that a lookup allocates nothing.
func noteKey(sequence uint64, published int64) []byte {
	return stored.AppendInts(append(make([]byte, 0, 24), checkpoint.NotePrefix...), int64(sequence), published)
}

func (it *Item) noteKey() string { return string(noteKey(it.Sequence, it.Published.UnixNano())) }

func (n note) encode() string {
	var acted int64
	if n.mayHaveActed {
		acted = 1
	}
	value := stored.AppendInts(nil, int64(n.attempts), int64(n.retryAt), n.batch, acted)
	if n.disposition != nil {
		value = append(value, n.disposition.text()...)
	}
	return string(value)
}

func decodeNote(value string) note {
	f := stored.Reader{Rest: []byte(value)}
	return note{int(f.Int()), Instant(f.Int()), f.Int(), f.Int() == 1, parseDisposition(string(f.Rest))}
}

// decodeNoteOfFormat1 reads attempts, the next one's time, a size for the batch, and a Disposition. The
// size is dropped: a batch that is still too large is rejected, and halved again.
func decodeNoteOfFormat1(value string) note {
	f := stored.Reader{Rest: []byte(value)}
	attempts, retryAt, _ := int(f.Int()), Instant(f.Int()), f.Int()
	return note{attempts: attempts, retryAt: retryAt, mayHaveActed: attempts > 0, disposition: parseDisposition(string(f.Rest))}
}

// text is how a disposition that ends in a dead letter is stored.
func (d *Disposition) text() string { return string(d.Reason) + " " + d.Detail }

// parseDisposition returns nil if text is empty.
func parseDisposition(text string) *Disposition {
	reason, detail, ok := strings.Cut(text, " ")
	if !ok {
		return nil
	}
	return &Disposition{Reason: message.Reason(reason), Detail: detail}
}

// restoreNotes finds the notes and the parked records' progress that a journal holds.
func restoreNotes(values *checkpoint.Values) notes {
	n := notes{values: values, batches: map[int64]*batch{}, unclaimed: map[string]bool{}}
	for key, value := range maps.Collect(values.All()) {
		switch key[:1] {
		case checkpoint.NotePrefixOfFormat1:
			values.Set(key, "")
			key = checkpoint.NotePrefix + key[1:]
			values.Set(key, decodeNoteOfFormat1(value).encode())
			n.unclaimed[key] = true
		case checkpoint.NotePrefix, checkpoint.RecordPrefix:
			n.unclaimed[key] = true
		}
	}
	return n
}

// claim says that a message from before the restart is still there. It returns the message's note.
func (n *notes) claim(sequence uint64, published int64) (found note, ok bool) {
	key := noteKey(sequence, published)
	value := n.values.Lookup(key)
	if value == "" {
		return note{}, false
	}
	found = decodeNote(value)
	if n.unclaimed[string(key)] && found.batch != 0 {
		if n.batches[found.batch] == nil {
			n.batches[found.batch] = &batch{id: found.batch}
		}
		n.batches[found.batch].size++
		n.lastBatch = max(n.lastBatch, found.batch)
	}
	delete(n.unclaimed, string(key))
	return found, true
}

// dropUnclaimed removes the values whose messages were settled just before the restart.
func (n *notes) dropUnclaimed() {
	for key := range n.unclaimed {
		n.values.Set(key, "")
	}
	n.unclaimed = nil
}

// recall applies the note on it, if there is one.
func (n *notes) recall(it *Item) {
	found, ok := n.claim(it.Sequence, it.Published.UnixNano())
	if !ok {
		return
	}
	it.Attempts, it.noted, it.called = found.attempts, true, found.attempts > 0
	it.Disposition = cmp.Or(found.disposition, it.Disposition)
	it.progress = &progress{receiver.Restored(found.attempts), found.retryAt, n.batches[found.batch], found.mayHaveActed}
}

func (n *notes) write(it *Item) {
	written := note{attempts: it.Attempts, retryAt: it.retryAt(), mayHaveActed: it.MayHaveActed()}
	if b := it.batch(); b != nil {
		written.batch = b.id
	}
	if it.deadLetter() {
		written.disposition = it.Disposition
	}
	it.noted = true
	n.values.Set(it.noteKey(), written.encode())
}

func (n *notes) forget(it *Item) {
	if it.noted {
		it.noted = false
		n.values.Set(it.noteKey(), "")
	}
}

// formBatch makes members a batch, in place of any that they were in.
func (n *notes) formBatch(members []*Item) *batch {
	n.lastBatch++
	b := &batch{id: n.lastBatch, size: len(members)}
	n.batches[b.id] = b
	for _, it := range members {
		n.leaveBatch(it)
		it.ensureProgress().batch = b
		n.write(it)
	}
	return b
}

func (n *notes) leaveBatch(it *Item) {
	b := it.batch()
	if b == nil {
		return
	}
	it.progress.batch = nil
	b.size--
	if b.size == 0 {
		delete(n.batches, b.id)
	}
}
