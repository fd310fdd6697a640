package lease

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// place is where a name is. A free name has the zero place.
type place struct {
	worker string // its holder, or its successor if it is moving
	moving bool
	stuck  bool // its holder is silent, so it can be neither taken nor handed over
}

// maxWeight keeps the sums and products of weights from overflowing.
const maxWeight = 1 << 15

// candidate is a unit that some workers can run.
type candidate struct {
	Unit
	capable []string // in order

	worker string // where it is planned; at first, the capable worker that has most of its names
	has    int    // how many of its names that worker has
	moving bool
	stuck  bool
}

// plan returns the worker for each name, given the units that each worker can run. A name whose unit
// is stuck has "": it stays as it is. A name that is left out should be held by nobody.
//
// The same input gives the same plan on every worker, and a plan that has been carried out gives
// itself again.
func plan(workers map[string][]Unit, places map[string]place) map[string]string {
	targets := map[string]string{}
	var units []*candidate
	for _, c := range candidates(workers, places) {
		if slices.ContainsFunc(c.Names, func(name string) bool { _, taken := targets[name]; return taken }) {
			continue
		}
		for _, name := range c.Names {
			targets[name] = ""
		}
		if !c.stuck {
			units = append(units, c)
		}
	}
	balance(units)
	for _, c := range units {
		for _, name := range c.Names {
			targets[name] = c.worker
		}
	}
	return targets
}

// candidates returns the distinct units. Workers with different files may put a name in different
// units, of which the first wins: the largest, so that most routes can run, then the unit whose
// names are already held together.
func candidates(workers map[string][]Unit, places map[string]place) []*candidate {
	distinct := map[string]*candidate{}
	for _, id := range slices.Sorted(maps.Keys(workers)) {
		for _, unit := range workers[id] {
			key := strings.Join(unit.Names, " ")
			c := distinct[key]
			if c == nil {
				c = &candidate{Unit: Unit{Names: unit.Names, Weight: 1}}
				distinct[key] = c
			}
			c.Weight, c.capable = max(c.Weight, min(unit.Weight, maxWeight)), append(c.capable, id)
			has := 0
			for _, name := range unit.Names {
				p := places[name]
				c.moving, c.stuck = c.moving || p.moving, c.stuck || p.stuck
				if p.worker == id {
					has++
				}
			}
			if has > c.has {
				c.worker, c.has = id, has
			}
		}
	}
	return slices.SortedFunc(maps.Values(distinct), func(a, b *candidate) int {
		return cmp.Or(len(b.Names)-len(a.Names), b.has-a.has, slices.Compare(a.Names, b.Names))
	})
}

// balance gives free units to the least loaded, then moves units for as long as one move can bring
// two loads closer. Each move lowers the sum of the squared loads, so it ends.
func balance(units []*candidate) {
	loads := map[string]int{}
	for _, c := range units {
		loads[c.worker] += c.Weight
	}
	lightest := func(c *candidate) string {
		return slices.MinFunc(c.capable, func(a, b string) int { return loads[a] - loads[b] })
	}
	move := func(c *candidate) {
		to := lightest(c)
		loads[c.worker] -= c.Weight
		loads[to] += c.Weight
		c.worker = to
	}

	slices.SortStableFunc(units, func(a, b *candidate) int { return b.Weight - a.Weight })
	for _, c := range units {
		if c.worker == "" {
			move(c)
		}
	}
	for {
		var best *candidate
		bestGain := 0
		for _, c := range units {
			gain := c.Weight * (loads[c.worker] - loads[lightest(c)] - c.Weight)
			if gain <= 0 || c.moving && c.has > 0 {
				continue
			}
			// A unit that runs nowhere yet moves at no cost, so it goes first.
			if best == nil || cmp.Or(min(best.has, 1)-min(c.has, 1), gain-bestGain) > 0 {
				best, bestGain = c, gain
			}
		}
		if best == nil {
			return
		}
		move(best)
	}
}
