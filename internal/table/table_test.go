package table

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/proptest"
)

type value struct {
	key string
	n   int64
}

func (v *value) Key() string { return v.key }

func TestATableAgreesWithAMap(t *testing.T) {
	proptest.Check(t, func(t *rapid.T) {
		var got Table[*value]
		want := map[string]*value{}
		keys := rapid.IntRange(1, 200).Draw(t, "keys")
		for _, n := range rapid.SliceOfN(rapid.IntRange(0, keys-1), 50, 400).Draw(t, "toggled") {
			if key := fmt.Sprint(n); want[key] == nil {
				want[key] = &value{key: key}
				got.Add(want[key])
			} else {
				delete(want, key)
				got.Remove(key)
			}
			for n := range keys {
				if key := fmt.Sprint(n); got.Get(key) != want[key] {
					t.Fatalf("key %s has %v, want %v", key, got.Get(key), want[key])
				}
			}
			if len(got.all) != len(want) || slices.ContainsFunc(got.all, func(b *value) bool { return want[b.key] != b }) {
				t.Fatalf("it lists %v, want %v", got.all, want)
			}
		}
	})
}

// Among this many keys, some ten pairs have the same hash.
func TestALargeTableKeepsKeysApartAndGivesMemoryBack(t *testing.T) {
	const many, kept = 300_000, 100
	var values Table[*value]
	for n := range many {
		values.Add(&value{key: fmt.Sprint(n), n: int64(n)})
	}
	for n := range many {
		if b := values.Get(fmt.Sprint(n)); b == nil || b.n != int64(n) {
			t.Fatalf("key %d has %v", n, b)
		}
		if n >= kept {
			values.Remove(fmt.Sprint(n))
		}
	}
	for n := range 2 * kept {
		if there := values.Get(fmt.Sprint(n)) != nil; there != (n < kept) {
			t.Errorf("key %d is there: %v", n, there)
		}
	}
	if room := len(values.slots) + cap(values.all); room > 20_000 {
		t.Errorf("%d values have room for %d", kept, room)
	}
}
