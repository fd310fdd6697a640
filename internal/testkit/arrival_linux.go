package testkit

import (
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// listenWithArrivalTimes listens for connections that arrivalTime can be asked about.
func listenWithArrivalTimes() (net.Listener, error) {
	// Accepted sockets inherit the option.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		failure := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1) })
		return cmp.Or(failure, err)
	}}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp", Loopback(0))
	return stampedListener{listener}, err
}

// arrivalTime returns when the kernel received the data that was last read from c.
func arrivalTime(c net.Conn) time.Time { return time.Unix(0, c.(*stampedConn).received.Load()) }

type stampedListener struct{ net.Listener }

func (l stampedListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	raw, err := c.(*net.TCPConn).SyscallConn()
	return &stampedConn{Conn: c, raw: raw}, err
}

type stampedConn struct {
	net.Conn
	raw      syscall.RawConn
	received atomic.Int64 // in Unix nanoseconds
}

func (c *stampedConn) Read(p []byte) (n int, err error) {
	var control [64]byte
	var size int
	failure := c.raw.Read(func(fd uintptr) bool {
		n, size, _, _, err = unix.Recvmsg(int(fd), p, control[:], 0)
		return err != unix.EAGAIN //nolint:errorlint // A bare errno.
	})
	if err = cmp.Or(failure, err); err != nil {
		return 0, err
	}
	if n == 0 {
		return 0, io.EOF
	}
	// The kernel turns its stamps on in the background, so the very first data may have none.
	stamp := unix.NsecToTimespec(time.Now().UnixNano())
	if size > 0 {
		_, err = binary.Decode(control[unix.CmsgLen(0):size], binary.NativeEndian, &stamp)
	}
	c.received.Store(stamp.Nano())
	return n, err
}
