package budget

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/stored"
)

// restoring is what Restore has learnt of the journal as a whole.
type restoring struct {
	format int     // of the last header
	from   Instant // the time of the first header, which began the last complete snapshot
	open   bool    // no closedKey follows the last header
	err    error
}

// Restore takes the journal's entries, in order, into a new Set. It reports false for an entry that
// is not the budgets'. Resume returns the first error.
func (s *Set) Restore(e stored.Entry) bool {
	if s.restoring.err != nil || e.Key == "" {
		return true
	}
	r := stored.Reader{Rest: e.Value}
	switch e.Key[:1] {
	case headerKey:
		r.Err = s.restoreHeader(e.Value)
	case closedKey:
		s.restoring.open = false
	case watermarkKey:
		// Format 1 had the sum of the steps back in place of their number. That too is zero only if there
		// were none, so the meters of that format, which have zero steps, are kept only if they are valid.
		s.watermark = watermark{sequence: uint64(r.Int()), published: Instant(r.Int()), steps: r.Int()}
	case budgetPrefix:
		s.restoreBudget(e.Key[1:], &r)
	default:
		return false
	}
	s.restoring.err = r.Err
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
	s.restoring = restoring{format: h.Format, from: cmp.Or(s.restoring.from, h.At), open: true}
	var limits []Limit
	for _, l := range h.Limits {
		limits = append(limits, l.Limit)
	}
	if err := s.replaceLimits(limits, h.At); err != nil {
		return err
	}
	for i, limit := range h.Limits {
		if limit.Removed {
			s.active = min(s.active, i)
		}
		if err := s.limiters[i].restore(limit); err != nil {
			return err
		}
	}
	return nil
}

func (l *Limiter) restore(limit storedLimit) error {
	l.removed, l.awaited, l.earlier, l.crash = limit.Removed, limit.Awaited, nil, nil
	for _, e := range limit.Earlier {
		rs, err := l.newRules(e.Limit, 0)
		if err != nil {
			return err
		}
		l.earlier = append(l.earlier, era{rs, e.Until})
	}
	if c := limit.Crash; c != nil {
		rs, err := l.newRules(c.Limit, 0)
		if err != nil {
			return err
		}
		l.crash = &crash{era{rs, c.Until}, c.From}
	}
	return nil
}

func (s *Set) restoreBudget(name string, r *stored.Reader) {
	prefix := stored.Reader{Rest: []byte(name)}
	index := prefix.Int()
	if prefix.Err != nil || index < 0 {
		r.Fail()
		return
	}
	if index >= int64(len(s.limiters)) {
		// The budget's header has been removed from the stream, so there is no telling whose it is.
		return
	}
	l, key := s.limiters[index], name[len(name)-len(prefix.Rest):]
	b := l.budgets.Get(key)
	if b == nil {
		b = &Budget{key: strings.Clone(key)}
		l.add(b)
	}
	*b = Budget{key: b.key, rule: l.Rule(key), version: l.version, state: readState(r), credit: r.Int(), lapse: Instant(r.Int())}
	if s.restoring.format >= 2 {
		l.restoreParts(b, r)
	} else if len(r.Rest) > 0 && b.rule.exact != nil {
		b.meter = &meter{rule: b.rule, exact: readState(r), strict: readState(r), floodUntil: Instant(r.Int())}
	}
}

// restoreParts reads what appendBudget wrote after the credit.
func (l *Limiter) restoreParts(b *Budget, r *stored.Reader) {
	readRule := func() *Rule {
		rule, err := l.sharedRule(l.Limit, setting{config: readConfig(r)})
		if err != nil {
			r.Fail()
			return l.base
		}
		return rule
	}
	parts := r.Int()
	b.spendLog = readSpendLog(r)
	if parts&hasOwnRule != 0 {
		b.rule, b.version = readRule(), awaitsRule
	}
	if parts&hasFormer != 0 {
		b.spendLog.extend().former = &former{readRule(), readState(r), Instant(r.Int()), Instant(r.Int())}
	}
	if parts&hasMeter != 0 && b.rule.exact != nil {
		b.meter = &meter{b.rule, readState(r), readState(r), Instant(r.Int()), r.Int()}
	}
}

// Resume ends restoring and puts limits in force. After a crash it assumes the worst of what is not
// known: that credit was spent, and that rules which are not written ahead were used to the full.
func (s *Set) Resume(limits []Limit, now Instant) error {
	if s.restoring.err != nil {
		return s.restoring.err
	}
	for _, l := range s.limiters {
		l.added = 0
		// While a slow rule is awaited, every call is written ahead.
		wroteAhead := l.awaited.Refill > shortRefill && l.awaited.Until > now
		crashed := s.restoring.open && !l.removed && !wroteAhead
		for _, b := range l.budgets.All() {
			if s.restoring.format < 2 {
				b.guessSpendLog(now)
			}
			if b.credit > 0 {
				b.record(min(b.lapse, now), b.credit)
				b.credit = 0
			}
			l.follow(b)
			if crashed {
				b.assumeCrash(now)
			}
		}
		if crashed {
			from := s.restoring.from
			if l.crash != nil {
				from = min(from, l.crash.from)
			}
			l.crash = &crash{era{l.rules, now}, from}
		}
	}
	s.Snapshot()
	return s.replaceLimits(limits, now)
}

// guessSpendLog gives a budget of format 1 a spend log: all that its rule still counts, as spent now.
func (b *Budget) guessSpendLog(now Instant) {
	spent := b.rule.maxCost - b.remaining(now)
	if b.rule.is(algorithms.LeakyBucket) {
		spent = 1 - b.remaining(now)
	}
	b.spendLog.add(now, spent, b.rule)
}
