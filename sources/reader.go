package sources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/shaper"
)

const (
	// firstWindow holds until SetWindow. It is small, so that the routes of a takeover do not fill the link
	// with messages that their limits will not let out for minutes.
	firstWindow = 16
	// Acks go out when at most maxAckGroup are queued, or ackDelay after the first.
	maxAckGroup = 1024
	ackDelay    = 10 * time.Millisecond
)

var (
	progressAck = []byte("+WPI")
	negativeAck = []byte("-NAK")

	errStreamReplaced = errors.New("the stream was recreated, or its sequences went back")
)

// streamReader reads one consumer. The subscription's goroutine takes deliveries in (receive), and a
// second goroutine sends every request and ack (run).
//
// The consumer numbers its deliveries. While no number is missing the Reader is in step, and its tracker
// can be trusted. Once out of step, it ignores deliveries and sends nothing, until resync has taken
// back every message that has no ack.
type streamReader struct {
	queue

	*binding
	conn    *nats.Conn
	wake    signal
	cancel  context.CancelFunc
	running sync.WaitGroup

	// Only run uses these, or Open before it starts.
	stream            string
	timers            timers
	warnedOfSchedules bool
	sending           []uint64

	// mu guards the rest.
	sub      *nats.Subscription
	config   jetstream.ConsumerConfig
	identity mark
	tracker  ackTracker
	losses   lossCounter
	filter   jobFilter
	memory   memoryShare
	// The Reader pulls no more while it holds window messages, or windowBytes.
	window, windowBytes int

	pull     pull
	delivery uint64 // the number of the last delivery
	lastSize int    // the size of the last delivery
	address  ackAddress
	acks     []uint64 // not yet sent
	ackGroup int      // so many acks go out without waiting for ackDelay
	lastAck  uint64
	// ackLimit is the highest sequence that the consumer is known to have delivered. If the server has
	// gone back, a higher one may belong to a new message, which an ack would lose.
	ackLimit uint64
	staged   map[uint64]delivery // what reclaim has received so far; nil at other times

	outOfStep bool
	problem   string
	// sawSchedule is set once a liveSchedule has been delivered.
	sawSchedule bool
}

type delivery struct {
	receipt
	msg *nats.Msg
}

func openStream(ctx context.Context, b *binding, past mark) (*streamReader, error) {
	r := &streamReader{
		queue:   queue{epoch: time.Unix(0, 0), ready: newSignal()},
		binding: b, conn: b.env.Conn, wake: newSignal(), window: firstWindow,
		memory: joinPool(b.env.Conn),
	}
	r.reportMemoryLocked() // No other goroutine has r yet.
	reconnected := r.conn.StatusChanged(nats.CONNECTED, nats.CLOSED)
	if err := r.start(ctx, past); err != nil {
		r.conn.RemoveStatusListener(reconnected)
		r.Stop()
		r.memory.leave()
		return nil, err
	}
	ctx, r.cancel = context.WithCancel(context.WithoutCancel(ctx))
	r.running.Go(func() {
		defer r.conn.RemoveStatusListener(reconnected)
		r.run(ctx, reconnected)
	})
	return r, nil
}

func (r *streamReader) receive(m *nats.Msg) {
	receipt, isDelivery := parseReceipt(m.Reply)
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case m.Sub != r.sub || r.outOfStep || r.end != nil:
		return
	case !isDelivery:
		if problem := r.pull.answer(m); problem != "" {
			r.loseStepLocked(problem)
		}
	case receipt.delivery != r.delivery+1:
		r.loseStepLocked("")
	default:
		r.delivery, r.address, r.lastSize = receipt.delivery, receipt.address, m.Size()
		r.pull.count(r.lastSize)
		if r.staged != nil {
			r.staged[receipt.seq] = delivery{receipt, m}
		} else {
			r.admitLocked(delivery{receipt, m})
		}
	}
	if r.pull.done() {
		r.wake.raise()
	}
}

// admitLocked passes a delivery on to Read, unless it is a repeat or is not a job.
func (r *streamReader) admitLocked(d delivery) {
	size := d.msg.Size()
	verdict := r.tracker.admit(d.seq, d.stored, size)
	if verdict == isReused {
		r.failLocked(errStreamReplaced)
		return
	}
	r.losses.delivered(d.seq, d.pending)
	r.ackLimit = max(r.ackLimit, d.seq)
	switch kind := r.filter.kindOf(d.msg); {
	case verdict == isHeld:
	case kind == job && verdict == isNew:
		r.pushLocked(d.msg, time.Duration(d.stored), d.seq, size)
	case kind == liveSchedule:
		r.tracker.finish(d.seq)
		r.sawSchedule = true
	default:
		r.tracker.finish(d.seq)
		r.queueAckLocked(d.seq)
	}
}

