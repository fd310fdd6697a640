package store

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Gauge measures how much more a stream can take before JetStream's storage is nearly full.
//
// An account reports its own limit. A server tells no client its limit, but says whether reserving a
// given size would pass it. Gauge asks that with requests that have a second fault, which the server
// finds only after it has checked the size. So the requests never change anything.
type Gauge struct {
	// Stream must exist, and its Replicas must be those that it has.
	Stream Stream
	// Percent is how full the storage may get.
	Percent int64
	// AskCluster also measures the servers of a cluster, which takes a worker's permissions.
	AskCluster bool
}

// Free returns how many bytes the stream may still take, up to need+spare. The result is below need
// only if need does not fit; beyond need it may understate the room fourfold. A limit that cannot be
// learned counts as no limit.
func (g Gauge) Free(ctx context.Context, need, spare int64) int64 {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	account, err := g.Stream.JS.AccountInfo(ctx)
	if err != nil {
		return need + spare
	}
	replicas := int64(g.Stream.Replicas)
	tier, tiered := TierOf(account, g.Stream.Replicas)
	if limit := tier.Limits.MaxStore; limit > 0 {
		// Use is counted once for each replica, but a tier's limit is given for one replica.
		if tiered {
			limit *= replicas
		}
		free := (limit/100*g.Percent - int64(tier.Store)) / replicas
		if free < need || tiered {
			return min(max(free, 0), need+spare)
		}
		spare = min(spare, free-need)
	}
	server := serverUse{used: int64(account.Store), reserved: int64(account.ReservedStore), canReserve: g.serverCanReserve}
	if g.isCluster(ctx) {
		if !g.AskCluster {
			return need + spare
		}
		server = g.busiestServer(ctx, tier.Limits.MaxStore)
	}
	for {
		size := (server.used+need+spare)/g.Percent*100 - server.reserved
		if size <= 0 || server.canReserve(ctx, size) {
			return need + spare
		}
		if spare < LeastMaxBytes {
			return 0
		}
		spare /= 4
	}
}

// TierOf returns the account's limits and use for streams with so many replicas.
func TierOf(account *jetstream.AccountInfo, replicas int) (tier jetstream.Tier, tiered bool) {
	if tier, ok := account.Tiers[fmt.Sprint("R", replicas)]; ok {
		return tier, true
	}
	return account.Tier, false
}

// serverUse is what the account stores and has reserved on one server.
type serverUse struct {
	used, reserved int64
	// canReserve reports false only if the server is known to be unable to reserve size more bytes.
	canReserve func(ctx context.Context, size int64) bool
}

// tryCreate asks a server to create a stream of the given size, with a duplicate window that is not
// valid. A single server checks the size first, and a cluster checks the window first.
func (g Gauge) tryCreate(ctx context.Context, size int64) error {
	_, err := g.Stream.JS.CreateStream(ctx, jetstream.StreamConfig{Name: g.Stream.Config.Name, MaxBytes: size, Duplicates: -1})
	return err
}

func (g Gauge) serverCanReserve(ctx context.Context, size int64) bool {
	return !IsFull(g.tryCreate(ctx, size))
}

// isCluster reports whether JetStream is clustered. The connection cannot tell: a lone leaf has a
// cluster name, and JetStream may be at the far end of a leaf link.
func (g Gauge) isCluster(ctx context.Context) bool {
	return g.Stream.Replicas > 1 || HasCode(g.tryCreate(ctx, math.MaxInt64/4), codeInvalidConfig)
}

// busiestServer returns the use of the fullest server that has a replica of the stream. Only the
// cluster's leader can be asked for a reservation, so its limit stands for that of every server.
func (g Gauge) busiestServer(ctx context.Context, accountLimit int64) serverUse {
	used, reserved := map[string]int64{}, map[string]int64{}
	var hosts []string
	var dead jetstream.StreamConfig
	for info := range g.Stream.JS.ListStreams(ctx).Info() {
		if info.Config.Storage != jetstream.FileStorage || info.Cluster == nil {
			continue
		}
		servers := []string{info.Cluster.Leader}
		for _, peer := range info.Cluster.Replicas {
			servers = append(servers, peer.Name)
		}
		for _, name := range servers {
			used[name] += int64(info.State.Bytes)
			reserved[name] += max(info.Config.MaxBytes, 0)
		}
		switch info.Config.Name {
		case g.Stream.Config.Name:
			hosts = servers
		case g.Stream.Name("dead"):
			dead = info.Config
		}
	}
	var server serverUse
	var allReserved int64
	// Which server leads is unknown. The least that any has reserved errs toward too little room.
	server.reserved = math.MaxInt64
	for name, size := range reserved {
		server.reserved, allReserved = min(server.reserved, size), allReserved+size
		if slices.Contains(hosts, name) {
			server.used = max(server.used, used[name])
		}
	}
	server.canReserve = func(ctx context.Context, size int64) bool {
		// The question is put as an update of the dead letters, the one stream that a worker may update.
		// No cluster accepts an update that both moves a stream and changes its replicas.
		update := dead
		update.MaxBytes = max(dead.MaxBytes, 0) + size
		update.Placement = &jetstream.Placement{Tags: []string{"shaper-no-such-server"}}
		update.Replicas = 1
		if dead.Replicas == 1 {
			update.Replicas = 2
		}
		// A refusal that may be the account's says nothing about the server.
		if dead.Name == "" || accountLimit > 0 && allReserved+update.MaxBytes*int64(update.Replicas) > accountLimit {
			return true
		}
		_, err := g.Stream.JS.UpdateStream(ctx, update)
		return !IsFull(err)
	}
	return server
}
