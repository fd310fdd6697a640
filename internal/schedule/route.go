package schedule

import (
	"cmp"
	"slices"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
)

// Route is one route's lines. It can be built and given its parked messages on any goroutine, and
// belongs to the Scheduler's from Attach on.
type Route struct {
	// Owner is for the caller, to find its own state from an Item.
	Owner int

	s          *Scheduler
	attached   bool
	classifier *Classifier
	sink       Sink
	policy     Policy
	state      *checkpoint.State
	limits     []*budget.Limiter // in the order of policy.Limits
	demands    []demand          // one for each
	states     []*checkpoint.State
	overflows  bool

	lines  table.Table[*line]
	only   *line // the line of a route without keys
	bySize [33]roster

	// gate holds the lines that wait for what the whole route shares: a limit without a key, a free
	// slot, the end of a pause. saving holds those that wait for credit to be written.
	gate, saving gate
	hold         hold
	blocker      *budget.Budget
	holdUntil    Instant
	// lately is about how many calls have started in the last moment.
	lately     int
	health     health
	tally      tally
	pausedKeys map[string]bool
	purges     purges
	jammed     int
	stirred    bool
	stopped    bool
	// lag is how far the clock behind publish times may be behind the scheduler's.
	lag Instant

	calls, connects int
	backlog         int64 // admitted and not settled, parked messages included
	bytes           int64 // of those in memory that are not parked
	aside           map[*retry]struct{}

	lot       lot
	unclaimed map[string]bool // facts from before a restart that no message has claimed
	survey    survey

	overflow *Fate          // of the last message that overflowed
	spends   []budget.Spend // scratch
}

// NewRoute returns a route that spends from a resumed state of its own.
func NewRoute(classifier *Classifier, state *checkpoint.State) *Route {
	r := &Route{
		s: New(0), classifier: classifier, state: state,
		aside: map[*retry]struct{}{}, unclaimed: map[string]bool{},
		lot: lot{records: map[uint64]*record{}},
	}
	for key, value := range state.Values.All() {
		f := stored.Reader{Rest: []byte(value)}
		switch key[:1] {
		case checkpoint.NotePrefix, checkpoint.RecordPrefix:
			r.unclaimed[key] = true
		case checkpoint.RoutePauseKey:
			r.health.pausedUntil = Instant(f.Int())
		case checkpoint.PausePrefix:
			if classifier.Keyed() {
				r.newLine(key[1:]).health = &health{pausedUntil: Instant(f.Int())}
			} else {
				r.unclaimed[key] = true
			}
		}
	}
	return r
}

// SetPolicy takes effect for waiting messages at once. The limits that are not shared go to the
// route's own state. Each shared one must be in force in the state that shared has for its name.
func (r *Route) SetPolicy(p Policy, sink Sink, shared map[string]*checkpoint.State, now Instant) error {
	own := slices.DeleteFunc(slices.Clone(p.Limits), func(l budget.Limit) bool { return l.Shared })
	if err := r.state.Budgets.SetLimits(own, now); err != nil {
		return err
	}
	r.unsubscribe()
	r.limits, r.demands, r.states, r.overflows = nil, nil, []*checkpoint.State{r.state}, false
	next := 0
	for _, l := range p.Limits {
		d, _, _ := r.classifier.demandOf(l)
		r.demands = append(r.demands, d)
		if l.Shared {
			r.limits, r.states = append(r.limits, shared[l.Name].Budgets.Limiter(0)), append(r.states, shared[l.Name])
			continue
		}
		r.limits, r.overflows = append(r.limits, r.state.Budgets.Limiter(next)), r.overflows || l.Overflows
		next++
	}
	if p.ConcurrencyPerKey == 0 {
		if p.ConcurrencyPerKey = p.Concurrency; r.classifier.Keyed() {
			p.ConcurrencyPerKey = max(p.Concurrency/2, 1)
		}
	}
	p.BatchSize = max(p.BatchSize, 1)
	r.policy, r.sink, r.pausedKeys = p, sink, map[string]bool{}
	for _, key := range p.PausedKeys {
		r.pausedKeys[table.ShortKey(key)] = true
	}
	if r.attached {
		r.subscribe()
		r.wakeAll()
	}
	return nil
}

func (r *Route) subscribe() {
	for _, g := range r.states {
		r.s.spenders[g] = append(r.s.spenders[g], r)
	}
}

func (r *Route) unsubscribe() {
	for _, g := range r.states {
		r.s.spenders[g] = slices.DeleteFunc(r.s.spenders[g], func(other *Route) bool { return other == r })
		if len(r.s.spenders[g]) == 0 {
			delete(r.s.spenders, g)
		}
	}
}

func (r *Route) wakeAll() {
	for _, l := range r.lines.All() {
		r.s.wake(l)
	}
}

// Attach starts a route that has its policy, its parked messages, and all that its source had out.
func (s *Scheduler) Attach(r *Route) {
	for key := range r.unclaimed {
		r.state.Values.Set(key, "")
	}
	r.unclaimed = nil
	// Until now the route has had a scheduler of its own.
	s.turn = max(s.turn, r.s.turn)
	r.s.Collect(&s.work)
	r.s, r.attached = s, true
	r.subscribe()
	r.wakeAll()
}

// Stop lets no more calls start. Those in flight are still answered and settled.
func (r *Route) Stop() { r.stopped = true }

// Detach removes a route.
func (s *Scheduler) Detach(r *Route) {
	for _, l := range r.lines.All() {
		place(l, nil, rank{})
		s.expiries.remove(&l.inExpiries)
		l.blocker = nil
	}
	r.attached = false
	for _, l := range r.lines.All() {
		s.passOn(l)
	}
	for t := range r.aside {
		s.retries.remove(&t.at)
	}
	s.alarms.remove(&r.gate.at)
	r.unsubscribe()
}

// TakeUnparked removes from a stopped route the waiting messages that are not parked, and returns them oldest first.
func (r *Route) TakeUnparked() []*Item {
	var held []*Item
	for _, l := range r.lines.All() {
		for _, items := range []*list{&l.front, &l.back} {
			for it := items.first; it != nil; {
				next := items.after(it)
				if it.Ref == 0 {
					items.remove(it)
					held = append(held, it)
				}
				it = next
			}
		}
		l.resized()
	}
	for t := range r.aside {
		if t.item != nil && t.item.Ref == 0 {
			held = append(held, t.item)
			t.cancel()
		}
	}
	slices.SortFunc(held, func(a, b *Item) int {
		return cmp.Or(a.Published.Compare(b.Published), cmp.Compare(a.Sequence, b.Sequence))
	})
	return held
}

// Abandon ends messages from TakeUnparked, with the given fate if they have none.
func (r *Route) Abandon(items []*Item, fate *Fate) {
	for _, it := range items {
		if it.Fate == nil {
			it.Fate = fate
		}
		r.end(it)
	}
}
