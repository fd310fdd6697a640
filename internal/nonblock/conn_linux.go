package nonblock

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
)

// Wrap returns a connection that behaves as c does. It changes only TCP connections.
func Wrap(c net.Conn) net.Conn {
	if tcp, ok := c.(*net.TCPConn); ok && runtime.GOMAXPROCS(0) > 1 {
		if raw, err := tcp.SyscallConn(); err == nil {
			return &conn{tcp, raw}
		}
	}
	return c
}

type conn struct {
	*net.TCPConn

	raw syscall.RawConn
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := Read(c.raw, p)
	if err == nil && n == 0 && len(p) > 0 {
		return 0, io.EOF
	}
	return n, c.opError("read", err)
}

func (c *conn) Write(p []byte) (int, error) {
	n, err := write(c.raw, p)
	return n, c.opError("write", err)
}

// opError returns the error that package net gives for the same failure, or nil.
func (c *conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	if waiting, ok := errors.AsType[*net.OpError](err); ok {
		err = waiting.Err
	} else {
		err = os.NewSyscallError(op, err)
	}
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
