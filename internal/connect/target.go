package connect

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/config"
)

// target is a server with the options that are needed to log in to it.
type target struct {
	url     string
	domain  string
	options []nats.Option
}

// settings is the [nats] table, in the form in which the nats CLI saves a context.
type settings struct {
	URL         string `json:"url"`
	Creds       string `json:"creds"`
	NKey        string `json:"nkey"`
	User        string `json:"user"`
	Password    string `json:"password"`
	Token       string `json:"token"`
	UserJWT     string `json:"user_jwt"`
	UserSeed    string `json:"user_seed"`
	CA          string `json:"ca"`
	Cert        string `json:"cert"`
	Key         string `json:"key"`
	TLSFirst    bool   `json:"tls_first"`
	Domain      string `json:"jetstream_domain"`
	InboxPrefix string `json:"inbox_prefix"`

	// These are read only to be refused: ignoring one would reach the wrong place.
	SocksProxy string `json:"socks_proxy"`
	NSC        string `json:"nsc"`
	APIPrefix  string `json:"jetstream_api_prefix"`
	CertStore  string `json:"windows_cert_store"`
}

// resolve lays the file's settings over those of its context.
func resolve(file config.NATS) (target, error) {
	var s settings
	if file.Context != "" {
		var err error
		if s, err = readContext(file.Context); err != nil {
			return target{}, err
		}
	}
	// The server accepts one way to log in, so the file's replaces the context's whole.
	if file.Creds+file.NKey+file.User+file.Token != "" {
		s.Creds, s.NKey, s.User, s.Token, s.UserJWT = file.Creds, file.NKey, file.User, file.Token, ""
	}
	s.URL = cmp.Or(file.URL, s.URL, nats.DefaultURL)
	s.Password = cmp.Or(file.Password, s.Password)
	s.CA, s.Cert, s.Key = cmp.Or(file.TLSCA, s.CA), cmp.Or(file.TLSCert, s.Cert), cmp.Or(file.TLSKey, s.Key)
	s.Domain, s.InboxPrefix = cmp.Or(file.JSDomain, s.Domain), cmp.Or(file.InboxPrefix, s.InboxPrefix)
	s.TLSFirst = s.TLSFirst || file.TLSFirst
	return s.target()
}

func (s settings) target() (target, error) {
	t := target{url: s.URL, domain: s.Domain}
	add := func(when bool, option nats.Option) {
		if when {
			t.options = append(t.options, option)
		}
	}
	add(s.Creds != "", nats.UserCredentials(s.Creds))
	add(s.UserJWT != "" && s.Creds == "", nats.UserJWTAndSeed(s.UserJWT, s.UserSeed))
	add(s.User != "", nats.UserInfo(s.User, s.Password))
	add(s.Token != "", nats.Token(s.Token))
	add(s.CA != "", nats.RootCAs(s.CA))
	add(s.Cert != "", nats.ClientCert(s.Cert, s.Key))
	add(s.TLSFirst, nats.TLSHandshakeFirst())
	add(s.InboxPrefix != "", nats.CustomInboxPrefix(s.InboxPrefix))
	if s.NKey != "" {
		option, err := nats.NkeyOptionFromSeed(s.NKey)
		if err != nil {
			return target{}, fmt.Errorf("nats.nkey must be a file that holds a user's seed: %w", err)
		}
		add(true, option)
	}
	return t, nil
}

// readContext reads a context that the nats CLI saved, by its name or its path.
func readContext(name string) (settings, error) {
	home, _ := os.UserHomeDir() // with no home, only XDG_CONFIG_HOME or a path can work
	path := name
	if !filepath.IsAbs(name) {
		path = filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "nats", "context", name+".json")
	}
	var s settings
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return s, fmt.Errorf("there is no NATS context %q (%s): choose one that \"nats context ls\" lists", name, path)
	}
	if err == nil {
		err = json.Unmarshal(text, &s)
	}
	if err != nil {
		return s, fmt.Errorf("the NATS context %q cannot be read: %w", name, err)
	}
	if s.SocksProxy+s.NSC+s.APIPrefix+s.CertStore != "" || strings.Contains(s.Creds+s.NKey, "://") {
		return s, fmt.Errorf("the NATS context %q uses a SOCKS proxy, a JetStream API prefix or a credential store, which shaper does not support: set the keys of [nats] instead", name)
	}
	for _, path := range []*string{&s.Creds, &s.NKey, &s.CA, &s.Cert, &s.Key} {
		if rest, ok := strings.CutPrefix(*path, "~"); ok {
			*path = home + rest
		}
		*path = os.ExpandEnv(*path)
	}
	return s, nil
}

// String names the servers, and none of the credentials that their URLs may hold.
func (t target) String() string {
	hosts, _ := hostsOf(t.url)
	return hosts
}

var errBadURL = errors.New("nats.url is not a list of URLs such as nats://host:4222: in a password, write / ? # % and , as %2F %3F %23 %25 and %2C")

// parseServer parses one server's URL, whose scheme may be left out.
func parseServer(text string) (*url.URL, error) {
	if !strings.Contains(text, "://") {
		text = "nats://" + text
	}
	return url.Parse(text)
}

// hostsOf shows nothing of a list that it cannot parse, since any part of that may be a password.
func hostsOf(urls string) (string, error) {
	var hosts []string
	for text := range strings.SplitSeq(urls, ",") {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		if !strings.Contains(text, "://") && len(hosts) > 0 && strings.Contains(text, "@") && strings.Contains(urls, "://") {
			return "", errBadURL // a comma has split a password
		}
		u, err := parseServer(text)
		if err != nil || u.Host == "" || strings.Contains(u.Path+u.RawQuery+u.Fragment, "@") {
			return "", errBadURL
		}
		hosts = append(hosts, u.Host)
	}
	if len(hosts) == 0 {
		return "", errBadURL
	}
	return strings.Join(hosts, ", "), nil
}
