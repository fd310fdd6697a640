package budget

import (
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/stored"
)

// format is the version of a set's entries.
const format = 1

// The first byte of an entry's key says what it is. Other keys belong to whoever shares the journal.
const (
	// headerKey lists the limits. Budgets are in terms of the last header before them.
	headerKey = "h"
	// closedKey ends a journal that is exact. Without it, its writer crashed.
	closedKey    = "c"
	watermarkKey = "w"
	budgetPrefix = "b" // then the limit's index and the budget's key
)

type header struct {
	Format int           `json:"format"`
	At     Instant       `json:"at"`
	Limits []storedLimit `json:"limits"`
}

type storedLimit struct {
	Limit
	Dormant bool        `json:"dormant,omitempty"`
	Earlier []storedEra `json:"earlier,omitempty"`
}

type storedEra struct {
	Limit
	Until Instant `json:"until"`
}

func (s *Set) header(now Instant) stored.Entry {
	h := header{Format: format, At: now}
	for _, l := range s.limits {
		sl := storedLimit{Limit: l.Limit, Dormant: l.dormant}
		for _, e := range l.earlier {
			sl.Earlier = append(sl.Earlier, storedEra{e.Limit, e.until})
		}
		h.Limits = append(h.Limits, sl)
	}
	value, _ := json.Marshal(h) // nothing in it can fail to marshal
	return stored.Entry{Key: headerKey, Value: value}
}

func (s *Set) watermarkEntry() stored.Entry {
	w := s.watermark
	return stored.Entry{Key: watermarkKey, Value: stored.AppendInts(nil, int64(w.sequence), int64(w.published), int64(w.shift))}
}

func budgetKey(c change) string {
	var index [binary.MaxVarintLen64]byte
	return budgetPrefix + string(stored.AppendInts(index[:0], int64(c.limit.index))) + c.budget.key
}

// appendBudget writes the state, the credit, and then the meter if there is one.
func (s *Set) appendBudget(buf []byte, gr grant) []byte {
	b := gr.budget
	buf = stored.AppendInts(b.state.Append(buf), gr.credit, int64(gr.lapse))
	if b.meter == nil || b.rule.exact == nil {
		return buf
	}
	m := *b.meter
	m.follow(b.rule, s.watermark.at())
	return stored.AppendInts(m.strict.Append(m.exact.Append(buf)), int64(m.hotUntil))
}

func readState(f *stored.Reader) algorithms.State {
	state, rest, err := algorithms.DecodeState(f.Rest)
	f.Rest = rest
	if err != nil {
		f.Fail()
	}
	return state
}

// restoring is what Restore has learnt of the journal as a whole.
type restoring struct {
	open bool
	err  error
}

// Restore takes the journal's entries, in order, into a new Set. It reports false for an entry that
// is not the budgets'.
func (s *Set) Restore(e stored.Entry) bool {
	if s.restoring.err != nil || e.Key == "" {
		return true
	}
	f := stored.Reader{Rest: e.Value}
	switch e.Key[:1] {
	case headerKey:
		s.restoring.open = true
		f.Err = s.restoreHeader(e.Value)
	case closedKey:
		s.restoring.open = false
	case watermarkKey:
		s.watermark = watermark{uint64(f.Int()), Instant(f.Int()), Instant(f.Int())}
	case budgetPrefix:
		s.restoreBudget(e.Key[1:], &f)
	default:
		return false
	}
	s.restoring.err = f.Err
	return true
}

func (s *Set) restoreHeader(value []byte) error {
	var h header
	err := json.Unmarshal(value, &h)
	if h.Format > format {
		return stored.ErrNewerFormat
	}
	if err != nil {
		return fmt.Errorf("%w: %w", stored.ErrDamaged, err)
	}
	var limits []Limit
	for _, l := range h.Limits {
		limits = append(limits, l.Limit)
	}
	if err := s.setLimits(limits, h.At); err != nil {
		return err
	}
	for i, sl := range h.Limits {
		l := s.limits[i]
		if l.dormant, l.earlier = sl.Dormant, nil; l.dormant {
			s.active = min(s.active, i)
		}
		for _, e := range sl.Earlier {
			rs, err := newRules(e.Limit, 0)
			if err != nil {
				return err
			}
			l.earlier = append(l.earlier, era{rs, e.Until})
		}
	}
	return nil
}

func (s *Set) restoreBudget(key string, f *stored.Reader) {
	name := stored.Reader{Rest: []byte(key)}
	index := name.Int()
	if name.Err != nil || index < 0 {
		f.Err = stored.ErrDamaged
		return
	}
	if index >= int64(len(s.limits)) {
		// Its header has been removed from the stream, so there is no telling whose it is.
		return
	}
	b := s.limits[index].Budget(key[len(key)-len(name.Rest):])
	b.state, b.credit, b.lapse, b.meter = readState(f), f.Int(), Instant(f.Int()), nil
	if len(f.Rest) > 0 && b.rule.exact != nil {
		b.meter = &meter{b.rule, readState(f), readState(f), Instant(f.Int())}
	}
}

// Resume ends restoring and puts limits in force. After a crash it assumes the worst of what is not
// known: that credit was spent, and that limits which are not written ahead were used to the full.
func (s *Set) Resume(limits []Limit, now Instant) error {
	if s.restoring.err != nil {
		return s.restoring.err
	}
	for _, l := range s.limits {
		if s.restoring.open && !l.dormant {
			l.crashed = &era{l.rules, now}
		}
		for _, b := range l.budgets.All() {
			l.follow(b)
			if b.credit > 0 {
				b.rule.Charge(&b.state, min(b.lapse, now), b.credit)
				b.credit = 0
			}
			if l.crashed == nil || b.rule.covered == 0 {
				continue
			}
			if worst := b.rule.afterCrash(now); b.rule.FreshAt(&worst) >= b.rule.FreshAt(&b.state) {
				b.state = worst
			}
		}
	}
	s.Snapshot()
	return s.setLimits(limits, now)
}
