package schedule

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/timing"
	"github.com/shaper/shaper/message"
)

// Lookup is where a route finds its messages' entries, and what it needs of them.
type Lookup struct {
	// Table may change only between two calls to the scheduler. Entries.Changed must follow.
	Table *lookup.Table
	// Limits has one element for each of the policy's limits, which is nil unless entries give its rule.
	Limits []*lookup.Limit
	// Read returns the values that calls take from an entry, or why the entry is of no use to them.
	Read func(*message.Entry) ([]string, error)
}

// Entries gives the messages of a route with a lookup their entries. An entry is checked, and its rules are put
// in force, when a message first needs it, so tenants that send nothing cost only their rows.
// A route without a lookup has a nil *Entries, on which Of returns nil.
type Entries struct {
	Lookup
	route *Route
	// key finds a message's key in the table.
	key demand
	// settings counts the calls of SetLookup. A row with this number in Accepted is usable.
	settings uint32
	// held has the lines that wait for an entry to change.
	held map[*line]entryHold

	// Where an entry's key is not its line's, these say which lines last used each entry.
	linesOf map[string]map[*line]struct{}
	keyOf   map[*line]string
}

// entryHold is why a line's first message, which was born at the given time, has no usable entry.
type entryHold struct {
	cause error
	born  Instant
}

// SetLookup must come before each SetPolicy of a route whose Shape has a Bucket.
func (r *Route) SetLookup(l Lookup) {
	if r.entries == nil {
		r.entries = &Entries{route: r, key: r.classifier.entryKey, linesOf: map[string]map[*line]struct{}{}, keyOf: map[*line]string{}}
	}
	r.entries.Lookup, r.entries.held = l, map[*line]entryHold{}
	r.entries.settings++
}

// Entries returns the route's entries, or nil if it has no lookup.
func (r *Route) Entries() *Entries { return r.entries }

// dropUnusedRules takes the rules that entries gave away from the limits that no longer have {lookup.…}.
// e may be nil.
func (e *Entries) dropUnusedRules(limits []*budget.Limiter, now Instant) {
	for i, limit := range limits {
		if e == nil || e.Limits[i] == nil {
			limit.ClearRules(now)
		}
	}
}

// Changed puts changes of the table in force, and ends the outages of the lines that use them.
func (e *Entries) Changed(changes []lookup.Change, now Instant) {
	for _, c := range changes {
		if c.Old != nil && c.Old.Accepted != 0 {
			// The key has budgets, perhaps shared with other routes, which must follow the new rule from now on.
			_, _ = e.entry(c.Key, now)
		}
		if !e.key.perLine {
			for l := range e.linesOf[c.Key] {
				e.lineChanged(l, c, now)
			}
		} else if l := e.route.lines.Get(c.Key); l != nil {
			e.lineChanged(l, c, now)
		}
	}
}

// Recovered is called when the table's Problem has ended.
func (e *Entries) Recovered(now Instant) {
	e.held = map[*line]entryHold{}
	e.route.startSweep(taskWake, now)
}

func (e *Entries) lineChanged(l *line, c lookup.Change, now Instant) {
	r := e.route
	delete(e.held, l)
	l.openedAt = min(l.openedAt, now) // The zone may have changed.
	if e.changesCalls(c) {
		l.visit(taskEndOutage, r.waits.lastNumber, math.MaxInt, now)
		return
	}
	// Backoffs stand, or an application that often rewrites other fields would use up a message's attempts.
	r.receiver.EndOutage(&l.receiver, now)
	l.visit(taskWake, r.waits.lastNumber, math.MaxInt, now)
}

// changesCalls reports whether calls may be different after a change.
func (e *Entries) changesCalls(c lookup.Change) bool {
	row, missing := e.Table.Find(c.Key)
	if missing != nil || c.Old == nil {
		return missing == nil
	}
	before, wasBad := e.Read(c.Old.Entry)
	after, isBad := e.Read(row.Entry)
	return isBad == nil && (wasBad != nil || !slices.Equal(before, after))
}

// entry returns a key's entry if it is usable. Its rules are then in force.
func (e *Entries) entry(key string, now Instant) (*message.Entry, error) {
	row, err := e.Table.Find(key)
	if err != nil {
		return nil, err
	}
	if row.Accepted != e.settings {
		if err := e.accept(key, row.Entry, now); err != nil {
			return nil, fmt.Errorf("its lookup entry cannot be used: %w", err)
		}
		row.Accepted = e.settings
	}
	return row.Entry, nil
}

