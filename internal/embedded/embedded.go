// Package embedded runs a NATS server inside the process, for a file that names no other server.
//
// Only one server at a time uses a data folder, which it locks. A worker calls [Start], and then
// [Server.KeepWritable] so that the server outlasts a full disk. A command joins the worker's server
// if there is one, and otherwise calls [StartPrivate].
package embedded

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
)

// Server is a running server. It ignores signals: its owner calls Stop, after closing its clients.
type Server struct {
	config  config.Embedded
	options *server.Options
	log     *zap.Logger
	folder  *folder
	// unopenedAtStart counts the streams that were already unusable when the process started.
	unopenedAtStart int

	current atomic.Pointer[instance]
	problem atomic.Pointer[error]
	stop    sync.Once
	stopped chan struct{}
}

// Start starts the server that a worker uses, and notes its address in the data folder for commands.
// It returns a *LockedError if another process has the folder, and asks a command to give way.
func Start(cfg config.Embedded, domain string, log *zap.Logger) (*Server, error) {
	address, err := net.ResolveTCPAddr("tcp", cfg.Listen)
	if err != nil {
		return nil, fmt.Errorf("embedded.listen is not an address of this machine: %w", err)
	}
	if !address.IP.IsLoopback() && cfg.Token == "" {
		return nil, fmt.Errorf("the embedded server would be open to anyone on %s: set embedded.token, or listen on 127.0.0.1", cfg.Listen)
	}
	options := &server.Options{Port: address.Port, JetStreamDomain: domain}
	if address.IP != nil {
		options.Host = address.IP.String()
	}
	if options.Port == 0 {
		options.Port = server.RANDOM_PORT
	}
	s, err := start(cfg, options, log)
	wanted := filepath.Join(cfg.DataDir, wantedFile)
	if locked, ok := errors.AsType[*LockedError](err); ok && locked.Worker == nil {
		_ = os.WriteFile(wanted, []byte("a worker is waiting\n"), 0o600) // If this fails, the worker waits for the command to end.
	}
	if err != nil {
		return nil, err
	}
	_ = os.Remove(wanted)
	s.options.Port = s.address().Port // A restart must keep a port that the system chose.
	s.unopenedAtStart = s.current.Load().unopenedStreams()
	if err := s.announce(); err != nil {
		s.Stop()
		return nil, err
	}
	return s, nil
}

func start(cfg config.Embedded, options *server.Options, log *zap.Logger) (*Server, error) {
	folder, err := lockFolder(cfg.DataDir)
	if err != nil {
		return nil, err
	}
	first, err := startInstance(cfg, options, log)
	if err != nil {
		folder.unlock()
		return nil, err
	}
	s := &Server{config: cfg, options: options, log: log, folder: folder, stopped: make(chan struct{})}
	s.current.Store(first)
	return s, nil
}

// announce tells commands where the server listens.
func (s *Server) announce() error {
	return s.folder.writeAddress(Address{URL: s.URL(), ServerID: s.current.Load().ID()})
}

func (s *Server) address() *net.TCPAddr { return s.current.Load().address }

// URL is where clients on this machine reach a server that listens.
func (s *Server) URL() string {
	address := s.address()
	host := address.IP.String()
	if address.IP.IsUnspecified() {
		host = "127.0.0.1"
	}
	return "nats://" + net.JoinHostPort(host, strconv.Itoa(address.Port))
}

// ClientOptions connect a client of this process, with no socket.
func (s *Server) ClientOptions() []nats.Option {
	return []nats.Option{nats.InProcessServer(dialer{s}), nats.Token(s.config.Token)}
}

// Stop writes everything to disk and frees the data folder.
func (s *Server) Stop() {
	s.stop.Do(func() {
		close(s.stopped)
		s.current.Load().stop()
		s.folder.unlock()
	})
}
