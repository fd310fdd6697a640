package httpsink

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/timer"
	"github.com/shaper/shaper/shaper"
)

const (
	// The scheduler repeats a call that the server did not read with no backoff. So the sink delays its answer for
	// as long as the streak of unread calls has lasted, within these bounds.
	minUnreadPause, maxUnreadPause = 10 * time.Millisecond, 250 * time.Millisecond
	// A host is in an outage once it has left this many calls unread, over this long, and answered none.
	unreadOutageCalls, unreadOutageAfter = 5, time.Second
)

// executor is a goroutine that makes one call at a time. It keeps its context and timer until a call
// fails, since making them costs more than the rest of a request.
type executor struct {
	*sender

	// blank is an empty request that carries the context, which the timer cancels through abort.
	blank *http.Request
	abort context.CancelFunc
	timer *time.Timer

	lastURL lastURL
}

func (e *executor) startTimeout() {
	if e.blank != nil {
		e.timer.Reset(e.timeout)
		return
	}
	var ctx context.Context
	ctx, e.abort = context.WithCancel(e.ctx)
	e.blank, e.timer = new(http.Request).WithContext(ctx), time.AfterFunc(e.timeout, e.abort)
}

func (e *executor) dropContext() {
	if e.blank != nil {
		e.timer.Stop()
		e.abort()
		e.blank = nil
	}
}

// call makes one call, and gives its connection back.
func (e *executor) call(j job) shaper.Answer {
	e.startTimeout()
	tokens := e.tokens.of(j.tenant)
	req, token := *e.blank, tokens.current()
	err := e.build(&req, j.tenant, j.call.Messages, token.value, &e.lastURL)
	if stopping := e.ctx.Err() != nil || !j.call.Allowed() || tokens != nil && token.value == nil; err != nil || stopping || j.conn.Err() != nil {
		e.dropContext()
		j.conn.Release()
		if err == nil && !stopping {
			return e.unread(j.conn)
		}
		e.pools.release(j.conn, usage{result: notSent})
		if err != nil {
			return unusable(err)
		}
		return unsent
	}

	reused, started := j.conn.answered.Load(), time.Now()
	r, err := exchange(j.conn, &req, e.maxBody, j.call.ReadCosts)
	timedOut := !e.timer.Stop()
	if timedOut || err != nil {
		e.dropContext()
	}
	if r.status == http.StatusUnauthorized {
		tokens.discard(token, j.tenant)
	}
	// The status of a failure is enough to go on. A success needs its body, which may deny it.
	switch {
	case err == nil || r.status >= 300:
	case e.ctx.Err() != nil:
		e.pools.release(j.conn, usage{result: notSent})
		return shaper.Answer{Outcome: shaper.Unsent, MayHaveActed: true}
	case timedOut:
		r = reply{fault: Timeout, body: []byte("no answer within " + e.timeout.String())}
	case r.status == 0 && tlsAlert(err) != nil && !reused: // TLS 1.3 refuses a client's certificate only after the handshake.
		e.pools.release(j.conn, usage{result: serverFailed})
		return e.noConnection(describe(err))
	case r.status == 0 && j.conn.neverRead(err):
		return e.unread(j.conn)
	case r.status == 0 && j.conn.probablyUnread(err, reused, time.Since(started)) && !e.judge.hasRuleFor(Connection):
		answer := e.unread(j.conn)
		answer.MayHaveActed = true
		return answer
	default:
		r = reply{fault: Connection, body: []byte("the connection broke: " + describe(err))}
	}

	return e.judgeAndRelease(j.conn, j.tenant, token, &r, j.call.Messages)
}

// judgeAndRelease judges a reply, and gives its connection back.
func (s *sender) judgeAndRelease(conn *conn, t *tenant, token token, r *reply, messages []*shaper.Message) shaper.Answer {
	hidden := token.secrets
	if len(r.body) > 0 && r.fault == "" && t.entry != nil {
		hidden = append(slices.Clip(t.secrets()), hidden...)
	}
	answer, ruled := s.judge.answer(r, messages, hidden)
	s.pools.release(conn, r.usage(answer.Outcome))
	answer.Costs = r.costs
	s.noticePartialSuccess(r, ruled)
	if answer.Outcome == shaper.Outage && !ruled {
		answer.WholeRoute = s.url.FixedHost()
	}
	return answer
}

// unread ends a call that the server did not read.
func (s *sender) unread(conn *conn) shaper.Answer {
	run := s.pools.release(conn, usage{result: notRead})
	if run.count >= unreadOutageCalls && run.duration() >= unreadOutageAfter {
		return s.noConnection("the server reads no requests")
	}
	timer.Sleep(s.ctx, min(max(run.duration(), minUnreadPause), maxUnreadPause))
	return unsent
}
