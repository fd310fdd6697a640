package shaper

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/relay"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/stats"
)

// lobby holds the callers of one route that came to this worker, whichever worker holds the route. It outlasts the
// route's runs: whenever it has a new link to a holder, it asks again for the turns of all its callers, in order.
// To follow one caller, start at ServeHTTP in ticket.go.
type lobby struct {
	engine   *engine
	env      Env
	settings atomic.Pointer[lobbySettings]
	// link is nil while no holder is known. It changes under mu.
	link atomic.Pointer[link]
	// closed is closed to refuse every caller that waits.
	closed    chan struct{}
	close     func()
	lateGrant rate.Sometimes
	// end lets go of the holder and of the sink.
	end func()

	// mu may be held while the engine's mutex is taken, and never the other way round.
	mu       sync.Mutex
	tickets  map[uint64]*ticket
	lastID   uint64
	inFlight int
	refused  map[string]uint64
}

// lobbySettings is what a reload can change. It is immutable.
type lobbySettings struct {
	plan   *plan
	accept func(http.ResponseWriter, *http.Request) (*Caller, *Refusal)
	sink   *lobbySink
}

// lobbySink is a Forwarder that is closed once it has been replaced and its calls have ended.
type lobbySink struct {
	Forwarder

	users atomic.Int64 // the sink counts as its own user until it is replaced
}

// acquire counts one more user of the sink. It reports false if the sink is closed.
func (s *lobbySink) acquire() bool {
	for n := s.users.Load(); n > 0; n = s.users.Load() {
		if s.users.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

func (s *lobbySink) release() {
	if s.users.Add(-1) == 0 {
		go s.Close() // Every call has ended, so nothing depends on it.
	}
}

// link carries a lobby's requests to the callerQueue of one run of the route: by a function call if the route runs
// on this worker, and otherwise through a relay session.
type link struct {
	classifier *schedule.Classifier
	send       func(relay.Request, *ticket)
	client     *relay.Client // nil if the route runs on this worker
}

func newLobby(e *engine, env Env) *lobby {
	l := &lobby{
		engine: e, env: env, closed: make(chan struct{}), lateGrant: rate.Sometimes{Interval: 5 * time.Minute},
		tickets: map[uint64]*ticket{}, refused: map[string]uint64{},
	}
	l.close = sync.OnceFunc(func() { close(l.closed) })
	return l
}

// useSink returns the sink in force, and release must follow. It returns nil once the lobby has ended.
func (l *lobby) useSink() *lobbySink {
	for {
		s := l.settings.Load()
		if s.sink.acquire() {
			return s.sink
		} else if s == l.settings.Load() {
			return nil
		}
	}
}

// reserve returns a sink that has set a connection aside for m, or nil. It does not block.
func (l *lobby) reserve(m *Message) *lobbySink {
	sink := l.useSink()
	if sink != nil && !sink.Reserve(m) {
		sink.release()
		return nil
	}
	return sink
}

// attach puts a link in force, and asks through it for the turns of all callers. A link to another worker never
// replaces a link to this worker.
func (l *lobby) attach(next *link) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch old := l.link.Load(); {
	case old == nil:
	case old.client != nil:
		old.client.Close()
	case next.client != nil:
		next.client.Close()
		return
	}
	l.link.Store(next)
	// The calls in flight come first, so that they count against the route's concurrency.
	ids := slices.Sorted(maps.Keys(l.tickets))
	for _, inFlight := range []bool{true, false} {
		for _, id := range ids {
			if t := l.tickets[id]; t.inFlight == inFlight {
				t.askLocked(next, time.Since(t.arrived))
			}
		}
	}
}

func (l *lobby) detach(old *link) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.link.CompareAndSwap(old, nil)
}

// followHolder keeps a link to the route's holder while that is another worker, until ctx ends.
func (l *lobby) followHolder(ctx context.Context, elsewhere func() bool) {
	const pause, warnAfter = 25 * time.Millisecond, 10 * time.Second
	for since, warned := time.Now(), false; timer.Sleep(ctx, pause); {
		var err error
		if l.link.Load() == nil && elsewhere() {
			err = l.runSession(ctx)
		}
		if err == nil {
			since, warned = time.Now(), false
		} else if !warned && time.Since(since) > warnAfter {
			if denial := store.LastDenial(l.env.Conn); denial != nil {
				err = denial
			}
			l.env.Log.Warn("the worker that holds the route does not answer, so callers wait here", zap.Error(err))
			warned = true
		}
	}
}

// runSession dials the route's holder, and keeps the link until the session ends. It returns an error only if the
// session could not start.
func (l *lobby) runSession(ctx context.Context) error {
	client, err := relay.Dial(ctx, l.env.Conn, callersSubject(l.env), l.engine.clock.now)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, client.Close)()
	limits := make([]budget.Limit, len(client.Rules.Limits))
	for i, rules := range client.Rules.Limits {
		limits[i] = budget.Limit{Key: rules.Key, Cost: rules.Cost, Shared: rules.Shared}
	}
	next := &link{client: client, send: func(req relay.Request, _ *ticket) { client.Send(req) }}
	next.classifier, err = schedule.NewClassifier(client.Rules.Shape, limits)
	if err == nil {
		l.attach(next)
		defer l.detach(next)
	} else {
		client.Close()
	}
	ended := client.Run(func() int { return l.settings.Load().sink.FreeConnections() }, func(reply *relay.Reply) { l.dispatch(next, reply) })
	l.env.Log.Debug("the session with the route's holder has ended", zap.Error(ended))
	return err
}

// dispatch passes another worker's reply to its caller.
func (l *lobby) dispatch(from *link, reply *relay.Reply) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := l.tickets[reply.ID]
	if t == nil || t.link != from {
		return
	}
	received := linkReply{Reply: *reply, link: from}
	if reply.EntryJSON != "" {
		received.entry = message.NewEntry(reply.EntryKey, []byte(reply.EntryJSON))
	}
	if reply.Kind == relay.Grant {
		received.sink = l.reserve(&Message{Entry: received.entry})
	}
	t.enqueue(received)
}

// refuse answers a request for which no call was made.
func (l *lobby) refuse(w http.ResponseWriter, r *Refusal) {
	l.mu.Lock()
	l.refused[string(r.Reason)]++
	l.mu.Unlock()
	r.write(w)
}

// report counts the callers that wait and that were refused, for status. It returns nil for a nil lobby.
func (l *lobby) report() *stats.Callers {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	s := &stats.Callers{Listen: l.settings.Load().plan.callers.Address(), Waiting: len(l.tickets) - l.inFlight, RefusedBy: maps.Clone(l.refused)}
	for _, n := range l.refused {
		s.Refused += n
	}
	return s
}
