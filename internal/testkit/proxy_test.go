package testkit

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"
)

// connect returns a proxy, and a function that makes both ends of a connection through it.
func connect(t *testing.T) (*Proxy, func() (client, server net.Conn)) {
	listener, err := net.Listen("tcp", Loopback(Port(t)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	p := StartProxy(t, listener.Addr().String())
	return p, func() (client, server net.Conn) {
		client = dial(t, p)
		server, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = server.Close() })
		return client, server
	}
}

func dial(t *testing.T, p *Proxy) net.Conn {
	client, err := net.Dial("tcp", p.Addr())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func send(c net.Conn, text string) { _, _ = io.WriteString(c, text) }

func wantText(t *testing.T, c net.Conn, want string) {
	t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(time.Minute))
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c, got); err != nil || string(got) != want {
		t.Fatalf("read %.20q, not %.20q: %v", got, want, err)
	}
}

func wantSilence(t *testing.T, c net.Conn) {
	t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
	if n, err := c.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %d bytes: %v", n, err)
	}
}

func wantClosed(t *testing.T, c net.Conn) {
	t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(time.Minute))
	if n, err := c.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %d bytes: %v", n, err)
	}
}

func TestStallHoldsOneDirectionUntilMend(t *testing.T) {
	t.Parallel()
	p, open := connect(t)
	client, server := open()
	p.Stall(ToClient)
	send(server, "answer")
	send(client, "request")
	wantText(t, server, "request")
	wantSilence(t, client)
	p.Mend()
	wantText(t, client, "answer")
}

func TestLostDataNeverArrives(t *testing.T) {
	t.Parallel()
	p, open := connect(t)
	client, server := open()
	p.Lose(ToServer)
	send(client, "request")
	_ = client.Close()
	wantClosed(t, server)
}

func TestCutAndAbandonSpareNewConnections(t *testing.T) {
	t.Parallel()
	p, open := connect(t)
	client, server := open()
	p.Cut()
	wantClosed(t, client)
	wantClosed(t, server)

	client, server = open()
	p.Abandon()
	send(server, "answer")
	_ = server.Close()
	wantSilence(t, client)

	client, server = open()
	send(client, "request")
	wantText(t, server, "request")
}

func TestRefuseLastsUntilMend(t *testing.T) {
	t.Parallel()
	p, open := connect(t)
	p.Refuse()
	wantClosed(t, dial(t, p))
	p.Mend()
	client, server := open()
	send(client, "request")
	wantText(t, server, "request")
}

// If each of the 512 reads waited out its own latency, the data would take over four minutes.
func TestLatencyDelaysDataAndDoesNotLimitThroughput(t *testing.T) {
	t.Parallel()
	p, open := connect(t)
	client, server := open()
	p.SetLatency(time.Second)
	data, began := string(make([]byte, 16<<20)), time.Now()
	go func() {
		send(client, data)
		_ = client.Close()
	}()
	wantText(t, server, data[:1])
	if took := time.Since(began); took < time.Second/2 {
		t.Errorf("the first byte took only %v", took)
	}
	wantText(t, server, data[1:])
	wantClosed(t, server)
}

func TestBandwidthIsCapped(t *testing.T) {
	t.Parallel()
	p, open := connect(t)
	client, server := open()
	p.SetBandwidth(1_000_000)
	data, began := string(make([]byte, 300_000)), time.Now()
	go send(client, data)
	wantText(t, server, data)
	if took := time.Since(began); took < 290*time.Millisecond {
		t.Errorf("300 kB took only %v at 1 MB a second", took)
	}
}
