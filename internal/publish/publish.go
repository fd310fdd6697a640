// Package publish sends a user's messages to one subject, and counts only those that a stream or a
// subscriber took. Messages leave in the order of the input, which is read in bounded memory. Start at
// NewJob and Job.Send.
package publish

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
)

// A batch is sent whole, and then its answers are awaited.
const (
	batchMessages = 2000
	batchBytes    = 4 << 20
	answerTimeout = 10 * time.Second
	// readAhead bounds memory at this many times the server's max_payload.
	readAhead = 64
)

// Report says what became of the messages.
type Report struct {
	Subject string `json:"subject"`
	// Stream is the stream that stored them. It is empty for a core publish.
	Stream string `json:"stream"`
	// Published counts messages that the stream acked, or that went to a subscriber.
	Published int64 `json:"published"`
	// Duplicates counts messages that the stream left out, because it had their Nats-Msg-Id.
	Duplicates int64 `json:"duplicates"`
}

// Job is the publishing of one Input. It can go on over one connection after another.
type Job struct {
	Report Report
	// ShouldYield, if set, is asked after each batch whether Send should return early.
	ShouldYield func() bool

	header nats.Header
	input  Input
	items  chan item // nil until the input is being read
	next   *item     // taken from items, and not yet sent
}

type item struct {
	body Body
	err  error
}

// NewJob reads nothing yet.
func NewJob(subject string, header nats.Header, input Input) *Job {
	return &Job{Report: Report{Subject: subject}, header: header, input: input}
}

// Send publishes until the input ends, fails, or has had nothing new for as long as idle. It calls
// progress after each batch.
func (j *Job) Send(ctx context.Context, space store.Space, idle time.Duration, progress func(int64)) error {
	send, err := j.chooseSender(ctx, space)
	if err != nil {
		return err
	}
	if j.items == nil {
		j.items = make(chan item, readAhead)
		overhead := (&nats.Msg{Header: j.header}).Size()
		go j.read(int(space.Conn().MaxPayload()) - overhead)
	}
	for j.wait(ctx, time.After(idle)) {
		batch, inputErr := j.nextBatch()
		if err := send(ctx, batch); err != nil {
			return err
		}
		if inputErr != nil {
			return inputErr
		}
		progress(j.Report.Published + j.Report.Duplicates)
		if j.ShouldYield != nil && j.ShouldYield() {
			break
		}
	}
	return ctx.Err()
}

// More waits for input, and reports whether there is any left for Send.
func (j *Job) More(ctx context.Context) bool { return j.wait(ctx, nil) }

// read lasts until the input or the process ends, since a read of stdin cannot be interrupted.
func (j *Job) read(limit int) {
	defer close(j.items)
	for body, err := range j.input(limit) {
		j.items <- item{body, err}
	}
}

// wait waits for the next item of input, leaves it in j.next, and reports whether one came.
func (j *Job) wait(ctx context.Context, timeout <-chan time.Time) bool {
	if j.next == nil {
		select {
		case next, ok := <-j.items:
			if ok {
				j.next = &next
			}
		case <-timeout:
		case <-ctx.Done():
		}
	}
	return j.next != nil && ctx.Err() == nil
}

// nextBatch returns what the input has ready, and the error that follows it, if there is one.
func (j *Job) nextBatch() ([]Body, error) {
	var batch []Body
	soon := time.After(time.Millisecond)
	for size := 0; len(batch) < batchMessages && size < batchBytes && j.wait(context.Background(), soon); {
		next := j.next
		j.next = nil
		if next.err != nil {
			return batch, next.err
		}
		batch, size = append(batch, next.body), size+len(next.body.Data)
	}
	return batch, nil
}
