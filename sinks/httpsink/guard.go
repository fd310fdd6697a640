package httpsink

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"sync/atomic"
	"syscall"

	"code.dny.dev/ssrf"
)

var errNotPublic = errors.New("the looked-up host's address is not public, and is not in allow_networks")

var publicAddresses = ssrf.New()

// guard keeps a host that a lookup gives from leading into the worker's own network. Its elements are
// the networks that are allowed although they are not public.
type guard []netip.Prefix

// allows reports whether a connection may be made to an address.
func (g guard) allows(address netip.Addr) bool {
	address = address.Unmap().WithZone("")
	if slices.ContainsFunc(g, func(network netip.Prefix) bool { return network.Contains(address) }) {
		return true
	}
	if ssrf.IPv6NAT64Prefix.Contains(address) { // A network with only IPv6 reaches IPv4 hosts in this way.
		return g.allows(netip.AddrFrom4([4]byte(address.AsSlice()[12:])))
	}
	return address.IsValid() && publicAddresses.SafeAddr(address) == nil
}

// proxiedKey is the context key of an *atomic.Bool that says that the dial goes to a proxy. The address
// alone cannot say so, since a looked-up host could name the proxy itself.
type proxiedKey struct{}

// withProxyNote returns a context in which a guarded transport can use a proxy.
func withProxyNote(ctx context.Context) context.Context {
	return context.WithValue(ctx, proxiedKey{}, new(atomic.Bool))
}

// protect returns a copy of transport that checks the address of each connection. It checks the very
// address that is dialled, so a name that changes its address gains nothing. A proxy resolves names
// itself, so all that can be done then is to resolve and check the name first.
func (g guard) protect(transport *http.Transport) *http.Transport {
	guarded := transport.Clone()
	guarded.Proxy = func(req *http.Request) (*url.URL, error) {
		proxy, err := transport.Proxy(req)
		if proxy == nil || err != nil {
			return nil, err
		}
		if err := g.checkName(req.Context(), req.URL.Hostname()); err != nil {
			return nil, err
		}
		if proxied, ok := req.Context().Value(proxiedKey{}).(*atomic.Bool); ok {
			proxied.Store(true)
		}
		return proxy, nil
	}
	checking := &net.Dialer{Control: func(_, address string, _ syscall.RawConn) error {
		if to, err := netip.ParseAddrPort(address); err != nil || !g.allows(to.Addr()) {
			return errNotPublic
		}
		return nil
	}}
	guarded.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if proxied, ok := ctx.Value(proxiedKey{}).(*atomic.Bool); ok && proxied.Load() {
			return dialSocket(ctx, network, address)
		}
		return dialSocketWith(ctx, checking, network, address)
	}
	return guarded
}

// checkName fails unless every address of a host is allowed.
func (g guard) checkName(ctx context.Context, name string) error {
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
	if err == nil && slices.ContainsFunc(addresses, func(a netip.Addr) bool { return !g.allows(a) }) {
		return errNotPublic
	}
	return err
}
