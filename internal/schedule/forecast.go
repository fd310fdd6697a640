package schedule

import (
	"math/bits"
	"slices"

	"github.com/shaper/shaper/internal/budget"
)

// forecast is what a survey has learned about the waiting messages, in a size that does not grow with their
// number. drain.go works out the time to drain from it.
//
// Only messages in memory can be looked at, and only some of those. The others are taken to be like them.
type forecast struct {
	// limits is the route's at the time, and loads has an entry for each.
	limits []*budget.Limiter
	loads  []load

	messages, lines int64
	priority        int32   // the lowest
	newest          Instant // when the newest message was born, at the latest
	// unknown is set if a line waits for something that has no known end.
	unknown bool

	// slowest is the line whose own budgets, pauses and backoffs end last, which is at slowestEnd.
	slowest    *line
	slowestEnd Instant
	// releases groups the messages by how long something of their line's own keeps them from leaving, and
	// lengths groups the lines by their number of messages. Each group spans a factor of two.
	releases [48]release
	lengths  [40]struct{ lines, messages int64 }
}

// release is messages that cannot leave before a time.
type release struct {
	at       Instant
	messages int64
}

// load is what the waiting messages need of one limit.
type load struct {
	// cost is that of as many messages as weight. earlierCost is the mean that the last survey found.
	cost, weight, earlierCost float64
	// byBudget counts the messages for each key, of a limit whose keys are not the lines'. unplaced counts
	// the messages whose key was not seen, or found no room in byBudget.
	byBudget map[string]int64
	unplaced int64
}

const (
	// surveyMessages is how many messages one step of a survey looks at, in all of its lines together.
	surveyMessages = 2 * surveyLines
	mostBudgets    = 256
)

func newForecast(r *Route, earlier forecast) forecast {
	f := forecast{limits: r.limits, loads: make([]load, len(r.limits))}
	if slices.Equal(earlier.limits, r.limits) {
		for i := range earlier.loads {
			f.loads[i].earlierCost = earlier.loads[i].meanCost()
		}
	}
	return f
}

// meanCost returns the mean cost of a message, or zero if no message has been seen.
func (ld *load) meanCost() float64 {
	if ld.weight == 0 {
		return ld.earlierCost
	}
	return ld.cost / ld.weight
}

// add takes a line that has waiting messages.
func (f *forecast) add(l *line, now Instant) {
	r, waiting := l.route, l.waiting()
	if f.lines == 0 || l.priority < f.priority {
		f.priority = l.priority
	}
	f.messages, f.lines = f.messages+waiting, f.lines+1
	length := &f.lengths[min(bits.Len64(uint64(waiting)), len(f.lengths)-1)]
	length.lines, length.messages = length.lines+1, length.messages+waiting
	f.newest = max(f.newest, l.newestBorn(now))
	for i := range f.loads {
		f.loads[i].add(l, &r.demands[i])
	}

	start := l.startsAt(now)
	if start == Never {
		f.unknown = true
		return
	}
	end, last := f.lineEnd(l, waiting, start)
	f.release(last, now)
	if retry := sampleOf(l).lastRetry(); retry > end {
		end = retry
	}
	if f.slowest == nil || end > f.slowestEnd || end == f.slowestEnd && waiting > f.slowest.waiting() {
		f.slowest, f.slowestEnd = l, end
	}
}

func (f *forecast) release(rel release, now Instant) {
	group := &f.releases[min(bits.Len64(uint64(max(rel.at-now, 0)>>20)), len(f.releases)-1)]
	if group.messages == 0 || rel.at < group.at {
		group.at = rel.at
	}
	group.messages += rel.messages
}

