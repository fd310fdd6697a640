package budget

import (
	"fmt"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/template"
)

// shortRefill is the longest refill that a crash may waste whole. Slower limits are written ahead.
const shortRefill = 10*time.Second + 250*time.Millisecond

// Rule is a limit's arithmetic at one rate. All the keys that have that rate share it.
type Rule struct {
	algorithms.Algorithm
	limiter *Limiter
	maxCost int64

	// covered is the largest cost that may be charged without being written ahead: a restart after
	// a crash assumes that this much has just been spent. It is zero for a slow rule.
	covered int64
	// block is how much a slow rule writes ahead at once.
	block int64
	// fileRefill is the refill of the rule that returns when an operator's order ends, or zero.
	fileRefill time.Duration
	// slotBits sets the width of a slot in a key's spend log, which is 2^slotBits nanoseconds.
	slotBits uint8

	// exact judges publish times, and strict does so with the margin. The first is nil if the limit
	// does not overflow, the second if the margin makes no difference.
	exact, strict algorithms.Algorithm
	// overflow caches the text that Overflow returns.
	overflow string
}

// setting is what a key's rule is made from.
type setting struct {
	config algorithms.Config
	// fileRate is the rate that an order has replaced in config, or zero.
	fileRate algorithms.Rate
}

func newRule(limit Limit, s setting) (*Rule, error) {
	cost, err := template.ParseNumber(limit.Cost, 1)
	if err != nil {
		return nil, fmt.Errorf("cost: %w", err)
	}
	c := s.config
	a, err := algorithms.New(c)
	if err != nil {
		return nil, err
	}
	r := &Rule{Algorithm: a, maxCost: a.MaxCost(), slotBits: slotBits(period(c.Rate), limit.Key != "")}
	if c.Kind == algorithms.LeakyBucket {
		// A leaky bucket's refill is that of the last message, so it depends on the cost.
		interval := max(a.Refill(), 1)
		if cost.Varies() {
			r.covered = int64(2 * time.Second / interval)
		} else if cost.Constant() <= int64(shortRefill/interval) {
			r.covered = max(cost.Constant(), 1)
		}
	} else {
		r.block = r.maxCost / 100
		if a.Refill() <= shortRefill {
			r.covered = r.maxCost
		}
	}
	if s.fileRate != (algorithms.Rate{}) {
		c.Rate = s.fileRate
		if file, err := algorithms.New(c); err == nil {
			r.fileRefill = file.Refill()
		}
	}
	if limit.Overflows && (c.Kind != algorithms.LeakyBucket || c.Capacity > 0) {
		r.exact, r.strict, err = newMeters(s.config)
	}
	return r, err
}

// String names the rule for an operator.
func (r *Rule) String() string {
	return fmt.Sprintf("the limit of %s (%s)", r.Config().Rate, r.Config().Kind)
}

// MaxCost returns the largest cost that can ever be spent at once.
func (r *Rule) MaxCost() int64 { return r.maxCost }

// groupGap is the time between two groups of calls at a high rate. It is half of what a leaky bucket may catch up by.
const groupGap = time.Millisecond

// LeastWait returns the shortest time for which a call that has to wait is made to. Waking costs more CPU than a
// call does, so above a thousand calls a second they leave in groups, if the rule makes up for the delay.
func (r *Rule) LeastWait(cost int64) time.Duration {
	perGap := r.perSecond() * groupGap.Seconds()
	catchesUp := r.is(algorithms.LeakyBucket) || r.is(algorithms.TokenBucket) && float64(r.maxCost-cost) >= 2*perGap
	if catchesUp && perGap > float64(cost) {
		return groupGap
	}
	return 0
}

// IsWindow reports whether what is left unspent is lost, as against saved up in a bucket.
func (r *Rule) IsWindow() bool {
	return r.is(algorithms.FixedWindow) || r.is(algorithms.SlidingWindow)
}

func (r *Rule) is(kind algorithms.Kind) bool { return r.Config().Kind == kind }

func (r *Rule) perSecond() float64 { return r.Config().Rate.PerSecond() }

func (r *Rule) period() time.Duration { return period(r.Config().Rate) }

// period returns a rate's period, with months at their average length.
func period(r algorithms.Rate) time.Duration {
	if r.Months == 0 {
		return r.Period
	}
	return time.Duration(float64(r.Count) / r.PerSecond() * float64(time.Second))
}

// afterCrash returns the worst state that charges which were not written ahead can have left.
func (r *Rule) afterCrash(at Instant) algorithms.State {
	if r.covered == 0 {
		return algorithms.State{}
	}
	s := algorithms.Spent(r.Algorithm, at)
	if r.is(algorithms.LeakyBucket) && r.covered > 1 {
		r.Charge(&s, at, r.covered-1)
	}
	return s
}
