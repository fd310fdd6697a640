package schedule

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"time"
)

// Ledger is all that must outlast the process, for one route or one shared limit: budgets, meters,
// and small facts such as a long pause. It does no I/O. Its owner appends each Batch to a journal,
// and replays that journal into Restore.
type Ledger struct {
	limits []*limit // those in force, in the order given to SetLimits, then the dormant ones
	active int
	routes []*Route // those that spend from it

	watermark watermark
	// quiet is a time up to which the source is known to hold nothing more.
	quiet Instant
	facts map[string]string

	// announced is set once the journal says that the limits in force are in use. Nothing may leave
	// before, or a crash would go unnoticed.
	announced bool
	closing   bool

	pending       changes
	writeTime     Instant // that the last batch took
	storedBudgets int
	compaction    compaction
	restoring     restoring
}

// NewLedger returns an empty ledger.
func NewLedger() *Ledger {
	return &Ledger{facts: map[string]string{}, pending: changes{facts: map[string]bool{}}}
}

// SetLimits puts limits in force. Each takes over the budgets of the present limit that has its key
// and is most like it.
func (g *Ledger) SetLimits(limits []Limit, now Instant) error {
	if g.sameLimits(limits) {
		return nil
	}
	if err := g.setLimits(limits, now); err != nil {
		return err
	}
	g.announced = false
	// Budgets that needed no writing under the old limits may need it under the new.
	g.startSnapshot()
	return nil
}

func (g *Ledger) sameLimits(limits []Limit) bool {
	return slices.EqualFunc(g.limits[:g.active], limits, func(have *limit, want Limit) bool {
		return reflect.DeepEqual(have.Limit, want)
	})
}

func (g *Ledger) setLimits(limits []Limit, now Instant) error {
	fresh := make([]*rules, len(limits))
	for i, l := range limits {
		var err error
		if fresh[i], err = newRules(l, now); err != nil {
			return fmt.Errorf("limit %d: %w", i+1, err)
		}
	}
	next := g.match(limits)
	for i, l := range next {
		switch {
		case l == nil:
			next[i] = &limit{rules: fresh[i], ledger: g}
		case !reflect.DeepEqual(l.Limit, limits[i]):
			if l.Overflows && limits[i].Overflows {
				l.earlier = append(l.earlier, era{l.rules, now})
			}
			l.retire()
			l.rules = fresh[i]
		}
	}
	for _, l := range g.limits {
		if !slices.Contains(next, l) && (len(l.budgets.all) > 0 || l.crashed != nil) {
			next = append(next, l)
		}
	}
	g.limits, g.active = next, len(limits)
	for i, l := range next {
		l.index, l.dormant = i, i >= g.active
	}
	return nil
}

// match pairs each of limits with a present limit, or with nil.
func (g *Ledger) match(limits []Limit) []*limit {
	type pair struct {
		want     int
		have     *limit
		distance float64
	}
	var pairs []pair
	for i, want := range limits {
		for _, have := range g.limits {
			if d := distance(have, want); !math.IsInf(d, 1) {
				pairs = append(pairs, pair{i, have, d})
			}
		}
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return cmp.Compare(a.distance, b.distance) })
	matched := make([]*limit, len(limits))
	for _, p := range pairs {
		if matched[p.want] == nil && !slices.Contains(matched, p.have) {
			matched[p.want] = p.have
		}
	}
	return matched
}

// distance says how unlike two limits are. A name counts most, then the period, which is what tells
// a daily quota from a rate, then the algorithm and the count.
func distance(have *limit, want Limit) float64 {
	ratio := func(a, b float64) float64 { return math.Abs(math.Log(a / b)) }
	seconds := func(l Limit) float64 { return float64(l.Config.Rate.Count) / l.Config.Rate.PerSecond() }
	named := want.Name != "" && have.Name == want.Name
	period := ratio(seconds(have.Limit), seconds(want))
	if have.Key != want.Key || have.dormant && !named && period > 0.01 {
		return math.Inf(1)
	}
	d := 100*period + ratio(float64(have.Config.Rate.Count), float64(want.Config.Rate.Count))/100
	for _, differs := range []bool{have.Config.Kind != want.Config.Kind, have.Cost != want.Cost, have.dormant} {
		if differs {
			d++
		}
	}
	if !named {
		d += 1e6
	}
	return d
}

// Tidy forgets a bounded number of budgets that equal fresh ones. It reports whether there are so
// many that it should be called again soon.
func (g *Ledger) Tidy(now Instant) (more bool) {
	if g.compaction.walking {
		return true
	}
	for _, l := range g.limits {
		l.tidy(now, g.metered(), tidyStep)
		more = more || len(l.budgets.all) > tidyStep
	}
	g.planCompaction(now)
	return more
}

// tidyStep bounds the work of one Tidy, so that it does not disturb pacing.
const tidyStep = 1024

// metered is the time before which no message is left to meter.
func (g *Ledger) metered() Instant { return max(g.watermark.at(), g.quiet) }

// CaughtUp says that the source had nothing unread at the given time.
func (g *Ledger) CaughtUp(now Instant) {
	// The slack covers a message that is on its way.
	g.quiet = now - Instant(5*time.Second)
}
