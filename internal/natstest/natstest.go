// Package natstest starts real NATS servers on loopback for tests.
package natstest

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/testkit"
)

// Timeout bounds every wait in a test. It is long, because a slow machine is no fault.
const Timeout = 45 * time.Second

// Server is a NATS server with JetStream that lives as long as its test.
type Server struct {
	*server.Server

	t       testing.TB
	options *server.Options
	// With BinaryVariable set, these stand in for the embedded Server.
	binary  string
	process *testkit.Process
}

// Start starts a server on a free port. Each change is applied to its options first.
func Start(t testing.TB, changes ...func(*server.Options)) *Server {
	t.Helper()
	if os.Getenv(BinaryVariable) != "" {
		if len(changes) > 0 {
			t.Skipf("it sets options of the linked server, and %s names another", BinaryVariable)
		}
		return StartWithFile(t, "")
	}
	s := &Server{t: t, options: &server.Options{
		Host: "127.0.0.1", Port: testkit.Port(t), JetStream: true, StoreDir: t.TempDir(), NoSigs: true,
	}}
	for _, change := range changes {
		change(s.options)
	}
	s.Resume()
	s.options.Port = s.Addr().(*net.TCPAddr).Port
	t.Cleanup(s.Stop)
	return s
}

// StartCluster starts three servers as one cluster, and waits until JetStream has a leader.
func StartCluster(t testing.TB) []*Server {
	t.Helper()
	return StartClusterOf(t, 3)
}

// StartClusterOf is StartCluster with another number of servers, and changes to their options.
func StartClusterOf(t testing.TB, size int, changes ...func(*server.Options)) []*Server {
	t.Helper()
	var ports []int
	var routes []*url.URL
	for i := range size {
		ports = append(ports, testkit.Port(t))
		routes = append(routes, &url.URL{Scheme: "nats", Host: fmt.Sprint("127.0.0.1:", ports[i])})
	}
	var servers []*Server
	for i, port := range ports {
		servers = append(servers, Start(t, func(o *server.Options) {
			o.ServerName, o.Routes = fmt.Sprint("n", i), routes
			o.Cluster = server.ClusterOpts{Name: "test", Host: "127.0.0.1", Port: port}
			for _, change := range changes {
				change(o)
			}
		}))
	}
	Until(t, "a JetStream leader", func() bool {
		for _, s := range servers {
			if s.JetStreamIsLeader() && len(s.JetStreamClusterPeers()) == len(servers) {
				return true
			}
		}
		return false
	})
	return servers
}

// Stop shuts the server down and keeps its store.
func (s *Server) Stop() {
	if s.binary != "" {
		s.stopProcess()
		return
	}
	s.Shutdown()
	s.WaitForShutdown()
}

// Resume starts a stopped server again, on the same port and store.
func (s *Server) Resume() {
	s.t.Helper()
	if s.binary != "" {
		s.startProcess()
		return
	}
	// A process that another test was starting may still have a copy of the last listener.
	for _, port := range []int{s.options.Port, s.options.Cluster.Port} {
		Until(s.t, "a free port", func() bool { return port <= 0 || testkit.TryListening(testkit.Loopback(port)) == nil })
	}
	var err error
	s.Server, err = server.NewServer(s.options.Clone())
	Must(s.t, err)
	s.Start()
	if !s.ReadyForConnections(Timeout) {
		s.t.Fatal("the NATS server did not start")
	}
}

// Connect returns a client that reconnects as a worker's does: for ever, and with no buffer.
func (s *Server) Connect(options ...nats.Option) (*nats.Conn, jetstream.JetStream) {
	s.t.Helper()
	options = append([]nats.Option{
		nats.MaxReconnects(-1), nats.ReconnectWait(50 * time.Millisecond), nats.ReconnectBufSize(-1),
		nats.Timeout(Timeout),
	}, options...)
	nc, err := nats.Connect(s.ClientURL(), options...)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(nc.Close)
	js, err := jetstream.New(nc)
	if err != nil {
		s.t.Fatal(err)
	}
	return nc, js
}

// Must ends the test unless all errs are nil.
func Must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Until fails the test unless ok becomes true within Timeout. It asks less often if ok is slow, so
// that waiting does not take the CPU from what is being waited for.
func Until(t testing.TB, what string, ok func() bool) {
	t.Helper()
	end := time.Now().Add(Timeout)
	for asked := time.Now(); !ok(); asked = time.Now() {
		if asked.After(end) {
			t.Fatalf("waited %v for %s", Timeout, what)
		}
		time.Sleep(min(max(4*time.Since(asked), 10*time.Millisecond), 100*time.Millisecond))
	}
}
