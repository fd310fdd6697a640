package embedded

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
)

// instance is one start of nats-server. A Server gets a new instance each time it is repaired.
type instance struct {
	*server.Server

	log *serverLog
	// address is nil for a server that does not listen.
	address *net.TCPAddr
}

// startInstance returns once the server takes connections. The caller has locked the data folder.
func startInstance(cfg config.Embedded, options *server.Options, log *zap.Logger) (*instance, error) {
	options = options.Clone()
	options.ServerName = "shaper"
	options.NoSigs = true
	options.Authorization = cfg.Token
	options.JetStream, options.StoreDir = true, cfg.DataDir
	options.SyncInterval, options.SyncAlways = cfg.Sync, cfg.SyncAlways
	ns, err := server.NewServer(options)
	if err != nil {
		return nil, fmt.Errorf("the embedded server cannot start: %w", err)
	}
	in := &instance{Server: ns, log: newServerLog(log)}
	in.SetLogger(in.log, false, false)
	in.Start()
	for !in.ReadyForConnections(time.Millisecond) {
		select {
		case err := <-in.log.fatal:
			in.stop()
			if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "listen" {
				return nil, fmt.Errorf("the embedded server cannot listen on %s (%w): choose another embedded.listen, or set nats.url to use a server that is already there", cfg.Listen, op.Err)
			}
			return nil, fmt.Errorf("the embedded server cannot start on %s: %w", cfg.DataDir, err)
		default:
		}
	}
	in.log.started.Store(true)
	in.address, _ = in.Addr().(*net.TCPAddr)
	return in, nil
}

func (in *instance) stop() {
	in.Shutdown()
	in.WaitForShutdown()
}

// writeFault returns why the server has stopped storing messages for good, or nil.
func (in *instance) writeFault() error {
	if fault := in.log.writeFault.Load(); fault != nil {
		return *fault
	}
	if !in.JetStreamEnabled() {
		return errors.New("it has turned JetStream off")
	}
	return nil
}

// unopenedStreams counts the streams in the data folder that the server could not open.
func (in *instance) unopenedStreams() int {
	return len(in.Healthz(&server.HealthzOptions{Details: true}).Errors)
}
