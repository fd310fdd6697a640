package shaper

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/message"
)

// coreBacklog is what a core source holds between two runs of its route. Its messages exist nowhere
// else, so it always ends in one of two ways: the next run on this worker takes it whole, or
// parkCore stores it for whichever worker runs the route next.
type coreBacklog struct {
	plan *plan
	// reader stays subscribed, so that no message is missed. It is nil if the backlog is empty.
	reader Reader
	// lostCounted is how much of the reader's SourceState.Lost is in the totals already. The engine's mutex
	// guards it.
	lostCounted int64
	// messages have been read and not yet sent, oldest first.
	messages []*Message
}

// add appends messages that have just been read.
func (b *coreBacklog) add(read []Message, c clock) {
	for i := range read {
		c.restamp(&read[i])
		b.messages = append(b.messages, &read[i])
	}
}

// releaseCoreMessages takes the core messages that wait out of a route that has stopped. If this worker
// may run the route again, they stay in r.core. Otherwise they are parked before the lease is released,
// so that the next run finds them at its start.
func (r *runner) releaseCoreMessages() {
	if !r.volatile {
		return
	}
	r.engine.do(func(schedule.Instant) {
		for _, it := range r.route.TakeUnparked() {
			r.core.messages = append(r.core.messages, &it.Message)
		}
	})
	slices.SortStableFunc(r.core.messages, byPublication)
	// Until a lost lease is released, none of the worker's routes may send, so parking must come after.
	if r.stopReason != stopToRestart && !r.leaseLost.Load() {
		r.worker.parkCore(r.managed, r.core)
	}
}

func byPublication(a, b *Message) int { return a.Published.Compare(b.Published) }

// tendCoreLocked looks after the backlog of a core route that is not running here. It subscribes if the
// route is about to start, subscribes afresh if its source has changed, and otherwise parks the backlog.
func (w *Worker) tendCoreLocked(m *managedRoute, p *plan) {
	role := lease.None
	if p != nil && !w.stopping {
		role = w.backend.leases.Lease(p.leases[0]).Role
	}
	coming := role == lease.Next || role == lease.Run
	subscribe := coming && p.Source.MemoryLimit() > 0
	old := m.core
	switch {
	case m.coreBusy:
		return
	case old == nil && (!subscribe || role == lease.Run):
		return // A run that starts now subscribes by itself.
	case old != nil && coming && reflect.DeepEqual(old.plan.Source, p.Source):
		return
	}
	m.core, m.coreBusy = nil, true
	var env Env
	if subscribe {
		env = w.env(w.backend, p, w.plans)
	}
	go func() {
		// The new subscription comes before the old one goes, so that no message falls between.
		var next *coreBacklog
		if subscribe {
			next = openCore(p, env)
		}
		switch {
		case old != nil && next == nil:
			w.parkCore(m, old)
		case old != nil:
			// While there were two subscriptions, the server dealt messages to both.
			w.unsubscribe(m, old)
			read, _ := next.reader.Read(context.Background(), nil)
			next.messages = old.messages
			next.add(read, w.engine.clock)
			slices.SortStableFunc(next.messages, byPublication)
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		m.core, m.coreBusy = next, false
		if old != nil || next != nil {
			signal(w.changed)
		}
	}()
}

// openCore returns nil if it fails. The route's run will meet the same fault, and report it.
func openCore(p *plan, env Env) *coreBacklog {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	reader, err := p.Source.Open(ctx, env, nil)
	if err != nil {
		return nil
	}
	return &coreBacklog{plan: p, reader: reader}
}

// unsubscribe closes a backlog's reader, and adds to the backlog what the reader had taken in.
func (w *Worker) unsubscribe(m *managedRoute, b *coreBacklog) {
	if b.reader == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	b.reader.Stop()
	for err := error(nil); err == nil; {
		var read []Message
		read, err = b.reader.Read(ctx, nil)
		b.add(read, w.engine.clock)
	}
	w.engine.do(func(schedule.Instant) {
		lost := b.reader.State().Lost
		m.totals.Dropped += uint64(max(lost-b.lostCounted, 0))
		b.lostCounted = lost
	})
	_ = b.reader.Close(ctx) // A core source has nothing to hand back.
	b.reader = nil
}

// parkCore ends a backlog's subscription and stores its messages. It works in pieces, so that it needs
// little memory beyond the messages themselves.
func (w *Worker) parkCore(m *managedRoute, b *coreBacklog) {
	const pieceBytes, bytesPerMessage = 4 << 20, 256
	w.unsubscribe(m, b)
	var dropped int
	var cause error
	for len(b.messages) > 0 {
		n := 0
		for size := 0; n < len(b.messages) && size < pieceBytes; n++ {
			size += b.messages[n].Size() + bytesPerMessage
		}
		if count, err := w.storeCore(m, b.plan, b.messages[:n]); count > 0 {
			dropped, cause = dropped+count, err
		}
		clear(b.messages[:n])
		b.messages = b.messages[n:]
	}
	if dropped == 0 {
		return
	}
	w.log.Error("core messages could not be stored, and are lost", zap.String("route", b.plan.Name), zap.Int("messages", dropped), zap.Error(cause))
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopping {
		w.lostAtStop += dropped
	}
}

var (
	errNoJetStream = errors.New("the server has no JetStream")
	notParked      = &schedule.Disposition{Reason: message.ReasonShutdown, Detail: "the route stopped, and there was no room to park the message"}
	notStored      = &schedule.Disposition{Reason: message.ReasonShutdown, Drop: true}
)

// storeCore parks messages. Those that cannot be parked become dead letters, which have room of their
// own. It returns how many could not be stored at all.
func (w *Worker) storeCore(m *managedRoute, p *plan, msgs []*Message) (dropped int, cause error) {
	stores, ctx := w.backend.stores, w.lastWrites
	var rest []*schedule.Item
	leftOver := func(msg *Message) {
		it := &schedule.Item{Message: *msg, Disposition: notStored}
		it.Origin = message.OriginOf(w.config.Namespace, p.ID)
		rest = append(rest, it)
	}
	if stores.parking == nil {
		cause = errNoJetStream
		for _, msg := range msgs {
			leftOver(msg)
		}
	} else {
		refs, _ := stores.parking.WriteReplay(ctx, p.ID, msgs) // The refs say which were stored.
		for i, ref := range refs {
			if ref == 0 {
				leftOver(msgs[i])
			}
		}
	}
	dropped = len(rest)
	if len(rest) > 0 && stores.deadLetters != nil {
		for _, it := range rest {
			it.Disposition = notParked
		}
		dropped = 0
		for i, err := range stores.deadLetters.Put(ctx, lettersOf(p, rest)) {
			if err != nil {
				rest[i].Disposition, dropped, cause = notStored, dropped+1, err
			}
		}
	}
	if len(rest) > 0 {
		_ = publishResults(ctx, stores, p, rest) // As always, a result that fails changes no outcome.
	}
	w.engine.do(func(schedule.Instant) {
		for _, it := range rest {
			countOutcome(&m.totals, it)
		}
	})
	return dropped, cause
}
