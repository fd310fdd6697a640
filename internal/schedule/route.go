package schedule

import (
	"slices"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
)

// Route is one route's lines. It can be built and given its parked messages on any goroutine, and
// belongs to the Scheduler's from Attach on.
type Route struct {
	// Owner is for the engine, to find its own state from a piece of Work.
	Owner int

	s          *Scheduler
	classifier *Classifier
	source     Source // nil if nothing can be parked
	sink       Sink
	policy     Policy
	pausedKeys map[string]bool
	purges     Purges
	entries    *Entries // nil if the route has no lookup

	attached, stopped bool
	dirty             bool // it is in the scheduler's dirty

	// state is the route's own journal, and states has that and then those of its shared limits.
	state  *checkpoint.State
	states []*checkpoint.State
	// limits and demands have one entry for each of policy.Limits.
	limits    []*budget.Limiter
	demands   []demand
	overflows bool // one of the limits overflows
	// lag is how far the clock behind publish times may be behind the scheduler's.
	lag Instant

	receiver *receiver.Route

	lines             lineSet
	sweep             sweep
	deadLetterBlocked blockedLines

	// gate holds the lines that wait for what the whole route shares: a limit without a key, a free
	// slot, the end of a pause. hold, holdUntil and awaitedBudget say what the line that arrived last
	// waits for.
	gate          gate
	hold          hold
	holdUntil     Instant
	awaitedBudget *budget.Budget
	// scopeGates hold the lines that wait for what only a group of them shares.
	scopeGates [receiver.Scopes]gate
	// saving holds the lines that wait for a write to the journal.
	saving gate

	waits     waitList
	collapser collapser
	hours     hours

	admitted uint64
	backlog  int64 // messages that are not settled, parked ones included
	bytes    int64 // the footprint of the messages that are not parked, and have not ended

	parked parkIndex
	notes  notes

	// A call is put together by batcher, paid for by charger and lookahead, and ended by answerer.
	batcher   batcher
	charger   charger
	lookahead lookahead
	answerer  answerer

	survey     survey
	forecaster forecaster
}

// NewRoute returns a route whose own journal has been restored and resumed. source may be nil.
func NewRoute(classifier *Classifier, state *checkpoint.State, source Source, seed uint64) *Route {
	r := &Route{
		// Until it is attached, the route has a scheduler of its own.
		s: New(), classifier: classifier, state: state, source: source, receiver: receiver.New(seed),
		deadLetterBlocked: blockedLines{}, notes: restoreNotes(&state.Values),
	}
	r.parked = parkIndex{route: r, records: map[uint64]*record{}, progress: map[stored.Ref]*progress{}}
	r.lines.route, r.waits.route, r.collapser.route, r.hours.route, r.purges.route = r, r, r, r, r
	r.batcher.route, r.charger.route, r.lookahead.route, r.answerer.route, r.forecaster.route = r, r, r, r, r
	for scope := range r.scopeGates {
		r.scopeGates[scope].scope = receiver.Scope(scope)
	}
	for key, value := range state.Values.All() {
		until := &stored.Reader{Rest: []byte(value)}
		switch {
		case key == checkpoint.RoutePauseKey:
			r.receiver.Pause(nil, Instant(until.Int()))
		case key[:1] != checkpoint.PausePrefix:
		case classifier.Keyed():
			r.receiver.Pause(&r.lines.create(key[1:]).receiver, Instant(until.Int()))
		default:
			r.notes.unclaimed[key] = true
		}
	}
	return r
}

