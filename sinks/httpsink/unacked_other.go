//go:build !linux

package httpsink

import "net"

// hasUnackedBytes cannot tell on this system, so a request is taken to have arrived.
func hasUnackedBytes(net.Conn) bool { return false }
