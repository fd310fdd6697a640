// Package support answers the everyday questions about single messages and keys: what became of this
// message, what waits for this tenant, how much of its quota is left, and can this one be cancelled.
//
// Start at [Desk]. The package guarantees that:
//
//   - Only [Desk.Cancel] changes anything. No search creates a consumer on a route's stream.
//   - Whatever NATS holds is found with no worker running. A running worker adds what only it knows.
//   - A search that could not look everywhere says so in its notes.
//   - Only [Desk.Show] returns headers and bodies.
//
// A waiting message is in its source stream, parked, or only in a worker's memory: search.go looks in all
// three. Package history has what became of the others.
package support

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/shaper"
)

// Desk answers questions about the routes of one configuration file. If a context has a deadline, a search of a
// long backlog ends early, with a note.
type Desk struct {
	Space  store.Space
	Routes []shaper.Route
	// Progress is told each time that some more messages have been looked at. It may be nil, and may be
	// called from several goroutines.
	Progress func(more int)
}

// The outcomes of a message that is not settled. Package history has the others.
const (
	Waiting  = "waiting"
	InFlight = "in_flight"
	// Unknown is for a message of which the history has calls but no outcome.
	Unknown = "unknown"
)

// Where a message waits.
const (
	InSource = "source"
	Parked   = "parked"
	InMemory = "memory"
)

// Report is some messages, oldest first.
type Report struct {
	Messages []Message `json:"messages"`
	// More says that others match too.
	More bool `json:"more"`
	// HistoryFrom is where the history begins, and Gaps is what is missing from it.
	HistoryFrom time.Time     `json:"history_from,omitzero"`
	Gaps        []history.Gap `json:"gaps,omitempty"`
	// Notes are sentences about what the report may lack.
	Notes []string `json:"notes,omitempty"`
}

// Message is what is known of one message on one route.
type Message struct {
	Route string `json:"route"`
	history.Message

	Where  string    `json:"where,omitempty"`
	HeldBy string    `json:"held_by,omitempty"`
	Due    time.Time `json:"due,omitzero"`

	// Whole is set only by Show. Truncated says that it has only the start of the body.
	Whole     *shaper.Message `json:"-"`
	Truncated bool            `json:"-"`

	parked stored.Ref
}

// Route returns the route that has this name or, if none has, this ID.
func (d Desk) Route(name string) (found shaper.Route, ok bool) {
	for _, route := range d.Routes {
		if route.Name == name {
			return route, true
		}
		if route.ID == name && name != "" {
			found, ok = route, true
		}
	}
	return found, ok
}

func idOf(route shaper.Route) string { return cmp.Or(route.ID, route.Name) }

func (d Desk) progress(more int) {
	if d.Progress != nil {
		d.Progress(more)
	}
}

// Classifier returns a classifier that gives a route's messages the same keys as the route's worker does.
func Classifier(route shaper.Route) (*schedule.Classifier, error) {
	var limits []budget.Limit
	for _, limit := range route.Limits {
		limits = append(limits, budget.Limit{Key: limit.Key, Shared: limit.Shared})
	}
	return schedule.NewClassifier(schedule.Shape{
		Key: route.Key, Ordered: route.Ordered, Priority: route.Priority, Bucket: route.Lookup.Bucket, LookupKey: route.Lookup.Key,
		NotBefore: route.NotBefore, Timezone: route.Timezone, CollapseKey: route.Collapse.Key,
	}, limits)
}

// hasJetStream reports false if the server has none, so that only a worker can answer.
func (d Desk) hasJetStream(ctx context.Context) bool {
	_, err := d.Space.StateStream().Census(ctx, "")
	return !store.IsNoJetStream(err)
}

var errNoAnswer = errors.New("its worker does not answer: it may be starting, or of an earlier release")

const (
	// firstAskTimeout is how long to wait for an answer before reading the leases, to see whether any worker runs
	// the route.
	firstAskTimeout = 250 * time.Millisecond
	// secondAskTimeout outlasts the time that a worker gives to a question.
	secondAskTimeout = 4 * time.Second
)

// ask puts a question to a route's worker. The answer is nil if no worker runs the route.
func (d Desk) ask(ctx context.Context, route shaper.Route, q inquiry.Question) (*inquiry.Answer, error) {
	nc := d.Space.Conn()
	// Each request has its own reply subject, since a worker's permissions may cap the answers to one subject.
	inbox := nc.NewInbox()
	answers, err := nc.SubscribeSync(inbox + ".*")
	if err != nil {
		return nil, err
	}
	defer answers.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	data, _ := json.Marshal(q)  // Nothing in it can fail to marshal.
	request := &nats.Msg{Subject: d.Space.Subject("status"), Reply: inbox + ".1", Header: nats.Header{inquiry.Header: {idOf(route)}}, Data: data}
	if err := nc.PublishMsg(request); err != nil {
		return nil, err
	}
	a, err := awaitAnswer(ctx, answers, firstAskTimeout)
	if !errors.Is(err, errNoAnswer) {
		return a, err
	}
	leases, err := lease.Read(ctx, d.Space)
	if holder, held := leases.Holders[control.RouteOwner(idOf(route))]; err == nil && (!held || holder.Stale) {
		return nil, nil
	}
	// A route that was starting has not seen the question.
	request.Reply = inbox + ".2"
	if err := nc.PublishMsg(request); err != nil {
		return nil, err
	}
	return awaitAnswer(ctx, answers, secondAskTimeout)
}

func awaitAnswer(ctx context.Context, answers *nats.Subscription, timeout time.Duration) (*inquiry.Answer, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		m, err := answers.NextMsgWithContext(ctx)
		switch {
		case errors.Is(err, nats.ErrNoResponders):
			return nil, nil
		case errors.Is(err, context.DeadlineExceeded):
			return nil, errNoAnswer
		case err != nil:
			return nil, err
		case m.Header.Get(inquiry.Header) != "":
			a := &inquiry.Answer{}
			if err := json.Unmarshal(m.Data, a); err != nil {
				return nil, fmt.Errorf("the worker's answer cannot be read: %w", err)
			}
			return a, nil
		}
	}
}
