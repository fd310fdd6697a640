package deadletter

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

// Filter chooses letters. A letter must meet every field that is set.
type Filter struct {
	Route  string
	Reason message.Reason
	Key    *string
	// Detail is text that the letter's detail contains, in any letter case.
	Detail string
	// Since is the earliest time of storing.
	Since     time.Time
	Sequences []uint64
}

// Selection is the letters that met a filter when it was made. It is for one goroutine, and holds
// only a batch of them at a time.
type Selection struct {
	// Progress, if set, is told how many letters have been looked at.
	Progress func(looked uint64)

	store     *Store
	filter    Filter
	keyDigest string
	subject   string
	from      uint64
	letters   store.Census
	rests     store.Census
	made      time.Time
}

// Select chooses the letters that exist now and meet the filter. It reads none of them yet.
func (s *Store) Select(ctx context.Context, filter Filter) (*Selection, error) {
	route := cmp.Or(filter.Route, "*")
	filter.Sequences = slices.Compact(slices.Sorted(slices.Values(filter.Sequences)))
	filter.Detail = strings.ToLower(filter.Detail)
	sel := &Selection{store: s, filter: filter, subject: s.subject(route), made: time.Now()}
	if filter.Key != nil {
		sel.keyDigest = digest(*filter.Key)
	}
	var err error
	sel.letters, err = s.letters.Census(ctx, sel.subject)
	if err != nil {
		return nil, err
	}
	sel.rests, err = s.rests.Census(ctx, s.restSubject(route, "*"))
	if err != nil {
		return nil, err
	}
	sel.from = sel.letters.First
	// Letters are in order of time, so the first that is recent enough is found by halving.
	for end := sel.letters.Last + 1; !filter.Since.IsZero() && sel.from < end; {
		middle := sel.from + (end-sel.from)/2
		m, err := s.letters.Next(ctx, s.subject(">"), middle)
		if err != nil {
			return nil, err
		}
		if m != nil && m.Time.Before(filter.Since) {
			sel.from = m.Sequence + 1
		} else {
			end = middle
		}
	}
	return sel, nil
}

// Most returns an upper bound on the number of letters, and on what Progress is told.
func (sel *Selection) Most() uint64 {
	if sel.filter.Sequences != nil {
		return uint64(len(sel.filter.Sequences))
	}
	var total uint64
	for _, count := range sel.letters.Subjects {
		total += count
	}
	return min(total, sel.letters.Last+1-min(sel.from, sel.letters.Last+1))
}

// fromStart reports whether a walk passes every letter of its subjects, from the first on.
func (sel *Selection) fromStart() bool {
	return sel.filter.Sequences == nil && sel.from == sel.letters.First
}

// WholeRoutes reports whether the selection is all the letters of its routes, so that Most is exact.
func (sel *Selection) WholeRoutes() bool {
	return sel.fromStart() && sel.filter.Reason == "" && sel.filter.Key == nil && sel.filter.Detail == ""
}

func (sel *Selection) matches(m *store.Stored) bool {
	f := sel.filter
	switch {
	case m.Sequence < sel.from, m.Sequence > sel.letters.Last, f.Route != "" && m.Subject != sel.subject,
		f.Reason != "" && m.Header.Get(reasonHeader) != string(f.Reason),
		f.Detail != "" && !strings.Contains(strings.ToLower(natsmsg.Unescape(m.Header.Get(detailHeader))), f.Detail):
		return false
	case f.Key == nil:
		return true
	case m.Header.Get(digestHeader) != "":
		return m.Header.Get(digestHeader) == sel.keyDigest
	}
	return natsmsg.Unescape(m.Header.Get(keyHeader)) == *f.Key
}

// walk visits in order, a batch at a time, the letters that may match.
func (sel *Selection) walk(ctx context.Context, visit func([]*store.Stored) error) error {
	var looked uint64
	report := func(batch []*store.Stored) error {
		looked += uint64(len(batch))
		err := visit(batch)
		if sel.Progress != nil {
			sel.Progress(looked)
		}
		return err
	}
	if sel.Most() == 0 {
		return nil
	}
	if sel.filter.Sequences == nil {
		return sel.store.letters.Scan(ctx, sel.subject, sel.from, sel.letters.Last, report)
	}
	for sequences := range slices.Chunk(sel.filter.Sequences, 32) {
		batch := make([]*store.Stored, len(sequences))
		err := sel.store.letters.Get(ctx, sequences, func(i int, m *store.Stored) error {
			batch[i] = m
			return nil
		})
		if err == nil {
			err = report(slices.DeleteFunc(batch, func(m *store.Stored) bool { return m == nil }))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Each visits the letters, oldest first.
func (sel *Selection) Each(ctx context.Context, visit func(*Kept) error) error {
	return sel.walk(ctx, func(batch []*store.Stored) error {
		for _, m := range batch {
			if sel.matches(m) {
				if err := visit(decode(m)); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// Count returns the number of letters. It reads them unless they are whole routes.
func (sel *Selection) Count(ctx context.Context) (count uint64, err error) {
	if sel.WholeRoutes() {
		return sel.Most(), nil
	}
	err = sel.Each(ctx, func(*Kept) error {
		count++
		return nil
	})
	return count, err
}

// Newest narrows the selection to its last n letters. It reads back from the end, in stretches that
// double, so that it is quick where letters match.
func (sel *Selection) Newest(ctx context.Context, n uint64) error {
	if sel.Most() <= n {
		return nil
	}
	var newest []uint64
	var before, looked uint64
	part := *sel
	if sel.Progress != nil {
		part.Progress = func(more uint64) {
			looked = before + more
			sel.Progress(looked)
		}
	}
	for stretch := n; uint64(len(newest)) < n && part.letters.Last >= sel.from; stretch *= 2 {
		part.from = sel.from
		if sel.filter.Sequences == nil && part.letters.Last-sel.from >= stretch {
			part.from = part.letters.Last - stretch + 1
		}
		var found []uint64
		err := part.Each(ctx, func(k *Kept) error {
			found = append(found, k.Sequence)
			return nil
		})
		if err != nil {
			return err
		}
		newest, part.letters.Last, before = append(found, newest...), part.from-1, looked
	}
	// Never nil, which would mean all.
	sel.filter.Sequences = append([]uint64{}, newest[max(len(newest)-int(n), 0):]...)
	return nil
}
