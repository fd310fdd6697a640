package support

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/store/journal"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sources"
)

// search looks for the waiting messages of one route. A message only moves from the worker's memory or
// its source to parking, so looking in that order misses none.
type search struct {
	inquiry.Question

	desk  Desk
	route shaper.Route
	// includeCancelled also finds the messages that have been cancelled and are still to be dropped.
	includeCancelled bool
	// countAll counts every match, also past the Limit.
	countAll bool
	// timeout bounds the reading of backlogs. Zero is no bound.
	timeout time.Duration

	classifier     *schedule.Classifier
	parking        *parking.Store
	hasCancelOrder map[stored.Identity]bool
	isBusy         map[stored.Identity]bool
	oldest         inquiry.Oldest[Message]
	// seen has every match so far. It is filled only for countAll or Any.
	seen map[stored.Identity]bool
	// unread has the parked messages that must be read to know whether they match.
	unread []stored.Ref
}

// findings is the result of a search.
type findings struct {
	Report

	// total is the number of matches, if the search counted them.
	total int
	// partial says that there may be matches which the search did not see.
	partial bool
	// answer is nil if no worker answered.
	answer *inquiry.Answer
}

// markPartial notes why the search may have missed some matches.
func (f *findings) markPartial(route shaper.Route, format string, args ...any) {
	f.partial, f.Notes = true, append(f.Notes, fmt.Sprintf("Route %s: %s.", route.Name, fmt.Sprintf(format, args...)))
}

var errEnough = errors.New("enough has been found")

func (s *search) run(ctx context.Context) (f findings, err error) {
	s.classifier, err = Classifier(s.route)
	if err != nil {
		return f, err
	}
	s.Sync, s.oldest.Limit, s.parking = true, s.Limit, parking.Look(s.desk.Space)
	s.hasCancelOrder, s.isBusy, s.seen = map[stored.Identity]bool{}, map[stored.Identity]bool{}, map[stored.Identity]bool{}
	hasJetStream := s.desk.hasJetStream(ctx)
	if hasJetStream {
		orders, err := control.Read(ctx, s.desk.Space)
		if orders == nil {
			return f, err
		}
		for _, c := range orders[control.RouteOwner(idOf(s.route))].Cancels {
			s.hasCancelOrder[c.Identity] = true
		}
	}
	unlisted, err := s.searchWorker(ctx, &f)
	if err != nil {
		return f, err
	}
	if hasJetStream {
		if err := s.searchNATS(ctx, &f); err != nil {
			return f, err
		}
	}
	f.Messages, f.More = s.oldest.Values()
	f.More, f.total = f.More || unlisted > 0, len(s.seen)+unlisted
	f.Messages, err = s.readTagged(ctx, f.Messages)
	return f, err
}

// searchWorker asks the route's worker for the matches that only it has. It returns how many of them the worker
// left out of its list.
func (s *search) searchWorker(ctx context.Context, f *findings) (unlisted int, err error) {
	q := s.Question
	// The worker lists cancelled messages too.
	q.Limit, q.Any = q.Limit+len(s.hasCancelOrder), q.Any && len(s.hasCancelOrder) == 0
	f.answer, err = s.desk.ask(ctx, s.route, q)
	if errors.Is(err, errNoAnswer) {
		f.markPartial(s.route, "%v, so this is only what NATS holds", err)
		return 0, nil
	}
	if f.answer == nil {
		return 0, err
	}
	if f.answer.Partial && !q.Any || f.answer.Partial && f.answer.Total == 0 {
		f.markPartial(s.route, "its worker was too busy to give a full answer")
	}
	for _, id := range f.answer.Busy {
		s.isBusy[id] = true
	}
	for _, listed := range f.answer.Messages {
		// AppendMessage writes no version.
		fields := store.ReadFields(append([]byte{1}, listed.Data...), 1)
		m := fields.Message()
		if err := fields.Err(); err != nil {
			return 0, fmt.Errorf("the worker's answer cannot be read: %w", err)
		}
		m.Key = string(listed.Key)
		found := s.describe(&m, InMemory, listed.Due)
		found.Truncated = listed.Truncated
		s.add(found)
	}
	return f.answer.Total - len(f.answer.Messages), nil
}

// searchNATS looks through the source's stream, and then through the parked records.
func (s *search) searchNATS(parent context.Context, f *findings) error {
	timeout := s.timeout
	if deadline, ok := parent.Deadline(); ok {
		// The other half is for what comes after the search.
		timeout = min(cmp.Or(timeout, time.Hour), max(time.Until(deadline)/2, 1))
	}
	ctx := parent
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(parent, timeout)
		defer cancel()
	}
	state, err := s.desk.loadState(ctx, control.RouteOwner(idOf(s.route)))
	if err == nil && !s.satisfied() {
		err = s.searchSource(ctx, state.Mark())
	}
	if err == nil && !s.satisfied() {
		err = s.parking.Browse(ctx, idOf(s.route), s.classifier, func(rec stored.Record) error { return s.searchRecord(ctx, rec, state) })
	}
	if err == nil {
		err = s.readUnread(ctx)
	}
	switch {
	case errors.Is(err, errEnough):
		return nil
	case err != nil && ctx.Err() != nil && parent.Err() == nil:
		f.markPartial(s.route, "its backlog is long, and only a part of it was searched")
		return nil
	}
	return err
}

// loadState reads the journal of a route or a shared limit.
func (d Desk) loadState(ctx context.Context, owner string) (*checkpoint.State, error) {
	state := checkpoint.New()
	_, err := journal.Look(d.Space).Load(ctx, owner, state.Restore)
	return state, err
}

