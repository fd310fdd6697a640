package schedule

import "github.com/shaper/shaper/internal/budget"

// gather works out the next call of a line: how many messages it has, and in r.spends what it costs.
func (r *Route) gather(l *line, first *Item, now Instant) (size int, why hold) {
	r.spends = r.spends[:0]
	for i, limit := range r.limits {
		n := r.demands[i].of(first)
		r.spends = append(r.spends, budget.Spend{Budget: limit.Budget(n.key), Cost: n.cost})
	}
	most := r.policy.BatchSize
	if first.batchCap > 0 {
		most = min(most, int(first.batchCap))
	}
	size = 1
	for it := l.front.after(first); size < most; it, size = l.front.after(it), size+1 {
		switch {
		case it == nil && l.split() && r.lot.weight >= room && !l.loading:
			// Lines that each wait for the rest of a batch could fill all the room.
			return size, holdNone
		case it == nil && l.split():
			r.wantLoad(l, now)
			return 0, holdLoading
		case it == nil && !first.returned && now < first.arrived+Instant(r.policy.BatchWait):
			r.s.sleep(l, first.arrived+Instant(r.policy.BatchWait))
			return 0, holdBatch
		case it == nil || !r.joins(first, it, now):
			return size, holdNone
		}
		for i := range r.spends {
			if !r.demands[i].perCall {
				r.spends[i].Cost += r.demands[i].of(it).cost
			}
		}
	}
	return size, holdNone
}

// joins reports whether it can be added to the batch in r.spends.
func (r *Route) joins(first, it *Item, now Instant) bool {
	if it.Fate != nil || it.retryAt > now || (it.batchCap > 0) != (first.batchCap > 0) || r.judge(it, now) != nil {
		return false
	}
	for i, s := range r.spends {
		n := r.demands[i].of(it)
		if n.key != s.Budget.Key() {
			return false
		}
		if r.demands[i].perCall {
			continue
		}
		b := s.Budget
		if n.cost > b.Rule().MaxCost()-s.Cost {
			return false
		}
		// What is left of a window is lost unless a smaller batch uses it. A bucket saves it up.
		if b.Rule().IsWindow() && b.Next(now, s.Cost) <= now && b.Next(now, s.Cost+n.cost) > now {
			return false
		}
	}
	return r.sink.SameCall(first, it)
}
