// Package control keeps what operators have ordered: pauses, rates and purges. An order reaches every
// worker, and outlasts a restart.
//
// Commands start at [Store.Change], and workers at [Store.Watch]. The package guarantees that:
//
//   - Two changes at once both take effect, because each is a compare-and-set.
//   - Orders are read from the bucket's leader, so a replica that lags cannot lift a pause.
//   - Orders that cannot be understood count as a pause.
//   - A running worker stores again the orders that NATS has lost.
package control

import (
	"bytes"
	"slices"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/stored"
)

// Orders is all that is in force for one route or one shared limit. Keys are users' data, so they are
// bytes: a JSON string would mangle those that are not UTF-8.
type Orders struct {
	Paused     bool     `json:"paused,omitempty"`
	PausedKeys [][]byte `json:"paused_keys,omitempty"`
	Rates      []Rate   `json:"rates,omitempty"`
	Purges     []Purge  `json:"purges,omitempty"`
	Resets     []Reset  `json:"resets,omitempty"`
	Cancels    []Cancel `json:"cancels,omitempty"`
}

// Rate replaces the rate of a limit, or of one of its keys.
type Rate struct {
	// Limit is the limit's identity, as LimitIDs gives it.
	Limit string `json:"limit"`
	// Key is nil for the whole limit. It points to the key's bytes otherwise, which may be none.
	Key  *[]byte         `json:"key,omitempty"`
	Rate algorithms.Rate `json:"rate"`
	// Until is when the order lapses. Zero means never.
	Until time.Time `json:"until,omitzero"`
}

// Purge drops the waiting messages of a route, or of one line, that were published up to Before on
// the server's clock.
type Purge struct {
	Key    *[]byte   `json:"key,omitempty"`
	Before time.Time `json:"before"`
}

// Cancel drops one waiting message. The worker removes the order once the message is settled.
type Cancel struct {
	stored.Identity

	// Key is that of the message's line, and Parked is where the message was parked, if it was.
	Key    []byte     `json:"key,omitempty"`
	Parked stored.Ref `json:"parked,omitempty"`
}

// AddCancel adds c, in place of any earlier order for the same message.
func (o *Orders) AddCancel(c Cancel) {
	o.RemoveCancel(c.Identity)
	o.Cancels = append(o.Cancels, c)
}

// RemoveCancel removes the order to cancel a message.
func (o *Orders) RemoveCancel(id stored.Identity) {
	o.Cancels = slices.DeleteFunc(o.Cancels, func(c Cancel) bool { return c.Identity == id })
}

// Reset ends what the receiver's answers hold back: for the route and all its lines, or for one line.
// The worker removes the order once it has carried it out.
type Reset struct {
	Key *[]byte `json:"key,omitempty"`
	// At tells the order from another for the same key.
	At time.Time `json:"at"`
}

// Equal reports whether r and other are the same order.
func (r Reset) Equal(other Reset) bool { return sameKey(r.Key, other.Key) && r.At.Equal(other.At) }

// AddReset adds r, in place of any earlier reset of the same key.
func (o *Orders) AddReset(r Reset) {
	o.Resets = append(slices.DeleteFunc(o.Resets, func(q Reset) bool { return sameKey(q.Key, r.Key) }), r)
}

// RemoveReset removes r.
func (o *Orders) RemoveReset(r Reset) { o.Resets = slices.DeleteFunc(o.Resets, r.Equal) }

// Empty reports whether no order is in force.
func (o *Orders) Empty() bool {
	return !o.Paused && len(o.PausedKeys) == 0 && len(o.Rates) == 0 && len(o.Purges) == 0 && len(o.Resets) == 0 && len(o.Cancels) == 0
}

// Pause holds one line, or the whole route if key is nil.
func (o *Orders) Pause(key *[]byte) {
	o.Resume(key)
	if key == nil {
		o.Paused = true
	} else {
		o.PausedKeys = append(o.PausedKeys, *key)
	}
}

// Resume lifts what Pause ordered for the same key, and reports whether there was such an order.
func (o *Orders) Resume(key *[]byte) bool {
	if key == nil {
		was := o.Paused
		o.Paused = false
		return was
	}
	had := len(o.PausedKeys)
	o.PausedKeys = slices.DeleteFunc(o.PausedKeys, func(k []byte) bool { return bytes.Equal(k, *key) })
	return len(o.PausedKeys) < had
}

// SetRate adds r, in place of any rate for the same limit and key.
func (o *Orders) SetRate(r Rate) {
	o.UnsetRate(r.Limit, r.Key)
	o.Rates = append(o.Rates, r)
}

// UnsetRate removes the rate for a limit and key, and reports whether there was one.
func (o *Orders) UnsetRate(limit string, key *[]byte) bool {
	had := len(o.Rates)
	o.Rates = slices.DeleteFunc(o.Rates, func(r Rate) bool { return r.Limit == limit && sameKey(r.Key, key) })
	return len(o.Rates) < had
}

// AddPurge adds p, in place of any earlier purge of the same key.
func (o *Orders) AddPurge(p Purge) {
	o.RemovePurge(p)
	o.Purges = append(o.Purges, p)
}

// RemovePurge removes the purges that p covers: those of the same key that reach no later.
func (o *Orders) RemovePurge(p Purge) {
	o.Purges = slices.DeleteFunc(o.Purges, func(q Purge) bool { return sameKey(q.Key, p.Key) && !q.Before.After(p.Before) })
}

// Lapsed reports whether the order has run out.
func (r Rate) Lapsed(now time.Time) bool { return !r.Until.IsZero() && !r.Until.After(now) }

func (o *Orders) dropLapsed(now time.Time) {
	o.Rates = slices.DeleteFunc(o.Rates, func(r Rate) bool { return r.Lapsed(now) })
}

func sameKey(a, b *[]byte) bool {
	if a == nil || b == nil {
		return a == b
	}
	return bytes.Equal(*a, *b)
}
