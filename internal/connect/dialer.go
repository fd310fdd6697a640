package connect

import (
	"math/rand/v2"
	"net"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/nonblock"
)

// dialer opens a worker's sockets to NATS, through package nonblock.
type dialer struct{}

// Dial tries a host's addresses in random order, as the NATS client's own dialer does. They share one timeout,
// since the client holds its lock while it dials.
func (dialer) Dial(network, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	ips, err := net.LookupHost(host)
	if err != nil {
		ips = []string{host} // An empty host means this machine. For any other, the dial gives the error.
	}
	for _, i := range rand.Perm(len(ips)) {
		var conn net.Conn
		conn, err = net.DialTimeout(network, net.JoinHostPort(ips[i], port), nats.DefaultTimeout/time.Duration(len(ips)))
		if err == nil {
			return nonblock.Wrap(conn), nil
		}
	}
	return nil, err
}
