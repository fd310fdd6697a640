package schedule

import (
	"strings"

	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/message"
)

// A route that collapses sends only the newest of a line's waiting messages that share a collapse key.
// Three rules make sure that the last message of a key is sent, and sent last:
//
//   - A message is dropped only when a newer one has been admitted, which its source or a record holds.
//   - The newest leaves only when every older one has ended, so no two calls of a key overlap.
//   - A message that was sent is settled only once the journal has the end of every older one. Otherwise a
//     crash could bring an older one back alone.

// superseded is the Disposition of a message that a newer one has replaced.
var superseded = &Disposition{Reason: message.ReasonSuperseded, Detail: "a newer message has the same collapse key", Drop: true}

// collapser is a route's groups.
type collapser struct {
	route  *Route
	groups table.Table[*group]
	// unsettled has the messages that were sent and have ended, while they wait for the journal.
	unsettled []*Item
	// empty has the groups that may have no message left. Each is kept until its write is done.
	empty []*group
}

// group is the messages of one line that have one collapse key.
type group struct {
	key string
	// newest is the age of the newest message. holder is that message while it is in memory, and aside is
	// its wait while it is out of line.
	newest age
	holder *Item
	aside  *wait
	// placeholder is an older message in the line, which the newest replaces once it has been read back.
	placeholder *Item
	// Of the messages that have come since the last call, the first was born at first and the last at last.
	first, last Instant

	// live counts the messages that are not settled, and pending those of them that have not ended.
	live, pending int32
	// sent is the message that has left, until it is handed over to be settled. older counts the messages
	// that ended before it left, and are not settled. calls counts the times that a message has left.
	sent  *Item
	older int32
	calls uint32
	// write is the journal write that has the end of the last older message.
	write uint64
}

// age orders the messages of a group.
type age struct {
	at       Instant
	sequence uint64
}

// ageOf counts a scheduled message from when it is due. A replayed dead letter is older than any other.
func ageOf(published, due Instant, sequence uint64, replay bool) age {
	if replay {
		return age{0, sequence}
	}
	return age{max(published, due), sequence}
}

func (it *Item) age() age {
	return ageOf(Instant(it.Published.UnixNano()), it.due(), it.Sequence, it.Replay != nil)
}

func (a age) before(b age) bool { return a.at < b.at || a.at == b.at && a.sequence < b.sequence }

// Key returns the group's key.
func (g *group) Key() string { return g.key }

func (g *group) supersedes(it *Item) bool { return it.age().before(g.newest) }

// count adds a message to the group of a key.
func (c *collapser) count(key string) *group {
	g := c.groups.Get(key)
	if g == nil {
		g = &group{key: strings.Clone(key)}
		c.groups.Add(g)
	}
	g.live++
	g.pending++
	return g
}

// renew takes a message that has been counted, and reports whether it is the group's newest. If so, the
// last newest is dropped if it is out of line.
func (c *collapser) renew(g *group, a age, born, now Instant) bool {
	if g.first == 0 || born < g.first {
		g.first = born
	}
	if a.before(g.newest) {
		return false
	}
	g.newest, g.last, g.holder = a, born, nil
	if t := g.aside; t != nil {
		g.aside = nil
		c.route.waits.rejudge(t, now)
	}
	return true
}

// enter takes a message that is joining l. It reports false if the message is to go to the line's end.
func (c *collapser) enter(l *line, it *Item, now Instant) (placed bool) {
	g := c.count(it.timing.collapseKey)
	it.timing.group = g
	if it.Disposition != nil {
		return false
	}
	old, wasAside := g.holder, g.aside != nil
	if !c.renew(g, it.age(), it.born, now) {
		return c.route.waits.endIfDoomed(it, now)
	}
	g.holder = it
	ordered, inFlight := c.route.classifier.shape.Ordered, int32(0)
	if g.sent != nil {
		inFlight = 1
	}
	switch {
	case it.Inherited != 0:
		return false
	case old != nil && old.list != nil && old.Disposition == nil && old.Inherited == 0:
		if ordered {
			l.dropSuperseded(old)
		} else {
			l.replace(old, it)
		}
		return !ordered
	case !ordered && (wasAside || g.pending-inFlight > 1):
		// An older message keeps the group's place while it is parked. This one takes over when that ends.
		c.route.waits.delay(it, it.notBefore(), now)
		return true
	}
	return false
}

// replace puts the newest message of a group in the place of an older one.
func (l *line) replace(old, newest *Item) {
	newest.returned = old.returned
	old.list.insert(newest, old)
	l.dropSuperseded(old)
}

func (l *line) dropSuperseded(old *Item) {
	wasFirst := old == l.front.first || old.prev == l.front.first
	old.list.remove(old)
	if wasFirst {
		l.route.s.wake(l)
	}
	l.resized()
	old.Disposition = superseded
	old.end()
}

