//go:build !linux

package nonblock

import "net"

// Wrap returns c.
func Wrap(c net.Conn) net.Conn { return c }
