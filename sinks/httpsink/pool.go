package httpsink

import (
	"container/list"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// growthPause is how long a pool that has connections waits after a failed or stalled dial.
	growthPause = time.Second
	// A connection that the server closes unused within hangUpWindow counts as a failed dial. A
	// forwarder with nothing behind it does that, and would otherwise be dialled in a tight loop.
	hangUpWindow = 500 * time.Millisecond
	// These bound how long a new connection waits for its first call. See freshLifetime.
	minFreshLifetime, maxFreshLifetime = 250 * time.Millisecond, 2 * time.Second
)

var errHungUp = errors.New("the server hung up at once")

// pool holds the connections to one host.
//
// A connection that has had no call yet is called fresh. Many servers give a fresh connection a
// worker, which serves nobody else until a request comes. So fresh connections are used first, in
// the order in which they were opened, and are closed if no call comes soon.
type pool struct {
	owner *pools
	host  host

	size    int // connections and dials
	dialing int
	// fresh is in order of opening.
	fresh []*conn
	// free has the other connections that may take a call. The last is used first, so that those
	// which are not needed fall idle.
	free []*conn
	// reserved has a connection for each call that is about to be sent.
	reserved []*conn

	// growBy is how many dials the next shortage starts.
	growBy    int
	dialledAt time.Time
	failure   error // of the last dial that failed
	failedAt  time.Time
	// unserved says that a connection was asked for, and no call has taken a connection since. misses counts the
	// fresh connections in a row that expired while unserved was set.
	unserved bool
	misses   int
	// closedAt is when the server last closed a connection along with its answer.
	closedAt time.Time

	waiting int
	freed   chan struct{} // wakes one goroutine in connect
	changed chan struct{} // is closed, and replaced, to wake all of them

	health
}

// conn is a connection, and what its pool knows of it.
type conn struct {
	*http.ClientConn

	socket    *socket
	opened    time.Time
	handshake time.Duration // how long the dial took
	// multiplexed says that the connection speaks HTTP/2, and answered that it has carried an answer.
	multiplexed bool
	answered    atomic.Bool

	pool      *pool
	element   *list.Element // in connLimit.byIdleness; nil while the connection is fresh
	calls     int           // reserved or in flight
	listed    bool          // in pool.free
	dropped   bool
	idleSince time.Time
	// maxIdle is how long the server said that it keeps an idle connection, less a margin, or zero.
	maxIdle time.Duration
	// failures counts the calls in a row that the server failed.
	failures int
}

// freshLifetime is how long c waits for its first call. A call that finds it closed pays for a new
// handshake, and after thirty times as long as that takes, the cost is 3% of the rate.
//
// The lifetime grows with each miss, for the sake of a line whose turn comes long after it asked for the connection.
func (c *conn) freshLifetime() time.Duration {
	usual := min(max(30*c.handshake, minFreshLifetime), maxFreshLifetime)
	return min(usual<<(2*min(c.pool.misses, 4)), time.Minute)
}

// usableLocked reports whether c can take one more call.
func (c *conn) usableLocked() bool {
	if c.element == nil && c.Err() != nil { // An unused HTTP/2 connection looks available even when closed.
		return false
	}
	stale := c.maxIdle > 0 && c.calls == 0 && time.Since(c.idleSince) > c.maxIdle
	return !stale && !c.retiredLocked() && c.Available() > 0
}

// nextLocked returns the connection for the next call, or nil. It clears away any that cannot take one.
func (p *pool) nextLocked() *conn {
	for {
		var c *conn
		switch {
		case len(p.fresh) > 0:
			c = p.fresh[0]
		case len(p.free) > 0:
			c = p.free[len(p.free)-1]
		default:
			return nil
		}
		if c.usableLocked() {
			return c
		}
		p.setAsideLocked(c)
	}
}

func (p *pool) reserveLocked() bool {
	for c := p.nextLocked(); c != nil; c = p.nextLocked() {
		if c.Reserve() != nil {
			p.setAsideLocked(c)
			continue
		}
		if c.element == nil {
			p.unlistLocked(c)
			p.listLocked(c)
		}
		p.owner.limit.markBusyLocked(c)
		c.calls++
		p.reserved = append(p.reserved, c)
		p.unserved, p.misses = false, 0
		return true
	}
	return false
}

