package budget

import (
	"encoding/json"
	"errors"
	"flag"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/stored"
)

var update = flag.Bool("update", false, "write the fixture of the current format")

var fixtureQuota = fixed("10/day", keyed, overflows)

// fixtureRig has every part that a budget can store: key a has spent 4 of a quota that an order has
// replaced, and has a meter; key b has spent 2 of its own 3 an hour.
func fixtureRig(t tester) *rig {
	r := newRig(t, fixtureQuota)
	r.setRule("b", KeyRule{Rate: rate("3/h")})
	r.send("a", 2, 0)
	r.send("b", 2, 0)
	r.change(orderedFor(fixtureQuota, "a", "1/s"))
	r.send("a", 2, time.Minute)
	r.set.Observe(1, r.now)
	r.set.Meter([]Spend{{r.set.Limiter(0).Budget("a"), 1}})
	r.set.Close()
	r.save()
	return r
}

func TestFormat2Opens(t *testing.T) {
	const path = "testdata/format-2.json"
	r := fixtureRig(t)
	var entries []struct{ Key, Value []byte }
	if *update {
		for _, e := range r.journal {
			entries = append(entries, struct{ Key, Value []byte }{[]byte(e.Key), e.Value})
		}
		data, _ := json.MarshalIndent(entries, "", " ")
		r.must(os.WriteFile(path, data, 0o600))
	}
	data, err := os.ReadFile(path)
	r.must(err)
	r.must(json.Unmarshal(data, &entries))
	r.journal = nil
	for _, e := range entries {
		r.journal = append(r.journal, stored.Entry{Key: string(e.Key), Value: e.Value})
	}
	r.crash()
	want(t, "the metered message is new", r.set.Observe(1, r.now), false)
	want(t, "a's meter has room", r.set.Limiter(0).Budget("a").meter.admits(r.now, 1), false)
	r.change(fixtureQuota)
	r.setRule("b", KeyRule{Rate: rate("3/h")})
	want(t, "what a and b have left", [2]int64{r.remaining("a"), r.remaining("b")}, [2]int64{6, 1})
}

func TestALaterFormatIsRefused(t *testing.T) {
	s := NewSet()
	s.Restore(stored.Entry{Key: headerKey, Value: []byte(`{"format":3,"limits":"something new"}`)})
	if err := s.Resume(nil, epoch); !errors.Is(err, stored.ErrNewerFormat) {
		t.Fatalf("got %v", err)
	}
}

func FuzzRestore(f *testing.F) {
	r := fixtureRig(f)
	for _, e := range r.journal {
		f.Add(e.Key, e.Value)
	}
	f.Fuzz(func(t *testing.T, key string, value []byte) {
		s := NewSet()
		for _, e := range append(slices.Clone(r.journal), stored.Entry{Key: key, Value: value}) {
			s.Restore(e)
		}
		if s.Resume([]Limit{leaky("1/s", keyed)}, r.now) != nil {
			return
		}
		s.Limiter(0).Budget("a")
		if batch := s.Batch(r.now); batch.Entries[0].Key != headerKey {
			t.Fatalf("a snapshot starts with %q", batch.Entries[0].Key)
		}
	})
}
