package testkit

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Direction says which half of a connection a fault applies to.
type Direction int

// The directions of a connection.
const (
	ToServer Direction = 1 << iota
	ToClient
	Both = ToServer | ToClient
)

// Proxy carries TCP connections to one server, and damages them on request. A fault applies to
// present and later connections, unless its method says otherwise. All methods are safe for
// concurrent use.
type Proxy struct {
	listener net.Listener
	server   string
	serving  sync.WaitGroup

	mu         sync.Mutex
	conditions conditions
	changed    chan struct{} // closed and replaced when conditions change
	conns      map[*proxyConn]struct{}
}

type conditions struct {
	refusing       bool
	stalled, lossy Direction
	latency        time.Duration
	bandwidth      int
}

type proxyConn struct {
	cut       context.CancelFunc
	abandoned atomic.Bool
}

// StartProxy starts a proxy for the server at an address such as "127.0.0.1:4222". The proxy closes
// its connections when the test ends.
func StartProxy(t testing.TB, server string) *Proxy {
	t.Helper()
	p, err := NewProxy(server)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

// NewProxy is StartProxy outside a test. The caller must close the proxy.
func NewProxy(server string) (*Proxy, error) {
	listener, err := net.Listen("tcp", Loopback(0))
	if err != nil {
		return nil, err
	}
	p := &Proxy{listener: listener, server: server, changed: make(chan struct{}), conns: map[*proxyConn]struct{}{}}
	p.serving.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			p.serving.Go(func() { p.serve(client) })
		}
	})
	return p, nil
}

// Close ends the proxy and its connections.
func (p *Proxy) Close() {
	_ = p.listener.Close()
	p.Refuse()
	p.serving.Wait()
}

// Addr returns the address that clients connect to.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Cut closes the present connections, and discards what they still hold. New connections work.
func (p *Proxy) Cut() {
	p.forEachConn(func(c *proxyConn) { c.cut() })
}

// Abandon makes the present connections carry nothing ever again, and tells neither end, as when a
// firewall forgets them. New connections work.
func (p *Proxy) Abandon() {
	p.forEachConn(func(c *proxyConn) { c.abandoned.Store(true) })
}

// Refuse closes the present connections, and every new connection until Mend.
func (p *Proxy) Refuse() {
	p.change(func(c *conditions) { c.refusing = true })
	p.Cut()
}

// Stall holds up data until Mend, and tells neither end. The data then arrives late and whole.
func (p *Proxy) Stall(d Direction) { p.change(func(c *conditions) { c.stalled |= d }) }

// Lose discards data until Mend. That leaves a hole in the stream, so call Cut before Mend.
func (p *Proxy) Lose(d Direction) { p.change(func(c *conditions) { c.lossy |= d }) }

// Mend ends Refuse, Stall and Lose. Latency and bandwidth stay as they are.
func (p *Proxy) Mend() {
	p.change(func(c *conditions) { c.refusing, c.stalled, c.lossy = false, 0, 0 })
}

// SetLatency adds time to each round trip, half in each direction. It does not limit throughput.
func (p *Proxy) SetLatency(roundTrip time.Duration) {
	p.change(func(c *conditions) { c.latency = roundTrip })
}

// SetBandwidth caps each direction of each connection. Zero removes the cap.
func (p *Proxy) SetBandwidth(bytesPerSecond int) {
	p.change(func(c *conditions) { c.bandwidth = bytesPerSecond })
}

func (p *Proxy) change(apply func(*conditions)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	apply(&p.conditions)
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *Proxy) current() (conditions, <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.conditions, p.changed
}

func (p *Proxy) forEachConn(do func(*proxyConn)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.conns {
		do(c)
	}
}

func (p *Proxy) serve(client net.Conn) {
	ctx, cut := context.WithCancel(context.Background())
	defer cut()
	context.AfterFunc(ctx, func() { _ = client.Close() })
	c := &proxyConn{cut: cut}
	p.mu.Lock()
	p.conns[c] = struct{}{}
	refusing := p.conditions.refusing
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.conns, c)
	}()
	if refusing {
		return
	}
	server, err := new(net.Dialer).DialContext(ctx, "tcp", p.server)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	var directions sync.WaitGroup
	directions.Go(func() { p.carry(ctx, c, ToServer, client, server) })
	p.carry(ctx, c, ToClient, server, client)
	directions.Wait()
}

// packet is the data of one read, on its way through the added latency.
type packet struct {
	data []byte
	due  time.Time
}

// carry copies one direction of a connection. When the sender closes, carry delivers what is still
// on its way, and then cuts the connection.
func (p *Proxy) carry(ctx context.Context, c *proxyConn, d Direction, from, to net.Conn) {
	// A failed write needs no handling, because the read from the same socket fails too.
	delayed := make(chan packet, 1024)
	var onTheWay sync.WaitGroup
	go func() {
		for packet := range delayed {
			if sleepUntil(ctx, packet.due) {
				_, _ = to.Write(packet.data)
			}
			onTheWay.Done()
		}
	}()
	defer c.cut()
	defer onTheWay.Wait()
	defer close(delayed)

	var wireFree time.Time // when the bandwidth has let all earlier data through
	for buffer := make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		now := p.awaitUnstalled(ctx, d)
		if c.abandoned.Load() {
			<-ctx.Done()
		}
		if err != nil || ctx.Err() != nil {
			return
		}
		if now.bandwidth > 0 {
			// A little credit makes up for a sleep that ended late.
			if earliest := time.Now().Add(-5 * time.Millisecond); wireFree.Before(earliest) {
				wireFree = earliest
			}
			wireFree = wireFree.Add(time.Duration(n) * time.Second / time.Duration(now.bandwidth))
			sleepUntil(ctx, wireFree)
		}
		switch {
		case now.lossy&d != 0:
		case now.latency > 0:
			onTheWay.Add(1)
			delayed <- packet{bytes.Clone(buffer[:n]), time.Now().Add(now.latency / 2)}
		default:
			onTheWay.Wait() // Data that was delayed goes first.
			_, _ = to.Write(buffer[:n])
		}
	}
}

// awaitUnstalled returns the conditions once a direction may flow, or ctx has ended.
func (p *Proxy) awaitUnstalled(ctx context.Context, d Direction) conditions {
	for {
		now, changed := p.current()
		if now.stalled&d == 0 {
			return now
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return now
		}
	}
}

// sleepUntil reports whether the time came before ctx ended.
func sleepUntil(ctx context.Context, at time.Time) bool {
	if wait := time.Until(at); wait > 0 {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
