package deadletter

import (
	"bytes"
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/message"
)

func replay(ctx context.Context, t testing.TB, sel *Selection) (uint64, error) {
	return sel.Replay(ctx, Replay{RouteID: func(k *Kept) (string, error) { return k.RouteID, nil }, Left: func(err error) { t.Error(err) }})
}

// replayed returns what waits for both routes, by sequence.
func replayed(t *testing.T, s *Store) (msgs []message.Message) {
	for _, id := range []string{"sms-id", "mail-id"} {
		natstest.Must(t, parking.Look(s.letters.Space).ScanReplays(t.Context(), id, 0, func(_ uint64, record []message.Message) {
			for _, m := range record {
				if m.Body = bytes.Clone(m.Body); (m.Sequence%2 == 1) != (id == "sms-id") {
					t.Errorf("letter %d went to %s", m.Sequence, id)
				}
				msgs = append(msgs, m)
			}
		}))
	}
	slices.SortFunc(msgs, func(a, b message.Message) int { return int(a.Sequence) - int(b.Sequence) })
	return msgs
}

func TestFiltersChooseTheSameLettersForEveryUse(t *testing.T) {
	t.Parallel()
	const count = 90
	for name, c := range map[string]struct {
		filter Filter
		since  int
		match  func(i int) bool
	}{
		"all":       {match: func(int) bool { return true }},
		"route":     {filter: Filter{Route: "mail"}, match: func(i int) bool { return i%2 == 1 }},
		"reason":    {filter: Filter{Reason: message.ReasonOverflow}, match: func(i int) bool { return i%3 == 0 }},
		"three":     {filter: Filter{Route: "sms", Reason: message.ReasonOverflow, Key: new("k0")}, match: func(i int) bool { return i%30 == 0 }},
		"detail":    {filter: Filter{Detail: "% bad n"}, match: func(i int) bool { return i >= 45 }},
		"none":      {filter: Filter{Key: new("")}, match: func(int) bool { return false }},
		"since":     {filter: Filter{Route: "sms"}, since: 41, match: func(i int) bool { return i >= 40 && i%2 == 0 }},
		"sequences": {filter: Filter{Route: "sms", Sequences: []uint64{9, 3, 4, 3, 91, 500}}, match: func(i int) bool { return i == 2 || i == 8 }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, ctx, list := open(t, Limits{}), t.Context(), letters(count, 1)
			var chosen, others []uint64
			for i := range list {
				if natstest.Must(t, s.Put(ctx, list[i:i+1])...); i+1 == c.since {
					m, err := s.letters.Last(ctx, "shaper.dead.*")
					natstest.Must(t, err)
					c.filter.Since = m.Time
				}
				if c.match(i) {
					chosen = append(chosen, uint64(i+1))
				} else {
					others = append(others, uint64(i+1))
				}
			}
			sel := choose(t, s, c.filter)
			for _, n := range []int{1, 2, 7, 200} {
				newest := *sel
				natstest.Must(t, newest.Newest(ctx, uint64(n)))
				if got := sequences(t, &newest); !slices.Equal(got, chosen[max(len(chosen)-n, 0):]) {
					t.Errorf("the newest %d are %v", n, got)
				}
			}
			natstest.Must(t, s.Put(ctx, letters(1, 1))...)
			counted, countErr := sel.Count(ctx)
			purged, err := sel.Purge(ctx)
			if natstest.Must(t, countErr, err); int(counted) != len(chosen) || purged != counted {
				t.Errorf("counted %d and purged %d of %d", counted, purged, len(chosen))
			}
			if got := sequences(t, choose(t, s, Filter{})); !slices.Equal(got, append(others, count+1)) {
				t.Errorf("left %v", got)
			}
		})
	}
}

func TestAReplayGivesBackMessagesOfAnySize(t *testing.T) {
	t.Parallel()
	for _, maxPayload := range []int{2048, 1 << 20} {
		s, ctx := open(t, Limits{}, func(o *server.Options) { o.MaxPayload = int32(maxPayload) }), t.Context()
		list := slices.Concat(letters(6, 5), letters(2, maxPayload-400), letters(10, maxPayload))
		own := map[string][]string{"Shaper-Reason": {"mine"}, "shaper-key": {"a", "b"}, "Nats-Msg-Id": {"1"}, "Shaper-Original-X": {"x"}, "Shaper-Rest": {"1"}}
		list[0].Message.Header, list[8].Message.Header = own, own
		list[1].Message.Header = map[string][]string{"Large": {strings.Repeat("h", maxPayload-100)}}
		list[3].Message.Subject = "100%." + strings.Repeat("s", 3000)
		natstest.Must(t, s.Put(ctx, list)...)
		began := time.Now()
		moved, err := replay(ctx, t, choose(t, s, Filter{}))
		got := replayed(t, s)
		if natstest.Must(t, err); int(moved) != len(list) || len(got) != len(list) {
			t.Fatalf("moved %d, and %d arrived", moved, len(got))
		}
		for i, letter := range list {
			m := letter.Message
			want := message.Message{
				Subject: m.Subject, Header: m.Header, Body: m.Body, Sequence: uint64(i + 1), Published: got[i].Published,
				Replay: &message.Replay{ID: m.ID()},
			}
			if letter.Reason == message.ReasonRejected {
				want.Replay.ID = ""
			}
			if !reflect.DeepEqual(got[i], want) || got[i].Published.Before(began) {
				t.Errorf("letter %d at max_payload %d came back changed", i, maxPayload)
			}
		}
		if sel := choose(t, s, Filter{}); sel.Most() > 0 || len(sel.rests.Subjects) > 0 {
			t.Errorf("left %v and %v", sel.letters.Subjects, sel.rests.Subjects)
		}
	}
}

