package store_test

import (
	"errors"
	"reflect"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/proptest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

func TestAMessageComesBackAndAPrefixOfItIsRefused(t *testing.T) {
	t.Parallel()
	text := rapid.Map(rapid.SliceOf(rapid.Byte()), func(b []byte) string { return string(b) })
	proptest.Check(t, func(t *rapid.T) {
		m := message.Message{
			Subject: text.Draw(t, "subject"), Body: []byte(text.Draw(t, "body")),
			Sequence: rapid.Uint64().Draw(t, "sequence"), Published: time.Unix(0, rapid.Int64().Draw(t, "published")),
		}
		if rapid.Bool().Draw(t, "with headers") {
			m.Header = rapid.MapOfN(text, rapid.SliceOfN(text, 1, 3), 1, 4).Draw(t, "headers")
		}
		if rapid.Bool().Draw(t, "replayed") {
			m.Replay = &message.Replay{ID: text.Draw(t, "id")}
		}
		data := store.AppendMessage([]byte{1}, &m)
		f := store.ReadFields(data, 1)
		if got := f.Message(); f.Err() != nil || f.More() || !reflect.DeepEqual(got, m) {
			t.Fatalf("got %+v, %v", got, f.Err())
		}
		f = store.ReadFields(data[:rapid.IntRange(0, len(data)-1).Draw(t, "cut")], 1)
		if f.Message(); !errors.Is(f.Err(), store.ErrDamaged) {
			t.Fatalf("a prefix gave %v", f.Err())
		}
	})
}
