package budget

import (
	"encoding/binary"
	"encoding/json"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/stored"
)

// format is the version of the entries that a set writes. Format 1 had no IDs, and its budgets had no
// spend log, no former rule and no rule of their own.
const format = 2

// The first byte of an entry's key says what it is. Other keys belong to whoever shares the journal.
const (
	// headerKey lists the limits. Budgets are in terms of the last header before them.
	headerKey = "h"
	// closedKey ends a journal that is exact. Without it, its writer crashed.
	closedKey    = "c"
	watermarkKey = "w"
	budgetPrefix = "b" // then the limiter's index and the budget's key
)

// The optional parts of a stored budget.
const (
	hasOwnRule = 1 << iota
	hasFormer
	hasMeter
)

type header struct {
	Format int           `json:"format"`
	At     Instant       `json:"at"`
	Limits []storedLimit `json:"limits"`
}

type storedLimit struct {
	Limit
	Removed bool        `json:"dormant,omitempty"`
	Awaited awaited     `json:"awaited,omitzero"`
	Earlier []storedEra `json:"earlier,omitempty"`
	Crash   *storedEra  `json:"crash,omitempty"`
}

type storedEra struct {
	Limit
	From  Instant `json:"from,omitempty"`
	Until Instant `json:"until"`
}

func (s *Set) headerEntry(now Instant) stored.Entry {
	h := header{Format: format, At: now}
	for _, l := range s.limiters {
		limit := storedLimit{Limit: l.Limit, Removed: l.removed, Awaited: l.awaited}
		for _, e := range l.earlier {
			limit.Earlier = append(limit.Earlier, storedEra{Limit: e.Limit, Until: e.until})
		}
		if c := l.crash; c != nil {
			limit.Crash = &storedEra{c.Limit, c.from, c.until}
		}
		h.Limits = append(h.Limits, limit)
	}
	value, _ := json.Marshal(h) // nothing in it can fail to marshal
	return stored.Entry{Key: headerKey, Value: value}
}

func (s *Set) watermarkEntry() stored.Entry {
	w := s.watermark
	return stored.Entry{Key: watermarkKey, Value: stored.AppendInts(nil, int64(w.sequence), int64(w.published), w.steps)}
}

func budgetKey(b *Budget) string {
	var index [binary.MaxVarintLen64]byte
	return budgetPrefix + string(stored.AppendInts(index[:0], int64(b.rule.limiter.index))) + b.key
}

// appendBudget writes the state, the credit, which optional parts there are, the spend log, and those
// parts. A budget has a rule of its own if the header does not give its rule.
func (s *Set) appendBudget(buf []byte, g pendingCredit) []byte {
	b, l := g.budget, g.budget.rule.limiter
	var parts int64
	if b.rule.Config() != l.settingOf(b.key, nil).config {
		parts |= hasOwnRule
	}
	if b.former() != nil {
		parts |= hasFormer
	}
	if b.meter != nil && b.rule.exact != nil {
		parts |= hasMeter
	}
	buf = appendSpendLog(stored.AppendInts(b.state.Append(buf), g.credit, int64(g.lapse), parts), &b.spendLog)
	if parts&hasOwnRule != 0 {
		buf = appendConfig(buf, b.rule.Config())
	}
	if f := b.former(); f != nil {
		buf = stored.AppendInts(f.state.Append(appendConfig(buf, f.rule.Config())), int64(f.since), int64(f.until))
	}
	if parts&hasMeter != 0 {
		m := *b.meter
		m.follow(b.rule, s.watermark.published)
		buf = stored.AppendInts(m.strict.Append(m.exact.Append(buf)), int64(m.floodUntil), m.steps)
	}
	return buf
}

// appendSpendLog writes the newest slot, and then each older one with its age at that time.
func appendSpendLog(buf []byte, h *spendLog) []byte {
	buf = stored.AppendInts(buf, int64(h.last), h.cost, int64(len(h.older())))
	for _, s := range h.older() {
		buf = stored.AppendInts(buf, int64(h.last-s.at), s.cost)
	}
	return buf
}

func readSpendLog(r *stored.Reader) spendLog {
	h := spendLog{last: Instant(r.Int()), cost: r.Int()}
	for n := r.Int(); n > 0 && r.Err == nil; n-- {
		more := h.extend()
		more.slots = append(more.slots, slot{h.last - Instant(r.Int()), r.Int()})
	}
	for _, s := range h.older() {
		if s.at < 0 || s.at > h.last {
			r.Fail()
		}
	}
	if h.last < 0 || h.last > algorithms.Never {
		r.Fail()
	}
	return h
}

func appendConfig(buf []byte, c algorithms.Config) []byte {
	var fromFirst int64
	if c.FromFirstMessage {
		fromFirst = 1
	}
	for _, text := range []string{string(c.Kind), c.Timezone} {
		buf = append(stored.AppendInts(buf, int64(len(text))), text...)
	}
	return stored.AppendInts(buf, c.Rate.Count, int64(c.Rate.Period), int64(c.Rate.Months), c.Rate.Scale,
		int64(c.Margin), c.Burst, c.Capacity, int64(c.Warmup), fromFirst, int64(c.Slots))
}

func readConfig(r *stored.Reader) algorithms.Config {
	return algorithms.Config{
		Kind: algorithms.Kind(r.Text()), Timezone: r.Text(),
		Rate:   algorithms.Rate{Count: r.Int(), Period: time.Duration(r.Int()), Months: int(r.Int()), Scale: r.Int()},
		Margin: time.Duration(r.Int()), Burst: r.Int(), Capacity: r.Int(), Warmup: time.Duration(r.Int()),
		FromFirstMessage: r.Int() != 0, Slots: int(r.Int()),
	}
}

func readState(r *stored.Reader) algorithms.State {
	state, rest, err := algorithms.DecodeState(r.Rest)
	r.Rest = rest
	if err != nil {
		r.Fail()
	}
	return state
}
