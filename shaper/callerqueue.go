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

// callerQueue is the side of a route with a CallerSource that runs on the holder, the worker with the route's
// lease. It enters the callers of every worker in the scheduler, as messages with no body, and sends each caller's
// worker a grant: leave to make the call now. It keeps nothing beyond one run of the route, since the workers ask
// the next run again. The engine's mutex guards it.
type callerQueue struct {
	runner *runner
	lobby  *lobby // this worker's own callers
	rules  relay.Rules

	byMessage map[*Message]*queuedCaller
	sessions  map[*relay.Session]struct{}
	sequence  uint64
	closed    bool

	// startDelay is how long after its charge every call starts. It was last worked out at startDelayAt.
	startDelay, startDelayAt schedule.Instant

	// link and subscription belong to the runner's goroutine, and need no mutex.
	link         *link
	subscription *nats.Subscription
}

// peer is a worker that has callers.
type peer struct {
	byID    map[uint64]*queuedCaller
	session *relay.Session // nil for this worker
	// stamp came with the peer's last frame, and says how many grants the peer has connections for. grants counts
	// the grants that the peer has been sent.
	stamp  relay.Stamp
	grants uint64
}

// queuedCaller is the holder's record of one caller, whichever worker the caller came to.
type queuedCaller struct {
	id      uint64
	peer    *peer
	item    *schedule.Item
	call    *Call             // set while its call is in flight
	connect *schedule.Connect // set while its worker connects for it
	// connected says that the caller's worker has connected for it since its last call.
	connected bool
	// finished says that the caller's worker is done with the caller, so no refusal needs to be sent.
	finished bool

	// ticket is nil unless the caller came to this worker. reserved is then the sink that has set a connection
	// aside for the caller's next grant.
	ticket   *ticket
	reserved *lobbySink
}

func newCallerQueue(r *runner, l *lobby) *callerQueue {
	return &callerQueue{runner: r, lobby: l, rules: r.plan.callerRules(), byMessage: map[*Message]*queuedCaller{}, sessions: map[*relay.Session]struct{}{}}
}

// open starts to take callers, of this worker and of the others. q may be nil.
func (q *callerQueue) open() {
	if q == nil {
		return
	}
	r, e := q.runner, q.runner.engine
	self := &peer{byID: map[uint64]*queuedCaller{}}
	q.link = &link{classifier: r.classifier, send: func(req relay.Request, own *ticket) {
		e.do(func(now schedule.Instant) { q.handleLocked(self, &req, own, now) })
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
	p := &peer{byID: map[uint64]*queuedCaller{}, session: session}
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
		for id := range p.byID {
			q.handleLocked(p, &relay.Request{Kind: relay.Withdraw, ID: id, Reason: message.ReasonLeft}, nil, now)
		}
	})
}

// close lets go of all callers, whose workers ask the route's next run for them. Calls in flight are not aborted.
func (q *callerQueue) close() {
	if q.subscription != nil {
		_ = q.subscription.Unsubscribe() // It fails only if the connection is closed.
	}
	q.runner.engine.do(func(now schedule.Instant) {
		q.closed = true
		for _, caller := range q.byMessage {
			q.abandonLocked(caller, now)
		}
		for session := range q.sessions {
			session.Close()
		}
	})
	q.lobby.detach(q.link)
}

// handleLocked takes a request. own is set if the caller is this worker's.
func (q *callerQueue) handleLocked(p *peer, req *relay.Request, own *ticket, now schedule.Instant) {
	caller := p.byID[req.ID]
	switch {
	case q.closed || (caller == nil) != (req.Kind == relay.Ask):
		// The request is out of date: the caller may have been refused while the request was on its way.
	case req.Kind == relay.Ask:
		q.admitLocked(&queuedCaller{id: req.ID, peer: p, ticket: own}, req, now)
	case req.Kind == relay.Connected && caller.connect != nil:
		caller.connect.Done(req.Answer, now)
		caller.connect, caller.connected = nil, req.Answer == nil
		if req.Answer != nil && req.Answer.Outcome != Unsent {
			caller.item.Withdraw(&schedule.Disposition{Reason: message.ReasonNoAnswer, Detail: req.Answer.Detail})
		}
	case req.Kind == relay.Done && caller.call != nil && req.Answer != nil:
		caller.finished = req.Answer.Outcome != Unsent
		if caller.call.sink == nil {
			req.Answer.Costs = nil // The estimate was an earlier run's, and stands.
		}
		q.endCallLocked(caller, *req.Answer, now)
	case req.Kind == relay.Withdraw || req.Kind == relay.Done:
		caller.finished = true
		q.abandonLocked(caller, now)
		caller.item.Withdraw(&schedule.Disposition{Reason: cmp.Or(req.Reason, message.ReasonLeft), Detail: "the caller no longer waits"})
	}
	q.runner.markDirtyLocked()
}

// admitLocked puts a new caller in its line.
func (q *callerQueue) admitLocked(caller *queuedCaller, req *relay.Request, now schedule.Instant) {
	r := q.runner
	it := r.engine.freeItems.take()
	if !r.classifier.Apply(it, req.Class) {
		q.replyLocked(caller, relay.Reply{Kind: relay.Refuse, Reason: message.ReasonBadMessage, Detail: "the workers disagree on the route's limits"})
		return
	}
	q.sequence++
	it.Subject, it.Origin, it.Published = req.Subject, r.origin, time.Unix(0, int64(now)).Add(-req.Waited)
	// With no sequence, a caller that an earlier run has judged for overflow is not judged again.
	if req.Waited == 0 {
		it.Sequence = q.sequence
	}
	if req.InFlight {
		// Neighbours with the same Inherited become one call, so each caller gets a value of its own, which is
		// never zero.
		it.Inherited = uint32(q.sequence) | 1<<31
	}
	caller.item, caller.peer.byID[caller.id], q.byMessage[&it.Message] = it, caller, caller
	r.route.AdmitCaller(it, now)
	r.totals.Received++
}