// SetPolicy takes effect for waiting messages at once. The limits that are not shared go to the route's
// own budgets. Each shared one must be in force in the state that shared has for its name.
func (r *Route) SetPolicy(p Policy, sink Sink, shared map[string]*checkpoint.State, now Instant) error {
	own := slices.DeleteFunc(slices.Clone(p.Limits), func(l budget.Limit) bool { return l.Shared })
	if err := r.state.Budgets.SetLimits(own, now); err != nil {
		return err
	}
	r.s.removeSpender(r)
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
	r.entries.dropUnusedRules(r.limits, now)
	p.Keyed, p.Ordered, p.Limited = r.classifier.Keyed(), r.classifier.shape.Ordered, len(p.Limits) > 0
	p.BatchSize = max(p.BatchSize, 1)
	r.receiver.SetPolicy(p.Policy)
	r.policy, r.sink, r.pausedKeys = p, sink, map[string]bool{}
	for _, key := range p.PausedKeys {
		r.pausedKeys[table.ShortKey(key)] = true
	}
	if r.attached {
		r.s.addSpender(r)
		r.markDirty()
		r.hours.openedAt = min(r.hours.openedAt, now)
		r.startSweep(taskWake|taskRetime, now)
	}
	return nil
}

// markDirty has the next Work say what the route needs from its stores.
func (r *Route) markDirty() {
	if !r.dirty {
		r.dirty = true
		r.s.dirty = append(r.s.dirty, r)
	}
}

// requestStorage adds to the Work the reads and writes that messages are waiting for.
func (r *Route) requestStorage(now Instant) {
	r.collapser.handOverSaved()
	work := &r.s.work
	for _, state := range r.states {
		if state.Urgent() {
			work.Saves = append(work.Saves, Save{r, state})
		}
	}
	if r.stopped {
		return
	}
	for load := r.parked.nextLoad(); load != nil; load = r.parked.nextLoad() {
		work.Loads = append(work.Loads, load)
	}
	if park := r.parked.nextPark(now); park != nil {
		work.Parks = append(work.Parks, park)
	}
}

// Maintain does a bounded amount of housekeeping, and has the next Work save what has changed and delete
// the parked records that are finished. The engine runs it some 40 times a second while anything
// happens or it reports more to do, and otherwise once a second.
func (r *Route) Maintain(now Instant) (more bool) {
	if r.receiver.PausedUntil() <= now {
		r.state.Values.Set(checkpoint.RoutePauseKey, "")
	}
	r.parked.writeProgress(now)
	more = r.collapser.forgetEmpty()
	for _, state := range r.states {
		more = state.Tidy(now) || more
		if state.Dirty() {
			r.s.work.Saves = append(r.s.work.Saves, Save{r, state})
		}
	}
	r.markDirty()
	surveyed := r.survey.advance(r, now)
	return more || !surveyed || r.parked.hasWork(now)
}

// Stop lets no more calls start. Those in flight are still answered and settled.
func (r *Route) Stop() { r.stopped = true }

// HasUnparked reports whether a message that is not parked waits or is in flight.
func (r *Route) HasUnparked() bool { return r.bytes > 0 }

// Collapses reports whether the route collapses messages. Each write to its journal must then cover the acks
// of all the messages that were settled before it.
func (r *Route) Collapses() bool { return r.classifier.timing.collapseKey != nil }

// Settling returns the messages that have ended, and wait for the journal before they come in a Work.
func (r *Route) Settling() []*Item { return r.collapser.unsettled }

// Probing reports whether a route without keys is testing its receiver with its newest messages. The
// more of them the source hands over, the likelier it is to get past a run of bad ones.
func (r *Route) Probing() bool {
	return r.lines.only != nil && r.receiver.Pick(&r.lines.only.receiver) == receiver.NewestUntried
}

// TakeUnparked removes from a stopped route the waiting messages that are not parked, and returns them
// oldest first.
func (r *Route) TakeUnparked() []*Item {
	var taken []*Item
	for _, l := range r.lines.All() {
		for _, items := range []*list{&l.front, &l.back} {
			for it := range items.all() {
				if it.Ref == 0 {
					items.remove(it)
					taken = append(taken, it)
				}
			}
		}
		l.resized()
	}
	for _, t := range slices.Clone(r.waits.inMemory) {
		if t.item.Ref == 0 {
			taken = append(taken, t.item)
			r.waits.remove(t)
		}
	}
	slices.SortFunc(taken, byAge)
	return taken
}
