package publish

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/subject"
)

// sender publishes a batch, and adds to the Report what was taken, also when it fails.
type sender func(context.Context, []Body) error

// chooseSender returns a sender that waits for acks if a stream holds the subject, and otherwise a core one.
func (j *Job) chooseSender(ctx context.Context, space store.Space) (sender, error) {
	name, err := space.JS.StreamNameBySubject(ctx, j.Report.Subject)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound), store.IsNoJetStream(err):
		return func(_ context.Context, batch []Body) error { return j.sendCore(space.Conn(), batch) }, nil
	case err != nil:
		return nil, fmt.Errorf("cannot find the stream for %s: %w", j.Report.Subject, err)
	}
	j.Report.Stream = name
	if err := checkInterest(ctx, space.JS, name, j.Report.Subject); err != nil {
		return nil, err
	}
	return func(ctx context.Context, batch []Body) error { return j.sendStream(ctx, space.JS, batch) }, nil
}

// checkInterest refuses a stream that would ack the subject's messages and keep none of them.
func checkInterest(ctx context.Context, js jetstream.JetStream, name, to string) error {
	stream, err := js.Stream(ctx, name)
	if err != nil || stream.CachedInfo().Config.Retention != jetstream.InterestPolicy {
		return err
	}
	wanted := false
	consumers := stream.ListConsumers(ctx)
	for info := range consumers.Info() {
		wanted = wanted || subject.Overlap(to, consumer.Subjects(info.Config)...)
	}
	if wanted || consumers.Err() != nil || stream.CachedInfo().Config.SubjectTransform != nil {
		return consumers.Err()
	}
	return fmt.Errorf("stream %s would discard the messages, since none of its consumers takes %s: start a worker with a route for that subject first", name, to)
}

func (j *Job) message(body Body) *nats.Msg {
	return &nats.Msg{Subject: j.Report.Subject, Header: maps.Clone(j.header), Data: body.Data}
}

func (j *Job) sendStream(ctx context.Context, js jetstream.JetStream, batch []Body) error {
	var failure error
	fail := func(body Body, what string, err error) {
		if failure == nil {
			failure = fmt.Errorf("%s %s stream %s: %w", body.name(), what, j.Report.Stream, err)
		}
	}
	acks := make([]jetstream.PubAckFuture, 0, len(batch))
	for _, body := range batch {
		// A second try would land behind later messages.
		ack, err := js.PublishMsgAsync(j.message(body), jetstream.WithRetryAttempts(0))
		if err != nil {
			fail(body, "was not sent to", err)
			break
		}
		acks = append(acks, ack)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, answerTimeout, errors.New("no ack came in time"))
	defer cancel()
	for i, future := range acks {
		var ack *jetstream.PubAck
		select {
		case ack = <-future.Ok():
		case err := <-future.Err():
			fail(batch[i], "was not acked by", err)
		case <-ctx.Done():
			if len(future.Ok()) > 0 {
				ack = <-future.Ok()
			} else {
				fail(batch[i], "and those after it may or may not be in", context.Cause(ctx))
			}
		}
		if ack != nil && ack.Duplicate {
			j.Report.Duplicates++
		} else if ack != nil {
			j.Report.Published++
		}
	}
	return failure
}

// sendCore gives each message a reply subject, because only then does the server say when nothing
// listens. It says so before it answers the flush.
func (j *Job) sendCore(nc *nats.Conn, batch []Body) error {
	replies, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return err
	}
	defer func() { _ = replies.Unsubscribe() }()
	for _, body := range batch {
		msg := j.message(body)
		msg.Reply = replies.Subject
		if err := nc.PublishMsg(msg); err != nil {
			return fmt.Errorf("%s was not sent: %w", body.name(), err)
		}
	}
	if err := nc.FlushTimeout(answerTimeout); err != nil {
		return fmt.Errorf("NATS did not confirm the last messages: %w", err)
	}
	if err := nc.LastError(); err != nil { // a missing permission
		return err
	}
	unheard := 0
	for waiting, _, _ := replies.Pending(); waiting > 0; waiting-- {
		if _, err := replies.NextMsg(answerTimeout); errors.Is(err, nats.ErrNoResponders) {
			unheard++
		}
	}
	j.Report.Published += int64(len(batch) - unheard)
	if unheard > 0 {
		return fmt.Errorf("no stream holds %s and nothing listens to it: check the subject, or start the worker first", j.Report.Subject)
	}
	return nil
}

func (b Body) name() string {
	if b.Line == 0 {
		return "a message"
	}
	return fmt.Sprint("line ", b.Line)
}