// add takes the costs and the budgets of a line's messages.
func (ld *load) add(l *line, d *demand) {
	spread := d.key != nil && !d.perLine
	if !spread && !d.cost.Varies() {
		return
	}
	if cost, seen := sampleOf(l).meanCost(d); seen {
		ld.cost, ld.weight = ld.cost+cost*float64(l.waiting()), ld.weight+float64(l.waiting())
	}
	if !spread {
		return
	}
	unseen, oneKey, key := l.waiting(), true, ""
	sampleOf(l).each(func(it *Item) {
		own := d.of(it).key
		oneKey = oneKey && (unseen == l.waiting() || own == key)
		key, unseen = own, unseen-1
		ld.place(key, 1)
	})
	if oneKey && unseen < l.waiting() {
		ld.place(key, unseen)
	} else {
		ld.unplaced += unseen
	}
}

func (ld *load) place(key string, messages int64) {
	if ld.byBudget == nil {
		ld.byBudget = map[string]int64{}
	}
	if _, known := ld.byBudget[key]; known || len(ld.byBudget) < mostBudgets {
		ld.byBudget[key] += messages
	} else {
		ld.unplaced += messages
	}
}

// sample is the part of a line that a survey looks at: at most size of its messages, and of its waits.
type sample struct {
	line *line
	size int
}

func sampleOf(l *line) sample {
	return sample{l, surveyMessages / min(max(l.route.lines.Len(), 1), surveyLines)}
}

// each visits the first of the line's messages that are in memory, and will be sent.
func (s sample) each(visit func(*Item)) {
	left := s.size
	for _, items := range [...]*list{&s.line.front, &s.line.back} {
		for it := items.first; it != nil && left > 0; it, left = items.after(it), left-1 {
			if it.Disposition == nil {
				visit(it)
			}
		}
	}
}

// meanCost returns the mean cost of the sample's messages, and false if none is in memory.
func (s sample) meanCost(d *demand) (cost float64, seen bool) {
	var messages float64
	s.each(func(it *Item) { cost, messages = cost+float64(d.of(it).cost), messages+1 })
	return cost / max(messages, 1), messages > 0
}

// newestBorn returns when the line's last message was born, or now if that message is not in memory.
func (l *line) newestBorn(now Instant) Instant {
	switch {
	case l.back.len > 0:
		return l.back.last().born
	case l.front.len > 0 && !l.hasParked():
		return l.front.last().born
	}
	return now
}

// startsAt returns when the line's own pause, hours or first message's backoff end. It returns Never if what
// holds the line has no known end.
func (l *line) startsAt(now Instant) Instant {
	start := max(now, l.openedAt, l.receiver.PausedUntil())
	if first := l.front.first; first != nil && l.route.classifier.shape.Ordered && first.Disposition == nil {
		start = max(start, first.notBefore())
	}
	if l.state != LineSound && (l.state != LineThrottled || start == now) {
		return Never
	}
	return start
}

// lastRetry returns when the last of a sample of the messages that have left the line for a time returns.
func (s sample) lastRetry() (last Instant) {
	t := s.line.waits.first
	for n := 0; t != nil && n < s.size; n++ {
		t = t.prev // The newest waits tend to end last.
		if t.due != Never {
			last = max(last, t.due)
		}
		if t == s.line.waits.first {
			break
		}
	}
	return last
}

// lineEnd returns when a number of the line's messages could have left, as far as only the line's own budgets
// and calls in flight go. It also returns the last group of them that can leave only together.
func (f *forecast) lineEnd(l *line, messages int64, start Instant) (end Instant, last release) {
	r := l.route
	end, last = start, release{start, messages}
	if slots := r.forecaster.lineSlots(); slots > 0 {
		end += r.forecaster.timeInCalls(messages, slots)
	}
	for i := range r.demands {
		d := &r.demands[i]
		if !d.perLine {
			continue
		}
		cost := f.loads[i].meanCost()
		if d.cost.Varies() {
			if own, seen := sampleOf(l).meanCost(d); seen {
				cost = own
			}
		}
		finish := r.forecaster.finish(i, l.key, messages, cost, start)
		if finish.At > end && finish.Together > 1 {
			last = release{finish.At, finish.Together}
		}
		end = max(end, finish.At)
	}
	return end, last
}
