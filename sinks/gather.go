package sinks

import (
	"context"
	"net"
	"net/http"
	"runtime"
	"sync"
	"time"
)

// gatherConn joins writes that follow each other closely. net/http makes two for each HTTP/2 call,
// and the system calls are then a quarter of the work. It takes one writer at a time.
type gatherConn struct {
	net.Conn

	mu             sync.Mutex
	taken          sync.Cond // waiting has been emptied, or err set
	waiting, spare []byte
	gathering      bool
	flushing       bool
	err            error // of an earlier write
}

func newGatherConn() *gatherConn {
	c := &gatherConn{}
	c.taken.L = &c.mu
	return c
}

// dial opens a connection of net/http's over c. If that carries many calls at once, c gathers.
func (c *gatherConn) dial(ctx context.Context, transport *http.Transport, h host) (link, error) {
	transport = transport.Clone()
	transport.DialContext = func(ctx context.Context, network, address string) (_ net.Conn, err error) {
		if c.Conn, err = new(net.Dialer).DialContext(ctx, network, address); err != nil {
			return nil, err
		}
		return c, nil
	}
	client, err := transport.NewClientConn(ctx, h.scheme, h.address)
	if err != nil {
		return nil, err
	}
	c.gather(client.Available() > 1)
	return client, nil
}

func (c *gatherConn) gather(on bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.gathering = on
}

// SetWriteDeadline ends gathering. TLS sets one for its last alert, and hangs up straight after that.
func (c *gatherConn) SetWriteDeadline(t time.Time) error {
	c.gather(false)
	return c.Conn.SetWriteDeadline(t)
}

// mostGathered is where a writer waits for the network, as it would without gathering.
const mostGathered = 32 << 10

func (c *gatherConn) Write(p []byte) (int, error) {
	c.mu.Lock()
	if !c.gathering && !c.flushing {
		c.mu.Unlock()
		return c.Conn.Write(p)
	}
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
