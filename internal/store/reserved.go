package store

import (
	"cmp"

	"github.com/nats-io/nats.go"
)

// InboxPrefix returns what the connection's reply subjects start with, the dot included.
func InboxPrefix(nc *nats.Conn) string { return cmp.Or(nc.Opts.InboxPrefix, "_INBOX") + "." }

// ReservedPrefixes returns the starts of the subjects that carry NATS's and shaper's own traffic.
func ReservedPrefixes(nc *nats.Conn, namespace string) []string {
	return []string{namespace + ".", InboxPrefix(nc), nats.InboxPrefix, "$JS.", "$KV.", "$SYS."}
}
