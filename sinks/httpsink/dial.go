package httpsink

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/nonblock"
	"github.com/shaper/shaper/internal/timer"
)

// dialTimeout bounds the making of a connection, with its proxy and TLS handshakes.
const dialTimeout = 10 * time.Second

// host is where a connection leads. Calls to the same host share connections.
type host struct{ scheme, address string }

func hostOf(u *url.URL) host {
	port := u.Port()
	if port == "" {
		port = map[string]string{"http": "80", "https": "443"}[u.Scheme]
	}
	return host{u.Scheme, net.JoinHostPort(strings.ToLower(u.Hostname()), port)}
}

// proxyError is the status with which a proxy refused to open a tunnel.
type proxyError int

func (e proxyError) Error() string { return "the proxy answered " + summary(int(e), nil) }

func newTransport(t TLS) (*http.Transport, error) {
	config := &tls.Config{ClientSessionCache: tls.NewLRUClientSessionCache(0)}
	if len(t.CA) > 0 {
		roots, err := x509.SystemCertPool()
		if err != nil {
			return nil, fmt.Errorf("tls_ca: %w", err)
		}
		if !roots.AppendCertsFromPEM(t.CA) {
			return nil, errors.New("tls_ca: it holds no PEM certificate")
		}
		config.RootCAs = roots
	}
	if len(t.Cert)+len(t.Key) > 0 {
		pair, err := tls.X509KeyPair(t.Cert, t.Key)
		if err != nil {
			return nil, fmt.Errorf("tls_cert and tls_key: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		OnProxyConnectResponse: func(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
			if resp.StatusCode != http.StatusOK {
				return proxyError(resp.StatusCode)
			}
			return nil
		},
		DialContext:            dialSocket,
		TLSClientConfig:        config,
		ForceAttemptHTTP2:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxHeaderBytes,
		// Without pings, a connection that has died silently would take calls for ever.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second},
	}, nil
}

// socketKey is the context key of the *socket that dialSocket is to fill in.
type socketKey struct{}

// dialSocket opens every socket of the sink: to an API, to a token's issuer or to a proxy.
func dialSocket(ctx context.Context, network, address string) (net.Conn, error) {
	return dialSocketWith(ctx, new(net.Dialer), network, address)
}

func dialSocketWith(ctx context.Context, dialer *net.Dialer, network, address string) (net.Conn, error) {
	tcp, err := dialer.DialContext(ctx, network, address)
	s, wanted := ctx.Value(socketKey{}).(*socket)
	if err != nil || !wanted {
		return tcp, err
	}
	s.Conn = nonblock.Wrap(tcp)
	return s, nil
}

// dial opens a connection that belongs to no pool yet.
func dial(ctx context.Context, transport *http.Transport, h host) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	start := time.Now()
	client, s, err := openClient(ctx, transport, h)
	if err != nil {
		return nil, err
	}
	c := &conn{ClientConn: client, socket: s, multiplexed: client.Available() > 1, handshake: time.Since(start)}
	if c.multiplexed {
		s.startCoalescing()
		if err := c.awaitStreamLimit(ctx); err != nil {
			_ = c.Close()
			return nil, err
		}
	}
	c.opened = time.Now()
	return c, nil
}

// openClient opens a connection with the settings of shared, and returns the topmost socket below it.
func openClient(ctx context.Context, shared *http.Transport, h host) (*http.ClientConn, *socket, error) {
	s := newSocket()
	ctx = context.WithValue(withProxyNote(ctx), socketKey{}, s)
	// NewClientConn would choose the proxy without the port, which NO_PROXY may name.
	proxy, err := shared.Proxy(new(http.Request{URL: &url.URL{Scheme: h.scheme, Host: h.address}}).WithContext(ctx))
	if err != nil {
		return nil, nil, err
	}
	transport := shared.Clone()
	transport.Proxy = http.ProxyURL(proxy)
	// HTTP/2's writes are best joined above TLS, where they also share a TLS record. That takes a handshake of our
	// own, which cannot be made through net/http's tunnel to a proxy.
	if h.scheme == "https" && proxy == nil {
		secure, err := dialTLS(ctx, transport, h.address)
		if err != nil {
			return nil, nil, err
		}
		top := net.Conn(secure)
		if secure.ConnectionState().NegotiatedProtocol == "h2" {
			s = newSocket()
			s.Conn, top = secure, s
			// net/http cannot see that there is TLS below the socket, so it has to be told the protocol.
			transport.Protocols = new(http.Protocols)
			transport.Protocols.SetUnencryptedHTTP2(true)
		}
		transport.DialTLSContext = func(context.Context, string, string) (net.Conn, error) { return top, nil }
	}
	client, err := transport.NewClientConn(ctx, h.scheme, h.address)
	return client, s, err
}

// dialTLS connects with a transport's dialer and its TLS settings, in which it sets the server's name.
func dialTLS(ctx context.Context, transport *http.Transport, address string) (*tls.Conn, error) {
	tcp, err := transport.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	transport.TLSClientConfig.ServerName, _, _ = net.SplitHostPort(address) // The dial has checked the address.
	secure := tls.Client(tcp, transport.TLSClientConfig)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = tcp.Close()
		return nil, err
	}
	return secure, nil
}

// assumedStreams is the limit that net/http uses until an HTTP/2 server has announced its own.
const assumedStreams = 100

var errRefusedAfterTLS = errors.New("the server hung up after the TLS handshake, as it does if it wants tls_cert")

// awaitStreamLimit waits for the server's settings. Calls reserved past its limit would queue inside
// net/http, behind calls that may hang. The only sign of the settings is that the limit changes, so
// the wait ends by itself after more than a round trip.
func (c *conn) awaitStreamLimit(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.handshake+50*time.Millisecond)
	defer cancel()
	for c.Err() == nil {
		if c.Available() != assumedStreams || !timer.Sleep(ctx, time.Millisecond) {
			return nil
		}
	}
	return errRefusedAfterTLS
}
