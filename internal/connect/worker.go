package connect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/embedded"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

const retryEvery = 200 * time.Millisecond

// Events tells a worker's process what becomes of its connection.
type Events struct {
	Log *zap.Logger
	// Waiting is called after each failure to reach NATS for the first time.
	Waiting func(error)
	// Ended is called if the server ends the connection in a way that allows no reconnecting.
	Ended func(error)
}

// ForWorker starts the embedded server, or waits for the file's server for as long as ctx lasts. It
// gives up only on a fault that waiting cannot mend, such as a wrong password. Once made, the
// connection reconnects for ever.
func ForWorker(ctx context.Context, file *config.File, events Events) (*Link, error) {
	if file.UsesEmbedded() {
		return retryWhileFolderBusy(ctx, func() (*Link, error) {
			server, err := embedded.Start(file.Embedded, file.NATS.JSDomain, events.Log)
			if err != nil {
				return nil, err
			}
			events.Log.Info("started the embedded NATS server", zap.String("url", server.URL()), zap.String("data_dir", file.Embedded.DataDir))
			return openOwn(file, server, workerOptions(target{url: server.URL()}, file.Worker.Namespace, events))
		})
	}
	t, err := resolve(file.NATS)
	if err != nil {
		return nil, err
	}
	for first := true; ; first = false {
		link, err := open(file, t, workerOptions(t, file.Worker.Namespace, events))
		if err == nil {
			events.Log.Info("connected to NATS", serverFields(link.Space.Conn())...)
		}
		if !errors.Is(err, errUnreachable) {
			return link, err
		}
		if first {
			events.Log.Warn("waiting for NATS", zap.Error(err))
		}
		events.Waiting(err)
		if !timer.Sleep(ctx, retryEvery) {
			return nil, ctx.Err()
		}
	}
}

// isOwnSubject reports whether a subject is NATS's or shaper's, and so not one that a route has rendered.
func isOwnSubject(subject string, nc *nats.Conn, namespace string) bool {
	return slices.ContainsFunc(store.ReservedPrefixes(nc, namespace), func(prefix string) bool { return strings.HasPrefix(subject, prefix) })
}

func workerOptions(t target, namespace string, events Events) []nats.Option {
	faults := &faultLog{log: events.Log}
	return []nats.Option{
		nats.Name("shaper"),
		nats.SetCustomDialer(dialer{}), nats.SkipHostLookup(),
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(), // credentials are often renewed a moment after they lapse
		nats.ReconnectWait(retryEvery),
		nats.ReconnectJitter(retryEvery/2, retryEvery),
		// What a buffer held would leave in a burst, perhaps after the route's lease has ended.
		nats.ReconnectBufSize(-1),
		nats.PingInterval(1500 * time.Millisecond),
		nats.MaxPingsOutstanding(3),
		nats.FlusherTimeout(5 * time.Second), // a write that hangs also holds up the pings
		nats.ReconnectOnFlusherError(),
		nats.NoCallbacksAfterClientClose(),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			events.Log.Warn("lost the connection to NATS, and will keep trying", zap.Error(err))
		}),
		nats.ReconnectHandler(func(nc *nats.Conn) {
			faults.forget()
			events.Log.Info("reconnected to NATS", serverFields(nc)...)
		}),
		nats.ReconnectErrHandler(func(_ *nats.Conn, err error) {
			if err := t.explain(err); !errors.Is(err, errUnreachable) {
				faults.report(err)
			}
		}),
		nats.ErrorHandler(func(nc *nats.Conn, sub *nats.Subscription, err error) {
			switch denial := store.ParseDenial(nc, err); {
			case denial != nil && denial.Expected:
			case denial != nil && !denial.Subscribing && !isOwnSubject(denial.Subject, nc, namespace):
				// The rest of the subject may have come from a lookup, whose values are secrets.
				start, _, _ := strings.Cut(denial.Subject, ".")
				faults.report(fmt.Errorf("NATS does not let this user publish to a subject that starts with %q: "+
					"add the subjects of the sinks and results to the user's publish permissions", start))
			case errors.Is(err, nats.ErrPermissionViolation):
				faults.report(store.ExplainDenial(nc, err))
			case sub != nil:
				faults.report(fmt.Errorf("the subscription to %q: %w", sub.Subject, err))
			case !nc.IsReconnecting(): // otherwise ReconnectErrHandler logs it
				faults.report(err)
			}
		}),
		nats.ClosedHandler(func(nc *nats.Conn) {
			events.Ended(fmt.Errorf("NATS at %s ended the connection (%w): see that server's log", t, nc.LastError()))
		}),
	}
}

// serverFields leaves out the URL, which may hold credentials.
func serverFields(nc *nats.Conn) []zap.Field {
	return []zap.Field{zap.String("address", nc.ConnectedAddr()), zap.String("version", nc.ConnectedServerVersion())}
}

// faultLog logs each fault once, although NATS reports it for each message. Subjects built from
// messages make any number of different faults, so it logs only so many in a period.
type faultLog struct {
	log *zap.Logger

	mu    sync.Mutex
	seen  map[string]bool
	since time.Time
}

const (
	mostFaults  = 20
	faultPeriod = time.Hour
)

func (f *faultLog) report(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.seen == nil || len(f.seen) == mostFaults && time.Since(f.since) > faultPeriod {
		f.seen, f.since = map[string]bool{}, time.Now()
	}
	if f.seen[err.Error()] || len(f.seen) == mostFaults {
		return
	}
	f.seen[err.Error()] = true
	f.log.Error("NATS reported a fault", zap.Error(err))
	if len(f.seen) == mostFaults {
		f.log.Error("NATS is reporting many faults, and more are not logged for up to an hour")
	}
}

func (f *faultLog) forget() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.seen = nil
}
