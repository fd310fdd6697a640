package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/timer"
)

const (
	// answerTimeout is how long NATS may say nothing before the open requests count as lost.
	answerTimeout = 3 * time.Second
	// retryTimeout is how long a call is tried again. It outlasts an election.
	retryTimeout = 10 * time.Second

	// The most requests that are open at once: well within what a server queues, and, where the
	// answers hold messages, within what it buffers for one client.
	writeWindow = 1024
	apiWindow   = 256
	// GetWindow is the one for requests whose answers hold messages.
	GetWindow   = 32
	windowBytes = 8 << 20
)

// Retry calls try until its result is not transient, for about ten seconds at most.
func Retry(ctx context.Context, try func() error) error {
	end := time.Now().Add(retryTimeout)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		err := try()
		if !IsTransient(err) || time.Now().After(end) {
			return err
		}
		if !timer.Sleep(ctx, pause) {
			return fmt.Errorf("%w, after: %v", ctx.Err(), err) //nolint:errorlint // No longer transient.
		}
	}
}

// exchange sends the requests in order with at most window of them open, and gives each answer to
// take. It returns an error for each request: take's, or why no answer came. It overwrites
// the Reply of each request.
func (s Space) exchange(ctx context.Context, requests []*nats.Msg, window int, take func(int, *nats.Msg) error) []error {
	errs, answered := make([]error, len(requests)), make([]bool, len(requests))
	failRest := func(err error) []error {
		for i, request := range requests {
			if !answered[i] {
				errs[i] = fmt.Errorf("%s: %w", request.Subject, err)
			}
		}
		return errs
	}
	if len(requests) == 0 || ctx.Err() != nil {
		return failRest(ctx.Err())
	}
	inbox := s.Conn().NewInbox() + "."
	answers := make(chan *nats.Msg, 2*min(window, len(requests)))
	sub, err := s.Conn().ChanSubscribe(inbox+"*", answers)
	if err != nil {
		return failRest(err)
	}
	defer sub.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	await := s.awaiter(answers)

	for sent, done, openBytes := 0, 0, 0; done < len(requests); {
		for ; sent < len(requests) && sent-done < window && openBytes < windowBytes; sent++ {
			requests[sent].Reply = inbox + strconv.Itoa(sent)
			if err := s.Conn().PublishMsg(requests[sent]); err != nil {
				// A write to a broken socket is worth another try, like one that is never answered.
				if _, broken := errors.AsType[*net.OpError](err); broken {
					err = fmt.Errorf("%w: %w", nats.ErrTimeout, err)
				}
				return failRest(err)
			}
			openBytes += len(requests[sent].Data)
		}
		answer, err := await(ctx)
		if err != nil {
			return failRest(err)
		}
		i, err := strconv.Atoi(answer.Subject[len(inbox):])
		if err != nil || i < 0 || i >= sent || answered[i] {
			continue
		}
		answered[i], done, openBytes = true, done+1, openBytes-len(requests[i].Data)
		if len(answer.Data) == 0 && answer.Header.Get("Status") == "503" {
			errs[i] = fmt.Errorf("%s: %w", requests[i].Subject, nats.ErrNoResponders)
		} else {
			errs[i] = take(i, answer)
		}
	}
	return errs
}

// awaiter returns a function that gives the next answer. It gives up after answerTimeout, or once the
// client has reconnected, since an answer comes only on its request's connection.
func (s Space) awaiter(answers <-chan *nats.Msg) func(context.Context) (*nats.Msg, error) {
	const checks = 30
	reconnects := s.Conn().Stats().Reconnects
	return func(ctx context.Context) (*nats.Msg, error) {
		if len(answers) > 0 {
			return <-answers, nil
		}
		for n := 0; n < checks && s.Conn().Stats().Reconnects == reconnects; n++ {
			select {
			case answer := <-answers:
				return answer, nil
			case <-ctx.Done():
				return nil, ctx.Err()
			case <-time.After(answerTimeout / checks):
			}
		}
		return nil, nats.ErrTimeout
	}
}

// exchangeWithRetry is exchange, repeated for the requests whose errors are transient. Before
// each repeat it calls beforeRepeat with their indexes.
func (s Space) exchangeWithRetry(ctx context.Context, requests []*nats.Msg, window int, take func(int, *nats.Msg) error, beforeRepeat func([]int)) []error {
	errs := s.exchange(ctx, requests, window, take)
	if !slices.ContainsFunc(errs, IsTransient) {
		return errs
	}
	_ = Retry(ctx, func() error { // errs has the details.
		var indexes []int
		var repeats []*nats.Msg
		for i, err := range errs {
			if IsTransient(err) {
				indexes, repeats = append(indexes, i), append(repeats, requests[i])
			}
		}
		beforeRepeat(indexes)
		var transient error
		for n, err := range s.exchange(ctx, repeats, window, func(n int, m *nats.Msg) error { return take(indexes[n], m) }) {
			errs[indexes[n]] = err
			if IsTransient(err) {
				transient = err
			}
		}
		return transient
	})
	return errs
}

// response is every field that the stores read in JetStream's answers.
type response struct {
	Error    *jetstream.APIError `json:"error"`
	Sequence uint64              `json:"seq"`
	Purged   uint64              `json:"purged"`
	Message  struct {
		Subject  string    `json:"subject"`
		Sequence uint64    `json:"seq"`
		Header   []byte    `json:"hdrs"`
		Data     []byte    `json:"data"`
		Time     time.Time `json:"time"`
	} `json:"message"`
	Config struct {
		Metadata map[string]string `json:"metadata"`
		Replicas int               `json:"num_replicas"`
	} `json:"config"`
	State   jetstream.StreamState `json:"state"`
	Total   int                   `json:"total"`
	Now     time.Time             `json:"ts"`
	Created time.Time             `json:"created"`
}

func (r *response) decode(answer *nats.Msg) error {
	*r = response{}
	if err := json.Unmarshal(answer.Data, r); err != nil {
		return fmt.Errorf("an answer that is not JetStream's: %w", err)
	}
	if r.Error != nil {
		return r.Error
	}
	return nil
}

// query is every field that the stores set in requests to JetStream.
type query struct {
	Sequence uint64 `json:"seq,omitempty"`
	Next     string `json:"next_by_subj,omitempty"`
	Last     string `json:"last_by_subj,omitempty"`
	Batch    int    `json:"batch,omitempty"`
	MaxBytes int    `json:"max_bytes,omitempty"`
	NoErase  bool   `json:"no_erase,omitempty"`
	Keep     uint64 `json:"keep,omitempty"`
	Filter   string `json:"filter,omitempty"`
	Subjects string `json:"subjects_filter,omitempty"`
	Offset   int    `json:"offset,omitempty"`
}

func (s Stream) request(call string, q query) *nats.Msg {
	data, _ := json.Marshal(q) // Strings and numbers always encode.
	return &nats.Msg{Subject: s.API(call + "." + s.Config.Name), Data: data}
}

// call makes one request of the stream's leader.
func (s Stream) call(ctx context.Context, call string, q query) (response, error) {
	var r response
	take := func(_ int, answer *nats.Msg) error { return r.decode(answer) }
	var last error
	err := Retry(ctx, func() error {
		// The API has a responder even during an election. No responder means no JetStream, so waiting is futile.
		last = s.exchange(ctx, []*nats.Msg{s.request(call, q)}, 1, take)[0]
		if errors.Is(last, nats.ErrNoResponders) {
			return nil
		}
		return last
	})
	return r, s.wrap(cmp.Or(err, last))
}
