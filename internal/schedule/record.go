package schedule

import (
	"slices"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/stored"
)

// record is what has become of the messages of a parked record. The journal has a value for each
// record that has changed since it was written.
type record struct {
	sequence uint64
	left     uint64 // a bit for each message that is not yet settled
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

// Delete is parked records that have no message left, to be removed from the store.
type Delete struct {
	Route   *Route
	Records []uint64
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
// that have none left to be deleted.
func (x *parkIndex) writeProgress() {
	for _, rec := range x.changed {
		rec.changed = false
		x.writeRecord(rec)
		if rec.left == 0 {
			x.finished = append(x.finished, rec.sequence)
		}
	}
	empty(&x.changed)
	if len(x.finished) > 0 && !x.deleting {
		work := &x.route.s.work
		work.Deletes = append(work.Deletes, &Delete{x.route, x.finished})
		x.finished, x.deleting = nil, true
	}
}

// Done says whether the records are gone. If not, they come again in a later Delete.
func (d *Delete) Done(gone bool) {
	x := &d.Route.parked
	x.deleting = false
	if !gone {
		x.finished = append(x.finished, d.Records...)
		return
	}
	for _, sequence := range d.Records {
		delete(x.records, sequence)
		d.Route.state.Values.Set(recordKey(sequence), "")
	}
}
