package shaper

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/relay"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

// expiryGrace is how long past max_wait a worker waits before it refuses a caller by itself. The holder's refusal
// should come first, since only the holder can say when to try again.
const expiryGrace = 100 * time.Millisecond

// ticket is one caller's stay in a lobby. Start at [lobby.ServeHTTP].
type ticket struct {
	lobby   *lobby
	caller  *Caller
	arrived time.Time

	// The lobby's mutex guards these.
	id   uint64
	link *link // the link through which a turn was last asked for, or nil
	// classified is the caller's message, with the line and costs that the classifier of classifiedBy gave it.
	classified   schedule.Item
	classifiedBy *link
	inFlight     bool

	wake    chan struct{}
	inboxMu sync.Mutex
	inbox   []linkReply
}

// linkReply is a holder's Reply, together with the link that it came through and the caller's lookup entry.
type linkReply struct {
	relay.Reply

	link  *link
	entry *Entry
	// sink has a connection set aside for a Grant. It is nil if none was free.
	sink *lobbySink
}

// discard gives back the connection of a grant that is not used.
func (reply *linkReply) discard() {
	if reply.sink != nil {
		reply.sink.Unreserve(&Message{Entry: reply.entry})
		reply.sink.release()
	}
}

// enqueue gives a reply to the caller's goroutine. It never blocks, and may be called under any mutex.
func (t *ticket) enqueue(reply linkReply) {
	t.inboxMu.Lock()
	t.inbox = append(t.inbox, reply)
	t.inboxMu.Unlock()
	signal(t.wake)
}

func (t *ticket) nextReply() (reply linkReply, ok bool) {
	t.inboxMu.Lock()
	defer t.inboxMu.Unlock()
	if len(t.inbox) == 0 {
		return reply, false
	}
	reply, t.inbox = t.inbox[0], t.inbox[1:]
	return reply, true
}

// ServeHTTP takes a request from its arrival to the end of its answer.
func (l *lobby) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	caller, refusal := l.settings.Load().accept(w, r)
	if refusal == nil {
		defer caller.Release()
		t := &ticket{lobby: l, caller: caller, arrived: time.Now(), wake: make(chan struct{}, 1)}
		refusal = t.serve()
	}
	if refusal != nil {
		l.refuse(w, refusal)
	}
}

// serve waits for the caller's turn and makes its call. It returns nil if the caller has had its
// answer, or has left.
func (t *ticket) serve() (refusal *Refusal) {
	l := t.lobby
	maxWait := l.settings.Load().plan.MaxWait
	t.enter()
	defer func() { t.leave(refusal) }()
	var expired <-chan time.Time
	for {
		for reply, ok := t.nextReply(); ok; reply, ok = t.nextReply() {
			switch reply.Kind {
			case relay.Refuse:
				return refusalOf(&reply.Reply)
			case relay.Connect:
				t.connect(&reply, maxWait)
			case relay.Grant:
				if t.call(&reply, maxWait) {
					return nil
				}
			}
		}
		if expired == nil {
			expired = time.After(maxWait + expiryGrace - time.Since(t.arrived))
		}
		select {
		case <-t.wake:
		case <-t.caller.Request.Context().Done():
			return nil
		case <-l.closed:
			return &Refusal{Status: http.StatusServiceUnavailable, Reason: message.ReasonShutdown, Detail: "the route is stopping here"}
		case <-expired:
			detail := "it waited longer than " + maxWait.String()
			if l.link.Load() == nil {
				detail += ", and no worker that holds the route can be reached"
			}
			return &Refusal{Status: http.StatusTooManyRequests, Reason: message.ReasonExpired, Detail: detail}
		}
	}
}

func refusalOf(r *relay.Reply) *Refusal {
	refusal := &Refusal{Status: http.StatusTooManyRequests, Reason: r.Reason, Detail: r.Detail, RetryAfter: r.RetryAfter}
	switch r.Reason {
	case message.ReasonBadMessage:
		refusal.Status = http.StatusBadRequest
	case message.ReasonNoAnswer:
		refusal.Status = http.StatusBadGateway
	default:
	}
	return refusal
}

