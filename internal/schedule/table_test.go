package schedule

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestATableAgreesWithAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var got table[*budget]
		want := map[string]*budget{}
		keys := rapid.IntRange(1, 200).Draw(t, "keys")
		for _, n := range rapid.SliceOfN(rapid.IntRange(0, keys-1), 50, 400).Draw(t, "toggled") {
			if key := fmt.Sprint(n); want[key] == nil {
				want[key] = &budget{key: key}
				got.add(want[key])
			} else {
				delete(want, key)
				got.remove(key)
			}
			for n := range keys {
				if key := fmt.Sprint(n); got.get(key) != want[key] {
					t.Fatalf("key %s has %v, want %v", key, got.get(key), want[key])
				}
			}
			if len(got.all) != len(want) || slices.ContainsFunc(got.all, func(b *budget) bool { return want[b.key] != b }) {
				t.Fatalf("it lists %v, want %v", got.all, want)
			}
		}
	})
}

// Among this many keys, some ten pairs have the same hash.
func TestALargeTableKeepsKeysApartAndGivesMemoryBack(t *testing.T) {
	const many, kept = 300_000, 100
	var budgets table[*budget]
	for n := range many {
		budgets.add(&budget{key: fmt.Sprint(n), credit: int64(n)})
	}
	for n := range many {
		if b := budgets.get(fmt.Sprint(n)); b == nil || b.credit != int64(n) {
			t.Fatalf("key %d has %v", n, b)
		}
		if n >= kept {
			budgets.remove(fmt.Sprint(n))
		}
	}
	for n := range 2 * kept {
		want(t, fmt.Sprint("key ", n, " is there"), budgets.get(fmt.Sprint(n)) != nil, n < kept)
	}
	wantBetween(t, "slots and room left", len(budgets.slots)+cap(budgets.all), kept, 20_000)
}
