package history

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/table"
)

// MostMessages is the most that one search returns.
const MostMessages = 100_000

// Filter chooses messages. A zero field matches all.
type Filter struct {
	RouteID string
	// ID is a publisher's Nats-Msg-Id, or shaper's own.
	ID  string
	Key *string
	// Outcome is an outcome, or a reason.
	Outcome string
	// Since leaves out the messages that nothing has happened to since.
	Since time.Time
	// Limit is how many of the newest to return. Zero is MostMessages.
	Limit int
	// Progress is told how many segments have been dealt with, of how many.
	Progress func(done, total int)
}

// Result is what a search has found.
type Result struct {
	// Messages are in the order of their last events. More says that earlier ones match too.
	Messages []Message
	More     bool
	// From is when the oldest part of the history was stored. It is zero if there is none.
	From time.Time
	// Gaps has those that reach past the filter's Since, oldest first.
	Gaps []Gap
}

// search is one call of Search.
type search struct {
	Filter

	stream store.Stream
	// instance is the filter's ID, decoded. It is valid if isInstance, which says that the ID has the form of
	// shaper's own.
	instance   instanceID
	isInstance bool
	// segments has the newest first.
	segments []indexedSegment
	found    map[instanceID]*match
}

type indexedSegment struct {
	index

	id string
}

// match is a message that the filter matches, with the time of the last event that did.
type match struct {
	Message

	instance instanceID
	last     int64
}

// Search returns the newest messages that a filter matches, each with all that is on record of it.
// It creates nothing.
func Search(ctx context.Context, space store.Space, filter Filter) (Result, error) {
	s := &search{Filter: filter, stream: streamOf(space), found: map[instanceID]*match{}}
	s.instance, s.isInstance = parseInstanceID(s.ID)
	s.ID, s.Limit = table.ShortKey(s.ID), min(cmp.Or(s.Limit, MostMessages), MostMessages)
	if s.Key != nil {
		s.Key = new(table.ShortKey(*s.Key))
	}
	result, err := s.run(ctx)
	if err != nil {
		return Result{}, fmt.Errorf("reading the history: %w", err)
	}
	return result, nil
}

func (s *search) run(ctx context.Context) (result Result, err error) {
	census, err := s.stream.Census(ctx, s.subject(recordsToken, "*"))
	if err != nil || census.Replicas == 0 {
		return result, err
	}
	oldest, err := s.stream.Next(ctx, s.subject(">"), 0)
	if err != nil || oldest == nil {
		return result, err
	}
	result.From = oldest.Time
	if err := s.readIndexes(ctx, census); err != nil {
		return result, err
	}
	if err := s.find(ctx); err != nil {
		return result, err
	}
	result.More = len(s.found) > s.Limit
	matches := s.keepNewest(s.Limit)
	if err := s.addEvents(ctx, matches); err != nil {
		return result, err
	}
	for _, m := range matches {
		slices.SortStableFunc(m.Calls, func(a, b Call) int { return a.At.Compare(b.At) })
		result.Messages = append(result.Messages, m.Message)
	}
	result.Gaps, err = s.readGaps(ctx)
	return result, err
}

func (s *search) subject(tokens ...string) string {
	return s.stream.Subject(append([]string{"history"}, tokens...)...)
}

// each visits the stream's messages under a subject.
func (s *search) each(ctx context.Context, subject string, visit func(*store.Stored) error) error {
	return s.stream.Scan(ctx, subject, 0, 0, func(batch []*store.Stored) error {
		for _, m := range batch {
			if err := visit(m); err != nil {
				return fmt.Errorf("message %d of stream %s: %w", m.Sequence, s.stream.Config.Name, err)
			}
		}
		return nil
	})
}

func (s *search) eachEvent(ctx context.Context, segment string, visit func(*event)) error {
	return s.each(ctx, s.subject(recordsToken, segment), func(m *store.Stored) error { return readRecord(m.Data, visit) })
}

