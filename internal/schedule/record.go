package schedule

import (
	"slices"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
)

// record is what has become of the messages of a parked record. The state has a fact for each one
// that has changed since it was written.
type record struct {
	sequence uint64
	left     uint64 // a bit for each message that is not yet settled
	// stamp is the publish time of its first message. It tells the record from another with the same
	// sequence, in a stream that was created again.
	stamp    int64
	verdicts []verdict
	changed  bool
}

// verdict is a fate that was decided before its messages were parked. While dead letters are full,
// that may be so of a whole flood, for which a note each would take too much memory.
type verdict struct {
	messages uint64 // a bit for each
	fate     *Fate
}

func (rec *record) condemn(index int, fate *Fate) {
	i := slices.IndexFunc(rec.verdicts, func(v verdict) bool { return *v.fate == *fate })
	if i < 0 {
		i, rec.verdicts = len(rec.verdicts), append(rec.verdicts, verdict{fate: fate})
	}
	rec.verdicts[i].messages |= 1 << index
}

// recallVerdict gives a message that has been read back its fate, if it was parked with one.
func (lot *lot) recallVerdict(it *Item) {
	for _, v := range lot.records[it.Ref.Record()].verdicts {
		if v.messages&(1<<it.Ref.Index()) != 0 {
			it.Fate = v.fate
		}
	}
}

func (lot *lot) finish(ref parking.Ref) {
	rec := lot.records[ref.Record()]
	rec.left &^= 1 << ref.Index()
	lot.touch(rec)
}

func (lot *lot) touch(rec *record) {
	if !rec.changed {
		rec.changed = true
		lot.changed = append(lot.changed, rec)
	}
}

func recordKey(sequence uint64) string {
	return string(stored.AppendInts([]byte(checkpoint.RecordPrefix), int64(sequence)))
}

// noteRecord writes which messages are left, the stamp, and then any verdicts.
func (r *Route) noteRecord(rec *record) {
	value := stored.AppendInts(nil, int64(rec.left), rec.stamp)
	for _, v := range rec.verdicts {
		text := v.fate.text()
		value = append(stored.AppendInts(value, int64(v.messages), int64(len(text))), text...)
	}
	r.state.Values.Set(recordKey(rec.sequence), string(value))
}

// recallRecord applies what noteRecord wrote, if anything.
func (r *Route) recallRecord(rec *record) {
	key := recordKey(rec.sequence)
	f := stored.Reader{Rest: []byte(r.state.Values.Get(key))}
	left, stamp := uint64(f.Int()), f.Int()
	if f.Err != nil || stamp != rec.stamp {
		return
	}
	rec.left &= left
	delete(r.unclaimed, key)
	for len(f.Rest) > 0 {
		if messages, fate := uint64(f.Int()), parseFate(f.Text()); fate != nil {
			rec.verdicts = append(rec.verdicts, verdict{messages, fate})
		}
	}
}

// Progress puts in the state which parked messages have been settled. It returns the records that
// have none left, for the caller to delete and then pass to Deleted.
func (r *Route) Progress() (finished []uint64) {
	for _, rec := range r.lot.changed {
		rec.changed = false
		if r.noteRecord(rec); rec.left == 0 {
			finished = append(finished, rec.sequence)
		}
	}
	clear(r.lot.changed)
	r.lot.changed = r.lot.changed[:0]
	return finished
}

// Deleted takes the result of deleting records.
func (r *Route) Deleted(records []uint64, gone bool) {
	for _, sequence := range records {
		if !gone {
			r.lot.touch(r.lot.records[sequence])
			continue
		}
		delete(r.lot.records, sequence)
		r.state.Values.Set(recordKey(sequence), "")
	}
}