// abandonLocked ends the call or the connect that a caller has under way, with nothing learned from it.
func (q *callerQueue) abandonLocked(caller *queuedCaller, now schedule.Instant) {
	if caller.connect != nil {
		caller.connect.Done(nil, now)
		caller.connect = nil
	}
	if caller.call != nil {
		q.endCallLocked(caller, Answer{Outcome: Unsent}, now)
	}
}

func (q *callerQueue) endCallLocked(caller *queuedCaller, a Answer, now schedule.Instant) {
	caller.call.Answer = a
	q.runner.engine.endCallsLocked([]*Call{caller.call}, now)
	caller.call = nil
}

// endedLocked takes a caller that the scheduler is done with, and refuses it if it still waits.
func (q *callerQueue) endedLocked(it *schedule.Item) {
	caller := q.byMessage[&it.Message]
	delete(q.byMessage, &it.Message)
	delete(caller.peer.byID, caller.id)
	d := it.Disposition
	if d == nil {
		return
	}
	if !d.Drop {
		it.Disposition = &schedule.Disposition{Reason: d.Reason, Detail: d.Detail, Drop: true}
	}
	now := q.runner.engine.clock.now()
	if caller.connect != nil {
		q.abandonLocked(caller, now)
	}
	if !caller.finished && !q.closed {
		q.replyLocked(caller, relay.Reply{Kind: relay.Refuse, Reason: d.Reason, Detail: d.Detail, RetryAfter: q.runner.route.RetryAfter(it, now)})
	}
}

// replyLocked sends a reply to a caller's ticket on this worker, or through the session with the caller's worker.
func (q *callerQueue) replyLocked(caller *queuedCaller, reply relay.Reply) {
	var entry *Entry
	if reply.Kind != relay.Refuse {
		entry = caller.item.Entry
	}
	if caller.ticket != nil {
		caller.ticket.enqueue(linkReply{Reply: reply, link: q.link, entry: entry, sink: caller.reserved})
		caller.reserved = nil
		return
	}
	reply.ID = caller.id
	if entry != nil {
		reply.EntryKey, reply.EntryJSON = entry.Key(), entry.JSON()
	}
	caller.peer.session.Send(reply)
}

// connectLocked has the worker of a line's first caller connect.
func (q *callerQueue) connectLocked(c schedule.Connect) {
	caller := q.byMessage[&c.First.Message]
	caller.connect = &c
	q.replyLocked(caller, relay.Reply{Kind: relay.Connect})
}

// reserveLocked reports whether a caller's worker has a connection for it.
func (q *callerQueue) reserveLocked(m *Message) bool {
	caller := q.byMessage[m]
	if caller.ticket != nil {
		caller.reserved = q.lobby.reserve(m)
		return caller.reserved != nil
	}
	if !caller.connected && caller.peer.grants >= caller.peer.stamp.Credit {
		return false
	}
	caller.connected = false
	caller.peer.grants++
	return true
}

// grantLocked tells a caller's worker to make a call that has just been charged.
func (q *callerQueue) grantLocked(c *Call) {
	caller := q.byMessage[c.Messages[0]]
	caller.call = c
	start := c.call.Started() + q.startDelayLocked(caller.peer.stamp.Delay, c.call.Started())
	q.replyLocked(caller, relay.Reply{Kind: relay.Grant, Start: start, Latest: start + q.slackLocked(), ActualCosts: c.call.ActualCosts()})
}

// startDelayLocked returns how long after its charge a call starts. A grant needs the given delay to reach its
// worker. If only a distant worker's calls started late, they would bunch up with a nearby worker's later calls.
// So every call is put off by the longest recent delay. The result shrinks by 0.2% of the time that passes, which
// is well within a limit's usual margin.
func (q *callerQueue) startDelayLocked(delay time.Duration, now schedule.Instant) schedule.Instant {
	q.startDelay, q.startDelayAt = max(q.startDelay-(now-q.startDelayAt)/500, schedule.Instant(delay)), now
	return q.startDelay
}

// slackLocked returns how late another worker may start a call: four fifths of the narrowest margin among the
// route's limits, kept between 5 ms and 1 s.
func (q *callerQueue) slackLocked() schedule.Instant {
	const least, most = 5 * time.Millisecond, time.Second
	slack := most
	for i := range q.runner.policy.Limits {
		slack = min(slack, q.runner.policy.Limits[i].Config.Margin*4/5)
	}
	return schedule.Instant(max(slack, least))
}

// grantSender is the Sender of a route with a CallerSource. It turns the scheduler's calls into grants. The
// embedded Forwarder supplies the other methods of a Sender, and makes no call.
type grantSender struct {
	Forwarder

	queue *callerQueue
}

// Reserve implements Connector. The engine calls it under its mutex, as it does Send.
func (s grantSender) Reserve(m *Message) bool { return s.queue.reserveLocked(m) }

func (s grantSender) Send(calls []*Call) {
	for _, c := range calls {
		s.queue.grantLocked(c)
	}
}

// wrapSink gives a sink a grantSender, so that its calls become grants. It does nothing if q is nil.
func (q *callerQueue) wrapSink(sink *openSink) {
	if q == nil {
		return
	}
	sender := grantSender{Forwarder: sink.Sender.(Forwarder), queue: q} // The worker has checked the sink.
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
