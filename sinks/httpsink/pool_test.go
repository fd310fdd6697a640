package httpsink

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

// TestMain names a proxy in the environment, which net/http reads once. Loopback never goes through
// one, so it gets only the calls to names under .test.
func TestMain(m *testing.M) {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if strings.HasPrefix(req.Host, "locked.test") {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		if req.Method != http.MethodConnect {
			fmt.Fprint(w, "proxied ", req.RequestURI)
			return
		}
		far, err := net.Dial("tcp", "127.0.0.1:"+req.URL.Port())
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, _ := http.NewResponseController(w).Hijack()
		defer near.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(near, far) }()
		_, _ = io.Copy(far, near)
	}))
	defer proxy.Close()
	for name, value := range map[string]string{"HTTP_PROXY": proxy.URL, "HTTPS_PROXY": proxy.URL, "NO_PROXY": "localhost"} {
		_ = os.Setenv(name, value)
	}
	m.Run()
}

// site is a server that counts its connections.
type site struct {
	*httptest.Server

	opened, closed atomic.Int64
}

func newSite(t *testing.T, handler http.HandlerFunc) *site {
	t.Helper()
	s := &site{Server: httptest.NewUnstartedServer(handler)}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			s.opened.Add(1)
		case http.StateClosed:
			s.closed.Add(1)
		default:
		}
	}
	t.Cleanup(s.Close)
	return s
}

// private makes s serve TLS under an authority of its own, and returns a certificate from it that
// does for a client too.
func (s *site) private(t *testing.T) TLS {
	t.Helper()
	public, key, _ := ed25519.GenerateKey(nil)
	cert := &x509.Certificate{
		NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
		DNSNames: []string{"api.test"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	der, err := x509.CreateCertificate(rand.Reader, cert, cert, public, key)
	if err != nil {
		t.Fatal(err)
	}
	keyDER, _ := x509.MarshalPKCS8PrivateKey(key)
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	s.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, ClientCAs: x509.NewCertPool()}
	s.TLS.ClientCAs.AppendCertsFromPEM(certPEM)
	return TLS{CA: certPEM, Cert: certPEM, Key: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})}
}

func protocol(w http.ResponseWriter, req *http.Request) { fmt.Fprint(w, req.Proto) }

// hold answers nothing until n calls are in flight together.
func hold(n int64) http.HandlerFunc {
	var arrived atomic.Int64
	all := make(chan struct{})
	return func(_ http.ResponseWriter, req *http.Request) {
		if _, _ = io.Copy(io.Discard, req.Body); arrived.Add(1) == n {
			close(all)
		}
		select {
		case <-all:
		case <-req.Context().Done():
		}
	}
}

func together(t *testing.T, r *sinktest.Rig, n int) {
	t.Helper()
	for range n {
		if answer := r.Start(r.Message("jobs.a", "{}")); answer != nil {
			t.Fatal(answer.Detail)
		}
	}
	for range n {
		sinktest.Expect(t, r.Next().Answer, shaper.Delivered, "")
	}
}

func TestSlowRouteKeepsOneConnectionUntilItIsIdle(t *testing.T) {
	t.Parallel()
	s := newSite(t, protocol)
	s.Start()
	r := sinktest.Open(t, Sink{URL: s.URL}, nil)
	pools := r.Sender.(*sender).pools
	for range 20 {
		sinktest.Expect(t, r.Job(), shaper.Delivered, "")
		pools.sweep(time.Now())
	}
	sinktest.Equal(t, "connections", s.opened.Load(), 1)
	pools.sweep(time.Now().Add(sweepEvery))
	sinktest.Equal(t, "hosts remembered", len(pools.hosts), 0)
	natstest.Until(t, "the connection to close", func() bool { return s.closed.Load() == 1 })
	sinktest.Expect(t, r.Job(), shaper.Delivered, "")
}

func TestPoolDoublesUpToConcurrency(t *testing.T) {
	t.Parallel()
	s := newSite(t, hold(12))
	files := s.private(t)
	// Handshakes end only once their whole round has begun, so dialling one by one gets nowhere.
	var hellos atomic.Int64
	s.TLS.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		round := []int64{1, 2, 4, 4, 8, 8, 8, 8, 12}[min(hellos.Add(1)-1, 8)]
		for end := time.Now().Add(dialTimeout); hellos.Load() < round && time.Now().Before(end); {
			time.Sleep(time.Millisecond)
		}
		return nil, hello.Context().Err()
	}
	s.StartTLS()
	together(t, sinktest.Open(t, Sink{URL: s.URL, TLS: files, Concurrency: 12}, nil), 12)
	sinktest.Equal(t, "connections", s.opened.Load(), 12)
}

