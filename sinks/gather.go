package sinks

import (
	"context"
	"net"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
)

// dialClient opens a connection of net/http's. If it carries many calls at once, their writes are
// gathered.
func dialClient(ctx context.Context, transport *http.Transport, h host) (link, error) {
	var conn gatherConn
	conn.taken.L = &conn.mu
	transport = transport.Clone()
	transport.DialContext = func(ctx context.Context, network, address string) (_ net.Conn, err error) {
		if conn.Conn, err = new(net.Dialer).DialContext(ctx, network, address); err != nil {
			return nil, err
		}
		return &conn, nil
	}
	client, err := transport.NewClientConn(ctx, h.scheme, h.address)
	if err != nil {
		return nil, err
	}
	conn.gathering.Store(client.Available() > 1)
	return client, nil
}

// gatherConn joins writes that follow each other closely. net/http makes two for each HTTP/2 call,
// and the system calls are then a quarter of the work. It takes one writer at a time.
type gatherConn struct {
	net.Conn

	gathering atomic.Bool

	mu             sync.Mutex
	taken          sync.Cond // waiting has been emptied, or err set
	waiting, spare []byte
	flushing       bool
	err            error // of an earlier write
}

// mostGathered is where a writer waits for the network, as it would without gathering.
const mostGathered = 32 << 10

func (c *gatherConn) Write(p []byte) (int, error) {
	if !c.gathering.Load() {
		return c.Conn.Write(p)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.waiting) >= mostGathered && c.err == nil {
		c.taken.Wait()
	}
	if c.err != nil {
		return 0, c.err
	}
	if c.waiting = append(c.waiting, p...); !c.flushing {
		c.flushing = true
		go c.flush()
	}
	return len(p), nil
}

func (c *gatherConn) flush() {
	runtime.Gosched() // Calls that are ready to write get their turn first.
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.waiting) > 0 && c.err == nil {
		c.waiting, c.spare = c.spare[:0], c.waiting
		c.taken.Signal()
		c.mu.Unlock()
		_, err := c.Conn.Write(c.spare)
		c.mu.Lock()
		c.err = err
	}
	c.flushing = false
	c.taken.Signal()
}
