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
	defaultWindow = 4096
	windowBytes   = 32 << 20
	// Acks go out when ackGroup have gathered, or ackDelay after the first.
	ackGroup = 1024
	ackDelay = 10 * time.Millisecond
)

var (
	progressAck = []byte("+WPI")
	negativeAck = []byte("-NAK")

	errStreamReplaced = errors.New("the stream was recreated, or its sequences went back")
)

// streamReader reads one consumer. The subscription's goroutine takes deliveries in (receive), and
// one more does all the talking to the server (run).
//
// The consumer numbers its deliveries. While none is missing the Reader is in step, and its ledger
// can be trusted. At any doubt it drops what arrives and sends nothing, until resync has taken back
// all that has no ack.
type streamReader struct {
	queue

	*binding
	conn    *nats.Conn
	wake    signal
	cancel  context.CancelFunc
	running sync.WaitGroup

	// Only run uses these, or Open before it starts.
	stream   string
	schedule schedule
	sending  []uint64

	// mu guards the rest.
	sub      *nats.Subscription
	config   jetstream.ConsumerConfig
	identity mark
	ledger   ledger
	losses   losses
	window   int
	pull     pull
	delivery uint64 // the number of the last one received
	address  ackAddress
	acks     []uint64 // not yet sent
	lastAck  uint64
	staged   map[uint64]delivery // what a reclaim has gathered; nil at other times
	doubt    bool
	problem  string
}

type delivery struct {
	receipt
	msg *nats.Msg
}

func openStream(ctx context.Context, b *binding, past mark) (*streamReader, error) {
	r := &streamReader{
		queue:   queue{epoch: time.Unix(0, 0), ready: newSignal()},
		binding: b, conn: b.env.Conn, wake: newSignal(), window: defaultWindow,
	}
	reconnected := r.conn.StatusChanged(nats.CONNECTED, nats.CLOSED)
	if err := r.start(ctx, past); err != nil {
		r.conn.RemoveStatusListener(reconnected)
		r.Stop()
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
	case m.Sub != r.sub || r.doubt || r.end != nil:
		return
	case !isDelivery:
		if problem := r.pull.answer(m); problem != "" {
			r.distrust(problem)
		}
	case receipt.delivery != r.delivery+1:
		r.distrust("")
	default:
		r.delivery, r.address = receipt.delivery, receipt.address
		r.pull.count(m.Size())
		if r.staged != nil {
			r.staged[receipt.seq] = delivery{receipt, m}
		} else {
			r.admit(delivery{receipt, m})
		}
	}
	if r.pull.done() {
		r.wake.raise()
	}
}

// admit needs mu.
func (r *streamReader) admit(d delivery) {
	r.losses.delivered(d.seq, d.pending)
	switch size := d.msg.Size(); r.ledger.admit(d.seq, d.stored, size) {
	case isNew:
		r.push(d.msg, time.Duration(d.stored), d.seq, size)
	case isFinished:
		r.queueAck(d.seq)
	case isReused:
		r.fail(errStreamReplaced)
	case isHeld:
	}
}

// distrust needs mu. It puts the Reader out of step.
func (r *streamReader) distrust(problem string) {
	r.doubt, r.problem = true, problem
	r.wake.raise()
}

// fail needs mu. The Reader's sequences may now stand for other messages, so it never acks again.
func (r *streamReader) fail(err error) {
	r.address = ackAddress{}
	r.distrust(err.Error())
	r.finish(err)
}

// queueAck needs mu.
func (r *streamReader) queueAck(seq uint64) {
	r.acks, r.lastAck = append(r.acks, seq), seq
	if len(r.acks) == 1 || len(r.acks) == r.groupSize() {
		r.wake.raise()
	}
}

// groupSize needs mu. It keeps a small window from waiting on the acks' delay.
func (r *streamReader) groupSize() int { return min(ackGroup, r.capacity()/4+1) }

// capacity needs mu. It is the window, unless the consumer allows less.
func (r *streamReader) capacity() int { return atMost(r.window, r.config.MaxAckPending) }

// full needs mu.
func (r *streamReader) full() bool {
	return r.ledger.held >= r.capacity() || r.ledger.bytes >= windowBytes
}

func (r *streamReader) Ack(sequences []uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, seq := range sequences {
		if r.ledger.finish(seq) {
			r.queueAck(seq)
		}
	}
}

func (r *streamReader) SetWindow(messages int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if messages = max(messages, 1); messages != r.window {
		r.window = messages
		r.wake.raise()
	}
}

func (r *streamReader) State() shaper.SourceState {
	offline := connectionProblem(r.conn)
	r.mu.Lock()
	defer r.mu.Unlock()
	return shaper.SourceState{
		Pending: r.losses.pending + r.unread(),
		Full:    r.full(),
		Lost:    r.losses.total,
		Problem: cmp.Or(offline, r.problem),
	}
}

func (r *streamReader) Mark() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.ledger.mark(r.identity)
	m.delivery = r.delivery
	return m.encode()
}

// Stop leaves run going, since what has been taken in still needs its acks.
func (r *streamReader) Stop() {
	r.mu.Lock()
	sub := r.sub
	r.sub, r.pull = nil, pull{}
	r.finish(io.EOF)
	r.mu.Unlock()
	unsubscribe(sub)
	r.wake.raise()
}

func (r *streamReader) Close(ctx context.Context) error {
	r.Stop()
	r.cancel()
	r.running.Wait()

	r.mu.Lock()
	address, acks, lastAck, held := r.address, r.acks, r.lastAck, r.ledger.heldUpTo(math.MaxUint64)
	r.address, r.acks = ackAddress{}, nil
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