// satisfied reports whether the search needs only one match, and has it.
func (s *search) satisfied() bool { return s.Any && len(s.seen) > 0 }

// wants reports false if a message, and every later one, is of no interest.
func (s *search) wants(id stored.Identity) bool {
	return !s.satisfied() && (s.UpTo == 0 || id.Published <= s.UpTo) && (s.countAll || s.oldest.Wants(id))
}

func (s *search) searchSource(ctx context.Context, mark []byte) error {
	source, ok := s.route.Source.(sources.JetStream)
	if !ok {
		return nil
	}
	var only uint64
	if s.Identity != nil {
		only = s.Identity.Sequence
	}
	space := s.desk.Space
	env := shaper.Env{Conn: space.Conn(), JS: space.JS, Namespace: space.Namespace, RouteID: idOf(s.route)}
	return source.Browse(ctx, env, mark, only, func(m *message.Message) bool {
		s.desk.progress(1)
		if !s.wants(history.IdentityOf(m)) {
			return false
		}
		s.consider(m, InSource, 0)
		return true
	})
}

// searchRecord judges a parked record's messages by their tags where it can, which saves reading them.
func (s *search) searchRecord(ctx context.Context, rec stored.Record, state *checkpoint.State) error {
	waiting := schedule.Unsettled(&state.Values, rec)
	s.desk.progress(bits.OnesCount64(waiting))
	for i, tag := range rec.All() {
		id, ref := stored.Identity{Sequence: tag.Sequence, Published: tag.Published}, stored.NewRef(rec.Sequence, i)
		inLine := s.Key == nil || tag.Key == table.ShortKey(string(*s.Key))
		switch {
		case waiting&(1<<i) == 0 || !s.wants(id):
			// The message is settled, or too new.
		case s.Identity != nil && id != *s.Identity && (!tag.Replay || len(s.ID) == 0):
			// Another message is wanted. Only a replay could have the wanted ID under another Identity.
		case !inLine && s.classifier.OnlyLineKeys():
			// The key differs, and no limit has another key that could match.
		case inLine && (len(s.ID) == 0 || s.Identity != nil && id == *s.Identity):
			// The tag alone shows that the message matches.
			s.add(Message{Message: history.Message{Identity: id}, parked: ref})
		default:
			s.unread = append(s.unread, ref)
		}
	}
	if s.satisfied() {
		return errEnough
	}
	if len(s.unread) < readAtOnce {
		return nil
	}
	return s.readUnread(ctx)
}

// readAtOnce bounds the parked messages that are in memory together.
const readAtOnce = 1024

func (s *search) readUnread(ctx context.Context) error {
	msgs, err := s.parking.Read(ctx, idOf(s.route), s.unread)
	for i := range msgs {
		if msgs[i].Subject != "" {
			s.consider(&msgs[i], Parked, s.unread[i])
		}
	}
	s.unread = s.unread[:0]
	return err
}

func (s *search) classify(m *message.Message) *schedule.Item {
	it := &schedule.Item{Message: *m}
	s.classifier.Classify(it)
	return it
}

// consider keeps a message if it matches.
func (s *search) consider(m *message.Message, where string, ref stored.Ref) {
	if it := s.classify(m); s.Matches(s.classifier, it) {
		found := s.describe(&it.Message, where, int64(it.Due()))
		found.parked = ref
		s.add(found)
	}
}

func (s *search) add(m Message) {
	if s.hasCancelOrder[m.Identity] && !s.includeCancelled && !s.isBusy[m.Identity] {
		return
	}
	if s.countAll || s.Any {
		s.seen[m.Identity] = true
	}
	if s.oldest.Wants(m.Identity) {
		s.oldest.Add(m.Identity, m)
		s.oldest.Trim()
	}
}

// describe returns what a Report says of a waiting message. m must have its Key.
func (s *search) describe(m *message.Message, where string, due int64) Message {
	m.Origin = message.OriginOf(s.desk.Space.Namespace, idOf(s.route))
	found := Message{Route: s.route.Name, Where: where, Message: history.Message{
		Identity: history.IdentityOf(m), RouteID: idOf(s.route), ID: m.ID(), MessageID: history.MessageID(m),
		Key: m.Key, Subject: m.Subject, Time: m.Published, Calls: []history.Call{}, Outcome: Waiting,
	}}
	switch {
	case s.isBusy[found.Identity]:
		found.Outcome = InFlight
	case s.hasCancelOrder[found.Identity]:
		found.Outcome, found.Reason = history.Dropped, string(message.ReasonPurged)
	case due > time.Now().UnixNano():
		found.Due = time.Unix(0, due)
	}
	if s.Whole {
		found.Whole = m
	}
	return found
}

// readTagged reads the messages that are known only by their tags, and leaves out those that have gone since.
func (s *search) readTagged(ctx context.Context, found []Message) ([]Message, error) {
	all := []Message{}
	for chunk := range slices.Chunk(found, readAtOnce) {
		refs := make([]stored.Ref, len(chunk))
		for i, m := range chunk {
			if m.Where == "" {
				refs[i] = m.parked
			}
		}
		msgs, err := s.parking.Read(ctx, idOf(s.route), refs)
		if err != nil {
			return nil, err
		}
		for i, m := range chunk {
			if msgs[i].Subject != "" {
				it := s.classify(&msgs[i])
				m = s.describe(&it.Message, Parked, int64(it.Due()))
				m.parked = refs[i]
			}
			if m.Where != "" {
				all = append(all, m)
			}
		}
	}
	return all, nil
}
