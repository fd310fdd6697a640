package support

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

const (
	// historyLag is how long after an event the history can be expected to have it.
	historyLag = history.Delay + 100*time.Millisecond
	// shortSearch bounds the search of backlogs for a message that has been found already.
	shortSearch = 700 * time.Millisecond
	// searchesAtOnce is how many routes are searched together.
	searchesAtOnce = 16
)

// History returns the newest messages of a route that have had a call or an outcome, and match a filter.
func (d Desk) History(ctx context.Context, route shaper.Route, filter history.Filter) (Report, error) {
	filter.RouteID = idOf(route)
	timer.Sleep(ctx, historyLag)
	return d.readHistory(ctx, filter)
}

func (d Desk) readHistory(ctx context.Context, filter history.Filter) (Report, error) {
	result, err := history.Search(ctx, d.Space, filter)
	if err != nil && !store.IsNoJetStream(err) {
		return Report{}, err
	}
	report := Report{Messages: []Message{}, More: result.More, HistoryFrom: result.From, Gaps: result.Gaps}
	if result.From.IsZero() {
		report.Notes = []string{"No history is stored: nothing has been sent lately, history is turned off, or the worker's log says why it cannot be kept."}
	}
	names := map[string]string{}
	for _, route := range d.Routes {
		names[idOf(route)] = route.Name
	}
	for _, m := range result.Messages {
		m.Outcome = cmp.Or(m.Outcome, Unknown)
		report.Messages = append(report.Messages, Message{Route: cmp.Or(names[m.RouteID], m.RouteID), Message: m})
	}
	return report, nil
}

// Trace returns what became of the messages that have an ID, on every route, or where they wait.
func (d Desk) Trace(ctx context.Context, id string) (Report, error) {
	filter := history.Filter{ID: id, Limit: mostPerID}
	report, err := d.readHistory(ctx, filter)
	if err != nil {
		return report, err
	}
	waiting, err := d.searchRoutes(ctx, id, report.Messages)
	if err != nil {
		return report, err
	}
	// A message that was settled a moment ago is in no backlog, and not yet in the history.
	if len(report.Messages) == 0 || slices.ContainsFunc(report.Messages, func(m Message) bool { return m.Outcome == Unknown }) {
		timer.Sleep(ctx, historyLag)
		report, err = d.readHistory(ctx, filter)
		if err != nil {
			return report, err
		}
	}
	report.Notes, report.More = append(report.Notes, waiting.Notes...), report.More || waiting.More
	for _, m := range waiting.Messages {
		at := slices.IndexFunc(report.Messages, func(known Message) bool { return known.RouteID == m.RouteID && known.Identity == m.Identity })
		if at < 0 {
			report.Messages = append(report.Messages, m)
		} else if known := &report.Messages[at]; known.Outcome == Unknown {
			m.Calls = known.Calls
			*known = m
		}
	}
	slices.SortStableFunc(report.Messages, func(a, b Message) int { return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Route, b.Route)) })
	if len(report.Messages) > 0 {
		// Only a gap after the message was published can hide some of its events.
		report.Gaps = slices.DeleteFunc(report.Gaps, func(g history.Gap) bool { return g.To.Before(report.Messages[0].Time) })
	}
	return report, nil
}

// searchRoutes looks for an ID in the backlogs where it can be, given what the history knows of it.
func (d Desk) searchRoutes(ctx context.Context, id string, known []Message) (Report, error) {
	routes := slices.DeleteFunc(slices.Clone(d.Routes), func(route shaper.Route) bool { return d.selectID(route, id).Identity == nil })
	if len(routes) == 0 {
		routes = slices.DeleteFunc(slices.Clone(d.Routes), func(route shaper.Route) bool { return len(known) > 0 && !mayTake(route, known) })
	}
	found, errs := make([]findings, len(routes)), make([]error, len(routes))
	semaphore := make(chan struct{}, searchesAtOnce)
	var group sync.WaitGroup
	for i, route := range routes {
		s := search{desk: d, route: route, includeCancelled: true, Question: inquiry.Question{Selection: d.selectID(route, id), Limit: mostPerID}}
		unsettled := slices.ContainsFunc(known, func(m Message) bool { return m.RouteID == idOf(route) && m.Outcome == Unknown })
		if len(known) > 0 && !unsettled {
			s.timeout = shortSearch
		}
		semaphore <- struct{}{}
		group.Go(func() {
			defer func() { <-semaphore }()
			found[i], errs[i] = s.run(ctx)
			d.addHeldBy(ctx, route, found[i].Messages)
		})
	}
	group.Wait()
	var all Report
	for i, f := range found {
		if errs[i] != nil {
			f.markPartial(routes[i], "what waits could not be searched: %v", errs[i])
		}
		all.Messages, all.Notes, all.More = append(all.Messages, f.Messages...), append(all.Notes, f.Notes...), all.More || f.More
	}
	return all, ctx.Err()
}

// mayTake reports whether a route may have been given one of these messages.
func mayTake(route shaper.Route, msgs []Message) bool {
	var subjects []string
	switch source := route.Source.(type) {
	case sources.JetStream:
		subjects = source.Subjects
	case sources.Core:
		subjects = source.Subjects
	}
	return len(subjects) == 0 || slices.ContainsFunc(msgs, func(m Message) bool {
		return m.RouteID == idOf(route) || subject.Overlap(m.Subject, subjects...)
	})
}
