package httpsink

import (
	"container/list"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/descriptors"
)

const (
	// A pool with fewer connections than smallPool may use the share that others must leave free.
	smallPool = 2
)

// processLimit covers every HTTP sink in the process. It leaves half of the descriptors to NATS, which
// when embedded needs one for each client and each open file, and to name lookups and tokens.
var processLimit = sync.OnceValue(func() *connLimit { return newConnLimit(descriptors.ForCalls()) })

// connLimit bounds the connections of all the pools that share it. At the bound, idle connections are
// closed to make room. If there are none, a dial waits.
type connLimit struct {
	// mu also guards those pools, so that one of them can close another's idle connection.
	mu   sync.Mutex
	max  int
	open int // connections and dials

	// byIdleness holds each *conn that has had a call. The connections before busyFrom are idle, longest idle
	// first. A connection stays in the list while it is busy, because moving an element allocates nothing and
	// adding one does.
	byIdleness list.List
	busyFrom   *list.Element

	// room wakes one goroutine whose pool has no connection and could not dial.
	room chan struct{}
}

func newConnLimit(maxConns int) *connLimit {
	l := &connLimit{max: max(maxConns, 1), room: make(chan struct{}, 1)}
	l.busyFrom = l.byIdleness.PushBack(nil)
	return l
}

// shared is how many connections large pools may have between them. The rest is kept, so that calls
// which hang on one host leave some for the others.
func (l *connLimit) shared() int { return l.max - l.max/8 }

// admitLocked counts one more connection for p, if there is room or room can be made.
func (l *connLimit) admitLocked(p *pool) bool {
	bound := l.shared()
	if p.size < smallPool {
		bound = l.max
	}
	for l.open >= bound {
		if !l.closeIdlestLocked(p) {
			return false
		}
	}
	l.open++
	return true
}

// closeIdlestLocked closes the connection that has been idle longest, for the benefit of p. Between two
// calls, a connection yields only to a pool that is empty or clearly smaller than its own. Busy
// pools would otherwise take connections from each other without end.
func (l *connLimit) closeIdlestLocked(p *pool) bool {
	first := l.byIdleness.Front()
	if first == l.busyFrom {
		return false
	}
	c := first.Value.(*conn)
	if p.size > 0 && c.pool.size <= p.size+1 && time.Since(c.idleSince) < time.Second {
		return false
	}
	c.pool.dropLocked(c)
	return true
}

func (l *connLimit) markBusyLocked(c *conn) {
	if c.element == nil {
		c.element = l.byIdleness.PushBack(c)
	}
	l.byIdleness.MoveToBack(c.element)
}

func (l *connLimit) markIdleLocked(c *conn) {
	l.byIdleness.MoveBefore(c.element, l.busyFrom)
	if l.open >= l.max {
		wakeOne(l.room)
	}
}

// leaveLocked undoes admitLocked. c is nil for a dial that failed.
func (l *connLimit) leaveLocked(c *conn) {
	if c != nil && c.element != nil {
		l.byIdleness.Remove(c.element)
	}
	l.open--
	wakeOne(l.room)
}

// wakeOne wakes the goroutine that has waited longest on c, or else the next that waits.
func wakeOne(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
