package embedded

import (
	"fmt"
	"strings"
	"sync/atomic"

	"go.uber.org/zap"
)

// serverLog passes the server's log to ours. Its notices are only of use in debugging.
type serverLog struct {
	*zap.SugaredLogger

	// fatal receives why the server could not start, which it tells only to its log.
	fatal   chan error
	started atomic.Bool
	// writeFault is the first failed write after which the server refuses all writes to a stream.
	writeFault atomic.Pointer[error]
}

func newServerLog(log *zap.Logger) *serverLog {
	return &serverLog{SugaredLogger: log.Named("nats-server").Sugar(), fatal: make(chan error, 1)}
}

func (l *serverLog) Noticef(format string, args ...any) { l.Debugf(format, args...) }
func (l *serverLog) Tracef(string, ...any)              {}

// Errorf watches for a failed write, which the server reports only in its log.
func (l *serverLog) Errorf(format string, args ...any) {
	if strings.Contains(strings.ToLower(format), "critical write error") {
		l.writeFault.CompareAndSwap(nil, new(cause(format, args)))
	}
	l.SugaredLogger.Errorf(format, args...)
}

// Fatalf does not exit, so that the process can still stop in order.
func (l *serverLog) Fatalf(format string, args ...any) {
	if l.started.Load() {
		l.Errorf(format, args...)
		return
	}
	select {
	case l.fatal <- cause(format, args):
	default:
	}
}

// cause returns the error among a log line's arguments or, if there is none, the line as an error.
func cause(format string, args []any) error {
	for _, arg := range args {
		if err, ok := arg.(error); ok {
			return err
		}
	}
	return fmt.Errorf(format, args...)
}
