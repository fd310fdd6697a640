package bucket

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
)

type rig struct {
	*Follower
	t       *testing.T
	server  *natstest.Server
	mu      sync.Mutex
	changed []string
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, server: natstest.Start(t)}
	_, js := r.server.Connect()
	r.Follower = &Follower{Bucket: Bucket{store.NewSpace(js, "", 0), "b"}, Table: new(lookup.Table), Apply: func(update func() []lookup.Change) {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, c := range update() {
			r.changed = append(r.changed, c.Key)
		}
	}}
	return r
}

func (r *rig) store(keysAndNumbers ...string) {
	for _, pair := range keysAndNumbers {
		key, n, _ := strings.Cut(pair, "=")
		_, err := r.Put(r.t.Context(), key, fmt.Appendf(nil, `{"n":%s}`, n))
		natstest.Must(r.t, err)
	}
}

// want polls once, and checks the table's entries and the keys that have changed.
func (r *rig) want(entries, changed string) {
	r.t.Helper()
	r.changed = nil
	natstest.Must(r.t, r.Poll(r.t.Context()))
	var got []string
	for _, row := range r.Table.All() {
		if _, err := r.Table.Find(row.Key()); err == nil {
			got = append(got, row.Key()+"="+strings.Trim(row.Entry.JSON(), `{"n:}`))
		}
	}
	slices.Sort(got)
	slices.Sort(r.changed)
	if strings.Join(got, " ") != entries || strings.Join(r.changed, " ") != changed {
		r.t.Fatalf("the table has %v after changes to %v, want [%s] after [%s]", got, r.changed, entries, changed)
	}
}

func TestTheTableFollowsWhateverHappensToTheBucket(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.want("", "")
	if r.Table.Problem == nil {
		t.Error("a missing bucket is no problem")
	}
	r.store("a=1", "b.x=1", "c=1", "d=1")
	r.want("a=1 b.x=1 c=1 d=1", "a b.x c d")
	natstest.Must(t, r.Table.Problem)

	r.store("a=2", "c=1")
	_, err := r.Delete(ctx, "b.x")
	natstest.Must(t, err)
	r.want("a=2 c=1 d=1", "a b.x")
	if keys, err := r.Keys(ctx); err != nil || fmt.Sprint(keys) != "[a c d]" {
		t.Errorf("the keys are %v: %v", keys, err)
	}

	// These leave no marker: one from the middle of the stream, and then its oldest.
	stream, err := r.Space.JS.Stream(ctx, "KV_b")
	natstest.Must(t, err, stream.Purge(ctx, jetstream.WithPurgeSubject("$KV.b.c")))
	r.want("a=2 d=1", "c")
	natstest.Must(t, stream.Purge(ctx, jetstream.WithPurgeSubject("$KV.b.d")))
	r.want("a=2", "d")

	// A new bucket passes the old one's last sequence between two polls, and has a history.
	natstest.Must(t, r.Space.JS.DeleteKeyValue(ctx, "b"))
	_, err = r.Space.JS.CreateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: "b", History: 10})
	natstest.Must(t, err)
	r.store("e=1", "a=7", "a=8", "a=9", "a=3", "a=4", "a=5", "a=6", "a=2")
	r.want("a=2 e=1", "b.x e") // The marker of b.x has gone too.
	natstest.Must(t, r.Space.JS.DeleteKeyValue(ctx, "b"))
	r.want("", "a e")
}

func TestValuesAreWithdrawnWhileTheBucketCannotBeRead(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.store("a=1")
	r.want("a=1", "a")
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	running.Go(func() { r.Run(ctx) })
	hasProblem := func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.Table.Problem != nil
	}
	r.server.Stop()
	natstest.Until(t, "the values to be withdrawn", hasProblem)
	r.server.Resume()
	natstest.Until(t, "the values to be confirmed", func() bool { return !hasProblem() })
}

func TestAnExpiredValueGoes(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	_, err := r.Space.JS.CreateKeyValue(t.Context(), jetstream.KeyValueConfig{Bucket: "b", TTL: 2 * time.Second})
	natstest.Must(t, err)
	r.store("a=1")
	r.want("a=1", "a")
	natstest.Until(t, "the value to expire", func() bool { return r.Poll(t.Context()) == nil && r.Table.Len() == 0 })
}
