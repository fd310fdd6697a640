package httpsink

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// hasUnackedBytes reports whether the peer has yet to acknowledge some of what was written to c.
func hasUnackedBytes(c net.Conn) (unacked bool) {
	tcp, ok := c.(syscall.Conn)
	if !ok {
		return false
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // It fails only if c is closed.
			n, err := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
			unacked = err == nil && n > 0
		})
	}
	return unacked
}
