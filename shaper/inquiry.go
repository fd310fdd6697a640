package shaper

import (
	"cmp"
	"context"
	"encoding/json"
	"runtime"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/history"
)

// This file is the worker's side of package inquiry.

const (
	// inquiryTimeout bounds the work on one question.
	inquiryTimeout = 3 * time.Second
	// mostInquiries is how many questions a worker takes at once. Any more get no answer.
	mostInquiries = 64
	// mostListed bounds the messages in an answer, as max_payload does too.
	mostListed = 10_000
)

// answerInquiry answers in the background, if the route runs here.
func (w *Worker) answerInquiry(routeID string, m *nats.Msg) {
	var q inquiry.Question
	if json.Unmarshal(m.Data, &q) != nil {
		return
	}
	if w.inquiries.Add(1) > mostInquiries {
		w.inquiries.Add(-1)
		return
	}
	go func() {
		defer w.inquiries.Add(-1)
		r := w.runnerOf(routeID)
		if r == nil {
			return
		}
		ctx, cancel := context.WithTimeout(r.running, inquiryTimeout)
		defer cancel()
		if a := r.answerQuestion(ctx, q, int(w.nc.MaxPayload())); a != nil {
			data, _ := json.Marshal(a) // nothing in it can fail to marshal
			// The command says so if it gets no answer.
			_ = m.RespondMsg(&nats.Msg{Header: nats.Header{inquiry.Header: {routeID}}, Data: data})
		}
	}()
}

// answerQuestion returns an answer whose JSON fits in maxPayload, or nil if the route is starting or stopping.
func (r *runner) answerQuestion(ctx context.Context, q inquiry.Question, maxPayload int) *inquiry.Answer {
	a := &inquiry.Answer{}
	if q.Identity != nil {
		// A call that ends while the progress is being stored would otherwise seem never to have been made.
		r.engine.do(func(schedule.Instant) {
			if r.runningLocked() {
				r.findBusyLocked(a, q, func(*schedule.Item) {})
			}
		})
	}
	a.Partial = q.Sync && !r.storeProgress(ctx)
	found := inquiry.Oldest[schedule.Item]{Limit: min(max(q.Limit, 0), mostListed)}
	// Only core messages and callers exist nowhere but in this worker. The command reads all others from NATS.
	onlyHere := r.volatile || r.callers != nil
	collect := func(it *schedule.Item) {
		if onlyHere && it.Ref == 0 && q.Matches(r.classifier, it) {
			a.Total++
			if found.Wants(it.Identity()) {
				found.Add(it.Identity(), *it)
			}
		}
	}
	e := r.engine
	e.mu.Lock()
	running := r.runningLocked()
	if running {
		r.findBusyLocked(a, q, collect)
		r.describeLocked(a, q, e.clock.now())
	}
	if running && onlyHere && q.Limit > 0 {
		// Walk calls the last function between its steps, which lets other work have the mutex.
		finished := r.route.Walk(keyOf(q.Key), collect, func() bool {
			e.mu.Unlock()
			found.Trim()
			runtime.Gosched()
			e.mu.Lock()
			return r.runningLocked() && ctx.Err() == nil && (!q.Any || a.Total == 0)
		})
		a.Partial = a.Partial || !finished
	}
	e.mu.Unlock()
	if !running {
		return nil
	}
	// An identity takes under 64 bytes in JSON.
	a.Busy = a.Busy[:min(len(a.Busy), maxPayload/4/64)]
	items, _ := found.Values()
	a.Messages = listMessages(items, q.Whole, maxPayload/2)
	return a
}

func (r *runner) runningLocked() bool { return r.attached && !r.stopping }

// storeProgress waits until the scheduler has the core messages that have already arrived, and then has the
// route's progress written to its journal. It reports false if ctx ends before that write has been tried.
func (r *runner) storeProgress(ctx context.Context) bool {
	var arrived, batch uint64
	var lost int64
	return r.engine.await(ctx, func(now schedule.Instant) bool {
		if !r.runningLocked() {
			return false
		}
		own, source := r.writers[0], r.reader.State()
		if r.volatile && arrived == 0 {
			arrived, lost = r.totals.Received+uint64(source.Pending), source.Lost
		}
		if batch == 0 && (source.Pending == 0 || r.totals.Received+uint64(source.Lost-lost) >= arrived) {
			r.settler.ackLocked()
			r.setMarkLocked()
			r.route.Maintain(now)
			batch = own.state.NextBatch()
			own.state.Hurry(batch)
		}
		return batch != 0 && own.state.Attempted(batch)
	})
}

// findBusyLocked passes to collect the messages that have left their lines and are not yet settled. Those that
// match and have been sent are added to the answer's Busy.
func (r *runner) findBusyLocked(a *inquiry.Answer, q inquiry.Question, collect func(*schedule.Item)) {
	departed := func(it *schedule.Item) {
		if it.Disposition == nil && q.Matches(r.classifier, it) {
			a.Busy = append(a.Busy, it.Identity())
		}
		collect(it)
	}
	for _, c := range r.inFlight {
		for it := c.call.First; it != nil; it = it.Next() {
			departed(it)
		}
	}
	letters, results := &r.settler.letters, &r.settler.results
	for _, group := range [][]*schedule.Item{letters.waiting, letters.underWay, results.waiting, results.underWay, r.route.Settling()} {
		for _, it := range group {
			departed(it)
		}
	}
}

// describeLocked fills in what an answer says of a cancelled message, and of a key.
func (r *runner) describeLocked(a *inquiry.Answer, q inquiry.Question, now schedule.Instant) {
	if q.Identity != nil {
		a.Dropped = r.orders.droppedLocked(*q.Identity)
	}
	if q.Key == nil {
		return
	}
	report, source := r.route.ReportKey(string(*q.Key), now), r.reader.State()
	a.Key = &inquiry.Key{
		Waiting: report.Waiting, InFlight: len(a.Busy), Oldest: report.Oldest, HeldBy: report.HeldBy,
		Complete: report.Complete && source.Pending == 0 && !source.Full,
	}
	for i, l := range r.policy.Limits {
		b := inquiry.BudgetOf(cmp.Or(l.Name, strconv.Itoa(i+1)), r.route.Limiter(i), report.BudgetKeys[i], now)
		if err := report.Unknown[i]; err != nil {
			b.Balance, b.Unknown = nil, err.Error()
		}
		a.Key.Budgets = append(a.Key.Budgets, b)
	}
}

// listMessages returns the first items, as many as fit in room bytes of JSON.
func listMessages(items []schedule.Item, whole bool, room int) (list []inquiry.Message) {
	const overhead = 96
	for i := range items {
		m := items[i].Message
		if !whole {
			m.Header, m.Body = nil, nil
			if id := history.MessageID(&items[i].Message); id != "" {
				m.Header = map[string][]string{jetstream.MsgIDHeader: {id}}
			}
		}
		// JSON has bytes in base64, which takes a third more room.
		over := m.Size() + len(m.Key) + overhead - room*3/4
		if over > 0 && (i > 0 || over > len(m.Body)) {
			break
		}
		m.Body = m.Body[:len(m.Body)-max(over, 0)]
		room -= (m.Size() + len(m.Key) + overhead) * 4 / 3
		list = append(list, inquiry.Message{Data: store.AppendMessage(nil, &m), Truncated: over > 0, Key: []byte(m.Key), Due: int64(items[i].Due())})
	}
	return list
}
