//go:build linux

package fault

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

type server struct {
	*node
	address, monitor     string
	configPath, storeDir string
	// peers are the proxies that carry all of this server's connections to and from other servers.
	peers link
}

// cluster is three servers that reach each other only through proxies.
type cluster struct {
	servers    []*server
	limitsPath string // of the file that sets the account's storage
}

// Servers tell clients and each other their addresses, which would lead around the proxies. So they
// tell clients nothing, and give each other an address at which nothing listens.
const serverFile = `
server_name: %s
listen: %s
http: %s
jetstream { store_dir: %q }
cluster { name: test, listen: %s, no_advertise: true, advertise: %q, routes: [%s] }
accounts { TEST { users: [{ user: test, password: test }], jetstream { include limits.conf } } }
no_auth_user: test
`

const unlimitedStorage = -1

func startCluster(t *testing.T, dir string) *cluster {
	binary := os.Getenv(natstest.BinaryVariable)
	if binary == "" {
		binary = ownCopy(t, testkit.NATSServer)
	}
	c := &cluster{limitsPath: filepath.Join(dir, "limits.conf")}
	natstest.Must(t, c.writeLimits(unlimitedStorage))
	newAddress := func() string { return testkit.Loopback(testkit.Port(t)) }
	var peerAddresses []string
	for range 3 {
		c.servers = append(c.servers, &server{address: newAddress(), monitor: newAddress(), storeDir: filepath.Join(t.TempDir(), "store")})
		peerAddresses = append(peerAddresses, newAddress())
	}
	for i, s := range c.servers {
		var outgoing link
		for j, peer := range c.servers {
			if peer != s {
				proxy := testkit.StartProxy(t, peerAddresses[j])
				outgoing, s.peers, peer.peers = append(outgoing, proxy), append(s.peers, proxy), append(peer.peers, proxy)
			}
		}
		name := fmt.Sprint("server", i+1)
		s.configPath = filepath.Join(dir, name+".conf")
		text := fmt.Appendf(nil, serverFile, name, s.address, s.monitor, s.storeDir, peerAddresses[i], newAddress(), outgoing.urls())
		natstest.Must(t, os.WriteFile(s.configPath, text, 0o600))
		s.node = startNode(t, dir, name, func() *exec.Cmd {
			cmd := testkit.Command(binary, "-c", s.configPath)
			cmd.Env = append(cmd.Env, "GOMAXPROCS=1") // Idle threads spin, and several runs may share the cores.
			return cmd
		})
	}
	natstest.Must(t, c.awaitHealthy())
	return c
}

func (c *cluster) writeLimits(storageBytes int64) error {
	return replaceFile(c.limitsPath, fmt.Sprintf("max_file: %d\n", storageBytes))
}

// limitStorage sets how much the account may store, all copies together.
func (c *cluster) limitStorage(bytes int64) error {
	return errors.Join(c.writeLimits(bytes), forEach(c.servers, func(s *server) error { return s.Signal(syscall.SIGHUP) }))
}

// awaitHealthy waits until every server has caught up, so that the loss of one leaves a quorum.
func (c *cluster) awaitHealthy() error {
	return retry(func() error {
		return forEach(c.servers, func(s *server) error {
			if _, err := s.get("/healthz"); err != nil {
				return fmt.Errorf("%s is not healthy: %w", s.name, err)
			}
			return nil
		})
	})
}

// get returns a page of the server's monitoring port.
func (s *server) get(path string) ([]byte, error) {
	response, err := (&http.Client{Timeout: 5 * time.Second}).Get("http://" + s.monitor + path)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", response.Status, page)
	}
	return page, err
}

// connections counts a server's clients, and its connections to other servers.
func (s *server) connections() (count struct{ Connections, Routes int }, err error) {
	page, err := s.get("/varz")
	if err == nil {
		err = json.Unmarshal(page, &count)
	}
	return count, err
}

func forEach(servers []*server, do func(*server) error) (err error) {
	for _, s := range servers {
		err = errors.Join(err, do(s))
	}
	return err
}

// link is a group of proxies that fail together, such as those from one worker to each server.
type link []*testkit.Proxy

// newLink returns a client's own way to each server, in the order of the servers.
func (c *cluster) newLink(t *testing.T) (l link) {
	for _, s := range c.servers {
		l = append(l, testkit.StartProxy(t, s.address))
	}
	return l
}

func (l link) urls() string {
	var urls []string
	l.each(func(p *testkit.Proxy) { urls = append(urls, "nats://"+p.Addr()) })
	return strings.Join(urls, ",")
}

func (l link) each(do func(*testkit.Proxy)) {
	for _, p := range l {
		do(p)
	}
}

// replaceFile writes a file so that no reader sees half of it.
func replaceFile(path, text string) error {
	if err := os.WriteFile(path+".new", []byte(text), 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
