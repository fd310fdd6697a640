package sources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/internal/timer"
)

// maxAckPending is well above the largest window, which is what really bounds a Reader.
const maxAckPending = 1 << 17

func (b *binding) consumerInfo(ctx context.Context, stream string) (*jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	c, err := b.space.JS.Consumer(ctx, stream, b.name)
	if err != nil {
		return nil, fmt.Errorf("consumer %s of stream %s: %w", b.name, stream, err)
	}
	return c.CachedInfo(), nil
}

// findConsumer returns the route's consumer. A missing consumer is created, unless it is the user's.
func (b *binding) findConsumer(ctx context.Context, stream jetstream.Stream, from mark) (*jetstream.ConsumerInfo, error) {
	name := stream.CachedInfo().Config.Name
	info, err := b.consumerInfo(ctx, name)
	missing := errors.Is(err, jetstream.ErrConsumerNotFound)
	switch {
	case errors.Is(err, jetstream.ErrNotPullConsumer):
		return nil, setupf("consumer %s is a push consumer: bind to a pull consumer, or remove `consumer`", b.name)
	case missing && b.bound():
		return nil, setupf("%w consumer %s in stream %s: create it, or remove `consumer`", errMissing, b.name, name)
	case missing:
		return b.createConsumer(ctx, stream, from)
	case err != nil:
		return nil, err
	}
	return info, checkConsumer(info.Config)
}

// createConsumer creates the route's own consumer, at the first message that from leaves unfinished.
func (b *binding) createConsumer(ctx context.Context, stream jetstream.Stream, from mark) (*jetstream.ConsumerInfo, error) {
	state := stream.CachedInfo()
	cfg := jetstream.ConsumerConfig{
		Durable:        b.name,
		FilterSubjects: b.subjects,
		AckPolicy:      jetstream.AckExplicitPolicy,
		AckWait:        cmp.Or(b.source.AckWait, DefaultAckWait),
		MaxAckPending:  maxAckPending,
		Metadata:       consumer.Metadata(b.env.Namespace, b.env.RouteID),
	}
	switch {
	case from.sameName(state) && state.Config.Retention != jetstream.WorkQueuePolicy && b.sequencesHold(ctx, stream, from):
		cfg.DeliverPolicy, cfg.OptStartSeq = jetstream.DeliverByStartSequencePolicy, from.floor()+1
	case from.sameName(state):
		// The consumer starts at the first message, and the Reader skips those that the mark covers.
	case b.source.Deliver == DeliverNew:
		cfg.DeliverPolicy = jetstream.DeliverNewPolicy
	case b.source.Deliver == "":
		if err := b.guardHistory(ctx, stream, state.TimeStamp); err != nil {
			return nil, err
		}
	}
	err := withinAckLimit(ctx, cfg, stream.CreateConsumer)
	// The consumer may exist in spite of an error, if another worker was first.
	info, infoErr := b.consumerInfo(ctx, state.Config.Name)
	if err != nil && infoErr != nil {
		return nil, fmt.Errorf("creating consumer %s of stream %s: %w", b.name, state.Config.Name, err)
	}
	return info, infoErr
}

// sequencesHold reports whether a mark's sequences can be trusted to say where a new consumer starts.
// A stream that was recreated or restored has another time of creation. Its sequences are those of
// the mark only if it starts with a message that the mark covers.
func (b *binding) sequencesHold(ctx context.Context, stream jetstream.Stream, m mark) bool {
	info := stream.CachedInfo()
	restored := info.State.Msgs > 0 && m.covers(info.State.FirstSeq, info.State.FirstTime.UnixNano())
	// A backup may end before the mark does, and only a direct read can show that it does not.
	if !m.sameStream(info) && (!restored || !info.Config.AllowDirect) {
		return false
	}
	return m.high <= info.State.LastSeq && !reusesSequence(ctx, stream, m, m.high, info.Config.AllowDirect)
}

// wentBack reports whether the stream and the consumer have both returned to before the mark, as when
// the whole server is restored from a copy.
func wentBack(ctx context.Context, stream jetstream.Stream, reader *jetstream.ConsumerInfo, m mark) bool {
	info := stream.CachedInfo()
	return m.sameStream(info) && reader.Created.UnixNano() == m.consumerCreated && reader.Delivered.Stream < m.high &&
		(info.State.LastSeq < m.high || reusesSequence(ctx, stream, m, m.high, true))
}

