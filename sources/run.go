package sources

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// How long a Reader goes without asking for its consumer's state.
const (
	auditRival = 200 * time.Millisecond // while another client has a pull out
	auditFull  = time.Second            // while no delivery says how many wait
	auditBusy  = 10 * time.Second
	auditIdle  = 2 * time.Minute
)

// timers holds when run last did, or must next do, each of its jobs.
type timers struct {
	acksDue    time.Time // zero while there are none
	progressed time.Time
	aged       uint64 // messages up to here were already held at progressed, and get the next progress acks
	audited    time.Time
	rival      bool // another client seems to be pulling from the consumer
	// At the last audit the server had made sent deliveries, of which the Reader had seen arrived.
	sent, arrived uint64
	resynced      time.Time
	backoff       time.Duration
}

func (r *streamReader) run(ctx context.Context, reconnected <-chan nats.Status) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case status := <-reconnected:
			r.timers.backoff = 0
			r.mu.Lock()
			r.loseStepLocked("")
			if status == nats.CLOSED {
				r.failLocked(nats.ErrConnectionClosed)
			}
			r.mu.Unlock()
		case <-r.wake:
		case <-timer.C:
		}
		timer.Reset(time.Until(r.step(ctx, time.Now())))
	}
}

// step does what is due, and returns when it should be called again.
func (r *streamReader) step(ctx context.Context, now time.Time) time.Time {
	r.mu.Lock()
	if !r.outOfStep && !r.pull.done() && now.After(r.pull.deadline) {
		r.loseStepLocked("the server does not answer requests for messages")
	}
	outOfStep, ended, sawSchedule := r.outOfStep, r.end != nil, r.sawSchedule
	r.mu.Unlock()
	if sawSchedule && !r.warnedOfSchedules {
		r.warnedOfSchedules = true
		r.log.Warn("the route's subjects include schedules, which stay unacknowledged until they are due and count " +
			"against the consumer's max_ack_pending: give the route only the subjects of their targets")
	}
	if outOfStep && !ended {
		return r.recover(ctx, now)
	}

	next := now.Add(auditIdle)
	for _, job := range []func(time.Time) (time.Time, error){r.sendAcks, r.sendPull, r.sendProgress} {
		due, err := job(now)
		if err != nil {
			r.mu.Lock()
			r.outOfStep, r.problem = true, err.Error()
			r.mu.Unlock()
			return now.Add(minBackoff)
		}
		next = earlier(next, due)
	}
	if ended {
		return next
	}
	if !now.Before(r.auditDue()) {
		r.audit(ctx)
	}
	return earlier(next, r.auditDue())
}