func (p *pool) releaseLocked(c *conn, u usage, now time.Time) {
	c.calls--
	c.idleSince = now
	switch {
	case c.usableLocked():
		p.listLocked(c)
		if c.calls == 0 {
			p.owner.limit.markIdleLocked(c)
		}
	case c.calls == 0:
		p.dropLocked(c)
		// For a server that closes after each answer, dial ahead if calls come often enough to use it.
		if u.result == served {
			if now.Sub(p.closedAt) < c.freshLifetime() && len(p.fresh) == 0 {
				p.dialLocked()
			}
			p.closedAt = now
		}
	}
	if p.waiting > 0 {
		wakeOne(p.freed)
	}
}

// growLocked dials for a call that found no connection. Each shortage dials twice as many as the one
// before, which reaches any size in a few handshakes. Each connection that expires unused halves that.
func (p *pool) growLocked() {
	connected := p.size - p.dialing
	switch {
	case p.size == 0:
		p.unserved = true
	case p.dialing > 0 && (connected == 0 || time.Since(p.dialledAt) < growthPause):
		return
	case time.Since(p.failedAt) < growthPause:
		return
	}
	n := max(min(p.growBy, connected), 1)
	p.growBy = 2 * n
	for n > 0 && p.dialLocked() {
		n--
	}
}

// dialLocked starts to open one more connection, and reports whether the limits allowed it.
func (p *pool) dialLocked() bool {
	ps := p.owner
	if p.size >= ps.maxPerHost || !ps.limit.admitLocked(p) {
		return false
	}
	p.size++
	p.dialing++
	p.dialledAt = time.Now()
	ps.hosts[p.host] = p // dropLocked may just have forgotten p.
	go func() {
		c, err := dial(ps.ctx, ps.transport, p.host)
		ps.limit.mu.Lock()
		defer ps.limit.mu.Unlock()
		p.dialing--
		if err != nil {
			p.size--
			p.failure, p.failedAt = err, time.Now()
			ps.limit.leaveLocked(nil)
		} else {
			p.addLocked(c)
		}
		if p.dialing == 0 {
			p.wakeAllLocked()
		} else {
			wakeOne(p.freed)
		}
	}()
	return true
}

func (p *pool) addLocked(c *conn) {
	c.pool = p
	p.fresh = append(p.fresh, c)
	if p.owner.ctx.Err() != nil {
		p.dropLocked(c)
		return
	}
	time.AfterFunc(c.freshLifetime(), func() {
		p.owner.limit.mu.Lock()
		defer p.owner.limit.mu.Unlock()
		if c.element != nil || c.dropped {
			return
		}
		if p.unserved {
			p.misses++
		}
		p.growBy /= 2
		p.dropLocked(c)
	})
}

func (p *pool) listLocked(c *conn) {
	if !c.listed {
		c.listed = true
		p.free = append(p.free, c)
	}
}

func (p *pool) unlistLocked(c *conn) {
	isC := func(other *conn) bool { return other == c }
	switch last := len(p.free) - 1; {
	case c.listed && p.free[last] == c:
		p.free[last] = nil
		p.free = p.free[:last]
	case c.listed:
		p.free = slices.DeleteFunc(p.free, isC)
	case c.element == nil:
		p.fresh = slices.DeleteFunc(p.fresh, isC)
	}
	c.listed = false
}

// setAsideLocked stops offering a connection that can take no call now. If it has no call either, it is
// of no more use.
func (p *pool) setAsideLocked(c *conn) {
	if c.calls > 0 {
		p.unlistLocked(c)
		return
	}
	if c.element == nil && !c.retiredLocked() && time.Since(c.opened) < hangUpWindow {
		p.failure, p.failedAt = errors.Join(errHungUp, c.Err()), time.Now()
	}
	p.dropLocked(c)
}

// dropLocked closes c.
func (p *pool) dropLocked(c *conn) {
	if c.dropped {
		return
	}
	c.dropped = true
	p.unlistLocked(c)
	p.size--
	p.owner.limit.leaveLocked(c)
	if p.size == 0 && p.waiting == 0 && p.misses == 0 && len(p.owner.hosts) >= maxHosts {
		delete(p.owner.hosts, p.host)
	}
	go c.Close() // Closing a TLS connection writes to it, which may block.
}

func (p *pool) wakeAllLocked() {
	close(p.changed)
	p.changed = make(chan struct{})
}