func TestAPurgeTakesOnlyItsOwnRests(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, Limits{}), t.Context()
	natstest.Must(t, s.Put(ctx, letters(2, 1<<20))...)
	_, purgeErr := choose(t, s, Filter{Route: "sms"}).Purge(ctx)
	sel := choose(t, s, Filter{})
	moved, err := replay(ctx, t, sel)
	if natstest.Must(t, purgeErr, err); len(sel.rests.Subjects) != 1 || moved != 1 {
		t.Fatalf("moved %d, with rests %v", moved, sel.rests.Subjects)
	}
}

func TestAnInterruptedReplayLosesAndRepeatsNothing(t *testing.T) {
	t.Parallel()
	const count = 1000
	s := open(t, Limits{})
	natstest.Must(t, s.Put(t.Context(), letters(count, 5000))...)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	first, err := choose(t, s, Filter{}).Replay(ctx, Replay{RouteID: func(k *Kept) (string, error) {
		if k.Sequence == 100 {
			interrupt()
		}
		return k.RouteID, nil
	}})
	if !errors.Is(err, context.Canceled) || first < 100 || first == count {
		t.Fatalf("moved %d: %v", first, err)
	}
	second, err := replay(t.Context(), t, choose(t, s, Filter{}))
	got := replayed(t, s)
	if natstest.Must(t, err); first+second != count || len(got) != count {
		t.Fatalf("moved %d and %d, and %d arrived", first, second, len(got))
	}
}

func TestAReplayDeletesOnlyWhatFoundRoomAndARoute(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, Limits{}), t.Context()
	natstest.Must(t, s.Put(ctx, letters(400, 1000))...)
	parked := s.letters.Stream("parked", "", 1)
	parked.Config.MaxBytes = 100 << 10
	_, err := parked.Ensure(ctx)
	natstest.Must(t, err)
	left := 0
	moved, err := choose(t, s, Filter{}).Replay(ctx, Replay{RouteID: func(k *Kept) (string, error) {
		if k.Route == "mail" {
			return "", errors.New("no such route")
		}
		return k.RouteID, nil
	}, Left: func(error) { left++ }})
	all := sequences(t, choose(t, s, Filter{}))
	for _, m := range replayed(t, s) {
		all = append(all, m.Sequence)
	}
	if slices.Sort(all); !store.IsFull(err) || moved == 0 || left != 200 || len(all) != 400 || len(slices.Compact(all)) != 400 {
		t.Fatalf("moved %d, left %d, and %d exist: %v", moved, left, len(all), err)
	}
}

func TestTwoReplaysAtOnceMoveEachLetterOnce(t *testing.T) {
	t.Parallel()
	const count = 2000
	s := open(t, Limits{})
	natstest.Must(t, s.Put(t.Context(), letters(count, 3000))...)
	var moved atomic.Uint64
	var group sync.WaitGroup
	for _, sel := range []*Selection{choose(t, s, Filter{}), choose(t, s, Filter{Route: "sms"}), choose(t, s, Filter{})} {
		group.Go(func() {
			n, err := replay(t.Context(), t, sel)
			if moved.Add(n); err != nil {
				t.Error(err)
			}
		})
	}
	if group.Wait(); moved.Load() != count || len(replayed(t, s)) != count {
		t.Fatalf("moved %d, and %d arrived", moved.Load(), len(replayed(t, s)))
	}
}

func TestAReplayFinishesOneThatWasKilled(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, Limits{}), t.Context()
	natstest.Must(t, s.Put(ctx, letters(10, 1))...)
	// The killed replay parks letters 1 and 2 and deletes neither. A worker then finishes letter 1.
	killed, worker := parking.Look(s.letters.Space), parking.Look(s.letters.Space)
	lock, _, err := killed.LockReplays(ctx, nil)
	natstest.Must(t, err)
	natstest.Must(t, choose(t, s, Filter{Sequences: []uint64{1, 2}}).Each(ctx, func(k *Kept) error {
		_, err := killed.WriteReplay(ctx, k.RouteID, []*message.Message{k.replayed(time.Now())})
		return err
	}), lock.Unlock(ctx, false))
	var finished []uint64
	natstest.Must(t, worker.ScanReplays(ctx, "sms-id", 0, func(record uint64, _ []message.Message) { finished = append(finished, record) }))
	natstest.Must(t, worker.Delete(ctx, finished))

	moved, err := replay(ctx, t, choose(t, s, Filter{}))
	var got []uint64
	for _, m := range replayed(t, s) {
		got = append(got, m.Sequence)
	}
	if natstest.Must(t, err); moved != 8 || !slices.Equal(got, []uint64{2, 3, 4, 5, 6, 7, 8, 9, 10}) || choose(t, s, Filter{}).Most() > 0 {
		t.Fatalf("moved %d, and %v wait", moved, got)
	}
	census, err := s.letters.ParkedStream().Census(ctx, "shaper.parked.*")
	if natstest.Must(t, err); len(census.Subjects) > 0 {
		t.Fatalf("left: %v", census.Subjects)
	}
}
