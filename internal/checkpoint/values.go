package checkpoint

import (
	"iter"
	"maps"

	"github.com/shaper/shaper/internal/stored"
)

// The first byte of a value's key says what the value is. The budgets have "b", "c", "h", "k" and "w".
const (
	markKey  = "s" // the source's progress
	doubtKey = "d" // set while that progress may count on writes that NATS has lost
	// RoutePauseKey has the end of a pause of the whole route.
	RoutePauseKey = "P"
	// PausePrefix, with a line's key, has the end of that line's pause.
	PausePrefix = "p"
	// NotePrefix, with a message's sequence and publish time, has what was decided about the message.
	NotePrefix = "m"
	// NotePrefixOfFormat1 marks a note in the earlier layout, which is rewritten when it is read.
	NotePrefixOfFormat1 = "n"
	// RecordPrefix, with a parked record's sequence, has which of its messages are settled.
	RecordPrefix = "r"
)

// Values is a small map of strings that is stored with the budgets. A change is written with the
// next batch, and nothing waits for it.
type Values struct {
	live map[string]string
	// changed has the keys for the next batch, each with whether the journal may hold a value for it.
	changed map[string]bool
}

// Get returns a key's value, which is empty if there is none.
func (v *Values) Get(key string) string { return v.live[key] }

// Lookup is Get for a key in bytes. It allocates nothing.
func (v *Values) Lookup(key []byte) string { return v.live[string(key)] }

// Len returns the number of keys that have a value.
func (v *Values) Len() int { return len(v.live) }

// All yields every key and its value, in no order.
func (v *Values) All() iter.Seq2[string, string] { return maps.All(v.live) }

// Set stores a value. An empty value removes the key.
func (v *Values) Set(key, value string) {
	old, had := v.live[key]
	if old == value {
		return
	}
	if _, changed := v.changed[key]; !changed {
		v.changed[key] = had
	}
	if value != "" {
		v.live[key] = value
		return
	}
	delete(v.live, key)
	if !v.changed[key] {
		delete(v.changed, key)
	}
}

func (v *Values) restore(e stored.Entry) {
	if len(e.Value) == 0 {
		delete(v.live, e.Key)
	} else {
		v.live[e.Key] = string(e.Value)
	}
}

// touchAll puts every value in the next batch.
func (v *Values) touchAll() {
	for key := range v.live {
		v.changed[key] = true
	}
}

// appendChanges puts removals last, so that no value is gone before the one that replaces it is stored.
func (v *Values) appendChanges(entries []stored.Entry) []stored.Entry {
	if len(v.changed) == 0 {
		return entries
	}
	var removals []stored.Entry
	for key := range v.changed {
		if value, kept := v.live[key]; kept {
			entries = append(entries, stored.Entry{Key: key, Value: []byte(value)})
		} else {
			removals = append(removals, stored.Entry{Key: key})
		}
	}
	v.changed = map[string]bool{}
	return append(entries, removals...)
}
