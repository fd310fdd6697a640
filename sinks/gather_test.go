package sinks

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

func gatheringPipe() (*gatherConn, net.Conn) {
	near, far := net.Pipe()
	c := newGatherConn()
	c.Conn, c.gathering = near, true
	return c, far
}

func TestGatheredWritesKeepTheirOrderAndWaitForASlowReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const writes, size = 500, 1000
		c, far := gatheringPipe()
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
		if n := written.Load(); n < mostGathered || n > 2*(mostGathered+size) {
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

func TestAGatheredWriteThatFailsEndsTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, far := gatheringPipe()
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

func TestOnlyHTTP2IsGatheredAndOnlyUntilItCloses(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		s := newSite(t, func(http.ResponseWriter, *http.Request) {})
		s.EnableHTTP2 = http2
		s.StartTLS()
		c := newGatherConn()
		gathering := func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			return c.gathering
		}
		client, err := c.dial(t.Context(), s.Client().Transport.(*http.Transport), host{"https", s.Listener.Addr().String()})
		if err != nil {
			t.Fatal(err)
		}
		equal(t, "gathering", gathering(), http2)
		_ = client.Close()
		equal(t, "gathering once closed", gathering(), false)
	}
}
