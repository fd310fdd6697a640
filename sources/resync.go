package sources

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/internal/timer"
)

const (
	// reclaimRounds bounds the tries at taking messages back before it is reported as a problem.
	reclaimRounds = 6
	// expirePause is how much longer each round leaves the server to expire deliveries.
	expirePause = 140 * time.Millisecond
	// settlePause lets the server finish what it is doing. It announces a deleted consumer before it
	// removes the files, and 2.11 then takes those of a new one with the same name too.
	settlePause = 300 * time.Millisecond
)

// start puts a new Reader in step with its consumer, and makes sure that it is allowed to pull.
func (r *streamReader) start(ctx context.Context, past mark) error {
	stream, info, err := r.attach(ctx, past)
	if err != nil {
		return err
	}
	r.stream = info.Stream
	r.identity.stream, r.identity.streamCreated = checksum(r.stream), stream.Created.UnixNano()
	r.losses.counted = firstUncounted(stream, info, past) - 1
	// A work queue holds only what is unfinished, and a new consumer of it may have more subjects
	// than the mark knew of.
	if past.isOf(stream) && (stream.Config.Retention != jetstream.WorkQueuePolicy || info.Created.UnixNano() == past.consumerCreated) {
		r.ledger.past = past
	}
	if err := r.reclaim(ctx, info, 0); err != nil {
		return err
	}
	r.mu.Lock()
	r.ledger.splitGaps()
	r.mu.Unlock()
	if err := r.catchUp(ctx); err != nil {
		return err
	}
	before := r.conn.LastError()
	if _, err := r.sendPull(time.Now()); err != nil {
		return err
	}
	if err := r.conn.FlushTimeout(requestTimeout); err != nil || r.conn.LastError() == before { //nolint:errorlint // Only a new error matters.
		return err
	}
	return denial(r.conn, r.pullSubject()+`"`, inboxPrefix(r.conn))
}

// catchUp reads on through what the mark has open, so that the first Read has it even if the
// consumer is new and knows nothing of those deliveries.
func (r *streamReader) catchUp(ctx context.Context) error {
	for {
		r.mu.Lock()
		open := r.ledger.past.open
		behind := len(open) > 0 && r.ledger.high < open[len(open)-1].last && r.losses.pending > 0
		r.mu.Unlock()
		if !behind {
			return nil
		}
		if more, err := r.fetch(ctx, pullMessages/8, busyExpiry/4); err != nil || !more {
			return err
		}
		if _, err := r.sendAcks(time.Now()); err != nil {
			return err
		}
	}
}

// resync puts a running Reader back in step.
func (r *streamReader) resync(ctx context.Context) error {
	r.mu.Lock()
	old, now, high, troubled := r.sub, r.ledger.mark(r.identity), r.ledger.high, r.problem != ""
	r.sub = nil
	r.mu.Unlock()
	unsubscribe(old)
	if troubled && !timer.Sleep(ctx, settlePause) {
		return ctx.Err()
	}

	stream, info, err := r.attach(ctx, now)
	if err != nil {
		return err
	}
	if !now.isOf(stream) || stream.State.LastSeq < high {
		return errStreamReplaced
	}
	r.mu.Lock()
	// More without an ack than the Reader knows of means that acks were lost.
	intact := info.Created.UnixNano() == now.consumerCreated && info.Delivered.Consumer == r.delivery &&
		info.NumAckPending <= r.ledger.held+len(r.acks) && r.staged == nil
	r.mu.Unlock()
	if intact {
		return r.listen(info.Delivered.Consumer)
	}
	return r.reclaim(ctx, info, 1)
}

// attach brings the stream and the consumer into the shape that the route needs to go on from a mark.
func (r *streamReader) attach(ctx context.Context, from mark) (*jetstream.StreamInfo, *jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := r.findStream(ctx)
	if err != nil {
		return nil, nil, err
	}
	info, err := r.findConsumer(ctx, stream, from)
	if err != nil {
		return nil, nil, err
	}
	state, err := stream.Info(ctx)
	// In a cluster, a consumer can be ahead of its stream's leader for a moment.
	if err == nil && info.Delivered.Stream > state.State.LastSeq && timer.Sleep(ctx, settlePause) {
		state, err = stream.Info(ctx)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("stream %s: %w", info.Stream, err)
	}

	ahead := info.Delivered.Stream > state.State.LastSeq
	// Prepare has no mark, so a consumer that it made in place of a deleted one starts in the wrong place.
	misplaced := from.names(state) && info.Created.UnixNano() != from.consumerCreated && info.Delivered.Consumer == 0 &&
		info.Delivered.Stream != from.floor() && (from.isOf(state) || info.Config.DeliverPolicy != jetstream.DeliverAllPolicy)
	// What waits on an added subject lies behind the consumer. On other streams that is history.
	widened := state.Config.Retention == jetstream.WorkQueuePolicy && !subject.Within(r.wanted(), consumer.Subjects(info.Config))
	switch {
	case ahead && r.bound():
		err = fmt.Errorf("consumer %s is ahead of stream %s and would skip new messages: recreate it", r.name, info.Stream)
	case !r.bound() && (ahead || misplaced || widened):
		r.log.Info("recreating the consumer where the route had got to", zap.String("stream", info.Stream))
		info, err = r.replaceConsumer(ctx, stream, from)
	}
	var unmatched int64
	if err == nil {
		info, unmatched, err = r.setSubjects(ctx, info)
	}
	if err == nil {
		info, err = r.restoreAckWait(ctx, info)
	}
	if err != nil {
		return nil, nil, err
	}

	r.mu.Lock()
	r.config, r.identity.consumerCreated = info.Config, info.Created.UnixNano()
	r.losses.configure(state.Config, info.Config)
	r.losses.total += unmatched
	r.mu.Unlock()
	r.schedule.audited, r.schedule.promised, r.schedule.rival = time.Now(), 0, info.NumWaiting > 0
	return state, info, r.cover(ctx, stream, info)
}

