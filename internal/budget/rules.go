package budget

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/shaper/shaper/algorithms"
)

// rules is a limit as it stood from some time on.
type rules struct {
	Limit
	since     Instant
	base      *Rule
	overrides map[string]setting
}

// era is a set of rules, with the time until which it was in force.
type era struct {
	*rules
	until Instant
}

// KeyRule is one key's own rate, burst and capacity. A zero field keeps what the file says.
type KeyRule struct {
	Rate            algorithms.Rate
	Burst, Capacity int64
}

// keyRule is an entry of Limiter.keyRules. Keys with the same KeyRule point to the same one.
type keyRule struct {
	key  string
	rule *KeyRule
}

func (k keyRule) Key() string { return k.key }

// ruleID is all that a Rule depends on, within one limiter.
type ruleID struct {
	setting
	cost      string
	overflows bool
}

// cache lets many keys share one value. It starts again when it is large, which costs only sharing.
type cache[K comparable, V any] map[K]*V

func (c *cache[K, V]) put(key K, value *V) {
	if *c == nil || len(*c) >= 4096 {
		*c = cache[K, V]{}
	}
	(*c)[key] = value
}

func (l *Limiter) newRules(limit Limit, since Instant) (*rules, error) {
	base, err := l.sharedRule(limit, setting{limit.Config, limit.FileRate})
	if err != nil {
		return nil, err
	}
	for _, o := range limit.Overrides {
		if _, err := l.sharedRule(limit, setting{o.Config, o.FileRate}); err != nil {
			return nil, fmt.Errorf("override for %q: %w", o.Key, err)
		}
	}
	return &rules{Limit: limit, since: since, base: base, overrides: overridesByKey(limit)}, nil
}

// sharedRule returns the rule for a setting, and makes it if no key has needed it yet.
func (l *Limiter) sharedRule(limit Limit, s setting) (*Rule, error) {
	id := ruleID{s, limit.Cost, limit.Overflows}
	if r := l.ruleCache[id]; r != nil {
		return r, nil
	}
	r, err := newRule(limit, s)
	if err != nil {
		return nil, err
	}
	r.limiter = l
	l.ruleCache.put(id, r)
	return r, nil
}

// settingOf lays a key's own rule, which may be nil, over the file and under operators' orders.
func (rs *rules) settingOf(key string, own *KeyRule) setting {
	s, overridden := rs.overrides[key]
	if !overridden {
		s = setting{rs.Config, rs.FileRate}
	}
	if own == nil {
		return s
	}
	s.config.Burst, s.config.Capacity = cmp.Or(own.Burst, s.config.Burst), cmp.Or(own.Capacity, s.config.Capacity)
	var none algorithms.Rate
	switch {
	case own.Rate == none:
	case s.fileRate != none:
		s.fileRate = own.Rate
	case rs.FileRate != none:
		s.config.Rate, s.fileRate = rs.Config.Rate, own.Rate
	default:
		s.config.Rate = own.Rate
	}
	return s
}

// Rule returns the rule that is in force for a key.
func (l *Limiter) Rule(key string) *Rule { return l.ruleIn(l.rules, key) }

func (l *Limiter) ruleIn(rs *rules, key string) *Rule {
	own := l.keyRules.Get(key).rule
	if _, overridden := rs.overrides[key]; !overridden && own == nil {
		return rs.base
	}
	r, err := l.sharedRule(rs.Limit, rs.settingOf(key, own))
	if err != nil {
		// The key's own rule was given under another algorithm. The file's rule has been validated.
		r, _ = l.sharedRule(rs.Limit, rs.settingOf(key, nil))
	}
	return r
}

// SetRule gives one key a rule of its own, which wins over the file but not over an operator's order.
// What the key has spent counts against the new rule. The zero KeyRule goes back to the file, and
// frees the key's memory. An error leaves the old rule in force.
//
// Rules that are set here are not stored, so the caller sets them again after a restart, before it
// uses the key. Stored spending keeps the rule that it was spent under until then.
func (l *Limiter) SetRule(key string, own KeyRule, now Instant) error {
	old := l.keyRules.Get(key).rule
	if old != nil && *old == own {
		return nil
	}
	if _, err := l.sharedRule(l.Limit, l.settingOf(key, &own)); err != nil {
		return err
	}
	before := l.Rule(key)
	if old != nil {
		l.keyRules.Remove(key)
	}
	if own != (KeyRule{}) {
		if l.keyRuleCache[own] == nil {
			l.keyRuleCache.put(own, new(own))
		}
		l.keyRules.Add(keyRule{strings.Clone(key), l.keyRuleCache[own]})
	}
	if old != nil {
		l.noteLowered(key, before, now)
	}
	if b := l.budgets.Get(key); b != nil {
		l.carry(b, now)
		if l.crash != nil && b.spendLog.last <= l.crash.until {
			// Before the crash, the key may have had this rule, and spent all of it.
			b.assumeCrash(l.crash.until)
		}
		l.set.touch(b)
	}
	return nil
}
