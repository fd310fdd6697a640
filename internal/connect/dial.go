package connect

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
)

// errUnreachable marks a failure that trying again may mend.
var errUnreachable = errors.New("cannot reach NATS")

// dial connects once. Each failure is one sentence that says what to do.
func (t target) dial(options ...nats.Option) (*nats.Conn, error) {
	if _, err := hostsOf(t.url); err != nil {
		return nil, err
	}
	options = slices.Concat(t.options, options)
	// Options read their files when they are applied, and such a failure is no fault of the server.
	var trial nats.Options
	for _, option := range options {
		if err := option(&trial); err != nil {
			return nil, fmt.Errorf("the [nats] settings cannot be used (%s): correct them", cause(err))
		}
	}
	nc, err := nats.Connect(t.url, options...)
	if err != nil {
		return nil, t.explain(err)
	}
	if version := nc.ConnectedServerVersion(); tooOld(version) {
		nc.Close()
		return nil, fmt.Errorf("the NATS server at %s is version %s, and shaper needs 2.11 or later: upgrade the server", t, version)
	}
	if !nc.HeadersSupported() {
		nc.Close()
		return nil, fmt.Errorf("the NATS server at %s has headers turned off, and shaper needs them: remove no_header_support from its configuration", t)
	}
	return nc, nil
}

func tooOld(version string) bool {
	var major, minor int
	_, err := fmt.Sscanf(version, "%d.%d", &major, &minor)
	return err == nil && (major < 2 || major == 2 && minor < 11)
}

func (t target) explain(err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, unreadable := errors.AsType[*fs.PathError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	op, _ := errors.AsType[*net.OpError](err)
	switch {
	case isLoginError(err):
		return fmt.Errorf("NATS at %s refused the login (%s): check user and password, token, creds or nkey under [nats]", t, cause(err))
	case untrusted:
		return fmt.Errorf("the certificate of NATS at %s is not trusted (%s): set nats.tls_ca to its authority, and use a host name that it lists", t, cause(err))
	case op != nil && op.Op == "remote error":
		return fmt.Errorf("NATS at %s refused the TLS connection (%s): set nats.tls_cert and nats.tls_key to a certificate that it trusts", t, cause(op.Err))
	case notTLS:
		return fmt.Errorf("NATS at %s does not start with a TLS handshake: remove nats.tls_first, or set handshake_first in that server's tls block", t)
	case strings.Contains(err.Error(), "connections exceeded"):
		return fmt.Errorf("%w at %s (%s): raise max_connections for the server or the account", errUnreachable, t, cause(err))
	case op != nil && op.Op == "read" && op.Timeout(), errors.Is(err, io.EOF):
		return fmt.Errorf("%w at %s (it accepts a connection, but sends no greeting): if it expects TLS first, set nats.tls_first, and otherwise check nats.url", errUnreachable, t)
	case errors.Is(err, nats.ErrSecureConnWanted):
		return fmt.Errorf("NATS at %s does not offer TLS: turn it on there, or remove tls:// and the tls_ keys from [nats]", t)
	case errors.Is(err, nats.ErrNkeysNotSupported):
		return fmt.Errorf("NATS at %s does not accept nkeys: remove nats.nkey, or add its user to the server", t)
	case unreadable || strings.Contains(err.Error(), "nkey"), errors.Is(err, nats.ErrTokenAlreadySet), errors.Is(err, nats.ErrMixingWebsocketSchemes):
		return fmt.Errorf("the [nats] settings cannot be used (%s): correct them", cause(err))
	case errors.Is(err, nats.ErrNoServers):
		err = errors.New("connection refused")
	}
	return fmt.Errorf("%w at %s (%s): check that it is running, and that nats.url is right", errUnreachable, t, cause(err))
}

func isLoginError(err error) bool {
	return errors.Is(err, nats.ErrAuthorization) || errors.Is(err, nats.ErrAuthExpired) ||
		errors.Is(err, nats.ErrAuthRevoked) || errors.Is(err, nats.ErrAccountAuthExpired)
}

func cause(err error) string { return strings.TrimPrefix(err.Error(), "nats: ") }
