package sources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

// findConsumer returns the route's consumer. If its own is missing, it creates one that goes on from
// the mark.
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

// checkConsumer refuses the settings under which waiting could lose a message or stall the route.
func checkConsumer(cfg jetstream.ConsumerConfig) error {
	var fault string
	switch {
	case cfg.AckPolicy != jetstream.AckExplicitPolicy:
		fault = "does not use explicit acks, so a crash would lose messages"
	case cfg.MaxDeliver > 0:
		fault = "has max_deliver, so restarts would lose messages"
	case len(cfg.BackOff) > 0:
		fault = "has a backoff, so restarts would stall and reorder messages"
	case cfg.HeadersOnly:
		fault = "delivers headers only"
	case len(cfg.PriorityGroups) > 0:
		fault = "has priority groups"
	default:
		return nil
	}
	return setupf("consumer %s %s: change that, or remove `consumer` to give the route one of its own", cfg.Name, fault)
}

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
	case from.isOf(state) && from.high <= state.State.LastSeq && state.Config.Retention != jetstream.WorkQueuePolicy:
		cfg.DeliverPolicy, cfg.OptStartSeq = jetstream.DeliverByStartSequencePolicy, from.floor()+1
	case from.names(state):
		// Sequences have started again or gone back. The Reader skips what it knows by its time.
	case b.source.Deliver == DeliverNew:
		cfg.DeliverPolicy = jetstream.DeliverNewPolicy
	case b.source.Deliver == "":
		if err := b.guardHistory(ctx, stream, state.TimeStamp); err != nil {
			return nil, err
		}
	}
	c, err := stream.CreateConsumer(ctx, cfg)
	if store.HasCode(err, codeMaxAckPending) {
		cfg.MaxAckPending = 0 // The server's default keeps within its limits.
		c, err = stream.CreateConsumer(ctx, cfg)
	}
	if err != nil {
		if info, missing := b.consumerInfo(ctx, state.Config.Name); missing == nil {
			return info, nil // Another worker was first.
		}
		return nil, fmt.Errorf("creating consumer %s of stream %s: %w", b.name, state.Config.Name, err)
	}
	return c.CachedInfo(), nil
}

// replaceConsumer makes the route's consumer anew, since where a consumer starts cannot be changed.
func (b *binding) replaceConsumer(ctx context.Context, stream jetstream.Stream, from mark) (*jetstream.ConsumerInfo, error) {
	keeper := b.name + "~keep"
	interest := stream.CachedInfo().Config.Retention == jetstream.InterestPolicy
	if interest {
		// The stream would discard the backlog in the moment that it has no consumer.
		cfg := jetstream.ConsumerConfig{Durable: keeper, FilterSubjects: b.subjects, InactiveThreshold: 24 * time.Hour}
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

func (b *binding) update(ctx context.Context, stream string, cfg jetstream.ConsumerConfig) (*jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	c, err := b.space.JS.UpdateConsumer(ctx, stream, cfg)
	if err != nil {
		return nil, fmt.Errorf("updating consumer %s of stream %s: %w", b.name, stream, err)
	}
	return c.CachedInfo(), nil
}

// wanted returns the subjects that the route's own consumer should have.
func (b *binding) wanted() []string {
	if len(b.subjects) == 0 {
		return []string{">"}
	}
	return b.subjects
}

// setSubjects gives the route's own consumer its present subjects, and keeps its place in the
// stream. It also returns how many waiting messages the route no longer matches.
func (b *binding) setSubjects(ctx context.Context, info *jetstream.ConsumerInfo) (*jetstream.ConsumerInfo, int64, error) {
	have, want := subject.Reduce(consumer.Subjects(info.Config)), b.wanted()
	if b.bound() || slices.Equal(have, want) {
		return info, 0, nil
	}
	// By way of both sets, so that the second step only takes away, and what it takes can be counted.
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
// next Reader can put it back if this one dies.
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
