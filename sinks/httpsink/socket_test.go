package httpsink

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

func coalescingPipe() (*socket, net.Conn) {
	near, far := net.Pipe()
	c := newSocket()
	c.Conn, c.coalescing = near, true
	return c, far
}

func TestCoalescedWritesKeepTheirOrderAndWaitForASlowReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const writes, size = 500, 1000
		c, far := coalescingPipe()
		var want []byte
		for i := range writes {
			want = append(want, bytes.Repeat([]byte{byte(i)}, size)...)
		}
		var written atomic.Int64
		go func() {
			for i := range writes {
				n, _ := c.Write(want[i*size:][:size])
				written.Add(int64(n))
			}
		}()
		synctest.Wait()
		if n := written.Load(); n < maxPending || n > 2*(maxPending+size) {
			t.Errorf("%d bytes were taken while none was read", n)
		}
		got := make([]byte, len(want))
		if n, _ := far.Read(got); n == 0 {
			t.Fatal("nothing came")
		} else if _, err := io.ReadFull(far, got[n:]); err != nil || !bytes.Equal(got, want) {
			t.Errorf("the bytes differ: %v", err)
		}
	})
}

func TestACoalescedWriteThatFailsEndsTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, far := coalescingPipe()
		failed := make(chan error)
		go func() {
			var err error
			for err == nil {
				_, err = c.Write(make([]byte, 1000))
			}
			failed <- err
		}()
		synctest.Wait()
		_ = far.Close()
		if err := <-failed; !errors.Is(err, io.ErrClosedPipe) {
			t.Errorf("got %v", err)
		}
	})
}

func TestOnlyHTTP2IsCoalescedAndOnlyUntilItCloses(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		s := newSite(t, func(http.ResponseWriter, *http.Request) {})
		s.EnableHTTP2 = http2
		transport, err := newTransport(s.private(t))
		natstest.Must(t, err)
		s.StartTLS()
		client, err := dial(t.Context(), transport, host{"https", s.Listener.Addr().String()})
		natstest.Must(t, err)
		c := client.socket
		_, aboveTLS := c.Conn.(*tls.Conn)
		sinktest.Equal(t, "above TLS", aboveTLS, http2)
		coalescing := func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			return c.coalescing
		}
		sinktest.Equal(t, "coalescing", coalescing(), http2)
		_ = client.Close()
		sinktest.Equal(t, "coalescing once closed", coalescing(), false)
	}
}