func TestHTTP2SharesOneConnection(t *testing.T) {
	t.Parallel()
	s := newSite(t, hold(30))
	files := s.private(t)
	s.EnableHTTP2 = true
	s.StartTLS()
	r := sinktest.Open(t, Sink{URL: s.URL, TLS: files}, nil)
	together(t, r, 30)
	sinktest.Equal(t, "connections", s.opened.Load(), 1)
	s.CloseClientConnections()
	natstest.Until(t, "a new connection", func() bool { return r.Job().Outcome == shaper.Delivered })
}

func TestBrokenConnectionSendsNothingTwice(t *testing.T) {
	t.Parallel()
	var calls atomic.Int64
	r := sinktest.Open(t, Sink{URL: serve(t, func(http.ResponseWriter, *http.Request) {
		if calls.Add(1) == 2 {
			panic(http.ErrAbortHandler)
		}
	})}, nil)
	sinktest.Expect(t, r.Call(r.Message("a", "")), shaper.Delivered, "")
	sinktest.Expect(t, r.Call(r.Message("a", "")), shaper.Failed, "the connection broke")
	sinktest.Expect(t, r.Call(r.Message("a", "")), shaper.Delivered, "")
	sinktest.Equal(t, "calls", calls.Load(), 3)
}

func TestFailedDialIsAnOutageOnlyWithNoOtherConnection(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(http.ResponseWriter, *http.Request) { time.Sleep(20 * time.Millisecond) })
	s.Start()
	r := sinktest.Open(t, Sink{URL: s.URL}, nil)
	sinktest.Expect(t, r.Job(), shaper.Delivered, "")
	s.Listener.Close()
	together(t, r, 5)

	s.CloseClientConnections()
	var answer shaper.Answer
	natstest.Until(t, "an outage", func() bool { answer = r.Job(); return answer.Outcome == shaper.Outage })
	sinktest.Equal(t, "whole route", answer.WholeRoute, true)
	sinktest.Equal(t, "detail with the address", strings.Contains(answer.Detail, "127.0.0.1"), false)
}

func TestTLS(t *testing.T) {
	t.Parallel()
	s := newSite(t, protocol)
	files := s.private(t)
	s.TLS.ClientAuth = tls.RequireAndVerifyClientCert
	s.StartTLS()
	sinktest.Expect(t, sinktest.Open(t, Sink{URL: s.URL, TLS: files}, nil).Job(), shaper.Delivered, "")
	sinktest.Expect(t, sinktest.Open(t, Sink{URL: s.URL}, nil).Job(), shaper.Outage, "set tls_ca")
	r := sinktest.Open(t, Sink{URL: s.URL, TLS: TLS{CA: files.CA}}, nil)
	natstest.Until(t, "a refused handshake", func() bool {
		answer := r.Job()
		return answer.Outcome == shaper.Outage && strings.Contains(answer.Detail, "certificate required")
	})
}

func TestProxyAndHostTemplates(t *testing.T) {
	t.Parallel()
	r := sinktest.Open(t, Sink{URL: "http://{subject}.shops.test/x"}, nil)
	for _, shop := range []string{"a", "b", "a"} {
		sinktest.Equal(t, "answer", string(r.Call(r.Message(shop, "")).Body), "proxied http://"+shop+".shops.test/x")
	}
	pools := r.Sender.(*sender).pools
	sinktest.Equal(t, "pools", len(pools.hosts), 2)

	s := newSite(t, protocol)
	files := s.private(t)
	s.EnableHTTP2 = true
	s.StartTLS()
	r = sinktest.Open(t, Sink{URL: strings.Replace(s.URL, "127.0.0.1", "{subject}.test", 1), TLS: files}, nil)
	sinktest.Equal(t, "through a tunnel", string(r.Call(r.Message("api", "")).Body), "HTTP/2.0")
	answer := r.Call(r.Message("other", ""))
	sinktest.Expect(t, answer, shaper.Outage, "for another host")
	sinktest.Equal(t, "whole route", answer.WholeRoute, false)
}

