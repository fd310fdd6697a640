package schedule

import (
	"reflect"
	"strings"
	"testing"

	"github.com/shaper/shaper/message"
)

func TestARecordsFactOfFormat1Opens(t *testing.T) {
	overflow := &Disposition{Reason: message.ReasonOverflow, Detail: "too fast"}
	for value, rec := range map[string]record{
		"\x1c\xd0\x0f":                          {sequence: 7, left: 0b1110, stamp: 1000},
		"\x1c\xd0\x0f\x18\x22overflow too fast": {sequence: 7, left: 0b1110, stamp: 1000, condemned: []condemned{{0b1100, overflow}}},
	} {
		r := newRig(t, Shape{}, policyOf())
		r.route.parked.writeRecord(&rec)
		want(t, "what is written", r.state.Values.Get("r\x0e"), value)

		got := record{sequence: 7, left: 0b1111, stamp: 1000}
		if r.route.parked.recallRecord(&got); !reflect.DeepEqual(got, rec) {
			t.Errorf("read %+v, want %+v", got, rec)
		}
		other := record{sequence: 7, left: 0b1111, stamp: 1001}
		if r.route.parked.recallRecord(&other); other.left != 0b1111 || other.condemned != nil {
			t.Errorf("a record of a stream that was created again got %+v", other)
		}
	}
}

func TestABatchStoresFactsBeforeItRemovesAny(t *testing.T) {
	r := newRig(t, Shape{}, policyOf())
	for i := range uint64(20) {
		r.state.Values.Set(recordKey(i), "old")
	}
	r.save()
	for i := range uint64(20) {
		r.state.Values.Set(recordKey(i), "")
		r.state.Values.Set(recordKey(100+i), "new")
	}
	var values string
	for _, e := range r.state.Batch(r.now).Entries {
		values += string(e.Value) + ","
	}
	want(t, "values", values, strings.Repeat("new,", 20)+strings.Repeat(",", 20))
}
