package inquiry

import (
	"slices"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/stored"
)

// Selection chooses some of a route's messages. A zero field matches all.
type Selection struct {
	// Key is the key of a line, or of a budget. It is bytes since it need not be UTF-8.
	Key *[]byte `json:"key,omitempty"`
	// ID is a publisher's Nats-Msg-Id, or the ID that a replay has kept. Identity names one message. With
	// both, a message needs only one of them.
	ID       []byte           `json:"id,omitempty"`
	Identity *stored.Identity `json:"identity,omitempty"`
	// UpTo is the latest publish time, in Unix nanoseconds.
	UpTo int64 `json:"up_to,omitempty"`
}

// Matches reports whether the selection includes a message, which c must have classified.
func (s *Selection) Matches(c *schedule.Classifier, it *schedule.Item) bool {
	if s.UpTo != 0 && it.Published.UnixNano() > s.UpTo || s.Key != nil && !c.HasKey(it, string(*s.Key)) {
		return false
	}
	if len(s.ID) > 0 && (history.MessageID(&it.Message) == string(s.ID) || it.Replay != nil && it.Replay.ID == string(s.ID)) {
		return true
	}
	if s.Identity != nil {
		return it.Identity() == *s.Identity
	}
	return len(s.ID) == 0
}

// Oldest keeps a value for each of the oldest messages that it is shown, in bounded memory.
type Oldest[T any] struct {
	// Limit is how many to keep.
	Limit int

	kept []entry[T]
	// cutoff is the newest message in kept. It is nil until a message has had to be left out.
	cutoff *stored.Identity
}

type entry[T any] struct {
	id    stored.Identity
	value T
}

// Wants reports false if a message is newer than all that will be kept.
func (o *Oldest[T]) Wants(id stored.Identity) bool {
	return o.cutoff == nil || id.Compare(*o.cutoff) <= 0
}

// Add keeps a value for now. A later value for the same message replaces it.
func (o *Oldest[T]) Add(id stored.Identity, value T) { o.kept = append(o.kept, entry[T]{id, value}) }

// Trim lets go of the values past Limit, once there are many. It is separate from Add so that the sorting can be
// done outside a lock.
func (o *Oldest[T]) Trim() {
	if len(o.kept) > 2*o.Limit {
		o.sort()
	}
}

func (o *Oldest[T]) sort() {
	slices.Reverse(o.kept)
	slices.SortStableFunc(o.kept, func(a, b entry[T]) int { return a.id.Compare(b.id) })
	o.kept = slices.CompactFunc(o.kept, func(a, b entry[T]) bool { return a.id == b.id })
	if len(o.kept) > o.Limit {
		o.kept = slices.Delete(o.kept, o.Limit, len(o.kept))
		o.cutoff = &stored.Identity{}
		if o.Limit > 0 {
			*o.cutoff = o.kept[o.Limit-1].id
		}
	}
}

// Values returns what is kept, oldest first, and whether there were more.
func (o *Oldest[T]) Values() (values []T, more bool) {
	o.sort()
	for _, e := range o.kept {
		values = append(values, e.value)
	}
	return values, o.cutoff != nil
}
