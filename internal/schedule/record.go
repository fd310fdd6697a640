package schedule

import (
	"math/bits"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/stored"
)

// record is what has become of the messages of a parked record. The journal has a value for each
// record that has changed since it was written.
type record struct {
	sequence uint64
	// stored has a bit for each message that the store holds, and left for each that is not yet settled.
	stored, left uint64
	// scheduled is the wait of its scheduled messages, if any are only parked.
	scheduled *wait
	// shrinkAt is set while the record is in the index's sparse.
	shrinkAt Instant
	// stamp is the publish time of its first message. It tells the record from another with the same
	// sequence, in a stream that was created again.
	stamp     int64
	condemned []condemned
	changed   bool
}

// condemned is messages that were to become dead letters before they were parked. While dead letters
// are full, that may be so of a whole flood, for which a note each would take too much memory.
type condemned struct {
	messages    uint64 // a bit for each
	disposition *Disposition
}

// Delete frees space in the parking store. Records have no message left, and are to be removed. Shrink have
// few, and are to be written again with only those that their Stored names. They have no Tags.
type Delete struct {
	Route   *Route
	Records []uint64
	Shrink  []stored.Record
}

// shrinkAfter delays the shrinking of a record, which may be about to be finished anyway.
const shrinkAfter = Instant(10 * time.Second)

// isSparse reports whether at most a third of the record's stored messages are left.
func (rec *record) isSparse() bool {
	return 3*bits.OnesCount64(rec.left) <= bits.OnesCount64(rec.stored)
}

func (rec *record) condemn(index int, d *Disposition) {
	i := slices.IndexFunc(rec.condemned, func(c condemned) bool { return *c.disposition == *d })
	if i < 0 {
		i, rec.condemned = len(rec.condemned), append(rec.condemned, condemned{disposition: d})
	}
	rec.condemned[i].messages |= 1 << index
}

// recallDisposition gives a message that has been read back the Disposition that it was parked with.
func (x *parkIndex) recallDisposition(it *Item) {
	for _, c := range x.records[it.Ref.Record()].condemned {
		if c.messages&(1<<it.Ref.Index()) != 0 {
			it.Disposition = c.disposition
		}
	}
}

// finish takes a parked message that has been settled.
func (x *parkIndex) finish(ref stored.Ref) {
	rec := x.records[ref.Record()]
	rec.left &^= 1 << ref.Index()
	x.touch(rec)
	if x.route.Collapses() {
		x.writeRecord(rec) // The next write must have it: see collapser.settled.
	}
}

func (x *parkIndex) touch(rec *record) {
	if !rec.changed {
		rec.changed = true
		x.changed = append(x.changed, rec)
	}
}

func recordKey(sequence uint64) string {
	return string(stored.AppendInts([]byte(checkpoint.RecordPrefix), int64(sequence)))
}

// writeRecord puts in the journal which messages are left, the stamp, and then those that are condemned.
func (x *parkIndex) writeRecord(rec *record) {
	value := stored.AppendInts(nil, int64(rec.left), rec.stamp)
	for _, c := range rec.condemned {
		text := c.disposition.text()
		value = append(stored.AppendInts(value, int64(c.messages), int64(len(text))), text...)
	}
	x.route.state.Values.Set(recordKey(rec.sequence), string(value))
}

// recallRecord applies what writeRecord wrote, if anything.
func (x *parkIndex) recallRecord(rec *record) {
	key := recordKey(rec.sequence)
	f := stored.Reader{Rest: []byte(x.route.state.Values.Get(key))}
	left, stamp := uint64(f.Int()), f.Int()
	if f.Err != nil || stamp != rec.stamp {
		return
	}
	rec.left &= left
	delete(x.route.notes.unclaimed, key)
	for len(f.Rest) > 0 {
		if messages, d := uint64(f.Int()), parseDisposition(f.Text()); d != nil {
			rec.condemned = append(rec.condemned, condemned{messages, d})
		}
	}
}

// writeProgress puts in the journal which parked messages have been settled, and asks for the records
// that have few or none left to be shrunk or deleted.
func (x *parkIndex) writeProgress(now Instant) {
	for _, rec := range x.changed {
		rec.changed = false
		x.writeRecord(rec)
		if rec.left == 0 {
			x.finished = append(x.finished, rec.sequence)
		} else {
			x.noteIfSparse(rec, now)
		}
	}
	empty(&x.changed)
	if x.deleting {
		return
	}
	r := x.route
	d := Delete{Route: r, Records: x.finished}
	for len(x.sparse) > 0 && x.sparse[0].shrinkAt <= now && len(d.Shrink) < 64 && !r.stopped && r.source.CanPark() {
		rec := x.sparse[0]
		x.sparse, rec.shrinkAt = x.sparse[1:], 0
		if rec.left != 0 {
			d.Shrink = append(d.Shrink, stored.Record{Sequence: rec.sequence, Stamp: rec.stamp, Stored: rec.left})
		}
	}
	if len(d.Records)+len(d.Shrink) > 0 {
		r.s.work.Deletes = append(r.s.work.Deletes, new(d))
		x.finished, x.deleting = nil, true
	}
}

func (x *parkIndex) noteIfSparse(rec *record, now Instant) {
	if rec.shrinkAt == 0 && rec.isSparse() {
		rec.shrinkAt = now + shrinkAfter
		x.sparse = append(x.sparse, rec)
	}
}

// Done says whether the Records are gone, and whether all of Shrink have been. What was not done comes again
// in a later Delete.
func (d *Delete) Done(gone, shrunk bool, now Instant) {
	x := &d.Route.parked
	x.deleting = false
	for _, s := range d.Shrink {
		if rec := x.records[s.Sequence]; shrunk {
			rec.stored = s.Stored
		} else {
			x.noteIfSparse(rec, now)
		}
	}
	if !gone {
		x.finished = append(x.finished, d.Records...)
		return
	}
	for _, sequence := range d.Records {
		delete(x.records, sequence)
		d.Route.state.Values.Set(recordKey(sequence), "")
	}
}

// Unsettled returns a bit for each message of a parked record that, by the route's journal, still waits.
func Unsettled(values *checkpoint.Values, rec stored.Record) uint64 {
	f := stored.Reader{Rest: []byte(values.Get(recordKey(rec.Sequence)))}
	if left, stamp := uint64(f.Int()), f.Int(); f.Err == nil && stamp == rec.Stamp {
		return left & rec.Stored
	}
	return rec.Stored
}
