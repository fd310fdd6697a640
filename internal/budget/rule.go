package budget

import (
	"fmt"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/internal/template"
)

// shortRefill is the longest refill that a crash may waste whole. Slower limits are written ahead.
const shortRefill = 10*time.Second + 250*time.Millisecond

// Rule is a limit's arithmetic for one key, or for every key that has no override.
type Rule struct {
	algorithms.Algorithm
	limiter *Limiter
	maxCost int64

	// covered is the largest cost that may be charged without being written ahead: a restart after
	// a crash assumes that this much has just been spent.
	covered int64
	// block is how much is written ahead at once.
	block int64

	// exact judges publish times, and strict does so with the margin. The first is nil if the limit
	// does not overflow, the second if the margin makes no difference.
	exact, strict algorithms.Algorithm
	// overflow is what Overflow returns, once it has been asked for.
	overflow string

	// retired is set once other rules are in force. Budgets follow when they are next used.
	retired bool
}

// rules is a limit as it stood for a time.
type rules struct {
	Limit
	since     Instant
	base      *Rule
	overrides map[string]*Rule
}

func newRules(l Limit, since Instant) (*rules, error) {
	cost, err := template.ParseNumber(l.Cost, 1)
	if err != nil {
		return nil, fmt.Errorf("cost: %w", err)
	}
	rs := &rules{Limit: l, since: since, overrides: map[string]*Rule{}}
	if rs.base, err = newRule(l.Config, cost, l.Overflows); err != nil {
		return nil, err
	}
	for _, o := range l.Overrides {
		if rs.overrides[table.ShortKey(string(o.Key))], err = newRule(o.Config, cost, l.Overflows); err != nil {
			return nil, fmt.Errorf("override for %q: %w", o.Key, err)
		}
	}
	return rs, nil
}

// Validate reports why the limit cannot be used.
func (l Limit) Validate() error {
	_, err := newRules(l, 0)
	return err
}

func newRule(c algorithms.Config, cost template.Number, overflows bool) (*Rule, error) {
	a, err := algorithms.New(c)
	if err != nil {
		return nil, err
	}
	r := &Rule{Algorithm: a, maxCost: a.MaxCost()}
	if c.Kind == algorithms.LeakyBucket {
		// Its refill is that of the last message, so it depends on the cost.
		interval := max(a.Refill(), 1)
		if cost.Varies() {
			r.covered = int64(2 * time.Second / interval)
		} else if cost.Constant() <= int64(shortRefill/interval) {
			r.covered = max(cost.Constant(), 1)
		}
	} else if r.block = r.maxCost / 100; a.Refill() <= shortRefill {
		r.covered = r.maxCost
	}
	if !overflows || c.Kind == algorithms.LeakyBucket && c.Capacity == 0 {
		return r, nil
	}
	strict := algorithms.Meter(c)
	exact := strict
	if exact.Margin = 0; c.Kind == algorithms.SlidingWindow {
		// Rounding to the safe side would refuse a little of what keeps exactly to the rate.
		exact.Slots = int(min(c.Rate.Count, 1_000_000))
		strict.Slots = exact.Slots
	}
	if r.exact, err = algorithms.New(exact); err == nil && strict != exact {
		r.strict, err = algorithms.New(strict)
	}
	return r, err
}

// Rule returns the rule of a key.
func (rs *rules) Rule(key string) *Rule {
	if len(rs.overrides) > 0 {
		if r := rs.overrides[key]; r != nil {
			return r
		}
	}
	return rs.base
}

func (rs *rules) retire() {
	rs.base.retired = true
	for _, r := range rs.overrides {
		r.retired = true
	}
}

// afterCrash returns the worst that charges which were not written ahead can have left.
func (r *Rule) afterCrash(at Instant) algorithms.State {
	if r.covered == 0 {
		return algorithms.State{}
	}
	s := algorithms.Spent(r.Algorithm, at)
	if r.Config().Kind == algorithms.LeakyBucket && r.covered > 1 {
		r.Charge(&s, at, r.covered-1)
	}
	return s
}

// String names the rule for an operator.
func (r *Rule) String() string {
	return fmt.Sprintf("the limit of %s (%s)", r.Config().Rate, r.Config().Kind)
}

// MaxCost returns the largest cost that can ever be spent at once.
func (r *Rule) MaxCost() int64 { return r.maxCost }

// IsWindow reports whether what is left unspent is lost, as against saved up in a bucket.
func (r *Rule) IsWindow() bool {
	return r.Config().Kind == algorithms.FixedWindow || r.Config().Kind == algorithms.SlidingWindow
}

// isQuota reports whether r counts calls over a long time, as against pacing them.
func (r *Rule) isQuota() bool { return r.IsWindow() && r.covered == 0 }

// moreGenerous reports whether r admits traffic that other would not.
func (r *Rule) moreGenerous(other *Rule) bool {
	mine, theirs := r.Config().Rate.PerSecond(), other.Config().Rate.PerSecond()
	return mine > theirs || mine == theirs && r.maxCost > other.maxCost
}
