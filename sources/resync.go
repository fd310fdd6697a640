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

	"github.com/shaper/shaper/internal/store"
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
	handle, info, err := r.attach(ctx, past)
	if err != nil {
		return err
	}
	stream := handle.CachedInfo()
	// A new consumer has no acks to go by, so there even a mark in doubt is better than sending everything again.
	if r.env.MarkInDoubt && info.Created.UnixNano() == past.consumerCreated {
		r.log.Warn("NATS has lost its latest writes, so messages whose acks it has forgotten are sent again")
		past = mark{}
	}
	r.stream = info.Stream
	r.identity.stream, r.identity.streamCreated = checksum(r.stream), stream.Created.UnixNano()
	r.losses.start(stream, info, past)
	r.warnOfExpiry(stream, info, past)
	// The mark also serves for a stream that was restored or recreated, since it covers no message that
	// was stored after it. The exception is a work queue with a new consumer: all that it holds is
	// unfinished, and may be on subjects that the route did not have when the mark was taken.
	if past.sameName(stream) && (stream.Config.Retention != jetstream.WorkQueuePolicy || info.Created.UnixNano() == past.consumerCreated) {
		r.tracker.past = past
	}
	if err := r.reclaim(ctx, stream, info, 0); err != nil {
		return err
	}
	r.mu.Lock()
	r.tracker.splitGaps()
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
	return denial(r.conn, r.pullSubject(), store.InboxPrefix(r.conn))
}

// warnOfExpiry reports messages that an interest stream has discarded while the route had no consumer.
// Unless the route reads the whole stream, nothing shows how many of them were the route's.
func (r *streamReader) warnOfExpiry(stream *jetstream.StreamInfo, info *jetstream.ConsumerInfo, past mark) {
	if stream.Config.Retention == jetstream.InterestPolicy && past.sameStream(stream) &&
		info.Created.UnixNano() != past.consumerCreated && stream.State.LastSeq > past.floor() {
		r.log.Warn("the route's consumer had expired or been deleted, and an interest stream keeps no messages for a missing consumer",
			zap.String("stream", r.stream), zap.Uint64("lost_at_most", stream.State.LastSeq-past.floor()))
	}
}