// loseStepLocked puts the Reader out of step. problem is for the operator, and is empty if the cause is routine.
func (r *streamReader) loseStepLocked(problem string) {
	r.outOfStep, r.problem = true, problem
	r.wake.raise()
}

// failLocked ends the Reader. Its sequences may now stand for other messages, so it never acks again.
func (r *streamReader) failLocked(err error) {
	r.address = ackAddress{}
	r.loseStepLocked(err.Error())
	r.endLocked(err)
}

func (r *streamReader) queueAckLocked(seq uint64) {
	if seq > r.ackLimit {
		return // The message is acked when it is delivered again.
	}
	r.acks, r.lastAck = append(r.acks, seq), seq
	if len(r.acks) == 1 || len(r.acks) == r.ackGroup {
		r.wake.raise()
	}
}

// capacityLocked returns the window, or the consumer's max_ack_pending if that is less.
func (r *streamReader) capacityLocked() int { return atMost(r.window, r.config.MaxAckPending) }

func (r *streamReader) fullLocked() bool {
	return r.tracker.held >= r.capacityLocked() || r.tracker.bytes >= r.windowBytes
}

func (r *streamReader) Ack(sequences []uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, seq := range sequences {
		if r.tracker.finish(seq) {
			r.queueAckLocked(seq)
		}
	}
}

func (r *streamReader) SetWindow(messages int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	messages = max(messages, 1)
	if messages != r.window {
		r.window = messages
		r.wake.raise()
	}
}

func (r *streamReader) State() shaper.SourceState {
	offline := connectionProblem(r.conn)
	r.mu.Lock()
	defer r.mu.Unlock()
	return shaper.SourceState{
		Pending: r.losses.pending + r.unreadLocked(),
		Full:    r.fullLocked(),
		Unacked: r.tracker.held,
		Lost:    r.losses.total,
		Problem: cmp.Or(offline, r.problem),
	}
}

func (r *streamReader) Mark() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.tracker.mark(r.identity)
	m.delivery = r.delivery
	return m.encode()
}

// Stop leaves run going, since what has been taken in still needs its acks.
func (r *streamReader) Stop() {
	r.mu.Lock()
	sub := r.sub
	r.sub, r.pull = nil, pull{}
	r.endLocked(io.EOF)
	r.mu.Unlock()
	unsubscribe(sub)
	r.wake.raise()
}

func (r *streamReader) Close(ctx context.Context) error {
	r.Stop()
	r.cancel()
	r.running.Wait()

	r.mu.Lock()
	address, acks, lastAck, held := r.address, r.acks, r.lastAck, r.tracker.heldUpTo(math.MaxUint64)
	if r.outOfStep {
		// The server may have gone back. If it has not, the next Reader sends these acks, from the mark.
		acks, lastAck = nil, 0
	}
	r.address, r.acks = ackAddress{}, nil
	r.memory.leave()
	r.mu.Unlock()
	if address == (ackAddress{}) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err := r.publish(address, acks, nil)
	if err == nil {
		_, err = r.publish(address, held, negativeAck)
	}
	// The server takes acks in order, so its answer to one more confirms all before it.
	last, kind := lastAck, []byte(nil)
	if lastAck == 0 && len(held) > 0 {
		last, kind = held[len(held)-1], progressAck
	}
	if err == nil && last != 0 {
		_, err = address.each([]uint64{last}, func(subject string) error {
			_, err := r.conn.RequestWithContext(ctx, subject, kind)
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("sending the last acks: %w", err)
	}
	return nil
}

// publish sends one kind of ack for each sequence, and returns how many it sent.
func (r *streamReader) publish(address ackAddress, seqs []uint64, kind []byte) (int, error) {
	return address.each(seqs, func(subject string) error { return r.conn.Publish(subject, kind) })
}

// atMost returns n, lowered to limit if one is set.
func atMost[N int | time.Duration](n, limit N) N {
	if limit > 0 {
		return min(n, limit)
	}
	return n
}
