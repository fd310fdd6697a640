// Package connect reaches the NATS server that a file names, or starts the embedded server.
//
// [ForWorker] waits for the server, and its connection reconnects for ever. [ForCommand] fails at once
// if the server is away. Either way a failure is one sentence that says what to do, and shows no
// credentials. Start at ForWorker; target.go turns the [nats] table into the client's options.
package connect

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/embedded"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
)

// Link is a connection, with the embedded server behind it if this process started one.
type Link struct {
	// Space is the file's namespace on that connection.
	Space store.Space

	server *embedded.Server
	url    string // as the user gave it
}

// Domain is the JetStream domain, which may have come from a context.
func (l *Link) Domain() string { return l.Space.JS.Options().Domain }

// Denial returns a sentence that says what to grant, if the connection's last fault was a missing
// permission, and otherwise nil.
func (l *Link) Denial() error {
	if denial := store.LastDenial(l.Space.Conn()); denial != nil {
		return denial
	}
	return nil
}

// Close sends what is buffered, disconnects, and only then stops the embedded server.
func (l *Link) Close() {
	_ = l.Space.Conn().FlushTimeout(time.Second)
	l.Space.Conn().Close()
	if l.server != nil {
		l.server.Stop()
	}
}

func open(file *config.File, t target, options []nats.Option) (*Link, error) {
	nc, err := t.dial(options...)
	if err != nil {
		return nil, err
	}
	js, err := store.JetStream(nc, t.domain)
	if err != nil {
		nc.Close()
		return nil, err
	}
	return &Link{Space: store.NewSpace(js, file.Worker.Namespace, file.Worker.Replicas), url: t.url}, nil
}

// openOwn connects to a server of this process, which the Link then owns.
func openOwn(file *config.File, server *embedded.Server, options []nats.Option) (*Link, error) {
	link, err := open(file, embeddedTarget(file, "embedded", server.ClientOptions()...), options)
	if err != nil {
		server.Stop()
		return nil, err
	}
	link.server = server
	return link, nil
}

// embeddedTarget leaves out the [nats] credentials, which are for some other server.
func embeddedTarget(file *config.File, url string, options ...nats.Option) target {
	if prefix := file.NATS.InboxPrefix; prefix != "" {
		options = append(options, nats.CustomInboxPrefix(prefix))
	}
	return target{url: url, domain: file.NATS.JSDomain, options: options}
}

// How long to wait for the embedded server's data folder. A worker that holds the folder may be
// stopping, and a command that holds it gives it up when asked.
const (
	waitForWorker  = 2 * time.Second
	waitForCommand = 15 * time.Second
	lockedPoll     = 50 * time.Millisecond
)

// retryWhileFolderBusy repeats try while another process holds the data folder, within those times.
func retryWhileFolderBusy(ctx context.Context, try func() (*Link, error)) (*Link, error) {
	for start := time.Now(); ; {
		link, err := try()
		locked, ok := errors.AsType[*embedded.LockedError](err)
		if !ok || time.Since(start) > waitForCommand || locked.Worker != nil && time.Since(start) > waitForWorker {
			return link, err
		}
		if !timer.Sleep(ctx, lockedPoll) {
			return nil, ctx.Err()
		}
	}
}