// catchUp reads as far as the last message that the mark leaves unfinished. The first Read must have
// those messages, and a new consumer knows nothing of their earlier deliveries.
func (r *streamReader) catchUp(ctx context.Context) error {
	for {
		r.mu.Lock()
		open := r.tracker.past.open
		behind := len(open) > 0 && r.tracker.high < open[len(open)-1].last && r.losses.pending > 0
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
	old, now, high, troubled := r.sub, r.tracker.mark(r.identity), r.tracker.high, r.problem != ""
	r.sub = nil
	r.mu.Unlock()
	unsubscribe(old)
	if troubled && !timer.Sleep(ctx, settlePause) {
		return ctx.Err()
	}
	if err := r.awaitLeaders(ctx); err != nil {
		return fmt.Errorf("waiting for consumer %s of stream %s: %w", r.name, r.stream, err)
	}
	if err := r.confirm(ctx); err != nil {
		return fmt.Errorf("checking what is stored for the route: %w", err)
	}

	handle, info, err := r.attach(ctx, now)
	if err != nil {
		return err
	}
	stream := handle.CachedInfo()
	if !now.sameStream(stream) || stream.State.LastSeq < high || wentBack(ctx, handle, info, now) {
		return errStreamReplaced
	}
	r.mu.Lock()
	// If the server awaits more acks than the Reader has yet to send, some acks were lost.
	intact := info.Created.UnixNano() == now.consumerCreated && info.Delivered.Consumer == r.delivery &&
		info.NumAckPending <= r.tracker.held+len(r.acks) && r.staged == nil
	r.mu.Unlock()
	if intact {
		return r.listen(info.Delivered.Consumer)
	}
	return r.reclaim(ctx, stream, info, 1)
}

func (r *streamReader) confirm(ctx context.Context) error {
	if r.env.Confirm == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return r.env.Confirm(ctx)
}

// attach brings the stream and the consumer into the shape that the route needs to go on from a mark.
func (r *streamReader) attach(ctx context.Context, from mark) (jetstream.Stream, *jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := r.findStream(ctx)
	if err != nil {
		return nil, nil, err
	}
	if err := checkCurrent(stream.CachedInfo(), from.high); err != nil {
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
	if err := checkCurrent(state, max(from.high, info.Delivered.Stream)); err != nil {
		return nil, nil, err
	}

	// If the stream has gone back and its consumer has not, the consumer would skip new messages.
	ahead := info.Delivered.Stream > state.State.LastSeq ||
		!r.bound() && from.sameStream(state) && reusesSequence(ctx, stream, from, min(info.Delivered.Stream, from.high), state.Config.AllowDirect)
	// Prepare has no mark, so a consumer that it made in place of a deleted one starts in the wrong place.
	misplaced := from.sameName(state) && info.Created.UnixNano() != from.consumerCreated && info.Delivered.Consumer == 0 &&
		info.Delivered.Stream != from.floor() && (from.sameStream(state) || info.Config.DeliverPolicy != jetstream.DeliverAllPolicy)
	// On a work queue, messages may wait on an added subject behind the consumer's position. On other
	// streams such messages are history, and are not sent.
	widened := state.Config.Retention == jetstream.WorkQueuePolicy && !subject.Within(r.wantedSubjects(), consumer.Subjects(info.Config))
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
	r.identity.consumerCreated = info.Created.UnixNano()
	r.configureLocked(state.Config, info.Config)
	r.losses.total += unmatched
	r.mu.Unlock()
	r.timers.audited, r.timers.sent, r.timers.rival = time.Now(), 0, info.NumWaiting > 0
	return stream, info, r.cover(ctx, stream, info)
}

// checkCurrent refuses a state that ends before a sequence which has been read, unless the stream's leader vouches
// for it. A replica that is only behind would otherwise pass for a stream that has gone back.
func checkCurrent(stream *jetstream.StreamInfo, read uint64) error {
	if stream.State.LastSeq < read && !store.HasQuorum(stream) {
		return fmt.Errorf("stream %s has no leader just now", stream.Config.Name)
	}
	return nil
}

// reclaim takes back every message that the consumer has out without an ack, and admits them in
// order. Round 0 only pulls, which is enough after a Close. Later rounds first expire the deliveries.
// No acks are sent meanwhile, so that the server's count can show whether all have come.
func (r *streamReader) reclaim(ctx context.Context, stream *jetstream.StreamInfo, info *jetstream.ConsumerInfo, round int) (err error) {
	for ; round <= reclaimRounds; round++ {
		if round > 0 && info.NumAckPending > 0 {
			if info, err = r.expireDeliveries(ctx, info, time.Duration(round)*expirePause); err != nil {
				return err
			}
		}
		complete, err := r.stageRedeliveries(ctx, info, round)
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
		// Retention may have removed some of the messages that were out, so the server is asked again.
		complete = !r.outOfStep && (complete || round > 0 && len(r.staged) >= after.NumAckPending && after.Delivered.Consumer == r.delivery)
		if complete {
			r.admitStagedLocked(stream, info)
		}
		r.mu.Unlock()
		if complete {
			return nil
		}
		info = after
	}
	return fmt.Errorf("consumer %s of stream %s does not give back its unacknowledged messages: is it paused, or is another program reading it?", r.name, r.stream)
}

// admitStagedLocked admits what reclaim has received, and puts the Reader at the consumer's position.
func (r *streamReader) admitStagedLocked(stream *jetstream.StreamInfo, info *jetstream.ConsumerInfo) {
	position := info.Delivered.Stream
	r.ackLimit = position
	r.acks = slices.DeleteFunc(r.acks, func(seq uint64) bool { return seq > position })
	if r.lastAck > position {
		r.lastAck = 0
	}
	r.losses.pending = int64(info.NumPending)
	for _, seq := range slices.Sorted(maps.Keys(r.staged)) {
		if r.end == nil {
			r.admitLocked(r.staged[seq])
		}
	}
	r.staged = nil
	// If the consumer is not ahead of the tracker, the server may have gone back. The tracker must then
	// keep its time, which is all that tells new messages from finished ones with the same sequences.
	if position > r.tracker.high && r.end == nil {
		// The stream and the consumer may be on servers whose clocks differ.
		latest := slices.MaxFunc([]time.Time{info.TimeStamp, stream.State.LastTime}, time.Time.Compare)
		r.tracker.advance(position, latest.UnixNano())
	}
}

// stageRedeliveries pulls redeliveries into staged until they run out. It reports whether as many have
// come as info says are without an ack.
func (r *streamReader) stageRedeliveries(ctx context.Context, info *jetstream.ConsumerInfo, round int) (bool, error) {
	r.mu.Lock()
	r.staged = make(map[uint64]delivery)
	r.mu.Unlock()
	if err := r.listen(info.Delivered.Consumer); err != nil {
		return false, err
	}
	wait := 25*time.Millisecond + time.Duration(round)*expirePause
	for missing := info.NumAckPending; missing > 0; {
		more, err := r.fetch(ctx, missing, wait)
		if errors.Is(err, errOutOfStep) {
			return false, nil
		} else if err != nil || !more {
			return false, err
		}
		r.mu.Lock()
		newer := false // a first delivery, which shows that the redeliveries have run out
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
func (r *streamReader) fetch(ctx context.Context, messages int, wait time.Duration) (bool, error) {
	r.mu.Lock()
	if r.end != nil {
		r.mu.Unlock()
		return false, io.EOF
	}
	send := r.nextPullLocked(messages, maxPullBytes, wait)
	r.mu.Unlock()
	if err := send(); err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, wait+pullGrace)
	defer cancel()
	for {
		r.mu.Lock()
		p, outOfStep := r.pull, r.outOfStep
		r.mu.Unlock()
		if outOfStep {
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
