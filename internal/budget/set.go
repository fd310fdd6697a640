// Package budget keeps what has been spent of each limit, so that no limit is passed: not through a
// change of rate, a restart or a crash. It has no clock and does no I/O. Start at [Set].
package budget

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/shaper/shaper/algorithms"
)

// Instant is a time in Unix nanoseconds.
type Instant = algorithms.Instant

// Set is the budgets of one route's own limits, or of one shared limit. Its owner appends each Batch
// to a journal, and replays that journal into Restore. It is not safe for concurrent use.
type Set struct {
	limits []*Limiter // those in force, in the order given to SetLimits, then the dormant ones
	active int

	watermark watermark
	// quiet is a time up to which the source is known to hold nothing more.
	quiet Instant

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

// NewSet returns an empty set.
func NewSet() *Set {
	return &Set{}
}

// SetLimits puts limits in force. Each takes over the budgets of the present limit that has its key
// and is most like it.
func (s *Set) SetLimits(limits []Limit, now Instant) error {
	if s.sameLimits(limits) {
		return nil
	}
	if err := s.setLimits(limits, now); err != nil {
		return err
	}
	s.announced = false
	// Budgets that needed no writing under the old limits may need it under the new.
	s.Snapshot()
	return nil
}

// Limiter returns the budgets of the limit that had the given index in SetLimits or Resume.
func (s *Set) Limiter(index int) *Limiter { return s.limits[index] }

func (s *Set) sameLimits(limits []Limit) bool {
	return slices.EqualFunc(s.limits[:s.active], limits, func(have *Limiter, want Limit) bool {
		return reflect.DeepEqual(have.Limit, want)
	})
}

func (s *Set) setLimits(limits []Limit, now Instant) error {
	fresh := make([]*rules, len(limits))
	for i, l := range limits {
		var err error
		if fresh[i], err = newRules(l, now); err != nil {
			return fmt.Errorf("limit %d: %w", i+1, err)
		}
	}
	next := s.match(limits)
	for i, l := range next {
		switch {
		case l == nil:
			next[i] = &Limiter{set: s}
			next[i].adopt(fresh[i])
		case !reflect.DeepEqual(l.Limit, limits[i]):
			if l.Overflows && limits[i].Overflows {
				l.earlier = append(l.earlier, era{l.rules, now})
			}
			l.retire()
			l.adopt(fresh[i])
		}
	}
	for _, l := range s.limits {
		if !slices.Contains(next, l) && (l.budgets.Len() > 0 || l.crashed != nil) {
			next = append(next, l)
		}
	}
	s.limits, s.active = next, len(limits)
	for i, l := range next {
		l.index, l.dormant = i, i >= s.active
	}
	return nil
}

// match pairs each of limits with a present limit, or with nil.
func (s *Set) match(limits []Limit) []*Limiter {
	type pair struct {
		want     int
		have     *Limiter
		distance float64
	}
	var pairs []pair
	for i, want := range limits {
		for _, have := range s.limits {
			if d := distance(have, want); !math.IsInf(d, 1) {
				pairs = append(pairs, pair{i, have, d})
			}
		}
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return cmp.Compare(a.distance, b.distance) })
	matched := make([]*Limiter, len(limits))
	for _, p := range pairs {
		if matched[p.want] == nil && !slices.Contains(matched, p.have) {
			matched[p.want] = p.have
		}
	}
	return matched
}

// distance says how unlike two limits are. A name counts most, then the period, which is what tells
// a daily quota from a rate, then the algorithm and the count.
func distance(have *Limiter, want Limit) float64 {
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
func (s *Set) Tidy(now Instant) (more bool) {
	if s.compaction.walking {
		return true
	}
	for _, l := range s.limits {
		l.tidy(now, s.metered(), tidyStep)
		more = more || l.budgets.Len() > tidyStep
	}
	return more
}

// tidyStep bounds the work of one Tidy, so that it does not disturb pacing.
const tidyStep = 1024

// metered is the time before which no message is left to meter.
func (s *Set) metered() Instant { return max(s.watermark.at(), s.quiet) }

// CaughtUp says that the source had nothing unread at the given time.
func (s *Set) CaughtUp(now Instant) {
	// The slack covers a message that is on its way.
	s.quiet = now - Instant(5*time.Second)
}
