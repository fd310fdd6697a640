package schedule

import (
	"slices"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/table"
)

// This file answers an operator's questions about single keys and messages. Nothing in it changes what is sent.

// Due returns when a classified message joins its line, or zero if it did so when it was published.
func (it *Item) Due() Instant { return it.due() }

// HasKey reports whether key is that of a classified message's line, or of one of its budgets.
func (c *Classifier) HasKey(it *Item, key string) bool {
	return it.Key == key || slices.ContainsFunc(c.demands, func(d demand) bool {
		return d.key != nil && d.slot < len(it.needs) && it.needs[d.slot].key == table.ShortKey(key)
	})
}

// OnlyLineKeys reports whether a message has no key but that of its line.
func (c *Classifier) OnlyLineKeys() bool {
	return !slices.ContainsFunc(c.demands, func(d demand) bool {
		return d.key != nil && !slices.Equal(c.lineKeys, []string{d.keyText})
	})
}

// BudgetKey returns the part of a line's key that a limit's key template gave. Any other key is returned whole.
func (c *Classifier) BudgetKey(template, key string) string {
	parts, part := []string{}, strings.Builder{}
	for i := 0; i < len(key); i++ {
		if key[i] == '/' {
			parts = append(parts, part.String())
			part.Reset()
			continue
		}
		if key[i] == '\\' && i+1 < len(key) {
			i++
		}
		part.WriteByte(key[i])
	}
	parts = append(parts, part.String())
	if at := slices.Index(c.lineKeys, template); at >= 0 && len(parts) > 1 && len(parts) == len(c.lineKeys) {
		return parts[at]
	}
	return key
}

// KeyReport is one key as an operator sees it.
type KeyReport struct {
	// Waiting counts the messages of the key's line that are not in flight, and Oldest is the age of its first.
	Waiting int64
	Oldest  time.Duration
	// Complete says that the route has no other message with this key: none is scheduled, or in another line.
	Complete bool
	HeldBy   string
	// BudgetKeys has the key's budget in each limit, and Unknown says why a limit's rule is not known.
	BudgetKeys []string
	Unknown    []error
}

// ReportKey describes the key of a line, or of a budget.
func (r *Route) ReportKey(key string, now Instant) KeyReport {
	rep := KeyReport{Complete: r.classifier.OnlyLineKeys() && r.waits.scheduled.messages == 0 && len(r.purges.cancelled) == 0}
	l := r.lines.Get(table.ShortKey(key))
	for i, d := range r.demands {
		var budgetKey string
		var unknown error
		switch {
		case d.key == nil:
		case l != nil && l.front.first != nil && l.front.first.Disposition == nil:
			budgetKey = d.of(l.front.first).key
		default:
			budgetKey = table.ShortKey(r.classifier.BudgetKey(d.keyText, key))
		}
		if r.entries != nil && r.entries.Limits[i] != nil {
			unknown = r.entries.Check(budgetKey, now)
		}
		rep.BudgetKeys, rep.Unknown = append(rep.BudgetKeys, budgetKey), append(rep.Unknown, unknown)
	}
	if l == nil || l.waiting() == 0 {
		if cause, why := (explainer{r, now}).wholeRoute(); cause >= Throttling {
			rep.HeldBy = why
		} else if r.pausedKeys[table.ShortKey(key)] {
			rep.HeldBy = "an operator paused it"
		}
		return rep
	}
	rep.Waiting = l.waiting()
	_, rep.HeldBy = explainer{r, now}.line(l)
	oldest := l.since()
	if l.waits.first != nil {
		oldest = min(oldest, l.waits.first.born)
	}
	rep.Oldest = time.Duration(max(now-oldest, 0))
	return rep
}

// walkStep bounds the work between two pauses of a Walk.
const walkStep = 2048

// Walk visits the waiting messages that are in memory. Between steps it calls pause, during which the
// scheduler may be used, and stops if that returns false. A message that moves during a pause may be
// visited twice, or missed. With a key, Walk may leave out the messages that do not have it.
func (r *Route) Walk(key *string, visit func(*Item), pause func() bool) (finished bool) {
	w := walk{visit: visit, pause: pause}
	for left := len(r.waits.inMemory); left > 0 && !w.stopped; left = min(left-1, len(r.waits.inMemory)) {
		visit(r.waits.inMemory[left-1].item)
		w.step()
	}
	if key != nil && r.classifier.OnlyLineKeys() {
		if l := r.lines.Get(table.ShortKey(*key)); l != nil {
			w.line(l)
		}
		return !w.stopped
	}
	// From the last, so that a removal, which moves the table's last line, hides none.
	for left := r.lines.Len(); left > 0 && !w.stopped; left = min(left-1, r.lines.Len()) {
		w.line(r.lines.All()[left-1])
		w.step()
	}
	return !w.stopped
}

type walk struct {
	visit   func(*Item)
	pause   func() bool
	work    int
	stopped bool
}

func (w *walk) step() {
	w.work++
	if w.work%walkStep == 0 && !w.stopped {
		w.stopped = !w.pause()
	}
}

func (w *walk) line(l *line) {
	for _, items := range []*list{&l.back, &l.front} {
		for it := items.first; it != nil && !w.stopped; {
			w.visit(it)
			// The item marks the place through a pause, so its memory must not be used again.
			it.pinned = it.pinned || (w.work+1)%walkStep == 0
			w.step()
			if it.list == items {
				it = items.after(it)
			} else {
				it = items.first
			}
		}
	}
}

// Limiter returns the budgets of one of the policy's limits.
func (r *Route) Limiter(index int) *budget.Limiter { return r.limits[index] }
