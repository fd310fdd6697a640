package shaper

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/descriptors"
	"github.com/shaper/shaper/internal/nonblock"
	"github.com/shaper/shaper/internal/relay"
)

const (
	// defaultCallerWait is the MaxWait of a route with a CallerSource.
	defaultCallerWait = 30 * time.Second
	// lastTurnsWithin is how long the callers of a stopping worker may still get turns from another.
	lastTurnsWithin = 5 * time.Second
)

// checkCallers applies the defaults of a route with a CallerSource, and reports what cannot go with one.
func (p *plan) checkCallers() error {
	p.callers, _ = p.Source.(CallerSource)
	if p.callers == nil {
		return nil
	}
	if p.MaxWait == 0 {
		p.MaxWait = defaultCallerWait
	}
	if p.Results != "" || p.NotBefore != "" || p.Collapse != (Collapse{}) {
		return errors.New("each of its callers waits for its own answer, so it cannot have Results, NotBefore or Collapse")
	}
	return nil
}

// callerRules returns what another worker needs to classify callers as the plan does.
func (p *plan) callerRules() relay.Rules {
	rules := relay.Rules{Shape: p.classifier.Shape()}
	for _, l := range p.Limits {
		rules.Limits = append(rules.Limits, relay.LimitRules{Key: l.Key, Cost: l.Cost, Shared: l.Shared})
	}
	return rules
}

// listeners are a worker's sockets for callers, and the lobbies behind them. They change only under both
// the worker's reloading and its mu.
type listeners struct {
	byAddress map[string]*listener
	lobbies   map[string]*lobby // by route ID

	// calls ends, and with it every call and connection, when the worker's stop runs out of time.
	calls context.Context
	abort context.CancelFunc
	// sockets has an element for each connection from a caller.
	sockets chan struct{}
	running sync.WaitGroup
}

// listener is one socket. It stays open through every reload that keeps its address.
type listener struct {
	net.Listener

	sockets chan struct{}
	server  *http.Server
	lobby   atomic.Pointer[lobby]
	closed  context.Context
	close   context.CancelFunc
}

func newListeners() *listeners {
	ls := &listeners{sockets: make(chan struct{}, descriptors.ForCallers())}
	ls.calls, ls.abort = context.WithCancel(context.Background())
	return ls
}

// listening is what the listeners are about to become.
type listening struct {
	byAddress map[string]*listener
	settings  []*lobbySettings
	undo      []func()
}

func (next *listening) discard() {
	for _, undo := range next.undo {
		undo()
	}
}

// openListeners opens the sockets and sinks that plans need and the worker lacks. Either listenLocked or
// discard must follow.
func (w *Worker) openListeners(b *backend, plans []*plan) (*listening, error) {
	next := &listening{byAddress: map[string]*listener{}}
	for _, p := range plans {
		if p.callers == nil {
			continue
		}
		if err := w.listeners.open(next, p, w.env(b, p, plans)); err != nil {
			next.discard()
			return nil, &SetupError{fmt.Errorf("route %q: %w", p.Name, err)}
		}
	}
	return next, nil
}

func (ls *listeners) open(next *listening, p *plan, env Env) error {
	s := &lobbySettings{plan: p, accept: p.callers.Acceptor()}
	if l := ls.lobbies[p.ID]; l != nil {
		old := l.settings.Load()
		if reflect.DeepEqual(old.plan.Source, p.Source) {
			s.accept = old.accept // It knows how many bytes wait.
		}
		if reflect.DeepEqual(old.plan.Sink, p.Sink) {
			s.sink = old.sink
		}
	}
	if s.sink == nil {
		sender, err := p.Sink.Open(ls.calls, env, func(...*Call) {})
		if err != nil {
			return err
		}
		next.undo = append(next.undo, func() { _ = sender.Close() })
		forwarder, ok := sender.(Forwarder)
		if !ok {
			return errors.New("its callers wait for answers, so it needs an HTTP sink")
		}
		if err := forwarder.CheckForwarding(); err != nil {
			return err
		}
		s.sink = &lobbySink{Forwarder: forwarder}
		s.sink.users.Store(1)
	}
	next.settings = append(next.settings, s)

	address := p.callers.Address()
	if next.byAddress[address] != nil {
		return fmt.Errorf("another route listens at %s", address)
	}
	next.byAddress[address] = ls.byAddress[address]
	if next.byAddress[address] != nil {
		return nil
	}
	socket, err := new(net.ListenConfig).Listen(ls.calls, "tcp", address)
	if err != nil {
		return fmt.Errorf("it cannot listen for callers: %w", err)
	}
	next.undo = append(next.undo, func() { _ = socket.Close() })
	next.byAddress[address] = &listener{Listener: socket, sockets: ls.sockets}
	return nil
}

