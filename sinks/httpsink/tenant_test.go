package httpsink

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

var loopback = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}

// callAs makes one call with an entry.
func callAs(r *sinktest.Rig, entry string, args ...any) shaper.Answer {
	m := r.Message("jobs.a", "")
	m.Entry = message.NewEntry("a", fmt.Appendf(nil, entry, args...))
	return r.Call(m)
}

// This test opens no connection.
func TestAddressClasses(t *testing.T) {
	t.Parallel()
	g := guard{netip.MustParsePrefix("10.20.0.0/16"), netip.MustParsePrefix("fd00:1::/32")}
	for want, addresses := range map[bool]string{
		true: "93.184.215.14 ::ffff:93.184.215.14 2606:2800::1 64:ff9b::5db8:d70e 10.20.3.4 ::ffff:10.20.3.4 fd00:1::1",
		false: "0.0.0.0 127.0.0.1 10.21.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 224.0.0.1 255.255.255.255 " +
			":: ::1 ::ffff:127.0.0.1 ::127.0.0.1 fe80::1%eth0 fd00:2::1 ff02::1 64:ff9b::7f00:1 2002:7f00:1::",
	} {
		for address := range strings.FieldsSeq(addresses) {
			sinktest.Equal(t, address, g.allows(netip.MustParseAddr(address)), want)
		}
	}
}

func TestALookedUpHostIsGuarded(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	api := serve(t, func(http.ResponseWriter, *http.Request) { calls.Add(1) })
	byName := strings.Replace(api, "127.0.0.1", "localhost", 1)
	for _, sink := range []Sink{
		{URL: "{lookup.url}"},
		{URL: "http://{lookup.host}/x"},
		{URL: api, OAuth2: &OAuth2{TokenURL: "{lookup.url}", ClientID: "id"}},
	} {
		for _, target := range []string{api, byName} {
			answer := callAs(sinktest.Open(t, sink, nil), `{"url":%q,"host":%q}`, target, strings.TrimPrefix(target, "http://"))
			sinktest.Expect(t, answer, shaper.Outage, "allow_networks")
			sinktest.Equal(t, "the whole route is held", answer.WholeRoute, false)
		}
	}
	sinktest.Equal(t, "calls", calls.Load(), 0)
	sinktest.Expect(t, callAs(sinktest.Open(t, Sink{URL: "{lookup.url}", AllowNetworks: loopback}, nil), `{"url":%q}`, api), shaper.Delivered, "")
}

func TestAProxyIsAskedOnlyForAnAllowedHost(t *testing.T) {
	t.Parallel()
	proxy, err := url.Parse(serve(t, func(http.ResponseWriter, *http.Request) {}))
	natstest.Must(t, err)
	transport, err := newTransport(TLS{})
	natstest.Must(t, err)
	transport.Proxy = http.ProxyURL(proxy)
	// The proxy is not in the allowed network, and need not be. It forwards nothing.
	guarded := guard{netip.MustParsePrefix("127.0.0.2/32")}.protect(transport)
	for address, want := range map[string]error{"127.0.0.2:80": nil, "localhost:80": errNotPublic, "[::1]:80": errNotPublic, proxy.Host: errNotPublic} {
		c, err := dial(t.Context(), guarded, host{"http", address})
		if !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", address, err, want)
		} else if c != nil {
			natstest.Must(t, c.Close())
		}
	}
}

func TestEachTenantHasItsOwnOAuth2Token(t *testing.T) {
	t.Parallel()
	var issued atomic.Int32
	issuer := serve(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", jsonType)
		if id, secret, _ := req.BasicAuth(); secret == "right-secret" {
			fmt.Fprintf(w, `{"access_token":"%s%s%d"}`, id, req.FormValue("audience"), issued.Add(1))
			return
		}
		w.WriteHeader(http.StatusUnauthorized)
		fmt.Fprint(w, `{"error":"invalid_client","error_description":"not wrong-secret"}`)
	})
	r := sinktest.Open(t, Sink{URL: serve(t, echo("Authorization")), OAuth2: &OAuth2{
		TokenURL: issuer, ClientID: "{lookup.id}", ClientSecret: "{lookup.secret}", Params: map[string]string{"audience": "{lookup.for|-}"},
	}}, nil)
	refused := callAs(r, `{"id":"z","secret":"wrong-secret"}`)
	sinktest.Expect(t, refused, shaper.Outage, "not ***")
	sinktest.Equal(t, "the whole route is held", refused.WholeRoute, false)
	for _, want := range []string{"a-1", "b-2", "a-1"} {
		sinktest.Equal(t, "call", string(callAs(r, `{"id":%q,"secret":"right-secret"}`, want[:1]).Body), "POST /|Bearer "+want+"|")
	}
}

func TestLookedUpCredentialsAreSentAndBlanked(t *testing.T) {
	t.Parallel()
	var sent atomic.Value
	api := serve(t, func(w http.ResponseWriter, req *http.Request) {
		user, password, _ := req.BasicAuth()
		sent.Store(user + ":" + password)
		fmt.Fprint(w, sent.Load(), " ", req.Header.Get("Authorization"))
	})
	for _, sink := range []Sink{
		{URL: api, BasicAuth: &BasicAuth{"{lookup.user}", "{lookup.password}"}},
		{URL: "{lookup.url}", AllowNetworks: loopback},
	} {
		answer := callAs(sinktest.Open(t, sink, nil), `{"user":"ada","password":"long-enough","url":%q}`, strings.Replace(api, "//", "//ada:long-enough@", 1))
		sinktest.Equal(t, "credentials", sent.Load(), "ada:long-enough")
		sinktest.Equal(t, "result", string(answer.Body), "ada:*** Basic ***")
	}
}

func TestEachPartOfALookedUpURLIsBlanked(t *testing.T) {
	t.Parallel()
	api := serve(t, func(w http.ResponseWriter, req *http.Request) {
		http.Error(w, "Cannot POST "+req.URL.Path+" with "+req.URL.Query().Get("key"), http.StatusNotFound)
	})
	r := sinktest.Open(t, Sink{URL: "{lookup.url}", AllowNetworks: loopback}, nil)
	answer := callAs(r, `{"url":%q}`, api+"/hooks/first-secret?key=second-secret&wait=true")
	sinktest.Equal(t, "answer", string(answer.Body), "Cannot POST *** with ***\n")
	sinktest.Equal(t, "a secret in the detail", strings.Contains(answer.Detail, "secret"), false)
}

func TestHMACSignsTheFinalBody(t *testing.T) {
	t.Parallel()
	api := serve(t, echo("X-Sig"))
	// The key, text and digest are test case 2 of RFC 4231.
	for encoding, want := range map[string]string{
		"":       "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843",
		"base64": "W9zBRr9gdU5qBCQmCJV1x1oAPwidJzmDnexYuWTsOEM=",
	} {
		sign := &Sign{Scheme: HMACSHA256, Secret: "Jefe", Header: "X-Sig", Prefix: "sha256=", Encoding: encoding}
		r := sinktest.Open(t, Sink{URL: api, Body: "what do ya {body} for nothing?", Sign: sign}, nil)
		sinktest.Equal(t, "call", string(r.Call(r.Message("a", "want")).Body), "POST /|sha256="+want+"|what do ya want for nothing?")
	}
}
