// Package message declares what every layer of shaper passes along: a [Message] on its way to a sink,
// and the [Answer] that comes back. It imports no other part of shaper.
package message

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"strings"
	"time"
)

// Message is one unit of work. Sinks only read it.
type Message struct {
	Subject string
	Header  map[string][]string
	Body    []byte

	// Published is when the source stored or received the message.
	Published time.Time
	// Sequence is the message's place in its source. With Published, it identifies the message.
	Sequence uint64

	// Key is the key of the message's line. The worker sets it.
	Key string
	// Attempts counts the calls that have used an attempt so far. The worker sets it.
	Attempts int
	// Origin stands for the route in the message's IDs. The worker sets it.
	Origin Origin
	// Replay is set on a dead letter that is being sent again.
	Replay *Replay
	// Entry is the message's entry in the route's lookup bucket, as it was when the call started. The
	// worker sets it. It is nil on a route with no lookup, and is never stored.
	Entry *Entry `json:"-"`
}

// Replay is what a replayed message keeps from its dead letter.
type Replay struct {
	// ID is the idempotency key to keep. Empty means that the message gets a new one.
	ID string
}

// Origin is a digest of a route's identity.
type Origin [8]byte

// OriginOf returns the Origin of a route.
func OriginOf(namespace, routeID string) Origin {
	sum := sha256.Sum256([]byte(namespace + "\x00" + routeID))
	return Origin(sum[:8])
}

// ID returns the idempotency key: the same in every call for this message on this route.
func (m *Message) ID() string {
	if m.Replay != nil && m.Replay.ID != "" {
		return m.Replay.ID
	}
	return m.Instance()
}

// Instance is like ID, but differs for each replay. It is the Nats-Msg-Id of dead letters and
// results, where a stream must not take a replay's outcome for a duplicate of the first one.
func (m *Message) Instance() string {
	// 32 characters fit the APIs that cap the key at the length of a UUID. The publish time sets
	// apart the messages of a recreated stream, whose sequences start again.
	var id [16]byte
	binary.BigEndian.PutUint64(id[:8], binary.BigEndian.Uint64(m.Origin[:])^m.Sequence)
	binary.BigEndian.PutUint64(id[8:], uint64(m.Published.UnixNano()))
	var text [32]byte
	hex.Encode(text[:], id[:])
	return string(text[:])
}

// HeaderValue returns the first value of a header, whatever the letter case of its name.
func (m *Message) HeaderValue(name string) (string, bool) {
	if values := m.Header[name]; len(values) > 0 {
		return values[0], true
	}
	// The least name wins, so that the answer does not depend on the order of a map.
	var found, value string
	for have, values := range m.Header {
		if len(values) > 0 && strings.EqualFold(have, name) && (found == "" || have < found) {
			found, value = have, values[0]
		}
	}
	return value, found != ""
}

// Size is the number of bytes in the subject, headers and body.
func (m *Message) Size() int {
	size := len(m.Subject) + len(m.Body)
	if len(m.Header) == 0 {
		return size // ranging over an empty map is not free
	}
	for name, values := range m.Header {
		for _, value := range values {
			size += len(name) + len(value) + len(": \r\n")
		}
	}
	return size
}
