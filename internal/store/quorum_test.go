package store

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

func TestOnlyALeaderThatHearsAMajorityHasQuorum(t *testing.T) {
	t.Parallel()
	heard, silent := &jetstream.PeerInfo{Active: time.Second}, &jetstream.PeerInfo{Active: time.Minute}
	for name, c := range map[string]struct {
		cluster *jetstream.ClusterInfo
		want    bool
	}{
		"no cluster":       {nil, true},
		"one is heard":     {&jetstream.ClusterInfo{Leader: "a", Replicas: []*jetstream.PeerInfo{heard, silent}}, true},
		"a cut-off leader": {&jetstream.ClusterInfo{Leader: "a", Replicas: []*jetstream.PeerInfo{silent, {}}}, false},
		"an election":      {&jetstream.ClusterInfo{Replicas: []*jetstream.PeerInfo{heard, heard}}, false},
	} {
		if got := HasQuorum(&jetstream.StreamInfo{Config: jetstream.StreamConfig{Replicas: 3}, Cluster: c.cluster}); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
