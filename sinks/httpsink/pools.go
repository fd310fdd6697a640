package httpsink

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"
)

const (
	// A sweep closes the connections that have been idle since the sweep before.
	sweepEvery = 45 * time.Second
	// Past maxHosts, each new host closes an idle connection.
	maxHosts = 1024
	// recheckEvery is how often a goroutine that waits for a connection looks again unprompted.
	recheckEvery = 250 * time.Millisecond
	// A failed dial is also the answer to whoever asks for a connection within failureShared.
	failureShared = 50 * time.Millisecond
)

// pools holds one sender's connections, in a pool for each host. A call goes through reserve, claim
// and release. If reserve finds nothing, connect waits for a connection. limit.mu guards all of it.
type pools struct {
	ctx        context.Context
	transport  *http.Transport
	limit      *connLimit
	maxPerHost int

	hosts   map[host]*pool
	sweeper *time.Timer // nil while there are no hosts
}

// reserve sets a connection to h aside for claim, if one is free.
func (ps *pools) reserve(h host) bool {
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	p := ps.hosts[h]
	return p != nil && p.reserveLocked()
}

// claim returns a connection that reserve set aside, or nil. release must follow.
func (ps *pools) claim(h host) *conn {
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	p := ps.hosts[h]
	if p == nil || len(p.reserved) == 0 {
		return nil
	}
	c := p.reserved[len(p.reserved)-1]
	p.reserved = p.reserved[:len(p.reserved)-1]
	return c
}

// release ends a call's use of c. If the server did not read the call, it returns the host's streak of unread
// calls.
func (ps *pools) release(c *conn, u usage) streak {
	now := time.Now()
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	c.pool.learnLocked(c, u, now)
	c.pool.releaseLocked(c, u, now)
	return c.pool.unread
}

// connect waits until a connection to h is free. It fails only if dialling fails and h has no
// connection at all.
func (ps *pools) connect(ctx context.Context, h host) error {
	since := time.Now().Add(-failureShared)
	recheck := time.NewTicker(recheckEvery)
	defer recheck.Stop()
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	p := ps.poolLocked(h)
	p.waiting++
	defer func() { p.waiting-- }()
	for p.nextLocked() == nil {
		if err := errors.Join(ctx.Err(), ps.ctx.Err()); err != nil {
			return err
		}
		if p.size == 0 && p.failedAt.After(since) {
			return p.failure
		}
		p.growLocked()
		var room chan struct{}
		if p.size == 0 {
			room = ps.limit.room
		}
		changed := p.changed
		ps.limit.mu.Unlock()
		select {
		case <-p.freed:
		case <-changed:
		case <-room:
		case <-recheck.C:
		case <-ctx.Done():
		}
		ps.limit.mu.Lock()
	}
	return nil
}

func (ps *pools) poolLocked(h host) *pool {
	if p := ps.hosts[h]; p != nil {
		return p
	}
	p := &pool{owner: ps, host: h, freed: make(chan struct{}, 1), changed: make(chan struct{})}
	if len(ps.hosts) >= maxHosts {
		ps.limit.closeIdlestLocked(p)
	}
	if ps.sweeper == nil && ps.ctx.Err() == nil {
		ps.sweeper = time.AfterFunc(sweepEvery, func() { ps.sweep(time.Now()) })
	}
	ps.hosts[h] = p
	return p
}

// sweep closes the connections that have been idle for long, and forgets hosts that have none.
func (ps *pools) sweep(now time.Time) {
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	for h, p := range ps.hosts {
		for _, c := range slices.Clone(p.free) {
			if c.calls == 0 && now.Sub(c.idleSince) >= sweepEvery {
				p.dropLocked(c)
			}
		}
		if p.size == 0 && p.waiting == 0 && now.Sub(p.dialledAt) >= sweepEvery {
			delete(ps.hosts, h)
		}
	}
	if len(ps.hosts) > 0 && ps.ctx.Err() == nil {
		ps.sweeper.Reset(sweepEvery)
	} else {
		ps.sweeper = nil
	}
}

// close is called once ctx has ended and no call is in flight.
func (ps *pools) close() {
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	if ps.sweeper != nil {
		ps.sweeper.Stop()
	}
	for _, p := range ps.hosts {
		for _, c := range slices.Concat(p.fresh, p.free, p.reserved) {
			p.dropLocked(c)
		}
		p.wakeAllLocked()
	}
}