func (e *Entries) accept(key string, entry *message.Entry, now Instant) error {
	for i, limit := range e.Limits {
		if limit == nil {
			continue
		}
		rule, err := limit.Rule(entry)
		if err != nil {
			return err
		}
		if err := e.route.limits[i].SetRule(key, rule, now); err != nil {
			return err
		}
	}
	if _, err := e.route.classifier.timing.zoneIn(entry); err != nil {
		return fmt.Errorf("timezone: %w", err)
	}
	_, err := e.Read(entry)
	return err
}

// Of returns a message's entry as it is now, or nil if it has none that is usable.
func (e *Entries) Of(it *Item, now Instant) *message.Entry {
	if e == nil {
		return nil
	}
	entry, _ := e.entry(e.key.of(it).key, now)
	return entry
}

// zoneIn returns the zone that an entry gives, or nil if entries give none.
func (rules *timingRules) zoneIn(entry *message.Entry) (*time.Location, error) {
	if rules.lookedUpZone == nil {
		return nil, nil
	}
	name, err := rules.lookedUpZone.RenderEntry(entry)
	if err != nil {
		return nil, err
	}
	return timing.Zone(name)
}

// zoneOf returns the zone in a message's entry, or nil if the entry is not usable.
func (e *Entries) zoneOf(it *Item, now Instant) (zone *time.Location) {
	if entry := e.Of(it, now); entry != nil {
		zone, _ = e.route.classifier.timing.zoneIn(entry) // A usable entry has a zone.
	}
	return zone
}

// Check reports why the entry with the given key is not usable.
func (e *Entries) Check(key string, now Instant) error {
	_, err := e.entry(key, now)
	return err
}

// ruleKnown reports whether a message can be judged by the limit with the given index. It cannot while the
// entry that gives the limit's rule is unusable.
func (e *Entries) ruleKnown(limit int, it *Item, now Instant) bool {
	return e == nil || e.Limits[limit] == nil || e.Of(it, now) != nil
}

// lookUp gives the line's first message its entry. If there is none to use, it holds the line until
// the entry changes, and reports false.
func (e *Entries) lookUp(l *line, now Instant) bool {
	r, first := e.route, l.front.first
	key := e.key.of(first).key
	e.follow(l, key)
	entry, err := e.entry(key, now)
	if e.Table.Problem != nil {
		err = e.Table.Problem
	}
	if err != nil {
		e.held[l] = entryHold{err, first.born}
		r.parked.shedIfCrowded(l, Never-now)
		return false
	}
	delete(e.held, l)
	first.Entry = entry
	return true
}

// share gives it the entry of first, and reports false if it needs another.
func (e *Entries) share(first, it *Item) bool {
	if e == nil {
		return true
	}
	it.Entry = first.Entry
	return e.key.of(it).key == e.key.of(first).key
}

// holds reports whether a line whose first message is parked is still held for that message's entry.
func (e *Entries) holds(l *line, now Instant) bool {
	if e == nil {
		return false
	}
	h, held := e.held[l]
	maxWait := Instant(e.route.policy.MaxWait)
	return held && (maxWait == 0 || now < h.born+maxWait)
}

// explain says why a line is held for its entry.
func (e *Entries) explain(l *line) string {
	switch h, held := e.held[l]; {
	case !held:
		return "its lookup entry is being read"
	case e.key.perLine || e.Table.Problem != nil:
		return h.cause.Error()
	default:
		return fmt.Sprintf("lookup key %q: %v", e.keyOf[l], h.cause)
	}
}

// follow has a line told of changes to one key, in place of any other.
func (e *Entries) follow(l *line, key string) {
	if e.key.perLine || e.keyOf[l] == key {
		return
	}
	e.forget(l)
	if e.linesOf[key] == nil {
		e.linesOf[key] = map[*line]struct{}{}
	}
	e.linesOf[key][l], e.keyOf[l] = struct{}{}, key
}

// forget removes all that is known of a line. e may be nil.
func (e *Entries) forget(l *line) {
	if e == nil {
		return
	}
	delete(e.held, l)
	if key, known := e.keyOf[l]; known {
		delete(e.keyOf, l)
		delete(e.linesOf[key], l)
		if len(e.linesOf[key]) == 0 {
			delete(e.linesOf, key)
		}
	}
}