// reusesSequence reports whether the stream has gone back, and has since stored a new message at or
// before seq, which is at most m.high. The sign is a message that was stored after the mark's time.
//
// mayRead allows the message at seq to be fetched. Routine checks allow that only for a direct read: any
// other comes back in base64, and a leaf node drops its link if a large message then passes max_payload.
func reusesSequence(ctx context.Context, stream jetstream.Stream, m mark, seq uint64, mayRead bool) bool {
	state, taken := stream.CachedInfo().State, time.Unix(0, m.time)
	switch {
	case state.Msgs == 0 || seq < state.FirstSeq || !state.LastTime.After(taken):
		return false
	case state.LastSeq <= seq || state.FirstTime.After(taken):
		return true
	case !mayRead:
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	stored, err := stream.GetMsg(ctx, seq)
	return err == nil && stored.Time.After(taken)
}

// withinAckLimit creates or updates a consumer. If the stream, the account or the server allows less
// than cfg.MaxAckPending, it tries again with the limit that the refusal names.
//
// It does not return the state in the server's answer. After a restart or an election, that can be the
// state from when the consumer's leader took over, with the old settings and none of the deliveries since.
func withinAckLimit(ctx context.Context, cfg jetstream.ConsumerConfig,
	write func(context.Context, jetstream.ConsumerConfig) (jetstream.Consumer, error),
) error {
	for {
		_, err := write(ctx, cfg)
		if !store.HasCode(err, codeMaxAckPending) {
			return err
		}
		// If the text does not end in a number, the limit is 0, which asks for the server's default.
		text := err.Error()
		limit, _ := strconv.Atoi(text[strings.LastIndexByte(text, ' ')+1:])
		if limit == cfg.MaxAckPending {
			return err
		}
		cfg.MaxAckPending = limit
	}
}

// replaceConsumer makes the route's consumer anew, since where a consumer starts cannot be changed.
func (b *binding) replaceConsumer(ctx context.Context, stream jetstream.Stream, from mark) (*jetstream.ConsumerInfo, error) {
	keeper := b.name + "~keep"
	interest := stream.CachedInfo().Config.Retention == jetstream.InterestPolicy
	if interest {
		// The stream would discard the backlog in the moment that it has no consumer.
		expiry := atMost(24*time.Hour, stream.CachedInfo().Config.ConsumerLimits.InactiveThreshold)
		cfg := jetstream.ConsumerConfig{Durable: keeper, FilterSubjects: b.subjects, InactiveThreshold: expiry}
		if _, err := stream.CreateOrUpdateConsumer(ctx, cfg); err != nil {
			return nil, fmt.Errorf("creating consumer %s: %w", keeper, err)
		}
	}
	if err := stream.DeleteConsumer(ctx, b.name); err != nil {
		return nil, fmt.Errorf("replacing consumer %s: %w", b.name, err)
	}
	info, err := b.createConsumer(ctx, stream, from)
	if err == nil && interest {
		err = stream.DeleteConsumer(ctx, keeper)
	}
	return info, err
}

// update changes the consumer's settings, and returns its state after the change.
func (b *binding) update(ctx context.Context, stream string, cfg jetstream.ConsumerConfig) (*jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := withinAckLimit(ctx, cfg, func(ctx context.Context, cfg jetstream.ConsumerConfig) (jetstream.Consumer, error) {
		return b.space.JS.UpdateConsumer(ctx, stream, cfg)
	})
	if err != nil {
		return nil, fmt.Errorf("updating consumer %s of stream %s: %w", b.name, stream, err)
	}
	return b.consumerInfo(ctx, stream)
}

// wantedSubjects returns the subjects that the route's own consumer should have.
func (b *binding) wantedSubjects() []string {
	if len(b.subjects) == 0 {
		return []string{">"}
	}
	return b.subjects
}

// setSubjects gives the route's own consumer its present subjects, and keeps its place in the
// stream. It also returns how many waiting messages the route no longer matches.
func (b *binding) setSubjects(ctx context.Context, info *jetstream.ConsumerInfo) (*jetstream.ConsumerInfo, int64, error) {
	have, want := subject.Reduce(consumer.Subjects(info.Config)), b.wantedSubjects()
	if b.bound() || slices.Equal(have, want) {
		return info, 0, nil
	}
	// The consumer first gets the old and the new subjects together. The second update then only
	// removes subjects, so the fall in waiting messages is the number that the route gives up.
	cfg := info.Config
	cfg.FilterSubject, cfg.FilterSubjects = "", subject.Reduce(slices.Concat(have, want))
	both, err := b.update(ctx, info.Stream, cfg)
	if err != nil || subject.Within(have, want) {
		return both, 0, err
	}
	cfg.FilterSubjects = want
	if info, err = b.update(ctx, info.Stream, cfg); err != nil {
		return nil, 0, err
	}
	left := max(int64(both.NumPending)-int64(info.NumPending), 0)
	if left > 0 {
		b.log.Warn("waiting messages on subjects that the route no longer has will not be sent",
			zap.Int64("messages", left), zap.Strings("old_subjects", have))
	}
	return info, left, consumer.Trim(ctx, b.space, info.Stream)
}

// savedAckWait is the metadata that holds a consumer's ack wait while it is lowered, so that the
// next Reader can restore the ack wait after a crash.
const savedAckWait = "shaper.ack_wait"

// restoreAckWait gives the consumer the ack wait that it should have.
func (b *binding) restoreAckWait(ctx context.Context, info *jetstream.ConsumerInfo) (*jetstream.ConsumerInfo, error) {
	cfg := info.Config
	if saved, err := time.ParseDuration(cfg.Metadata[savedAckWait]); err == nil {
		cfg.AckWait = saved
	}
	if !b.bound() {
		cfg.AckWait = cmp.Or(b.source.AckWait, DefaultAckWait)
	}
	if cfg.AckWait == info.Config.AckWait && cfg.Metadata[savedAckWait] == "" {
		return info, nil
	}
	cfg.Metadata = maps.Clone(cfg.Metadata)
	delete(cfg.Metadata, savedAckWait)
	return b.update(ctx, info.Stream, cfg)
}

// expireDeliveries has the server queue all messages without an ack for redelivery, ahead of new
// ones. The server looks at them 100 ms after a change of ack wait, so pause must be longer.
func (b *binding) expireDeliveries(ctx context.Context, info *jetstream.ConsumerInfo, pause time.Duration) (*jetstream.ConsumerInfo, error) {
	cfg := info.Config
	cfg.Metadata = map[string]string{savedAckWait: cfg.AckWait.String()}
	maps.Copy(cfg.Metadata, info.Config.Metadata)
	cfg.AckWait = 20 * time.Millisecond
	lowered, err := b.update(context.WithoutCancel(ctx), info.Stream, cfg)
	if err != nil {
		return nil, err
	}
	timer.Sleep(ctx, pause)
	return b.restoreAckWait(context.WithoutCancel(ctx), lowered)
}