// reclaim takes back every message that the consumer has out without an ack, and admits them in
// order. Round 0 only asks, which is enough after a Close. Later ones expire the deliveries first.
// No acks are sent meanwhile, so that the server's count can show whether all have come.
func (r *streamReader) reclaim(ctx context.Context, info *jetstream.ConsumerInfo, round int) (err error) {
	for ; round <= reclaimRounds; round++ {
		if round > 0 && info.NumAckPending > 0 {
			if info, err = r.expireDeliveries(ctx, info, time.Duration(round)*expirePause); err != nil {
				return err
			}
		}
		complete, err := r.gather(ctx, info, round)
		if err != nil {
			return err
		}
		after := info
		if !complete {
			if after, err = r.consumerInfo(ctx, r.stream); err != nil {
				return err
			}
		}
		r.mu.Lock()
		// Fewer than were out is all there is, if retention has removed the others.
		complete = !r.doubt && (complete || round > 0 && len(r.staged) >= after.NumAckPending && after.Delivered.Consumer == r.delivery)
		if complete {
			r.losses.pending = int64(info.NumPending)
			for _, seq := range slices.Sorted(maps.Keys(r.staged)) {
				r.admit(r.staged[seq])
			}
			r.ledger.advance(info.Delivered.Stream, info.TimeStamp.UnixNano())
			r.staged = nil
		}
		r.mu.Unlock()
		if complete {
			return nil
		}
		info = after
	}
	return fmt.Errorf("consumer %s of stream %s does not give back its unacknowledged messages: is it paused, or is another program reading it?", r.name, r.stream)
}

// gather stages redeliveries until they run out, and reports whether all that info counts have come.
func (r *streamReader) gather(ctx context.Context, info *jetstream.ConsumerInfo, round int) (bool, error) {
	r.mu.Lock()
	r.staged = make(map[uint64]delivery)
	r.mu.Unlock()
	if err := r.listen(info.Delivered.Consumer); err != nil {
		return false, err
	}
	patience := 25*time.Millisecond + time.Duration(round)*expirePause
	for missing := info.NumAckPending; missing > 0; {
		more, err := r.fetch(ctx, missing, patience)
		if errors.Is(err, errOutOfStep) {
			return false, nil
		} else if err != nil || !more {
			return false, err
		}
		r.mu.Lock()
		newer := false
		for seq := range r.staged {
			newer = newer || seq > info.Delivered.Stream
		}
		progress := missing > info.NumAckPending-len(r.staged) || r.pull.received == 0
		missing = info.NumAckPending - len(r.staged)
		r.mu.Unlock()
		if newer || !progress {
			return false, nil
		}
	}
	return true, nil
}

var errOutOfStep = errors.New("deliveries went missing: is another program reading the consumer?")

// fetch sends one pull and waits for its end. It reports whether another could bring more.
func (r *streamReader) fetch(ctx context.Context, messages int, patience time.Duration) (bool, error) {
	r.mu.Lock()
	if r.end != nil {
		r.mu.Unlock()
		return false, io.EOF
	}
	send := r.nextPull(messages, pullBytes, patience)
	r.mu.Unlock()
	if err := send(); err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience+pullGrace)
	defer cancel()
	for {
		r.mu.Lock()
		p, doubt := r.pull, r.doubt
		r.mu.Unlock()
		if doubt {
			return false, errOutOfStep
		} else if p.done() {
			return p.received > 0 || !p.single, nil
		}
		select {
		case <-r.wake:
		case <-ctx.Done():
			return false, fmt.Errorf("waiting for messages: %w", ctx.Err())
		}
	}
}