// earlier returns the earlier time. A zero b is never.
func earlier(a, b time.Time) time.Time {
	if !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// sendAcks sends the queued acks. Those that it cannot send stay queued.
func (r *streamReader) sendAcks(now time.Time) (time.Time, error) {
	s := &r.timers
	r.mu.Lock()
	// At most a quarter of the window, which would otherwise stand empty during the delay.
	r.ackGroup = min(maxAckGroup, r.capacityLocked()/4+1, r.windowBytes/max(r.lastSize, 1)/4+1)
	if len(r.acks) == 0 || r.address == (ackAddress{}) {
		r.mu.Unlock()
		return time.Time{}, nil
	}
	if s.acksDue.IsZero() {
		s.acksDue = now.Add(ackDelay)
	}
	if len(r.acks) < r.ackGroup && now.Before(s.acksDue) {
		r.mu.Unlock()
		return s.acksDue, nil
	}
	address := r.address
	r.sending, r.acks, s.acksDue = r.acks, r.sending[:0], time.Time{}
	r.mu.Unlock()

	sent, err := r.publish(address, r.sending, nil)
	if err != nil {
		r.mu.Lock()
		r.acks = append(r.acks, r.sending[sent:]...)
		r.mu.Unlock()
	}
	return time.Time{}, err
}

// sendPull asks for as much as the window has room for. Room counts once its ack is sent, which
// makes pulls as large as the groups of acks.
func (r *streamReader) sendPull(time.Time) (time.Time, error) {
	r.mu.Lock()
	r.reportMemoryLocked()
	send := func() error { return nil }
	if room := r.capacityLocked() - r.tracker.held - len(r.acks); r.pull.done() && room > 0 && !r.fullLocked() && r.end == nil && !r.outOfStep {
		send = r.nextPullLocked(room, max(r.windowBytes-r.tracker.bytes, 1), idleExpiry)
	}
	var due time.Time
	if !r.pull.done() {
		due = r.pull.deadline
	}
	r.mu.Unlock()
	return due, send()
}

// sendProgress keeps held messages from being redelivered, and the consumer from expiring while the
// window is full. A message gets its first progress ack one to two thirds of the ack wait after it came.
func (r *streamReader) sendProgress(now time.Time) (time.Time, error) {
	s := &r.timers
	r.mu.Lock()
	interval, address := atMost(r.config.AckWait, r.config.InactiveThreshold)/3, r.address
	if r.idleLocked() || address == (ackAddress{}) {
		s.progressed = now
		r.mu.Unlock()
		return time.Time{}, nil
	}
	var held []uint64
	if now.Sub(s.progressed) >= interval {
		held = r.tracker.heldUpTo(s.aged)
		s.progressed, s.aged = now, r.tracker.high
	}
	r.mu.Unlock()
	_, err := r.publish(address, held, progressAck)
	return s.progressed.Add(interval), err
}

// idleLocked reports whether the Reader holds nothing and waits for one message. That message will end
// the pull and wake run, so an idle Reader needs no timer.
func (r *streamReader) idleLocked() bool {
	return r.tracker.held == 0 && r.pull.single && !r.pull.done()
}

func (r *streamReader) auditDue() time.Time {
	r.mu.Lock()
	defer r.mu.Unlock()
	every := auditBusy
	switch {
	case r.timers.rival:
		every = auditRival
	case r.fullLocked() || r.problem != "":
		every = auditFull
	case r.idleLocked() && r.losses.pending == 0:
		every = auditIdle
	}
	return r.timers.audited.Add(every)
}

// audit refreshes what deliveries do not tell, and looks for signs that the Reader is out of step.
func (r *streamReader) audit(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second) // Acks wait meanwhile.
	defer cancel()
	s := &r.timers
	info, err := r.consumerInfo(ctx, r.stream)
	s.audited = time.Now()
	var stream jetstream.Stream
	if err == nil {
		if stream, err = r.space.JS.Stream(ctx, r.stream); err == nil {
			err = r.cover(ctx, stream, info)
		}
	}
	refused := denial(r.conn, r.ackPrefixes()...)

	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.outOfStep, errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return // A server that is really gone lets the pull lapse.
	case err != nil:
		r.loseStepLocked(err.Error())
		return
	case info.Created.UnixNano() != r.identity.consumerCreated, r.delivery == s.arrived && r.delivery < s.sent:
		r.loseStepLocked("")
		return
	case info.Config.Metadata[savedAckWait] != "":
		r.loseStepLocked("") // An earlier Reader's request to lower the ack wait has landed late.
		return
	}
	ours := 1
	if r.pull.done() {
		ours = 0
	}
	s.sent, s.arrived = info.Delivered.Consumer, r.delivery
	s.rival = info.NumWaiting > ours || s.sent > s.arrived
	r.problem = ""
	r.configureLocked(stream.CachedInfo().Config, info.Config)
	// In a cluster, a delivery that is still being replicated shows only in NumAckPending.
	if s.sent == s.arrived && (r.pull.done() || info.NumAckPending <= r.tracker.held+len(r.acks)) {
		r.losses.audited(stream.CachedInfo().State.FirstSeq, int64(info.NumPending))
	}
	switch limit := info.Config.MaxAckPending; {
	case info.Paused:
		r.problem = "the consumer is paused in NATS"
	case refused != nil:
		r.problem = refused.Error()
	case r.sawSchedule && limit > 0 && info.NumAckPending >= limit && r.idleLocked():
		r.problem = "schedules have used up the consumer's max_ack_pending: give the route only the subjects of their targets"
	}
}

// configureLocked takes in the present settings of the stream and the consumer.
func (r *streamReader) configureLocked(stream jetstream.StreamConfig, reader jetstream.ConsumerConfig) {
	r.config, r.filter = reader, newJobFilter(stream)
	r.losses.configure(r.space, stream, reader)
}

// ackPrefixes returns the start of the Reader's ack subjects, once it is known.
func (r *streamReader) ackPrefixes() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.address.head == "" {
		return nil
	}
	return []string{r.address.head}
}

const (
	minBackoff = 50 * time.Millisecond
	maxBackoff = time.Second
)

// recover gets the Reader back in step: at once the first time, and then ever more slowly while
// faults follow each other.
func (r *streamReader) recover(ctx context.Context, now time.Time) time.Time {
	s := &r.timers
	if due := s.resynced.Add(s.backoff); now.Before(due) {
		return due
	}
	if !r.conn.IsConnected() {
		return now.Add(idleExpiry) // A reconnect wakes run before then.
	}
	if now.Sub(s.resynced) > 2*maxBackoff {
		s.backoff = 0
	}
	err := explain(r.conn, r.resync(ctx))
	s.resynced, s.backoff = time.Now(), min(max(2*s.backoff, minBackoff), maxBackoff)

	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err == nil:
		r.problem = ""
	case errors.Is(err, errStreamReplaced):
		r.failLocked(err)
	case r.end == nil:
		if err.Error() != r.problem && !errors.Is(err, nats.ErrReconnectBufExceeded) {
			r.log.Warn("cannot read the source, and will keep trying", zap.Error(err))
		}
		r.loseStepLocked(err.Error())
	}
	return now
}
