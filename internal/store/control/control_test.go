package control_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/control"
)

const sms = "route.sms"

func open(t *testing.T, s *natstest.Server) (*control.Store, store.Space) {
	t.Helper()
	_, js := s.Connect()
	space := store.NewSpace(js, "", 0)
	orders, err := control.Open(t.Context(), space)
	natstest.Must(t, err)
	return orders, space
}

// watch returns a function that gives the orders last seen by a watcher.
func watch(t *testing.T, orders *control.Store) func() map[string]control.Orders {
	t.Helper()
	var last atomic.Pointer[map[string]control.Orders]
	natstest.Must(t, orders.Watch(t.Context(), func(all map[string]control.Orders) { last.Store(&all) }))
	if last.Load() == nil {
		t.Fatal("Watch returned before it gave the current orders")
	}
	return func() map[string]control.Orders { return *last.Load() }
}

// put stores a value with no announcement.
func put(t *testing.T, space store.Space, owner string, value []byte) {
	t.Helper()
	kv, err := space.JS.KeyValue(t.Context(), space.Name("control"))
	natstest.Must(t, err)
	_, err = kv.Put(t.Context(), owner, value)
	natstest.Must(t, err)
}

func key(text string) *[]byte { return new([]byte(text)) }

func pause(o *control.Orders) { o.Pause(nil) }

func TestStoredFormat(t *testing.T) {
	t.Parallel()
	_, space := open(t, natstest.Start(t))
	value, err := os.ReadFile("testdata/orders.v1.json")
	natstest.Must(t, err)
	put(t, space, sms, value)
	all, err := control.Read(t.Context(), space)
	natstest.Must(t, err)
	want := map[string]control.Orders{sms: {
		Paused:     true,
		PausedKeys: [][]byte{[]byte("acme"), {0xff, 0}},
		Rates: []control.Rate{
			{Limit: "daily", Key: key(""), Rate: algorithms.Rate{Count: 5, Period: time.Second}, Until: time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)},
			{Limit: "monthly", Rate: algorithms.Rate{Count: 900, Months: 1}},
		},
		Purges: []control.Purge{{Key: key("acme"), Before: time.Date(2026, 5, 4, 3, 2, 1, 0, time.UTC)}},
	}}
	if !reflect.DeepEqual(all, want) {
		t.Errorf("got %+v, want %+v", all, want)
	}
}

func TestLaterFormatIsRefusedAndHoldsItsRoute(t *testing.T) {
	t.Parallel()
	orders, space := open(t, natstest.Start(t))
	seen := watch(t, orders)
	put(t, space, sms, []byte(`{"version":99,"paused":"until Monday"}`))
	natstest.Until(t, "the running watcher to hold the route", func() bool { return seen()[sms].Paused })
	if err := orders.Change(t.Context(), sms, pause); !errors.Is(err, store.ErrNewerFormat) {
		t.Errorf("Change: %v", err)
	}
	if err := orders.Watch(t.Context(), func(map[string]control.Orders) {}); !errors.Is(err, store.ErrNewerFormat) {
		t.Errorf("Watch: %v", err)
	}
}

func TestLapsedRatesAndEmptyOrdersAreRemoved(t *testing.T) {
	t.Parallel()
	orders, space := open(t, natstest.Start(t))
	put(t, space, sms, []byte(`{"version":1,"paused":true,"rates":[{"limit":"a","rate":{"count":1,"period":1},"until":"2001-01-01T00:00:00Z"}]}`))
	natstest.Must(t, orders.Change(t.Context(), sms, func(o *control.Orders) { o.Resume(nil) }))
	kv, err := space.JS.KeyValue(t.Context(), "SHAPER_CONTROL")
	natstest.Must(t, err)
	if _, err := kv.Get(t.Context(), sms); !errors.Is(err, jetstream.ErrKeyNotFound) {
		t.Errorf("the key is still there: %v", err)
	}
	natstest.Must(t, orders.Change(t.Context(), sms, pause))
	if !watch(t, orders)()[sms].Paused {
		t.Error("an order after the key's removal was lost")
	}
}