// listenLocked puts next in force. The callers of a route that is gone are refused, unless their calls
// have started.
func (w *Worker) listenLocked(next *listening) {
	ls, lobbies := w.listeners, map[string]*lobby{}
	for _, s := range next.settings {
		l := ls.lobbies[s.plan.ID]
		if l == nil {
			l = w.startLobbyLocked(s)
		} else if old := l.settings.Swap(s); old.sink != s.sink {
			old.sink.release()
		}
		lobbies[s.plan.ID] = l
		socket := next.byAddress[s.plan.callers.Address()]
		socket.lobby.Store(l)
		if socket.server == nil {
			ls.serve(socket, l.env.Log)
		}
	}
	for id, l := range ls.lobbies {
		if lobbies[id] == nil {
			l.close()
			l.end()
		}
	}
	for address, socket := range ls.byAddress {
		if next.byAddress[address] == nil {
			ls.shutDown(socket)
		}
	}
	ls.byAddress, ls.lobbies = next.byAddress, lobbies
}

func (w *Worker) startLobbyLocked(s *lobbySettings) *lobby {
	leases, lease := w.backend.leases, s.plan.leases[0]
	l := newLobby(w.engine, w.env(w.backend, s.plan, w.plans))
	l.settings.Store(s)
	ctx, cancel := context.WithCancel(w.listeners.calls)
	l.end = func() {
		cancel()
		l.settings.Load().sink.release()
	}
	go l.followHolder(ctx, func() bool { return !slices.Contains([]string{"", w.name}, leases.Lease(lease).Holder) })
	return l
}

func (ls *listeners) serve(l *listener, log *zap.Logger) {
	l.closed, l.close = context.WithCancel(ls.calls)
	errorLog, _ := zap.NewStdLogAt(log, zap.WarnLevel) // The level is valid.
	l.server = &http.Server{
		Handler: l, ErrorLog: errorLog, BaseContext: func(net.Listener) context.Context { return ls.calls },
		// Most clients give an idle connection up sooner, so no request meets its closing.
		ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				<-l.sockets
			}
		},
	}
	log.Info("listening for callers", zap.Stringer("address", l.Addr()))
	ls.running.Go(func() {
		if err := l.server.Serve(l); l.closed.Err() == nil {
			log.Error("no more callers can be accepted", zap.Error(err))
		}
	})
}

// shutDown closes a socket, and gives its requests until the end of the worker's stop.
func (ls *listeners) shutDown(l *listener) {
	l.close()
	ls.running.Go(func() {
		if l.server.Shutdown(ls.calls) != nil {
			_ = l.server.Close()
		}
	})
}

// Accept leaves callers in the kernel's queue while more connections would starve NATS of descriptors.
func (l *listener) Accept() (net.Conn, error) {
	select {
	case l.sockets <- struct{}{}:
	case <-l.closed.Done():
		return nil, net.ErrClosed
	}
	conn, err := l.Listener.Accept()
	if err != nil {
		<-l.sockets
		return nil, err
	}
	return nonblock.Wrap(conn), nil
}

func (l *listener) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if len(l.sockets) >= cap(l.sockets)*9/10 {
		w.Header().Set("Connection", "close") // An idle connection must not keep a new caller out.
	}
	l.lobby.Load().ServeHTTP(w, r)
}

// stopLocked accepts no more callers, and starts the clock for those that are here.
func (ls *listeners) stopLocked(timeout time.Duration) {
	for _, socket := range ls.byAddress {
		ls.shutDown(socket)
	}
	for _, l := range ls.lobbies {
		time.AfterFunc(min(lastTurnsWithin, timeout/2), l.close)
	}
	time.AfterFunc(timeout, ls.abort)
}

// wait returns once every request has ended after stopLocked.
func (ls *listeners) wait() {
	ls.running.Wait()
	ls.abort()
	for _, l := range ls.lobbies {
		l.end()
	}
}
