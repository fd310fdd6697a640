// Package handover lets a route restart or move without waiting for its calls in flight.
//
// The run that stops lists those calls in the route's [Log] before it lets the route go, and a
// [Reporter] adds each answer when it comes. The next run reads the log into an [Inheritance]. It does
// not send a listed message, but waits for the old call's answer and treats that as its own. So no
// message is in flight twice at once, and no outcome is lost.
//
// A Reporter writes at least once a second. One that cannot write aborts its calls after three
// seconds, and one that has been silent for five is taken to have crashed.
//
// The run that stops starts at [NewReporter], and the next run at [Inherit].
package handover

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shaper/shaper/message"
)

// Log is a route's append-only log of records. Several workers write to it at once.
type Log interface {
	// MaxRecord is the most bytes in a record.
	MaxRecord() int
	Append(ctx context.Context, record []byte) error
	// Read visits in order the records that come after a position. Positions start at 1.
	Read(ctx context.Context, after uint64, visit func(position uint64, record []byte) error) error
	// Trim removes the records up to and including a position.
	Trim(ctx context.Context, last uint64) error
}

const (
	heartbeatEvery = time.Second
	writeTimeout   = 2 * time.Second
	crashedAfter   = 5 * time.Second
)

const version = 1

// record is what one write adds to the log. A record with no Events only says that Run still lives.
type record struct {
	Version int `json:"version"`
	// Run is the random name of the run that wrote the record.
	Run    string  `json:"run"`
	Events []event `json:"events,omitempty"`
}

// event is news of one call: its start (Messages), its end (Answer), or that a later run has dealt
// with that answer for some of the messages (Used).
type event struct {
	Call     callID      `json:"call"`
	Messages []messageID `json:"messages,omitempty"`
	Answer   *answer     `json:"answer,omitempty"`
	Used     []messageID `json:"used,omitempty"`
}

type callID struct {
	Run    string `json:"run"`
	Number int    `json:"n"`
}

// messageID is a message's sequence and publish time.
type messageID [2]uint64

func idOf(m *message.Message) messageID { return messageID{m.Sequence, uint64(m.Published.UnixNano())} }

// answer is the stored form of a message.Answer. It leaves out the quota, which would be out of date.
type answer struct {
	Outcome      string        `json:"outcome"`
	Detail       string        `json:"detail,omitempty"`
	Only         []int         `json:"only,omitzero"`
	Status       int           `json:"status,omitempty"`
	Body         []byte        `json:"body,omitempty"`
	Truncated    bool          `json:"truncated,omitempty"`
	MayHaveActed bool          `json:"may_have_acted,omitempty"`
	Wait         time.Duration `json:"wait,omitempty"`
	WholeRoute   bool          `json:"whole_route,omitempty"`
}

var outcomeNames = []string{
	message.Failed: "failed", message.Delivered: "delivered", message.Throttled: "throttled", message.Outage: "outage",
	message.Rejected: "rejected", message.Unusable: "unusable", message.Dropped: "dropped", message.Unsent: "unsent",
}

// storedAnswer cuts the body so that, in base64, the answer fits in a record of maxRecord bytes.
func storedAnswer(a *message.Answer, maxRecord int) *answer {
	body := a.Body[:min(len(a.Body), maxRecord/2)]
	return &answer{
		Outcome: outcomeNames[a.Outcome], Detail: a.Detail, Only: slices.Clone(a.Only), Status: a.Status, Body: body,
		Truncated: a.Truncated || len(body) < len(a.Body), MayHaveActed: a.MayHaveActed, Wait: a.Wait, WholeRoute: a.WholeRoute,
	}
}

func (a *answer) restore() message.Answer {
	return message.Answer{
		Outcome: message.Outcome(max(slices.Index(outcomeNames, a.Outcome), 0)), Detail: a.Detail, Only: a.Only, Status: a.Status, Body: a.Body,
		Truncated: a.Truncated, MayHaveActed: a.MayHaveActed, Wait: a.Wait, WholeRoute: a.WholeRoute,
	}
}

// write appends events in as few records as hold them. Writing an event twice does no harm.
func write(ctx context.Context, log Log, run string, events []event) error {
	data, err := json.Marshal(record{version, run, events})
	if err != nil {
		return err
	}
	if half := len(events) / 2; len(data) > log.MaxRecord() && half > 0 {
		if err := write(ctx, log, run, events[:half]); err != nil {
			return err
		}
		return write(ctx, log, run, events[half:])
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	return log.Append(ctx, data)
}

func decode(data []byte) (r record, err error) {
	if err = json.Unmarshal(data, &r); r.Version > version {
		return r, fmt.Errorf("it has format %d, from a newer shaper: upgrade this one", r.Version)
	}
	return r, err
}

// MemoryLog is a Log for a worker with no JetStream. The zero value is empty.
type MemoryLog struct {
	mu      sync.Mutex
	trimmed uint64
	records [][]byte
}

// MaxRecord implements Log.
func (*MemoryLog) MaxRecord() int { return 16 << 20 }

// Append implements Log.
func (l *MemoryLog) Append(_ context.Context, record []byte) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.records = append(l.records, record)
	return nil
}

// Read implements Log.
func (l *MemoryLog) Read(_ context.Context, after uint64, visit func(uint64, []byte) error) error {
	l.mu.Lock()
	trimmed, records := l.trimmed, l.records
	l.mu.Unlock()
	for i := max(after, trimmed) - trimmed; i < uint64(len(records)); i++ {
		if err := visit(trimmed+i+1, records[i]); err != nil {
			return err
		}
	}
	return nil
}

// Trim implements Log.
func (l *MemoryLog) Trim(_ context.Context, last uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if last > l.trimmed {
		l.records, l.trimmed = slices.Clone(l.records[last-l.trimmed:]), last
	}
	return nil
}
