//go:build linux

package fault

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/natstest"
)

// callersRoute is the one route whose source is http. Its requests are numbered as messages are, but
// no stream has them, and a request whose worker fails is not sent again.
const callersRoute = "callers"

// callEachWorker makes some requests each tick, to the workers in turn, whether or not they are up.
func callEachWorker(perTick int) traffic {
	return func(ctx context.Context, p *publisher, route string) {
		var requests sync.WaitGroup
		defer requests.Wait()
		client := &http.Client{Timeout: 3 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
		for turn := 0; ctx.Err() == nil; time.Sleep(tick) {
			turn++
			url := "http://" + p.listeners[turn%len(p.listeners)] + "/" + route + "/all"
			for range perTick {
				_, body := p.offer(route, "all")
				requests.Go(func() {
					request, _ := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
					request.Header.Set("Idempotency-Key", "caller-"+string(body))
					if answer, err := client.Do(request); err == nil {
						_, _ = io.Copy(io.Discard, answer.Body)
						_ = answer.Body.Close()
					}
				})
			}
		}
	}
}

// calledOnce requires that no request leads to two calls, whatever fails.
func calledOnce(c *checker, _ []message) {
	for _, call := range c.Calls {
		if first := c.firstCall[call.ID]; first != call && c.Offered[call.ID].Route == callersRoute {
			c.violate("repeat", "the caller's %+v repeats %+v", call, first)
		}
	}
}

// awaitRelayedCallers waits until a worker that does not hold the route makes calls for callers, so that the faults
// meet that path too. One worker's calls then lie close around another's.
func (r *run) awaitRelayedCallers() {
	natstest.Until(r.t, "two workers to make calls for callers", func() bool {
		lastBy, previous := map[string]time.Duration{}, ""
		for _, call := range r.receiver.allCalls() {
			if !strings.HasPrefix(call.IdempotencyKey, "caller-") {
				continue
			}
			if last, called := lastBy[call.Worker]; called && previous != call.Worker && call.At-last < time.Second {
				return true
			}
			lastBy[call.Worker], previous = call.At, call.Worker
		}
		return false
	})
}
