package store

import (
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// HasQuorum reports whether a stream's state comes from a leader that has lately heard from a majority of the
// replicas. Any other state may be old: a leader that is cut off answers for a while, and so does any replica during
// an election.
func HasQuorum(info *jetstream.StreamInfo) bool {
	if info.Cluster == nil || info.Config.Replicas <= 1 {
		return true
	}
	// Followers answer their leader every second, and wait at least four before they elect another.
	const lately = 2500 * time.Millisecond
	heard := 1
	for _, peer := range info.Cluster.Replicas {
		// Active is zero for a peer that has never been heard from.
		if !peer.Offline && peer.Active > 0 && peer.Active < lately {
			heard++
		}
	}
	return info.Cluster.Leader != "" && heard > info.Config.Replicas/2
}
