package natstest

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/shaper/shaper/internal/testkit"
)

// StartHubAndLeaf starts two servers with a leaf link between them, each with its own JetStream
// domain: "hub" and "leaf". Each change is applied to the leaf's options.
func StartHubAndLeaf(t testing.TB, changes ...func(*server.Options)) (hub, leaf *Server) {
	t.Helper()
	port := testkit.Port(t)
	hub = Start(t, func(o *server.Options) {
		o.ServerName, o.JetStreamDomain = "hub", "hub"
		o.LeafNode = server.LeafNodeOpts{Host: "127.0.0.1", Port: port}
	})
	leaf = Start(t, func(o *server.Options) {
		o.ServerName, o.JetStreamDomain = "leaf", "leaf"
		o.LeafNode.Remotes = []*server.RemoteLeafOpts{{URLs: []*url.URL{{Scheme: "nats", Host: fmt.Sprint("127.0.0.1:", port)}}}}
		for _, change := range changes {
			change(o)
		}
	})
	Until(t, "the leaf link", func() bool { return hub.NumLeafNodes() == 1 && leaf.NumLeafNodes() == 1 })
	return hub, leaf
}

// Copy copies the running server's store. The function that it returns restarts the server from that
// copy, as if it had lost power and forgotten all that came after.
func (s *Server) Copy() (goBack func()) {
	s.t.Helper()
	dir, copied := s.options.StoreDir, filepath.Join(s.t.TempDir(), "copy")
	// The server removes and renames files as it goes, which can fail a copy.
	Until(s.t, "a copy of the store", func() bool { return os.RemoveAll(copied) == nil && os.CopyFS(copied, os.DirFS(dir)) == nil })
	return func() {
		s.t.Helper()
		s.Stop()
		Must(s.t, os.RemoveAll(dir), os.Rename(copied, dir))
		s.Resume()
	}
}