func TestTheEmptyKeyIsNotTheWholeRoute(t *testing.T) {
	t.Parallel()
	early, late := time.Unix(1, 0), time.Unix(2, 0)
	var o control.Orders
	for _, k := range []*[]byte{nil, key(""), nil, key("")} {
		o.Pause(k)
		o.SetRate(control.Rate{Limit: "a", Key: k})
		o.AddPurge(control.Purge{Key: k, Before: late})
	}
	o.RemovePurge(control.Purge{Before: early})
	if !o.Paused || len(o.PausedKeys) != 1 || len(o.Rates) != 2 || len(o.Purges) != 2 {
		t.Fatalf("got %+v", o)
	}
	for _, k := range []*[]byte{nil, key("")} {
		if !o.Resume(k) || o.Resume(k) || !o.UnsetRate("a", k) || o.UnsetRate("a", k) {
			t.Errorf("an order for %v was not lifted exactly once", k)
		}
		o.RemovePurge(control.Purge{Key: k, Before: late})
	}
	if !o.Empty() {
		t.Errorf("left with %+v", o)
	}
}

func TestConcurrentChangesReachEveryWatcherOfACluster(t *testing.T) {
	t.Parallel()
	var stores []*control.Store
	var watchers []func() map[string]control.Orders
	for _, s := range natstest.StartCluster(t) {
		orders, _ := open(t, s)
		stores, watchers = append(stores, orders), append(watchers, watch(t, orders))
	}
	const each = 10
	var writers sync.WaitGroup
	for i, orders := range stores {
		writers.Go(func() {
			for n := range each {
				if err := orders.Change(t.Context(), sms, func(o *control.Orders) { o.Pause(key(fmt.Sprint(i, n))) }); err != nil {
					t.Error(err)
				}
			}
		})
	}
	writers.Wait()
	ctx, cancel := context.WithTimeout(t.Context(), natstest.Timeout)
	defer cancel()
	natstest.Must(t, stores[0].Confirm(ctx, len(watchers)))
	for _, seen := range watchers {
		if got := len(seen()[sms].PausedKeys); got != each*len(stores) {
			t.Errorf("a confirmed watcher has %d of %d orders", got, each*len(stores))
		}
	}
}

func TestOrdersOutlastARestartADeletedBucketAndAnOlderCopy(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t)
	orders, space := open(t, s)
	seen := watch(t, orders)
	s.Stop()
	s.Resume()
	natstest.Until(t, "a change after the restart", func() bool { return orders.Change(t.Context(), sms, pause) == nil })
	natstest.Until(t, "the pause", func() bool { return seen()[sms].Paused })

	// The new bucket reaches the same sequence as the old one.
	natstest.Must(t, space.JS.DeleteKeyValue(t.Context(), "SHAPER_CONTROL"))
	natstest.Must(t, orders.Change(t.Context(), "shared.api", pause))
	stored := func(want ...string) func() bool {
		return func() bool {
			all, _ := control.Read(t.Context(), space)
			return slices.Equal(slices.Sorted(maps.Keys(all)), want) && slices.Equal(slices.Sorted(maps.Keys(seen())), want)
		}
	}
	natstest.Until(t, "the old and the new orders", stored(sms, "shared.api"))

	goBack := s.Copy()
	natstest.Must(t, orders.Change(t.Context(), "route.mail", pause))
	natstest.Must(t, orders.Change(t.Context(), sms, func(o *control.Orders) { o.Resume(nil) }))
	natstest.Until(t, "the changes", stored("route.mail", "shared.api"))
	goBack()
	natstest.Until(t, "the changes to be stored again", stored("route.mail", "shared.api"))
}

func TestDomainAndInboxPrefix(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t, func(o *server.Options) { o.JetStreamDomain = "hub" })
	nc, _ := s.Connect(nats.CustomInboxPrefix("_mine"))
	js, err := jetstream.NewWithDomain(nc, "hub")
	natstest.Must(t, err)
	orders, err := control.Open(t.Context(), store.NewSpace(js, "other", 0))
	natstest.Must(t, err)
	natstest.Must(t, orders.Change(t.Context(), sms, pause))
	if !watch(t, orders)()[sms].Paused {
		t.Error("the pause was not read back")
	}
}
