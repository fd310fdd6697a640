// Package history keeps what became of each message: its calls, and its outcome. It stores no body, no
// header but the publisher's Nats-Msg-Id, and nothing of a receiver's answer but the status.
//
// A worker starts at [Writer], and a command at [Search]. The package guarantees that:
//
//   - Recording never blocks and never fails. What cannot be stored is reported as a [Gap].
//   - History takes a small share of the storage, and stops well before parking has to (stream.go).
//   - A search reads only a small part of a full history (index.go).
//
// A worker packs the events of all its routes into records (record.go), of which it stores a few a second.
// Its records form segments, each on a subject of its own, and a finished segment gets an index.
package history

import (
	"time"

	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// The outcomes of a message.
const (
	Delivered    = "delivered"
	Dropped      = "dropped"
	DeadLettered = "dead_lettered"
)

// IdentityOf returns a message's Identity.
func IdentityOf(m *message.Message) stored.Identity {
	return stored.Identity{Sequence: m.Sequence, Published: m.Published.UnixNano()}
}

// Message is what is known of one message on one route.
type Message struct {
	stored.Identity `json:"-"`

	RouteID string `json:"route_id"`
	// ID is shaper's own, and MessageID is the publisher's Nats-Msg-Id.
	ID        string    `json:"id"`
	MessageID string    `json:"message_id,omitempty"`
	Key       string    `json:"key"`
	Subject   string    `json:"subject"`
	Time      time.Time `json:"published"`
	Calls     []Call    `json:"calls"`
	// Outcome is empty if none is on record. Reason says why a message was not delivered.
	Outcome string    `json:"outcome"`
	Reason  string    `json:"reason,omitempty"`
	Settled time.Time `json:"settled,omitzero"`
}

// Call is one call to the sink.
type Call struct {
	At      time.Time `json:"at"`
	Seconds float64   `json:"seconds"`
	// Status is 0 if the receiver gave none. Detail may then say what went wrong.
	Status int    `json:"status,omitempty"`
	Answer string `json:"answer"`
	Detail string `json:"detail,omitempty"`
}

// Gap is a stretch of time of which one worker could not store every event.
type Gap struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
	// Events counts the calls and outcomes that are missing.
	Events int    `json:"events"`
	Why    string `json:"why"`
}

// extend makes the gap cover another too.
func (g *Gap) extend(other Gap) {
	if g.Events == 0 {
		*g = other
		return
	}
	if other.From.Before(g.From) {
		g.From = other.From
	}
	if other.To.After(g.To) {
		g.To = other.To
	}
	g.Events += other.Events
}
