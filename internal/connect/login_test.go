package connect

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nkeys"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/natstest"
)

// ok is for steps of a test's setup that do not fail.
func ok[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func tempFile(t *testing.T, text []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, text, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// selfSigned returns the files of a certificate for 127.0.0.1 that is its own authority.
func selfSigned(t *testing.T) (cert, key string) {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{{127, 0, 0, 1}}}
	der := ok(x509.CreateCertificate(rand.Reader, template, template, public, private))
	return tempFile(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})),
		tempFile(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: ok(x509.MarshalPKCS8PrivateKey(private))}))
}

// operator returns options for a server that trusts one account, and a creds file of that account.
func operator(t *testing.T) (func(*server.Options), string) {
	op, account, user := ok(nkeys.CreateOperator()), ok(nkeys.CreateAccount()), ok(nkeys.CreateUser())
	resolver := &server.MemAccResolver{}
	if err := resolver.Store(ok(account.PublicKey()), ok(jwt.NewAccountClaims(ok(account.PublicKey())).Encode(op))); err != nil {
		t.Fatal(err)
	}
	creds := ok(jwt.FormatUserConfig(ok(jwt.NewUserClaims(ok(user.PublicKey())).Encode(account)), ok(user.Seed())))
	return func(o *server.Options) {
		o.JetStream, o.TrustedKeys, o.AccountResolver = false, []string{ok(op.PublicKey())}, resolver
	}, tempFile(t, creds)
}

func TestEachWayToConnect(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned(t)
	otherCert, otherKey := selfSigned(t)
	user := ok(nkeys.CreateUser())
	trusting, creds := operator(t)
	_, otherCreds := operator(t)
	junk := tempFile(t, []byte("hunter2"))

	open := func(*server.Options) {}
	password := func(o *server.Options) { o.Username, o.Password = "ann", "right" }
	token := func(o *server.Options) { o.Authorization = "right" }
	nkey := func(o *server.Options) { o.Nkeys = []*server.NkeyUser{{Nkey: ok(user.PublicKey())}} }
	mutual := func(o *server.Options) {
		o.TLSConfig = ok(server.GenTLSConfig(&server.TLSConfigOpts{CertFile: cert, KeyFile: key, CaFile: cert, Verify: true}))
		o.TLSVerify, o.TLSTimeout = true, natstest.Timeout.Seconds()
	}
	private := func(o *server.Options) {
		mutual(o)
		o.TLSVerify, o.TLSConfig.ClientAuth = false, tls.NoClientCert
	}
	for name, c := range map[string]struct {
		server func(*server.Options)
		nats   config.NATS // URL is what goes before the server's address
		want   string      // in the error
	}{
		"password":           {password, config.NATS{User: "ann", Password: "right"}, ""},
		"wrong password":     {password, config.NATS{User: "ann", Password: "hunter2"}, "refused the login"},
		"no password":        {password, config.NATS{}, "refused the login"},
		"password in URL":    {password, config.NATS{URL: "nats://ann:right@"}, ""},
		"wrong one in URL":   {password, config.NATS{URL: "nats://ann:hunter2@"}, "refused the login"},
		"URL with a slash":   {password, config.NATS{URL: "nats://ann:hunter2/x@"}, "%2F"},
		"token":              {token, config.NATS{Token: "right"}, ""},
		"wrong token in URL": {token, config.NATS{URL: "hunter2@"}, "refused the login"},
		"nkey":               {nkey, config.NATS{NKey: tempFile(t, ok(user.Seed()))}, ""},
		"unknown nkey":       {nkey, config.NATS{NKey: tempFile(t, ok(ok(nkeys.CreateUser()).Seed()))}, "refused the login"},
		"not an nkey":        {nkey, config.NATS{NKey: junk}, "a user's seed"},
		"creds":              {trusting, config.NATS{Creds: creds}, ""},
		"others' creds":      {trusting, config.NATS{Creds: otherCreds}, "refused the login"},
		"not creds":          {trusting, config.NATS{Creds: junk}, "cannot be used"},
		"private CA":         {private, config.NATS{TLSCA: cert}, ""},
		"wrong CA":           {private, config.NATS{TLSCA: otherCert}, "set nats.tls_ca"},
		"not a CA":           {private, config.NATS{TLSCA: junk}, "cannot be used"},
		"no TLS there":       {open, config.NATS{TLSCA: cert}, "does not offer TLS"},
		"certificate":        {mutual, config.NATS{TLSCA: cert, TLSCert: cert, TLSKey: key}, ""},
		"no certificate":     {mutual, config.NATS{TLSCA: cert}, "set nats.tls_cert"},
		"wrong certificate":  {mutual, config.NATS{TLSCA: cert, TLSCert: otherCert, TLSKey: otherKey}, "set nats.tls_cert"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c.nats.URL += natstest.Start(t, c.server).Addr().String()
			link, _, err := connectWorker(t, &config.File{NATS: c.nats})
			switch {
			case c.want == "" && (err != nil || link.Space.Conn().Flush() != nil):
				t.Fatal(err)
			case c.want != "" && !strings.Contains(fmt.Sprint(err), c.want), strings.Contains(fmt.Sprint(err), "hunter2"):
				t.Fatalf("got %v, want %q and no secret", err, c.want)
			}
		})
	}
}

func TestContextFillsWhatTheFileLeavesOut(t *testing.T) {
	s := natstest.Start(t, func(o *server.Options) { o.Username, o.Password, o.JetStreamDomain = "ann", "right", "hub" })
	home := t.TempDir()
	t.Setenv("XDG_CONFIG_HOME", home)
	dir := filepath.Join(home, "nats", "context")
	text := fmt.Appendf(nil, `{"url": %q, "user": "ann", "password": "old", "jetstream_domain": "hub", "inbox_prefix": "_ANN"}`, s.ClientURL())
	if os.MkdirAll(dir, 0o700) != nil || os.WriteFile(filepath.Join(dir, "prod.json"), text, 0o600) != nil {
		t.Fatal("cannot write the context")
	}
	link, _, err := connectWorker(t, &config.File{NATS: config.NATS{Context: "prod", Password: "right"}})
	if err != nil {
		t.Fatal(err)
	}
	if inbox := link.Space.Conn().NewInbox(); link.Domain() != "hub" || !strings.HasPrefix(inbox, "_ANN.") {
		t.Errorf("domain %q, inbox %q", link.Domain(), inbox)
	}
	if _, err := link.Space.JS.AccountInfo(t.Context()); err != nil {
		t.Error(err)
	}
	if _, _, err := connectWorker(t, &config.File{NATS: config.NATS{Context: "prd"}}); !strings.Contains(fmt.Sprint(err), `no NATS context "prd"`) {
		t.Error(err)
	}
}

func FuzzURLShowsNoPassword(f *testing.F) {
	for _, mark := range []string{"", "/", "#", "?", ",", "@", "@a/", "%", " ", "://"} {
		f.Add(mark)
	}
	f.Fuzz(func(t *testing.T, middle string) {
		if strings.Contains(middle, ",") && strings.Contains(middle, "://") {
			t.Skip("this may be a true list of two URLs")
		}
		for _, login := range []string{"ann:", ""} {
			if hosts, _ := hostsOf("nats://" + login + "4711" + middle + "4711@host:1"); strings.Contains(hosts, "4711") {
				t.Errorf("%q shows %q", middle, hosts)
			}
		}
	})
}
