// Package table holds values by key where there may be millions of keys. It stands in for a map: its
// index has no pointers for the garbage collector to follow, a lookup seldom reads more than one cache
// line of it, it can be walked in steps, and it gives memory back.
//
// Start at [Table].
package table

import (
	"crypto/sha256"
	"encoding/hex"
	"hash/maphash"
	"math/bits"
)

// Table holds values that know their own keys. The zero Table is empty.
type Table[T interface{ Key() string }] struct {
	all []T
	// slots is probed from a key's home onwards, up to an empty one. Its length is a power of two.
	slots []slot
}

type slot struct {
	hash uint32
	at   int32 // the index in all, plus one; zero in an empty slot
}

// seed is secret, so that no publisher can choose keys that collide.
var seed = maphash.MakeSeed()

func hashOf(key string) uint32 { return uint32(maphash.String(seed, key)) }

// home takes the hash's top bits, so that resizing reads and writes in order.
func (t *Table[T]) home(hash uint32) int { return int(uint64(hash) * uint64(len(t.slots)) >> 32) }

func (t *Table[T]) after(i int) int { return (i + 1) & (len(t.slots) - 1) }

// find returns the index of a key's slot, which is empty if the key is absent.
func (t *Table[T]) find(key string) int {
	hash := hashOf(key)
	i := t.home(hash)
	for s := t.slots[i]; s.at != 0 && (s.hash != hash || t.all[s.at-1].Key() != key); s = t.slots[i] {
		i = t.after(i)
	}
	return i
}

// All returns the values, in no order. A caller can walk them in steps, since Add appends, and Remove
// moves only the last value, into the gap.
func (t *Table[T]) All() []T { return t.all }

// Len returns the number of values.
func (t *Table[T]) Len() int { return len(t.all) }

// Get returns the zero T if the key is absent.
func (t *Table[T]) Get(key string) (value T) {
	if len(t.all) > 0 {
		if at := t.slots[t.find(key)].at; at != 0 {
			value = t.all[at-1]
		}
	}
	return value
}

// Add takes a value whose key is absent.
func (t *Table[T]) Add(value T) {
	t.all = append(t.all, value)
	if len(t.all) > len(t.slots)*3/4 {
		t.resize()
	}
	t.place(slot{hashOf(value.Key()), int32(len(t.all))})
}

func (t *Table[T]) place(s slot) {
	i := t.home(s.hash)
	for t.slots[i].at != 0 {
		i = t.after(i)
	}
	t.slots[i] = s
}

// Remove takes a key that is present.
func (t *Table[T]) Remove(key string) {
	gap := t.find(key)
	at, last := t.slots[gap].at, t.all[len(t.all)-1]
	t.slots[t.find(last.Key())].at = at
	t.all[at-1] = last
	t.all = Shrink(t.all)

	// The slots that follow the gap move back, unless that would put them before their homes.
	mask := len(t.slots) - 1
	for i := t.after(gap); t.slots[i].at != 0; i = t.after(i) {
		if (i-t.home(t.slots[i].hash))&mask >= (i-gap)&mask {
			t.slots[gap], gap = t.slots[i], i
		}
	}
	t.slots[gap] = slot{}
	if len(t.slots) > 1<<14 && len(t.all) < len(t.slots)/16 {
		t.resize()
	}
}

// resize leaves between a quarter and a half of the slots in use.
func (t *Table[T]) resize() {
	old := t.slots
	t.slots = make([]slot, 2<<bits.Len(uint(len(t.all))))
	for _, s := range old {
		if s.at != 0 {
			t.place(s)
		}
	}
}

// Shrink removes the last element of a slice, and gives memory back once most of it is unused.
func Shrink[T any](s []T) []T {
	var zero T
	s[len(s)-1] = zero
	s = s[:len(s)-1]
	if cap(s) > 1024 && len(s) < cap(s)/4 {
		s = append(make([]T, 0, 2*len(s)), s...)
	}
	return s
}

// ShortKey bounds the memory that a key takes. A digest is longer than any key that is kept whole,
// so the two cannot be confused.
func ShortKey(key string) string {
	const longest = 96
	if len(key) <= longest {
		return key
	}
	sum := sha256.Sum256([]byte(key))
	return key[:48] + "…" + hex.EncodeToString(sum[:24])
}
