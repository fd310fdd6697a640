package handover

import (
	"context"
	"crypto/rand"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/message"
)

// Reporter tells a route's next run about the calls that this run leaves in flight. Use Add for each call, then
// Announce, and then Report. Meanwhile, pass each call's answer to Answered.
type Reporter struct {
	log      Log
	run      string
	answered chan struct{}

	mu         sync.Mutex
	events     []event // not yet written
	added      int
	unanswered int
}

// NewReporter returns a Reporter with no calls.
func NewReporter(log Log) *Reporter {
	return &Reporter{log: log, run: rand.Text()[:12], answered: make(chan struct{}, 1)}
}

// Add lists a call, and returns its number, which is above zero.
func (r *Reporter) Add(msgs []*message.Message) (number int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.added++
	r.unanswered++
	e := event{Call: callID{r.run, r.added}}
	for _, m := range msgs {
		e.Messages = append(e.Messages, idOf(m))
	}
	r.events = append(r.events, e)
	return r.added
}

// Announce writes the list. Unless it succeeds, the route must not be let go until the calls have ended.
func (r *Reporter) Announce(ctx context.Context) error {
	_, err := r.flush(ctx)
	return err
}

// Answered takes the answer to a call. It does not block.
func (r *Reporter) Answered(number int, a *message.Answer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unanswered--
	r.events = append(r.events, event{Call: callID{r.run, number}, Answer: storedAnswer(a, r.log.MaxRecord())})
	select {
	case r.answered <- struct{}{}:
	default:
	}
}

// Report writes answers as they come, and returns once all are written, or ctx has ended. If a write
// fails, it calls abort, since the next run will soon send the messages again. It gives up when
// several writes fail in a row.
func (r *Reporter) Report(ctx context.Context, abort func()) error {
	const maxFailures, batchDelay = 3, 10 * time.Millisecond
	for failures := 0; ; {
		select {
		case <-r.answered:
			timer.Sleep(ctx, batchDelay)
		case <-time.After(heartbeatEvery):
		case <-ctx.Done():
			return ctx.Err()
		}
		done, err := r.flush(ctx)
		if err == nil {
			failures = 0
		} else {
			abort()
			failures++
		}
		if done || failures == maxFailures {
			return err
		}
	}
}

// flush writes what is new, and reports whether nothing more will come.
func (r *Reporter) flush(ctx context.Context) (done bool, err error) {
	r.mu.Lock()
	events, last := r.events, r.unanswered == 0
	r.mu.Unlock()
	if err := write(ctx, r.log, r.run, events); err != nil {
		return false, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = r.events[len(events):]
	return last, nil
}
