package schedule

import (
	"strings"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/table"
)

// lineSet is a route's lines.
type lineSet struct {
	table.Table[*line]
	route *Route
	// only is the line of a route without keys.
	only *line
	// bySize has the lines that have messages in memory, by their sizeClass.
	bySize [33]roster
	// inState counts the lines in each state but LineSound.
	inState [lineStates]int
}

// LineState is the trouble that holds back a line with waiting messages, apart from its route's.
type LineState uint8

// The states of a line, from the least alarming.
const (
	LineSound LineState = iota
	LinePaused
	LineThrottled
	LineDown
	LineNoEntry // its lookup entry is missing or unusable
	LineBlocked // its dead letters cannot be stored
	lineStates
)

// of returns the line of a key, and creates it if it has none.
func (s *lineSet) of(key string) *line {
	if s.only != nil {
		return s.only
	}
	return s.ofShortKey(table.ShortKey(key))
}

// ofShortKey does the same for a key that has been through table.ShortKey.
func (s *lineSet) ofShortKey(key string) *line {
	if l := s.Get(key); l != nil {
		return l
	}
	return s.create(key)
}

// create adds the line of a key that has been through table.ShortKey.
func (s *lineSet) create(key string) *line {
	r := s.route
	l := &line{key: strings.Clone(key), route: r, receiver: r.receiver.NewLine(), turn: r.s.nextTurn()}
	s.Add(l)
	if !r.classifier.Keyed() {
		s.only = l
	}
	return l
}

// retire forgets a line that has nothing in it, once it is no longer needed to remember how the
// receiver has been treating it.
func (s *lineSet) retire(l *line, now Instant) {
	r := s.route
	if l == s.only || l.waits.messages > 0 || l.unsettled > 0 || l.connecting {
		return
	}
	until := l.receiver.ForgetAt()
	if until > now {
		r.s.sleep(l, until)
		return
	}
	if until != 0 {
		r.state.Values.Set(checkpoint.PausePrefix+l.key, "")
	}
	r.entries.forget(l)
	s.Remove(l.key)
}

// updateState keeps the route's count of the lines in each state.
func (l *line) updateState(now Instant) {
	state := LineSound
	switch own := l.receiver.State(now); {
	case l.hold == holdDeadLetter:
		state = LineBlocked
	case l.waiting() == 0 && l.unsettled == 0:
	case l.paused():
		state = LinePaused
	case l.hold == holdEntry:
		state = LineNoEntry
	case own == receiver.Down:
		state = LineDown
	case own == receiver.Throttling:
		state = LineThrottled
	}
	if state != l.state {
		l.route.lines.inState[l.state]--
		l.route.lines.inState[state]++
		l.state = state
	}
}

// longest returns the line with most in memory or, among very many, one with over half of that.
func (s *lineSet) longest() *line {
	for class := len(s.bySize) - 1; class > 0; class-- {
		var best *line
		for _, l := range s.bySize[class][max(len(s.bySize[class])-32, 0):] {
			if best == nil || l.inMemory() >= best.inMemory() {
				best = l
			}
		}
		if best != nil {
			return best
		}
	}
	return nil
}

// roster is the lines of one size class, in no order.
type roster []*line

func (r *roster) add(l *line) {
	*r = append(*r, l)
	l.inSize = position(len(*r))
}

func (r *roster) remove(l *line) {
	last := (*r)[len(*r)-1]
	(*r)[l.inSize-1], last.inSize = last, l.inSize
	*r = table.Shrink(*r)
}
