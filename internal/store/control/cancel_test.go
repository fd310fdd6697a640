package control_test

import (
	"reflect"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/stored"
)

func TestOnlyAValueThatCancelsHasFormat3(t *testing.T) {
	t.Parallel()
	orders, space := open(t, natstest.Start(t))
	bucket, err := space.JS.KeyValue(t.Context(), space.Name("control"))
	natstest.Must(t, err)
	change := func(edit func(*control.Orders), want string) {
		t.Helper()
		natstest.Must(t, orders.Change(t.Context(), sms, edit))
		entry, err := bucket.Get(t.Context(), sms)
		natstest.Must(t, err)
		if got := string(entry.Value()); got != want {
			t.Fatalf("stored %s, want %s", got, want)
		}
	}
	cancel := control.Cancel{Identity: stored.Identity{Sequence: 7, Published: 1777626000000000001}, Key: []byte("acme"), Parked: 130}
	change(func(o *control.Orders) {
		o.Pause(nil)
		o.AddCancel(cancel)
		o.AddCancel(cancel)
	}, `{"version":3,"paused":true,"cancels":[{"sequence":7,"published":1777626000000000001,"key":"YWNtZQ==","parked":130}]}`)
	all, err := control.Read(t.Context(), space)
	natstest.Must(t, err)
	if got := all[sms].Cancels; !reflect.DeepEqual(got, []control.Cancel{cancel}) {
		t.Errorf("read %+v", got)
	}
	change(func(o *control.Orders) { o.RemoveCancel(cancel.Identity) }, `{"version":1,"paused":true}`)
}
