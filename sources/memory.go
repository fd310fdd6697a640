package sources

import (
	"sync"

	"github.com/nats-io/nats.go"
)

const (
	// maxWindowBytes is the most that one Reader holds without an ack.
	maxWindowBytes = 32 << 20
	// A Reader may hold two thirds of what the others leave of sharedWindowBytes. That keeps room for a
	// route that becomes busy later, and busy routes tend to equal windows.
	sharedWindowBytes = 48 << 20
	// reservedWindowBytes is divided equally. A Reader can have its part whatever the others hold.
	reservedWindowBytes = 16 << 20

	// inTransitBytes bounds what all the pulls on a connection ask for, apart from minPullBytes each.
	// It is far below the 64 MiB at which a server drops a slow client, and lease renewals that queue
	// behind it on the connection still arrive in time.
	inTransitBytes = 8 << 20
	minPullBytes   = 32 << 10
	maxPullBytes   = inTransitBytes / 4
)

// memoryPool divides memory between the JetStream Readers of one connection, which is one worker's.
// Together they hold at most sharedWindowBytes plus reservedWindowBytes, and one message more each.
type memoryPool struct {
	conn *nats.Conn

	mu      sync.Mutex
	readers int // changes only with pools.mu held too
	usage
}

// usage is a number of bytes of messages.
type usage struct {
	held      int // received, and not yet finished
	inTransit int // asked for, and expected to come
}

var pools = struct {
	mu     sync.Mutex
	byConn map[*nats.Conn]*memoryPool
}{byConn: map[*nats.Conn]*memoryPool{}}

// memoryShare is one Reader's part of a memoryPool. It is not safe for concurrent use.
type memoryShare struct {
	pool *memoryPool // nil after leave
	usage
}

// joinPool adds a Reader to its connection's pool.
func joinPool(conn *nats.Conn) memoryShare {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	p := pools.byConn[conn]
	if p == nil {
		p = &memoryPool{conn: conn}
		pools.byConn[conn] = p
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.readers++
	return memoryShare{pool: p}
}

// report records what the Reader uses now. It returns how many bytes the Reader may hold, and the
// most that its next pull may ask for.
func (s *memoryShare) report(now usage) (window, pull int) {
	p := s.pool
	if p == nil {
		return 0, minPullBytes
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.held += now.held - s.held
	p.inTransit += now.inTransit - s.inTransit
	s.usage = now
	free := sharedWindowBytes - p.held - p.inTransit
	window = min(max((now.held+free)*2/3, reservedWindowBytes/p.readers), maxWindowBytes)
	return window, max((inTransitBytes-p.inTransit)/4, minPullBytes)
}

// leave gives the share back. A second call does nothing.
func (s *memoryShare) leave() {
	p := s.pool
	if p == nil {
		return
	}
	s.report(usage{})
	s.pool = nil
	pools.mu.Lock()
	defer pools.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.readers--
	if p.readers == 0 {
		delete(pools.byConn, p.conn)
	}
}
