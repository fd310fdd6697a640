package schedule

import (
	"hash/maphash"
	"math/bits"
)

// table holds values by their keys. It stands in for a map where there may be millions: its index
// has no pointers for the garbage collector to follow, a lookup seldom reads more than one cache line
// of it, and it gives memory back.
type table[T interface{ name() string }] struct {
	// all can be walked in steps. A removal moves only the last value, into the gap.
	all []T
	// slots is probed from a key's home onwards, up to an empty one. Its length is a power of two.
	slots []slot
}

type slot struct {
	hash uint32
	at   position // in all
}

// seed is secret, so that no publisher can choose keys that collide.
var seed = maphash.MakeSeed()

func hashOf(key string) uint32 { return uint32(maphash.String(seed, key)) }

// home takes the hash's top bits, so that resizing reads and writes in order.
func (t *table[T]) home(hash uint32) int { return int(uint64(hash) * uint64(len(t.slots)) >> 32) }

func (t *table[T]) after(i int) int { return (i + 1) & (len(t.slots) - 1) }

// find returns the index of a key's slot, which is empty if the key is absent.
func (t *table[T]) find(key string) int {
	hash := hashOf(key)
	i := t.home(hash)
	for s := t.slots[i]; s.at != 0 && (s.hash != hash || t.all[s.at-1].name() != key); s = t.slots[i] {
		i = t.after(i)
	}
	return i
}

// get returns the zero T if the key is absent.
func (t *table[T]) get(key string) (value T) {
	if len(t.all) > 0 {
		if at := t.slots[t.find(key)].at; at != 0 {
			value = t.all[at-1]
		}
	}
	return value
}

// add takes a value whose key is absent.
func (t *table[T]) add(value T) {
	if t.all = append(t.all, value); len(t.all) > len(t.slots)*3/4 {
		t.resize()
	}
	t.place(slot{hashOf(value.name()), position(len(t.all))})
}

func (t *table[T]) place(s slot) {
	i := t.home(s.hash)
	for t.slots[i].at != 0 {
		i = t.after(i)
	}
	t.slots[i] = s
}

// remove takes a key that is present.
func (t *table[T]) remove(key string) {
	gap := t.find(key)
	at, last := t.slots[gap].at, t.all[len(t.all)-1]
	t.slots[t.find(last.name())].at = at
	t.all[at-1] = last
	t.all = shrink(t.all)

	// Those that follow move back, unless that would put them before their homes.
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
func (t *table[T]) resize() {
	old := t.slots
	t.slots = make([]slot, 2<<bits.Len(uint(len(t.all))))
	for _, s := range old {
		if s.at != 0 {
			t.place(s)
		}
	}
}
