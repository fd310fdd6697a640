//go:build !linux

package testkit

import (
	"net"
	"time"
)

func listenWithArrivalTimes() (net.Listener, error) { return net.Listen("tcp", Loopback(0)) }

func arrivalTime(net.Conn) time.Time { return time.Now() }
