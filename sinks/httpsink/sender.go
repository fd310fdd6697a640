package httpsink

import (
	"context"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/shaper/shaper/shaper"
)

var unsent = shaper.Answer{Outcome: shaper.Unsent}

func unusable(err error) shaper.Answer {
	return shaper.Answer{Outcome: shaper.Unusable, Detail: err.Error()}
}

// sender is an open Sink. It hands each call, with the connection that was reserved for it, to an executor, and
// starts another executor whenever all are busy.
type sender struct {
	*requestBuilder

	judge   judge
	traits  shaper.Traits
	timeout time.Duration
	pools   *pools
	tokens  *tokens // nil without OAuth2
	// maxBody is the most that is kept of an answer's body.
	maxBody int
	forwarder

	ctx         context.Context
	cancel      context.CancelFunc
	done        func(...*shaper.Call)
	log         *zap.Logger
	warnPartial rate.Sometimes
	executors   sync.WaitGroup

	// Whichever executor wakes first takes the oldest job, so that calls start in order.
	mu            sync.Mutex
	jobAdded      sync.Cond
	jobs          []job
	idleExecutors int // executors with no job, and none waiting for them in jobs
	closed        bool
}

type job struct {
	call   *shaper.Call
	tenant *tenant
	conn   *conn
}

func (s *sender) Traits() shaper.Traits { return s.traits }

// Reserve implements shaper.Connector.
func (s *sender) Reserve(m *shaper.Message) bool {
	t, h, err := s.target(m)
	if err != nil {
		return true // Send answers it as unusable.
	}
	return s.tokens.of(t).ready(s.ctx) && s.pools.reserve(h)
}

// Connect implements shaper.Connector.
func (s *sender) Connect(ctx context.Context, m *shaper.Message) *shaper.Answer {
	t, h, err := s.target(m)
	if err != nil {
		return nil
	}
	var answer shaper.Answer
	if err = s.tokens.of(t).await(ctx, s.ctx); err != nil {
		answer = shaper.Answer{Outcome: shaper.Outage, WholeRoute: !s.tokens.perTenant, Detail: "no OAuth2 token: " + err.Error()}
	} else if err = s.pools.connect(ctx, h); err != nil {
		answer = s.noConnection(describe(err))
	} else {
		return nil
	}
	if ctx.Err() != nil || s.ctx.Err() != nil {
		answer = unsent
	}
	return &answer
}

func (s *sender) noConnection(why string) shaper.Answer {
	return shaper.Answer{Outcome: shaper.Outage, WholeRoute: s.url.FixedHost(), Detail: "no connection: " + why}
}

func (s *sender) Send(calls []*shaper.Call) {
	for _, call := range calls {
		t, h, err := s.target(call.Messages[0])
		if err != nil {
			call.Answer = unusable(err)
			s.done(call)
		} else if conn := s.pools.claim(h); conn == nil {
			call.Answer = unsent
			s.done(call)
		} else {
			s.put(job{call, t, conn})
		}
	}
}

func (s *sender) put(j job) {
	s.mu.Lock()
	s.jobs = append(s.jobs, j)
	if s.idleExecutors > 0 {
		s.idleExecutors--
	} else {
		s.executors.Go(s.runExecutor)
	}
	s.mu.Unlock()
	s.jobAdded.Signal()
}

func (s *sender) take() (j job, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.jobs) == 0 {
		if s.closed {
			return j, false
		}
		s.jobAdded.Wait()
	}
	j, s.jobs[0] = s.jobs[0], job{}
	s.jobs = s.jobs[1:]
	return j, true
}

func (s *sender) runExecutor() {
	c := &executor{sender: s}
	defer c.dropContext()
	for j, ok := s.take(); ok; j, ok = s.take() {
		j.call.Answer = c.call(j)
		s.mu.Lock()
		s.idleExecutors++
		s.mu.Unlock()
		s.done(j.call)
	}
}

func (s *sender) Close() error {
	s.cancel()
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.jobAdded.Broadcast()
	s.executors.Wait()
	s.pools.close()
	return nil
}

// noticePartialSuccess warns of a 207 that no rule explains, since it may hide failed messages.
func (s *sender) noticePartialSuccess(r *reply, ruled bool) {
	if r.status == http.StatusMultiStatus && !ruled {
		s.warnPartial.Do(func() {
			s.log.Warn("the API answered 207, so part of a call may have failed, but all of it counts as delivered: " +
				"add a rule whose items names the list of failures, or one for status 207")
		})
	}
}
