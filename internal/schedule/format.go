package schedule

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/journal"
)

// ledgerFormat is the version of a ledger's entries.
const ledgerFormat = 1

// The first byte of an entry's key says what it is. Those not listed here are facts.
const (
	// headerKey lists the limits. Budgets are in terms of the last header before them.
	headerKey = "h"
	// closedKey ends a journal that is exact. Without it, its writer crashed.
	closedKey    = "c"
	watermarkKey = "w"
	budgetPrefix = "b" // then the limit's index and the budget's key
)

// The facts.
const (
	markKey       = "s" // the source's progress
	routePauseKey = "P"
	pausePrefix   = "p" // then a line's key
	notePrefix    = "n" // then a message's sequence and publish time
	recordPrefix  = "r" // then a parked record's sequence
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

func (g *Ledger) header(now Instant) journal.Entry {
	h := header{Format: ledgerFormat, At: now}
	for _, l := range g.limits {
		stored := storedLimit{Limit: l.Limit, Dormant: l.dormant}
		for _, e := range l.earlier {
			stored.Earlier = append(stored.Earlier, storedEra{e.Limit, e.until})
		}
		h.Limits = append(h.Limits, stored)
	}
	value, _ := json.Marshal(h) // nothing in it can fail to marshal
	return journal.Entry{Key: headerKey, Value: value}
}

func (g *Ledger) watermarkEntry() journal.Entry {
	w := g.watermark
	return journal.Entry{Key: watermarkKey, Value: appendInts(nil, int64(w.sequence), int64(w.published), int64(w.shift))}
}

func budgetKey(c change) string {
	var index [binary.MaxVarintLen64]byte
	return budgetPrefix + string(appendInts(index[:0], int64(c.limit.index))) + c.budget.key
}

// appendBudget writes the state, the credit, and then the meter if there is one.
func (g *Ledger) appendBudget(buf []byte, gr grant) []byte {
	b := gr.budget
	buf = appendInts(b.state.Append(buf), gr.credit, int64(gr.lapse))
	if b.meter == nil || b.rule.exact == nil {
		return buf
	}
	m := *b.meter
	m.follow(b.rule, g.watermark.at())
	return appendInts(m.strict.Append(m.exact.Append(buf)), int64(m.hotUntil))
}

func appendInts(buf []byte, values ...int64) []byte {
	for _, v := range values {
		buf = binary.AppendVarint(buf, v)
	}
	return buf
}

var errDamaged = errors.New("an entry is damaged")

// fields reads what appendInts and State.Append wrote, and remembers the first error.
type fields struct {
	rest []byte
	err  error
}

func (f *fields) int() int64 {
	v, n := binary.Varint(f.rest)
	if n <= 0 {
		f.rest, f.err = nil, errDamaged
		return 0
	}
	f.rest = f.rest[n:]
	return v
}

// text reads a length, and then that many bytes.
func (f *fields) text() (text string) {
	n := f.int()
	if n < 0 || n > int64(len(f.rest)) {
		f.rest, f.err = nil, errDamaged
		return ""
	}
	text, f.rest = string(f.rest[:n]), f.rest[n:]
	return text
}

func (f *fields) state() algorithms.State {
	s, rest, err := algorithms.DecodeState(f.rest)
	if f.rest = rest; err != nil {
		f.rest, f.err = nil, errDamaged
	}
	return s
}

// restoring is what Restore has learnt of the journal as a whole.
type restoring struct {
	open bool
	err  error
}

// Restore takes the journal's entries, in order, into a new ledger.
func (g *Ledger) Restore(e journal.Entry) {
	if g.restoring.err != nil || e.Key == "" {
		return
	}
	f := fields{rest: e.Value}
	switch e.Key[:1] {
	case headerKey:
		g.restoring.open = true
		f.err = g.restoreHeader(e.Value)
	case closedKey:
		g.restoring.open = false
	case watermarkKey:
		g.watermark = watermark{uint64(f.int()), Instant(f.int()), Instant(f.int())}
	case budgetPrefix:
		g.restoreBudget(e.Key[1:], &f)
	default:
		if g.facts[e.Key] = string(e.Value); len(e.Value) == 0 {
			delete(g.facts, e.Key)
		}
	}
	g.restoring.err = f.err
}

func (g *Ledger) restoreHeader(value []byte) error {
	var h header
	err := json.Unmarshal(value, &h)
	if h.Format > ledgerFormat {
		return store.ErrNewerFormat
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errDamaged, err)
	}
	var limits []Limit
	for _, l := range h.Limits {
		limits = append(limits, l.Limit)
	}
	if err := g.setLimits(limits, h.At); err != nil {
		return err
	}
	for i, stored := range h.Limits {
		l := g.limits[i]
		if l.dormant, l.earlier = stored.Dormant, nil; l.dormant {
			g.active = min(g.active, i)
		}
		for _, e := range stored.Earlier {
			rs, err := newRules(e.Limit, 0)
			if err != nil {
				return err
			}
			l.earlier = append(l.earlier, era{rs, e.Until})
		}
	}
	return nil
}

func (g *Ledger) restoreBudget(key string, f *fields) {
	name := fields{rest: []byte(key)}
	index := name.int()
	if name.err != nil || index < 0 {
		f.err = errDamaged
		return
	}
	if index >= int64(len(g.limits)) {
		// Its header has been removed from the stream, so there is no telling whose it is.
		return
	}
	b := g.limits[index].budget(key[len(key)-len(name.rest):])
	b.state, b.credit, b.lapse, b.meter = f.state(), f.int(), Instant(f.int()), nil
	if len(f.rest) > 0 && b.rule.exact != nil {
		b.meter = &meter{b.rule, f.state(), f.state(), Instant(f.int())}
	}
}

// Resume ends restoring and puts limits in force. After a crash it assumes the worst of what is not
// known: that credit was spent, and that limits which are not written ahead were used to the full.
func (g *Ledger) Resume(limits []Limit, now Instant) error {
	if g.restoring.err != nil {
		return g.restoring.err
	}
	for _, l := range g.limits {
		if g.restoring.open && !l.dormant {
			l.crashed = &era{l.rules, now}
		}
		for _, b := range l.budgets.all {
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
	g.startSnapshot()
	return g.setLimits(limits, now)
}

// Mark returns the source's stored progress.
func (g *Ledger) Mark() []byte { return []byte(g.facts[markKey]) }

// SetMark stores the source's progress.
func (g *Ledger) SetMark(mark []byte) { g.setFact(markKey, string(mark)) }
