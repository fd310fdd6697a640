package nonblock

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/nettest"
)

// pair returns the two ends of a TCP connection.
func pair() (near, far net.Conn, err error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	defer l.Close()
	if near, err = net.Dial("tcp", l.Addr().String()); err != nil {
		return nil, nil, err
	}
	far, err = l.Accept()
	return near, far, err
}

func TestItIsAConn(t *testing.T) {
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		near, far, err := pair()
		return Wrap(near), Wrap(far), func() { _ = errors.Join(near.Close(), far.Close()) }, err
	})
}

// The sink and the NATS client tell faults apart by these errors.
func TestErrorsAreThoseOfPackageNet(t *testing.T) {
	reset := func(_, far net.Conn) error { return errors.Join(far.(*net.TCPConn).SetLinger(0), far.Close()) }
	faults := map[string]func(near, far net.Conn) error{
		"closed here":  func(near, _ net.Conn) error { return near.Close() },
		"closed there": func(_, far net.Conn) error { return far.Close() },
		"reset":        reset,
		"deadline":     func(near, _ net.Conn) error { return near.SetDeadline(time.Unix(1, 0)) },
	}
	for name, fault := range faults {
		// after returns the errors of a read, and then of writes, with no addresses in them.
		after := func(wrap func(net.Conn) net.Conn) string {
			near, far, err := pair()
			if err != nil {
				t.Fatal(err)
			}
			defer near.Close()
			defer far.Close()
			c := wrap(near)
			if err := fault(c, far); err != nil {
				t.Fatal(err)
			}
			_, readErr := c.Read(make([]byte, 1))
			var writeErr error
			for writeErr == nil {
				_, writeErr = io.WriteString(c, "x")
			}
			return strings.NewReplacer(near.LocalAddr().String(), "near", far.LocalAddr().String(), "far").
				Replace(errors.Join(readErr, writeErr).Error())
		}
		if got, want := after(Wrap), after(func(c net.Conn) net.Conn { return c }); got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}