// keepsPlace reports whether a message in its line only keeps the place of a newer one that is out of line.
func (it *Item) keepsPlace() bool {
	g := it.group()
	return g != nil && g.aside != nil && it.Disposition == nil && it.Inherited == 0
}

// giveUpPlace replaces a message that keepsPlace. If the newer one is only parked, it has that read back,
// and reports false. The replacement then follows by itself.
func (it *Item) giveUpPlace() bool {
	g, waits := it.timing.group, &it.route.waits
	t := g.aside
	if t.item == nil {
		g.placeholder = it
		waits.load(t)
		return false
	}
	waits.remove(t)
	it.line.replace(it, t.item)
	return true
}

// recognise finds the group of a message of a line that has been read back.
func (c *collapser) recognise(it *Item) {
	g := c.groups.Get(it.timing.collapseKey)
	it.timing.group = g
	if g != nil && !g.supersedes(it) {
		g.holder = it
	}
}

// dueAt returns when the newest message may leave. It is Never while an older one has not ended. An
// ordered line has the older ones ahead of the newest anyway.
func (g *group) dueAt(r *Route) Instant {
	switch {
	case g.pending > 1 && !r.classifier.shape.Ordered:
		return Never
	case g.first == 0 || r.policy.CollapseWait == 0:
		return 0
	}
	return min(g.last+Instant(r.policy.CollapseWait), g.first+Instant(r.policy.CollapseLongest))
}

// departed takes the group's message that has just left.
func (g *group) departed(it *Item) {
	g.sent, g.older = it, g.live-g.pending
	g.calls++
	if !g.supersedes(it) {
		g.first = 0
	}
}

// returned takes a message that is back in its line, after a call or a dead letter that failed.
func (g *group) returned(it *Item) {
	if g.sent == it {
		g.sent, g.older = nil, 0
	}
	if !g.supersedes(it) {
		g.holder = it
	}
}

// reopen takes back a message whose dead letter could not be stored.
func (c *collapser) reopen(it *Item) {
	g := it.timing.group
	if g == nil {
		it.timing.group = c.count(it.timing.collapseKey)
		return
	}
	g.pending++
	if g.sent != nil && it.timing.endedAfter != g.calls {
		g.older--
	}
}

// ended takes a message that has ended, and hands it over to be settled, now or when the journal is ready.
func (c *collapser) ended(it *Item) {
	g := it.timing.group
	if g.holder == it {
		g.holder = nil
	}
	// A crash loses all the messages of a source that stores nothing, so it cannot bring back an older one.
	if g.sent == it && c.route.policy.MemoryLimit == 0 && !c.journalHasOlder(g) {
		c.unsettled = append(c.unsettled, it)
		c.route.markDirty()
		return
	}
	c.handOver(it)
}

// journalHasOlder reports whether a crash can no longer bring back a message that ended before g.sent
// left. If not, it hurries the write.
func (c *collapser) journalHasOlder(g *group) bool {
	state := c.route.state
	if g.older == 0 && !state.Attempted(g.write) {
		state.Hurry(g.write)
	}
	return g.older == 0 && state.Attempted(g.write)
}

func (c *collapser) handOver(it *Item) {
	g, work := it.timing.group, &c.route.s.work
	if g.sent == it {
		g.sent, g.older = nil, 0
	}
	g.pending--
	it.timing.endedAfter = g.calls
	work.Ended = append(work.Ended, it)
	if g.pending == 1 && g.aside != nil && g.aside.due > g.dueAt(c.route) {
		c.route.waits.setDue(g.aside, g.dueAt(c.route))
	}
}

// handOverSaved hands over the messages that the journal no longer keeps waiting.
func (c *collapser) handOverSaved() {
	for len(c.unsettled) > 0 && c.journalHasOlder(c.unsettled[0].timing.group) {
		c.handOver(c.unsettled[0])
		c.unsettled[0], c.unsettled = nil, c.unsettled[1:]
	}
}

// settled takes a message that its source or its record is done with. The next write records that.
func (c *collapser) settled(it *Item) {
	g := it.timing.group
	g.live--
	if g.sent == nil || it.timing.endedAfter != g.calls {
		g.write = c.route.state.NextBatch()
	}
	if g.sent != nil && it.timing.endedAfter != g.calls {
		g.older--
	}
	if g.live == 0 {
		// A later message starts afresh, even if it is a replay.
		g.newest, g.first = age{}, 0
		c.empty = append(c.empty, g)
	}
}

// forgetEmpty forgets a bounded number of the groups that have no message, and reports whether any are left.
func (c *collapser) forgetEmpty() (more bool) {
	for n := 0; n < 8192 && len(c.empty) > 0; n++ {
		g := c.empty[0]
		if g.live == 0 && c.groups.Get(g.key) == g {
			if !c.journalHasOlder(g) {
				break
			}
			c.groups.Remove(g.key)
		}
		c.empty[0], c.empty = nil, c.empty[1:]
	}
	return len(c.empty) > 0
}
