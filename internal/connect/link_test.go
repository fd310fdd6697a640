package connect

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/embedded"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

func connectWorker(t *testing.T, file *config.File) (*Link, *observer.ObservedLogs, error) {
	ctx, cancel := context.WithTimeout(t.Context(), natstest.Timeout)
	defer cancel()
	core, logs := observer.New(zap.InfoLevel)
	link, err := ForWorker(ctx, file, Events{Log: zap.New(core), Waiting: func(err error) { t.Log(err) }, Ended: func(error) {}})
	if err == nil {
		t.Cleanup(link.Close)
	}
	return link, logs, err
}

func TestOldServerIsRefusedByName(t *testing.T) {
	t.Parallel()
	// The server's version is a constant, so this greets a client as an old one would.
	listener := ok(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	go func() {
		conn := ok(listener.Accept())
		defer conn.Close()
		_, _ = fmt.Fprint(conn, "INFO {\"version\":\"2.9.25\",\"max_payload\":1024}\r\n")
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			if lines.Text() == "PING" {
				_, _ = fmt.Fprint(conn, "PONG\r\n")
			}
		}
	}()
	_, _, err := connectWorker(t, &config.File{NATS: config.NATS{URL: listener.Addr().String()}})
	if !strings.Contains(fmt.Sprint(err), "is version 2.9.25, and shaper needs 2.11") {
		t.Error(err)
	}
	for version, want := range map[string]bool{"1.4.1": true, "2.10.29": true, "2.11.0-RC.1": false, "3.0.0": false} {
		if tooOld(version) != want {
			t.Errorf("tooOld(%q) is not %v", version, want)
		}
	}
}

func TestCommandDoesNotWaitForAServer(t *testing.T) {
	t.Parallel()
	address := fmt.Sprint("127.0.0.1:", testkit.Port(t))
	_, err := ForCommand(t.Context(), &config.File{NATS: config.NATS{URL: "ann:hunter2@" + address}}, nil)
	if !strings.HasPrefix(fmt.Sprint(err), "cannot reach NATS at "+address+" (connection refused)") {
		t.Error(err)
	}
}

func TestEachDenialIsLoggedOnce(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t, func(o *server.Options) {
		o.Users = []*server.User{{Username: "ann", Password: "right", Permissions: &server.Permissions{
			Publish: &server.SubjectPermission{Deny: []string{">"}}, Subscribe: &server.SubjectPermission{Deny: []string{">"}},
		}}}
	})
	link, logs, err := connectWorker(t, &config.File{NATS: config.NATS{URL: s.ClientURL(), User: "ann", Password: "right"}})
	if err != nil {
		t.Fatal(err)
	}
	nc := link.Space.Conn()
	for i := range 50 {
		_ = nc.Publish(fmt.Sprint("out.secret", i), nil)
		_ = nc.Publish(fmt.Sprint("$JS.ACK.JOBS.c.1.", i), nil)
		ok(nc.SubscribeSync(nc.NewInbox()))
	}
	_ = nc.Publish("$KV.last", nil)
	natstest.Until(t, "the last denial", func() bool { return strings.Contains(fmt.Sprint(logs.All()), `"$KV.last"`) })
	var got []string
	for _, entry := range logs.FilterLevelExact(zap.ErrorLevel).All() {
		sentence, _, _ := strings.Cut(entry.ContextMap()["error"].(string), ": add")
		got = append(got, strings.TrimPrefix(sentence, "NATS does not let this user "))
	}
	if want := `publish to a subject that starts with "out", publish to "$JS.ACK.>", subscribe to "_INBOX.>", publish to "$KV.last"`; strings.Join(got, ", ") != want {
		t.Errorf("got %q", got)
	}
}

func TestDeadLinkIsNoticed(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t)
	proxy := testkit.StartProxy(t, s.Addr().String())
	_, logs, err := connectWorker(t, &config.File{NATS: config.NATS{URL: proxy.Addr()}})
	if err != nil {
		t.Fatal(err)
	}
	proxy.Abandon()
	natstest.Until(t, "a new connection", func() bool { return logs.FilterMessage("reconnected to NATS").Len() > 0 })
	if !strings.Contains(fmt.Sprint(logs.All()), "stale connection") {
		t.Errorf("it was not the pings that noticed: %v", logs.All())
	}
}

