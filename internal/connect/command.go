package connect

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/embedded"
)

// ForCommand connects for a command other than run, and fails at once if the server is away. With
// the embedded server it joins the running worker's, or else starts one until the Link is closed.
//
// NATS does not answer a request that it forbids, so denied is called when that happens, and
// Link.Denial then says what to grant.
func ForCommand(ctx context.Context, file *config.File, denied func()) (*Link, error) {
	options := []nats.Option{
		nats.Name("shaper command"),
		nats.ReconnectBufSize(-1),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			if errors.Is(err, nats.ErrPermissionViolation) {
				denied()
			}
		}),
	}
	if !file.UsesEmbedded() {
		t, err := resolve(file.NATS)
		if err != nil {
			return nil, err
		}
		return open(file, t, options)
	}
	return retryWhileFolderBusy(ctx, func() (*Link, error) {
		server, err := embedded.StartPrivate(file.Embedded, file.NATS.JSDomain)
		if locked, ok := errors.AsType[*embedded.LockedError](err); ok && locked.Worker != nil {
			return join(file, locked, options)
		}
		if err != nil {
			return nil, err
		}
		// If the server gives way to a worker, the command goes on with that worker's.
		return openOwn(file, server, append(options, nats.ReconnectWait(lockedPoll), nats.ReconnectJitter(0, 0), nats.MaxReconnects(int(waitForCommand/lockedPoll))))
	})
}

// join connects to the worker that has the data folder. If no server of that worker answers at the
// address in the folder, the worker is starting or stopping, and the error is locked.
func join(file *config.File, locked *embedded.LockedError, options []nats.Option) (*Link, error) {
	link, err := open(file, embeddedTarget(file, locked.Worker.URL, nats.Token(file.Embedded.Token), nats.NoReconnect()), options)
	switch {
	case errors.Is(err, errUnreachable):
		return nil, locked
	case err != nil:
		return nil, fmt.Errorf("the worker's embedded server at %s refused this command: embedded.token must be the one that the worker started with", locked.Worker.URL)
	case link.Space.Conn().ConnectedServerId() != locked.Worker.ServerID:
		link.Close()
		return nil, locked
	}
	return link, nil
}
