package support

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

// mostPerID bounds the messages that are reported for one ID, which a publisher may use many times.
const mostPerID = 100

func selectKey(key *string) inquiry.Selection {
	if key == nil {
		return inquiry.Selection{}
	}
	return inquiry.Selection{Key: new([]byte(*key))}
}

// selectID chooses the messages of a route that have an ID. Its Identity is set if shaper made the ID for
// this route, so that no backlog has to be read.
func (d Desk) selectID(route shaper.Route, id string) inquiry.Selection {
	selection := inquiry.Selection{ID: []byte(id)}
	// A publisher's ID may be 32 hexadecimal digits too, but is then all but sure to fail this test.
	identity, ok := history.ParseID(id, message.OriginOf(d.Space.Namespace, idOf(route)))
	if age := time.Since(time.Unix(0, identity.Published)); ok && identity.Sequence < 1<<44 && age.Abs() < 10*365*24*time.Hour {
		selection.Identity = &identity
	}
	return selection
}

// Queue returns the oldest messages that wait on a route or are in flight: all, or those with a key.
// A limit of zero is history.MostMessages.
func (d Desk) Queue(ctx context.Context, route shaper.Route, key *string, limit int) (Report, error) {
	limit = min(cmp.Or(limit, history.MostMessages), history.MostMessages)
	s := search{desk: d, route: route, Question: inquiry.Question{Selection: selectKey(key), Limit: limit}}
	f, err := s.run(ctx)
	return f.Report, err
}

// Show returns the waiting messages of a route that have an ID, with their headers and bodies.
func (d Desk) Show(ctx context.Context, route shaper.Route, id string) (Report, error) {
	s := search{desk: d, route: route, Question: inquiry.Question{Selection: d.selectID(route, id), Limit: mostPerID, Whole: true}}
	f, err := s.run(ctx)
	if err == nil {
		d.addHeldBy(ctx, route, f.Messages)
	}
	return f.Report, err
}

// addHeldBy asks the worker what holds back waiting messages. Without an answer, they stay unexplained.
func (d Desk) addHeldBy(ctx context.Context, route shaper.Route, msgs []Message) {
	heldBy := map[string]string{}
	for i := range msgs {
		m := &msgs[i]
		if m.Outcome != Waiting || !m.Due.IsZero() {
			continue
		}
		if _, known := heldBy[m.Key]; !known {
			a, err := d.ask(ctx, route, inquiry.Question{Selection: selectKey(&m.Key)})
			switch {
			case err != nil:
				return
			case a == nil:
				heldBy[m.Key] = noWorker
			default:
				heldBy[m.Key] = a.Key.HeldBy
			}
		}
		m.HeldBy = heldBy[m.Key]
	}
}

const noWorker = "no worker runs the route"

// Wait returns once every message that was published before Wait began is settled: all of a route's messages, or
// those with a key. After each search that cannot show this, it calls pending with a message that still waits, or
// with the reason why the search was incomplete.
func (d Desk) Wait(ctx context.Context, route shaper.Route, key *string, pending func(Report)) error {
	selection := selectKey(key)
	_, inStream := route.Source.(sources.JetStream)
	if !inStream {
		// A core message counts as published when the worker gets it, so the worker catches up first.
		_, _ = d.ask(ctx, route, inquiry.Question{Sync: true}) // The searches report any fault.
	}
	selection.UpTo = time.Now().UnixNano()
	if census, err := d.Space.StateStream().Census(ctx, ""); err == nil && !census.Now.IsZero() {
		selection.UpTo = census.Now.UnixNano()
	}
	// A message that moves, within a worker's memory or to a smaller record, can slip past one search, so two must agree.
	for empty := 0; ; {
		began := time.Now()
		s := search{desk: d, route: route, Question: inquiry.Question{Selection: selection, Limit: 1, Any: true}}
		// The search must not be cut short by the deadline, which is for the whole wait.
		unbounded, cancel := context.WithCancel(context.WithoutCancel(ctx))
		stop := context.AfterFunc(ctx, cancel)
		f, err := s.run(unbounded)
		stop()
		cancel()
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case store.IsTransient(err):
			f.markPartial(route, "%v", err)
		case err != nil:
			return err
		}
		// NATS has all that waits on a stream's route, so there a silent worker hides nothing.
		if f.total == 0 && err == nil && (inStream || !f.partial) {
			empty++
			if empty == 2 {
				return nil
			}
			continue
		}
		empty = 0
		pending(f.Report)
		// A search of a long backlog is work for NATS, so it takes at most a third of the time.
		if !timer.Sleep(ctx, max(2*time.Since(began), 100*time.Millisecond)) {
			return ctx.Err()
		}
	}
}

// Find returns the messages of a route that have an ID and are not settled, cancelled ones too.
func (d Desk) Find(ctx context.Context, route shaper.Route, id string) (Report, error) {
	s := search{desk: d, route: route, includeCancelled: true, Question: inquiry.Question{Selection: d.selectID(route, id), Limit: mostPerID}}
	f, err := s.run(ctx)
	return f.Report, err
}

// Orderer stores a change of a route's orders, and returns once every worker has it.
type Orderer func(edit func(*control.Orders)) error

// Cancel orders the worker to drop messages that Find returned, and returns each with its outcome. The outcome is
// Dropped if the order came in time, and otherwise InFlight or Unknown. A message that is in flight gets no
// further call.
func (d Desk) Cancel(ctx context.Context, route shaper.Route, msgs []Message, order Orderer) ([]Message, error) {
	err := order(func(o *control.Orders) {
		for _, m := range msgs {
			o.AddCancel(control.Cancel{Identity: m.Identity, Key: []byte(m.Key), Parked: m.parked})
		}
	})
	if err != nil {
		return nil, err
	}
	msgs = slices.Clone(msgs)
	for i := range msgs {
		m := &msgs[i]
		m.Outcome, err = d.outcomeOfCancel(ctx, route, inquiry.Selection{Identity: &m.Identity})
		m.Reason = ""
		switch {
		case err != nil:
			return nil, fmt.Errorf("the order is stored, but there is no telling whether it came in time: %w", err)
		case m.Outcome == history.Dropped:
			m.Reason = string(message.ReasonPurged)
		case m.Outcome == Unknown:
			if err := order(func(o *control.Orders) { o.RemoveCancel(m.Identity) }); err != nil {
				return nil, err
			}
		}
	}
	return msgs, nil
}

// outcomeOfCancel looks at a message once the order is in force. If it still waits then, it will never be sent.
func (d Desk) outcomeOfCancel(ctx context.Context, route shaper.Route, selection inquiry.Selection) (string, error) {
	s := search{desk: d, route: route, includeCancelled: true, Question: inquiry.Question{Selection: selection, Limit: 1}}
	f, err := s.run(ctx)
	switch {
	case err != nil:
		return "", err
	case f.partial:
		return "", errors.New(f.Notes[0])
	case len(s.isBusy) > 0:
		return InFlight, nil
	case len(f.Messages) > 0:
		return history.Dropped, nil
	}
	if a, err := d.ask(ctx, route, inquiry.Question{Selection: selection}); err != nil || a == nil || !a.Dropped {
		return Unknown, err
	}
	return history.Dropped, nil
}
