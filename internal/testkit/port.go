package testkit

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"syscall"
	"testing"
)

// Linux, macOS and Windows give out only higher ports by themselves.
const lowestPort, highestPort = 20000, 32767

// ReservePort returns a loopback TCP port that stays free until the reservation is closed, even
// while the server that uses the port is stopped. The system does not give the port to another
// socket, and other tests pass it over because the reservation holds the UDP port of the same number.
func ReservePort() (port int, reservation io.Closer, err error) {
	for range 100 {
		port = lowestPort + rand.IntN(highestPort-lowestPort+1)
		address := Loopback(port)
		if reservation, err = net.ListenPacket("udp", address); err != nil {
			continue
		}
		if err = TryListening(address); err == nil {
			return port, reservation, nil
		}
		_ = reservation.Close()
	}
	return 0, nil, fmt.Errorf("reserving a port: %w", err)
}

// TryListening fails if a TCP port is in use.
func TryListening(address string) error {
	// A process that started now would hold a copy of the socket for a moment, and keep the port's server out.
	// Other systems' package net takes this lock itself, so it must not be held there.
	if runtime.GOOS == "linux" {
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
	}
	probe, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	return probe.Close()
}

// Port reserves a port until the test ends.
func Port(t testing.TB) int {
	t.Helper()
	port, reservation, err := ReservePort()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = reservation.Close() })
	return port
}

// Loopback returns the address of a port on this machine.
func Loopback(port int) string { return fmt.Sprint("127.0.0.1:", port) }
