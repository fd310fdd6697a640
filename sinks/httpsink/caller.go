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
	// An unread call is sent again with no backoff, so the sink itself holds it back, for as long as
	// the run of unread calls has lasted and within these bounds.
	minUnreadPause, maxUnreadPause = 10 * time.Millisecond, 250 * time.Millisecond
	// A host that leaves so many calls unread, over so long, and answers none, is in an outage.
	unreadOutageCalls, unreadOutageAfter = 5, time.Second
)

// caller is a goroutine that makes one call at a time. It keeps its context and timer until a call
// fails, since making them costs more than the rest of a request.
type caller struct {
	*sender

	// blank is an empty request that carries the context, which the timer cancels through abort.
	blank *http.Request
	abort context.CancelFunc
	timer *time.Timer
}

func (c *caller) startTimeout() {
	if c.blank != nil {
		c.timer.Reset(c.timeout)
		return
	}
	var ctx context.Context
	ctx, c.abort = context.WithCancel(c.ctx)
	c.blank, c.timer = new(http.Request).WithContext(ctx), time.AfterFunc(c.timeout, c.abort)
}

func (c *caller) dropContext() {
	if c.blank != nil {
		c.timer.Stop()
		c.abort()
		c.blank = nil
	}
}

// call makes one call, and gives its connection back.
func (c *caller) call(j job) shaper.Answer {
	c.startTimeout()
	tokens := c.tokens.of(j.tenant)
	req, token := *c.blank, tokens.current()
	err := c.build(&req, j.tenant, j.call.Messages, token.value)
	if stopping := c.ctx.Err() != nil || !j.call.Allowed() || tokens != nil && token.value == nil; err != nil || stopping || j.conn.Err() != nil {
		c.dropContext()
		j.conn.Release()
		if err == nil && !stopping {
			return c.unread(j.conn)
		}
		c.pools.release(j.conn, usage{result: notSent})
		if err != nil {
			return unusable(err)
		}
		return unsent
	}

	reused, started := j.conn.answered.Load(), time.Now()
	r, err := exchange(j.conn, &req, c.maxBody, j.call.ReadCosts)
	timedOut := !c.timer.Stop()
	if timedOut || err != nil {
		c.dropContext()
	}
	if r.status == http.StatusUnauthorized {
		tokens.discard(token)
	}
	// The status of a failure is enough to go on. A success needs its body, which may deny it.
	switch {
	case err == nil || r.status >= 300:
	case c.ctx.Err() != nil:
		c.pools.release(j.conn, usage{result: notSent})
		return shaper.Answer{Outcome: shaper.Unsent, MayHaveActed: true}
	case timedOut:
		r = reply{fault: Timeout, body: []byte("no answer within " + c.timeout.String())}
	case r.status == 0 && tlsAlert(err) != nil && !reused: // TLS 1.3 refuses a client's certificate only after the handshake.
		c.pools.release(j.conn, usage{result: serverFailed})
		return c.noConnection(describe(err))
	case r.status == 0 && j.conn.neverRead(err):
		return c.unread(j.conn)
	case r.status == 0 && j.conn.probablyUnread(err, reused, time.Since(started)) && !c.judge.hasRuleFor(Connection):
		answer := c.unread(j.conn)
		answer.MayHaveActed = true
		return answer
	default:
		r = reply{fault: Connection, body: []byte("the connection broke: " + describe(err))}
	}

	return c.settle(j.conn, j.tenant, token, &r, j.call.Messages)
}

// settle judges a reply, and gives its connection back.
func (s *sender) settle(conn *conn, t *tenant, token token, r *reply, messages []*shaper.Message) shaper.Answer {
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