func TestTheProxyIsChosenByHostAndPort(t *testing.T) {
	t.Parallel()
	s := newSite(t, protocol)
	s.Start()
	transport, err := newTransport(TLS{})
	natstest.Must(t, err)
	var asked []string
	transport.Proxy = func(req *http.Request) (*url.URL, error) {
		asked = append(asked, req.URL.String())
		return nil, nil
	}
	c, err := dial(t.Context(), transport, host{"http", s.Listener.Addr().String()})
	natstest.Must(t, err)
	defer c.Close()
	sinktest.Equal(t, "asked about", strings.Join(asked, " "), s.URL)
}

// rawServer answers every request with the given bytes, and then hangs up if told to.
func rawServer(t *testing.T, answer string, hangUp bool) (url string, connections *atomic.Int64, hungUp chan struct{}) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	natstest.Must(t, err)
	t.Cleanup(func() { l.Close() })
	connections, hungUp = new(atomic.Int64), make(chan struct{}, 8)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			connections.Add(1)
			go func() {
				defer func() { conn.Close(); hungUp <- struct{}{} }()
				for r, more := bufio.NewReader(conn), true; more; more = !hangUp {
					req, err := http.ReadRequest(r)
					if err != nil {
						return
					}
					_, _ = io.Copy(io.Discard, req.Body)
					fmt.Fprint(conn, answer)
				}
			}()
		}
	}()
	return "http://" + l.Addr().String(), connections, hungUp
}

// noneFreeIsOpen reports whether every connection that has had a call, and is still on offer, is known to be closed.
func (ps *pools) noneFreeIsOpen() bool {
	ps.limit.mu.Lock()
	defer ps.limit.mu.Unlock()
	for _, p := range ps.hosts {
		if slices.ContainsFunc(p.free, func(c *conn) bool { return c.Err() == nil }) {
			return false
		}
	}
	return true
}

func TestAConnectionIsUsedAgainOnlyIfItIsInStep(t *testing.T) {
	t.Parallel()
	const ok = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
	for name, c := range map[string]struct {
		answer         string
		hangUp, reused bool
	}{
		"a length":                 {ok, false, true},
		"chunks":                   {"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n", false, true},
		"early hints":              {"HTTP/1.1 103 Early Hints\r\n\r\n" + ok, false, true},
		"a second answer":          {ok + "HTTP/1.1 400 Bad Request\r\n\r\n", false, false},
		"a body up to the end":     {"HTTP/1.0 200 OK\r\n\r\nok", true, false},
		"a hang-up without a word": {ok, true, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, connections, hungUp := rawServer(t, c.answer, c.hangUp)
			r := sinktest.Open(t, Sink{URL: url}, nil)
			for range 3 {
				answer := r.Call(r.Message("a", "{}"))
				sinktest.Expect(t, answer, shaper.Delivered, "")
				sinktest.Equal(t, "body", string(answer.Body), "ok")
				if !c.reused {
					sinktest.Receive(t, hungUp)
					natstest.Until(t, "the news of the hang-up", r.Sender.(*sender).pools.noneFreeIsOpen)
				}
			}
			sinktest.Equal(t, "one connection", connections.Load() == 1, c.reused)
		})
	}
}

func TestProxyThatWantsCredentialsIsAnOutage(t *testing.T) {
	t.Parallel()
	for _, url := range []string{"http://locked.test", "https://locked.test"} {
		answer := sinktest.Open(t, Sink{URL: url}, nil).Job()
		sinktest.Expect(t, answer, shaper.Outage, "407")
		sinktest.Equal(t, "whole route", answer.WholeRoute, true)
	}
}

func TestNoConnectionStaysUnused(t *testing.T) {
	t.Parallel()
	s := newSite(t, hold(5))
	s.Start()
	together(t, sinktest.Open(t, Sink{URL: s.URL}, nil), 5)
	natstest.Until(t, "the spare connections to close", func() bool { return s.opened.Load() > 5 && s.opened.Load()-s.closed.Load() == 5 })
}