// readIndexes lists the segments that have records.
func (s *search) readIndexes(ctx context.Context, records store.Census) error {
	indexes := map[string]index{}
	err := s.each(ctx, s.subject(indexToken, "*"), func(m *store.Stored) (err error) {
		indexes[strings.TrimPrefix(m.Subject, s.subject(indexToken, ""))], err = decodeIndex(m.Data)
		return err
	})
	for subject := range records.Subjects {
		id := strings.TrimPrefix(subject, s.subject(recordsToken, ""))
		x, ok := indexes[id]
		if !ok {
			x = noIndex
		}
		s.segments = append(s.segments, indexedSegment{x, id})
	}
	slices.SortFunc(s.segments, func(a, b indexedSegment) int { return cmp.Compare(b.last, a.last) })
	return err
}

func (s *search) readGaps(ctx context.Context) (gaps []Gap, err error) {
	// A gap is stored again as it grows, with the same start.
	byStart := map[int64]Gap{}
	err = s.each(ctx, s.subject(gapToken), func(m *store.Stored) error {
		gap, err := decodeGap(m.Data)
		if !gap.To.Before(s.Since) {
			byStart[gap.From.UnixMilli()] = gap
		}
		return err
	})
	return slices.SortedFunc(maps.Values(byStart), func(a, b Gap) int { return a.From.Compare(b.From) }), err
}

// find fills found with the newest matches, and one more than the limit if there is one.
func (s *search) find(ctx context.Context) error {
	since := s.Since.UnixMilli()
	for i, segment := range s.segments {
		if s.Progress != nil {
			s.Progress(i, len(s.segments))
		}
		if segment.last < since || !s.mayMatch(&segment.index) {
			continue
		}
		err := s.eachEvent(ctx, segment.id, func(e *event) {
			if e.number[ended] < since || !s.matches(e) {
				return
			}
			m := s.found[e.instance()]
			if m == nil {
				m = &match{Message: e.message(), instance: e.instance()}
				s.found[m.instance] = m
			}
			m.last = max(m.last, e.number[ended])
		})
		if err != nil {
			return err
		}
		if len(s.found) > s.Limit {
			since = s.keepNewest(s.Limit + 1)[0].last
		}
	}
	return nil
}

func (s *search) matches(e *event) bool {
	return (s.RouteID == "" || e.text[routeID] == s.RouteID) &&
		(s.Key == nil || e.text[key] == *s.Key) &&
		(s.Outcome == "" || e.text[outcome] == s.Outcome || e.text[reason] == s.Outcome) &&
		(s.ID == "" || e.text[messageID] == s.ID || e.text[keptID] == s.ID || s.isInstance && e.instance() == s.instance)
}

// mayMatch reports false only if no event of a segment matches.
func (s *search) mayMatch(x *index) bool {
	has := func(field int, text string) bool { return text == "" || x.mayHave(textTerm(field, text)) }
	return has(routeID, s.RouteID) &&
		(s.Key == nil || has(key, *s.Key)) &&
		(has(outcome, s.Outcome) || has(reason, s.Outcome)) &&
		(has(messageID, s.ID) || s.isInstance && (has(keptID, s.ID) || x.mayHave(s.instance.term())))
}

// keepNewest leaves only the newest n in found, and returns them, oldest first.
func (s *search) keepNewest(n int) []*match {
	all := slices.SortedFunc(maps.Values(s.found), func(a, b *match) int {
		return cmp.Or(cmp.Compare(a.last, b.last), a.Compare(b.Identity))
	})
	older := max(len(all)-n, 0)
	for _, m := range all[:older] {
		delete(s.found, m.instance)
	}
	return all[older:]
}

// clockSlack allows for a publish time that is on another server's clock than the events.
const clockSlack = time.Minute

// addEvents gives the matches their calls and outcomes. A message's events may lie in several segments,
// and the filter need not match them all.
func (s *search) addEvents(ctx context.Context, matches []*match) error {
	for _, segment := range s.segments {
		if !slices.ContainsFunc(matches, func(m *match) bool {
			return segment.first <= m.last && segment.last >= m.Time.Add(-clockSlack).UnixMilli() && segment.mayHave(m.instance.term())
		}) {
			continue
		}
		err := s.eachEvent(ctx, segment.id, func(e *event) {
			if m := s.found[e.instance()]; m != nil {
				e.applyTo(&m.Message)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