// enter puts the caller in the lobby, and asks for its turn if a holder is known.
func (t *ticket) enter() {
	l := t.lobby
	t.caller.Published = t.arrived
	if link := l.link.Load(); link != nil {
		t.classify(link) // A large body takes long, so this is not left to askLocked.
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lastID++
	t.id, l.tickets[l.lastID] = l.lastID, t
	if link := l.link.Load(); link != nil {
		t.askLocked(link, 0)
	}
}

func (t *ticket) classify(by *link) {
	t.classified, t.classifiedBy = schedule.Item{}, by
	classify(&t.classified, &t.caller.Message, message.Origin{}, by.classifier, t.lobby.settings.Load().sink)
}

// askLocked asks a holder for the caller's turn. waited is zero unless the caller arrived before the link existed.
func (t *ticket) askLocked(to *link, waited time.Duration) {
	if t.classifiedBy != to {
		t.classify(to)
	}
	if d := t.classified.Disposition; d != nil {
		t.enqueue(linkReply{Reply: relay.Reply{Kind: relay.Refuse, Reason: d.Reason, Detail: d.Detail}})
		return
	}
	const longestSubject = 256
	subject := t.classified.Subject[:min(len(t.classified.Subject), longestSubject)]
	t.link = to
	t.sendLocked(relay.Request{Kind: relay.Ask, Subject: subject, Class: t.classified.Class(), Waited: waited, InFlight: t.inFlight})
}

func (t *ticket) sendLocked(req relay.Request) {
	req.ID = t.id
	t.link.send(req, t)
}

// leave takes the caller out of its line, unless its call has ended.
func (t *ticket) leave(refusal *Refusal) {
	l, reason := t.lobby, message.ReasonLeft
	if refusal != nil {
		reason = refusal.Reason
	}
	l.mu.Lock()
	if l.tickets[t.id] != nil && t.link != nil {
		t.sendLocked(relay.Request{Kind: relay.Withdraw, Reason: reason})
	}
	t.setInFlightLocked(false)
	delete(l.tickets, t.id)
	l.mu.Unlock()
	for reply, ok := t.nextReply(); ok; reply, ok = t.nextReply() {
		reply.discard()
	}
}

func (t *ticket) setInFlightLocked(inFlight bool) {
	if inFlight && !t.inFlight {
		t.lobby.inFlight++
	} else if !inFlight && t.inFlight {
		t.lobby.inFlight--
	}
	t.inFlight = inFlight
}

// dial waits until the sink has a free connection. It returns nil, or what kept it from connecting.
func (t *ticket) dial(reply *linkReply, maxWait time.Duration) *Answer {
	sink := t.lobby.useSink()
	if sink == nil {
		return &Answer{Outcome: Unsent}
	}
	defer sink.release()
	if reply.link.client != nil {
		sink.Grow() // Asking for each connection would cost each call a round trip to the holder.
	}
	ctx, cancel := context.WithDeadline(t.caller.Request.Context(), t.arrived.Add(maxWait))
	defer cancel()
	return sink.Connect(ctx, &Message{Entry: reply.entry})
}

// connect makes a connection for a caller that is next, and has not been charged.
func (t *ticket) connect(reply *linkReply, maxWait time.Duration) {
	answer := t.dial(reply, maxWait)
	if answer != nil && answer.Outcome == Unsent {
		// The caller is about to leave, which ends its line's wait.
		return
	}
	t.lobby.mu.Lock()
	defer t.lobby.mu.Unlock()
	if t.link == reply.link {
		t.sendLocked(relay.Request{Kind: relay.Connected, Answer: answer})
	}
}

// call uses a grant, if it is still good. It reports false if the caller must wait for another grant.
func (t *ticket) call(reply *linkReply, maxWait time.Duration) (finished bool) {
	l, c := t.lobby, t.caller
	ctx := c.Request.Context()
	if reply.sink == nil && t.dial(reply, maxWait) == nil {
		reply.sink = l.reserve(&Message{Entry: reply.entry})
	}
	if early := time.Duration(reply.Start - l.engine.clock.now()); early > 0 {
		timer.Sleep(ctx, early)
	}
	if !t.start(reply) {
		reply.discard()
		return false
	}
	defer reply.sink.release()
	c.Release()
	refusal := reply.sink.Forward(c, newCostReader(reply.ActualCosts), func(a Answer) {
		finished = a.Outcome != Unsent || a.MayHaveActed
		a.Body = nil // The holder has no use for it.
		t.report(&a, finished)
	})
	if refusal != nil {
		refusal.write(c.Writer)
	}
	return finished
}

// start reports whether a grant may be used now. If not, the caller gets its place back.
func (t *ticket) start(reply *linkReply) bool {
	l := t.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	if t.link != reply.link || t.caller.Request.Context().Err() != nil {
		return false
	}
	inTime := l.engine.allowed()
	if reply.link.client != nil {
		inTime = l.engine.clock.now() <= reply.Latest
		if !inTime {
			l.lateGrant.Do(func() {
				l.env.Log.Warn("a turn came too late from the route's holder to be used safely, so its caller waits for another: if that is frequent, raise the limits' margin")
			})
		}
	}
	if !inTime || reply.sink == nil {
		t.sendLocked(relay.Request{Kind: relay.Done, Answer: &Answer{Outcome: Unsent}})
		return false
	}
	t.setInFlightLocked(true)
	m := &t.caller.Message
	m.Key, m.Entry, m.Sequence = t.classified.Key, reply.entry, t.id
	return true
}

// report tells the holder what came of the caller's call. finished says that the caller needs no further turn.
func (t *ticket) report(a *Answer, finished bool) {
	l := t.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	t.setInFlightLocked(false)
	if finished && a.Outcome == Unsent {
		return // The caller left before any answer, and is withdrawn next.
	}
	t.sendLocked(relay.Request{Kind: relay.Done, Answer: a})
	if finished {
		delete(l.tickets, t.id)
	} else if link := l.link.Load(); link != nil && link != t.link {
		t.askLocked(link, time.Since(t.arrived))
	}
}

// parsedCosts maps the text of each actual cost that a holder has asked for to its *template.ActualCost.
var parsedCosts sync.Map

// newCostReader returns nil if there are no costs to read.
func newCostReader(texts []string) CostReader {
	var costs []*template.ActualCost
	for _, text := range texts {
		parsed, known := parsedCosts.Load(text)
		if !known {
			cost, err := template.ParseActualCost(text)
			if err != nil {
				continue // The holder is of a later version, and its estimate stands.
			}
			parsed, _ = parsedCosts.LoadOrStore(text, cost)
		}
		costs = append(costs, parsed.(*template.ActualCost))
	}
	if costs == nil {
		return nil
	}
	return template.NewAnswerReader(costs...)
}
