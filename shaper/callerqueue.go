package shaper

import (
	"cmp"
	"context"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/relay"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// callerQueue is the holder's side of a route with a CallerSource. It enters the callers of every worker
// in the scheduler, as messages with no body, and tells their workers when to call. It keeps nothing
// beyond one run of the route, since those workers ask the next run again. The engine's mutex guards it.
type callerQueue struct {
	runner *runner
	lobby  *lobby // this worker's own callers
	rules  relay.Rules

	turns    map[*Message]*turn
	sessions map[*relay.Session]struct{}
	sequence uint64
	closed   bool

	// lead is how long every call is put off, as of leadAt. See leadLocked.
	lead, leadAt schedule.Instant

	// These belong to the runner's goroutine.
	link         *link
	subscription *nats.Subscription
}

// peer is a worker that has callers.
type peer struct {
	turns   map[uint64]*turn
	session *relay.Session // nil for this worker
	// stamp came with the peer's last frame, and grants counts what the peer has been sent.
	stamp  relay.Stamp
	grants uint64
}

// turn is one caller.
type turn struct {
	id      uint64
	peer    *peer
	item    *schedule.Item
	call    *Call             // set while its call is in flight
	connect *schedule.Connect // set while its worker connects for it
	// connected says that the caller's worker has connected for it since its last call.
	connected bool
	// finished says that the caller's worker needs to hear no more of it.
	finished bool

	// These are for this worker's own callers. reserved has the connection that the next grant comes with.
	ticket   *ticket
	reserved *lobbySink
}

func newCallerQueue(r *runner, l *lobby) *callerQueue {
	return &callerQueue{runner: r, lobby: l, rules: r.plan.callerRules(), turns: map[*Message]*turn{}, sessions: map[*relay.Session]struct{}{}}
}

// open starts to take callers, of this worker and of the others. q may be nil.
func (q *callerQueue) open() {
	if q == nil {
		return
	}
	r, e := q.runner, q.runner.engine
	self := &peer{turns: map[uint64]*turn{}}
	q.link = &link{classifier: r.classifier, send: func(req relay.Request, t *ticket) {
		e.do(func(now schedule.Instant) { q.handleLocked(self, &req, t, now) })
	}}
	q.lobby.attach(q.link)
	if r.env.JS == nil {
		return // Without JetStream there is only one worker.
	}
	var err error
	q.subscription, err = relay.Serve(r.env.Conn, callersSubject(r.env), q.rules, e.clock.now, q.serve)
	if err != nil {
		r.log.Warn("the callers of other workers cannot be heard", zap.Error(err))
	}
}

func callersSubject(env Env) string { return env.Namespace + ".callers." + env.RouteID }

// serve takes another worker's requests until its session ends, and then forgets its callers.
func (q *callerQueue) serve(session *relay.Session) {
	e := q.runner.engine
	p := &peer{turns: map[uint64]*turn{}, session: session}
	e.do(func(schedule.Instant) {
		q.sessions[session] = struct{}{}
		if q.closed {
			session.Close()
		}
	})
	session.Run(func(stamp relay.Stamp, requests []relay.Request) {
		e.do(func(now schedule.Instant) {
			p.stamp = stamp
			for i := range requests {
				q.handleLocked(p, &requests[i], nil, now)
			}
		})
	})
	e.do(func(now schedule.Instant) {
		delete(q.sessions, session)
		for id := range p.turns {
			q.handleLocked(p, &relay.Request{Kind: relay.Withdraw, ID: id, Reason: message.ReasonLeft}, nil, now)
		}
	})
}

// close lets go of all callers, whose workers take them to the route's next run. Their calls go on.
func (q *callerQueue) close() {
	if q.subscription != nil {
		_ = q.subscription.Unsubscribe() // It fails only if the connection is closed.
	}
	q.runner.engine.do(func(now schedule.Instant) {
		q.closed = true
		for _, t := range q.turns {
			q.abandonLocked(t, now)
		}
		for session := range q.sessions {
			session.Close()
		}
	})
	q.lobby.detach(q.link)
}

// handleLocked takes a request. own is set if the caller is this worker's.
func (q *callerQueue) handleLocked(p *peer, req *relay.Request, own *ticket, now schedule.Instant) {
	t := p.turns[req.ID]
	switch {
	case q.closed || (t == nil) != (req.Kind == relay.Ask):
		// A request may cross the refusal of its caller.
	case req.Kind == relay.Ask:
		q.admitLocked(&turn{id: req.ID, peer: p, ticket: own}, req, now)
	case req.Kind == relay.Connected && t.connect != nil:
		t.connect.Done(req.Answer, now)
		t.connect, t.connected = nil, req.Answer == nil
		if req.Answer != nil && req.Answer.Outcome != Unsent {
			t.item.Withdraw(&schedule.Disposition{Reason: message.ReasonNoAnswer, Detail: req.Answer.Detail})
		}
	case req.Kind == relay.Done && t.call != nil && req.Answer != nil:
		t.finished = req.Answer.Outcome != Unsent
		if t.call.sink == nil {
			req.Answer.Costs = nil // The estimate was an earlier run's, and stands.
		}
		q.endCallLocked(t, *req.Answer, now)
	case req.Kind == relay.Withdraw || req.Kind == relay.Done:
		t.finished = true
		q.abandonLocked(t, now)
		t.item.Withdraw(&schedule.Disposition{Reason: cmp.Or(req.Reason, message.ReasonLeft), Detail: "the caller no longer waits"})
	}
	q.runner.markDirtyLocked()
}

func (q *callerQueue) admitLocked(t *turn, req *relay.Request, now schedule.Instant) {
	r := q.runner
	it := r.engine.freeItems.take()
	if !r.classifier.Apply(it, req.Class) {
		q.replyLocked(t, relay.Reply{Kind: relay.Refuse, Reason: message.ReasonBadMessage, Detail: "the workers disagree on the route's limits"})
		return
	}
	q.sequence++
	it.Subject, it.Origin, it.Published = req.Subject, r.origin, time.Unix(0, int64(now)).Add(-req.Waited)
	// With no sequence, a caller that an earlier run has judged for overflow is not judged again.
	if req.Waited == 0 {
		it.Sequence = q.sequence
	}
	if req.InFlight {
		it.Inherited = uint32(q.sequence) | 1<<31
	}
	t.item, t.peer.turns[t.id], q.turns[&it.Message] = it, t, t
	r.route.AdmitCaller(it, now)
	r.totals.Received++
}

// abandonLocked ends the call or the connect that a caller has under way, with nothing learned from it.
func (q *callerQueue) abandonLocked(t *turn, now schedule.Instant) {
	if t.connect != nil {
		t.connect.Done(nil, now)
		t.connect = nil
	}
	if t.call != nil {
		q.endCallLocked(t, Answer{Outcome: Unsent}, now)
	}
}

func (q *callerQueue) endCallLocked(t *turn, a Answer, now schedule.Instant) {
	t.call.Answer = a
	q.runner.engine.endCallsLocked([]*Call{t.call}, now)
	t.call = nil
}

// endedLocked takes a caller that the scheduler is done with, and refuses it if it still waits.
func (q *callerQueue) endedLocked(it *schedule.Item) {
	t := q.turns[&it.Message]
	delete(q.turns, &it.Message)
	delete(t.peer.turns, t.id)
	d := it.Disposition
	if d == nil {
		return
	}
	if !d.Drop {
		it.Disposition = &schedule.Disposition{Reason: d.Reason, Detail: d.Detail, Drop: true}
	}
	now := q.runner.engine.clock.now()
	if t.connect != nil {
		q.abandonLocked(t, now)
	}
	if !t.finished && !q.closed {
		q.replyLocked(t, relay.Reply{Kind: relay.Refuse, Reason: d.Reason, Detail: d.Detail, RetryAfter: q.runner.route.RetryAfter(it, now)})
	}
}

func (q *callerQueue) replyLocked(t *turn, reply relay.Reply) {
	var entry *Entry
	if reply.Kind != relay.Refuse {
		entry = t.item.Entry
	}
	if t.ticket != nil {
		t.ticket.tell(news{Reply: reply, link: q.link, entry: entry, sink: t.reserved})
		t.reserved = nil
		return
	}
	reply.ID = t.id
	if entry != nil {
		reply.EntryKey, reply.EntryJSON = entry.Key(), entry.JSON()
	}
	t.peer.session.Send(reply)
}

// connectLocked has the worker of a line's first caller connect.
func (q *callerQueue) connectLocked(c schedule.Connect) {
	t := q.turns[&c.First.Message]
	t.connect = &c
	q.replyLocked(t, relay.Reply{Kind: relay.Connect})
}

// reserveLocked reports whether a caller's worker has a connection for it.
func (q *callerQueue) reserveLocked(m *Message) bool {
	t := q.turns[m]
	if t.ticket != nil {
		t.reserved = q.lobby.reserve(m)
		return t.reserved != nil
	}
	if !t.connected && t.peer.grants >= t.peer.stamp.Credit {
		return false
	}
	t.connected = false
	t.peer.grants++
	return true
}

// grantLocked tells a caller's worker to make a call that has just been charged.
func (q *callerQueue) grantLocked(c *Call) {
	t := q.turns[c.Messages[0]]
	t.call = c
	start := c.call.Started() + q.leadLocked(t.peer.stamp.Delay, c.call.Started())
	q.replyLocked(t, relay.Reply{Kind: relay.Grant, Start: start, Latest: start + q.slackLocked(), ActualCosts: c.call.ActualCosts()})
}

// leadLocked returns how long after its charge a call starts. If a far worker's calls alone were put
// off, they would land among later calls of a near one. So all calls are put off by the longest delay
// of late. That shrinks by 0.2% of the time that passes, which is well within a limit's usual margin.
func (q *callerQueue) leadLocked(delay time.Duration, now schedule.Instant) schedule.Instant {
	q.lead, q.leadAt = max(q.lead-(now-q.leadAt)/500, schedule.Instant(delay)), now
	return q.lead
}

// slackLocked returns how late another worker may start a call: within most of the narrowest margin.
func (q *callerQueue) slackLocked() schedule.Instant {
	const least, most = 5 * time.Millisecond, time.Second
	slack := most
	for i := range q.runner.policy.Limits {
		slack = min(slack, q.runner.policy.Limits[i].Config.Margin*4/5)
	}
	return schedule.Instant(max(slack, least))
}

// turnSender is the Sender of a route with a CallerSource. It turns the scheduler's calls into grants,
// and takes the rest from a Forwarder that makes no call.
type turnSender struct {
	Forwarder

	queue *callerQueue
}

// Reserve implements Connector. The engine calls it under its mutex, as it does Send.
func (s turnSender) Reserve(m *Message) bool { return s.queue.reserveLocked(m) }

func (s turnSender) Send(calls []*Call) {
	for _, c := range calls {
		s.queue.grantLocked(c)
	}
}

// takeOver makes a sink's calls into grants. q may be nil.
func (q *callerQueue) takeOver(sink *openSink) {
	if q == nil {
		return
	}
	sender := turnSender{Forwarder: sink.Sender.(Forwarder), queue: q} // The worker has checked the sink.
	sink.Sender, sink.connector = sender, sender
}

// noMessages is the Reader of a route with a CallerSource.
type noMessages struct{ read bool }

func (n *noMessages) Read(ctx context.Context, buf []Message) ([]Message, error) {
	if n.read {
		<-ctx.Done()
	}
	n.read = true
	return buf, ctx.Err()
}

func (*noMessages) Ack([]uint64)                {}
func (*noMessages) SetWindow(int)               {}
func (*noMessages) State() SourceState          { return SourceState{} }
func (*noMessages) Mark() []byte                { return nil }
func (*noMessages) Stop()                       {}
func (*noMessages) Close(context.Context) error { return nil }