func TestServerSettingsThatKeepAClientOutAreNamed(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned(t)
	tlsFirst := func(o *server.Options) {
		o.TLSConfig = &tls.Config{Certificates: []tls.Certificate{ok(tls.LoadX509KeyPair(cert, key))}}
		o.TLSHandshakeFirst, o.TLSTimeout = true, 30
	}
	for name, c := range map[string]struct {
		server func(*server.Options)
		client config.NATS
		want   string // in the error
	}{
		"TLS first on both sides": {tlsFirst, config.NATS{TLSCA: cert, TLSFirst: true}, "<nil>"},
		"TLS first on the server": {tlsFirst, config.NATS{TLSCA: cert}, "set nats.tls_first"},
		"TLS first in the file":   {func(*server.Options) {}, config.NATS{TLSFirst: true}, "remove nats.tls_first"},
		"no headers":              {func(o *server.Options) { o.NoHeaderSupport = true }, config.NATS{}, "no_header_support"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c.client.URL = natstest.Start(t, c.server).Addr().String()
			link, err := ForCommand(t.Context(), &config.File{NATS: c.client}, nil)
			if err == nil {
				link.Close()
			}
			if !strings.Contains(fmt.Sprint(err), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
		})
	}
}

func embeddedFile(t *testing.T) *config.File {
	return &config.File{Embedded: config.Embedded{Listen: "127.0.0.1:0", DataDir: t.TempDir(), Token: "right"}}
}

func TestEmbeddedFolderPassesFromCommandToWorker(t *testing.T) {
	t.Parallel()
	file := embeddedFile(t)
	private := ok(ForCommand(t.Context(), file, nil))
	ok(private.Space.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: "KEPT"}))
	go private.Close()
	worker, _, err := connectWorker(t, file)
	if err != nil {
		t.Fatal(err)
	}
	joined := ok(ForCommand(t.Context(), file, nil))
	defer joined.Close()
	if _, err := joined.Space.JS.Stream(t.Context(), "KEPT"); err != nil {
		t.Error(err)
	}
	if joined.Space.Conn().ConnectedServerId() != worker.Space.Conn().ConnectedServerId() {
		t.Error("the command did not reach the worker's server")
	}
	file.Embedded.Token = "wrong"
	if _, err := ForCommand(t.Context(), file, nil); !strings.Contains(fmt.Sprint(err), "embedded.token") {
		t.Error(err)
	}
}

func TestCommandIsNotFooledByAStranger(t *testing.T) {
	t.Parallel()
	file := embeddedFile(t)
	holder := ok(ForCommand(t.Context(), file, nil))
	defer holder.Close()
	address := fmt.Appendf(nil, `{"url": %q, "server_id": "GONE"}`, natstest.Start(t).ClientURL())
	if err := os.WriteFile(filepath.Join(file.Embedded.DataDir, "server.json"), address, 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := ForCommand(t.Context(), file, nil)
	if _, locked := errors.AsType[*embedded.LockedError](err); !locked {
		t.Errorf("got %v", err)
	}
}

func TestEmbeddedServerNeedsATokenBeyondLoopback(t *testing.T) {
	t.Parallel()
	file := embeddedFile(t)
	file.Embedded.Listen, file.Embedded.Token = ":0", ""
	if _, _, err := connectWorker(t, file); !strings.Contains(fmt.Sprint(err), "set embedded.token") {
		t.Error(err)
	}
}

func TestLongCommandGivesWayToAWorker(t *testing.T) {
	t.Parallel()
	file := embeddedFile(t)
	command := ok(ForCommand(t.Context(), file, nil))
	defer command.Close()
	ok(command.Space.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: "KEPT"}))
	worker, _, err := connectWorker(t, file)
	natstest.Must(t, err)
	natstest.Until(t, "the command to reach the worker's server", func() bool {
		return command.Space.Conn().ConnectedServerId() == worker.Space.Conn().ConnectedServerId()
	})
	ok(command.Space.JS.Stream(t.Context(), "KEPT"))
	command.Close()
	ok(ForCommand(t.Context(), file, nil)).Close() // The worker's address has outlasted the command.
}

func TestAWorkersDialerTakesEveryFormOfHost(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	natstest.Must(t, err)
	defer l.Close()
	_, port, _ := net.SplitHostPort(l.Addr().String())
	for _, host := range []string{"127.0.0.1", "localhost", ""} {
		conn, err := dialer{}.Dial("tcp", net.JoinHostPort(host, port))
		natstest.Must(t, err)
		natstest.Must(t, conn.Close())
	}
}
