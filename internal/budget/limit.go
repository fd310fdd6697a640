package budget

import (
	"cmp"
	"math"
	"reflect"
	"slices"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/table"
)

// Limit is one limit as it stands, with operators' orders applied. Its JSON form is stored with its
// budgets.
type Limit struct {
	// ID identifies the limit to its budgets and to operators' orders alike.
	ID   string `json:"id,omitempty"`
	Name string `json:"name,omitempty"`
	// Key, Cost and ActualCost are templates, which the caller evaluates.
	Key        string `json:"key,omitempty"`
	Cost       string `json:"cost,omitempty"`
	ActualCost string `json:"actual_cost,omitempty"`

	Config algorithms.Config `json:"config"`
	// FileRate is the rate that an order has replaced in Config. It is zero if there is no order.
	FileRate  algorithms.Rate `json:"file_rate,omitzero"`
	Overrides []Override      `json:"overrides,omitempty"`

	// Overflows makes the limit judge publish times. What overflows is dropped if Drops is set, and
	// otherwise dead-lettered.
	Overflows bool `json:"overflows,omitempty"`
	Drops     bool `json:"drops,omitempty"`
	// Shared says that the limit is kept in a Set of its own, under Name.
	Shared bool `json:"shared,omitempty"`
}

// Override is a limit's Config for one key. A later Override of the same key wins.
type Override struct {
	Key    []byte            `json:"key"`
	Config algorithms.Config `json:"config"`
	// FileRate is the rate that an order has replaced in Config. It is zero if there is no order.
	FileRate algorithms.Rate `json:"file_rate,omitzero"`
}

// Validate reports why the limit cannot be used.
func (l Limit) Validate() error {
	_, err := new(Limiter).newRules(l, 0)
	return err
}

// ChangedKeys returns the keys whose overrides differ between two versions of a limit. It reports
// false if anything else differs, so that every key may be affected.
func ChangedKeys(from, to Limit) (keys []string, onlyThose bool) {
	before, after := overridesByKey(from), overridesByKey(to)
	from.Overrides, to.Overrides = nil, nil
	if !reflect.DeepEqual(from, to) {
		return nil, false
	}
	for key, setting := range after {
		if before[key] != setting {
			keys = append(keys, key)
		}
		delete(before, key)
	}
	for key := range before {
		keys = append(keys, key)
	}
	return keys, true
}

func overridesByKey(l Limit) map[string]setting {
	settings := make(map[string]setting, len(l.Overrides))
	for _, o := range l.Overrides {
		settings[table.ShortKey(string(o.Key))] = setting{o.Config, o.FileRate}
	}
	return settings
}

// match returns, for each of limits, the limiter whose budgets it takes over, or nil.
func match(limits []Limit, limiters []*Limiter) []*Limiter {
	type pair struct {
		index    int
		limiter  *Limiter
		distance float64
	}
	var pairs []pair
	for i, limit := range limits {
		for _, l := range limiters {
			if d, ok := l.distanceTo(limit); ok {
				pairs = append(pairs, pair{i, l, d})
			}
		}
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return cmp.Compare(a.distance, b.distance) })
	matched := make([]*Limiter, len(limits))
	for _, p := range pairs {
		if matched[p.index] == nil && !slices.Contains(matched, p.limiter) {
			matched[p.index] = p.limiter
		}
	}
	return matched
}

// distanceTo ranks limit as the heir to l's budgets, and reports whether it can inherit them at all.
//
// A limit with l's ID is the same limit, and comes first. An edit of the name, the algorithm or the
// period gives a new ID, which must not bring a fresh budget. So a limit with a new ID replaces one
// that has gone: the one nearest in period, which is what tells a daily quota from a rate.
func (l *Limiter) distanceTo(limit Limit) (distance float64, ok bool) {
	if l.Key != limit.Key {
		return 0, false
	}
	// Unnamed limits that differ only in cost are numbered by their place, so they may have traded IDs.
	named := limit.Name != "" && l.Name == limit.Name
	if named || limit.ID != "" && l.ID == limit.ID && l.Cost == limit.Cost {
		return -1, true
	}
	apart := func(a, b float64) float64 { return math.Abs(math.Log(a / b)) }
	have, want := cmp.Or(l.FileRate, l.Config.Rate), cmp.Or(limit.FileRate, limit.Config.Rate)
	if l.ID == "" {
		want = limit.Config.Rate // format 1 stored neither IDs nor the rate that an order replaced
	}
	periods := apart(period(have).Seconds(), period(want).Seconds())
	distance = 100*periods + apart(float64(have.Count), float64(want.Count))/100
	for _, differs := range []bool{l.Config.Kind != limit.Config.Kind, l.Cost != limit.Cost, l.removed} {
		if differs {
			distance++
		}
	}
	return distance, !l.removed || periods <= 0.01
}
