package embedded

import (
	"errors"
	"net"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
)

// giveWayAfter is how long a command may keep the folder from a worker. Most commands end sooner.
const giveWayAfter = 3 * time.Second

// StartPrivate starts a server with no listener, for a command that found no worker running. The
// server gives way to a worker that wants the folder, and its clients then reconnect to that
// worker's. It returns a *LockedError if another process has the folder, or a worker is next.
func StartPrivate(cfg config.Embedded, domain string) (*Server, error) {
	if Wanted(cfg.DataDir) {
		return nil, &LockedError{Dir: cfg.DataDir}
	}
	s, err := start(cfg, &server.Options{DontListen: true, JetStreamDomain: domain}, zap.NewNop())
	if err == nil {
		go s.giveWay()
	}
	return s, err
}

// giveWay stops the server once a worker has wanted the folder for giveWayAfter.
func (s *Server) giveWay() {
	for unwanted := time.Now(); time.Since(unwanted) < giveWayAfter; {
		select {
		case <-s.stopped:
			return
		case <-time.After(100 * time.Millisecond):
		}
		if !Wanted(s.folder.dir) {
			unwanted = time.Now()
		}
	}
	s.Stop()
}

// dialer connects to a server of this process or, once that has stopped, to the worker that now
// has the data folder.
type dialer struct{ *Server }

func (d dialer) InProcessConn() (net.Conn, error) {
	select {
	case <-d.stopped:
	default:
		return d.current.Load().InProcessConn()
	}
	worker := d.folder.readAddress()
	if worker == nil {
		return nil, errors.New("no worker has the data folder yet")
	}
	return net.DialTimeout("tcp", strings.TrimPrefix(worker.URL, "nats://"), time.Second)
}