func TestHostThatOnlyFailsGetsNewConnections(t *testing.T) {
	t.Parallel()
	var s *site
	s = newSite(t, func(w http.ResponseWriter, _ *http.Request) {
		if s.opened.Load() == 1 {
			w.WriteHeader(http.StatusNotFound)
		}
	})
	s.Start()
	r := sinktest.Open(t, Sink{URL: s.URL, Rules: []Rule{{Status: []int{404}, Outcome: shaper.Outage}}}, nil)
	sinktest.Expect(t, r.Job(), shaper.Outage, "404")
	natstest.Until(t, "a new connection", func() bool { return r.Job().Outcome == shaper.Delivered })
}

func TestCallsPastAServersStreamLimitAreServed(t *testing.T) {
	t.Parallel()
	const n = 40
	s := newSite(t, hold(n))
	files := s.private(t)
	s.EnableHTTP2, s.Config.HTTP2 = true, &http.HTTP2Config{MaxConcurrentStreams: 8}
	// A slow handshake gives the server's settings time to arrive on a loaded machine.
	s.TLS.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
		time.Sleep(time.Second)
		return nil, nil
	}
	s.StartTLS()
	r := sinktest.Open(t, Sink{URL: s.URL, TLS: files}, nil)
	together(t, r, n)
}

// TestUnreadCallsUseNoAttempt also pins the texts of net/http's errors.
func TestUnreadCallsUseNoAttempt(t *testing.T) {
	t.Parallel()
	for name, http2 := range map[string]bool{"an idle connection closes": false, "GOAWAY": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var read atomic.Int64
			s := newSite(t, func(w http.ResponseWriter, _ *http.Request) {
				if read.Add(1); http2 {
					w.Header().Set("Connection", "close")
				}
			})
			files := s.private(t)
			s.EnableHTTP2 = http2
			s.StartTLS()
			r := sinktest.Open(t, Sink{URL: s.URL, TLS: files}, nil)
			connector, m := r.Sender.(shaper.Connector), r.Message("jobs.a", "{}")
			reserve := func() {
				natstest.Until(t, "a connection", func() bool { return connector.Connect(t.Context(), m) == nil && connector.Reserve(m) })
			}
			send := func() shaper.Answer {
				r.Send([]*shaper.Call{{Messages: []*shaper.Message{m}}})
				return r.Next().Answer
			}
			if reserve(); http2 {
				reserve()
			}
			sinktest.Expect(t, send(), shaper.Delivered, "")
			if !http2 {
				reserve()
				s.Config.SetKeepAlivesEnabled(false) // closes the idle connection
			}
			natstest.Until(t, "the server to close", func() bool { s.Config.SetKeepAlivesEnabled(http2); return s.closed.Load() == 1 })
			sinktest.Expect(t, send(), shaper.Unsent, "")
			sinktest.Equal(t, "calls read", read.Load(), 1)
		})
	}
}

func TestConnectionsAreBoundedAcrossSinks(t *testing.T) {
	t.Parallel()
	limit, finish := newConnLimit(2), make(chan struct{})
	var sites []*site
	var rigs []*sinktest.Rig
	for range 3 {
		s := newSite(t, func(_ http.ResponseWriter, req *http.Request) {
			_, _ = io.Copy(io.Discard, req.Body)
			select {
			case <-finish:
			case <-req.Context().Done():
			}
		})
		s.Start()
		r := sinktest.Open(t, Sink{URL: s.URL}, nil)
		r.Sender.(*sender).pools.limit = limit
		sites, rigs = append(sites, s), append(rigs, r)
	}
	m := rigs[0].Message("jobs.a", "{}")
	rigs[0].Start(m)
	rigs[1].Start(m)
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	sinktest.Expect(t, *rigs[2].Sender.(shaper.Connector).Connect(ctx, m), shaper.Unsent, "")
	sinktest.Equal(t, "connections past the limit", sites[2].opened.Load(), 0)

	close(finish)
	sinktest.Expect(t, rigs[0].Next().Answer, shaper.Delivered, "")
	sinktest.Expect(t, rigs[1].Next().Answer, shaper.Delivered, "")
	sinktest.Expect(t, rigs[2].Job(), shaper.Delivered, "")
	natstest.Until(t, "an idle connection to make room", func() bool { return sites[0].closed.Load()+sites[1].closed.Load() == 1 })
}
