package sources

import (
	"errors"
	"maps"
	"os"
	"reflect"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/proptest"
	"github.com/shaper/shaper/internal/store"
)

// A stream with gaps is read with acks in any order, redeliveries, and restarts from the mark that
// deliver everything again. A plain set says what is finished.
func TestTrackerAgreesWithASet(t *testing.T) {
	t.Parallel()
	proptest.Check(t, func(t *rapid.T) {
		var l ackTracker
		var stream []uint64
		var seq uint64
		for range 400 {
			seq += rapid.Uint64Range(1, 3).Draw(t, "gap")
			stream = append(stream, seq)
		}
		held, finished, next := map[uint64]bool{}, map[uint64]bool{}, 0
		deliver := func(seq uint64) {
			want := isNew
			if held[seq] {
				want = isHeld
			} else if finished[seq] {
				want = isFinished
			}
			if got := l.admit(seq, int64(seq), 10); got != want {
				t.Fatalf("%d: verdict %d, want %d", seq, got, want)
			}
			if want == isNew {
				held[seq] = true
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"deliver": func(t *rapid.T) {
				for end := min(next+rapid.IntRange(1, 100).Draw(t, "n"), len(stream)); next < end; next++ {
					deliver(stream[next])
				}
			},
			"redeliver": func(t *rapid.T) {
				if next > 0 {
					deliver(stream[rapid.IntRange(0, next-1).Draw(t, "i")])
				}
			},
			"ack": func(t *rapid.T) {
				for _, seq := range slices.Sorted(maps.Keys(held)) {
					if rapid.IntRange(0, 5).Draw(t, "keep") < 4 && l.finish(seq) {
						delete(held, seq)
						finished[seq] = true
					}
				}
			},
			"restart": func(*rapid.T) {
				l, next = ackTracker{past: must(decodeMark(l.mark(mark{}).encode()))}, 0
				clear(held)
			},
			"": func(t *rapid.T) {
				if !slices.Equal(l.heldUpTo(seq), slices.Sorted(maps.Keys(held))) || l.held != len(held) || l.bytes != 10*len(held) {
					t.Fatalf("holds %v, want %v", l.heldUpTo(seq), held)
				}
			},
		})
	})
}

func TestLongMarkClaimsLess(t *testing.T) {
	t.Parallel()
	m := mark{high: 10 * maxSpans}
	for seq := uint64(2); seq < m.high; seq += 2 {
		m.open = append(m.open, span{seq, seq})
	}
	short := must(decodeMark(m.encode()))
	equal(t, "high", short.high, 2*maxSpans+1)
	equal(t, "spans", len(short.open), maxSpans)
}

func TestMarkFormat(t *testing.T) {
	t.Parallel()
	data := must(os.ReadFile("testdata/mark.v1"))
	want := mark{stream: 7, streamCreated: 1, consumerCreated: 2, delivery: 4, high: 300, time: 9, open: []span{{3, 5}, {200, 200}}}
	if got := must(decodeMark(data)); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	data[0]++
	_, err := decodeMark(data)
	equal(t, "a later format is refused", errors.Is(err, store.ErrNewerFormat), true)
}

func FuzzMark(f *testing.F) {
	f.Add(must(os.ReadFile("testdata/mark.v1")))
	f.Fuzz(func(t *testing.T, data []byte) {
		if m, err := decodeMark(data); err == nil && (m.floor() > m.high || !reflect.DeepEqual(must(decodeMark(m.encode())), m)) {
			t.Errorf("%+v is unsound", m)
		}
	})
}

func TestReceipt(t *testing.T) {
	t.Parallel()
	for _, head := range []string{"$JS.ACK.S.c.2.", "$JS.ACK.hub.HASH.S.c.2."} {
		got, _ := parseReceipt(head + "30.40.5000.6")
		equal(t, head, got, receipt{seq: 30, delivery: 40, stored: 5000, pending: 6, address: ackAddress{head, ".40.5000.6"}})
	}
}

func FuzzReceipt(f *testing.F) {
	f.Add("$JS.ACK.S.c.2.30.40.5000.6")
	f.Add("$JS.ACK._.HASH.S.c.2.30.40.5000.6.extra")
	f.Fuzz(func(t *testing.T, reply string) {
		if got, ok := parseReceipt(reply); ok {
			again, _ := parseReceipt(got.address.head + strconv.FormatUint(got.seq, 10) + got.address.tail)
			equal(t, reply, again, got)
		}
	})
}

// Overflow finishes messages all through a window. One that the mark left out would be delivered
// after all, if its ack were lost.
func TestMarkCoversAWindowFullOfGaps(t *testing.T) {
	t.Parallel()
	var l ackTracker
	for seq := uint64(1); l.held < usualWindow; seq += 2 {
		l.admit(seq, 1, 1)
		l.admit(seq+1, 1, 1)
		l.finish(seq + 1)
	}
	stored := must(decodeMark(l.mark(mark{}).encode()))
	equal(t, "the last is finished", stored.covers(l.high, 1) && !stored.isOpen(l.high), true)
}
