// Package store names what shaper keeps in NATS, creates it, and reads and writes it. Each kind of
// thing has a package below this one: journal, parking, deadletter, lease, control and consumer.
//
// Start at [Space], one namespace of one account, and [Stream], which those packages are built on.
// A Stream guarantees that:
//
//   - Requests are pipelined, and ride out an election or a short disconnection.
//   - A write whose answer was lost is reported as [Ack.Unsure], never as refused.
//   - A message is reported missing only on the word of the stream's leader.
//   - What a later release has stored is refused with [ErrNewerFormat].
//
// [Gauge] and [Space.MakeRoom] keep a full store from stopping the work that would drain it.
package store

import (
	"cmp"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// DefaultNamespace prefixes all names unless the user chooses another.
const DefaultNamespace = "shaper"

// Space is one namespace of one NATS account.
type Space struct {
	JS        jetstream.JetStream
	Namespace string
	Replicas  int

	// exact says that the user chose Replicas, so that fewer will not do.
	exact bool
	// releases is nil in a Space that NewSpace did not make, which then never touches the reserve.
	releases *releases
}

// JetStream returns a connection's JetStream, in a domain unless that is empty.
func JetStream(nc *nats.Conn, domain string) (jetstream.JetStream, error) {
	if domain == "" {
		return jetstream.New(nc)
	}
	return jetstream.NewWithDomain(nc, domain)
}

// NewSpace applies the defaults. The connection must be up, since the default for replicas depends
// on whether its server is in a cluster.
func NewSpace(js jetstream.JetStream, namespace string, replicas int) Space {
	exact := replicas > 0
	if !exact && js.Conn().ConnectedClusterName() != "" {
		replicas = 3
	}
	return Space{JS: js, Namespace: cmp.Or(namespace, DefaultNamespace), Replicas: max(replicas, 1), exact: exact, releases: &releases{}}
}

// Conn returns the connection.
func (s Space) Conn() *nats.Conn { return s.JS.Conn() }

// Name returns the name of a stream or bucket: SHAPER_DEAD for "dead".
func (s Space) Name(what string) string { return strings.ToUpper(s.Namespace + "_" + what) }

// Subject returns a subject under the namespace: shaper.dead.sms for "dead" and "sms".
func (s Space) Subject(tokens ...string) string {
	return s.Namespace + "." + strings.Join(tokens, ".")
}

// API returns a subject of the JetStream API, in the connection's domain.
func (s Space) API(call string) string {
	if domain := s.JS.Options().Domain; domain != "" {
		return "$JS." + domain + ".API." + call
	}
	return jetstream.DefaultAPIPrefix + call
}

// Announce tells the workers to look for new orders and replays. A worker that misses the
// announcement finds them at its next poll.
func (s Space) Announce() { _ = s.Conn().Publish(s.Subject("control"), nil) }
